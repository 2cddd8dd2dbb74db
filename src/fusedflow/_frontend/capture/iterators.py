"""Iterators that know their length and can give any of their items, so that a loop over one can be native."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusedflow._base.locations import located
from fusedflow._base.sizes import Size
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles, intercepts
from fusedflow._frontend.capture.values import (
    Computed,
    Number,
    RaisedError,
    Range,
    UnprofitableError,
    is_tensor,
    natively,
    unsupported,
)

# Taking more items than this from an array, one by one, would make a long unrolled loop.
_MOST_ITEMS = 500
_TAKING_RANGES = (iter, reversed, enumerate, zip, itertools.product, len, sum, math.prod, min, max, any, all)


class Counted:
    """A real iterator, which is also a description of what it has yet to give.

    Args:
        counts: for each of some nested loops, its number of trips, which may be negative. They are Python's ints.
        item: gives the item for a trip of each loop.
        parts: the iterators that it takes its items from.
    """

    def __init__(
        self,
        capture: Capture,
        counts: Sequence[Any],
        item: Callable[..., Any],
        parts: Sequence[Counted] = (),
        is_costly: bool = False,
    ) -> None:
        self.counts, self.item, self.parts = tuple(counts), item, parts
        self._capture = capture
        self.is_costly: bool = is_costly or any(part.is_costly for part in parts)
        self._trips: Iterator[tuple[int, ...]] | None = None
        self._left, self._is_spent = 0, False
        #: Tells whether what it goes through still has the length that it had.
        self.is_intact: Callable[[], bool] = lambda: all(part.is_intact() for part in parts)

    @property
    def is_fresh(self) -> bool:
        return self._trips is None and not self._is_spent and all(part.is_fresh for part in self.parts)

    def spend(self) -> None:
        """Marks it as used by a native loop, or by another iterator. How far that has gone is not known."""
        self._is_spent = True
        for part in self.parts:
            part.spend()

    def check_intact(self) -> None:
        if not self.is_intact():
            unsupported("it changes the length of a list while it goes through it")

    def __iter__(self) -> Counted:
        return self

    def __length_hint__(self) -> int:
        return min(self._left, 2**62)

    def __next__(self) -> Any:
        if self._trips is None:
            if not self.is_fresh:
                unsupported("it uses an iterator that a loop has taken items from")
            for part in self.parts:
                part.spend()
            ranges = list(map(range, self._capture.plain(self.counts)))
            self._left = functools.reduce(operator.mul, (max(each.stop, 0) for each in ranges), 1)
            if self.is_costly and self._left > _MOST_ITEMS and not self._capture.needs_one_graph:
                failures = filter(None, reversed(self._capture.hints.unrolled.values()))
                raise UnprofitableError(next(failures, located("the loop is too long to unroll")))
            self._trips = zip(*ranges) if len(ranges) == 1 else itertools.product(*ranges)  # noqa: B905
        self.check_intact()
        self._left = max(self._left - 1, 0)
        return self.item(*next(self._trips))


def as_index(capture: Capture, value: Any) -> Any:
    """A value as a Python int, which is a stand-in only if it changes."""
    is_int = type(value.value if type(value) in (Number, Size) else value) is int
    return capture.settled(value if is_int else capture.call(operator.index, value))


@handles(range)
def _range(capture: Capture, _: Any, *args: Any) -> Any:
    if not (capture.may_branch and 1 <= len(args) <= 3) or not any(
        type(arg) in (Number, Computed, Size) or is_tensor(arg) for arg in args
    ):
        return natively(range, *capture.plain(args))
    start, stop, step = (as_index(capture, arg) for arg in ((0, *args, 1) if len(args) == 1 else (*args, 1)[:3]))
    step = capture.plain(step) if type(step) in (Number, Size) else step
    if type(step) is int and (not step or type(start) is type(stop) is int):
        return natively(range, *capture.plain((start, stop, step)))
    return Range(start, stop, step)


def over_range(capture: Capture, numbers: Any) -> Counted:
    call, start, stop, step = capture.call, numbers.start, numbers.stop, numbers.step
    if type(step) is int:
        low, high = (start, stop) if step > 0 else (stop, start)
        count = high if type(low) is int and not low else call(operator.sub, high, low)
        count = (
            count if abs(step) == 1 else call(operator.floordiv, call(operator.add, count, abs(step) - 1), abs(step))
        )
    else:  # The division also checks that the step is not zero.
        count = call(operator.neg, call(operator.floordiv, call(operator.sub, start, stop), step))

    def item(trip: Any) -> Any:
        if type(trip) is int and type(numbers) is range:
            return numbers[trip]
        if type(step) is int and abs(step) == 1:
            return (
                trip
                if type(start) is int and (start, step) == (0, 1)
                else call(operator.add if step > 0 else operator.sub, start, trip)
            )
        return call(operator.add, start, call(operator.mul, trip, step))

    return Counted(capture, [count], item)


@intercepts(Range)
def _call_on_range(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in _TAKING_RANGES or capture.is_interpreted(function):
        return NotImplemented
    return capture.call(function, *(capture.plain(arg) if type(arg) is Range else arg for arg in args), **kwargs)


def over_items(capture: Capture, sequence: Any, length: Any) -> Counted:
    return Counted(capture, [length], functools.partial(capture.call, operator.getitem, sequence), is_costly=True)


def _are_simple(iterators: Sequence[Any]) -> bool:
    """Whether each is a single loop that nothing else takes items from."""
    is_counted = all(type(each) is Counted and len(each.counts) == 1 and each.is_fresh for each in iterators)
    return bool(iterators) and is_counted


def _own_iterators(capture: Capture, iterables: Sequence[Any]) -> tuple[list[Any], bool]:
    iterators = list(map(capture.iterate, iterables))
    is_private = all(capture.uses_of(each) == 1 for each in iterators)
    return iterators, is_private and _are_simple(iterators)


def backwards(capture: Capture, iterator: Counted) -> Counted:
    last = capture.call(operator.sub, iterator.counts[0], 1)
    return Counted(
        capture, iterator.counts, lambda trip: iterator.item(capture.call(operator.sub, last, trip)), [iterator]
    )


@handles(enumerate)
def _enumerate(capture: Capture, function: Any, iterable: Any, start: Any = 0) -> Any:
    (inner,), is_simple = _own_iterators(capture, [iterable])
    if not is_simple:
        return natively(function, inner, capture.plain(start))
    first = as_index(capture, start)
    return Counted(
        capture,
        inner.counts,
        lambda trip: (
            trip if first is start and type(start) is int and not start else capture.call(operator.add, first, trip),
            inner.item(trip),
        ),
        [inner],
    )


@handles(zip)
def _zip(capture: Capture, function: Any, *iterables: Any, strict: Any = False) -> Any:
    parts, is_simple = _own_iterators(capture, iterables)
    counts = [part.counts[0] for part in parts] if is_simple else []
    is_even = all(isinstance(count, int) and count == counts[0] for count in counts)
    if not is_simple or (capture.truth(strict) and not is_even):
        return function(*parts, strict=capture.truth(strict))
    count = counts[0] if is_even or len(counts) == 1 else capture.call(min, counts)
    return Counted(capture, [count], lambda trip: tuple([part.item(trip) for part in parts]), parts)


@handles(itertools.product)
def _product(capture: Capture, function: Any, *iterables: Any, repeat: Any = 1) -> Any:
    parts, is_simple = _own_iterators(capture, iterables)
    # It takes all the items at once, so it would not see later writes to an array.
    if not is_simple or any(part.is_costly for part in parts):
        return natively(function, *parts, repeat=capture.plain(repeat))
    if (times := capture.plain(repeat)) < 1:
        return natively(function, repeat=times)
    axes = parts * times
    counts = [part.counts[0] for part in axes]
    return Counted(
        capture, counts, lambda *trips: tuple(part.item(trip) for part, trip in zip(axes, trips, strict=True)), parts
    )


def over_shape(capture: Capture, *shape: Any) -> Counted:
    sizes = [as_index(capture, size) for size in (shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape)]
    if any(capture.truth(capture.call(operator.lt, size, 0)) for size in sizes):
        raise RaisedError(ValueError("negative dimensions are not allowed"))
    return Counted(capture, sizes, lambda *trips: trips)
