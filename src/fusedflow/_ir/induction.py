"""Induction variables: the carries of a loop that only count, and the limit at which one of them ends the loop."""

from typing import NamedTuple

import numpy as np

from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.scalar.expr import INT64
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


class TripCount(NamedTuple):
    """A loop that has been entered makes `offset` trips, plus each of these operands times its weight, or else one."""

    offset: int
    weights: dict[int, int]


def trip_count(body: DataflowGraph) -> TripCount | None:
    """The number of trips of a loop that only a counter ends, and otherwise None."""
    test, steps = body.outputs[0].node, inductions(body)
    if test.op.implements not in _TESTS:
        return None
    step, is_inclusive = _TESTS[test.op.implements]
    counted, limit = test.inputs
    place = next((at for at in steps if body.outputs[at] == counted and steps[at] == step), None)
    if place is None or limit.spec.dtype != INT64:
        return None
    if (value := uniform_constant(limit)) is not None:
        return TripCount(is_inclusive + step * int(value), {place: -step})
    ends = [at for at, node in enumerate(body.inputs) if at >= len(body.outputs) and Value(node) == limit]
    return TripCount(is_inclusive, {ends[0]: step, place: -step}) if ends else None


def fixed_trips(loop: Node) -> int | None:
    """The number of trips that a loop makes if it is entered, if that is always the same."""
    if not loop.attrs["repeats"]:
        return 1
    return loop.attrs.get("steps") if trip_count(loop.attrs["body"]) else None
