"""`array_op`: an op made from any function of whole arrays, which runs as a step between kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from fusedflow._base.locations import located
from fusedflow._features.authoring.numba_calls import call_attributes, call_natively, compiled, slot_of
from fusedflow._features.authoring.user_op import UserOp
from fusedflow._frontend.numpy.common import with_check
from fusedflow._frontend.ops.calls import CALL
from fusedflow._frontend.ops.rules import lower_to_function
from fusedflow._frontend.tracing.tensor import apply_multiple, as_tensor
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Array, DType, Spec
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError, FusedFlowError, InvalidArgumentError, ShapeError


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _is_number(value: Any) -> bool:
    return type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)


class ArrayOp(UserOp):
    """The op that `array_op` returns."""

    def __init__(
        self, fn: Any, result: Rule, jit: bool, cuda: Rule | None, implements: Any, name: str | None, **rules: Any
    ) -> None:
        if not callable(result):
            raise DTypeError(located("result= must be a function from the inputs' TensorSpecs to the result's"))
        if cuda is not None and not callable(cuda):
            raise DTypeError(located("cuda= must be a function that launches a kernel"))
        super().__init__(fn, name, implements, compiles_body=jit, **rules)
        self._result, self._jit, self._cuda = result, jit, cuda

    def _apply(self, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        op = self._variant((), attrs, functools.partial(self._make, attrs))
        tensors = [as_tensor(item) for item in inputs]
        is_single = isinstance(op.result(*(tensor._spec for tensor in tensors)), Spec)
        results = apply_multiple(op, *tensors)
        return results[0] if is_single else tuple(results)

    def _make(self, attrs: dict[str, Any]) -> Op:
        for_numba = functools.cache(functools.partial(self._for_numba, attrs))
        run = (
            functools.partial(self._by_dispatcher, for_numba)
            if self._jit
            else functools.partial(self._interpreted, attrs)
        )

        @functools.lru_cache(maxsize=64)
        def result(*specs: Spec) -> Spec | tuple[Spec, ...]:
            declared = self._result(*(TensorSpec(*spec) for spec in specs), **attrs)
            return tuple(map(self._spec, declared)) if isinstance(declared, tuple | list) else self._spec(declared)

        numbers = [np.asarray(value) for value in self._ordered(attrs) if _is_number(value)]

        @functools.cache
        def native(*kinds: tuple[int, DType]) -> Any:
            """A number among the attributes is given at run time, so that a new value compiles nothing."""
            function, *given = self._for_numba(attrs)
            arrays = [slot_of(Spec((1,) * ndim, dtype), is_array=True) for ndim, dtype in kinds]
            rest = [slot_of(Spec((), np.asarray(x).dtype), is_array=False) if _is_number(x) else x for x in given]
            with self._compiling():
                return compiled(function, [*arrays, *rest], is_op=True)

        @functools.lru_cache(maxsize=64)
        def native_call(*specs: Spec) -> Any:
            """The compiled body and the attributes of its call, unless it cannot give what the rule declares."""
            declared = [found] if isinstance(found := result(*specs), Spec) else list(found)
            if not self._jit or any(spec.dtype == np.float16 for spec in specs):
                return None
            code = native(*((len(spec.shape), spec.dtype) for spec in specs))
            if [(x.dtype, x.ndim or 0) for x in code.results or ()] != [(y.dtype.name, len(y.shape)) for y in declared]:
                return None
            given = [*specs, *(Spec((), x.dtype) for x in numbers)]
            return code, declared, call_attributes(code, given, declared, range(len(given)))

        def expand(node: Node) -> list[Value] | None:
            specs = [value.spec for value in node.inputs]
            if not all(spec.size for spec in (*specs, *node.specs)) or (found := native_call(*specs)) is None:
                return None

            def checked(*operands: Any) -> list[Any]:
                results, is_right = call_natively(found[0], [*operands, *map(as_tensor, numbers)], found[1])
                message = f"the op {self._name} raised an error, or gave another shape than its result rule says"
                return [with_check(y, is_right, InvalidArgumentError, message) for y in results]

            return lower_to_function(node, checked)

        def on_gpu(xp: Any, *arrays: Any) -> Any:
            assert self._cuda is not None
            declared = result(*(Spec(array.shape, array.dtype) for array in arrays))
            outputs = tuple(xp.empty(*spec) for spec in ([declared] if isinstance(declared, Spec) else declared))
            self._cuda(*(xp.asarray(array, order="C") for array in arrays), *outputs, **attrs)
            return outputs

        def evaluate(*arrays: Array) -> Any:
            declared = result(*(specs := [Spec(array.shape, array.dtype) for array in arrays]))
            if found := native_call(*specs):
                *results, status = CALL.evaluate(*arrays, *numbers, updates=0, **found[2])
                if not status:
                    return tuple(results)
            try:  # For a compiled body, this only finds out what has gone wrong.
                returned = run(arrays)
            except Exception as error:
                if not isinstance(error, FusedFlowError):
                    error.add_note(f"  in the op {self._name}, defined at {self._location}")
                raise
            return self._check_results(returned, declared)

        rules: dict[str, Any] = self._bound_rules(attrs) | {"remake": functools.partial(self._make, attrs)}
        rules |= {"expand": expand, "expands_in_loops_only": True} if self._jit else {}
        return Op(self._name, evaluate, result, may_fail=True, library=self._cuda and on_gpu, **rules)

    def _ordered(self, attrs: dict[str, Any]) -> list[Any]:
        return [attrs[name] for name in self._signature.parameters if name in attrs]

    def _spec(self, declared: Any) -> Spec:
        if not isinstance(declared, TensorSpec) or declared.shape is None or None in declared.shape:
            message = f"the result rule of {self._name} must give a TensorSpec with a full shape, or a tuple of them"
            raise DTypeError(located(f"{message}, not {declared!r}", self._location))
        return Spec(declared.shape, declared.dtype)  # type: ignore[arg-type]

    def _interpreted(self, attrs: dict[str, Any], arrays: Sequence[Array]) -> Any:
        # Copy the inputs, since some C code ignores the read-only flag (SciPy's `overwrite_a` does). Copy the results,
        # since the body may keep them.
        try:
            returned = self._fn(*(_read_only(array.copy("K")) for array in arrays), **attrs)
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note("  An op's inputs are read-only. Work on a copy")
            raise
        if isinstance(returned, tuple | list):
            return (list if isinstance(returned, list) else tuple)(map(np.array, returned))
        return np.array(returned)

    def _by_dispatcher(self, for_numba: Callable[[], list[Any]], arrays: Sequence[Array]) -> Any:
        function, *given = for_numba()
        with self._compiling():
            returned = function(*(_read_only(array.copy()) for array in arrays), *given)
        return tuple(map(np.array, returned)) if isinstance(returned, tuple | list) else np.array(returned)

    def _check_results(self, returned: Any, declared: Spec | tuple[Spec, ...]) -> tuple[Array, ...]:
        """Returns the body's results as arrays, after checking them against what the result rule declared."""
        expected = [declared] if isinstance(declared, Spec) else list(declared)
        returned = tuple(returned) if isinstance(returned, list) and not isinstance(declared, Spec) else returned
        arrays = tuple(map(np.asarray, returned if isinstance(returned, tuple) else [returned]))
        found = [Spec(array.shape, array.dtype) for array in arrays]
        if found != expected:
            actual_text, expected_text = (", ".join(map(str, specs)) for specs in (found, expected))
            error = DTypeError if [spec.shape for spec in found] == [spec.shape for spec in expected] else ShapeError
            raise error(
                located(
                    f"the op {self._name} gave {actual_text}, but its result rule says {expected_text}", self._location
                )
            )
        return arrays


