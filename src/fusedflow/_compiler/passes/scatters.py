"""Gives each large scatter on the CPU a form that threads can share."""

from fusedflow._base.devices import gpu_index
from fusedflow._ir.graph import DataflowGraph, Node, Value, rewrite
from fusedflow._ir.op import Overwrite
from fusedflow._ir.properties import is_large_scatter


def _readied(node: Node) -> list[Value] | None:
    rule = node.op.kind.for_threads if isinstance(node.op.kind, Overwrite) else None
    if rule is None or not is_large_scatter(node) or gpu_index(node.device) is not None:
        return None
    return None if (new := rule(node)) is None else [new]


def ready_scatters(graph: DataflowGraph) -> DataflowGraph:
    return rewrite(graph, _readied)
