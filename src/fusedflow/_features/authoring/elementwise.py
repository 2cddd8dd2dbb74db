"""`elementwise_op`: an op made from a scalar Python function, which runs inside the fused loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from fusedflow._base.locations import located
from fusedflow._compiler.passes.common_subexpressions import merge_common_subexpressions
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.folding import simplify
from fusedflow._features.authoring.branches import ScalarTrace, scalar_function, trace_scalar_body
from fusedflow._features.authoring.user_op import UserOp
from fusedflow._frontend.control.bodies import is_speculatable
from fusedflow._frontend.control.loop_ops import branch
from fusedflow._frontend.numpy.common import as_dtype, as_operand, broadcast_together, converted, result_dtype
from fusedflow._frontend.numpy.selections import Selection, elementwise
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow._frontend.transforms.bodies import trace_body
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.interpreter import interpret
from fusedflow._ir.op import Elementwise, Op, Rule
from fusedflow._ir.scalar.expr import INT64, Expr, Failure, foreign, require
from fusedflow._ir.spec import MACHINE_DTYPES, Array, DType, Spec
from fusedflow.errors import DTypeError, InvalidArgumentError

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

#: An op's two implementations: on NumPy arrays, and on scalar expressions in a kernel.
_Implementations = tuple[Callable[..., Array], Callable[..., Expr]]


def _on_selected_values(mask: Any, function: Callable[..., Tensor], operands: Sequence[Any]) -> Tensor:
    """Applies an op under a mask. If it may raise or loop forever, a selected element replaces each masked one."""
    graph, _ = trace_body(lambda: [function(*operands)], [], "an op")
    if is_speculatable(graph) or not mask.size:
        return function(*operands)

    def safe_operand(x: Any) -> Any:
        is_selected = isinstance(x, Tensor) and x.ndim >= mask.ndim and x.shape[-mask.ndim] > 1
        return np.where(mask, x, np.take(x, mask.argmax()[None], -mask.ndim)) if is_selected else x

    shape, dtype = graph.outputs[0].spec
    sides = (lambda: [function(*map(safe_operand, operands))]), (lambda: [filled(shape, 0, dtype)])
    return as_tensor(branch(mask.any(), *sides)[0])


class ElementwiseOp(UserOp):
    """The op that `elementwise_op` returns."""

    def __init__(self, fn: Any, *, dtype: Any, implements: Any, name: str | None, **rules: Rule | None) -> None:
        self._dtype = None if dtype is None else as_dtype(dtype)
        if self._dtype is not None and self._dtype.kind == "c":
            raise DTypeError(located("an elementwise op cannot give complex values. Use array_op"))
        super().__init__(fn, name, implements, compiles_body=True, **rules)

    def _call_with_dtype(self, dtype: DType, operands: tuple[Tensor, ...]) -> Tensor:
        """Computes an integer result directly in `dtype`, since the default float64 would round large integers."""
        if dtype.kind == "f" or self._dtype or self._body.__kwdefaults__:
            return super()._call_with_dtype(dtype, operands)
        return self._apply(operands, {}, dtype)  # type: ignore[no-any-return]

    def _as_helper(self) -> Any:
        body, dtype = self._body, self._dtype
        if dtype is None or dtype.kind == "f":
            return body
        convert: Any = bool if dtype.kind == "b" else int
        if dtype.kind != "b" and dtype.itemsize < 8:
            lowest, count = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize

            def convert(value: Any) -> Any:
                return (int(value) - lowest) % count + lowest

        def with_attributes(*args: Any, **attrs: Any) -> Any:
            return convert(body(*args, **attrs))

        # Numba cannot compile `**attrs`, so that form is used only when there are attributes.
        return with_attributes if body.__code__.co_kwonlyargcount else lambda *args: convert(body(*args))

    def _apply(self, inputs: tuple[Any, ...], attrs: dict[str, Any], dtype: DType | None = None) -> Any:
        if any(isinstance(item, Selection) for item in inputs):
            return elementwise(lambda *full: self._apply(full, attrs), inputs, {}, _on_selected_values)
        operands = [as_operand(item) for item in inputs]
        if not operands or (promoted := result_dtype(operands)).kind == "c":
            raise DTypeError(located(f"{self._name} is an elementwise op, so it takes one or more real arrays"))
        dtype = dtype or self._dtype or (promoted if promoted.kind == "f" else _FLOAT64)
        # The body works in one float dtype, which is no narrower than the result.
        narrowest = _FLOAT64 if promoted.kind != "f" or dtype.kind in "iu" else _FLOAT32
        floats = np.result_type(narrowest, *(kind for kind in (promoted, dtype) if kind.kind == "f"))
        kinds = [result_dtype([operand]) for operand in operands]
        natural = tuple(floats if k.kind == "f" else k if k.kind == "b" or k == np.uint64 else INT64 for k in kinds)
        working = dtype if dtype in MACHINE_DTYPES else _FLOAT32
        make = functools.partial(self._make, natural, attrs, floats, working)
        op, dtypes = self._variant((natural, floats, working), attrs, make)
        return converted(apply(op, *broadcast_together(list(map(converted, operands, dtypes)))), dtype)

    def _make(
        self, natural: Sequence[DType], attrs: dict[str, Any], floats: DType, dtype: DType
    ) -> tuple[Op, Sequence[DType]]:
        def try_trace(dtypes: Sequence[DType]) -> ScalarTrace | None:
            if np.uint64 in dtypes:
                return None
            return trace_scalar_body(self._body, dtypes, attrs, floats, dtype, self._location)

        dtypes, traced = natural, try_trace(natural)
        # As for a ufunc, integer inputs are converted if the result is a float, unless the body needs integers.
        as_floats = tuple(floats if kind.kind in "iu" else kind for kind in natural)
        may_convert = dtype.kind == "f" and as_floats != natural and not (traced and traced.divides_integers)
        if may_convert and (with_floats := try_trace(as_floats)):
            dtypes, traced = as_floats, with_floats
        evaluate, body = self._inlined(*traced) if traced else self._by_numba(dtypes, attrs, dtype)

        def result(*specs: Spec) -> Spec:
            return Spec(specs[0].shape, dtype)

        def remake() -> Op:
            return self._make(natural, attrs, floats, dtype)[0]

        return self._op(attrs, evaluate=evaluate, result=result, kind=Elementwise(body), remake=remake), dtypes

    def _failure(self, error: type[Exception], message: str) -> Failure:
        detail = f": {message}" if message else ""
        return Failure(error, located(f"the op {self._name} failed{detail}", self._location))

    def _inlined(self, graph: DataflowGraph, raised: Sequence[Failure]) -> _Implementations:
        """Implements the op from the graph of its body, which vectorises as built-in ops do."""
        graph = remove_dead_code(merge_common_subexpressions(simplify(graph)))
        failures, function = [self._failure(f.error, f.message) for f in raised], scalar_function(graph)

        def evaluate(*arrays: Array) -> Array:
            values, *conditions = interpret(graph, arrays)
            for failure, is_raised in zip(failures, conditions, strict=True):
                if arrays[0].size and is_raised.any():
                    self._raise(failure)
            return values if values.shape == arrays[0].shape else np.full(arrays[0].shape, values)

        def body(*operands: Expr) -> Expr:
            value, *conditions = function(*operands)
            for failure, is_raised in zip(failures, conditions, strict=True):
                value = require(~is_raised, value, failure)
            return value

        return evaluate, body

    def _by_numba(self, dtypes: Sequence[DType], attrs: dict[str, Any], dtype: DType) -> _Implementations:
        """Implements the op as a call to the body, compiled by Numba, for each element."""
        with self._compiling():
            from fusedflow._compiler.backends.cpu import foreign_code

            function = self._rebinder()
            run = foreign_code.compile_elementwise_loop(
                function(self._body), dtypes, dtype, map(function, attrs.values())
            )
        failure = self._failure(InvalidArgumentError, "its body raised an error")

        def evaluate(*arrays: Array) -> Array:
            values, operands = (
                np.empty(arrays[0].shape, dtype),
                [np.require(x, requirements=["C", "A"]) for x in arrays],
            )
            if run.call(values.size, *(array.ctypes.data for array in (values, *operands))):
                self._raise(failure)
            return values

        return evaluate, lambda *operands: foreign(run.address, operands, dtype, failure)

    def _raise(self, failure: Failure) -> None:
        error = failure.exception()
        error.add_note(located("  called").replace("\n  at", " at", 1))
        raise error


@overload
def elementwise_op(fn: Callable[..., Any], **rules: Any) -> ElementwiseOp: ...
@overload
def elementwise_op(fn: None = None, **rules: Any) -> Callable[[Callable[..., Any]], ElementwiseOp]: ...
def elementwise_op(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    gradient: Rule | None = None,
    jvp: Rule | None = None,
    dtype: Any = None,
    implements: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Makes a broadcasting, fusable op from a function of scalars. Its keyword-only parameters are static attributes.

    Args:
        gradient: `gradient(g, y, *inputs, **attrs)` is array code that returns a cotangent, or None, for each input.
        jvp: `jvp(tangents, y, *inputs, **attrs)` returns the tangent, if that cannot be derived from the gradient.
        dtype: the result's dtype. The default is the inputs' promoted dtype, or float64 for ints and bools.
        implements: a ufunc or NumPy function that should dispatch to this op.
        name: the op's name. The default is the function's.

    Example:
        >>> @ff.elementwise_op(gradient=lambda g, y, x: g * (x > 0))
        ... def relu(x):
        ...     return x if x > 0 else 0.0
        >>> ff.grad(lambda x: relu(x).sum())(np.array([-1.0, 2.0]))
        array([0., 1.])
    """
    make = functools.partial(ElementwiseOp, gradient=gradient, jvp=jvp, dtype=dtype, implements=implements, name=name)
    return make if fn is None else make(fn)
