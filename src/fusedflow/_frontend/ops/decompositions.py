"""LAPACK routines on stacks of matrices, run by NumPy. Operands share their stack axes and one inexact dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.ops.rules import Cotangent, over_leading_axes
from fusedflow._frontend.tracing.tensor import apply, apply_multiple
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Spec
from fusedflow.errors import NoGradientError


def _real(a: Spec, *last: int) -> Spec:
    return Spec((*a.shape[:-2], *last), np.finfo(a.dtype).dtype)


def _matrices(a: Spec, *last: int) -> Spec:
    return Spec((*a.shape[:-2], *last), a.dtype)


def _adjoint(a: Any) -> Any:
    return a.conj().mT


def _solve_gradient(g: Any, x: Any, a: Any, _b: Any) -> tuple[Any, Any]:
    of_b = apply(SOLVE, a.mT, g)
    return -of_b @ x.mT, of_b


def _slogdet_gradient(g: Any, y: Any, a: Any) -> Any:
    weight = g[1] + 1j * (g[0] * y[0]).imag if a.dtype.kind == "c" else g[1]
    return weight[..., None, None] * apply(INV, a).mT


SOLVE: Op = over_leading_axes(
    "solve",
    np.linalg.solve,
    lambda _, b: b,
    may_fail=True,
    gradient=_solve_gradient,
    library=lambda xp, a, b: xp.linalg.solve(a, b),
)
INV = over_leading_axes(
    "inv",
    np.linalg.inv,
    lambda a: a,
    may_fail=True,
    gradient=lambda g, y, a: -y.mT @ g @ y.mT,
    library=lambda xp, a: xp.linalg.inv(a),
)
DET = over_leading_axes(
    "det", np.linalg.det, _matrices, gradient=lambda g, y, a: (g * y)[..., None, None] * apply(INV, a).mT
)
SLOGDET = over_leading_axes(
    "slogdet", np.linalg.slogdet, lambda a: (_matrices(a), _real(a)), gradient=_slogdet_gradient
)


def _factorization(name: str, evaluate: Rule, result: Rule, vjp: Rule, **rules: Any) -> Op:
    """Defines a matrix factorization, whose reverse-mode rule is `vjp(gradients, factors, a, **attrs)`.

    The rule works with conjugated cotangents, as the literature does. An unused factor's cotangent is None, so that
    repeated eigenvalues or singular values cause no needless division by zero.
    """

    def pullback(incoming: Sequence[Cotangent | None], results: Any, operands: Any, _active: Any, **attrs: Any) -> Any:
        return [vjp([g.materialized().conj() if g else None for g in incoming], results, *operands, **attrs).conj()]

    return over_leading_axes(name, evaluate, result, may_fail=True, pullback=pullback, **rules)


def _lower_half(a: Any) -> Any:
    """The lower triangle of `a`, with the diagonal halved."""
    return np.tril(a, -1) + np.triu(np.tril(a)) * 0.5


def _from_lower(gradient: Any) -> Any:
    """Folds a Hermitian matrix's gradient into the lower triangle, which is all that the op reads."""
    return _lower_half(gradient + _adjoint(gradient))


