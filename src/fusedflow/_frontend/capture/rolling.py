"""Decides whether a loop is unrolled or native. A wrong first guess leaves a hint, and the capture starts again."""

import math
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

from fusedflow._base.locations import located
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.flow import Loop
from fusedflow._frontend.capture.iterators import Counted
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.values import Computed, Number, RetryError, UnprofitableError
from fusedflow._frontend.tracing.bounds import interval, open_trace
from fusedflow._frontend.tracing.predicates import Predicate
from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.op import Elementwise, Gather
from fusedflow._ir.properties import is_view
from fusedflow._ir.structural import view_base
from fusedflow.errors import TraceError

# A loop is unrolled if it is short or does little. Beyond these sizes compiling it would take seconds.
FEW_TRIPS, SMALL_LOOP, _LARGE_LOOP = 16, 1000, 2000
# A loop that holds another, or that may be left early, is unrolled only if it is this short.
_VERY_FEW_TRIPS = 4
# Beyond this many trips, even a loop that records nothing is slow to follow.
_MANY_TRIPS = 256
# Steps on arrays this large gain from being fused with each other.
_LARGE_ARRAY = 1 << 14
# More such ops than this are one long chain of dependent instructions, and run faster as a loop that is tiled in time.
# A loop over sliding windows cannot be tiled.
_MOST_FUSED = 160


def trips_of(capture: Capture, count: Any) -> Any:
    """A count as an int, if it cannot vary."""
    count = capture.settled(count)
    low, high = interval(count.tensor) if type(count) is Computed else (0, 1)
    return low if low == high else count


def wants_rolling(capture: Capture, key: Hashable, loop: Loop, iterator: Any) -> bool:
    if not capture.may_branch or key in capture.hints.unrolled:
        return False
    if loop.iteration is None:
        return key in capture.hints.rolled or bool(capture.heap.scope())
    if type(iterator) is not Counted or not iterator.is_fresh or not iterator.counts:
        return False
    iterator.counts = counts = tuple(trips_of(capture, count) for count in iterator.counts)
    if key in capture.hints.rolled or Computed in map(type, counts):
        return True
    numbers = [count for count in counts if type(count) is Number]
    trips = math.prod(max(count.value if type(count) is Number else count, 0) for count in counts)
    if capture.arithmetic and trips <= _MANY_TRIPS // 4:  # With no loop, an op joins any other.
        return False
    if loop.appends and not loop.has_inner and not capture.heap.scope() and trips <= _MANY_TRIPS // 2:
        return any(number.labels & capture.heap.history.changing for number in numbers) and trips > FEW_TRIPS
    return bool(numbers) or trips > (_VERY_FEW_TRIPS if loop.has_inner else FEW_TRIPS)


def review(capture: Capture, key: Hashable, counts: tuple[Any, ...], node: Node) -> None:
    """Looks at a loop that has been rolled, and may decide against that."""
    if capture.policy.mode is Mode.SPLIT and not capture.policy.is_worthwhile(node):
        raise UnprofitableError(located("NumPy runs a part of each trip, and the rest is too little to compile"))
    if key in capture.hints.rolled or not counts or Computed in map(type, counts):
        return
    nodes = [inner for inner in node.attrs["body"].nodes if inner.inputs and not is_view(inner)]
    trips = math.prod(count.value if type(count) is Number else count for count in counts)
    if trips * max(len(nodes) - 2, 1) > SMALL_LOOP:
        return
    capture.could_unroll = True
    large = [
        inner for inner in nodes if any(value.spec.size >= _LARGE_ARRAY for value in (*inner.inputs, *inner.results))
    ]
    has_windows = any(isinstance(inner.op.kind, Gather) and inner.inputs[1].spec.shape for inner in large)
    fuses = (has_windows or 0 < trips * len(large) <= _MOST_FUSED) and all(
        _fuses_across_trips(inner, node.attrs["body"]) for inner in large
    )
    # What needs no data is better worked out now, so that it can decide shapes.
    if Number not in map(type, counts) and (fuses or node not in open_trace().unknown):
        unroll_instead(capture, key, None)


def _fuses_across_trips(node: Node, body: DataflowGraph) -> bool:
    """A slice of an array that the loop leaves alone is a gather only while its bounds are unknown."""
    if isinstance(node.op.kind, Gather):
        return view_base(node.inputs[0]).node in body.inputs[len(body.outputs) :]
    return isinstance(node.op.kind, Elementwise)


def _is_gap(error: Exception) -> bool:
    return isinstance(error, TraceError) and not isinstance(error, UnprofitableError)


def unroll_instead(capture: Capture, key: Hashable, error: Exception | None) -> NoReturn:
    if not (error and _is_gap(error) and capture.tries_other_lengths(error)):
        capture.hints.unrolled[key] = None if error is None else str(error)
    capture.hints.lists.clear()
    raise RetryError


@dataclass
class Unrolling:
    """A loop that is being unrolled."""

    capture: Capture
    key: Hashable
    loop: Loop
    iterator: Any
    predicate: Predicate | None
    #: Whether it could be a native loop.
    can_roll: bool

    def __post_init__(self) -> None:
        self._size, self._decisions, self._trips = self.capture.size, len(self.capture.decisions), 0

    def check(self, is_over_budget: bool) -> None:
        """Called when a trip is over, and there may be another."""
        capture, is_while = self.capture, self.loop.iteration is None
        self._trips += 1
        trips = self._trips + (1 if is_while else operator.length_hint(self.iterator))
        size = (capture.size - self._size) * trips // self._trips
        is_conditional = open_trace().predicate is not self.predicate
        is_long = size > (SMALL_LOOP if trips > FEW_TRIPS else _LARGE_LOOP) or is_over_budget
        failure = capture.hints.unrolled.get(self.key)
        if self.can_roll and capture.may_branch and not failure:
            is_unsteady = is_while and (is_conditional or len(capture.decisions) > self._decisions)
            if is_long or is_unsteady or trips > (_VERY_FEW_TRIPS if is_conditional else _MANY_TRIPS):
                if self.key in capture.hints.rolled:
                    raise UnprofitableError(located("the loop is too long to unroll"))
                capture.hints.unrolled.pop(self.key, None)
                capture.hints.rolled.add(self.key)
                raise RetryError
        if is_conditional and (is_while or trips > FEW_TRIPS):
            raise UnprofitableError(failure or located("the data decides when the loop ends, and it cannot be native"))
        if is_conditional:
            capture.advance_conditionally()
        if is_long and not capture.needs_one_graph:
            raise UnprofitableError(failure or located("the loop is too long to unroll, and it cannot be native"))
