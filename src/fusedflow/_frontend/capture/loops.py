"""Captures a Python loop as one node, whatever its number of trips.

The body is traced with a carry for each variable and each attribute that it changes. Their kinds are not known at
first, so it is traced again until they no longer widen.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.heap import Place
from fusedflow._frontend.capture.invariants import CarryBounds
from fusedflow._frontend.capture.kinds import (
    Array,
    Kind,
    OneOf,
    Record,
    Same,
    Scalar,
    declare_ranges,
    expanded,
    generalized,
    is_array,
    is_covered,
    join,
    last_value,
    leaves,
    map_origins,
    rebuild,
    specs,
)
from fusedflow._frontend.capture.merging import chosen
from fusedflow._frontend.capture.numbers import as_computed
from fusedflow._frontend.capture.paths import Path, merge
from fusedflow._frontend.capture.predicates import condition_of, split, union
from fusedflow._frontend.capture.values import (
    MISSING,
    Choice,
    Computed,
    Number,
    RaisedError,
    RetryError,
    UnprofitableError,
    unsupported,
)
from fusedflow._frontend.control.imperative import LoopBody, counted
from fusedflow._frontend.tracing.bounds import interval, open_trace
from fusedflow._frontend.tracing.branching import moved, under
from fusedflow._frontend.tracing.cells import Cell
from fusedflow._frontend.tracing.tensor import Tensor, Traced, as_tensor, traced_value
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Spec
from fusedflow.errors import TraceError

_MOST_PASSES = 9
_LONGEST_ROTATION = 4
_ENDLESS = 2**40

#: A variable, a place in an object, or a place on the stack of the paths that leave for some position.
Location = str | Place | tuple[float, int]


class Trip(NamedTuple):
    """Where the paths through one trip end: at most one goes round again, and the others leave."""

    following: Path | None
    exits: list[Path]


@dataclass
class NativeLoop:
    """One loop. `trip(path, index)` runs its body, and `count` is its number of trips if it is a `for` loop."""

    capture: Capture
    trip: Callable[[Path, Any], Trip]
    count: Any
    #: The variables that it assigns to, and those that are live at a position.
    assigned: frozenset[str]
    live: Callable[[Path], frozenset[str]]
    #: Identifies it among the loops of a capture.
    key: Hashable
    #: Called with its node, which it may refuse.
    review: Callable[[Node], None]
    #: How many of Python's trips make one of ours, and how many have been peeled off.
    period: int = 1
    peeled: int = 0
    #: Whether the node itself must allow for having no trips, since no guard or branch has ruled that out.
    may_be_skipped: bool = False
    _kinds: dict[Location, Kind] = field(default_factory=dict)
    #: The bounds of the integers at the start of each trip, once those are known.
    _bounds: dict[Location, CarryBounds] | None = None

    def run(self, entry: Path) -> Trip:
        """Runs all the trips. The path that goes on is the one on which the count has run out."""
        hints = self.capture.hints
        peels = self.key in hints.peeled and not self.peeled
        self.may_be_skipped = type(self.count) is Number and not hints.guards_trips and not peels
        path, done = (entry, None) if self.may_be_skipped else self._if_more(entry, self.peeled)
        if path is None:
            return Trip(done, [])
        if peels:
            self.peeled = 1
            following, exits = self.trip(path, 0)
            if following:
                following, later = self.run(following)
                exits += later
        else:
            with under(path.predicate):
                following, exits = self._rolled(path)
        finished = [each for each in (done, following) if each]
        return Trip(merge(self.capture, finished, self.live(path)) if finished else None, exits)

    def _if_more(self, path: Path, done: Any) -> tuple[Path | None, Path | None]:
        """Splits a path into the one on which there is another trip after `done`, and the one on which there is not."""
        with under(path.predicate):
            more = self.count is None or condition_of(self.capture, self.capture.call(operator.lt, done, self.count))
            if isinstance(more, bool):
                return (path, None) if more else (None, path)
            yes, no = split(self.capture, more)
        return path.copy(predicate=yes), path.copy(predicate=no)

    def _read(self, location: Location, path: Path) -> Any:
        if isinstance(location, Place):
            return self.capture.heap.get(*location.address)
        if isinstance(location, str):
            return path.variables.get(location, MISSING) if location in self.live(path) else _UNUSED
        return path.stack[location[1]] if location[0] == path.position else _UNUSED

    def _rolled(self, path: Path) -> Trip:
        capture = self.capture
        open_trace().before_write(None)
        capture.before_branching()
        remembered = capture.loop_kinds.get(self.key, {})
        self._kinds = {
            name: self._first_guess(path, name, remembered) for name in sorted(self.assigned & self.live(path))
        }
        for number in range(_MOST_PASSES):
            attempt = _Pass(self, path)
            with capture.tentatively() as keep:
                try:
                    if attempt.trace():
                        capture.loop_kinds[self.key] = {k: v for k, v in self._kinds.items() if isinstance(v, Scalar)}
                        trip = attempt.record()
                        keep()
                        return trip
                except (RetryError, UnprofitableError):
                    raise
                except TraceError:
                    # Types and aliases are often different on the first trip alone.
                    if self.peeled or not (number or attempt.may_peel or capture.heap.wants_first_store):
                        raise
                    capture.hints.peeled.add(self.key)
                    raise RetryError from None
                except RaisedError:
                    unsupported("it raises an exception on every trip")
        return unsupported("the kinds of its variables' values keep changing")

    def _first_guess(self, path: Path, name: str, remembered: dict[Any, Any]) -> Kind:
        """A number that the loop assigns to will almost surely change. An array may only be updated in place."""
        same = Same(path.variables.get(name, MISSING))
        kind = expanded(self.capture, same)
        if isinstance(kind, Scalar):
            return join(self.capture, kind, remembered.get(name, kind))
        return same


#: The value of a location on a path that never reads it.
_UNUSED: Any = object()


class _Pass:
    """One tracing of a loop's body, on the assumption that its carries have the kinds found so far."""

    def __init__(self, loop: NativeLoop, entry: Path) -> None:
        self._loop, self._capture, self._entry, self._body = loop, loop.capture, entry, LoopBody()
        self._parameters: dict[Location, list[Value]] = {}
        self._heads: dict[Location, Any] = {}
        self._stores: dict[Place, Any] = {}
        #: The kind that each location has when the loop has ended, and that of its carries.
        self._results: dict[Location, tuple[Kind, Kind]] = {}
        self.may_peel = False

    def trace(self) -> bool:
        """Gives whether the assumption held. If not, the loop's kinds have been widened."""
        loop, capture, body = self._loop, self._capture, self._body
        self._starts = {location: loop._read(location, self._entry) for location in loop._kinds}
        starts = {location: leaves(capture, kind, self._starts[location]) for location, kind in loop._kinds.items()}
        self._first_exit = as_tensor(0) if loop.may_be_skipped else None
        self._trips: Any = None if loop.count is None else self._own_trips()
        most_trips = _ENDLESS if self._trips is None else interval(self._trips)[1]
        with body.tracing(), capture.heap.overlay(most_trips) as self._stores:
            path = self._entry.copy(predicate=None)
            for location, kind in loop._kinds.items():
                self._heads[location] = value = rebuild(
                    capture, kind, iter(self._carries(location, kind, starts[location]))
                )
                (self._stores if isinstance(location, Place) else path.variables)[location] = value  # type: ignore[index]
            self._index = None if self._trips is None else body.counter(self._trips)
            for location, bounds in (loop._bounds or {}).items():
                bounds.declare(self._parameters[location][0], starts[location][0])
            self._run(path)
            if self._has_widened():
                loop._bounds = loop._bounds and {}
                return False
            if loop._bounds is None and self._has_found_bounds():
                return False
            self._advance()
        for cell in body.borrowed:
            cell.check_valid()  # The next trip would read it again.
        return True

    def _own_trips(self) -> Any:
        loop, call = self._loop, self._capture.call
        count = call(operator.sub, loop.count, loop.peeled) if loop.peeled else loop.count
        count = (
            count
            if loop.period == 1
            else call(operator.floordiv, call(operator.add, count, loop.period - 1), loop.period)
        )
        return count if isinstance(count, int) else as_computed(self._capture, count).tensor

    def _carries(self, location: Location, kind: Kind, starts: Sequence[Tensor | None]) -> list[Tensor]:
        carries = list(map(self._body.carry, specs(kind), starts))
        declare_ranges(kind, iter(carries))
        self._parameters[location] = list(map(traced_value, carries))
        return carries

    def _run(self, path: Path) -> None:
        loop, call = self._loop, self._capture.call
        index = None if self._index is None else Computed(self._index, (int,))
        if index is not None and loop.period > 1:
            index = call(operator.mul, index, loop.period)
        if index is not None and loop.peeled:
            index = call(operator.add, index, loop.peeled)
        following: Path | None = path
        self._exits: list[Path] = []
        finished = []
        for turn in range(loop.period):
            if following and turn and index is not None:
                with under(following.predicate):
                    index = call(operator.add, index, 1)
                following, done = loop._if_more(following, index)
                finished += [done] if done else []
            if following:
                following, exits = loop.trip(following, index)
                self._exits += exits
        self._following = following
        #: The paths on which the count runs out. They are at the head of the loop.
        self._finished = [*finished, *([following] if following and index is not None else [])]

    def _has_widened(self) -> bool:
        loop, capture, following = self._loop, self._capture, self._following
        places = [place for place in self._stores if place not in loop._kinds]
        for place in places:
            self._starts[place] = self._heads[place] = capture.heap.before_overlay(place)
        old = loop._kinds | {place: Same(self._starts[place]) for place in places}
        ends: dict[Location, Any] = {at: self._stores[at] for at in old if isinstance(at, Place)}
        ends |= {at: loop._read(at, following) for at in old if not isinstance(at, Place)} if following else {}
        if loop.period == 1 and (period := _rotation(self._heads, ends)) > 1:
            loop.period = period
            return True
        with under(following.predicate if following else None):
            changing = {at: Same(value) for at, value in ends.items() if old[at] != Same(value)}
            found = self._outside(changing)
            loop._kinds = old | {location: join(capture, old[location], kind) for location, kind in found.items()}
        for location, kind in loop._kinds.items():
            is_new_choice = (
                isinstance(kind, OneOf) and not isinstance(found.get(location), OneOf) and kind != old[location]
            )
            has_shapes = isinstance(kind, OneOf) and sum(isinstance(option, Array) for option in kind.options) > 1
            if has_shapes or (is_new_choice and not loop.peeled and self._starts[location] is not MISSING):
                self._peel("a variable changes its shape or dtype from one trip to the next")
            head = self._heads[location]
            is_written = type(head) is Traced and head._cell.is_written and not isinstance(old[location], Same)
            if is_written and not loop.peeled and any(x.tensor._cell in head._cell.origins for x in capture.inputs.all):
                self._peel("it writes to an array that is an argument on some trips only")
        return bool(places) or not all(is_covered(old[location], kind) for location, kind in loop._kinds.items())

    def _has_found_bounds(self) -> bool:
        """Bounds the integers that the loop carries, and gives true if those might prove an index to be in range."""
        loop, following = self._loop, self._following
        loop._bounds = {}
        for location, kind in loop._kinds.items():
            if following and isinstance(kind, Scalar) and kind.dtype == INT64:
                carry = self._parameters[location][0]
                with under(following.predicate):
                    last = leaves(self._capture, kind, loop._read(location, following))[0]
                    if last is not None and (bounds := CarryBounds.of(carry, last)).narrows_a_check(carry):
                        loop._bounds[location] = bounds
        return bool(loop._bounds)

    def _peel(self, reason: str) -> None:
        self.may_peel = True
        unsupported(reason)

    def _is_young(self, cell: Cell) -> bool:
        """Whether a cell was made in this trip, or in an earlier tracing."""
        trace = self._body.trace
        return cell not in (trace.borrowed or ()) and (
            cell.trace is trace or bool(cell.trace and not cell.trace.is_open)
        )

    def _outside(self, kinds: Mapping[Location, Kind]) -> dict[Location, Kind]:
        """Kinds that make sense outside this trip. Arrays that may share one of its own get a common origin."""
        users: dict[Cell, int] = {}

        def count(origins: frozenset[Cell]) -> frozenset[Cell]:
            users.update({cell: users.get(cell, 0) + 1 for cell in origins})
            return origins

        def lasting(origins: frozenset[Cell]) -> set[Cell]:
            is_shared = any(self._is_young(cell) and users[cell] > 1 for cell in origins)
            # A list from outside may hold one of this trip's arrays.
            holders = {holder for cell in origins if self._is_young(cell) for holder in cell.stand_ins or ()}
            return {cell for cell in origins | holders if not self._is_young(cell)} | (
                {self._capture.shared_origin} if is_shared else set()
            )

        general = {location: map_origins(self._general(kind), count) for location, kind in kinds.items()}
        return {location: map_origins(kind, lasting) for location, kind in general.items()}

    def _general(self, kind: Kind) -> Kind:
        """An array from outside keeps its identity."""
        if isinstance(kind, Same) and self._is_outer(kind.value):
            return kind
        kind = expanded(self._capture, kind) if isinstance(kind, Same) and type(kind.value) in (tuple, Choice) else kind
        if isinstance(kind, Record):
            return Record(kind.cls, tuple(map(self._general, kind.fields)))
        return (
            OneOf(tuple(map(self._general, kind.options)))
            if isinstance(kind, OneOf)
            else generalized(self._capture, kind)
        )

    def _is_outer(self, value: Any) -> bool:
        return type(value) is Traced and not value._is_scalar and not value._link and not self._is_young(value._cell)

    def _advance(self) -> None:
        """Gives every carry its next value. What is needed only after the loop gets carries too."""
        loop, capture, body = self._loop, self._capture, self._body
        self._leaving = [*self._finished, *self._exits]
        stacks = {(path.position, at) for path in self._exits for at in range(len(path.stack))}
        locations = list(dict.fromkeys([*loop._kinds, *sorted(loop.assigned), *sorted(stacks)]))
        ends = {}
        for path in self._leaving:
            with under(path.predicate):
                found = {location: Same(loop._read(location, path)) for location in locations}
                ends[id(path)] = self._outside(
                    {at: kind for at, kind in found.items() if not self._is_unchanged(at, kind)}
                )
        for location in locations:
            values = [(path, loop._read(location, path)) for path in self._leaving]
            values = [pair for pair in values if pair[1] is not _UNUSED]
            head = loop._kinds.get(location, Same(_UNUSED))
            result: Kind | None = None
            for path, value in values:
                with under(path.predicate):
                    own = ends[id(path)].get(location, Same(value))
                    result = own if result is None else join(capture, result, own, self._is_outer)
            is_shared = (
                result is not None
                and specs(head)
                and is_covered(head, join(capture, head, result), ignores_origins=True)
            )
            going_on = (
                [(self._following, loop._read(location, self._following))] if self._following and specs(head) else []
            )
            if isinstance(location, Place):  # The heap is the same on all paths.
                values = going_on = [(replace(self._entry, predicate=None), self._stores[location])]
            self._assign(self._parameters.get(location, []), head, [*(values if is_shared else []), *going_on])
            if result is not None:
                self._results[location] = result, head if is_shared else result
                if not is_shared:
                    self._carries(location, result, [None] * len(specs(result)))
                    self._assign(self._parameters[location], result, values)
        self._exit_number = traced_value(body.carry(Spec((), INT64), self._first_exit))
        self._positions = list(dict.fromkeys(path.position for path in self._leaving))
        numbers = [(path, self._positions.index(path.position)) for path in self._leaving]
        self._assign([self._exit_number], Scalar((int,), frozenset([INT64])), numbers)

        goes_on: Any = as_tensor(False)
        if self._following and (predicate := self._following.predicate) and not predicate.parent:
            goes_on = tensor_of(predicate.condition)
        elif self._following:
            with under(self._following.predicate):
                goes_on = moved(as_tensor(True), goes_on)
        if self._index is not None:
            body.advance(traced_value(self._index), traced_value(following := self._index + 1))
            is_alone = self._following and not self._following.predicate
            goes_on = following < self._trips if is_alone else goes_on & (following < self._trips)
        body.advance(traced_value(body.flag), traced_value(goes_on))

    def _is_unchanged(self, location: Location, kind: Same) -> bool:
        before = self._entry.stack[location[1] :][:1] if type(location) is tuple else []
        return any(kind.value is item for item in (_UNUSED, *before)) or self._loop._kinds.get(location) == kind

    def _assign(self, parameters: Sequence[Value], kind: Kind, values: Sequence[tuple[Path, Any]]) -> None:
        """Sets carries to the value on whichever path is taken."""
        groups: dict[int, tuple[Any, list[Path]]] = {}
        for path, value in values if parameters else ():
            groups.setdefault(id(value), (value, []))[1].append(path)
        # Where no path assigns to an array it keeps its contents, which costs nothing.
        following: list[Any] = [tensor_of(key) if key.spec.shape else None for key in parameters]
        for value, paths in groups.values():
            with under(union(list(dict.fromkeys(path.predicate for path in paths)))):
                following = list(map(moved, leaves(self._capture, kind, value), following))
        for parameter, tensor in zip(parameters, following, strict=True):
            self._body.advance(parameter, parameter if tensor is None else traced_value(tensor))

    def _keeps_starts(self) -> bool:
        """Whether what the loop leaves could stand for the values before it too, with no choice among objects."""
        capture, kinds = self._capture, self._loop._kinds
        for location, (result, carried) in self._results.items():
            if location in kinds and result != Same(start := self._starts[location]):
                match join(capture, Same(start), result), expanded(capture, result):
                    case Scalar() as both, Scalar() as own if both.dtype == own.dtype:
                        pass
                    case both, _ if isinstance(both, Scalar | OneOf) or carried is not kinds[location]:
                        return False
        return bool(self._finished)

    def record(self) -> Trip:
        """Records the loop. Gives the paths that leave it, with the values that they have then."""
        loop, capture = self._loop, self._capture
        if not self._leaving:
            unsupported("the loop never ends")
        if loop.may_be_skipped and not self._keeps_starts():
            loop.may_be_skipped = False
            if not capture.truth(capture.call(operator.gt, loop.count, loop.peeled)):
                return Trip(self._entry, [])
        enters: Any = self._trips > 0 if loop.may_be_skipped else True
        node, lasts = self._body.record(enters, **({} if self._trips is None else counted(self._trips)))
        loop.review(node)
        open_trace().unknown.add(node)  # Interpreting it for a value would be far slower than Python.
        values = {}
        for location, (result, carried) in self._results.items():
            tensors = [lasts[parameter] for parameter in self._parameters[location]]
            declare_ranges(carried, iter(tensors))
            values[location] = last_value(capture, carried, result, tensors)
            if loop.may_be_skipped and location in loop._kinds and result != Same(self._starts[location]):
                capture.has_skippable_loops = True
                if isinstance(expanded(capture, Same(start := self._starts[location])), Scalar):
                    values[location] = chosen(capture, enters, values[location], start)
                else:
                    values[location] = rebuild(capture, carried, iter(tensors))
            if isinstance(location, Place):
                capture.heap.set(*location.address, values[location])

        paths, number, rest = [], lasts[self._exit_number], self._entry.predicate
        for place, position in enumerate(self._positions):
            predicate = rest
            if place < len(self._positions) - 1:
                with under(rest):
                    predicate, rest = split(capture, number == place)
            model = next(path for path in self._leaving if path.position == position)
            path = self._entry.copy(next=model.next, position=position, predicate=predicate)
            path.variables.update(
                {name: values.get(name, MISSING) if name in loop.live(path) else MISSING for name in loop.assigned}
            )
            if not any(model is each for each in self._finished):
                path.stack = [values[position, at] for at in range(len(model.stack))]
            paths.append(path)
        return Trip(paths[0], paths[1:]) if self._finished else Trip(None, paths)


def _rotation(heads: dict[Location, Any], ends: dict[Location, Any]) -> int:
    """After how many trips the arrays that are only swapped are back in their places. It is 1 if none are swapped."""
    arrays = {id(value): location for location, value in heads.items() if is_array(value)}
    sources = {location: arrays.get(id(value)) for location, value in ends.items() if id(heads[location]) in arrays}
    period = 1
    for start in sources:
        location, length = sources[start], 1
        while location is not None and location != start and length <= _LONGEST_ROTATION:
            location, length = sources.get(location), length + 1
        period = int(np.lcm(period, length)) if location == start else period
    return period if period <= _LONGEST_ROTATION else 1
