"""NumPy's functions whose results have a length that depends on the data, and those that join such results.

A result gets room for the longest that it could be. Where that has no bound it gets ample room, of which only the part
in use is ever touched, and a check sends a longer one to Python.
"""

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.capture.arrays import is_tensor_typed, numpy_function, open_value
from fusedflow._frontend.capture.compaction import compact, nonzero, scatter
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import (
    Position,
    Ragged,
    as_ragged,
    assign,
    broadcast_lengths,
    check_equal,
    computed,
    owning,
    store,
)
from fusedflow._frontend.capture.ragged_functions import LARGEST_CAPACITY, deferred, implements
from fusedflow._frontend.capture.ragged_indexing import has_array_index
from fusedflow._frontend.capture.ragged_layouts import made_by
from fusedflow._frontend.capture.values import Computed, is_tensor, natively, unsupported
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_each, for_range
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.taking import Table
from fusedflow._frontend.numpy.ufunc_methods import scatter_of
from fusedflow._frontend.ops.indexing import ADD_AT
from fusedflow._frontend.ops.scatters import AT
from fusedflow._frontend.tracing.bounds import declare
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, exact_snapshot, known_values, snapshot
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Spec

Handler = Callable[..., Any]

# Room for a result of unbounded length: this many elements, or this many for each that it is made from.
AMPLE, _AMPLE_EACH = 1 << 22, 16
# This many copies of an element are stored whatever its count, so that small counts need no branch.
_AHEAD = 4


def _is_ragged(value: Any) -> bool:
    return type(value) is Ragged or (type(value) in (list, tuple) and Ragged in map(type, value))


def is_data(value: Any) -> bool:
    return _is_ragged(value) or (is_tensor(value) and value._spec.size > 0 and known_values(value) is None)


