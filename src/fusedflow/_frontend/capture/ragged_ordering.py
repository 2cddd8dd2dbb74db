"""Running totals, sorting, order statistics and searching, on vectors whose length the data decides."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._frontend.capture.arrays import is_tensor_typed, open_value
from fusedflow._frontend.capture.compaction import compact, scatter
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import (
    Position,
    Ragged,
    as_ragged,
    computed,
    owning,
    settled,
    store,
)
from fusedflow._frontend.capture.ragged_functions import deferred, elementwise, implements
from fusedflow._frontend.capture.values import MISSING, natively, unsupported
from fusedflow._frontend.capture.variable_length import (
    AMPLE,
    as_array,
    as_table,
    as_vector,
    concatenate,
    is_data,
    mapped,
    new_array,
    on_ragged,
    within,
)
from fusedflow._frontend.control.imperative import for_each
from fusedflow._frontend.expansions.sequences import reduce_segment, sorted_start, sorting_order
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.indexing import checked_index
from fusedflow._frontend.numpy.ordering import sort_kind, sorted_quantile
from fusedflow._frontend.numpy.searching import starts_run
from fusedflow._frontend.numpy.taking import Table, interpolate, search
from fusedflow._frontend.numpy.ufunc_methods import REDUCTIONS, has_steps
from fusedflow._frontend.ops.indexing import ADD_AT
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import as_tensor, snapshot
from fusedflow._ir.scalar.expr import INT64

_FLOAT = np.dtype(float)
_BIN_COUNTS: dict[str, Callable[[Any], Any]] = {
    "sqrt": np.sqrt,
    "sturges": lambda count: np.log2(count) + 1,
    "rice": lambda count: 2 * count ** (1 / 3),
}


def _running(ufunc: np.ufunc, capture: Capture, a: Any, axis: Any = None) -> Ragged:
    vector = as_vector(capture, a, axis)
    dtype, read = natively(ufunc.accumulate, np.zeros(1, vector.dtype)).dtype, vector.reader()
    totals = new_array(vector.lengths, vector.capacity, dtype)

    def step(at: Position, total: Any) -> list[Any]:
        item = converted(read(at), dtype)
        store(totals.materialize(), at, total := np.where(as_tensor(at[0]) == 0, item, ufunc(total, item))[()])
        return [total]

    for_each(vector.lengths, step, as_tensor(dtype.type(1)))
    return totals


on_ragged(np.cumsum)(functools.partial(_running, np.add))
on_ragged(np.cumprod)(functools.partial(_running, np.multiply))
implements("accumulate")(lambda capture, ufunc, array, axis=0: _running(ufunc, capture, array, axis))


@implements("reduce")
def _reduce(capture: Capture, ufunc: np.ufunc, array: Any, axis: Any = 0) -> Any:
    return capture.call(REDUCTIONS[ufunc], array, axis) if ufunc in REDUCTIONS else NotImplemented


@implements("reduceat")
def _reduceat(capture: Capture, ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0) -> Any:
    values, starts = as_array(capture, array), as_vector(capture, indices, 0)
    dtype = natively(ufunc.reduce, np.ones(1, values.dtype)).dtype
    are_usable = np.can_cast(starts.dtype, INT64) and all(values.capacity + starts.capacity)
    if not (are_usable and has_steps(ufunc, dtype)) or any(is_tensor_typed(capture, x) for x in (array, indices)):
        return NotImplemented
    axis = natively(range(values.ndim).__getitem__, capture.plain(axis))
    length, count, read, read_start = values.lengths[axis], starts.lengths[0], values.reader(), starts.reader()

    def start_of(segment: Any) -> Any:
        start = converted(read_start([segment]), INT64)
        return checked_index(np.where(start < 0, length, start)[()], length)  # A negative index is out of range.

    def element(at: Position) -> Any:
        later = as_tensor(at[axis]) + 1
        stop = np.where(later < count, start_of(np.minimum(later, count - 1)), length)[()]
        return reduce_segment(ufunc, lambda k: read([*at[:axis], k, *at[axis + 1 :]]), start_of(at[axis]), stop, dtype)

    lengths, capacity = list(values.lengths), list(values.capacity)
    lengths[axis], capacity[axis] = count, starts.capacity[0]
    for other in values.lengths[:axis] + values.lengths[axis + 1 :]:
        always_check(as_tensor(other) > 0, IndexError, "with nothing to reduce, no index would be checked")
    totals = new_array(lengths, capacity, dtype)
    for_each(lengths, lambda at: store(totals.materialize(), at, element(at)))
    return settled(totals)


@on_ragged(np.diff)
def _diff(capture: Capture, a: Any, *, prepend: Any = MISSING, append: Any = MISSING) -> Any:
    if prepend is not MISSING or append is not MISSING:
        parts = [part for part in (prepend, a, append) if part is not MISSING]
        if not as_array(capture, a).ndim or any(as_array(capture, part).ndim > 1 for part in parts):
            unsupported("it extends a matrix whose shape changes")
        a = concatenate(capture, parts, None)
    later, earlier = (capture.call(operator.getitem, a, np.s_[..., part]) for part in np.s_[1:, :-1])
    return capture.call(np.not_equal if a.dtype == bool else np.subtract, later, earlier)


@on_ragged(np.sort)
def _sort(capture: Capture, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Ragged:
    vector, kind = as_vector(capture, a, axis), sort_kind(capture.plain(kind), None, capture.plain(stable))
    if active_tapes() and vector.dtype.kind in "fc":  # A derivative can follow a gather, but not a call of C.
        read, order = as_table(vector).read, _argsort(capture, vector, stable=True).reader()
        result = computed(vector.lengths, vector.capacity, lambda at: read(order(at)), vector.dtype, [])
        result.materialize()
        return result
    return owning(snapshot(sorted_start(vector.padded(vector.capacity), vector.lengths[0], kind)), vector.lengths)


@on_ragged(np.argsort)
def _argsort(capture: Capture, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Ragged:
    vector, kind = as_vector(capture, a, axis), sort_kind(capture.plain(kind), None, capture.plain(stable))
    places = computed(vector.lengths, vector.capacity, lambda at: as_tensor(at[0]), INT64, []).materialize()
    order = sorting_order(vector.padded(vector.capacity), places, vector.lengths[0], kind)
    return owning(snapshot(order), vector.lengths)


def _order_statistic(capture: Capture, a: Any, axis: Any, pick: Callable[[Table], Any]) -> Any:
    table = as_table(_sort(capture, a, axis))
    always_check(as_tensor(table.length) > 0, ValueError, "there are no values")
    last = table.read(np.maximum(table.length - 1, 0))
    return np.where(np.isnan(last), last, found := pick(table))[()].astype(found.dtype)


@on_ragged(np.median)
def _median(capture: Capture, a: Any, axis: Any = None) -> Any:
    def middle(table: Table) -> Any:
        low, high = (table.read(np.maximum(at, 0) // 2) for at in (table.length - 1, table.length))
        pair = np.stack([low, high]).mean()
        return np.where(table.length % 2, converted(low, pair.dtype), pair)

    return _order_statistic(capture, a, axis, middle)


def _quantile(scale: int, capture: Capture, a: Any, q: Any, axis: Any = None, *, method: str = "linear") -> Any:
    if a.dtype.kind in "bc":
        unsupported("it takes a quantile of what are not real numbers")
    share = open_value(capture, q)
    share = np.true_divide(as_tensor(share), scale) if np.ndim(share) else share / scale

    def pick(table: Table) -> Any:
        def take(places: Any) -> Any:
            return np.stack([table.read(x) for x in np.maximum(places, 0).reshape(-1)]).reshape(places.shape)

        return sorted_quantile(take, table.length, share, method)

    return _order_statistic(capture, a, axis, pick)


on_ragged(np.quantile)(functools.partial(_quantile, 1))
on_ragged(np.percentile)(functools.partial(_quantile, 100))


@on_ragged(np.unique, when=lambda ar, **_: is_data(ar))
def _unique(
    capture: Capture,
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    *,
    equal_nan: Any = True,
) -> Any:
    wanted, vector = list(map(capture.truth, (return_index, return_inverse, return_counts))), as_vector(capture, ar)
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
        inverse = new_array(vector.lengths, vector.capacity, INT64)
        scatter(capture, inverse, order, elementwise(capture, np.subtract, _running(np.add, capture, firsts), 1))
        if type(ar) is Ragged and ar.ndim > 1:
            unsupported("it wants the inverse of a matrix whose shape changes")
        results.append(inverse if type(ar) is Ragged else inverse.materialize().reshape(ar.shape).copy())
    if wanted[2]:
        results.append(_diff(capture, concatenate(capture, [starts[0], as_tensor(vector.lengths[0])], None)))
    return tuple(results) if any(wanted) else values


@on_ragged(np.searchsorted)
def _searchsorted(capture: Capture, a: Any, v: Any, side: str = "left") -> Any:
    if "c" in (as_array(capture, x).dtype.kind for x in (a, v)):
        unsupported("it searches among complex numbers")
    table = as_table(as_vector(capture, a, 0))
    return mapped(capture, lambda item: search(table, item, side), v)


@on_ragged(np.interp)
def _interp(capture: Capture, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if "c" in (as_array(capture, each).dtype.kind for each in (x, xp)):
        unsupported("it interpolates at complex places")
    floats = [
        capture.call(np.astype, v := as_vector(capture, each, 0), np.result_type(v.dtype, float), copy=False)
        for each in (xp, fp)
    ]
    tables, ends = [as_table(as_ragged(each)) for each in floats], open_value(capture, (left, right))
    always_check((as_tensor(tables[0].length) == tables[1].length) & (tables[0].length > 0), ValueError, "xp and fp")
    return mapped(capture, lambda item: interpolate(converted(item, np.dtype(float)), *tables, *ends), x)


def _with_fixed_table(function: Any) -> None:
    @on_ragged(function)
    def call(capture: Capture, values: Any, table: Any, *args: Any, **kwargs: Any) -> Any:
        fixed = capture.call(np.array, table)
        return mapped(capture, lambda item: capture.call(function, item, fixed, *args, **kwargs), values)


_with_fixed_table(np.digitize)
on_ragged(np.take)(lambda capture, a, indices: capture.call(operator.getitem, as_vector(capture, a), indices))
on_ragged(np.polyval)(
    lambda capture, p, x: mapped(capture, functools.partial(np.polyval, capture.call(np.array, p)), x)
)


def _bin_width(capture: Capture, rule: str, values: Ragged) -> Any:
    """The width that one of `np.histogram`'s rules gives."""
    call, count = capture.call, converted(values.lengths[0], _FLOAT)
    span = converted(call(np.max, values), _FLOAT) - call(np.min, values)
    if rule in _BIN_COUNTS:
        return span / _BIN_COUNTS[rule](count)
    if rule == "scott":
        return (24 * math.sqrt(math.pi) / count) ** (1 / 3) * call(np.std, values)
    if rule not in ("fd", "auto"):
        unsupported(f"it chooses bins by the rule {rule!r}")
    robust = 2 * np.subtract(*_quantile(100, capture, values, [75, 25])) * count ** (-1 / 3)
    coarse, fine = (span / _BIN_COUNTS[other](count) for other in ("sturges", "sqrt"))
    return robust if rule == "fd" else np.minimum(np.maximum(robust, fine / 2), coarse)


