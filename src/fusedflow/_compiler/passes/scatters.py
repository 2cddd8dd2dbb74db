"""Gives each large scatter on the CPU a form that threads can share."""

from fusedflow._base.devices import gpu_index
from fusedflow._ir.graph import DataflowGraph, Node, Value, rewrite
from fusedflow._ir.op import Overwrite
from fusedflow._ir.properties import is_large_scatter


def _readied(node: Node) -> list[Value] | None:
    if not is_large_scatter(node) or gpu_index(node.device) is not None:
        return None
    assert isinstance(node.op.kind, Overwrite)
    return None if (new := node.op.kind.for_threads(node)) is None else [new]


def ready_scatters(graph: DataflowGraph) -> DataflowGraph:
    return rewrite(graph, _readied)
