"""Loop rotation: moves a test from the top of a loop to its end, where it may turn out only to count the trips."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusedflow._base.walks import postorder
from fusedflow._ir.dataflow import is_loop
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.properties import is_total
from fusedflow._ir.structural import CONSTANT, PARAMETER, UNSET, uniform_constant


def _copy(nodes: Iterable[Node], values: dict[Value, Value]) -> dict[Node, Node]:
    """Copies nodes to read what `values` maps their operands to, and adds their own results to it."""
    copies: dict[Node, Node] = {}
    for node in (node for node in nodes if node.op is not PARAMETER):
        control = tuple(copies[first] for first in node.control if first in copies)
        copies[node] = replace(node, inputs=tuple(values[value] for value in node.inputs), control=control)
        values.update(zip(node.results, copies[node].results, strict=True))
    return copies


def _guarded_part(loop: Node, is_used: Sequence[bool]) -> Node | None:
    """The branch that does all of a loop's work, if the trip that skips it is the last, and changes nothing."""
    body: DataflowGraph = loop.attrs["body"]
    branch, *others = [node for node in body.nodes if is_loop(node)] or [loop]
    if others or branch.attrs["repeats"] or not loop.attrs["repeats"] or not uniform_constant(loop.inputs[0]):
        return None
    rest = [node for node in body.nodes if node is not branch and node.op not in (PARAMETER, CONSTANT, UNSET)]
    if body.outputs[0] != branch.inputs[0] or any(not is_total(n) or branch in n.dependencies() for n in rest):
        return None
    for is_wanted, parameter, output in list(zip(is_used, body.inputs, body.outputs, strict=False))[1:]:
        if is_wanted and (output.node is not branch or branch.inputs[output.position].node is not parameter):
            return None
    return branch


def rotated(loop: Node, is_used: Sequence[bool]) -> Node | None:
    if (branch := _guarded_part(loop, is_used)) is None:
        return None
    body, inner = loop.attrs["body"], branch.attrs["body"]
    test, parameters = list(postorder([body.outputs[0].node], Node.dependencies)), list(map(Value, body.inputs))
    inside = dict(zip(map(Value, inner.inputs), branch.inputs, strict=True))
    work = _copy(inner.nodes, inside)
    outputs = [inside[inner.outputs[y.position]] if y.node is branch else y for y in body.outputs]
    before = dict(zip(parameters, loop.inputs, strict=True))
    after = dict(zip(parameters, [parameters[0], *outputs[1:], *parameters[len(outputs) :]], strict=True))
    _copy(test, before)
    nodes = (*(node for node in body.nodes if node is not branch), *work.values(), *_copy(test, after).values())
    effects = tuple(work[node] for node in inner.effects)
    new = DataflowGraph(nodes, body.inputs, (after[body.outputs[0]], *outputs[1:]), effects)
    return replace(loop, inputs=(before[body.outputs[0]], *loop.inputs[1:]), attrs={**loop.attrs, "body": new})
