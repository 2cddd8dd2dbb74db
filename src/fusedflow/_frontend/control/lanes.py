"""Maps a scalar program by a loop over the lanes, which the compiler then spreads over vector lanes and cores.

Unlike the batch rules, this keeps each lane's state in registers, and a lane that ends early costs nothing more.
"""

from collections.abc import Iterator, Sequence

from fusedflow._frontend.control.bodies import Carries, is_speculatable, repeat, unset
from fusedflow._frontend.control.loop_ops import PYTHON_LOOP
from fusedflow._frontend.ops.indexing import GATHER, UPDATE
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.tensor import apply, traced_value
from fusedflow._frontend.transforms.batching import BatchedTensor
from fusedflow._frontend.transforms.bodies import inline
from fusedflow._ir.dataflow import Flow, downstream, is_loop, reached_inputs
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Elementwise, Reduction
from fusedflow._ir.properties import has_side_effects
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import UNSET, extract

# A loop whose nodes each work on at most this many elements gains nothing from running as products of matrices.
_SCALAR_ELEMENTS = 256
# A log of this many bytes is too large to be kept for every lane at once.
_LARGE_LOG = 1 << 20


def _mapped_nodes(graph: DataflowGraph, is_mapped: Sequence[bool]) -> Iterator[tuple[Node, bool]]:
    """The nodes at any depth that differ between lanes, each with whether it is a loop where lanes diverge."""
    mapped = downstream(graph, is_mapped, Flow.VALUES)
    for node in graph.nodes:
        if is_loop(node) and not mapped.isdisjoint(node.inputs):
            inputs = reached_inputs(body := node.attrs["body"], [x in mapped for x in node.inputs], Flow.VALUES)
            yield node, inputs[0] and (node.attrs["repeats"] or not is_speculatable(body))
            yield from _mapped_nodes(body, inputs)
        elif not mapped.isdisjoint(node.inputs):
            yield node, False


def suits_a_loop(graph: DataflowGraph, operands: Sequence[BatchedTensor]) -> bool:
    if not open_trace().root.has_native_loops or has_side_effects(graph) or not any(map(is_loop, graph.nodes)):
        return False
    nodes = dict(_mapped_nodes(graph, [x.axis is not None for x in operands]))
    loops = [node for node in nodes if is_loop(node) and node.attrs["repeats"]]
    if any(x.node.op is UNSET and x.spec.nbytes >= _LARGE_LOG for node in loops for x in node.inputs):
        return True
    if not all(node.op.kind or node.op.marker or node.op.expand or node.op.simplify for node in nodes):
        return False
    inside = (node for loop in loops for node in loop.attrs["body"].nodes if node in nodes)
    sizes = (x.spec.size for n in inside if isinstance(n.op.kind, Elementwise | Reduction | None) for x in n.inputs)
    return any(nodes.values()) or (bool(loops) and max(sizes, default=0) <= _SCALAR_ELEMENTS)


def map_by_loop(graph: DataflowGraph, operands: Sequence[BatchedTensor], size: int) -> list[BatchedTensor]:
    """What is the same in every lane is computed once, before the loop."""
    varying = {node for node, x in zip(graph.inputs, operands, strict=True) if x.axis is not None}
    known = {Value(node): x for node, x in zip(graph.inputs, operands, strict=True)}
    for node in graph.nodes:
        if any(x.node in varying for x in node.inputs) or (node.op is UNSET and node.specs[0].shape):
            varying.add(node)
    shared = [
        value for node in graph.nodes if node not in varying and node not in graph.inputs for value in node.results
    ]
    before, given = _part(graph, [node for node in graph.nodes if node not in varying], shared)
    known |= {
        value: BatchedTensor(x, None)
        for value, x in zip(shared, inline(before, [known[x].tensor for x in given]), strict=True)
    }

    results = list(dict.fromkeys(y for y in graph.outputs if y not in known))
    body, given = _part(graph, [node for node in graph.nodes if node in varying], results)

    def step(state: Carries) -> Carries:
        lane = state["lane"]
        found = inline(body, [x if axis is None else apply(GATHER, x, lane) for x, axis in (known[v] for v in given)])
        new = {at: apply(UPDATE, state[at], y, lane, path=()) for at, y in enumerate(found)}
        return new | {"lane": (following := lane + 1), "more": following < size}

    start = {at: unset(Spec((size, *y.spec.shape), y.spec.dtype)) for at, y in enumerate(results)}
    last = repeat(PYTHON_LOOP, step, {"more": True, "lane": 0, **start}, is_counted=True, steps=size, most_steps=size)
    open_trace().effects += [traced_value(last["more"]).node] if body.effects else []
    known |= {value: BatchedTensor(last[at], 0) for at, value in enumerate(results)}
    return [known[value] for value in graph.outputs]


def _part(graph: DataflowGraph, nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[DataflowGraph, list[Value]]:
    own = [node for node in nodes if node not in graph.inputs]
    return extract(own, outputs, [node for node in graph.effects if node in own])
