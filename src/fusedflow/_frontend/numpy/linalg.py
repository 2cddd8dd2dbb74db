"""`np.linalg`: factorisations, solves and norms."""

import math
import operator
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import as_axes, broadcasted, common_shape, converted, implements, reshaped
from fusedflow._frontend.ops import decompositions as ops
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor, known_values
from fusedflow.errors import DTypeError, InvalidArgumentError, LinAlgError, ShapeError

# NumPy does not export these classes.
_FACTORINGS: Any = np.linalg.eig, np.linalg.eigh, np.linalg.qr, np.linalg.slogdet, np.linalg.svd
EigResult, EighResult, QRResult, SlogdetResult, SVDResult = (
    type(function(np.empty((0, 0)))) for function in _FACTORINGS
)
GIVES_REAL_EIGENVALUES = np.linalg.eigvals(np.empty((0, 0))).dtype.kind == "f"


def _inexact(x: Any) -> Any:
    x = as_tensor(x)
    return x if x.dtype.kind in "fc" else converted(x, np.dtype(float))


def _matrix(a: Any, is_square: bool = True) -> Any:
    a = _inexact(a)
    if a.ndim < 2 or (is_square and a.shape[-1] != a.shape[-2]):
        kind = "square matrix" if is_square else "matrix"
        raise LinAlgError(located(f"this needs a {kind}, or a stack of them, not shape {a.shape}"))
    if a.dtype == np.float16:
        raise DTypeError(located("linalg does not take float16"))
    return a


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = _matrix(a), _inexact(b)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    if b.shape[-2:-1] != a.shape[-1:]:
        raise ShapeError(located(f"solve cannot take shapes {a.shape} and {b.shape}"))
    stack, dtype = common_shape([a.shape[:-2], b.shape[:-2]]), np.result_type(a, b)
    return apply(ops.SOLVE, *(broadcasted(converted(x, dtype), stack + x.shape[-2:]) for x in (a, b)))


implements(np.linalg.inv)(lambda a: apply(ops.INV, _matrix(a)))
implements(np.linalg.det)(lambda a: apply(ops.DET, _matrix(a)))
implements(np.linalg.slogdet)(lambda a: SlogdetResult(*apply_multiple(ops.SLOGDET, _matrix(a))))


def _triangle(a: Any, which: str) -> Tensor:
    """Returns `a` or its conjugate transpose, so that the triangle named by `which` is the lower one."""
    if which.upper() not in ("L", "U"):
        raise InvalidArgumentError(located(f"UPLO is 'L' or 'U', not {which!r}"))
    lower: Tensor = _matrix(a) if which.upper() == "L" else _matrix(a).conj().mT
    return lower


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    lower = apply(ops.CHOLESKY, _triangle(a, "U" if upper else "L"))
    return lower.conj().mT if upper else lower


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:  # noqa: N803
    return EighResult(*apply_multiple(ops.EIGH, _triangle(a, UPLO)))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:  # noqa: N803
    return apply(ops.EIGVALSH, _triangle(a, UPLO))


def _real_if_known(results: list[Tensor], a: Tensor) -> list[Any]:
    """NumPy's results are real if all the eigenvalues are. Traced ones stay complex, for capture to choose."""
    values = known_values(results[0]) if GIVES_REAL_EIGENVALUES and a.dtype.kind != "c" else None
    return results if values is None or values.imag.any() else [x.real.copy() for x in results]


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    return EigResult(*_real_if_known(apply_multiple(ops.EIG, a := _matrix(a)), a))


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return _real_if_known(apply_multiple(ops.EIGVALS, a := _matrix(a)), a)[0]


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = _matrix(a, is_square=False), _inexact(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(located(f"lstsq cannot take shapes {a.shape} and {b.shape}"))
    dtype, sides = np.result_type(a, b), _matrix(b[:, None] if b.ndim == 1 else b, is_square=False)
    rcond = converted(as_tensor(np.finfo(float).eps * max(a.shape) if rcond is None else rcond), np.dtype(float))
    found: Any = apply_multiple(ops.LSTSQ, converted(a, dtype), converted(sides, dtype), rcond)
    x, residuals, rank, values = found
    has_residuals = np.broadcast_to(rank == a.shape[1], residuals.shape) if len(a) > a.shape[1] else slice(0)
    return x[:, 0].copy() if b.ndim == 1 else x, residuals[has_residuals], rank, values


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return apply(ops.SVDVALS, _matrix(x, is_square=False))


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = _matrix(a, is_square=hermitian)
    a = np.tril(a) + np.tril(a, -1).conj().mT if hermitian else a
    return SVDResult(*apply_multiple(ops.SVD, a, full=bool(full_matrices))) if compute_uv else svdvals(a)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise InvalidArgumentError(located(f"the mode of qr is 'reduced', 'complete' or 'r', not {mode!r}"))
    factors = QRResult(*apply_multiple(ops.QR, _matrix(a, is_square=False), full=mode == "complete"))
    return factors.R if mode == "r" else factors


def _is_significant(values: Any, share: Any) -> Any:
    return values > as_tensor(share)[..., None] * values.max(-1, keepdims=True, initial=0)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    u, s, vh = svd(a, full_matrices=False, hermitian=hermitian)
    share = rcond if rcond is not None else max(np.shape(a)[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol
    return vh.conj().mT @ (np.where(_is_significant(s, share), 1 / s, 0)[..., None] * u.conj().mT)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:  # noqa: N803
    a = as_tensor(A)
    if a.ndim < 2:
        return a.any().astype(np.int64)
    s = svd(a, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return (s > as_tensor(tol)[..., None]).sum(-1)
    return _is_significant(s, max(a.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol).sum(-1)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    a, size, n = as_tensor(a), _matrix(a).shape[-1], operator.index(n)
    if not n:
        return broadcasted(as_tensor(np.eye(size, dtype=a.dtype)), a.shape).copy()
    a, n = (np.linalg.inv(a), -n) if n < 0 else (a, n)
    result = a
    for bit in f"{n:b}"[1:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x, over = _inexact(x), {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, str):
        raise InvalidArgumentError(located(f"a vector has no norm of order {ord!r}"))
    if ord == 2:
        return np.sqrt((x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x).sum(**over))
    sizes = abs(x)
    if math.isinf(ord):
        return sizes.max(initial=0, **over) if ord > 0 else sizes.min(**over)
    return (sizes**ord).sum(**over) ** (1 / ord) if ord else (sizes != 0).sum(dtype=sizes.dtype, **over)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    x = _inexact(x)
    if ord in ("fro", "f"):
        found = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        found = svdvals(x).sum(-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        found = sizes.max(-1, initial=0) if ord > 0 else sizes.min(-1)
    else:
        raise InvalidArgumentError(located(f"a matrix has no norm of order {ord!r}"))
    return reshaped(found, (*found.shape, 1, 1)) if keepdims else found


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_tensor(x)
    axes = tuple(range(x.ndim)) if axis is None else as_axes(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(located(f"a norm is over one axis or two, not {len(axes)}"))
    found = matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord="fro" if ord is None else ord)
    return np.expand_dims(found, axes) if keepdims else found
