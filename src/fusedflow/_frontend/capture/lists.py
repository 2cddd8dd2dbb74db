"""Lists whose length or contents depend on the data, such as one that a native loop appends to.

Such a list keeps its items in arrays, a row for each, beside a count. Which lists need that, and what their items are,
is found out when one is first changed. The capture then starts again, and converts the list before any loop or branch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedflow._frontend.capture.core import Capture, convert_lists
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.kinds import (
    Array,
    Kind,
    OneOf,
    Record,
    Same,
    Scalar,
    declare_ranges,
    expanded,
    join,
    leaves,
    map_origins,
    origins_of,
    rebuild,
    specs,
)
from fusedflow._frontend.capture.nested_lists import Packed, Spent, is_packed, packed_class, refuse
from fusedflow._frontend.capture.type_tags import TAGS, TYPES
from fusedflow._frontend.capture.values import (
    Items,
    RetryError,
    is_constant,
    unsupported,
)
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.numpy.indexing import checked_index
from fusedflow._frontend.ops.indexing import CHECKED_INDEX, GATHER, UPDATE
from fusedflow._frontend.tracing.bounds import declare, open_trace
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.cells import Cell
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import (
    Patch,
    Tensor,
    apply,
    as_tensor,
    assign,
    snapshot,
    traced_value,
    write_patch,
)
from fusedflow._frontend.tracing.trace import set_current_trace
from fusedflow._ir.induction import fixed_value
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Spec

# Memory that is never touched costs nothing, so a list whose length has no bound gets this much for each of its arrays.
_MOST_BYTES = 1 << 27
# A list gets this much more room than it is known to need, so that the capture seldom starts again for more.
_SPARE_FACTOR, _SPARE_ROWS = 8, 256
# A list that is differentiated starts with room for this many bytes or rows, and grows by this factor.
_FIRST_BYTES, _FIRST_ROWS, _GROWTH = 1 << 16, 32, 8


class ListFullError(Exception):
    """A list has outgrown a capacity that was only a guess."""


_FULL = Failure(ListFullError, "a list is full")


class Plan(NamedTuple):
    """What earlier captures have learnt of a list."""

    kind: Kind
    #: The most items that can be appended to it.
    growth: int


@dataclass(eq=False)
class Rows(Items):
    kind: Kind
    columns: list[Tensor]
    #: The number of rows, as an array that can be written to.
    count: Tensor
    #: Stands for the arrays that have been appended. A write to one of them means that the rows are out of date.
    sources: Cell
    #: For a list from outside, which only has its new items in rows: how many it had before.
    earlier: Any
    #: How many items it has room for beyond its first ones, and the most that can have been appended so far.
    room: float
    growth: int = 0
    #: Whether its capacity is a guess.
    is_short: bool = False

    @property
    def capacity(self) -> int:
        return self.columns[0].shape[0] if self.columns else 2**40

    def length(self) -> Tensor:
        length: Any = self.count[()]
        declare(length, 0, self.capacity + 1)
        return length  # type: ignore[no-any-return]

    def fixed_length(self) -> int:
        """Its length if that is known and fits, and otherwise zero."""
        length = fixed_value(traced_value(self.count)) or 0
        return length if 0 < length <= self.capacity else 0

    def write(self, capture: Capture, place: Tensor, item: Any) -> None:
        self.sources.stand_for(origins_of(_item_kind(capture, item, keeps_origins=True)))
        for column, leaf in zip(self.columns, leaves(capture, self.kind, item), strict=True):
            if leaf is not None:
                write_patch(column, Patch(leaf, UPDATE, (), (place,)))

    def read(self, capture: Capture, place: Tensor) -> Any:
        if is_packed(self.kind):
            refuse()
        self.sources.check_valid()
        tensors = [apply(GATHER, column, place) for column in self.columns]
        declare_ranges(self.kind, iter(tensors))
        return rebuild(capture, map_origins(self.kind, lambda _: self.sources.family()), iter(tensors))

    def arrays(self) -> Sequence[Tensor]:
        self.sources.check_valid()
        return [self.count[()], *self.columns]

    def unpacker(self) -> Callable[..., list[Any]]:
        if self.sources.stand_ins or any(cell.trace and cell.trace.is_open for cell in self.sources.origins):
            unsupported("a list that changes with the data holds arrays that are used elsewhere. Append copies")
        return functools.partial(_unpack, without_tensors(self.kind))


def _unpack(kind: Kind, count: Any, *columns: Any) -> list[Any]:
    return _unpacked(kind, iter([column[:count] for column in columns]), int(count))


def _unpacked(kind: Kind, columns: Any, count: int) -> list[Any]:
    """The real items, from the rows of real arrays."""
    if isinstance(kind, Scalar):
        values = next(columns)
        if len(kind.types) > 1:
            return [TYPES[tag](value) for value, tag in zip(values, next(columns).tolist(), strict=True)]
        values = values.astype(kind.types[0], copy=False)
        return list(values) if issubclass(kind.types[0], np.generic) else values.tolist()
    if isinstance(kind, Record) and issubclass(kind.cls, Packed):
        parts = [(next(columns), next(columns))[0] for _ in kind.fields]
        return [_unpacked(kind.cls.kind, (part[at] for part in parts), kind.cls.length) for at in range(count)]
    if isinstance(kind, Record):
        rows = zip(*[_unpacked(part, columns, count) for part in kind.fields], strict=True)
        return (
            [tuple.__new__(kind.cls, row) for row in rows]
            if issubclass(kind.cls, tuple)
            else [complex(*row) for row in rows]
        )
    if isinstance(kind, Array):
        rows, _ = next(columns), next(columns)
        return [row.copy() for row in rows]
    assert isinstance(kind, Same)
    return [kind.value] * count


def _item_kind(capture: Capture, item: Any, keeps_origins: bool = False) -> Kind:
    kind = expanded(capture, Same(item))
    if isinstance(kind, Record) and kind.fields:
        return Record(kind.cls, tuple(part_kind(capture, part.value, keeps_origins) for part in kind.fields))  # type: ignore[union-attr]
    if isinstance(kind, Scalar):
        return Scalar(kind.types, frozenset([kind.dtype]), is_huge=kind.is_huge)
    if isinstance(kind, Array) and not kind.ragged:
        return kind if keeps_origins else map_origins(kind, lambda _: ())
    return (
        Same(item)
        if is_constant(item)
        else unsupported(
            "a list that changes with the data can hold only numbers, arrays, tuples and lists of one length"
        )
    )


def holds_tensors(kind: Kind) -> bool:
    return isinstance(kind, Array) and kind.is_tensor_typed


def without_tensors(kind: Kind) -> Kind:
    if holds_tensors(kind):
        unsupported("Tensors in a list that changes with the data can only be indexed, or stacked at a fixed length")
    return kind


def part_kind(capture: Capture, part: Any, keeps_origins: bool = False) -> Kind:
    return without_tensors(_item_kind(capture, part, keeps_origins))


def covering(capture: Capture, kinds: Sequence[Kind]) -> Kind:
    def is_uniform(kind: Kind) -> bool:
        return all(map(is_uniform, kind.fields)) if isinstance(kind, Record) else not isinstance(kind, OneOf)

    kind = functools.reduce(functools.partial(join, capture), kinds)
    return kind if is_uniform(kind) else unsupported("the items of a list that changes with the data are not alike")


def learn(capture: Capture, owner: Any, items: Sequence[Any], appends: bool) -> None:
    """Starts the capture again, unless a list has rows with room for these items."""
    plans, site, rows = capture.hints.lists, capture.heap.site_of(owner), capture.heap.rows.get(id(owner))
    if site is None or (rows is None and site in plans):
        unsupported("it changes a list in a native loop or branch, and it is not known where the list was made")
    kind = covering(
        capture, [*([] if rows is None else [plans[site].kind]), *(_item_kind(capture, item) for item in items)]
    )
    growth = (0 if rows is None else rows.growth) + appends * math.prod(capture.heap.loops_since(owner))
    if rows is None or rows.kind != kind or growth > rows.room:
        plans[site] = Plan(kind, max(growth, 0 if rows is None else plans[site].growth))
        raise RetryError
    rows.growth = growth


def _rows_in(nbytes: int, kind: Kind) -> int:
    return max(nbytes // max((spec.nbytes for spec in specs(kind)), default=1), 1)


def _likely_rows(capture: Capture, kind: Kind) -> int:
    policy = capture.policy
    may_grow = policy.grows_lists and not (policy.runs_unknown_calls or capture.hints.needs_long_lists)
    guess = max(_rows_in(_FIRST_BYTES, kind), _FIRST_ROWS) * _GROWTH**capture.heap.history.list_overflows
    return min([_rows_in(_MOST_BYTES, kind), *([guess] if may_grow and active_tapes() else [])])


def distinct(items: Sequence[Any]) -> list[Any]:
    """One of the items for each type of constant."""
    return list({type(item) if type(item) in (int, float, bool) else id(item): item for item in items}.values())


def convert(capture: Capture, owner: Any) -> None:
    """Moves the items of a list that has a plan into rows."""
    heap = capture.heap
    is_external = heap.is_external(owner)
    items = [] if is_external else list(owner)
    plan = capture.hints.lists[heap.site_of(owner)]
    kind = covering(capture, [plan.kind, *(_item_kind(capture, item) for item in distinct(items))])
    capture.hints.lists[heap.site_of(owner)] = plan._replace(kind=kind)
    room = _SPARE_FACTOR * plan.growth + _SPARE_ROWS * bool(plan.growth)
    most = _likely_rows(capture, kind)
    capacity, is_short = max(len(items) + min(room, most), 1), most < min(room, _rows_in(_MOST_BYTES, kind))
    capture.hints.has_short_lists |= is_short
    with (
        set_current_trace(capture.trace if is_external else open_trace()),
        under(None if is_external else open_trace().predicate),
    ):
        columns = [snapshot(unset(Spec((capacity, *spec.shape), spec.dtype))) for spec in specs(kind)]
        count = snapshot(as_tensor(len(items)))
        rows = Rows(
            kind,
            columns,
            count,
            snapshot(count)._cell,
            heap.length(owner) if is_external else None,
            room if room < most else math.inf,
            is_short=is_short,
        )
        if isinstance(kind, Scalar) and items and all(map(is_constant, items)):
            for column, values in zip(columns, (items, [TAGS[type(x)] for x in items]), strict=False):
                column[: len(items)] = np.array(values, column.dtype) if len(set(map(id, values))) > 1 else values[0]
        else:
            for place, item in enumerate(items):
                rows.write(capture, as_tensor(place), item)
    heap.put_in_rows(owner, rows)


@handles(convert_lists)
def _convert_lists(capture: Capture, _: Any) -> None:
    heap = capture.heap
    for birth in list(heap.births.values()):
        if birth.site in capture.hints.lists and id(birth.value) not in heap.rows and heap.is_young(birth.value):
            convert(capture, birth.value)


def packed(capture: Capture, item: Any) -> Any:
    """A new list of numbers, whose length is the same on every trip, as arrays. Any other item stays as it is."""
    heap = capture.heap
    if type(item) is not list or heap.is_external(item) or not heap.is_young(item) or not item:
        return item
    if (rows := heap.rows.get(id(item))) is None:
        parts = [packed(capture, part) for part in item]
        kind, length = covering(capture, [part_kind(capture, part) for part in parts]), len(parts)
        columns = list(map(as_tensor, zip(*(leaves(capture, kind, part) for part in parts), strict=True)))
    elif type(rows) is Rows and (length := rows.fixed_length()):
        kind, columns = without_tensors(rows.kind), [column[:length] for column in rows.columns]
    else:
        return item
    if not is_packed(kind) and any(spec.shape for spec in specs(kind)):
        unsupported("a list that changes with the data holds lists of arrays")
    heap.put_in_rows(item, Spent())
    return packed_class(kind, length)(map(snapshot, columns))


def append(capture: Capture, owner: Any, item: Any) -> None:
    item = packed(capture, item)
    learn(capture, owner, [item], appends=True)
    rows: Any = capture.heap.rows[id(owner)]
    place = rows.length()
    if rows.is_short and rows.columns:
        place = apply(CHECKED_INDEX, place, as_tensor(rows.capacity), size=rows.capacity, wraps=False, failure=_FULL)
    rows.write(capture, checked_index(place, rows.capacity) if rows.columns else place, item)
    assign(rows.count, place + 1)
