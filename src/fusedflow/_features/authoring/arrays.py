"""`array_op`: an op made from any function of whole arrays, which runs as a step between kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from fusedflow._base.locations import located
from fusedflow._features.authoring.user_op import UserOp
from fusedflow._frontend.tracing.tensor import apply_multiple, as_tensor
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Array, Spec
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError, FusedFlowError, ShapeError


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class ArrayOp(UserOp):
    """The op that `array_op` returns."""

    def __init__(self, fn: Any, result: Rule, jit: bool, implements: Any, name: str | None, **rules: Any) -> None:
        if not callable(result):
            raise DTypeError(located("result= must be a function from the inputs' TensorSpecs to the result's"))
        super().__init__(fn, name, implements, compiles_body=jit, **rules)
        self._result, self._jit = result, jit

    def _apply(self, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        op = self._variant((), attrs, functools.partial(self._make, attrs))
        tensors = [as_tensor(item) for item in inputs]
        is_single = isinstance(op.result(*(tensor._spec for tensor in tensors)), Spec)
        results = apply_multiple(op, *tensors)
        return results[0] if is_single else tuple(results)

    def _make(self, attrs: dict[str, Any]) -> Op:
        run = self._compiled(attrs) if self._jit else functools.partial(self._interpreted, attrs)

        @functools.lru_cache(maxsize=64)
        def result(*specs: Spec) -> Spec | tuple[Spec, ...]:
            declared = self._result(*(TensorSpec(*spec) for spec in specs), **attrs)
            return tuple(map(self._spec, declared)) if isinstance(declared, tuple | list) else self._spec(declared)

        def evaluate(*arrays: Array) -> Any:
            declared = result(*(Spec(array.shape, array.dtype) for array in arrays))
            try:
                returned = run(arrays)
            except Exception as error:
                if not isinstance(error, FusedFlowError):
                    error.add_note(f"  in the op {self._name}, defined at {self._location}")
                raise
            return self._check_results(returned, declared)

        return self._op(
            attrs, evaluate=evaluate, result=result, may_fail=True, remake=functools.partial(self._make, attrs)
        )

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

    def _compiled(self, attrs: dict[str, Any]) -> Callable[[Sequence[Array]], Any]:
        rebind = self._rebinder()
        function, given = rebind(self._body), list(map(rebind, attrs.values()))

        def run(arrays: Sequence[Array]) -> Any:
            # Use one layout, so that Numba compiles once. It rejects a write to a read-only array at compile time.
            operands = [_read_only(np.require(array, requirements=["C", "A"])) for array in arrays]
            with self._compiling():
                returned = function(*operands, *given)

            def unaliased(result: Any) -> Any:
                return result.copy() if any(np.may_share_memory(result, x) for x in operands) else result

            return tuple(map(unaliased, returned)) if isinstance(returned, tuple | list) else unaliased(returned)

        return run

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
        return ArrayOp(body, result, jit, implements, name, gradient=gradient, jvp=jvp, batch=batch)

    return make if fn is None else make(fn)
