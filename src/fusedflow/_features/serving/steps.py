"""A call of a batched function from traced code: an op that joins the queue, and waits for its rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._features.serving.merging import check_assigns_nothing, has_rows, row_count, row_fault
from fusedflow._frontend.ops.rules import Axes, all_batched
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.recording import replayed_graph, replaying
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor, wrap
from fusedflow._frontend.tracing.trace import current_trace, tracing
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._frontend.transforms.derivatives import present, refilled
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Array, Spec
from fusedflow._jit.attempt import call_within_trace
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError, FusedFlowError, NoGradientError, ShapeError, TraceError

#: `wait(arguments, values of variables)` gives the result.
Wait = Callable[[Any, Mapping[Variable, Array]], Any]


def _traced_result(name: str, fn: Callable[..., Any], outline: Any) -> tuple[Any, list[Variable]]:
    """The result, as TensorSpecs, and the variables that the body reads."""
    outer: Any = current_trace()

    def refuse(tensor: Any) -> NoReturn:
        raise TraceError(located(f"{name} is shared by many runs, so it cannot close over {tensor.name!r}"))

    def stand_in(leaf: Any) -> Any:
        is_spec = isinstance(leaf, TensorSpec)
        return wrap(trace.parameter(Spec(leaf.shape, leaf.dtype)), trace, Layout.DENSE) if is_spec else leaf

    graph = replayed_graph()
    with tracing() as trace, replaying(graph, refuse):
        args, kwargs = map_leaves(stand_in, outline, TensorSpec)
        result = map_leaves(
            lambda y: TensorSpec(*as_tensor(y)._spec) if has_rows(y) else y,
            call_within_trace(fn, args, kwargs, makes_stores=False),
        )
    check_assigns_nothing(name, trace.variables_written)
    outer.root.has_made_variables |= trace.has_made_variables
    return result, list(trace.variables_read)


def _fixed(name: str, leaf: Any) -> Any:
    is_number = isinstance(leaf, Tensor) and leaf._is_scalar and leaf._graph is None
    if not is_number:
        return leaf
    value = leaf._values(
        f"a number that selects a queue of {name}", "Pass it as a Python number, or with one for each row"
    )
    return float(value) if type(leaf) is WeakFloat else value[()]


def record_call(name: str, fn: Callable[..., Any], jit: bool, result: Rule | None, wait: Wait, arguments: Any) -> Any:
    arguments = map_leaves(lambda leaf: _fixed(name, leaf), arguments)
    tensors = [as_tensor(leaf) for leaf in leaves_of(arguments) if has_rows(leaf)]
    rows, specs = row_count(name, tensors), (TensorSpec(*x._spec) for x in tensors)
    outline = map_leaves(lambda leaf: next(specs) if has_rows(leaf) else leaf, arguments)
    if jit:
        declared, variables = _traced_result(name, fn, outline)
    elif result is None:
        raise TraceError(
            located(f"{name} has jit=False, so in a function or a graph it needs result=, as array_op does")
        )
    else:
        declared, variables = result(*outline[0], **outline[1]), []
    outputs = [leaf for leaf in leaves_of(declared, TensorSpec) if leaf is not None]
    if fault := row_fault(name, outputs, rows):
        raise ShapeError(located(fault))
    op = _op(name, wait, outline, len(tensors), variables, outputs)
    results = iter(apply_multiple(op, *tensors, *map(as_tensor, variables)))
    return map_leaves(lambda leaf: None if leaf is None else next(results), declared, TensorSpec)


def _op(name: str, wait: Wait, outline: Any, count: int, variables: Sequence[Variable], outputs: Sequence[Any]) -> Op:
    """Its operands are `count` arrays, and then the values of the variables."""

    def result(first: Any, *_: Any) -> tuple[Spec, ...]:
        return tuple(Spec((first.shape[0], *y.shape[1:]), y.dtype) for y in outputs)

    def evaluate(*arrays: Array) -> tuple[Array, ...]:
        given, pairs = iter(arrays), zip(variables, arrays[count:], strict=True)
        arguments = map_leaves(lambda x: next(given) if isinstance(x, TensorSpec) else x, outline, TensorSpec)
        try:
            found = present(wait(arguments, {v: x for v, x in pairs if v._graph or x is not v._slot.value}))
        except Exception as error:
            if not isinstance(error, FusedFlowError):
                error.add_note(f"  in the batched function {name}")
            raise
        if (specs := tuple(Spec(y.shape, y.dtype) for y in found)) != result(*arrays):
            gave, due = (", ".join(map(str, side)) for side in (specs, result(*arrays)))
            raise DTypeError(located(f"{name} gave {gave}, but {due} was expected"))
        return tuple(found)

    def batch(inputs: Sequence[Tensor], axes: Axes) -> tuple[list[Any], int]:
        """Rows are independent, so lanes are only more of them."""
        if 0 in axes[count:]:
            raise TraceError(located(f"under vmap, {name} cannot read a variable that differs between lanes"))
        lanes = all_batched(inputs[:count], axes[:count])
        both = lanes[0].shape[:2]
        flat = (x.reshape(both[0] * both[1], *x.shape[2:]) for x in lanes)
        return [y.reshape(*both, *y.shape[1:]) for y in apply_multiple(op, *flat, *inputs[count:])], 0

    # As an effect it is never folded, which would freeze the variables that it reads.
    op = Op(name, evaluate, result, effectful=True, needs_caller=True, batch=batch, **_no_derivatives(name))
    return op


def _no_derivatives(name: str) -> dict[str, Any]:
    def refuse(*_: Any) -> NoReturn:
        raise NoGradientError(located(f"{name} is not differentiable. Wrap its result in ff.stop_gradient"))

    return {"pullback": refuse, "jvp": refuse}


def without_gradient(name: str, result: Any, arguments: Any) -> Any:
    """A finished call's result, as tensors that a tape takes to depend on the arguments."""
    outputs = list(map(as_tensor, present(result)))
    op = Op(name, lambda *arrays: arrays[: len(outputs)], NotImplemented, needs_caller=True, **_no_derivatives(name))
    inputs = (as_tensor(leaf) for leaf in leaves_of(arguments) if isinstance(leaf, Tensor))
    return refilled(result, apply_multiple(op, *outputs, *inputs))
