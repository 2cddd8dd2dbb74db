"""The op of `cond`. Its operands are the predicate, and then all that either branch uses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedflow._base.locations import user_location
from fusedflow._frontend.control.bodies import (
    Flat,
    as_pure_function,
    chosen,
    dense_cotangents,
    expansion,
    in_chosen_lanes,
    in_lanes,
    is_harmless,
    nonzero_tangents,
    or_zeros,
    per_lane,
    pulled_back,
    pushed_forward,
    record,
    run,
    scattered,
)
from fusedflow._frontend.control.repeating import WHILE, repeat
from fusedflow._frontend.ops.rules import Axes, batch_size, filled
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor, traced_value
from fusedflow._frontend.transforms.batching import looped
from fusedflow._frontend.transforms.bodies import Body, inline, trace_body
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.op import Op
from fusedflow._ir.properties import versions
from fusedflow._ir.structural import PARAMETER, UNSET

_AT_MOST_ONCE = replace(WHILE, name="cond")


def record_branches(predicate: Tensor, *bodies: Body) -> list[Tensor]:
    shared = list(dict.fromkeys(traced_value(x) for body in bodies for x in body.captured))

    def widened(body: Body) -> DataflowGraph:
        own = dict(zip(map(traced_value, body.captured), body.graph.inputs, strict=True))
        inputs = tuple(own.get(x) or make_node(PARAMETER, (), {"spec": x.spec}, user_location()) for x in shared)
        return replace(body.graph, nodes=(*inputs, *body.graph.nodes[len(own) :]), inputs=inputs)

    if_true, if_false = map(widened, bodies)
    return record(COND, [predicate, *map(tensor_of, shared)], if_true=if_true, if_false=if_false)


def branch(predicate: Tensor, if_true: Flat, if_false: Flat) -> list[Tensor]:
    """The functions take no arguments, and give like tensors."""
    return record_branches(predicate, *(trace_body(function, [], "a branch") for function in (if_true, if_false)))


def _as_loops(node: Node) -> list[Value]:
    """Two loops that run at most once. A result that is an operand, perhaps updated, starts as that operand."""
    graphs: list[DataflowGraph] = [node.attrs["if_true"], node.attrs["if_false"]]
    homes: dict[int, int] = {}
    for graph in graphs:
        for place, output in enumerate(graph.outputs):
            *_, origin = versions(output)
            if origin.node.op is PARAMETER and place not in homes.values():
                homes.setdefault(graph.inputs.index(origin.node), place)

    def loops(predicate: Tensor, *operands: Tensor) -> list[Tensor]:
        starts = {place: operands[operand] for operand, place in homes.items()}
        results = [starts[at] if at in starts else apply(UNSET, spec=spec) for at, spec in enumerate(node.specs)]
        for graph, is_taken in zip(graphs, (predicate, ~predicate), strict=True):

            def once(_flag: Tensor, *carries: Tensor, graph: DataflowGraph = graph) -> list[Any]:
                return [
                    False,
                    *inline(graph, [carries[homes[at]] if at in homes else x for at, x in enumerate(operands)]),
                ]

            _, *results = repeat(once, [is_taken, *results], _AT_MOST_ONCE, repeats=False)
        return results

    return expansion(node, loops)


def _pullback(incoming: Any, _results: Any, operands: Any, active: Any, **graphs: DataflowGraph) -> list[Tensor | None]:
    predicate, *inputs = operands
    seeds = dense_cotangents(incoming)

    def backward(graph: DataflowGraph) -> Flat:
        return lambda: or_zeros(
            pulled_back(as_pure_function(graph), inputs, active[1:], seeds), chosen(operands, active)
        )

    return scattered(branch(predicate, *map(backward, graphs.values())), active)


def _jvp(
    tangents: Sequence[Tensor], _y: Any, predicate: Tensor, *inputs: Tensor, **graphs: DataflowGraph
) -> list[Tensor]:
    active = nonzero_tangents(tangents[1:])
    given = scattered(chosen(tangents[1:], active), active)

    def forward(graph: DataflowGraph) -> Flat:
        return lambda: pushed_forward(as_pure_function(graph), inputs, given)[1]

    return branch(predicate, *map(forward, graphs.values()))


def _batch(inputs: Sequence[Tensor], axes: Axes, **graphs: DataflowGraph) -> tuple[list[Tensor], int]:
    (predicate, *operands), size = inputs, batch_size(inputs, axes)
    is_batched = [axis == 0 for axis in axes[1:]]

    def together(graph: DataflowGraph) -> Flat:
        return lambda: [lanes.in_full(size) for lanes in in_lanes(graph, operands, is_batched)]

    def apart(graph: DataflowGraph, mask: Any) -> list[Tensor]:
        def taken() -> list[Tensor]:
            return in_chosen_lanes(graph, operands, is_batched, mask)

        def skipped() -> list[Tensor]:
            return [filled((size, *value.spec.shape), 0, value.spec.dtype) for value in graph.outputs]

        return taken() if is_harmless(graph) else branch(mask.any(), taken, skipped) if size else skipped()

    if axes[0] is None:
        return branch(predicate, *map(together, graphs.values())), 0
    if any(graph.effects for graph in graphs.values()):
        return apply_multiple(looped(replace(COND, effectful=True), tuple(axes)), *inputs, **graphs), 0
    sides = map(apart, graphs.values(), (predicate, ~as_tensor(predicate)))
    return [per_lane(predicate, *pair) for pair in zip(*sides, strict=True)], 0


COND: Op = Op(
    "cond",
    lambda predicate, *arrays, if_true, if_false: tuple(run(if_true if predicate else if_false, *arrays)),
    lambda *_, if_true, if_false: tuple(value.spec for value in if_true.outputs),
    simplify=_as_loops,
    pullback=_pullback,
    jvp=_jvp,
    batch=_batch,
)
