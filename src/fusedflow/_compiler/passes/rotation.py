"""Loop rotation: moves a test from the top of a loop to its end, where it may turn out only to count the trips."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusedflow._ir.dataflow import is_loop
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.properties import is_total
from fusedflow._ir.structural import PARAMETER, uniform_constant

_Copies = dict[Node, Node]


def _copy(nodes: Iterable[Node], values: dict[Value, Value]) -> _Copies:
    """Copies nodes to read what `values` maps their operands to, and adds their own results to it."""
    copies: _Copies = {}
    for node in (node for node in nodes if node.op is not PARAMETER):
        control = tuple(copies[first] for first in node.control if first in copies)
        copies[node] = replace(node, inputs=tuple(values[value] for value in node.inputs), control=control)
        values.update(zip(node.results, copies[node].results, strict=True))
    return copies


def _guarded_part(loop: Node) -> Node | None:
    """The branch that does all of a loop's work, if the trip that skips it is the last."""
    body: DataflowGraph = loop.attrs["body"]
    branch, *others = [node for node in body.nodes if is_loop(node)] or [loop]
    if others or branch.attrs["repeats"] or not loop.attrs["repeats"] or not uniform_constant(loop.inputs[0]):
        return None
    rest = [node for node in body.nodes if node is not branch and node.inputs]
    is_cheap = all(is_total(node) and node.specs[0].size == 1 for node in rest) and set(body.effects) <= {branch}
    return branch if is_cheap and not loop.attrs["is_counted"] and body.outputs[0] == branch.inputs[0] else None


def _trip(body: DataflowGraph, branch: Node, operands: Sequence[Value], is_taken: bool) -> tuple[_Copies, list[Value]]:
    """A copy of the body on some operands, in which the branch is always taken or never is, and its results."""
    values, place = dict(zip(map(Value, body.inputs), operands, strict=True)), body.nodes.index(branch)
    copies, inner = _copy(body.nodes[:place], values), branch.attrs["body"]
    results = [values[value] for value in branch.inputs]
    if is_taken:
        inside = dict(zip(map(Value, inner.inputs), results, strict=True))
        copies |= _copy(inner.nodes, inside)
        results = [inside[value] for value in inner.outputs]
    values.update(zip(branch.results, results, strict=False))
    copies |= _copy(body.nodes[place + 1 :], values)
    return copies, [values[value] for value in body.outputs]


def rotated(loop: Node) -> list[Value] | None:
    """The test goes before the loop and after each trip. The trip that would only have tested follows the loop."""
    if not is_loop(loop) or (branch := _guarded_part(loop)) is None:
        return None
    body, count = loop.attrs["body"], len(loop.specs)
    parameters = list(map(Value, body.inputs))
    work, (_, *carries) = _trip(body, branch, parameters, True)
    test, (goes_on, *_) = _trip(body, branch, [parameters[0], *carries, *parameters[count:]], False)
    effects = tuple(work[node] for node in branch.attrs["body"].effects)
    new_body = DataflowGraph((*body.inputs, *work.values(), *test.values()), body.inputs, (goes_on, *carries), effects)
    enters = _trip(body, branch, loop.inputs, False)[1][0]
    new = replace(loop, inputs=(enters, *loop.inputs[1:]), attrs={**loop.attrs, "body": new_body})
    return [Value(new), *_trip(body, branch, [loop.inputs[0], *new.results[1:], *loop.inputs[count:]], False)[1][1:]]
