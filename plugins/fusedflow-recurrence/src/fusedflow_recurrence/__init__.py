"""Two sequential algorithms as fusedflow ops. Both run along the last axis, and broadcast their inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fusedflow as ff

__all__ = ["linear_recurrence", "solve_tridiagonal"]

_DTYPES = (np.float32, np.float64, np.complex64, np.complex128)


def _result(*specs: Any) -> ff.TensorSpec:
    for spec in specs:
        if spec.dtype not in _DTYPES:
            raise TypeError(f"the inputs must be float32, float64 or complex, not {spec.dtype}")
    shape = np.broadcast_shapes(*(spec.shape for spec in specs))
    if not shape:
        raise ValueError("the inputs must have an axis to run along")
    return ff.TensorSpec(shape, np.result_type(*(spec.dtype for spec in specs)))


def _as_leading_axis(inputs: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Aligns mapped inputs so that the batch axis precedes all others. Broadcasting then does the batching."""
    rank = max(x.ndim - (axis is not None) for x, axis in zip(inputs, axes, strict=True))
    return [
        x if axis is None else np.expand_dims(x, tuple(range(1, rank + 2 - x.ndim)))
        for x, axis in zip(inputs, axes, strict=True)
    ]


def _previous(x: Any, like: Any) -> Any:
    x = np.broadcast_to(x, like.shape)
    return np.concatenate([np.zeros_like(x[..., :1]), x[..., :-1]], -1)


def _next(x: Any, like: Any) -> Any:
    x = np.broadcast_to(x, like.shape)
    return np.concatenate([x[..., 1:], np.zeros_like(x[..., :1])], -1)


def _empty(x: Any) -> Any:
    """Returns an empty array of the same dtype. Adding these promotes dtypes, since Numba has no `result_type`."""
    return x.ravel()[:0]


def _recurrence_gradient(g: Any, y: Any, a: Any, _b: Any) -> tuple[Any, Any]:
    adjoint = linear_recurrence(_next(a, y)[..., ::-1], g[..., ::-1])[..., ::-1]
    return adjoint * _previous(y, y), adjoint


@ff.array_op(
    result=_result,
    gradient=_recurrence_gradient,
    batch=lambda inputs, axes: (linear_recurrence(*_as_leading_axis(inputs, axes)), 0),
    jit=True,
)
def linear_recurrence(a: Any, b: Any) -> Any:
    """Computes `y[0] = b[0]`, and then `y[t] = a[t] * y[t - 1] + b[t]`."""
    y = np.empty(np.broadcast_shapes(a.shape, b.shape), (_empty(a) + _empty(b)).dtype)
    all_factors, all_terms = np.broadcast_to(a, y.shape), np.broadcast_to(b, y.shape)
    for row in np.ndindex(y.shape[:-1]):
        factors, terms, values = all_factors[row], all_terms[row], y[row]
        value = y.dtype.type(0)
        for t in range(len(values)):
            values[t] = value = factors[t] * value + terms[t] if t else terms[t]
    return y


def _eliminate(lower: Any, bands: Any, x: Any) -> None:
    """Gaussian elimination with partial pivoting. Swapping two rows fills in a second band above the diagonal."""
    diagonal, first, second = bands[0], bands[1], bands[2]
    for i in range(len(x) - 1):
        if abs(lower[i + 1]) > abs(diagonal[i]):
            factor, above = diagonal[i] / lower[i + 1], first[i]
            diagonal[i], first[i], second[i] = lower[i + 1], diagonal[i + 1], first[i + 1]
            diagonal[i + 1], first[i + 1] = above - factor * first[i], -factor * second[i]
            x[i], x[i + 1] = x[i + 1], x[i] - factor * x[i + 1]
        elif diagonal[i] != 0:
            factor = lower[i + 1] / diagonal[i]
            diagonal[i + 1] -= factor * first[i]
            x[i + 1] -= factor * x[i]


def _substitute(bands: Any, x: Any) -> None:
    for i in range(len(x) - 1, -1, -1):
        if bands[0, i] == 0:
            raise np.linalg.LinAlgError("the tridiagonal matrix is singular")
        for distance in range(1, min(3, len(x) - i)):
            x[i] -= bands[distance, i] * x[i + distance]
        x[i] /= bands[0, i]


def _solve_gradient(g: Any, x: Any, lower: Any, diagonal: Any, upper: Any, _rhs: Any) -> tuple[Any, ...]:
    adjoint = solve_tridiagonal(_previous(upper, x), diagonal, _next(lower, x), g)
    return -adjoint * _previous(x, x), -adjoint * x, -adjoint * _next(x, x), adjoint


@ff.array_op(
    result=_result,
    gradient=_solve_gradient,
    batch=lambda inputs, axes: (solve_tridiagonal(*_as_leading_axis(inputs, axes)), 0),
    jit=True,
)
def solve_tridiagonal(lower: Any, diagonal: Any, upper: Any, rhs: Any) -> Any:
    """Solves `lower[i] x[i - 1] + diagonal[i] x[i] + upper[i] x[i + 1] = rhs[i]`. Terms beyond the ends are ignored."""
    shape = np.broadcast_shapes(lower.shape, diagonal.shape, upper.shape, rhs.shape)
    x = np.empty(shape, (_empty(lower) + _empty(diagonal) + _empty(upper) + _empty(rhs)).dtype)
    lowers, diagonals = np.broadcast_to(lower, shape), np.broadcast_to(diagonal, shape)
    uppers, sides = np.broadcast_to(upper, shape), np.broadcast_to(rhs, shape)
    bands = np.empty((3, shape[-1]), x.dtype)
    for row in np.ndindex(shape[:-1]):
        middle, above, side, values = diagonals[row], uppers[row], sides[row], x[row]
        for i in range(len(values)):
            bands[0, i], bands[1, i], bands[2, i], values[i] = middle[i], above[i], 0, side[i]
        _eliminate(lowers[row], bands, values)
        _substitute(bands, values)
    return x


@ff.hookimpl
def fusedflow_register_ops(register: Callable[[Any], None]) -> None:
    register(linear_recurrence)
    register(solve_tridiagonal)