def _over_gaps(a: Any, values: Any) -> Any:
    """`a[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    is_diagonal = np.eye(values.shape[-1], dtype=bool)
    return np.where(is_diagonal, 0, a / np.where(is_diagonal, 1, values[..., None, :] - values[..., None]))


def _cholesky_vjp(gradients: Any, factors: Any, _a: Any) -> Any:
    upper = _adjoint(factors[0])
    left = apply(SOLVE, upper, _lower_half(upper @ gradients[0]))
    return _from_lower(apply(SOLVE, upper, _adjoint(left)))


def _eigh_vjp(gradients: Any, factors: Any, a: Any) -> Any:
    values, vectors = factors if len(factors) == 2 else apply_multiple(EIGH, a)
    of_values, of_vectors = (*gradients, None)[:2]
    left = 0 if of_values is None else vectors * of_values[..., None, :]
    if of_vectors is not None:
        left = left + vectors @ _over_gaps(_adjoint(vectors) @ of_vectors, values)
    return _from_lower(left @ _adjoint(vectors))


def _check_is_thin(name: str, gradient: Any, axis: int, count: int, advice: str) -> None:
    if gradient is not None and gradient.shape[axis] > count:
        raise NoGradientError(
            located(f"the extra vectors of a full {name} are not unique, so have no gradient. {advice}")
        )


def _svd_vjp(gradients: Any, factors: Any, a: Any, full: bool = False) -> Any:
    of_u, of_s, of_vh = gradients if len(factors) == 3 else (None, *gradients, None)
    u, s, vh = factors if len(factors) == 3 else apply_multiple(SVD, a, full=False)
    count = s.shape[-1]
    _check_is_thin("SVD", of_u, -1, count, "Use full_matrices=False")
    _check_is_thin("SVD", of_vh, -2, count, "Use full_matrices=False")
    u, v, row = u[..., :count], _adjoint(vh[..., :count, :]), s[..., None, :]

    def vector_term(basis: Any, gradient: Any) -> Any:
        """The contribution of the left or right singular vectors, before multiplication by the other side's."""
        within = _adjoint(basis) @ gradient
        skew = within - _adjoint(within)
        inner = _over_gaps(skew, s * s) * row
        if a.dtype.kind == "c":  # Left and right singular vectors share an arbitrary phase.
            inner = inner + np.eye(count, dtype=bool) * skew / (4 * row)
        return basis @ inner + ((gradient - basis @ within) / row if basis.shape[-2] > count else 0)

    left = (0 if of_s is None else u * of_s[..., None, :]) + (0 if of_u is None else vector_term(u, of_u))
    total = 0 if of_s is None and of_u is None else left @ _adjoint(v)
    return total if of_vh is None else total + u @ _adjoint(vector_term(v, _adjoint(of_vh)))


def _qr_vjp(gradients: Any, factors: Any, a: Any, full: bool) -> Any:
    count = min(a.shape[-2:])
    _check_is_thin("QR", gradients[0], -1, count, "Use mode='reduced'")
    q, r = factors[0][..., :count], factors[1][..., :count, :]
    of_q = np.zeros_like(q) if gradients[0] is None else gradients[0]
    of_r = np.zeros_like(r) if gradients[1] is None else gradients[1][..., :count, :]
    # In a wide matrix, the columns beyond the square block are just q @ r for the same columns of r.
    of_q = of_q + a[..., count:] @ _adjoint(of_r[..., count:])
    lower = _lower_half(r[..., :count] @ _adjoint(of_r[..., :count]) - _adjoint(of_q) @ q)
    square = _adjoint(apply(SOLVE, r[..., :count], _adjoint(of_q + q @ (lower + _adjoint(lower)))))
    return np.concatenate([square, q @ of_r[..., count:]], -1)


def _svd_result(a: Spec, *, full: bool) -> tuple[Spec, ...]:
    (rows, columns), count = a.shape[-2:], min(a.shape[-2:])
    return (
        _matrices(a, rows, rows if full else count),
        _real(a, count),
        _matrices(a, columns if full else count, columns),
    )


def _qr_result(a: Spec, *, full: bool) -> tuple[Spec, ...]:
    inner = a.shape[-2] if full else min(a.shape[-2:])
    return _matrices(a, a.shape[-2], inner), _matrices(a, inner, a.shape[-1])


CHOLESKY = _factorization(
    "cholesky", np.linalg.cholesky, lambda a: a, _cholesky_vjp, library=lambda xp, a: xp.linalg.cholesky(a)
)
EIGH: Op = _factorization("eigh", np.linalg.eigh, lambda a: (_real(a, a.shape[-1]), a), _eigh_vjp)
EIGVALSH = _factorization("eigvalsh", np.linalg.eigvalsh, lambda a: _real(a, a.shape[-1]), _eigh_vjp)
SVD: Op = _factorization("svd", lambda a, *, full: np.linalg.svd(a, full), _svd_result, _svd_vjp)
SVDVALS = _factorization("svdvals", np.linalg.svdvals, lambda a: _real(a, min(a.shape[-2:])), _svd_vjp)
QR = _factorization("qr", lambda a, *, full: np.linalg.qr(a, "complete" if full else "reduced"), _qr_result, _qr_vjp)

OPS = (SOLVE, INV, DET, SLOGDET, CHOLESKY, EIGH, EIGVALSH, SVD, SVDVALS, QR)
