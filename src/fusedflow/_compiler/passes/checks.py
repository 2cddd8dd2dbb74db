"""Every check starts as an effect, so that no rewrite loses it. One that is sure to run anyway need not stay one."""

from dataclasses import replace

from fusedflow._base.walks import postorder
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.op import Gather, Overwrite, View
from fusedflow._ir.properties import bodies
from fusedflow._ir.structural import BARRIER, BROADCAST


def _fully_read(node: Node) -> list[Node]:
    """The operands of which the node uses every element."""
    kind = node.op.kind
    is_partial = isinstance(kind, View) and node.op is not BROADCAST and node.specs[0].size < node.inputs[0].spec.size
    skipped = 1 if is_partial or isinstance(kind, Gather | Overwrite) else 0
    # A body may use only a part of an operand, or nothing of it once dead carries are dropped.
    return [value.node for value in node.inputs[skipped:] if not bodies(node)]


def release_checks(graph: DataflowGraph) -> DataflowGraph:
    """Takes the checks that other nodes evaluate in full out of the effects, which lets them fuse with those."""
    outputs = {value.node for value in graph.outputs}
    kept = {node for node in graph.effects if node.op.effectful or node in outputs}
    kept |= {check for node in kept if node.op is BARRIER for check in node.control}
    if not (checks := set(graph.effects) - kept):
        return graph
    evaluated = set(postorder([*kept, *outputs], _fully_read))
    for check in filter(checks.__contains__, reversed(graph.nodes)):
        if check.inputs and check not in evaluated:
            kept.add(check)
            evaluated.update(postorder([check], _fully_read, evaluated))
    return remove_dead_code(replace(graph, effects=tuple(filter(kept.__contains__, graph.effects))))
