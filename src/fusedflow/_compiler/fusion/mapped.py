"""Moves elementwise neighbours into the scalar graph of an op that has loops, so that all run in its one loop."""

from collections import defaultdict
from collections.abc import Sequence

from fusedflow._base.walks import postorder
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node, rewrite
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import is_total
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import CONSTANT, PARAMETER, uniform_constant


def _is_movable(node: Node) -> bool:
    return isinstance(node.op.kind, Elementwise) and bool(node.inputs) and is_total(node) and not node.control


def fuse_into_mapped_ops(graph: DataflowGraph) -> DataflowGraph:
    """It takes one op at a time, since what one takes in changes the neighbours of the others."""
    while found := next((n for n in graph.nodes if n.op.each and not n.attrs and n.specs[0].shape), None):
        graph = _fused(graph, found)
    return graph


def _fused(graph: DataflowGraph, mapped: Node) -> DataflowGraph:
    users: dict[Node, set[Node | None]] = defaultdict(set)
    for node in graph.nodes:
        for first in node.dependencies():
            users[first].add(node)
    for node in (*graph.effects, *(value.node for value in graph.outputs)):
        users[node].add(None)

    # A consumer joins if its other operands do not need the op. A producer joins if only the group uses it.
    group, later = {mapped}, {mapped}
    for node in graph.nodes:
        if needs := later.intersection(node.dependencies()):
            later.add(node)
            group |= {node} if needs <= group and _is_movable(node) else set()
    for node in reversed(graph.nodes):
        if node not in later and _is_movable(node) and users[node] and users[node] <= group:
            group.add(node)
    members = [node for node in graph.nodes if node in group]
    outputs = [y for node in members if not users[node] <= group for y in node.results]
    each, operands = _scalar_graph(members, outputs)
    fused = make_node(mapped.op, operands, {"each": each}, mapped.location, mapped.control, mapped.device)

    # The consumers' other operands may come later than the op, so the graph is sorted again.
    results = dict(zip(outputs, fused.results, strict=True))
    replaced = {node: [results[y] for y in node.results] for node in members if node.results[0] in results}
    order = postorder(graph.nodes, lambda node: fused.dependencies() if node in group else node.dependencies())
    nodes = [node for node in order if node in replaced or node not in group]
    return remove_dead_code(
        _substituted(DataflowGraph(tuple(nodes), graph.inputs, graph.outputs, graph.effects), replaced)
    )


def _substituted(graph: DataflowGraph, replaced: dict[Node, list[Value]]) -> DataflowGraph:
    originals = iter(graph.nodes)  # The rule is handed each node as rewired, in this order.
    return rewrite(graph, lambda _: replaced.get(next(originals)))


def _scalar_graph(members: Sequence[Node], outputs: Sequence[Value]) -> tuple[DataflowGraph, list[Value]]:
    """The graph of these nodes for one element, and the arrays that it takes elements of."""
    scalars: dict[Value, Value] = {}
    operands: list[Value] = []
    nodes: list[Node] = []
    effects: list[Node] = []

    def add(node: Node) -> tuple[Value, ...]:
        nodes.append(node)
        return node.results

    for node in members:
        for x in (x for x in node.inputs if x not in scalars):
            constant = uniform_constant(x) if operands else None
            attrs = {"spec": Spec((), x.spec.dtype)} if constant is None else {"value": constant}
            (scalars[x],) = add(make_node(PARAMETER if constant is None else CONSTANT, (), attrs, node.location))
            operands += [x] if constant is None else []
        inputs = [scalars[x] for x in node.inputs]
        if (body := node.op.each) is None:
            scalars[Value(node)] = add(make_node(node.op, inputs, node.attrs, node.location))[0]
            continue
        inner, copies = dict(zip(map(Value, body.inputs), inputs, strict=True)), dict[Node, Node]()
        for old in (old for old in body.nodes if old not in body.inputs):
            copies[old] = old.rewired(tuple(inner[x] for x in old.inputs), tuple(copies[x] for x in old.control))
            inner.update(zip(old.results, add(copies[old]), strict=True))
        scalars.update(zip(node.results, (inner[y] for y in body.outputs), strict=True))
        effects += [copies[old] for old in body.effects]
    parameters = tuple(scalars[x].node for x in operands)
    return DataflowGraph(tuple(nodes), parameters, tuple(scalars[y] for y in outputs), tuple(effects)), operands
