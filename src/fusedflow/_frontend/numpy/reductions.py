"""Reductions and moments over any axes."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import as_axes, as_dtype, broadcasted, converted, implements, reshaped, write_out
from fusedflow._frontend.ops import reductions
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import BOOL
from fusedflow._ir.spec import DType, Shape
from fusedflow.errors import ShapeError


def _axes(a: Tensor, axis: Any) -> Shape:
    if axis is None or (not a.ndim and axis in (0, -1)):
        return tuple(range(a.ndim))
    return tuple(sorted(as_axes(axis, a.ndim)))


def _count(a: Tensor, axes: Shape) -> int:
    return math.prod(a.shape[axis] for axis in axes)


def _fold(op: Op, a: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    result = apply(op, a, axes=axes)
    return reshaped(result, tuple(1 if axis in axes else n for axis, n in enumerate(a.shape))) if keepdims else result


def _selected(a: Tensor, where: Any, otherwise: Any) -> Any:
    return a if where is True else np.where(broadcasted(as_tensor(where), a.shape), a, converted(otherwise, a.dtype))


def _finish(result: Any, out: Any) -> Any:
    if out is not None and np.shape(out) != result.shape:
        raise ShapeError(located(f"out= has shape {np.shape(out)}, but the result has shape {result.shape}"))
    return write_out(result, out, "unsafe")


def accumulator(dtype: DType) -> DType:
    return np.dtype(np.int64) if dtype.kind in "bi" else np.dtype(np.uint64) if dtype.kind == "u" else dtype


def _accumulation(op: Op, ufunc: np.ufunc) -> Callable[..., Any]:
    def reduce(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        a = as_tensor(a)
        if dtype is None:
            dtype = accumulator(a.dtype) if out is None else np.result_type(a.dtype, out.dtype)
        a = converted(a, as_dtype(dtype))
        result = _fold(op, _selected(a, where, ufunc.identity), _axes(a, axis), keepdims)
        return _finish(result if initial is None else ufunc(converted(initial, a.dtype), result), out)

    return reduce


def _extreme(op: Op, ufunc: np.ufunc) -> Callable[..., Any]:
    def reduce(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        a = as_tensor(a)
        axes = _axes(a, axis)
        if initial is None and (where is not True or not _count(a, axes)):
            raise ShapeError(located(f"{op.name} of no elements, or with where=, needs initial="))
        if not _count(a, axes):
            return _finish(np.full_like(_fold(reductions.SUM, a, axes, keepdims), initial), out)
        result = _fold(op, _selected(a, where, initial), axes, keepdims)
        return _finish(result if initial is None else ufunc(converted(initial, a.dtype), result), out)

    return reduce


def _truth(accumulate: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        return accumulate(a, axis, BOOL, out, keepdims, where=where)

    return reduce


def _search(op: Op) -> Callable[..., Any]:
    def reduce(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        a = as_tensor(a)
        with numpy_errors():
            axes = _axes(a, None if axis is None else operator.index(axis))
        if not _count(a, axes):
            raise ShapeError(located(f"{op.name} of no elements is undefined"))
        return _finish(_fold(op, a, axes, keepdims), out)

    return reduce


sum = implements(np.sum)(_accumulation(reductions.SUM, np.add))
prod = implements(np.prod)(_accumulation(reductions.PROD, np.multiply))
implements(np.max, np.amax)(_extreme(reductions.MAX, np.maximum))
implements(np.min, np.amin)(_extreme(reductions.MIN, np.minimum))
implements(np.any)(_truth(sum))
implements(np.all)(_truth(prod))
implements(np.argmax)(_search(reductions.ARGMAX))
implements(np.argmin)(_search(reductions.ARGMIN))


def _included(a: Tensor, axis: Any, keepdims: bool, where: Any) -> Any:
    """The number of elements that are reduced into each element of the result."""
    if where is True:
        return _count(a, _axes(a, axis))
    return sum(broadcasted(converted(where, BOOL), a.shape), axis, keepdims=keepdims)


def _divided(total: Tensor, count: Any) -> Tensor:
    # float16 cannot hold a large count.
    dtype = np.result_type(total.dtype, np.float32)
    return converted(converted(total, dtype) / converted(count, dtype), total.dtype)


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    a = as_tensor(a)
    if dtype is None and a.dtype == np.float16:
        return _finish(converted(mean(a, axis, np.float32, None, keepdims, where=where), a.dtype), out)
    if dtype is None and a.dtype.kind in "biu":
        dtype = np.float64
    return _finish(_divided(sum(a, axis, dtype, None, keepdims, where=where), _included(a, axis, keepdims, where)), out)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a = as_tensor(a)
    deviation = a - (np.mean(a, axis, dtype, keepdims=True, where=where) if mean is None else mean)
    squares = deviation.real**2 + deviation.imag**2 if deviation.dtype.kind == "c" else deviation * deviation
    freedom = _included(a, axis, keepdims, where) - (ddof if correction is None else correction)
    freedom = np.maximum(freedom, 0) if isinstance(freedom, Tensor) else builtins.max(freedom, 0)
    return _finish(_divided(sum(squares, axis, dtype, None, keepdims, where=where), freedom), out)


@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: bool = False, **rest: Any
) -> Any:
    variance = var(a, axis, dtype, None, ddof, keepdims, **rest)
    return _finish(converted(np.sqrt(variance), variance.dtype), out)
