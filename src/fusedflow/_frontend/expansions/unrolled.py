"""Linear algebra on one small matrix, as straight-line arithmetic on its elements.

Each function gives its results, and then whether they are safe. They are not if the matrix is nearly singular or has
extreme elements, since only LAPACK itself can tell what NumPy would do with that.
"""

import functools
import operator
from typing import Any

import numpy as np

Rows = list[list[Any]]

# A pivot is safe if it is at least this share of its column, and if a product of six such cannot leave float64's range.
_LEAST_SHARE, _SMALLEST, _LARGEST = 2.0**-40, 1e-50, 1e50


def _rows(a: Any) -> Rows:
    return [[a[row, column] for column in range(a.shape[1])] for row in range(a.shape[0])]


def _matrix(rows: Rows) -> Any:
    return np.stack([np.stack(row) for row in rows])


def _size(x: Any) -> Any:
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def _is_safe(pivot: Any, scale: Any) -> Any:
    return (pivot > _LEAST_SHARE * scale + _SMALLEST) & (scale < _LARGEST)


def _eliminate(rows: Rows) -> tuple[Any, Any]:
    """Makes the leading square upper triangular, with partial pivoting. Gives whether it swapped oddly, and is safe."""
    count, is_odd, is_safe = len(rows), np.False_, np.True_
    scales = [functools.reduce(operator.add, (_size(row[at]) for row in rows)) for at in range(count)]
    for at, top in enumerate(rows):
        for row in rows[at + 1 :]:
            swaps = _size(row[at]) > _size(top[at])
            pairs = list(zip(top[at:], row[at:], strict=True))
            top[at:], row[at:] = ([np.where(swaps, x[1 - side], x[side]) for x in pairs] for side in (0, 1))
            is_odd = is_odd ^ swaps
        is_safe = is_safe & _is_safe(_size(top[at]), scales[at])
        for row in rows[at + 1 :]:
            factor = row[at] * (1 / top[at])
            row[at + 1 :] = [mine - factor * theirs for mine, theirs in zip(row[at + 1 :], top[at + 1 :], strict=True)]
    return is_odd, is_safe


def _substitute(triangle: Rows, sides: Rows, order: range) -> Any:
    """Solves a triangular system, whose unknowns depend on one another in that order."""
    found: dict[int, list[Any]] = {}
    for at in order:
        rest, pivot = sides[at], triangle[at][at]
        for earlier, values in found.items():
            rest = [side - triangle[at][earlier] * value for side, value in zip(rest, values, strict=True)]
        found[at] = [rest[0] / pivot] if len(rest) == 1 else [side * (1 / pivot) for side in rest]
    return _matrix([found[at] for at in sorted(found)])


def solve(a: Any, b: Any) -> list[Any]:
    rows = [left + right for left, right in zip(_rows(a), _rows(b), strict=True)]
    _, is_safe = _eliminate(rows)
    return [_substitute(rows, [row[len(a) :] for row in rows], range(len(a))[::-1]), is_safe]


def inv(a: Any) -> list[Any]:
    return solve(a, np.eye(len(a), dtype=a.dtype))


def solve_lower(a: Any, b: Any) -> list[Any]:
    is_safe = functools.reduce(operator.and_, (_size(a[at, at]) > _SMALLEST for at in range(len(a))))
    return [_substitute(_rows(a), _rows(b), range(len(a))), is_safe]


def det(a: Any) -> list[Any]:
    is_odd, is_safe = _eliminate(rows := _rows(a))
    product = functools.reduce(operator.mul, (row[at] for at, row in enumerate(rows)))
    return [np.where(is_odd, -product, product), is_safe]


def slogdet(a: Any) -> list[Any]:
    value, is_safe = det(a)
    return [np.sign(value), np.log(abs(value)), is_safe]


def cholesky(a: Any) -> list[Any]:
    lower, is_safe = _rows(a), np.True_
    for at, own in enumerate(lower):
        scale = own[at].real
        for row in lower[at:]:
            for earlier in range(at):
                row[at] = row[at] - row[earlier] * own[earlier].conj()
        is_safe = is_safe & _is_safe(own[at].real, scale)
        root = np.sqrt(own[at].real)
        own[at:] = [root.astype(a.dtype), *[np.zeros_like(own[at])] * (len(a) - at - 1)]
        for row in lower[at + 1 :]:
            row[at] = row[at] * (1 / root)
    return [_matrix(lower), is_safe]
