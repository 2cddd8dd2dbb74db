"""LAPACK routines on stacks of matrices. Operands share their stack axes and one inexact dtype."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.ops.rules import Cotangent, over_leading_axes
from fusedflow._frontend.tracing.tensor import apply, apply_multiple
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Array, Spec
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


def _solve_lower(a: Array, b: Array) -> Array:
    return importlib.import_module("scipy.linalg").solve_triangular(a, b, lower=True, check_finite=False)  # type: ignore[no-any-return]


def solve_upper(a: Any, b: Any) -> Any:
    """Reversing the equations and the unknowns makes an upper triangle a lower one."""
    return apply(SOLVE_LOWER, a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _solve_lower_gradient(g: Any, x: Any, a: Any, _b: Any) -> tuple[Any, Any]:
    of_b = solve_upper(a.mT, g)
    return np.tril(-of_b @ x.mT), of_b


# It reads only the lower triangle. Only SciPy's functions lead to it, so SciPy is there to run it.
SOLVE_LOWER: Op = over_leading_axes(
    "solve_lower", _solve_lower, lambda _, b: b, may_fail=True, gradient=_solve_lower_gradient
)


def _complex(a: Spec, *last: int) -> Spec:
    return Spec((*a.shape[:-2], *last), np.result_type(a.dtype, 1j))


def _eig_vjp(gradients: Any, factors: Any, a: Any) -> Any:
    values, vectors = factors if len(factors) == 2 else apply_multiple(EIG, a)
    of_values, of_vectors = (*gradients, None)[:2]
    is_diagonal = np.eye(a.shape[-1], dtype=bool)
    middle = 0 if of_values is None else np.where(is_diagonal, of_values[..., None], 0)
    if of_vectors is not None:
        # LAPACK gives each vector a length of 1, and makes its largest element real.
        is_largest = abs(vectors).argmax(-2)[..., None, :] == np.arange(a.shape[-1])[:, None]
        along, largest = (
            (vectors.conj() * of_vectors).sum(-2, keepdims=True),
            (vectors * is_largest).sum(-2, keepdims=True),
        )
        free = of_vectors - vectors * along.real - is_largest * 1j * along.imag / largest.conj()
        middle = middle + _over_gaps(_adjoint(vectors) @ free, values.conj())
    gradient = apply(SOLVE, _adjoint(vectors), middle @ _adjoint(vectors))
    return gradient if a.dtype.kind == "c" else gradient.real


# Their results are complex, whatever the operand.
EIG: Op = _factorization(
    "eig",
    lambda a: tuple(x.astype(np.result_type(a, 1j), copy=False) for x in np.linalg.eig(a)),
    lambda a: (_complex(a, a.shape[-1]), _complex(a, *a.shape[-2:])),
    _eig_vjp,
)
EIGVALS = _factorization(
    "eigvals",
    lambda a: np.linalg.eigvals(a).astype(np.result_type(a, 1j), copy=False),
    lambda a: _complex(a, a.shape[-1]),
    _eig_vjp,
)


def _lstsq(a: Array, b: Array, rcond: Array) -> tuple[Array, ...]:
    results = tuple(np.zeros(*spec) for spec in _lstsq_result(*(Spec(x.shape, x.dtype) for x in (a, b, rcond))))
    for at in np.ndindex(a.shape[:-2]):
        for result, value in zip(results, np.linalg.lstsq(a[at], b[at], float(rcond[at])), strict=True):
            result[at] = value if np.asarray(value).size else 0
    return results


def _lstsq_result(a: Spec, b: Spec, _rcond: Spec) -> tuple[Spec, ...]:
    rank = Spec(a.shape[:-2], np.dtype(np.int32))
    return _matrices(a, a.shape[-1], b.shape[-1]), _real(a, b.shape[-1]), rank, _real(a, min(a.shape[-2:]))


def _lstsq_pullback(incoming: Sequence[Cotangent | None], results: Any, operands: Any, _active: Any) -> list[Any]:
    """It follows from the derivative of the pseudoinverse, where the rank does not change (Golub and Pereyra, 1973)."""
    of_x, of_residuals, _, of_values = (g.materialized().conj() if g else None for g in incoming)
    x, (a, b, rcond) = results[0], operands
    error, of_a, of_b = b - a @ x, np.zeros_like(a), np.zeros_like(b)
    if of_x is not None:
        of_b = apply(LSTSQ, _adjoint(a), of_x, rcond)
        projected, dual = apply(LSTSQ, a, of_b, rcond), apply(LSTSQ, _adjoint(a), x, rcond)
        of_a = error @ _adjoint(projected) - of_b @ _adjoint(x) + dual @ _adjoint(of_x - _adjoint(a) @ of_b)
    if of_residuals is not None:
        weighted = 2 * error * of_residuals[..., None, :]
        of_a, of_b = of_a - weighted @ _adjoint(x), of_b + weighted
    if of_values is not None:
        of_a = of_a + _svd_vjp([of_values], [], a)
    return [of_a.conj(), of_b.conj(), None]


# The results are the solution, the squared residuals if the rank is full, the rank, and the singular values.
LSTSQ: Op = over_leading_axes("lstsq", _lstsq, _lstsq_result, may_fail=True, pullback=_lstsq_pullback)

OPS = (SOLVE, SOLVE_LOWER, INV, DET, SLOGDET, CHOLESKY, EIGH, EIGVALSH, EIG, EIGVALS, SVD, SVDVALS, QR, LSTSQ)