@overload
def array_op(fn: Callable[..., Any], *, result: Rule, **rules: Any) -> ArrayOp: ...
@overload
def array_op(fn: None = None, *, result: Rule, **rules: Any) -> Callable[[Callable[..., Any]], ArrayOp]: ...
def array_op(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    result: Rule,
    gradient: Rule | None = None,
    jvp: Rule | None = None,
    batch: Rule | None = None,
    jit: bool = False,
    cuda: Rule | None = None,
    implements: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Makes an op from a pure function of arrays. Its keyword-only parameters are static attributes.

    Args:
        result: `result(*specs, **attrs)` returns the `TensorSpec` of the result, or a tuple of them for several.
        gradient: `gradient(g, y, *inputs, **attrs)` is array code that returns a cotangent, or None, for each input.
        jvp: `jvp(tangents, y, *inputs, **attrs)` returns the tangent, if that cannot be derived from the gradient.
        batch: `batch(inputs, axes, **attrs)` returns `(result, axis)` under `vmap`. Without it the op is looped.
        jit: compile the function with Numba. Otherwise it may be any Python.
        cuda: `cuda(*inputs, *results, **attrs)` launches a kernel that fills the results. All are CuPy arrays.
        implements: a ufunc or NumPy function that should dispatch to this op.
        name: the op's name. The default is the function's.

    Example:
        >>> @ff.array_op(result=lambda x: x, gradient=lambda g, y, x: g[::-1])
        ... def reverse(x):
        ...     return x[::-1]
        >>> ff.grad(lambda x: reverse(x)[0])(np.zeros(3))
        array([0., 0., 1.])
    """

    def make(body: Callable[..., Any]) -> ArrayOp:
        return ArrayOp(body, result, jit, cuda, implements, name, gradient=gradient, jvp=jvp, batch=batch)

    return make if fn is None else make(fn)
