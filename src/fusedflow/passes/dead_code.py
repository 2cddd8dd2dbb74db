from dataclasses import replace

from fusedflow.ir.graph import Graph, Node
from fusedflow.walks import postorder


def remove_dead_code(graph: Graph) -> Graph:
    """Drops the nodes that neither an output nor an effect depends on."""
    live = set(postorder([*graph.inputs, *graph.effects, *(value.node for value in graph.outputs)], Node.dependencies))
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in live))
