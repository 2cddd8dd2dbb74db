"""Calls of a batched function from traced code. Each becomes an op that joins the queue and waits for its rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._features.serving.merging import check_assigns_nothing, has_rows, row_count, row_count_error
from fusedflow._frontend.ops.rules import Axes, all_batched
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.recording import replayed_graph, replaying
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor, wrap
from fusedflow._frontend.tracing.trace import current_trace, tracing
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._frontend.transforms.derivatives import flatten_non_none, unflatten_non_none
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Array, Spec
from fusedflow._jit.attempt import call_within_trace
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError, FusedFlowError, NoGradientError, ShapeError, TraceError

#: `wait(arguments, variable_values)` queues a call, and returns its result.
Wait = Callable[[Any, Mapping[Variable, Array]], Any]


def _traced_result(name: str, fn: Callable[..., Any], abstract_args: Any) -> tuple[Any, list[Variable]]:
    """Traces the body. Returns its result with a TensorSpec for each array, and the variables that it reads."""
    outer: Any = current_trace()

    def refuse(tensor: Any) -> NoReturn:
        raise TraceError(located(f"{name} is shared by many runs, so it cannot close over {tensor.name!r}"))

    def as_parameter(leaf: Any) -> Any:
        is_spec = isinstance(leaf, TensorSpec)
        return wrap(trace.parameter(Spec(leaf.shape, leaf.dtype)), trace, Contiguity.DENSE) if is_spec else leaf

    graph = replayed_graph()
    with tracing() as trace, replaying(graph, refuse):
        args, kwargs = map_leaves(as_parameter, abstract_args, TensorSpec)
        result = map_leaves(
            lambda y: TensorSpec(*as_tensor(y)._spec) if has_rows(y) else y,
            call_within_trace(fn, args, kwargs, makes_stores=False),
        )
    check_assigns_nothing(name, trace.variables_written)
    outer.root.has_made_variables |= trace.has_made_variables
    return result, list(trace.variables_read)


def _concrete_scalar(name: str, leaf: Any) -> Any:
    """Replaces a traced scalar argument by its concrete value, which is needed to select a queue."""
    is_number = isinstance(leaf, Tensor) and leaf._is_scalar and leaf._graph is None
    if not is_number:
        return leaf
    value = leaf._values(
        f"a number that selects a queue of {name}", "Pass it as a Python number, or with one for each row"
    )
    return float(value) if type(leaf) is WeakFloat else value[()]


def record_call(name: str, fn: Callable[..., Any], jit: bool, result: Rule | None, wait: Wait, arguments: Any) -> Any:
    arguments = map_leaves(lambda leaf: _concrete_scalar(name, leaf), arguments)
    tensors = [as_tensor(leaf) for leaf in leaves_of(arguments) if has_rows(leaf)]
    rows, specs = row_count(name, tensors), (TensorSpec(*x._spec) for x in tensors)
    abstract_args = map_leaves(lambda leaf: next(specs) if has_rows(leaf) else leaf, arguments)
    if jit:
        declared, variables = _traced_result(name, fn, abstract_args)
    elif result is None:
        raise TraceError(
            located(f"{name} has jit=False, so in a function or a graph it needs result=, as array_op does")
        )
    else:
        declared, variables = result(*abstract_args[0], **abstract_args[1]), []
    outputs = [leaf for leaf in leaves_of(declared, TensorSpec) if leaf is not None]
    if problem := row_count_error(name, outputs, rows):
        raise ShapeError(located(problem))
    op = _make_op(name, wait, abstract_args, len(tensors), variables, outputs)
    results = iter(apply_multiple(op, *tensors, *map(as_tensor, variables)))
    return map_leaves(lambda leaf: None if leaf is None else next(results), declared, TensorSpec)


def _make_op(
    name: str, wait: Wait, abstract_args: Any, count: int, variables: Sequence[Variable], outputs: Sequence[Any]
) -> Op:
    """Builds the op for a call. Its operands are `count` arrays, and then the values of `variables`."""

    def result(first: Any, *_: Any) -> tuple[Spec, ...]:
        return tuple(Spec((first.shape[0], *y.shape[1:]), y.dtype) for y in outputs)

    def evaluate(*arrays: Array) -> tuple[Array, ...]:
        given, pairs = iter(arrays), zip(variables, arrays[count:], strict=True)
        arguments = map_leaves(lambda x: next(given) if isinstance(x, TensorSpec) else x, abstract_args, TensorSpec)
        try:
            found = flatten_non_none(wait(arguments, {v: x for v, x in pairs if v._graph or x is not v._slot.value}))
        except Exception as error:
            if not isinstance(error, FusedFlowError):
                error.add_note(f"  in the batched function {name}")
            raise
        if (specs := tuple(Spec(y.shape, y.dtype) for y in found)) != result(*arrays):
            actual, expected = (", ".join(map(str, side)) for side in (specs, result(*arrays)))
            raise DTypeError(located(f"{name} gave {actual}, but {expected} was expected"))
        return tuple(found)

    def batch(inputs: Sequence[Tensor], axes: Axes) -> tuple[list[Any], int]:
        """The `vmap` rule. Rows are independent, so the mapped axis is flattened into them."""
        if 0 in axes[count:]:
            raise TraceError(located(f"under vmap, {name} cannot read a variable that differs between lanes"))
        lanes = all_batched(inputs[:count], axes[:count])
        leading = lanes[0].shape[:2]
        flat = (x.reshape(leading[0] * leading[1], *x.shape[2:]) for x in lanes)
        return [y.reshape(*leading, *y.shape[1:]) for y in apply_multiple(op, *flat, *inputs[count:])], 0

    # It is marked effectful to prevent constant folding, which would freeze the variables that it reads.
    op = Op(name, evaluate, result, effectful=True, needs_caller=True, batch=batch, **_no_derivatives(name))
    return op


def _no_derivatives(name: str) -> dict[str, Any]:
    def refuse(*_: Any) -> NoReturn:
        raise NoGradientError(located(f"{name} is not differentiable. Wrap its result in ff.stop_gradient"))

    return {"pullback": refuse, "jvp": refuse}


def without_gradient(name: str, result: Any, arguments: Any) -> Any:
    """Wraps a finished call's result in tensors that depend on the arguments, and raise if differentiated."""
    outputs = list(map(as_tensor, flatten_non_none(result)))
    op = Op(name, lambda *arrays: arrays[: len(outputs)], NotImplemented, needs_caller=True, **_no_derivatives(name))
    inputs = (as_tensor(leaf) for leaf in leaves_of(arguments) if isinstance(leaf, Tensor))
    return unflatten_non_none(result, apply_multiple(op, *outputs, *inputs))
