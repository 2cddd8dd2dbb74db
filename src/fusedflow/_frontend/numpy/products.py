"""Products of vectors and matrices."""

import math
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import (
    as_axes,
    as_dtype,
    broadcasted,
    check_cast,
    common_shape,
    converted,
    implements,
    reshaped,
    result_dtype,
    write_out,
)
from fusedflow._frontend.numpy.shaping import moveaxis
from fusedflow._frontend.ops.linalg import MATMUL
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow.errors import ShapeError


def _mismatch(name: str, a: Tensor, b: Tensor) -> ShapeError:
    return ShapeError(located(f"{name} cannot multiply shapes {a.shape} and {b.shape}"))


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Any:
    a, b = as_tensor(x1), as_tensor(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise _mismatch("matmul", a, b)
    batch, inner = common_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-1]
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    dtype = result_dtype([a, b]) if dtype is None else as_dtype(dtype)
    for factor in (a, b):
        check_cast(factor.dtype, dtype, casting)
    a, b = converted(a, dtype), converted(b, dtype)
    if b.ndim <= 2:  # One tall product is faster than a stack of small ones.
        a, b = reshaped(a, (math.prod(a.shape[:-1]), inner)), reshaped(b, (inner, math.prod(columns)))
    else:
        a, b = broadcasted(a, (*batch, math.prod(rows), inner)), broadcasted(b, (*batch, inner, *columns))
    product = reshaped(apply(MATMUL, a, b), (*batch, *rows, *columns))
    if len(batch) < 2:  # Only the order of batch axes follows the operands.
        product._layout = Contiguity.DENSE
    return write_out(product, _only(out), casting)


def _only(out: Any) -> Any:
    return out[0] if isinstance(out, tuple) else out


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    if not a.ndim or not b.ndim:
        return write_out(a * b, out)
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise _mismatch("dot", a, b)
    if b.ndim <= 2:
        return matmul(a, b, out)
    columns = (*b.shape[:-2], b.shape[-1])
    matrix = reshaped(moveaxis(b, -2, 0), (a.shape[-1], math.prod(columns)))
    return write_out(reshaped(matmul(a, matrix), (*a.shape[:-1], *columns)), out)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1, dtype: Any = None) -> Any:
    a, b = (moveaxis(as_tensor(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise _mismatch("vecdot", a, b)
    products = np.multiply(a.conj(), b, dtype=dtype)
    return write_out(products.sum(-1, products.dtype), _only(out))


@implements(np.matvec)
def matvec(x1: Any, x2: Any, /, out: Any = None) -> Any:
    a, b = as_tensor(x1), as_tensor(x2)
    if a.ndim < 2 or not b.ndim:
        raise _mismatch("matvec", a, b)
    return write_out(matmul(a, b[..., None])[..., 0], _only(out))


@implements(np.vecmat)
def vecmat(x1: Any, x2: Any, /, out: Any = None) -> Any:
    return matvec(as_tensor(x2).mT, as_tensor(x1).conj(), out)


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    return np.multiply(reshaped(a, (a.size, 1)), reshaped(b, (b.size,)), out=out)


@implements(np.linalg.outer)
def vector_outer(x1: Any, x2: Any, /) -> Any:
    if (np.ndim(x1), np.ndim(x2)) != (1, 1):
        raise _mismatch("linalg.outer", as_tensor(x1), as_tensor(x2))
    return outer(x1, x2)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = as_axes(ours, a.ndim), as_axes(theirs, b.ndim)
    if (inner := [a.shape[at] for at in ours]) != [b.shape[at] for at in theirs]:
        raise _mismatch("tensordot", a, b)
    a, b = moveaxis(a, ours, range(-len(inner), 0)), moveaxis(b, theirs, range(len(inner)))
    rows, columns, size = a.shape[: a.ndim - len(inner)], b.shape[len(inner) :], math.prod(inner)
    return matmul(reshaped(a, (math.prod(rows), size)), reshaped(b, (size, math.prod(columns)))).reshape(rows + columns)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    return tensordot(a, b, (-1, -1))[()] if np.ndim(a) and np.ndim(b) else dot(a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return dot(as_tensor(a).conj().flatten(), as_tensor(b).flatten())


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = as_tensor(a), as_tensor(b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape, strict=True))
    coarse, fine = tuple(n for size, _ in pairs for n in (size, 1)), tuple(n for _, size in pairs for n in (1, size))
    return reshaped(reshaped(a, coarse) * reshaped(b, fine), tuple(map(math.prod, pairs)))


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ShapeError(located(f"cross takes vectors of length 3, not {a.shape[-1]} and {b.shape[-1]}"))
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)
