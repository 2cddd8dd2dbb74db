"""Facts about the carries of a loop node: which only count, how many trips that makes, and which are indexed."""

from collections.abc import Callable, Mapping

import numpy as np

from fusedflow._compiler.loops.trees import integer, linear_combination
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Gather, Loop, Overwrite
from fusedflow._ir.properties import is_view
from fusedflow._ir.scalar.arithmetic import at_least
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import uniform_constant

_SIGNS = {np.add: 1, np.subtract: -1}
#: For each comparison: the step of a counter on its left that ends the loop, and whether the limit is included.
_TESTS = {np.less: (1, 0), np.less_equal: (1, 1), np.greater: (-1, 0), np.greater_equal: (-1, 1)}


def inductions(body: DataflowGraph) -> dict[int, int]:
    """Maps the place of each induction variable, a carry to which every trip adds one constant, to that constant."""
    steps: dict[int, int] = {}
    for place, (parameter, output) in enumerate(zip(body.inputs, body.outputs, strict=False)):
        node = output.node
        if output.spec == Spec((), INT64) and node.op.implements in _SIGNS and node.inputs[0].node is parameter:
            step = uniform_constant(node.inputs[1])
            steps |= {} if step is None else {place: int(step) * _SIGNS[node.op.implements]}
    return steps


def trip_count(loop: Node, steps: Mapping[int, int], operand: Callable[[int], Expr]) -> Expr | None:
    """The number of trips of a loop that has been entered, if only a counter ends it. `operand` gives its operands."""
    body: DataflowGraph = loop.attrs["body"]
    test = body.outputs[0].node
    if test.op.implements not in _TESTS:
        return None
    step, is_inclusive = _TESTS[test.op.implements]
    counted, limit = test.inputs
    place = next((at for at in steps if body.outputs[at] == counted and steps[at] == step), None)
    invariants = list(map(Value, body.inputs))[len(body.outputs) :]
    if place is None or limit.spec.dtype != INT64:
        return None
    if (value := uniform_constant(limit)) is not None:
        end = integer(int(value))
    elif limit in invariants:
        end = operand(len(body.outputs) + invariants.index(limit))
    else:
        return None
    trips = linear_combination(is_inclusive, [(end, step), (operand(place), -step)])
    return trips if loop.attrs["is_counted"] else at_least(trips, 1)


def is_indexed(graph: DataflowGraph, parameter: Node) -> bool:
    """Whether the graph may read or write an input's elements at places that are computed."""
    aliases = {Value(parameter)}
    for node in graph.nodes:
        kind = node.op.kind
        if isinstance(kind, Loop):
            body = node.attrs["body"]
            places = [place for place, value in enumerate(node.inputs) if value in aliases]
            if any(is_indexed(body, body.inputs[place]) for place in places):
                return True
            aliases.update(node.results[place] for place in places if place < len(node.specs))
        elif node.inputs[:1] and node.inputs[0] in aliases:
            if isinstance(kind, Gather) or (isinstance(kind, Overwrite) and node.inputs[2:]):
                return True
            if is_view(node) or isinstance(kind, Overwrite):
                aliases.add(Value(node))
    return False
