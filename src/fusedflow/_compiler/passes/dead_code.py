"""Dead code elimination."""

from dataclasses import replace

from fusedflow._ir.graph import DataflowGraph


def remove_dead_code(graph: DataflowGraph) -> DataflowGraph:
    """Drops the nodes that neither an output nor an effect depends on."""
    live = {*graph.inputs, *graph.effects, *(value.node for value in graph.outputs)}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.dependencies())
    nodes = tuple([node for node in graph.nodes if node in live])
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=nodes)
