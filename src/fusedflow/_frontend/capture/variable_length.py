"""NumPy's functions whose results have a length that depends on the data, and those that order or join such results.

A result gets room for the longest that it could be. Where that has no bound it gets ample room, of which only the part
in use is ever touched, and a check sends a longer one to Python.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.capture.arrays import Method, is_tensor_typed, numpy_function, open_value
from fusedflow._frontend.capture.compaction import compact, nonzero, scatter
from fusedflow._frontend.capture.core import Capture, handles
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import (
    Position,
    Ragged,
    as_ragged,
    assign,
    broadcast_lengths,
    computed,
    owning,
    store,
)
from fusedflow._frontend.capture.ragged_functions import LARGEST_CAPACITY, deferred, elementwise, implements
from fusedflow._frontend.capture.values import Choice, Computed, is_tensor, natively, unsupported
from fusedflow._frontend.control.imperative import for_each, for_range, unset
from fusedflow._frontend.expansions.sequences import sorted_start, sorting_order
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.linalg import GIVES_REAL_EIGENVALUES
from fusedflow._frontend.numpy.ordering import sort_kind, sorted_quantile
from fusedflow._frontend.numpy.searching import starts_run
from fusedflow._frontend.numpy.taking import Table, interpolate, search
from fusedflow._frontend.numpy.ufunc_methods import scatter_of
from fusedflow._frontend.ops.indexing import ADD_AT
from fusedflow._frontend.ops.scatters import AT
from fusedflow._frontend.tracing.bounds import declare
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, exact_snapshot, known_values, snapshot
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Spec

Handler = Callable[..., Any]

# Room for a result of unbounded length: this many elements, or this many for each that it is made from.
_AMPLE, _AMPLE_EACH = 1 << 22, 16


def _is_ragged(value: Any) -> bool:
    return type(value) is Ragged or (type(value) in (list, tuple) and Ragged in map(type, value))


def _is_data(value: Any) -> bool:
    return _is_ragged(value) or (is_tensor(value) and value._spec.size > 0 and known_values(value) is None)


def _ragged(*functions: Any, when: Callable[..., bool] | None = None) -> Callable[[Handler], Handler]:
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
                return handler(capture, *given, **kwargs)
            return numpy_function(capture, function, *args, **kwargs)

        return handler

    return register


def _array(capture: Capture, value: Any) -> Ragged:
    return as_ragged(value if type(value) is Ragged or is_tensor(value) else capture.call(np.asarray, value))


def _vector(capture: Capture, value: Any, axis: Any = None) -> Ragged:
    """The vector that a function works along. With no axis, an array is flattened."""
    if type(value) is not Ragged and axis is None:
        return as_ragged(capture.call(np.ravel, capture.call(np.asarray, value)))
    array = _array(capture, value)
    if array.ndim > 1 and axis is None:
        everywhere = computed(array.lengths, array.capacity, lambda _: True, np.dtype(bool), [])
        return compact(everywhere, (array.reader(), array.dtype))[0]
    if array.ndim != 1 or capture.plain(axis) not in (None, 0, -1):
        unsupported("it works along one of several axes, where a length changes")
    return array


def _table(vector: Ragged) -> Table:
    """A table of the present contents, which later writes do not change."""
    base = snapshot(vector.materialize())
    own = Ragged(vector.lengths, vector.capacity, vector.dtype).attach(base, vector.indices)
    return Table(lambda place: own.reader()([as_tensor(place)]), vector.lengths[0], vector.capacity[0])


def _mapped(capture: Capture, function: Callable[[Any], Any], values: Any) -> Any:
    """Applies a function of one scalar to a number, or to each element of an array."""
    if type(values) is not Ragged and not (array := capture.call(np.asarray, values)).ndim:
        return function(array[()])
    array = _array(capture, values)
    read = array.reader()
    return deferred(array.lengths, array.capacity, lambda at: function(read(at)), array.reads)


def _new(lengths: Sequence[Any], capacity: Sequence[int], dtype: Any) -> Ragged:
    if math.prod(capacity) > LARGEST_CAPACITY:
        unsupported("an array whose length changes could be too large")
    return owning(snapshot(unset(Spec(tuple(capacity), np.dtype(dtype)))), lengths)


def _within(length: Any, capacity: int) -> Tensor:
    always_check((length >= 0) & (length <= capacity), MemoryError, "an array is longer than the room made for it")
    declare(length := exact_snapshot(np.clip(length, 0, capacity)), 0, capacity + 1)
    return length  # type: ignore[no-any-return]


# Selecting


@_ragged(np.nonzero, when=lambda a, **_: _is_data(a) and a.ndim)
def _nonzero(capture: Capture, a: Any) -> tuple[Ragged, ...]:
    return tuple(nonzero(as_ragged(a)))


@handles(np.where)
def _where(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    is_search = len(args) == 1 and not kwargs
    return capture.call(np.nonzero, *args) if is_search else numpy_function(capture, function, *args, **kwargs)


@_ragged(np.flatnonzero, when=lambda a, **_: _is_data(a))
def _flatnonzero(capture: Capture, a: Any) -> Ragged:
    return nonzero(_vector(capture, a))[0]


@_ragged(np.argwhere, when=lambda a, **_: _is_data(a) and a.ndim)
def _argwhere(capture: Capture, a: Any) -> Any:
    return _column_stack(capture, nonzero(as_ragged(a)))


@_ragged(np.delete)
def _delete(capture: Capture, arr: Any, obj: Any, axis: Any = None) -> Any:
    array = _vector(capture, arr) if axis is None else _array(capture, arr)
    axis = natively(range(array.ndim).__getitem__, capture.plain(axis) or 0)
    keeps = deferred([array.lengths[axis]], (array.capacity[axis],), lambda _: as_tensor(True), [])
    capture.call(operator.setitem, keeps, obj, False)
    return capture.call(operator.getitem, array, (*[slice(None)] * axis, keeps))


# Joining


@_ragged(np.concatenate)
def _concatenate(capture: Capture, arrays: Any, axis: Any = 0) -> Ragged:
    pieces = [_vector(capture, x) if axis is None else _array(capture, x) for x in capture.iterate(arrays)]
    if len({piece.ndim for piece in pieces}) > 1:
        unsupported("it joins arrays that differ in their number of axes")
    axis = natively(range(pieces[0].ndim).__getitem__, capture.plain(axis) or 0)
    lengths, capacity = list(pieces[0].lengths), list(pieces[0].capacity)
    capacity[axis], lengths[axis] = (sum(getattr(x, name)[axis] for x in pieces) for name in ("capacity", "lengths"))
    whole, start = _new(lengths, capacity, np.result_type(*(piece.dtype for piece in pieces))), 0
    for piece in pieces:
        indices = [index._replace(start=start) if at == axis else index for at, index in enumerate(whole.indices)]
        own = [piece.lengths[at] if at == axis else length for at, length in enumerate(lengths)]
        part = Ragged(own, piece.capacity, whole.dtype).attach(whole.materialize(), indices)
        broadcast_lengths([piece, part], is_into_first=True)
        assign(part, piece)
        start = start + piece.lengths[axis]
    return whole


def _join(capture: Capture, arrays: Any, vector_index: Any, axis: int) -> Ragged:
    """Joins arrays, after giving each vector a second axis by an index."""
    pieces = [_array(capture, x) for x in capture.iterate(arrays)]
    return _concatenate(
        capture, [capture.call(operator.getitem, x, vector_index) if x.ndim == 1 else x for x in pieces], axis
    )


_column_stack = _ragged(np.column_stack)(lambda capture, tup: _join(capture, tup, np.s_[:, None], 1))
_ragged(np.vstack)(lambda capture, tup: _join(capture, tup, None, 0))
_ragged(np.append)(lambda capture, arr, values, axis=None: _concatenate(capture, [arr, values], axis))


@_ragged(np.hstack)
def _hstack(capture: Capture, tup: Any) -> Ragged:
    return _concatenate(capture, tup, 1 if any(_array(capture, x).ndim > 1 for x in tup) else None)


@_ragged(np.repeat, when=lambda repeats, **_: type(repeats) is Computed or _is_data(repeats))
def _repeat(capture: Capture, a: Any, repeats: Any, axis: Any = None) -> Any:
    if axis is not None and (array := _array(capture, a)).ndim > 1:
        axis = natively(range(array.ndim).__getitem__, capture.plain(axis))
        rows = computed([array.lengths[axis]], (array.capacity[axis],), lambda at: as_tensor(at[0]), INT64, [])
        places = _repeated(rows, _array(capture, repeats), math.prod(array.capacity) // array.capacity[axis])
        return capture.call(operator.getitem, array, (*[slice(None)] * axis, places))
    return _repeated(_vector(capture, a, axis), _array(capture, repeats), 1)


def _repeated(values: Ragged, counts: Ragged, row_size: int) -> Ragged:
    if counts.ndim > 1 or not np.can_cast(counts.dtype, INT64):
        unsupported("its counts are not a vector of integers")
    broadcast_lengths([values, counts], is_into_first=True)
    capacity = min(max(_AMPLE // row_size, _AMPLE_EACH * values.capacity[0]), LARGEST_CAPACITY // row_size)
    result, read, read_count = _new([0], [capacity], values.dtype).materialize(), values.reader(), counts.reader()

    def step(at: Position, start: Any) -> list[Any]:
        count, item = converted(read_count(at), INT64), read(at)
        always_check((count >= 0) & (count <= capacity - start), MemoryError, "a count is negative, or too large")
        for_range(count, lambda done: store(result, [start + done], item))
        return [start + count]

    return owning(result, [_within(for_each(values.lengths, step, as_tensor(0))[0], capacity)])


@_ragged(np.tile, when=lambda reps, **_: type(reps) is Computed or (_is_data(reps) and not reps.ndim))
def _tile(capture: Capture, A: Any, reps: Any) -> Any:  # noqa: N803
    vector, count = _vector(capture, A, 0), converted(capture.call(np.asarray, reps)[()], INT64)
    capacity, read = max(_AMPLE, _AMPLE_EACH * vector.capacity[0]), _table(vector).read
    length = _within(_within(count, capacity) * vector.lengths[0], capacity)
    return deferred([length], (capacity,), lambda at: read(at[0] % vector.lengths[0]), [])


@_ragged(np.bincount, when=lambda x, minlength=0, **_: _is_data(x) and type(minlength) is int and not minlength)
def _bincount(capture: Capture, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    places, least = _vector(capture, x, 0), capture.plain(minlength)
    if not np.can_cast(places.dtype, INT64) or least < 0:
        unsupported("it counts what are not integers")
    capacity, read = max(_AMPLE, places.capacity[0], least), places.reader()

    def widest(at: Position, held: Any) -> list[Any]:
        # As an unsigned number, a negative one is too large.
        return [np.maximum(held, converted(read(at), INT64).astype(np.uint64) + (read(at) >= 0))]

    (length,) = for_each(places.lengths, widest, as_tensor(np.uint64(least)))
    zero, terms = as_tensor(0 if weights is None else 0.0), _array(capture, 1 if weights is None else weights)
    totals = deferred([_within(converted(length, INT64), capacity)], (capacity,), lambda _: zero, [])
    if weights is not None and (terms.ndim != 1 or terms.dtype.kind == "c"):
        unsupported("its weights are not a real vector")
    broadcast_lengths([terms, places][weights is None :], is_into_first=True)
    scatter(
        capture,
        totals,
        elementwise(capture, np.add, places, np.int64(0)),
        terms if terms.ndim else as_tensor(1),
        ADD_AT,
    )
    return totals


@implements("at")
def at(capture: Capture, ufunc: np.ufunc, a: Any, indices: Any, *operands: Any) -> None:
    if ufunc not in (*AT, np.subtract) or not (is_tensor(a) or type(a) is Ragged):
        unsupported(f"it calls {ufunc.__name__}.at where a length changes")
    given = [x if type(x) is Ragged else open_value(capture, None, x) for x in operands]
    op, values = scatter_of(ufunc, a.dtype, *(np.zeros((), x.dtype) if type(x) is Ragged else x for x in given))
    if Ragged in map(type, given):
        values = _mapped(capture, lambda item: scatter_of(ufunc, a.dtype, item)[1], given[0])
    scatter(capture, a, indices, values, op)


# Running totals and order


def _running(ufunc: np.ufunc, capture: Capture, a: Any, axis: Any = None) -> Ragged:
    vector = _vector(capture, a, axis)
    dtype, read = natively(ufunc.accumulate, np.zeros(1, vector.dtype)).dtype, vector.reader()
    totals = _new(vector.lengths, vector.capacity, dtype)

    def step(at: Position, total: Any) -> list[Any]:
        item = converted(read(at), dtype)
        store(totals.materialize(), at, total := np.where(as_tensor(at[0]) == 0, item, ufunc(total, item))[()])
        return [total]

    for_each(vector.lengths, step, as_tensor(dtype.type(1)))
    return totals


_ragged(np.cumsum)(functools.partial(_running, np.add))
_ragged(np.cumprod)(functools.partial(_running, np.multiply))
implements("accumulate")(lambda capture, ufunc, array, axis=0: _running(ufunc, capture, array, axis))


@_ragged(np.diff)
def _diff(capture: Capture, a: Any) -> Any:
    later, earlier = (capture.call(operator.getitem, a, np.s_[..., part]) for part in np.s_[1:, :-1])
    return capture.call(np.not_equal if a.dtype == bool else np.subtract, later, earlier)


@_ragged(np.sort)
def _sort(capture: Capture, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Ragged:
    vector, kind = _vector(capture, a, axis), sort_kind(capture.plain(kind), None, capture.plain(stable))
    return owning(snapshot(sorted_start(vector.padded(vector.capacity), vector.lengths[0], kind)), vector.lengths)


@_ragged(np.argsort)
def _argsort(capture: Capture, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Ragged:
    vector, kind = _vector(capture, a, axis), sort_kind(capture.plain(kind), None, capture.plain(stable))
    places = computed(vector.lengths, vector.capacity, lambda at: as_tensor(at[0]), INT64, []).materialize()
    order = sorting_order(vector.padded(vector.capacity), places, vector.lengths[0], kind)
    return owning(snapshot(order), vector.lengths)


def _order_statistic(capture: Capture, a: Any, axis: Any, pick: Callable[[Table], Any]) -> Any:
    table = _table(_sort(capture, a, axis))
    always_check(as_tensor(table.length) > 0, ValueError, "there are no values")
    last = table.read(np.maximum(table.length - 1, 0))
    return np.where(np.isnan(last), last, found := pick(table))[()].astype(found.dtype)


@_ragged(np.median)
def _median(capture: Capture, a: Any, axis: Any = None) -> Any:
    def middle(table: Table) -> Any:
        low, high = (table.read(np.maximum(at, 0) // 2) for at in (table.length - 1, table.length))
        pair = np.stack([low, high]).mean()
        return np.where(table.length % 2, converted(low, pair.dtype), pair)

    return _order_statistic(capture, a, axis, middle)


def _quantile(scale: int, capture: Capture, a: Any, q: Any, axis: Any = None, *, method: str = "linear") -> Any:
    if a.dtype.kind in "bc":
        unsupported("it takes a quantile of what are not real numbers")
    share = open_value(capture, None, q)
    share = np.true_divide(as_tensor(share), scale) if np.ndim(share) else share / scale

    def pick(table: Table) -> Any:
        def take(places: Any) -> Any:
            return np.stack([table.read(x) for x in np.maximum(places, 0).reshape(-1)]).reshape(places.shape)

        return sorted_quantile(take, table.length, share, method)

    return _order_statistic(capture, a, axis, pick)


_ragged(np.quantile)(functools.partial(_quantile, 1))
_ragged(np.percentile)(functools.partial(_quantile, 100))


@_ragged(np.unique, when=lambda ar, **_: _is_data(ar))
def _unique(
    capture: Capture,
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    *,
    equal_nan: Any = True,
) -> Any:
    wanted, vector = list(map(capture.truth, (return_index, return_inverse, return_counts))), _vector(capture, ar)
    order = _argsort(capture, vector, stable=wanted[0]) if any(wanted[:2]) else None
    ordered = _sort(capture, vector) if order is None else capture.call(operator.getitem, vector, order)
    read, merges_nans = ordered.reader(), capture.truth(equal_nan)

    def is_first(at: Position) -> Any:
        return (as_tensor(at[0]) == 0) | starts_run(read(at), read([np.maximum(as_tensor(at[0]) - 1, 0)]), merges_nans)

    firsts = computed(ordered.lengths, ordered.capacity, is_first, np.dtype(bool), ordered.reads)
    values, *starts = compact(firsts, (read, vector.dtype), *[(operator.itemgetter(0), INT64)][: any(wanted)])
    results: list[Any] = [values]
    if wanted[0]:
        results.append(capture.call(operator.getitem, order, starts[0]))
    if wanted[1]:
        inverse = _new(vector.lengths, vector.capacity, INT64)
        scatter(capture, inverse, order, elementwise(capture, np.subtract, _running(np.add, capture, firsts), 1))
        if type(ar) is Ragged and ar.ndim > 1:
            unsupported("it wants the inverse of a matrix whose shape changes")
        results.append(inverse if type(ar) is Ragged else inverse.materialize().reshape(ar.shape).copy())
    if wanted[2]:
        results.append(_diff(capture, _concatenate(capture, [starts[0], as_tensor(vector.lengths[0])], None)))
    return tuple(results) if any(wanted) else values


# Searching


@_ragged(np.searchsorted)
def _searchsorted(capture: Capture, a: Any, v: Any, side: str = "left") -> Any:
    if "c" in (_array(capture, x).dtype.kind for x in (a, v)):
        unsupported("it searches among complex numbers")
    table = _table(_vector(capture, a, 0))
    return _mapped(capture, lambda item: search(table, item, side), v)


@_ragged(np.interp)
def _interp(capture: Capture, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if "c" in (_array(capture, each).dtype.kind for each in (x, xp)):
        unsupported("it interpolates at complex places")
    floats = [
        capture.call(np.astype, v := _vector(capture, each, 0), np.result_type(v.dtype, float), copy=False)
        for each in (xp, fp)
    ]
    tables, ends = [_table(as_ragged(each)) for each in floats], open_value(capture, None, (left, right))
    always_check((as_tensor(tables[0].length) == tables[1].length) & (tables[0].length > 0), ValueError, "xp and fp")
    return _mapped(capture, lambda item: interpolate(converted(item, np.dtype(float)), *tables, *ends), x)


def _with_fixed_table(function: Any) -> None:
    @_ragged(function)
    def call(capture: Capture, values: Any, table: Any, *args: Any, **kwargs: Any) -> Any:
        fixed = capture.call(np.array, table)
        return _mapped(capture, lambda item: capture.call(function, item, fixed, *args, **kwargs), values)


_with_fixed_table(np.digitize)
_ragged(np.take)(lambda capture, a, indices: capture.call(operator.getitem, _vector(capture, a), indices))
_ragged(np.polyval)(lambda capture, p, x: _mapped(capture, functools.partial(np.polyval, capture.call(np.array, p)), x))


@handles(np.linalg.eig, np.linalg.eigvals)
def _eig(capture: Capture, function: Any, a: Any) -> Any:
    """For a real matrix, the data decides the dtype. Under a transform it is always complex."""
    found = numpy_function(capture, function, a)
    results = list(found) if isinstance(found, tuple) else [found]
    is_settled = results[0].dtype.kind != "c" or not _is_data(results[0]) or _array(capture, a).dtype.kind == "c"
    if is_settled or not GIVES_REAL_EIGENVALUES or capture.needs_one_graph or is_tensor_typed(capture, results[0]):
        return found
    if not capture.may_branch:
        unsupported("the dtype of the eigenvalues depends on the data")
    which = converted((results[0].imag != 0).any(), INT64)
    declare(which, 0, 2)
    choices = [Choice(which, (capture.call(Method("copy"), capture.call(np.real, x)), x)) for x in results]
    return type(found)(*choices) if isinstance(found, tuple) else choices[0]
