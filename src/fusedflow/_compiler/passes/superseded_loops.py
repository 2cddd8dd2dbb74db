"""Drops a loop whose work a derivative's loop repeats, so that a gradient runs the program only once."""

from dataclasses import replace

from fusedflow._base.walks import postorder
from fusedflow._ir.dataflow import is_loop
from fusedflow._ir.graph import DataflowGraph, Node, rewrite
from fusedflow._ir.structural import AFTER


def remove_superseded_loops(graph: DataflowGraph) -> DataflowGraph:
    # The latest goes first, as the loop of a second derivative supersedes that of the first.
    while new := next((node for node in reversed(graph.nodes) if node.attrs.get("supersedes")), None):
        graph = _with_one_loop(graph, new)
    return graph


def _with_one_loop(graph: DataflowGraph, new: Node) -> DataflowGraph:
    """Puts the new loop where the old one stood, together with the first values of its further carries."""
    gate, last = new.inputs[0].node, {**new.attrs, "supersedes": False}
    old = gate.inputs[1].node if gate.op is AFTER else gate
    if is_loop(old) and old.inputs[0] == gate.inputs[0] and not old.attrs.get("is_extended"):
        attrs = last | {"supersedes": old.attrs.get("supersedes"), "is_extended": True}
        moved = replace(
            new,
            inputs=(old.inputs[0], *new.inputs[1:]),
            control=tuple(dict.fromkeys((*old.control, *new.control))),
            attrs=attrs,
        )
        before = dict.fromkeys(graph.nodes[: graph.nodes.index(old)])
        if old not in (early := dict.fromkeys(postorder([moved], Node.dependencies, before))):
            nodes = (*before, *early, *(node for node in graph.nodes[len(before) :] if node not in early))
            results = (moved.results[: len(node.specs)] if node in (old, new) else None for node in nodes)
            return rewrite(replace(graph, nodes=nodes), lambda _: next(results))
    return rewrite(graph, lambda node: replace(node, attrs=last).results if node is new else None)
