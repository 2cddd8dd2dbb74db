"""Indexing with masks and arrays of indices, where a length is known only at run time."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedflow._frontend.capture.arrays import compacted
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import (
    Position,
    Ragged,
    Read,
    as_ragged,
    broadcast_lengths,
    computed,
    owning,
    store,
)
from fusedflow._frontend.capture.ragged_indexing import is_array_index, spelled_out, view
from fusedflow._frontend.capture.values import unsupported
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_each
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.indexing import checked_index
from fusedflow._frontend.ops.indexing import UPDATE
from fusedflow._frontend.tracing.bounds import Integer, are_equal, declare, open_trace
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, snapshot
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import DType, Shape, Spec

Element = Callable[[Position], Any]


def compact(mask: Ragged, *columns: tuple[Element, DType]) -> list[Ragged]:
    """For each function of a position, a vector of its values where the mask is true."""
    capacity, keeps = math.prod(mask.capacity), mask.reader()
    if not capacity:
        unsupported("it selects from an empty array")
    vectors = [snapshot(unset(Spec((capacity,), dtype))) for _, dtype in columns]

    def step(position: Position, count: Any) -> list[Any]:
        # Every element is stored, and the next overwrites it unless it is kept. A branch would be mispredicted.
        for vector, (element, _) in zip(vectors, columns, strict=True):
            store(vector, [count], element(position))
        return [count + converted(keeps(position), BOOL)]

    (count,) = for_each(mask.lengths, step, as_tensor(0))
    declare(count, 0, capacity + 1)
    return [owning(vector, [count]) for vector in vectors]


def nonzero(mask: Ragged) -> list[Ragged]:
    return compact(mask, *((operator.itemgetter(axis), INT64) for axis in range(mask.ndim)))


def _check_fits(mask: Ragged, lengths: Sequence[Integer]) -> None:
    for own, length in zip(mask.lengths, lengths, strict=True):
        if not are_equal(own, length):
            always_check(as_tensor(own) == length, IndexError, "a mask does not fit the array that it indexes")


class _Places(NamedTuple):
    """The elements that an advanced index selects."""

    table: Ragged
    lengths: Sequence[Integer]
    capacity: Shape
    #: Maps a position among them to one in `table`.
    locate: Callable[[Position], Position]


def _places(capture: Capture, array: Ragged, index: Any, is_written: bool) -> _Places:
    parts, indices = list[Any](), list[Ragged]()
    given = spelled_out(index, array.ndim, lambda x: x.ndim if is_array_index(x) and x.dtype == bool else 1)
    advanced = [at for at, part in enumerate(given) if part is not None and type(part) is not slice]
    if advanced[-1] - advanced[0] >= len(advanced):
        unsupported("it has a slice between two arrays of indices, where a length changes")
    for part in given:
        if not is_array_index(part):
            parts.append(part)
            continue
        if part.dtype.kind not in "biu" or not part.ndim:
            unsupported("it indexes with floats, or with a 0-d array, where a length changes")
        axis, own = sum(each is not None for each in parts), [as_ragged(part)]
        if part.dtype == bool:
            _check_fits(own[0], array.lengths[axis : axis + part.ndim])
            own = nonzero(own[0])
        indices += [_apart_from(array, each) if is_written else each for each in own]
        parts += [slice(None)] * len(own)
    table, first, readers = view(capture, array, tuple(parts)), advanced[0], [each.reader() for each in indices]
    (lengths, capacity), last = broadcast_lengths(indices), first + len(indices)

    def locate(position: Position) -> Position:
        own, sizes = position[first : first + len(lengths)], table.lengths[first:last]
        found = (checked_index(read(own), size) for read, size in zip(readers, sizes, strict=True))
        return *position[:first], *found, *position[first + len(lengths) :]

    return _Places(
        table,
        (*table.lengths[:first], *lengths, *table.lengths[last:]),
        (*table.capacity[:first], *capacity, *table.capacity[last:]),
        locate,
    )


def _apart_from(target: Ragged, source: Ragged) -> Ragged:
    """`source`, copied if a write to `target` might change it."""
    is_shared = any(read.base._cell is target.materialize()._cell for read in source.reads)
    return owning(source.padded(source.capacity), source.lengths) if is_shared else source


def gather(capture: Capture, array: Ragged | Tensor, index: Any) -> Ragged:
    source = as_ragged(array)
    if is_array_index(index) and index.dtype == bool and index.ndim == source.ndim:
        _check_fits(mask := as_ragged(index), source.lengths)
        return compact(mask, (source.reader(), source.dtype))[0]
    table, lengths, capacity, locate = _places(capture, source, index, is_written=False)
    read = table.reader()
    result = computed(lengths, capacity, lambda at: read(locate(at)), table.dtype, [Read(table.materialize(), None)])
    result.before_write(None)  # Every index is checked, whatever becomes of the result.
    return result


@handles(compacted)
def _compacted(capture: Capture, _: Any, selection: Any) -> Ragged:
    capture.has_computed_lengths = True
    index = (..., selection._mask, *[slice(None)] * (-1 - selection._axis))
    return gather(capture, selection._unmasked(), index if selection.ndim > 1 else selection._mask)


def scatter(capture: Capture, array: Ragged | Tensor, index: Any, value: Ragged | Tensor, op: Op = UPDATE) -> None:
    """`array[index] = value`, or the `ufunc.at` that `op` stands for."""
    target = as_ragged(array)
    table, lengths, capacity, locate = _places(capture, target, index, is_written=True)
    source, base = _apart_from(target, as_ragged(value)) if value.ndim else None, table.materialize()
    if source is not None:
        if source.ndim > len(lengths):
            unsupported("it assigns an array to a selection that has fewer axes")
        broadcast_lengths([Ragged(lengths, capacity, target.dtype), source], is_into_first=True)
    read = (
        source.reader() if source is not None else functools.partial(lambda scalar, _: scalar, as_tensor(value).copy())
    )
    open_trace().before_write(base._cell)

    def write(position: Position) -> None:
        place = locate(position)
        store(base, [each.at(place) for each in table.indices], read(position), op)

    for_each(lengths, write)
