"""Sorting, selection and order statistics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import (
    as_axes,
    as_operand,
    converted,
    implements,
    result_dtype,
    with_check,
    write_out,
)
from fusedflow._frontend.numpy.taking import flattened
from fusedflow._frontend.ops.sequences import ARGPARTITION, ARGSORT, PARTITION, SORT
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import INT64
from fusedflow.errors import DTypeError, InvalidArgumentError, ShapeError

_FLOAT = np.dtype(float)
# A longer row is faster to partition than to sort.
_LONGEST_SORTED = 1 << 14
# The constants alpha and beta of Hyndman and Fan, "Sample quantiles in statistical packages" (1996).
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def on_axis(op: Op, a: Any, axis: int, **attrs: Any) -> Any:
    """Applies an op that works on the last axis along `axis` instead."""
    found: Any = apply(op, np.moveaxis(a, axis, -1), **attrs)
    return np.moveaxis(found, -1, axis)


def sort_kind(kind: Any, order: Any, stable: Any) -> Any:
    with numpy_errors():
        np.sort([], kind=kind, order=order, stable=stable)
    return "stable" if stable or str(kind)[0] in "smSM" else None


@implements(np.sort)
def sort(
    a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None, descending: Any = False
) -> Any:
    if descending:
        return np.take_along_axis(as_tensor(a), argsort(a, axis, kind, order, stable=stable, descending=True), axis)
    return on_axis(SORT, *flattened(a, axis), kind=sort_kind(kind, order, stable))


@implements(np.argsort)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None, descending: Any = False
) -> Any:
    a, axis = flattened(a, axis)
    kind = sort_kind(kind, order, stable)
    if descending:  # Ties keep their order, and NaNs stay last.
        return on_axis(ARGSORT, -a if a.dtype.kind in "fc" else ~a, axis, kind="stable")
    return on_axis(ARGSORT, a, axis, kind=kind)


def _define_partition(function: Any, op: Op) -> None:
    @implements(function)
    def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: None = None) -> Any:
        (a, axis), kth = flattened(a, axis), np.asarray(kth)
        with numpy_errors():
            np.partition(np.zeros(a.shape[axis], bool), kth, kind=kind, order=order)  # type: ignore[call-overload]
        return on_axis(op, a, axis, kth=tuple(kth.ravel().tolist()))


_define_partition(np.partition, PARTITION)
_define_partition(np.argpartition, ARGPARTITION)


def _as_rows(a: Tensor, axis: Any) -> Any:
    """Merges the reduced axes into the first one."""
    axes = tuple(range(a.ndim)) if axis is None else as_axes(axis, a.ndim)
    kept = [size for at, size in enumerate(a.shape) if at not in axes]
    return np.moveaxis(a, axes, range(len(axes))).reshape(math.prod(a.shape[at] for at in axes), *kept)  # type: ignore[type-var]


def _order_statistic(a: Tensor, axis: Any, keepdims: bool, pick: Callable[[Any], Any]) -> Any:
    """Computes an order statistic. `pick` gets the values along axis 0, and replaces that axis by any others."""
    found = pick(rows := _as_rows(a, axis))
    if rows.shape[0] and a.dtype.kind in "fc":
        found = np.where(np.isnan(rows).any(0), np.nan, found)
    axes, own = range(a.ndim) if axis is None else as_axes(axis, a.ndim), found.shape[: found.ndim - rows.ndim + 1]
    return found.reshape(*own, *(1 if at in axes else n for at, n in enumerate(a.shape))) if keepdims else found[()]


@implements(np.median)
def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    def middle(rows: Any) -> Any:
        half, is_odd = divmod(count := rows.shape[0], 2)
        if count <= _LONGEST_SORTED:
            return sort(rows, 0)[half - 1 + is_odd : half + 1].mean(0)
        parted = np.partition(rows, half, 0)
        return (parted[half : half + 1] if is_odd else np.stack([parted[:half].max(0), parted[half]])).mean(0)

    return write_out(_order_statistic(as_tensor(a), axis, keepdims, middle), out)


def _virtual_index(count: Any, share: Any, method: str) -> tuple[Any, bool]:
    """Where a quantile lies among `count` sorted values, and whether that may be between two of them."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return count * share + (alpha + share * (1 - alpha - beta)) - 1, True
    place, step = (count - 1) * share, count * share - 1
    if method in _ROUNDINGS or method == "inverted_cdf":
        return _ROUNDINGS[method](place) if method in _ROUNDINGS else np.ceil(step), False
    if method == "closest_observation":
        below = np.floor(step - 0.5)
        return below + ((below != step - 0.5) | (below % 2 == 0)), False
    if method == "averaged_inverted_cdf":
        return np.where(step % 1 == 0, step + 0.5, np.ceil(step)), True
    if method not in ("linear", "midpoint"):
        raise InvalidArgumentError(located(f"{method!r} is not a method of finding a quantile"))
    return place if method == "linear" else (np.floor(place) + np.ceil(place)) / 2, True


