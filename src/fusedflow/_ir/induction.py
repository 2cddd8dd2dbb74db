"""Induction variables: the carries of a loop that only count, and the limit at which one of them ends the loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.sizes import as_int
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Loop, View
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import IDENTITY, uniform_constant

_SIGNS = {np.add: 1, np.subtract: -1}
#: For each comparison: the direction in which a counter on its left ends the loop, and whether the limit is included.
_TESTS = {np.less: (1, 0), np.less_equal: (1, 1), np.greater: (-1, 0), np.greater_equal: (-1, 1)}
_LONGEST_STEP = 2**31


def inductions(body: DataflowGraph) -> dict[int, int]:
    """Maps the place of each induction variable, a carry to which every trip adds one constant, to that constant."""
    origins = enumerate(map(_origin, body.outputs))
    return {place: step for place, (origin, step) in origins if step and origin.node is body.inputs[place]}


def fixed_value(value: Value) -> int | None:
    """The value of an integer that only counts up from a constant."""
    origin, total = _origin(value)
    return None if (start := uniform_constant(origin)) is None else as_int(start) + total


def _origin(value: Value) -> tuple[Value, int]:
    """The earliest value that this one is a constant more than, directly or through loops, and that constant."""
    total = 0
    while value.spec == Spec((), INT64) and (step := _step(value)) is not None and abs(total + step) <= _LONGEST_STEP:
        value, total = value.node.inputs[value.position], total + step
    return value, total


def _step(value: Value) -> int | None:
    node = value.node
    if node.op is IDENTITY or (isinstance(node.op.kind, View) and not node.inputs[0].spec.shape):
        return 0
    if node.op.implements in _SIGNS and (constant := uniform_constant(node.inputs[1])) is not None:
        return as_int(constant) * _SIGNS[node.op.implements]
    if not (isinstance(node.op.kind, Loop) and node.attrs.get("steps") and uniform_constant(node.inputs[0])):
        return None
    origin, each = _origin((body := node.attrs["body"]).outputs[value.position])
    trips = fixed_trips(node) if origin.node is body.inputs[value.position] else None
    return None if trips is None else each * trips


class TripCount(NamedTuple):
    """A loop that has been entered makes one trip for each `stride` of a distance, or else one.

    That distance is `offset`, plus each of some operands times its weight.
    """

    offset: int
    weights: dict[int, int]
    stride: int

    def of(self, operand: Callable[[int], Any]) -> Any:
        distance = sum((operand(place) * weight for place, weight in self.weights.items()), self.offset)
        return distance if self.stride == 1 else distance // self.stride


def trip_count(body: DataflowGraph) -> TripCount | None:
    """The number of trips of a loop that only a counter ends, and otherwise None."""
    test, steps = body.outputs[0].node, inductions(body)
    test, is_negated = (test.inputs[0].node, True) if test.op.implements is np.invert else (test, False)
    if test.op.implements not in _TESTS:
        return None
    direction, is_inclusive = _TESTS[test.op.implements]
    direction, is_inclusive = (-direction, 1 - is_inclusive) if is_negated else (direction, is_inclusive)
    for sign, (counted, limit) in ((direction, test.inputs), (-direction, test.inputs[::-1])):
        place = next((at for at in steps if body.outputs[at] == counted and steps[at] * sign > 0), None)
        if place is None or limit.spec.dtype != INT64:
            continue
        offset = is_inclusive + (stride := abs(steps[place])) - 1
        if (value := uniform_constant(limit)) is not None:
            end = as_int(value)
            return TripCount(offset + sign * end, {place: -sign}, stride) if abs(end) < 2**62 else None
        if ends := [at for at, node in enumerate(body.inputs) if at >= len(body.outputs) and Value(node) == limit]:
            return TripCount(offset, {ends[0]: sign, place: -sign}, stride)
    return None


def fixed_trips(loop: Node) -> int | None:
    """The number of trips that a loop makes if it is entered, if that is always the same."""
    if not loop.attrs["repeats"]:
        return 1
    return loop.attrs.get("steps") if trip_count(loop.attrs["body"]) else None
