"""Lists whose length or contents depend on the data, such as one that a native loop appends to.

Such a list keeps its items in arrays, a row for each, beside a count. Which lists need that, and what their items are,
is found out when one is first changed. The capture then starts again, and converts the list before any loop or branch.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedflow._frontend.capture.arrays import traced_results
from fusedflow._frontend.capture.core import Capture, convert_lists
from fusedflow._frontend.capture.handlers import handles, intercepts
from fusedflow._frontend.capture.iterators import Counted, over_items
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
from fusedflow._frontend.capture.nested_lists import Packed, Spent, innermost, is_packed, packed_class, refuse
from fusedflow._frontend.capture.numbers import is_computed, is_scalar
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import Read, computed
from fusedflow._frontend.capture.ragged_indexing import as_integer
from fusedflow._frontend.capture.type_tags import TAGS, TYPES
from fusedflow._frontend.capture.values import (
    Choice,
    Computed,
    Items,
    RetryError,
    is_constant,
    unsupported,
)
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_range
from fusedflow._frontend.numpy.common import converted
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
_LONG_TABLE, _LARGEST_TABLE, _MOST_OPTIONS = 32, 1024, 8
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
        return len(self.columns[0]) if self.columns else 2**40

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
        return functools.partial(_unpack, _without_tensors(self.kind))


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
        return Record(kind.cls, tuple(_part_kind(capture, part.value, keeps_origins) for part in kind.fields))  # type: ignore[union-attr]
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


def _is_tensor(kind: Kind) -> bool:
    return isinstance(kind, Array) and kind.is_tensor_typed


def _without_tensors(kind: Kind) -> Kind:
    if _is_tensor(kind):
        unsupported("Tensors in a list that changes with the data can only be indexed, or stacked at a fixed length")
    return kind


def _part_kind(capture: Capture, part: Any, keeps_origins: bool = False) -> Kind:
    return _without_tensors(_item_kind(capture, part, keeps_origins))


def _covering(capture: Capture, kinds: Sequence[Kind]) -> Kind:
    def is_uniform(kind: Kind) -> bool:
        return all(map(is_uniform, kind.fields)) if isinstance(kind, Record) else not isinstance(kind, OneOf)

    kind = functools.reduce(functools.partial(join, capture), kinds)
    return kind if is_uniform(kind) else unsupported("the items of a list that changes with the data are not alike")


def _learn(capture: Capture, owner: Any, items: Sequence[Any], appends: bool) -> None:
    """Starts the capture again, unless a list has rows with room for these items."""
    plans, site, rows = capture.hints.lists, capture.heap.site_of(owner), capture.heap.rows.get(id(owner))
    if site is None or (rows is None and site in plans):
        unsupported("it changes a list in a native loop or branch, and it is not known where the list was made")
    kind = _covering(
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


def _distinct(items: Sequence[Any]) -> list[Any]:
    """One of the items for each type of constant."""
    return list({type(item) if type(item) in (int, float, bool) else id(item): item for item in items}.values())


def convert(capture: Capture, owner: Any) -> None:
    """Moves the items of a list that has a plan into rows."""
    heap = capture.heap
    is_external = heap.is_external(owner)
    items = [] if is_external else list(owner)
    plan = capture.hints.lists[heap.site_of(owner)]
    kind = _covering(capture, [plan.kind, *(_item_kind(capture, item) for item in _distinct(items))])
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


def _packed(capture: Capture, item: Any) -> Any:
    """A new list of numbers, whose length is the same on every trip, as arrays. Any other item stays as it is."""
    heap = capture.heap
    if type(item) is not list or heap.is_external(item) or not heap.is_young(item) or not item:
        return item
    if (rows := heap.rows.get(id(item))) is None:
        parts = [_packed(capture, part) for part in item]
        kind, length = _covering(capture, [_part_kind(capture, part) for part in parts]), len(parts)
        columns = list(map(as_tensor, zip(*(leaves(capture, kind, part) for part in parts), strict=True)))
    elif type(rows) is Rows and (length := rows.fixed_length()):
        kind, columns = _without_tensors(rows.kind), [column[:length] for column in rows.columns]
    else:
        return item
    if not is_packed(kind) and any(spec.shape for spec in specs(kind)):
        unsupported("a list that changes with the data holds lists of arrays")
    heap.put_in_rows(item, Spent())
    return packed_class(kind, length)(map(snapshot, columns))


def _append(capture: Capture, owner: Any, item: Any) -> None:
    item = _packed(capture, item)
    _learn(capture, owner, [item], appends=True)
    rows: Any = capture.heap.rows[id(owner)]
    place = rows.length()
    if rows.is_short and rows.columns:
        place = apply(CHECKED_INDEX, place, as_tensor(rows.capacity), size=rows.capacity, wraps=False, failure=_FULL)
    rows.write(capture, checked_index(place, rows.capacity) if rows.columns else place, item)
    assign(rows.count, place + 1)


def _length(capture: Capture, rows: Rows) -> Any:
    length = Computed(rows.length(), (int,))
    return length if rows.earlier is None else capture.call(operator.add, rows.earlier, length)


def _place(capture: Capture, rows: Rows, index: Any) -> Tensor:
    if type(index) is slice or (rows.earlier is not None and not (type(index) is int and index < 0)):
        unsupported("it takes a slice, or an older item, of a list that changes with the data")
    return checked_index(as_tensor(as_integer(capture, index)), rows.length())


def _types_in(kind: Kind) -> Sequence[type]:
    return kind.types if isinstance(kind, Scalar) else [specs(kind)[0].dtype.type]


def _as_array(capture: Capture, rows: Rows, dtype: Any = None) -> Any:
    kind = _without_tensors(innermost(rows.kind))
    is_tuple = kind is rows.kind and isinstance(kind, Record) and issubclass(kind.cls, tuple)
    parts = kind.fields if is_tuple else [kind]  # type: ignore[union-attr]
    is_table = is_tuple and all(isinstance(part, Scalar) for part in parts)
    if rows.earlier is not None or not (is_table or isinstance(kind, Scalar | Array)):
        unsupported("it makes an array of a list that changes with the data, and holds more than numbers")
    rows.sources.check_valid()
    types = [each for part in parts for each in _types_in(part)]
    found = np.result_type(*types) if dtype is None else np.dtype(capture.plain(dtype))
    length: Any = rows.length()
    if dtype is not None and found.kind != "f" and not np.can_cast(np.result_type(*types), found):
        unsupported("it converts a list that changes with the data to a narrower dtype")
    if dtype is None and not any(set(map(np.dtype, _types_in(part))) == {found} for part in parts):
        if not isinstance(kind, Scalar):
            unsupported("the dtype of an array that it makes from a list depends on the data")
        widest = [TAGS[each] for each in kind.types if np.dtype(each) == found]

        def has_widest(index: Tensor, so_far: Any) -> list[Any]:
            tags: Any = apply(GATHER, rows.columns[len(rows.columns) // 2], index)
            return [functools.reduce(operator.or_, ((tags == tag).any() for tag in widest), so_far)]

        # If no item has the widest type, Python finds out what NumPy does.
        (is_right,) = for_range(length, has_widest, as_tensor(length == 0))
        always_check(is_right, TypeError, "the dtype depends on the data. Give np.array a dtype")
    columns = [rows.columns[sum(len(specs(part)) for part in parts[:at])] for at in range(len(parts))]

    def element(position: Sequence[Any]) -> Any:
        if not is_table:
            return converted(apply(GATHER, columns[0], *map(as_tensor, position)), found)
        items = [converted(apply(GATHER, column, as_tensor(position[0])), found) for column in columns]
        return apply(GATHER, as_tensor(items), as_tensor(position[1]))

    inner = (len(parts),) if is_table else columns[0].shape[1:]
    array = computed(
        (length, *inner), (rows.capacity, *inner), element, found, [Read(column, None) for column in columns]
    )
    array.prefix_of = columns[0] if not is_table and columns[0].dtype == found else None
    if not inner and (dtype is not None or found == np.float64):
        return array
    # NumPy makes one axis of floats from an empty list.
    empty = capture.call(np.zeros, 0, float if dtype is None else found)
    return Choice(converted(length > 0, np.dtype(np.int64)), (empty, array))


def _stack(capture: Capture, rows: Rows) -> Any:
    """A ragged array is never a Tensor, so Tensors need a fixed length."""
    if _is_tensor(rows.kind) and (length := rows.fixed_length()):
        rows.sources.check_valid()
        return traced_results(capture, rows.columns[0][:length].copy(), [], gives_tensors=True)
    if _is_tensor(rows.kind) and rows.is_short:
        capture.hints.needs_long_lists = True
        raise RetryError
    always_check(rows.length() > 0, ValueError, "need at least one array to stack")
    return _as_array(capture, rows)


@intercepts(list, tuple)
def _call_on_sequence(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner: Any = args[0] if args else None
    heap = capture.heap
    is_indexed, is_list = len(args) > 1 and is_computed(args[1]), type(owner) is list
    is_changed = is_list and any(function is method for method in (list.append, list.pop, list.__setitem__))
    needs_rows = is_changed and (not heap.is_young(owner) or (function is list.__setitem__ and is_indexed))
    is_planned = is_list and id(owner) not in heap.rows and heap.site_of(owner) in capture.hints.lists
    if is_planned and (heap.is_external(owner) or (needs_rows and heap.is_young(owner))):
        convert(capture, owner)
    if (rows := heap.rows.get(id(owner))) is None:
        if needs_rows and capture.may_branch and (function is list.append or not heap.is_external(owner)):
            items = [] if heap.is_external(owner) else _distinct(owner)
            _learn(
                capture,
                owner,
                items if function is list.pop else [*items, _packed(capture, args[-1])],
                function is list.append,
            )
        if is_indexed and (function is list.__getitem__ or function is tuple.__getitem__):
            return _from_table(capture, list(heap.contents(owner)), args[1])
        return (
            _over_table(capture, owner) if function is list.__iter__ or function is tuple.__iter__ else NotImplemented
        )
    if type(rows) is Spent:
        refuse()
    if function is list.append:
        return _append(capture, owner, args[1])
    if function is list.__len__:
        return _length(capture, rows)
    if function is list.__getitem__:
        return rows.read(capture, _place(capture, rows, args[1]))
    if rows.earlier is None:
        return _call_on_own_rows(capture, rows, function, *args, **kwargs)
    return NotImplemented


def _call_on_own_rows(capture: Capture, rows: Rows, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is list.__setitem__:
        _learn(capture, owner, args[1:], appends=False)
        return rows.write(capture, _place(capture, rows, args[0]), args[1])
    if function is list.pop and not args:
        item = rows.read(capture, place := _place(capture, rows, -1))
        assign(rows.count, place)
        return item
    if function is list.__iter__:
        iterator, count = over_items(capture, owner, _length(capture, rows)), traced_value(rows.count)
        iterator.is_intact = lambda: traced_value(rows.count) == count
        return iterator
    if function is np.stack and not (args or kwargs):
        return _stack(capture, rows)
    if function is np.array or function is np.asarray:
        return _as_array(capture, rows, *args, **kwargs)
    is_numpys = type(function) is np.ufunc or any(
        function is each for each in (np.sum, np.mean, np.max, np.min, np.std, np.var)
    )
    return capture.call(function, _as_array(capture, rows), *args, **kwargs) if is_numpys else NotImplemented


def _over_table(capture: Capture, owner: Any) -> Any:
    """An iterator over many plain numbers, which a native loop can take."""
    if not capture.may_branch or type(owner) not in (list, tuple):
        return NotImplemented
    count = len(items := capture.heap.contents(owner))
    if not _LONG_TABLE < count <= _LARGEST_TABLE or any(type(item) not in (int, float) for item in items):
        return NotImplemented
    iterator = Counted(capture, [count], functools.partial(capture.call, type(owner).__getitem__, owner))
    iterator.is_intact = lambda: len(capture.heap.contents(owner)) == count
    return iterator


def _from_table(capture: Capture, items: Sequence[Any], index: Any) -> Any:
    """An item of a fixed sequence, at a place that is computed."""
    if not capture.may_branch or not 0 < len(items) <= _LARGEST_TABLE:
        return NotImplemented
    place = checked_index(as_tensor(as_integer(capture, index)), len(items))
    if not all(is_scalar(item) or (type(item) is tuple and all(map(is_scalar, item))) for item in items):
        return (
            Choice(place, tuple(items))
            if len(items) <= _MOST_OPTIONS and not {Choice, type(None)} & set(map(type, items))
            else NotImplemented
        )
    kind = _covering(capture, [_part_kind(capture, item) for item in _distinct(items)])
    columns = zip(*(leaves(capture, kind, item) for item in items), strict=True)
    tensors = [apply(GATHER, as_tensor(column), place) for column in columns]
    declare_ranges(kind, iter(tensors))
    return rebuild(capture, kind, iter(tensors))
