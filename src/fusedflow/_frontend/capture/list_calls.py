"""Calls on lists that change with the data, and on fixed sequences that the data indexes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.capture import idioms
from fusedflow._frontend.capture.arrays import traced_results
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import intercepts
from fusedflow._frontend.capture.iterators import Counted, backwards, over_items
from fusedflow._frontend.capture.kinds import (
    Array,
    Kind,
    Record,
    Scalar,
    declare_ranges,
    leaves,
    rebuild,
    specs,
)
from fusedflow._frontend.capture.lists import (
    Rows,
    append,
    convert,
    covering,
    distinct,
    holds_tensors,
    learn,
    packed,
    part_kind,
    without_tensors,
)
from fusedflow._frontend.capture.nested_lists import Spent, innermost, refuse
from fusedflow._frontend.capture.numbers import is_computed, is_scalar
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import Read, computed
from fusedflow._frontend.capture.ragged_indexing import as_integer, slice_of
from fusedflow._frontend.capture.type_tags import TAGS
from fusedflow._frontend.capture.values import (
    Choice,
    Computed,
    RetryError,
    unsupported,
)
from fusedflow._frontend.control.imperative import for_range
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.indexing import checked_index
from fusedflow._frontend.ops.indexing import GATHER
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    apply,
    as_tensor,
    assign,
    traced_value,
)

_LONG_TABLE, _LARGEST_TABLE, _MOST_OPTIONS = 32, 1024, 8
# These only read their first argument, and make an array of it first.
_TAKING_ARRAYS = [
    getattr(np, name)
    for name in """sum prod mean std var max min argmax argmin any all median quantile percentile
    cumsum cumprod diff sort argsort unique bincount histogram""".split()
]


def _length(capture: Capture, rows: Rows) -> Any:
    length = Computed(rows.length(), (int,))
    return length if rows.earlier is None else capture.call(operator.add, rows.earlier, length)


def _place(capture: Capture, rows: Rows, index: Any) -> Tensor:
    if rows.earlier is not None and not (type(index) is int and index < 0):
        unsupported("it takes a slice, or an older item, of a list from outside that changes with the data")
    return checked_index(as_tensor(as_integer(capture, index)), rows.length())


def _as_loop(capture: Capture, idiom: Any, *args: Any) -> Any:
    return capture.call(capture.heap.fixed(idiom, "a loop"), *args)


def _slice(capture: Capture, rows: Rows, owner: Any, part: slice) -> Any:
    bounds = slice_of(capture, part, rows.length())
    return _as_loop(capture, idioms.sliced, owner, *(x if isinstance(x, int) else Computed(x, (int,)) for x in bounds))


def _types_in(kind: Kind) -> Sequence[type]:
    return kind.types if isinstance(kind, Scalar) else [specs(kind)[0].dtype.type]


def _as_array(capture: Capture, rows: Rows, dtype: Any = None) -> Any:
    kind = without_tensors(innermost(rows.kind))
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
    if holds_tensors(rows.kind) and (length := rows.fixed_length()):
        rows.sources.check_valid()
        return traced_results(capture, rows.columns[0][:length].copy(), [], gives_tensors=True)
    if holds_tensors(rows.kind) and rows.is_short:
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
    if function is list.__add__ and type(args[-1]) is list and any(id(each) in heap.rows for each in args):
        return _as_loop(capture, idioms.joined, *args)
    if (rows := heap.rows.get(id(owner))) is None:
        if needs_rows and capture.may_branch and (function is list.append or not heap.is_external(owner)):
            items = [] if heap.is_external(owner) else distinct(owner)
            learn(
                capture,
                owner,
                items if function is list.pop else [*items, packed(capture, args[-1])],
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
        return append(capture, owner, args[1])
    if function is list.__len__:
        return _length(capture, rows)
    if function is list.__getitem__ and (type(args[1]) is not slice or rows.earlier is not None):
        return rows.read(capture, _place(capture, rows, args[1]))
    if rows.earlier is None:
        return _call_on_own_rows(capture, rows, function, *args, **kwargs)
    return NotImplemented


def _call_on_own_rows(capture: Capture, rows: Rows, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is list.__getitem__ or function is list.copy:
        return _slice(capture, rows, owner, *args or [slice(None)])
    if function is list.reverse:
        return _as_loop(capture, idioms.reverse, owner)
    if function is list.__reversed__:
        return backwards(capture, _call_on_own_rows(capture, rows, list.__iter__, owner))
    if function is list.__setitem__ and type(args[0]) is not slice:
        learn(capture, owner, args[1:], appends=False)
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
    is_numpys = type(function) is np.ufunc or any(function is each for each in _TAKING_ARRAYS)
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
    kind = covering(capture, [part_kind(capture, item) for item in distinct(items)])
    columns = zip(*(leaves(capture, kind, item) for item in items), strict=True)
    tensors = [apply(GATHER, as_tensor(column), place) for column in columns]
    declare_ranges(kind, iter(tensors))
    return rebuild(capture, kind, iter(tensors))
