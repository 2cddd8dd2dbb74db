"""What the rules of `cond`, `scan` and `while_loop` do to the graphs that they hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._frontend.ops.indexing import GATHER
from fusedflow._frontend.ops.rules import Cotangent
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.tape import Step, Tape, is_inexact
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, distinct, traced_value, wrap
from fusedflow._frontend.tracing.trace import charged_to, tracing
from fusedflow._frontend.transforms.batching import Lanes, batched_node
from fusedflow._frontend.transforms.bodies import inline, without_effects
from fusedflow._frontend.transforms.forward import push_forward
from fusedflow._frontend.transforms.reverse import sweep, zeros_like
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.interpreter import interpret
from fusedflow._ir.op import Op
from fusedflow._ir.properties import is_total
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import PARAMETER, uniform_constant

T = TypeVar("T")
#: From tensors to a list of them.
Flat = Callable[..., Sequence[Any]]


def split(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Runs of these lengths, and then the rest."""
    rest = iter(items)
    return [*([next(rest) for _ in range(length)] for length in lengths), list(rest)]


def chosen(items: Sequence[T], flags: Sequence[Any]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def scattered(items: Sequence[T], flags: Sequence[Any]) -> list[T | None]:
    """The inverse of `chosen`."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def or_zeros(items: Sequence[Tensor | None], models: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(model) if item is None else item for item, model in zip(items, models, strict=True)]


def run(graph: DataflowGraph, *arrays: Array) -> list[Array]:
    return interpret(graph, arrays, current_options().check_nans)


def record(op: Op, operands: Sequence[Tensor], **attrs: Any) -> list[Tensor]:
    has_effects = any(isinstance(attribute, DataflowGraph) and attribute.effects for attribute in attrs.values())
    return apply_multiple(replace(op, effectful=True) if has_effects else op, *operands, **attrs)


def as_pure_function(graph: DataflowGraph) -> Flat:
    """The graph as a function, for a derivative that has to compute it again."""
    pure = without_effects(graph, graph.outputs)
    return lambda *operands: inline(pure, operands)


def expansion(node: Node, function: Flat) -> list[Value]:
    """The results of `function` on the operands of a finished node, for use in its place."""
    with tracing() as trace, charged_to(node.location, node.device):
        parameters = [wrap(trace.parameter(value.spec), trace, Layout.DENSE) for value in node.inputs]
        results = list(map(traced_value, function(*parameters)))
    values = dict(zip(map(Value, trace.parameters), node.inputs, strict=True))
    control = node.control
    for old in trace.nodes:
        if old.op is not PARAMETER:
            new = old.rewired(tuple(values[value] for value in old.inputs), control if old.inputs else ())
            control += (new,) * new.op.effectful
            values.update(zip(old.results, new.results, strict=True))
    return [values[value] for value in results]


def dependence_fixpoint(
    body: DataflowGraph, marked: Sequence[Any], carries: int, by_derivatives: bool
) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs come to depend on the marked inputs, as the first few go round and round."""
    inputs = list(map(bool, marked))
    while True:
        reached = set(map(Value, chosen(body.inputs, inputs)))
        for node in body.nodes:
            sources = chosen(node.inputs, Step.of(node).active) if by_derivatives else node.inputs
            if not reached.isdisjoint(sources):
                reached.update(filter(is_inexact, node.results) if by_derivatives else node.results)
        outputs = [value in reached for value in body.outputs]
        grown = [*(old or new for old, new in zip(inputs[:carries], outputs, strict=False)), *inputs[carries:]]
        if grown == inputs:
            return inputs, [*inputs[:carries], *outputs[carries:]]
        inputs = grown


def _taped(function: Flat, operands: Sequence[Tensor], active: Sequence[Any]) -> tuple[Tape, list[Value], list[Tensor]]:
    operands = [distinct(x) if is_active else x for x, is_active in zip(operands, active, strict=True)]
    sources = list(map(traced_value, chosen(operands, active)))
    with Tape() as tape:
        for source in sources:
            tape.track(source)
        return tape, sources, list(function(*operands))


def pulled_back(
    function: Flat, operands: Sequence[Tensor], active: Sequence[Any], seeds: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The cotangent of each active operand, given those of the results."""
    tape, sources, results = _taped(function, operands, active)
    given = [(traced_value(y), Cotangent(g)) for y, g in zip(results, seeds, strict=True) if g is not None]
    return [g.materialized() if g else None for g in sweep(tape.steps, given, sources)]


def pushed_forward(
    function: Flat, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """The results, and their tangents."""
    active = [tangent is not None for tangent in tangents]
    tape, sources, results = _taped(function, operands, active)
    seeds: Any = list(zip(sources, chosen(tangents, active), strict=True))
    return results, or_zeros(push_forward(tape.steps, seeds, list(map(traced_value, results))), results)


def dense_cotangents(incoming: Sequence[Cotangent | None]) -> list[Tensor | None]:
    return [g.materialized() if g else None for g in incoming]


def nonzero_tangents(tangents: Sequence[Tensor]) -> list[bool]:
    return [is_inexact(t) and uniform_constant(traced_value(t)) != 0 for t in tangents]


def in_lanes(graph: DataflowGraph, operands: Sequence[Tensor], is_batched: Sequence[Any]) -> list[Lanes]:
    return inline(
        graph, [Lanes(x, 0 if on else None) for x, on in zip(operands, is_batched, strict=True)], batched_node
    )


def is_harmless(graph: DataflowGraph) -> bool:
    """Whether it may be run on operands that it was not meant for."""
    return all(is_total(node) for node in graph.nodes if node.inputs)


def per_lane(mask: Any, if_true: Tensor, if_false: Tensor) -> Any:
    return np.where(mask.reshape(len(mask), *[1] * (if_true.ndim - 1)), if_true, if_false)


def in_chosen_lanes(
    graph: DataflowGraph, operands: Sequence[Tensor], is_batched: Sequence[Any], mask: Any
) -> list[Tensor]:
    """The graph's results where `mask` holds. If it might fail or never end, the other lanes copy a chosen one."""
    if len(mask) and not is_harmless(graph):
        first, pairs = mask.argmax(), zip(operands, is_batched, strict=True)
        operands = [per_lane(mask, x, apply(GATHER, x, first)) if on else x for x, on in pairs]
    return [lanes.in_full(len(mask)) for lanes in in_lanes(graph, operands, is_batched)]