def _checked_share(q: Any) -> Any:
    share: Any = converted(as_tensor(q), _FLOAT)
    return with_check(share, (share >= 0) & (share <= 1), InvalidArgumentError, "a quantile must be within its range")


def sorted_quantile(take: Callable[[Any], Any], count: Any, q: Any, method: str) -> Any:
    """The quantiles of `count` sorted values, which `take(places)` reads."""
    place, is_between = _virtual_index(count, _checked_share(q), method)
    below = np.floor(place)
    low, high = (take(np.clip(at, 0, count - 1).astype(INT64)) for at in (below, below + 1))
    if not is_between:
        return low
    if low.dtype == bool:
        raise DTypeError(located("a quantile cannot lie between two bools"))
    dtype = result_dtype([low, as_operand(q), 1.0])
    low, high = low.astype(dtype), high.astype(dtype)
    part = (place - below).astype(dtype).reshape(place.shape + (1,) * (low.ndim - place.ndim))
    return np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))[()]


def _weighted_quantile(rows: Any, weights: Any, q: Any) -> Any:
    weights, order = converted(weights, _FLOAT), argsort(rows, 0)
    weights = with_check(weights, weights >= 0, InvalidArgumentError, "weights cannot be negative")
    totals = np.take_along_axis(np.broadcast_to(weights.T, rows.T.shape).T, order, 0).cumsum(0)
    is_usable = (totals[-1] > 0) & np.isfinite(totals[-1])
    totals = totals / with_check(totals[-1], is_usable, InvalidArgumentError, "weights must have a finite sum above 0")
    share = _checked_share(q)
    places = ((totals < share.reshape(-1, *[1] * rows.ndim)) | (totals == 0)).sum(1)
    found = np.take_along_axis(np.take_along_axis(rows, order, 0), np.minimum(places, rows.shape[0] - 1), 0)
    return found.reshape(share.shape + rows.shape[1:])


@implements(np.quantile)
def quantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Any:
    if (a := as_tensor(a)).dtype.kind == "c":
        raise DTypeError(located("a quantile is of real values"))
    if weights is not None:
        weights = as_tensor(weights)
        fits = weights.shape in (a.shape, axis is not None and tuple(a.shape[at] for at in as_axes(axis, a.ndim)))
        if method != "inverted_cdf" or not fits:
            raise ShapeError(
                located("weights need method='inverted_cdf', and the shape of the values or of their axis")
            )

    def pick(rows: Any) -> Any:
        if weights is not None:
            return _weighted_quantile(rows, _as_rows(weights, axis if weights.shape == a.shape else None), q)
        ordered = sort(rows, 0)

        def take(places: Any) -> Any:  # A scalar index would be worked out now, which pins the count.
            return np.take(ordered, places[None], 0, mode="clip")[0]

        return sorted_quantile(take, rows.shape[0], q, method)

    return write_out(_order_statistic(a, axis, keepdims, pick), out)


implements(np.percentile)(lambda a, q, *args, **options: quantile(a, as_operand(q) / 100, *args, **options))
