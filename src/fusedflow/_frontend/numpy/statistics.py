"""Cumulative sums and products, reductions that skip NaN, and covariances."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import (
    as_axes,
    as_dtype,
    converted,
    implements,
    with_check,
    write_out,
)
from fusedflow._frontend.numpy.reductions import accumulator
from fusedflow._frontend.numpy.taking import along, flattened
from fusedflow._frontend.ops.elementwise import COMPLEX
from fusedflow._frontend.ops.reductions import highest, lowest
from fusedflow._frontend.ops.sequences import CUMPROD, CUMSUM
from fusedflow._frontend.tracing.tensor import apply, as_tensor
from fusedflow._ir.op import Op
from fusedflow.errors import InvalidArgumentError, ShapeError


def _define_cumulative(op: Op, identity: int, classic: Any, standard: Any) -> None:
    @implements(classic)
    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        a, axis = flattened(a, axis)
        working = as_dtype(dtype or (accumulator(a.dtype) if out is None else np.result_type(a.dtype, out.dtype)))
        return write_out(apply(op, converted(a, working), axis=axis - a.ndim), out, "unsafe")

    @implements(standard)
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and np.ndim(x) > 1:
            raise InvalidArgumentError(located(f"{standard.__name__} needs an axis, unless it is given a vector"))
        totals, axis = flattened(running(x, axis, dtype), axis)
        widths = [(int(include_initial and at == axis), 0) for at in range(totals.ndim)]
        return write_out(np.pad(totals, widths, constant_values=identity), out, "unsafe")


_define_cumulative(CUMSUM, 0, np.cumsum, np.cumulative_sum)
_define_cumulative(CUMPROD, 1, np.cumprod, np.cumulative_prod)


def _skipping_nans(function: Any, plain: Any) -> None:
    @implements(function)
    def reduce(a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
        a = as_tensor(a)
        found = plain(a, *args, where=~np.isnan(a) & where, **options)
        if plain not in (np.var, np.std) or a.dtype.kind not in "fc":
            return found
        given = dict(zip(("axis", "dtype", "out", "ddof", "keepdims"), args, strict=False)) | options
        count = np.sum(~np.isnan(a) & where, given.get("axis"), keepdims=given.get("keepdims", False))
        has_freedom = count > given.get("correction", given.get("ddof", 0))
        return write_out(np.where(has_freedom, found, np.nan)[()], given.get("out"))


for _name in ("sum", "prod", "mean", "var", "std"):
    _skipping_nans(getattr(np, f"nan{_name}"), getattr(np, _name))


def _define_nan_extremum(function: Any, plain: Any, worst: Callable[[Any], Any]) -> None:
    @implements(function)
    def reduce(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        a = as_tensor(a)
        found = plain(np.where(np.isnan(a), a.dtype.type(worst(a.dtype)), a), axis, keepdims=keepdims)
        if a.dtype.kind in "fc":
            found = np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, found)[()]
        return write_out(found, out)


_define_nan_extremum(np.nanmax, np.max, lowest)
_define_nan_extremum(np.nanmin, np.min, highest)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return as_tensor(a).astype(bool).sum(axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return np.subtract(as_tensor(a).max(axis, keepdims=keepdims), as_tensor(a).min(axis, keepdims=keepdims), out=out)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = as_tensor(a)
    if weights is None and not returned:
        return a.mean(axis, keepdims=keepdims)
    weights = np.ones_like(a) if weights is None else as_tensor(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *([float] if a.dtype.kind in "biu" else []))
    if weights.shape != a.shape:
        axes = () if axis is None else as_axes(axis, a.ndim)
        if not axes or weights.shape != tuple(a.shape[at] for at in axes):
            raise ShapeError(located(f"weights of shape {weights.shape} do not fit shape {a.shape} along axis={axis}"))
        weights = np.moveaxis(weights.reshape(weights.shape + (1,) * (a.ndim - len(axes))), range(len(axes)), axes)
    total = weights.sum(axis, dtype, keepdims=keepdims)
    total = with_check(total, total != 0, InvalidArgumentError, "the weights of an average sum to zero")
    mean = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()) if returned else mean


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, axis = flattened(y, operator.index(axis))
    if x is not None:
        x = as_tensor(x)
        dx = np.diff(x, axis=axis - y.ndim) if x.ndim > 1 else np.diff(x).reshape(-1, *[1] * (y.ndim - 1 - axis))
    return (dx * (along(y, axis, np.s_[1:]) + along(y, axis, np.s_[:-1])) / 2.0).sum(axis)


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [as_tensor(item) for item in (m, y) if item is not None]
    if any(item.ndim > 2 for item in given):
        raise ShapeError(located("cov takes vectors and matrices"))
    rows = [np.atleast_2d(item if rowvar else item.T) for item in given]
    x = np.concatenate(rows).astype(dtype or np.result_type(*given, float))
    factors = [converted(as_tensor(w), np.dtype(float)) for w in (fweights, aweights) if w is not None]
    factors = [with_check(w, w >= 0, InvalidArgumentError, "weights cannot be negative") for w in factors]
    ddof, weights = (not bias) if ddof is None else ddof, math.prod(factors) if factors else None
    mean, total = average(x, 1, weights, returned=True, keepdims=True)
    freedom = total[0, 0].real - (ddof if aweights is None else ddof * np.sum(weights * factors[-1]) / total[0, 0].real)
    x = x - mean
    products = x @ (x if weights is None else x * weights).T.conj()
    return (products * (1 / np.maximum(freedom, 0))).astype(products.dtype).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diag(covariance).real)
    found = covariance / deviation[:, None] / deviation
    real = np.clip(found.real, -1, 1)
    return apply(COMPLEX, real, np.clip(found.imag, -1, 1)) if found.dtype.kind == "c" else real
