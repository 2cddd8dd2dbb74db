"""`elementwise_op`: an op made from a scalar Python function, which runs inside the fused loop."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._compiler.passes.common_subexpressions import merge_common_subexpressions
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.folding import simplify
from fusedflow._features.authoring.capturing import captured_alone, captured_scalar_body, check_count
from fusedflow._features.authoring.lanes import mapped_op
from fusedflow._features.authoring.numba_calls import call_natively, compiled, slot_of
from fusedflow._features.authoring.speculation import Speculated, scalar_function, speculated
from fusedflow._features.authoring.user_op import UserOp
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.control.bodies import is_speculatable
from fusedflow._frontend.control.loop_ops import branch
from fusedflow._frontend.numpy.common import as_dtype, as_operand, broadcast_together, converted, result_dtype
from fusedflow._frontend.numpy.selections import Selection, SelectionError, elementwise
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor
from fusedflow._frontend.tracing.trace import attributed_to
from fusedflow._frontend.transforms.bodies import trace_body
from fusedflow._frontend.transforms.custom import with_rules
from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.interpreter import interpret
from fusedflow._ir.op import Elementwise, Op, Rule
from fusedflow._ir.properties import bodies
from fusedflow._ir.scalar.expr import INT64, Expr, require
from fusedflow._ir.spec import MACHINE_DTYPES, Array, DType, Spec
from fusedflow.errors import DTypeError, InvalidArgumentError

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class _Made(NamedTuple):
    #: One op for each result, or one that gives them all.
    ops: Sequence[Op]
    #: Those that its operands are converted to.
    dtypes: Sequence[DType]
    is_tuple: bool


def _nodes(graph: DataflowGraph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in bodies(node).values():
            yield from _nodes(body)


def _divides_integers(graph: DataflowGraph) -> bool:
    divisions = (node for node in _nodes(graph) if node.op.implements in (np.remainder, np.floor_divide))
    return any(node.specs[0].dtype.kind == "i" for node in divisions)


def _on_selected_values(mask: Any, function: Callable[..., Tensor], operands: Sequence[Any]) -> Tensor:
    """Applies an op under a mask. If it may raise or loop forever, a selected element replaces each masked one."""
    graph, _ = trace_body(lambda: leaves_of(function(*operands)), [], "an op")
    if len(graph.outputs) > 1:
        raise SelectionError(located("an op with several results cannot take x[mask] here"))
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
        given = [] if dtype is None else dtype if isinstance(dtype, tuple | list) else [dtype]
        self._dtypes = tuple(map(as_dtype, given))
        if any(each.kind == "c" for each in self._dtypes):
            raise DTypeError(located("an elementwise op cannot give complex values. Use array_op"))
        super().__init__(fn, name, implements, compiles_body=True, **rules)

    def _call_with_dtype(self, dtype: DType, operands: tuple[Tensor, ...]) -> Tensor:
        """Computes an integer result directly in `dtype`, since the default float64 would round large integers."""
        if dtype.kind == "f" or self._dtypes or self._body.__kwdefaults__:
            return super()._call_with_dtype(dtype, operands)
        return self._apply(operands, {}, dtype)  # type: ignore[no-any-return]

    def _as_helper(self) -> Any:
        body, dtype = self._body, self._dtypes[0] if len(self._dtypes) == 1 else None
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
        results = (dtype,) if dtype else self._dtypes or (promoted if promoted.kind == "f" else _FLOAT64,)
        # The body works in one float dtype, which is no narrower than any result.
        narrowest = _FLOAT64 if promoted.kind != "f" or any(each.kind in "iu" for each in results) else _FLOAT32
        floats = np.result_type(narrowest, *(kind for kind in (promoted, *results) if kind.kind == "f"))
        kinds = [result_dtype([operand]) for operand in operands]
        natural = tuple(floats if k.kind == "f" else k if k.kind == "b" or k == np.uint64 else INT64 for k in kinds)
        working = tuple(each if each in MACHINE_DTYPES else _FLOAT32 for each in results)
        made = self._variant(
            (natural, floats, working), attrs, functools.partial(self._make, natural, attrs, floats, working)
        )
        tensors = broadcast_together(list(map(converted, operands, made.dtypes)))
        found = [y for op in made.ops for y in apply_multiple(op, *tensors)]
        if not made.is_tuple:
            return converted(found[0], results[0])
        if rules := self._bound_rules(attrs):
            found = with_rules(self._name, found, tensors, **rules)
        return tuple(map(converted, found, itertools.cycle(results)))

    def _make(self, natural: Sequence[DType], attrs: dict[str, Any], floats: DType, results: Sequence[DType]) -> _Made:
        def capture(dtypes: Sequence[DType]) -> tuple[DataflowGraph, bool] | None:
            if np.uint64 in dtypes:
                return None
            found = captured_scalar_body(self._name, self._body, dtypes, attrs, floats, results)
            is_native = found and all(
                n.op.kind or n.op.marker or n.op.expand or n.op.simplify or not n.inputs for n in _nodes(found[0])
            )
            return found if is_native else None

        dtypes, captured = natural, capture(natural)
        # As for a ufunc, integer inputs are converted if the result is a float, unless the body needs integers.
        natural = tuple(natural)
        as_floats = tuple(floats if kind.kind in "iu" else kind for kind in natural)
        may_convert = as_floats != natural and not (captured and _divides_integers(captured[0]))
        if may_convert and all(each.kind == "f" for each in results) and (with_floats := capture(as_floats)):
            dtypes, captured = as_floats, with_floats
        if captured and floats == _FLOAT32 and any(node.attrs.get("repeats") for node in _nodes(captured[0])):
            # A loop that is written to converge in Python's floats might never end in float32.
            return self._make([_FLOAT64 if kind.kind == "f" else kind for kind in natural], attrs, _FLOAT64, results)
        graph, is_tuple = captured or self._by_numba(dtypes, attrs, results)
        check_count(self._name, results, len(graph.outputs))

        def fields(place: int) -> dict[str, Any]:
            rules = {} if is_tuple else self._bound_rules(attrs)
            return rules | {"remake": lambda: self._make(natural, attrs, floats, results).ops[place]}

        if flat := speculated(graph):
            return _Made([self._inlined(flat, at, fields(at)) for at in range(len(graph.outputs))], dtypes, is_tuple)
        return _Made([mapped_op(self._name, graph, **fields(0))], dtypes, is_tuple)

    def _inlined(self, flat: Speculated, place: int, fields: dict[str, Any]) -> Op:
        """Makes the op for one result of a body that has no loop. It vectorises as built-in ops do."""
        failures, whole = flat.failures, flat.graph
        outputs = (whole.outputs[place], *whole.outputs[len(whole.outputs) - len(failures) :])
        graph = remove_dead_code(merge_common_subexpressions(simplify(replace(whole, outputs=outputs))))
        function, dtype = scalar_function(graph), outputs[0].spec.dtype

        def evaluate(*arrays: Array) -> Array:
            arrays = np.broadcast_arrays(*arrays)  # Another op's body passes its constants as they are.
            values, *conditions = interpret(graph, arrays)
            for failure, is_raised in zip(failures, conditions, strict=True):
                if arrays[0].size and is_raised.any():
                    error = failure.exception()
                    error.add_note(located("  called").replace("\n  at", " at", 1))
                    raise error
            return values if values.shape == arrays[0].shape else np.full(arrays[0].shape, values)

        def body(*operands: Expr) -> Expr:
            value, *conditions = function(*operands)
            for failure, is_raised in zip(failures, conditions, strict=True):
                value = require(~is_raised, value, failure)
            return value

        return Op(self._name, evaluate, lambda *specs: Spec(specs[0].shape, dtype), Elementwise(body), **fields)

    def _by_numba(
        self, dtypes: Sequence[DType], attrs: dict[str, Any], results: Sequence[DType]
    ) -> tuple[DataflowGraph, bool]:
        """The graph of one call of the body, as Numba compiles it."""
        specs, (function, *given) = [Spec((), dtype) for dtype in dtypes], self._for_numba(attrs)
        with self._compiling():
            native = compiled(function, [*(slot_of(spec, is_array=False) for spec in specs), *given], is_op=True)
        if not native.results or any(slot.ndim is not None or slot.dtype[0] == "c" for slot in native.results):
            raise DTypeError(
                located(f"the op {self._name} must return a real number, or a tuple of them", self._location)
            )
        outputs = [Spec((), np.dtype(slot.dtype)) for slot in native.results]

        def call(_: Any, operands: list[Tensor]) -> list[Tensor]:
            with attributed_to(self._location, ""):
                found, is_right = call_natively(native, operands, outputs)
                always_check(is_right, InvalidArgumentError, f"the op {self._name} failed: its body raised an error")
            return list(map(converted, found, itertools.cycle(results)))

        graph = captured_alone(call, specs, Mode.WHOLE)
        assert graph is not None
        return graph, native.is_tuple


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
        dtype: that of the results, or a tuple. The default is the inputs' promoted one, or float64 for ints and bools.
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
