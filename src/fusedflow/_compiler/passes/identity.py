"""Removal of identities, other markers, and views that change nothing."""

from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import View
from fusedflow._ir.spec import is_dense


def changes_nothing(node: Node) -> bool:
    if isinstance(node.op.kind, View) and node.specs[0] == node.inputs[0].spec:
        shape = node.specs[0].shape
        offset, strides = node.op.kind.index_map(shape, **node.attrs)
        return offset == 0 and is_dense(shape, strides)
    return node.op.marker


def remove_identities(graph: DataflowGraph) -> DataflowGraph:
    """Connects the users of each such node to its operand. They inherit its control inputs."""
    if not any(map(changes_nothing, graph.nodes)):
        return graph
    values: dict[Value, Value] = {}
    inherited: dict[Node, tuple[Node, ...]] = {}
    replacements: dict[Node, list[Node]] = {}
    nodes = []

    def awaited(inputs: tuple[Value, ...], control: tuple[Node, ...]) -> tuple[Node, ...]:
        passed_down = [
            first for old in (*(value.node for value in inputs), *control) for first in inherited.get(old, ())
        ]
        return tuple(dict.fromkeys([*(new for old in control for new in replacements[old]), *passed_down]))

    for old in graph.nodes:
        inputs, control = tuple(values[value] for value in old.inputs), awaited(old.inputs, old.control)
        if changes_nothing(old):
            values.update(zip(old.results, inputs, strict=False))
            replacements[old], inherited[old] = [values[value].node for value in old.results], control
            continue
        node = old.rewired(inputs, control)
        values.update(zip(old.results, node.results, strict=True))
        replacements[old] = [node]
        nodes.append(node)
    outputs = tuple(values[value] for value in graph.outputs)
    return DataflowGraph(tuple(nodes), graph.inputs, outputs, awaited(graph.outputs, graph.effects))
