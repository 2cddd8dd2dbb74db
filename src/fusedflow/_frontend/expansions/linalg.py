"""Linear algebra in native code. Small matrices are unrolled, and the others go to the routines that NumPy calls."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_each, for_range
from fusedflow._frontend.expansions import unrolled
from fusedflow._frontend.expansions.library import gufunc, over_stack, scipy_lapack
from fusedflow._frontend.numpy.common import converted, with_check
from fusedflow._frontend.ops import decompositions as ops
from fusedflow._frontend.ops.calls import call
from fusedflow._frontend.ops.linalg import MATMUL
from fusedflow._frontend.tracing.tensor import as_tensor, snapshot
from fusedflow._ir.op import Address
from fusedflow._ir.scalar.expr import INT64, Failure
from fusedflow._ir.spec import Spec
from fusedflow.errors import LinAlgError

Expansion = Callable[..., list[Any]]

_LAPACK = importlib.import_module("numpy.linalg._umath_linalg")
# The most multiplications to unroll, counted as for an elimination without its savings.
_MOST_UNROLLED = 256
_SINGULAR = "Singular matrix"


def _double(x: Any) -> Any:
    """NumPy's linear algebra works in double precision."""
    return converted(x, np.result_type(x.dtype, float))


def _lapack(name: str, failure: str = "") -> Expansion:
    def expansion(*operands: Any, specs: Sequence[Spec]) -> list[Any]:
        error = Failure(LinAlgError, failure) if failure else None
        return gufunc(getattr(_LAPACK, name), *map(_double, operands), specs=specs, failure=error)

    return expansion


def _unrolled_if_small(small: Expansion, large: Expansion) -> Expansion:
    """If any matrix of a stack is not safe to unroll, the whole stack is computed again by the library."""

    def expansion(*operands: Any, specs: Sequence[Spec]) -> list[Any]:
        *stack, rows, _ = operands[0].shape
        columns = rows + (specs[0].shape[-1] if small not in (unrolled.det, unrolled.slogdet, unrolled.cholesky) else 0)
        if rows * rows * columns * (3 if operands[0].dtype.kind == "c" else 1) > _MOST_UNROLLED:
            return large(*operands, specs=specs)
        results: list[Any] = [snapshot(unset(spec)) for spec in specs]

        def step(position: Sequence[Any], were_safe: Any) -> list[Any]:
            *values, is_safe = small(*(_double(x[tuple(position)]) for x in operands))
            for place, value in enumerate(map(converted, values, (spec.dtype for spec in specs))):
                if stack:
                    results[place][tuple(position)] = value
                else:
                    results[place] = value
            return [were_safe & is_safe]

        (is_safe,) = for_each(stack, step, as_tensor(True))
        return for_range(converted(~is_safe, INT64), lambda *_: large(*operands, specs=specs), *results)

    return expansion


def _solve_lower(a: Any, b: Any, *, specs: Sequence[Spec]) -> list[Any]:
    size, sides = b.shape[-2:]

    def solve(a: Any, b: Any) -> list[Any]:
        # Fortran sees the transpose of each array, so it is asked to transpose an upper triangle.
        options = ((ord("U"),), (ord("T"),), (ord("N"),), (size,), (sides,))
        arguments = (*options, Address(1), (size,), Address(0), (size,), Address(2))
        function = scipy_lapack(f"{'sdcz'['fdFD'.index(a.dtype.char)]}trtrs")
        x, info = call(function, arguments, b.T, a, updates=1, outputs=[Spec((), np.dtype("i4"))], work=a.size * sides)
        return [with_check(x.T, info == 0, LinAlgError, _SINGULAR)]

    return list(over_stack(solve, a.shape[:-2], a, b, specs=specs))


def _svd(a: Any, *, specs: Sequence[Spec], full: bool) -> list[Any]:
    return _lapack("svd_f" if full else "svd_s", "SVD did not converge")(a, specs=specs)


def _qr(a: Any, *, specs: Sequence[Spec], full: bool) -> list[Any]:
    a = _double(a)
    scales = Spec((*a.shape[:-2], min(a.shape[-2:])), a.dtype)
    packed, tau = gufunc(_LAPACK.qr_r_raw, a, specs=[a._spec, scales], updates=1)
    (q,) = gufunc(
        _LAPACK.qr_complete if full and a.shape[-2] > a.shape[-1] else _LAPACK.qr_reduced, packed, tau, specs=specs[:1]
    )
    return [q, converted(np.triu(packed[..., : specs[1].shape[-2], :]), specs[1].dtype)]


def _eig(name: str, a: Any, *, specs: Sequence[Spec]) -> list[Any]:
    finite = with_check(a, np.isfinite(a), LinAlgError, "Array must not contain infs or NaNs")
    return _lapack(name, "Eigenvalues did not converge")(finite, specs=specs)


def _lstsq(a: Any, *rest: Any, specs: Sequence[Spec]) -> list[Any]:
    x, residuals, rank, values = _lapack("lstsq", "SVD did not converge in Linear Least Squares")(a, *rest, specs=specs)
    return [x, np.where((rank[..., None] == a.shape[-1]) & (a.shape[-2] > a.shape[-1]), residuals, 0), rank, values]


EXPANSIONS: dict[Any, Expansion] = {
    MATMUL: functools.partial(gufunc, np.matmul),
    ops.SOLVE: _unrolled_if_small(unrolled.solve, _lapack("solve", _SINGULAR)),
    ops.INV: _unrolled_if_small(unrolled.inv, _lapack("inv", _SINGULAR)),
    ops.DET: _unrolled_if_small(unrolled.det, _lapack("det")),
    ops.SLOGDET: _unrolled_if_small(unrolled.slogdet, _lapack("slogdet")),
    ops.CHOLESKY: _unrolled_if_small(unrolled.cholesky, _lapack("cholesky_lo", "Matrix is not positive definite")),
    ops.SOLVE_LOWER: _unrolled_if_small(unrolled.solve_lower, _solve_lower),
    ops.EIGH: _lapack("eigh_lo", "Eigenvalues did not converge"),
    ops.EIGVALSH: _lapack("eigvalsh_lo", "Eigenvalues did not converge"),
    ops.EIG: functools.partial(_eig, "eig"),
    ops.EIGVALS: functools.partial(_eig, "eigvals"),
    ops.SVD: _svd,
    ops.SVDVALS: _lapack("svd", "SVD did not converge"),
    ops.QR: _qr,
    ops.LSTSQ: _lstsq,
}
