"""Functions of an element and its neighbours: differences and convolutions."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import as_axes, broadcasted, converted, implements, result_dtype
from fusedflow._frontend.numpy.taking import along
from fusedflow._frontend.ops.indexing import positions
from fusedflow._frontend.tracing.tensor import as_tensor
from fusedflow.errors import InvalidArgumentError, ShapeError

# Up to this many weights, a convolution is a sum of shifted slices, and beyond it a product with a window.
_MOST_SLICES = 32


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = as_tensor(a)
    (axis,) = as_axes(axis, a.ndim)
    if n < 0:
        raise InvalidArgumentError(located("the order of a difference cannot be negative"))
    pieces = [as_tensor(piece) for piece in (prepend, a, append) if piece is not None]
    if n and len(pieces) > 1:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = np.concatenate([piece if piece.ndim else broadcasted(piece, edge) for piece in pieces], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(along(a, axis, np.s_[1:]), along(a, axis, np.s_[:-1]))
    return a


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_tensor(f)
    f = converted(f, np.dtype(float)) if f.dtype.kind in "iu" else f
    axes = range(f.ndim) if axis is None else as_axes(axis, f.ndim)
    if (len(spacings) != len(axes) and (len(spacings) > 1 or any(map(np.ndim, spacings)))) or edge_order not in (1, 2):
        raise InvalidArgumentError(located("gradient takes one spacing or one for each axis, and edge_order 1 or 2"))
    steps = spacings if len(spacings) == len(axes) else (spacings or (1.0,)) * len(axes)
    slopes = tuple(_slope(f, axis, step, edge_order) for axis, step in zip(axes, steps, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Any, axis: int, step: Any, edge_order: int) -> Any:
    if f.shape[axis] <= edge_order:
        raise ShapeError(located(f"gradient needs more than {edge_order} elements along axis {axis}"))

    if np.ndim(step):
        return np.moveaxis(_uneven_slope(np.moveaxis(f, axis, -1), as_tensor(step), edge_order), -1, axis)

    def at(start: int) -> Any:
        return along(f, axis, slice(start, start + 1 or None))

    middle = (along(f, axis, np.s_[2:]) - along(f, axis, np.s_[:-2])) / (2.0 * step)
    if edge_order == 1:
        first, last = (at(1) - at(0)) / step, (at(-1) - at(-2)) / step
    else:
        first = -1.5 / step * at(0) + 2.0 / step * at(1) + -0.5 / step * at(2)
        last = 0.5 / step * at(-3) + -2.0 / step * at(-2) + 1.5 / step * at(-1)
    return np.concatenate([converted(part, f.dtype) for part in (first, middle, last)], axis)


def _uneven_slope(f: Any, coordinates: Any, edge_order: int) -> Any:
    """The slope along the last axis, from the parabola through each point and its two neighbours."""
    if coordinates.shape != f.shape[-1:]:
        raise ShapeError(located(f"coordinates of shape {coordinates.shape} do not fit an axis of size {f.shape[-1]}"))
    steps = np.diff(coordinates if coordinates.dtype.kind in "fc" else coordinates.astype(float))
    slopes, left, right = (f[..., 1:] - f[..., :-1]) / steps, steps[:-1], steps[1:]
    bends = (slopes[..., 1:] - slopes[..., :-1]) / (left + right)
    first, middle, last = slopes[..., :1], slopes[..., :-1] + bends * left, slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * left[:1], last + bends[..., -1:] * right[-1:]
    return np.concatenate([converted(part, f.dtype) for part in (first, middle, last)], -1)


def _vectors(name: str, a: Any, v: Any) -> list[Any]:
    pair = [np.atleast_1d(as_tensor(x)) for x in (a, v)]
    if any(x.ndim != 1 or not x.size for x in pair):
        raise ShapeError(located(f"{name} takes two vectors that are not empty"))
    return [converted(x, result_dtype(pair)) for x in pair]


def _sliding(signal: Any, weights: Any, mode: str) -> Any:
    """Correlates `signal` with `weights`, which must not be longer than it."""
    size, count = signal.size, len(weights)
    margins = {"valid": (0, 0), "same": (count // 2, (count - 1) // 2), "full": (count - 1, count - 1)}
    if mode not in margins:
        raise InvalidArgumentError(located(f"mode must be 'valid', 'same' or 'full', not {mode!r}"))
    if count <= _MOST_SLICES:
        terms = (signal[at : size - count + 1 + at] * weights[at] for at in range(count))
        middle = functools.reduce(operator.add, terms, signal.dtype.type(0))
    else:
        middle = np.einsum("ij,j", sliding_window_view(signal, count), weights)

    def end(start: int, length: int) -> Any:
        """Terms that fall outside the signal are dropped, since an infinite weight would make NaN of a zero."""
        places = positions((length, count), 0) + positions((length, count), 1) + start
        terms = signal[np.clip(places, 0, size - 1)] * weights
        return np.where((places >= 0) & (places < size), terms, terms.dtype.type(0)).sum(1, signal.dtype)

    before, after = margins[mode]
    pieces = [*([end(-before, before)] if before else []), middle, *([end(middle.size, after)] if after else [])]
    return np.concatenate(pieces) if len(pieces) > 1 else middle


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    signal, weights = sorted(_vectors("convolve", a, v), key=operator.attrgetter("size"), reverse=True)
    return _sliding(signal, weights[::-1], mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _vectors("correlate", a, v)
    return _sliding(a, v.conj(), mode) if a.size >= v.size else _sliding(v.conj(), a, mode)[::-1]