@on_ragged(np.histogram, when=lambda a, bins=10, **_: type(bins) is str and is_data(a))
def _histogram(capture: Capture, a: Any, bins: Any = 10, range: Any = None) -> tuple[Any, Any]:
    call, values = capture.call, as_vector(capture, a)
    if values.dtype != _FLOAT and values.dtype.kind not in "iu":
        unsupported(f"it makes a histogram of {values.dtype}, where a length changes")
    if type(bins) is not str:
        ends = [call(np.min, values), call(np.max, values)] if range is None else range
        edges = call(np.histogram, as_tensor([0.0]), bins, ends)[1]
    else:
        ends = [call(np.min, values), call(np.max, values)] if range is None else open_value(capture, range)
        low, high = (converted(end, _FLOAT) for end in ends)
        always_check(np.isfinite(high - low) & (low < high), ValueError, "the range of a histogram must be finite")
        inside = call(operator.getitem, values, mapped(capture, lambda item: (low <= item) & (item <= high), values))
        width = _bin_width(capture, bins, inside)
        width = np.where(width > 0, np.maximum(width, float(values.dtype != _FLOAT)), high - low)
        count = within(converted(np.minimum(np.ceil((high - low) / width), AMPLE), INT64), AMPLE - 1)

        def edge(at: Position) -> Any:
            return np.where(at[0] == count, high, at[0] * ((high - low) / count) + low)[()]

        edges = deferred([count + 1], (AMPLE,), edge, [])
    table = as_table(as_ragged(edges))
    last, totals = table.length - 1, capture.call(np.zeros_like, edges, int)

    def bin_of(item: Any) -> Any:
        """Values out of range go to an extra bin, which is dropped."""
        is_inside = (table.read(0) <= item) & (item <= table.read(last))
        return np.where(is_inside, np.minimum(search(table, item, "right"), last) - 1, last)[()]

    scatter(capture, totals, mapped(capture, bin_of, values), as_tensor(1), ADD_AT)
    return call(np.copy, call(operator.getitem, totals, slice(-1))), edges
