"""`scipy.linalg`'s triangular and Cholesky solves. They are known by name, since SciPy need not be installed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import converted, with_check
from fusedflow._frontend.ops.decompositions import SOLVE_LOWER, solve_upper
from fusedflow._frontend.tracing.tensor import apply, as_tensor
from fusedflow.errors import InvalidArgumentError, NotSupportedError, ShapeError

_TRANSPOSITIONS = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}


def _operands(check_finite: Any, overwrites: Any, *arrays: Any) -> list[Any]:
    """A square matrix, and perhaps right-hand sides, in the dtype of the LAPACK routine that SciPy would call."""
    tensors: list[Any] = list(map(as_tensor, arrays))
    is_usual = all(x.dtype.char in "fdFD" or (x.dtype.kind in "iu" and x.itemsize >= 4) for x in tensors)
    if overwrites or not is_usual or tensors[0].ndim != 2 or not all(x.size and 0 < x.ndim <= 2 for x in tensors):
        raise NotSupportedError(located("SciPy's solvers are compiled for one matrix, which they do not overwrite"))
    if {len(x) for x in tensors} != {tensors[0].shape[1]}:
        raise ShapeError(located(f"a solver cannot take shapes {' and '.join(str(x.shape) for x in tensors)}"))
    tensors = [converted(x, np.result_type(*tensors, np.float32)) for x in tensors]
    message = "array must not contain infs or NaNs"
    return [with_check(x, np.isfinite(x).all(), InvalidArgumentError, message) if check_finite else x for x in tensors]


def _solved(a: Any, b: Any, lower: Any) -> Any:
    if b.ndim == 1:
        return _solved(a, b[:, None], lower)[:, 0].copy()
    return apply(SOLVE_LOWER, a, b) if lower else solve_upper(a, b).copy()


def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Any:
    a, b = _operands(check_finite, overwrite_b, a, b)
    if (how := _TRANSPOSITIONS.get(trans)) is None:
        raise InvalidArgumentError(located(f"trans is 'N', 'T' or 'C', not {trans!r}"))
    a = np.where(np.eye(len(a), dtype=bool), 1, a) if unit_diagonal else a
    return _solved(a if how == "N" else a.T if how == "T" else a.T.conj(), b, bool(lower) == (how == "N"))


def cholesky(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    return np.linalg.cholesky(*_operands(check_finite, overwrite_a, a), upper=not lower)


@functools.cache
def _keeps_other_triangle() -> bool:
    """SciPy 1.18 clears the half of the matrix that is not the factor, and earlier versions leave it."""
    return bool(sys.modules["scipy.linalg"].cho_factor(np.eye(2) + 1)[0][1, 0])


def cho_factor(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Any:
    factor = cholesky(a, lower, overwrite_a, check_finite)
    if not _keeps_other_triangle():
        return factor, lower
    is_factor = np.tri(len(factor), dtype=bool)
    return np.where(is_factor if lower else is_factor.T, factor, converted(a, factor.dtype)), lower


def cho_solve(c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Any:
    c, b = _operands(check_finite, overwrite_b, c_and_lower[0], b)
    lower = c if c_and_lower[1] else c.T.conj()
    return _solved(lower.T.conj(), _solved(lower, b, lower=True), lower=False)


FUNCTIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (solve_triangular, cholesky, cho_factor, cho_solve)}
