"""Transformations of subgraphs, shared by the rules of `cond`, `scan` and `while_loop`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._frontend.ops.indexing import GATHER
from fusedflow._frontend.ops.rules import Cotangent
from fusedflow._frontend.tracing.tape import Tape, TapeEntry, is_inexact
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, identity_copy, traced_value
from fusedflow._frontend.transforms.batching import BatchedTensor, batched_node
from fusedflow._frontend.transforms.bodies import inline, without_effects
from fusedflow._frontend.transforms.forward import forward_pass
from fusedflow._frontend.transforms.reverse import backward_pass, zeros_like
from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.interpreter import interpret
from fusedflow._ir.op import Op
from fusedflow._ir.properties import has_side_effects, is_total
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import uniform_constant

T = TypeVar("T")
#: A function from tensors to a flat list of tensors.
FlatFunction = Callable[..., Sequence[Any]]


def split(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Splits `items` into consecutive lists of the given lengths, followed by a list of the remainder."""
    rest = iter(items)
    return [*([next(rest) for _ in range(length)] for length in lengths), list(rest)]


def compress(items: Sequence[T], flags: Sequence[bool]) -> list[T]:
    """The items whose flags are true, as by `itertools.compress`."""
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def uncompress(items: Sequence[T], flags: Sequence[bool]) -> list[T | None]:
    """The inverse of `compress`: puts the items where the flags are true, and None elsewhere."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def or_zeros(items: Sequence[Tensor | None], models: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(model) if item is None else item for item, model in zip(items, models, strict=True)]


def run(graph: DataflowGraph, *arrays: Array) -> list[Array]:
    return interpret(graph, arrays, current_options().check_nans)


def record(op: Op, operands: Sequence[Tensor], **attrs: Any) -> list[Tensor]:
    """Applies a control flow op, and marks it as effectful if any of its subgraphs has effects."""
    has_effects = any(
        isinstance(attribute, DataflowGraph) and has_side_effects(attribute) for attribute in attrs.values()
    )
    return apply_multiple(replace(op, effectful=True) if has_effects else op, *operands, **attrs)


def as_pure_function(graph: DataflowGraph) -> FlatFunction:
    """Wraps the graph as a function without side effects, so that a derivative can recompute it."""
    pure = without_effects(graph, graph.outputs)
    return lambda *operands: inline(pure, operands)


def dependence_fixpoint(
    body: DataflowGraph, marked: Sequence[bool], carries: int, by_derivatives: bool
) -> tuple[list[bool], list[bool]]:
    """Returns which inputs and outputs of a loop body depend on the marked inputs, over any number of iterations.

    The first `carries` outputs feed back into the inputs, so dependence is propagated to a fixed point. Each round
    marks another carry or is the last. With `by_derivatives`, only differentiable dependence counts.
    """
    inputs = list(map(bool, marked))
    while True:
        reached = set(map(Value, compress(body.inputs, inputs)))
        for node in body.nodes:
            sources = compress(node.inputs, TapeEntry.of(node).active) if by_derivatives else node.inputs
            if not reached.isdisjoint(sources):
                reached.update(filter(is_inexact, node.results) if by_derivatives else node.results)
        outputs = [value in reached for value in body.outputs]
        grown = [*(old or new for old, new in zip(inputs[:carries], outputs, strict=False)), *inputs[carries:]]
        if grown == inputs:
            return inputs, [*inputs[:carries], *outputs[carries:]]
        inputs = grown


def _taped(
    function: FlatFunction, operands: Sequence[Tensor], active: Sequence[bool]
) -> tuple[Tape, list[Value], list[Tensor]]:
    operands = [identity_copy(x) if is_active else x for x, is_active in zip(operands, active, strict=True)]
    sources = list(map(traced_value, compress(operands, active)))
    with Tape() as tape:
        for source in sources:
            tape.track(source)
        return tape, sources, list(function(*operands))


def flat_vjp(
    function: FlatFunction, operands: Sequence[Tensor], active: Sequence[bool], seeds: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Returns the cotangent of each active operand, given the cotangents of the results in `seeds`."""
    tape, sources, results = _taped(function, operands, active)
    given = [(traced_value(y), Cotangent(g)) for y, g in zip(results, seeds, strict=True) if g is not None]
    return [g.materialized() if g else None for g in backward_pass(tape.steps, given, sources)]


def flat_jvp(
    function: FlatFunction, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the function's results and their tangents."""
    active = [tangent is not None for tangent in tangents]
    tape, sources, results = _taped(function, operands, active)
    seeds: Any = list(zip(sources, compress(tangents, active), strict=True))
    return results, or_zeros(forward_pass(tape.steps, seeds, list(map(traced_value, results))), results)


def dense_cotangents(incoming: Sequence[Cotangent | None]) -> list[Tensor | None]:
    return [g.materialized() if g else None for g in incoming]


def nonzero_tangents(tangents: Sequence[Tensor]) -> list[bool]:
    return [is_inexact(t) and uniform_constant(traced_value(t)) != 0 for t in tangents]


def batch_graph(graph: DataflowGraph, operands: Sequence[Tensor], is_batched: Sequence[bool]) -> list[BatchedTensor]:
    return inline(
        graph, [BatchedTensor(x, 0 if on else None) for x, on in zip(operands, is_batched, strict=True)], batched_node
    )


def is_speculatable(graph: DataflowGraph) -> bool:
    """Whether the graph is safe to run speculatively: it always terminates, cannot fail and has no effects."""
    return all(is_total(node) for node in graph.nodes if node.inputs)


def batched_where(mask: Any, if_true: Tensor, if_false: Tensor) -> Any:
    return np.where(mask.reshape(len(mask), *[1] * (if_true.ndim - 1)), if_true, if_false)


def batch_graph_masked(
    graph: DataflowGraph, operands: Sequence[Tensor], is_batched: Sequence[bool], mask: Any
) -> list[Tensor]:
    """Batches the graph, with results that are valid only where `mask` is true.

    If the graph might fail or not terminate, the masked-out lanes run on the operands of the first active lane.
    """
    if len(mask) and not is_speculatable(graph):
        first, pairs = mask.argmax(), zip(operands, is_batched, strict=True)
        operands = [batched_where(mask, x, apply(GATHER, x, first)) if on else x for x, on in pairs]
    return [lanes.with_batch_axis(len(mask)) for lanes in batch_graph(graph, operands, is_batched)]
