"""The `cond` op. Its operands are the predicate, followed by every value that either branch captures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedflow._base.locations import user_location
from fusedflow._frontend.control.bodies import (
    FlatFunction,
    as_pure_function,
    batch_graph,
    batch_graph_masked,
    batched_where,
    compress,
    dense_cotangents,
    flat_jvp,
    flat_vjp,
    is_speculatable,
    nonzero_tangents,
    or_zeros,
    record,
    run,
    uncompress,
)
from fusedflow._frontend.control.while_op import WHILE, repeat
from fusedflow._frontend.ops.rules import Axes, Cotangent, batch_size, filled, lower_to_function
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor, traced_value
from fusedflow._frontend.transforms.batching import looped_op
from fusedflow._frontend.transforms.bodies import ClosedGraph, inline, trace_body
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.op import Op
from fusedflow._ir.properties import alias_chain, has_side_effects
from fusedflow._ir.structural import PARAMETER, UNSET

AT_MOST_ONCE = replace(WHILE, name="cond")


def record_branches(predicate: Tensor, *bodies: ClosedGraph) -> list[Tensor]:
    """Records a `cond` of two traced branches, after giving both the same list of inputs."""
    shared = list(dict.fromkeys(traced_value(x) for body in bodies for x in body.captured))

    def widened(body: ClosedGraph) -> DataflowGraph:
        own = dict(zip(map(traced_value, body.captured), body.graph.inputs, strict=True))
        inputs = tuple(own.get(x) or make_node(PARAMETER, (), {"spec": x.spec}, user_location()) for x in shared)
        return replace(body.graph, nodes=(*inputs, *body.graph.nodes[len(own) :]), inputs=inputs)

    if_true, if_false = map(widened, bodies)
    return record(COND, [predicate, *map(tensor_of, shared)], if_true=if_true, if_false=if_false)


def branch(predicate: Tensor, if_true: FlatFunction, if_false: FlatFunction) -> list[Tensor]:
    """Traces and records a `cond`. The branches take no arguments, and return tensors of matching specs."""
    return record_branches(predicate, *(trace_body(function, [], "a branch") for function in (if_true, if_false)))


def _as_loops(node: Node) -> list[Value]:
    """Lowers `cond` to two loops that each run at most once.

    If a result is an operand or an update of one, its carry starts as that operand, so the update can be in place.
    """
    graphs: list[DataflowGraph] = [node.attrs["if_true"], node.attrs["if_false"]]
    #: Maps an operand's index to the index of the result that it initializes.
    result_of_operand: dict[int, int] = {}
    for graph in graphs:
        for place, output in enumerate(graph.outputs):
            *_, origin = alias_chain(output)
            if origin.node.op is PARAMETER and place not in result_of_operand.values():
                result_of_operand.setdefault(graph.inputs.index(origin.node), place)

    def loops(predicate: Tensor, *operands: Tensor) -> list[Tensor]:
        starts = {place: operands[operand] for operand, place in result_of_operand.items()}
        results = [starts[at] if at in starts else apply(UNSET, spec=spec) for at, spec in enumerate(node.specs)]
        for graph, is_taken in zip(graphs, (predicate, ~predicate), strict=True):

            def once(_flag: Tensor, *carries: Tensor, graph: DataflowGraph = graph) -> list[Any]:
                return [
                    False,
                    *inline(
                        graph,
                        [
                            carries[result_of_operand[at]] if at in result_of_operand else x
                            for at, x in enumerate(operands)
                        ],
                    ),
                ]

            _, *results = repeat(once, [is_taken, *results], AT_MOST_ONCE, repeats=False)
        return results

    return lower_to_function(node, loops)


def _pullback(
    incoming: Sequence[Cotangent | None],
    _results: Sequence[Tensor],
    operands: Sequence[Tensor],
    active: Sequence[bool],
    **graphs: DataflowGraph,
) -> list[Tensor | None]:
    predicate, *inputs = operands
    seeds = dense_cotangents(incoming)

    def backward(graph: DataflowGraph) -> FlatFunction:
        return lambda: or_zeros(
            flat_vjp(as_pure_function(graph), inputs, active[1:], seeds), compress(operands, active)
        )

    return uncompress(branch(predicate, *map(backward, graphs.values())), active)


def _jvp(
    tangents: Sequence[Tensor], _y: Any, predicate: Tensor, *inputs: Tensor, **graphs: DataflowGraph
) -> list[Tensor]:
    active = nonzero_tangents(tangents[1:])
    given = uncompress(compress(tangents[1:], active), active)

    def forward(graph: DataflowGraph) -> FlatFunction:
        return lambda: flat_jvp(as_pure_function(graph), inputs, given)[1]

    return branch(predicate, *map(forward, graphs.values()))


def _batch(inputs: Sequence[Tensor], axes: Axes, **graphs: DataflowGraph) -> tuple[list[Tensor], int]:
    (predicate, *operands), size = inputs, batch_size(inputs, axes)
    is_batched = [axis == 0 for axis in axes[1:]]

    def uniform(graph: DataflowGraph) -> FlatFunction:
        return lambda: [lanes.with_batch_axis(size) for lanes in batch_graph(graph, operands, is_batched)]

    def divergent(graph: DataflowGraph, mask: Any) -> list[Tensor]:
        def taken() -> list[Tensor]:
            return batch_graph_masked(graph, operands, is_batched, mask)

        def skipped() -> list[Tensor]:
            return [filled((size, *value.spec.shape), 0, value.spec.dtype) for value in graph.outputs]

        return taken() if is_speculatable(graph) else branch(mask.any(), taken, skipped) if size else skipped()

    if axes[0] is None:
        return branch(predicate, *map(uniform, graphs.values())), 0
    if any(map(has_side_effects, graphs.values())):
        return apply_multiple(looped_op(replace(COND, effectful=True), tuple(axes)), *inputs, **graphs), 0
    sides = map(divergent, graphs.values(), (predicate, ~as_tensor(predicate)))
    return [batched_where(predicate, *pair) for pair in zip(*sides, strict=True)], 0


COND: Op = Op(
    "cond",
    lambda predicate, *arrays, if_true, if_false: tuple(run(if_true if predicate else if_false, *arrays)),
    lambda *_, if_true, if_false: tuple(value.spec for value in if_true.outputs),
    simplify=_as_loops,
    pullback=_pullback,
    jvp=_jvp,
    batch=_batch,
)