def on_ragged(*functions: Any, when: Callable[..., bool] | None = None) -> Callable[[Handler], Handler]:
    """Registers a handler for calls with a ragged operand, and for those of whose arguments `when` is true."""

    def register(handler: Handler) -> Handler:
        @handles(*functions)
        def call(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = [list(capture.heap.contents(x)) if type(x) is list else x for x in args]
            try:
                bound = inspect.signature(handler).bind(capture, *given, **kwargs)
            except TypeError:
                return numpy_function(capture, function, *args, **kwargs)
            values = [*given, *kwargs.values()]
            is_possible = capture.may_branch and not any(is_tensor_typed(capture, value) for value in values)
            is_wanted = is_possible and when is not None and when(**bound.arguments)
            capture.has_computed_lengths |= is_wanted
            if is_wanted or any(map(_is_ragged, values)):
                found = handler(capture, *given, **kwargs)
            else:
                found = numpy_function(capture, function, *args, **kwargs)
            return made_by(capture, found, function, *given, **kwargs)

        return handler

    return register


def as_array(capture: Capture, value: Any) -> Ragged:
    return as_ragged(value if type(value) is Ragged or is_tensor(value) else capture.call(np.asarray, value))


def as_vector(capture: Capture, value: Any, axis: Any = None) -> Ragged:
    """The vector that a function works along. With no axis, an array is flattened."""
    if type(value) is not Ragged and axis is None:
        return as_ragged(capture.call(np.ravel, capture.call(np.asarray, value)))
    array = as_array(capture, value)
    if array.ndim > 1 and axis is None:
        everywhere = computed(array.lengths, array.capacity, lambda _: True, np.dtype(bool), [])
        return compact(everywhere, (array.reader(), array.dtype))[0]
    if array.ndim != 1 or capture.plain(axis) not in (None, 0, -1):
        unsupported("it works along one of several axes, where a length changes")
    return array


def as_table(vector: Ragged) -> Table:
    """A table of the present contents, which later writes do not change."""
    base = snapshot(vector.materialize())
    own = Ragged(vector.lengths, vector.capacity, vector.dtype).attach(base, vector.indices)
    return Table(lambda place: own.reader()([as_tensor(place)]), vector.lengths[0], vector.capacity[0])


def mapped(capture: Capture, function: Callable[[Any], Any], values: Any) -> Any:
    """Applies a function of one scalar to a number, or to each element of an array."""
    if type(values) is not Ragged and not (array := capture.call(np.asarray, values)).ndim:
        return function(array[()])
    array = as_array(capture, values)
    read = array.reader()
    return deferred(array.lengths, array.capacity, lambda at: function(read(at)), array.reads)


def new_array(lengths: Sequence[Any], capacity: Sequence[int], dtype: Any) -> Ragged:
    if math.prod(capacity) > LARGEST_CAPACITY:
        unsupported("an array whose length changes could be too large")
    return owning(snapshot(unset(Spec(tuple(capacity), np.dtype(dtype)))), lengths)


def within(length: Any, capacity: int) -> Tensor:
    always_check((length >= 0) & (length <= capacity), MemoryError, "an array is longer than the room made for it")
    declare(length := exact_snapshot(np.clip(length, 0, capacity)), 0, capacity + 1)
    return length  # type: ignore[no-any-return]


# Selecting


@on_ragged(np.nonzero, when=lambda a, **_: is_data(a) and a.ndim)
def _nonzero(capture: Capture, a: Any) -> tuple[Ragged, ...]:
    return tuple(nonzero(as_ragged(a)))


@handles(np.where)
def _where(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    is_search = len(args) == 1 and not kwargs
    return capture.call(np.nonzero, *args) if is_search else numpy_function(capture, function, *args, **kwargs)


@on_ragged(np.flatnonzero, when=lambda a, **_: is_data(a))
def _flatnonzero(capture: Capture, a: Any) -> Ragged:
    return nonzero(as_vector(capture, a))[0]


@on_ragged(np.argwhere, when=lambda a, **_: is_data(a) and a.ndim)
def _argwhere(capture: Capture, a: Any) -> Any:
    return _column_stack(capture, nonzero(as_ragged(a)))


@on_ragged(np.delete)
def _delete(capture: Capture, arr: Any, obj: Any, axis: Any = None) -> Any:
    array = as_vector(capture, arr) if axis is None else as_array(capture, arr)
    axis = natively(range(array.ndim).__getitem__, capture.plain(axis) or 0)
    keeps = deferred([array.lengths[axis]], (array.capacity[axis],), lambda _: as_tensor(True), [])
    capture.call(operator.setitem, keeps, obj, False)
    return capture.call(operator.getitem, array, (*[slice(None)] * axis, keeps))


# Joining


@on_ragged(np.concatenate)
def concatenate(capture: Capture, arrays: Any, axis: Any = 0) -> Ragged:
    pieces = [as_vector(capture, x) if axis is None else as_array(capture, x) for x in capture.iterate(arrays)]
    if len({piece.ndim for piece in pieces}) > 1:
        unsupported("it joins arrays that differ in their number of axes")
    axis = natively(range(pieces[0].ndim).__getitem__, capture.plain(axis) or 0)
    lengths, capacity = list(pieces[0].lengths), list(pieces[0].capacity)
    capacity[axis], lengths[axis] = (sum(getattr(x, name)[axis] for x in pieces) for name in ("capacity", "lengths"))
    whole, start = new_array(lengths, capacity, np.result_type(*(piece.dtype for piece in pieces))), 0
    for piece in pieces:
        indices = [index._replace(start=start) if at == axis else index for at, index in enumerate(whole.indices)]
        own = [piece.lengths[at] if at == axis else length for at, length in enumerate(lengths)]
        part = Ragged(own, piece.capacity, whole.dtype).attach(whole.materialize(), indices)
        check_equal(piece.lengths, own)
        assign(part, piece)
        start = start + piece.lengths[axis]
    return whole


def _join(capture: Capture, arrays: Any, vector_index: Any, axis: int) -> Any:
    """Joins arrays, after giving each vector a second axis by an index."""
    pieces = [as_array(capture, x) for x in capture.iterate(arrays)]
    return concatenate(
        capture, [capture.call(operator.getitem, x, vector_index) if x.ndim == 1 else x for x in pieces], axis
    )


_column_stack = on_ragged(np.column_stack)(lambda capture, tup: _join(capture, tup, np.s_[:, None], 1))
on_ragged(np.vstack)(lambda capture, tup: _join(capture, tup, None, 0))
on_ragged(np.append)(lambda capture, arr, values, axis=None: concatenate(capture, [arr, values], axis))


@on_ragged(np.hstack)
def _hstack(capture: Capture, tup: Any) -> Any:
    return concatenate(capture, tup, 1 if any(as_array(capture, x).ndim > 1 for x in tup) else None)


@on_ragged(np.repeat, when=lambda repeats, **_: type(repeats) is Computed or is_data(repeats))
def _repeat(capture: Capture, a: Any, repeats: Any, axis: Any = None) -> Any:
    if axis is not None and (array := as_array(capture, a)).ndim > 1:
        axis = natively(range(array.ndim).__getitem__, capture.plain(axis))
        rows = computed([array.lengths[axis]], (array.capacity[axis],), lambda at: as_tensor(at[0]), INT64, [])
        places = _repeated(rows, as_array(capture, repeats), math.prod(array.capacity) // array.capacity[axis])
        return capture.call(operator.getitem, array, (*[slice(None)] * axis, places))
    return _repeated(as_vector(capture, a, axis), as_array(capture, repeats), 1)


def _repeated(values: Ragged, counts: Ragged, row_size: int) -> Ragged:
    if counts.ndim > 1 or not np.can_cast(counts.dtype, INT64):
        unsupported("its counts are not a vector of integers")
    broadcast_lengths([values, counts], is_into_first=True)
    capacity = min(max(AMPLE // row_size, _AMPLE_EACH * values.capacity[0]), LARGEST_CAPACITY // row_size)
    result, read, read_count = new_array([0], [capacity], values.dtype).materialize(), values.reader(), counts.reader()

    def step(at: Position, start: Any) -> list[Any]:
        count, item = converted(read_count(at), INT64), read(at)
        always_check(
            (count >= 0) & (count <= capacity - _AHEAD - start), MemoryError, "a count is negative, or too large"
        )
        for ahead in range(_AHEAD):
            store(result, [start + ahead], item)
        for_range(count - _AHEAD, lambda done: store(result, [start + done + _AHEAD], item))
        return [start + count]

    return owning(result, [within(for_each(values.lengths, step, as_tensor(0))[0], capacity)])


@on_ragged(np.tile, when=lambda reps, **_: type(reps) is Computed or (is_data(reps) and not reps.ndim))
def _tile(capture: Capture, A: Any, reps: Any) -> Any:  # noqa: N803
    vector, count = as_vector(capture, A, 0), converted(capture.call(np.asarray, reps)[()], INT64)
    capacity, read = max(AMPLE, _AMPLE_EACH * vector.capacity[0]), as_table(vector).read
    length = within(within(count, capacity) * vector.lengths[0], capacity)
    return deferred([length], (capacity,), lambda at: read(at[0] % vector.lengths[0]), [])


@on_ragged(np.bincount, when=lambda x, minlength=0, **_: is_data(x) and type(minlength) is int and not minlength)
def _bincount(capture: Capture, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    places, least = as_vector(capture, x, 0), capture.plain(minlength)
    if not np.can_cast(places.dtype, INT64) or least < 0:
        unsupported("it counts what are not integers")
    capacity, read = max(AMPLE, places.capacity[0], least), places.reader()

    def widest(at: Position, largest: Any, bits: Any) -> list[Any]:
        place = converted(read(at), INT64)
        return [np.maximum(largest, place), bits | place]

    largest, bits = for_each(places.lengths, widest, as_tensor(least - 1), as_tensor(0))
    length = np.where(bits < 0, -1, largest + 1)
    zero, terms = as_tensor(0 if weights is None else 0.0), as_array(capture, 1 if weights is None else weights)
    totals = deferred([within(length, capacity)], (capacity,), lambda _: zero, [])
    if weights is not None and (terms.ndim != 1 or terms.dtype.kind == "c"):
        unsupported("its weights are not a real vector")
    if weights is not None:
        always_check(
            as_tensor(places.lengths[0]) > 0, TypeError, "with nothing to count, NumPy's result has another dtype"
        )
        check_equal(terms.lengths, places.lengths)
    table, read_term = totals.materialize(), terms.reader() if terms.ndim else lambda _: as_tensor(1)

    def add(at: Position) -> None:
        declare(place := exact_snapshot(converted(read(at), INT64)), 0, capacity)  # The length has been checked.
        store(table, [place], converted(read_term(at), table.dtype), ADD_AT)

    for_each(places.lengths, add)
    return totals


@implements("at")
def at(capture: Capture, ufunc: np.ufunc, a: Any, indices: Any, *operands: Any) -> None:
    if ufunc not in AT or not (is_tensor(a) or type(a) is Ragged) or not has_array_index(indices):
        unsupported(f"it calls {ufunc.__name__}.at where a length changes")
    given = [x if type(x) is Ragged else open_value(capture, x) for x in operands]
    op, values = scatter_of(ufunc, a.dtype, *(np.zeros((), x.dtype) if type(x) is Ragged else x for x in given))
    if Ragged in map(type, given):
        values = mapped(capture, lambda item: scatter_of(ufunc, a.dtype, item)[1], given[0])
    scatter(capture, a, indices, values, op)


@on_ragged(np.split, np.array_split, when=lambda indices_or_sections, **_: _is_cuts(indices_or_sections))
def _split(capture: Capture, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    cuts = [None, *capture.iterate(indices_or_sections), None]
    before = [slice(None)] * natively(range(ary.ndim).__getitem__, capture.plain(axis))
    parts = [capture.call(operator.getitem, ary, (*before, slice(*ends))) for ends in itertools.pairwise(cuts)]
    return capture.make(parts)  # type: ignore[no-any-return]


def _is_cuts(value: Any) -> bool:
    items = value if type(value) is list else [value] if is_tensor(value) and value.ndim else []
    return any(type(item) is Computed or is_data(item) for item in items)
