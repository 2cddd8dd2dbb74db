"""Functions that gather, scatter or search by index."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import (
    as_axes,
    as_operand,
    broadcasted,
    check_cast,
    converted,
    implements,
    reshaped,
    result_dtype,
    weak_type,
    with_check,
    write_out,
)
from fusedflow._frontend.numpy.fallback import on_numpy
from fusedflow._frontend.numpy.indexing import modify, write_at
from fusedflow._frontend.numpy.selections import Selection
from fusedflow._frontend.ops.indexing import ADD_AT, GATHER, positions
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, known_values, snapshot
from fusedflow._ir.scalar.expr import INT64
from fusedflow.errors import InvalidArgumentError, ShapeError, TraceError


def flattened(a: Any, axis: Any) -> tuple[Any, int]:
    """Returns the array and a normalized axis. If `axis` is None, the array is flattened and the axis is 0."""
    a = as_tensor(a)
    if axis is None or not a.ndim:
        a, axis = reshaped(a, (a.size,)), axis or 0
    with numpy_errors():
        return a, as_axes(operator.index(axis), a.ndim)[0]


def along(a: Any, axis: int, part: Any) -> Any:
    """Indexes `a` with `part` along `axis`."""
    return a[(slice(None),) * axis + (part,)]


def _within(indices: Any, size: int, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgumentError(located(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}"))
    indices = indices if isinstance(indices, Selection) else as_tensor(indices)
    indices = indices.astype(INT64) if indices.dtype.kind in "biu" else indices
    return indices if mode == "raise" else indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a, axis = flattened(a, axis)
    found = along(a, axis, _within(indices, a.shape[axis], mode))
    return write_out(found.copy("K"), out)


def _along(a: Tensor, indices: Any, axis: int) -> tuple[Any, ...]:
    if (indices := as_tensor(indices)).ndim != a.ndim:
        raise ShapeError(
            located(f"indices of shape {indices.shape} need as many axes as the array, of shape {a.shape}")
        )
    others = (positions(tuple(n if b == at else 1 for b, n in enumerate(a.shape)), at) for at in range(a.ndim))
    return tuple(indices if at == axis else other for at, other in enumerate(others))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = flattened(arr, axis)
    return arr[_along(arr, indices, axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    def edit(x: Any) -> None:
        x = x.reshape(-1) if axis is None else x
        write_at(x, _along(x, indices, flattened(x, axis)[1]), values)

    modify(arr, edit)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    def edit(x: Tensor) -> None:
        source = as_operand(src)
        check_cast(result_dtype([source, x]) if weak_type(source) else source.dtype, x.dtype, casting)
        write_at(x, ..., source if where is True else np.where(where, converted(source, x.dtype), x))

    modify(dst, edit)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    def edit(x: Tensor) -> None:
        if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
            raise ShapeError(located(f"an array of shape {x.shape} has no diagonal to fill"))
        places = positions((min(x.shape),), 0)
        write_at(x, (places,) * x.ndim, take(val, places, mode="wrap"))

    modify(a, edit)


def _totals(length: int, places: Tensor, weights: Tensor) -> Any:
    if weights.shape != places.shape:
        raise ShapeError(located(f"weights of shape {weights.shape} do not match values of shape {places.shape}"))
    return snapshot(apply(ADD_AT, filled((length,), 0, weights.dtype), weights, places, path=()))


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    x, length = as_tensor(x), operator.index(minlength)
    if x.ndim != 1 or length < 0:
        raise ShapeError(located("bincount takes a vector, and a minlength that is not negative"))
    check_cast(x.dtype if x.size else INT64, INT64, "same_kind")
    if (known := known_values(x)) is not None:
        length = max(length, int(known.max(initial=0)) + bool(x.size))
    elif not length:
        raise TraceError(located("the length of a bincount depends on the data. Give minlength=, above every value"))
    places: Any = converted(x, INT64)
    is_inside = (places >= 0) & (places < length)
    message = f"bincount needs values from 0 to {length - 1}, since a compiled one cannot grow"
    places = with_check(np.where(is_inside, places, 0), is_inside, InvalidArgumentError, message)  # type: ignore[arg-type]
    return _totals(
        length, places, filled(x.shape, 1, INT64) if weights is None else converted(weights, np.dtype(float))
    )


class Table(NamedTuple):
    """A vector whose length may be known only at run time."""

    #: Gives the elements at some places, which are less than the capacity.
    read: Callable[[Any], Any]
    length: Any
    capacity: int

    @staticmethod
    def of(vector: Tensor) -> "Table":
        return Table(lambda places: apply(GATHER, vector, as_tensor(places)), vector.size, vector.size)


def search(table: Table, wanted: Any, side: str) -> Any:
    """A branchless binary search, built from gathers so that it fuses."""
    if side not in ("left", "right"):
        raise InvalidArgumentError(located(f"side is 'left' or 'right', not {side!r}"))

    def is_before(places: Any) -> Any:
        found = table.read(places)
        found, sought = (np.astype(x, np.result_type(found, wanted)) for x in (found, wanted))
        # NaN sorts last.
        return ~(found >= sought) & ~np.isnan(found) if side == "left" else (found <= sought) | np.isnan(sought)

    first, count = filled(wanted.shape, 0, INT64), table.length
    for _ in range(max(table.capacity - 1, 0).bit_length()):
        middle = first + count // 2
        first, count = np.where(is_before(middle), middle, first), count - count // 2  # type: ignore[assignment]
    return first + (is_before(first) & (count > 0)) if table.capacity else first


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    table, values = as_tensor(a) if sorter is None else take(a, sorter), as_tensor(v)
    if table._cell.trace is values._cell.trace is None or np.result_type(table, values).kind == "c" or table.ndim != 1:
        return as_tensor(on_numpy(np.searchsorted, (table, values, side), {}, "searchsorted takes a real vector"))
    return search(Table.of(table), values, side)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges: Any = as_tensor(bins)
    side, is_falling = "left" if right else "right", (edges[:1] > edges[-1:]).any()
    rising: Any = np.where(is_falling, edges[::-1], edges)
    places = searchsorted(rising, x, side)
    places = with_check(places, (rising[:-1] <= rising[1:]).all(), InvalidArgumentError, "bins must be monotonic")
    return np.where(is_falling, edges.size - places, places)[()]


def _edges(a: Any, bins: Any, bounds: Any) -> Any:
    if np.ndim(bins):
        edges: Any = as_tensor(bins)
        return with_check(edges, (edges[:-1] <= edges[1:]).all(), InvalidArgumentError, "bins must increase")
    if (count := operator.index(bins)) < 1:
        raise InvalidArgumentError(located("bins must be positive"))
    low, high = map(as_operand, bounds if bounds is not None else (a.min(), a.max()) if a.size else (0, 1))
    dtype = result_dtype([a, low, high, 1.0])
    low, high = (converted(bound, result_dtype([low, high, 1.0])) for bound in (low, high))
    margin = (low == high).astype(low.dtype) * 0.5
    is_valid = np.isfinite(low) & np.isfinite(high) & (low <= high)
    edges = np.linspace(low - margin, high + margin, count + 1, dtype=dtype)
    return with_check(edges, is_valid, InvalidArgumentError, "the range of a histogram must be finite, and rising")


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str):
        refusal = f"with bins={bins!r} the number of bins depends on the data. Give a number, or the edges"
        return on_numpy(np.histogram, (a, bins, range, density, weights), {}, refusal)
    a = as_tensor(a)
    edges = _edges(a.astype(np.uint8) if a.dtype == bool else a, bins, range)
    count, is_inside = len(edges) - 1, (a >= edges[0]) & (a <= edges[-1])
    # Values out of range go to an extra bin, which is dropped.
    places = np.where(is_inside, searchsorted(edges[1:-1], a, "right"), count)
    totals = _totals(count + 1, places, filled(a.shape, 1, INT64) if weights is None else as_tensor(weights))[:-1]  # type: ignore[arg-type]
    return totals / np.diff(edges).astype(float) / totals.sum() if density else totals.copy(), edges


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, xp = (converted(as_tensor(item), np.dtype(float)) for item in (x, xp))
    fp = converted(as_tensor(fp), np.result_type(as_tensor(fp).dtype, float))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(located(f"interp takes two vectors of one length, not shapes {xp.shape} and {fp.shape}"))
    if period is not None:
        period, left, right = abs(period), None, None
        order = np.argsort(xp % period)
        x, xp, fp = x % period, (xp % period)[order], fp[order]
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    return interpolate(x, Table.of(xp), Table.of(fp), left, right)


def interpolate(x: Any, xp: Table, fp: Table, left: Any, right: Any) -> Any:
    last = xp.length - 1
    ends = [(xp.read(at), fp.read(at)) for at in (0, last)]
    inside: Any = broadcasted(ends[0][1], x.shape)
    if xp.capacity > 1:
        after = np.minimum(np.maximum(search(xp, x, "right"), 1), last)
        x0, x1, f0, f1 = (table.read(at) for table in (xp, fp) for at in (np.maximum(after - 1, 0), after))
        slope = (f1 - f0) / (x1 - x0)
        # As in NumPy, if interpolating from the left end gives NaN, try again from the right end.
        inside = np.where(x == x1, f1, slope * (x - x0) + f0)
        for other in (np.where(x == x0, f0, slope * (x - x1) + f1), np.where((f0 == f1) & (x == x), f0, math.nan)):
            inside = np.where(np.isnan(inside), other, inside)
    below, above = (
        f if given is None else converted(given, f.dtype) for given, (_, f) in zip((left, right), ends, strict=True)
    )
    return np.where(x < ends[0][0], below, np.where(x > ends[1][0], above, inside))[()]
