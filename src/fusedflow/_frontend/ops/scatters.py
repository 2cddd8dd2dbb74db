"""The ops of `ufunc.at`, one for each ufunc. A ufunc of one operand ignores the values that its op is given.

The values may have another dtype than the array. Each step is then made in the dtype that NumPy chooses, and cast back.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.ops import transcendental  # noqa: F401 (it adds to OF_UFUNC)
from fusedflow._frontend.ops.elementwise import OF_UFUNC, body_of, partial_derivatives
from fusedflow._frontend.ops.indexing import ADD_AT, REQUIRE, UPDATE, read_at, scatter_op
from fusedflow._frontend.ops.other_dtypes import cast
from fusedflow._frontend.ops.rules import Cotangent, filled, product_of_zeros
from fusedflow._frontend.tracing.cells import Path
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.scalar.expr import INT64, Expr, Failure
from fusedflow._ir.spec import Array
from fusedflow.errors import NoGradientError


def _extreme_gradient(g: Tensor, y: Tensor, x: Tensor, new: Tensor, indices: Sequence[Tensor], path: Path) -> Any:
    keeps, wins = x == y, new == read_at(y, path, indices)
    share = g / apply(ADD_AT, keeps.astype(g.dtype), wins.astype(g.dtype), *indices, path=path)
    return Cotangent(share, keeps), Cotangent(read_at(share, path, indices), wins)


def _product_gradient(g: Any, _y: Any, x: Any, new: Any, indices: Sequence[Tensor], path: Path) -> Any:
    """Zeros are counted rather than multiplied in, so that no factor's share needs a division by zero."""
    own: Any = (new == 0).astype(INT64), np.where(new == 0, new, 0)
    zeros: Any = [apply(ADD_AT, filled(x.shape, 0, part.dtype), part, *indices, path=path) for part in own]
    others: Any = np.where(new == 0, 1, new)
    weighted = apply(AT[np.multiply], g, others, *indices, path=path)
    rest = product_of_zeros(*(read_at(every, path, indices) - part for every, part in zip(zeros, own, strict=True)))
    return weighted * product_of_zeros(*zeros), read_at(weighted * x, path, indices) / others * rest


def _quotient_gradient(g: Any, y: Any, _x: Any, new: Any, indices: Sequence[Tensor], path: Path) -> Any:
    return apply(AT[np.divide], g, new, *indices, path=path), -read_at(g * y, path, indices) / new


def _sum_gradient(sign: int, g: Any, _y: Any, _x: Any, _new: Any, indices: Sequence[Tensor], path: Path) -> Any:
    return g, sign * read_at(g, path, indices)


def _log_sum_gradient(g: Any, y: Any, x: Any, new: Any, indices: Sequence[Tensor], path: Path) -> Any:
    return g * np.exp(np.where(x == y, 0, x - y)), read_at(g, path, indices) * np.exp(new - read_at(y, path, indices))


def _single_step_gradient(ufunc: np.ufunc, g: Any, _y: Any, x: Any, new: Any, indices: Any, path: Path) -> Any:
    visits = apply(ADD_AT, filled(x.shape, 0, INT64), filled(new.shape, 1, INT64), *indices, path=path)
    failure = Failure(NoGradientError, f"{ufunc.__name__}.at has a gradient only where no index repeats")
    own = apply(REQUIRE, read_at(g, path, indices), read_at(visits, path, indices) == 1, failure=failure)
    of_old, *of_new = partial_derivatives(ufunc, *(read_at(x, path, indices), new)[: ufunc.nin])
    return apply(UPDATE, g, own * of_old, *indices, path=path), own * of_new[0] if of_new else None


_GRADIENTS: dict[np.ufunc, Rule] = {np.multiply: _product_gradient, np.divide: _quotient_gradient}
_GRADIENTS |= {np.add: functools.partial(_sum_gradient, 1), np.subtract: functools.partial(_sum_gradient, -1)}
_GRADIENTS[np.logaddexp] = _log_sum_gradient
_GRADIENTS |= dict.fromkeys((np.maximum, np.minimum, np.fmax, np.fmin), _extreme_gradient)


def _gradient(ufunc: np.ufunc, g: Any, y: Any, x: Any, new: Any, indices: Any, path: Path) -> Any:
    if ufunc is np.ldexp:
        return apply(AT[ufunc], g, new, *indices, path=path), None
    rule = _GRADIENTS.get(ufunc) or functools.partial(_single_step_gradient, ufunc)
    if new.dtype == x.dtype:
        return rule(g, y, x, new, indices, path)
    of_old, of_new = rule(g, y, x, new.astype(x.dtype), indices, path)
    return of_old, of_new.astype(new.dtype)


def _scatter(ufunc: np.ufunc, prefix: str = "") -> Op:
    def write(array: Array, index: Any, new: Array) -> None:
        ufunc.at(array, index, *[new][: ufunc.nin - 1])

    def combine(old: Expr, new: Expr) -> Expr:
        loop = ufunc.resolve_dtypes((*(old.dtype, new.dtype)[: ufunc.nin], None))[:-1]
        operands = (x if x.dtype == dtype else cast(x, dtype=dtype) for x, dtype in zip((old, new), loop, strict=False))
        result = body_of(OF_UFUNC[ufunc])(*operands)
        return result if result.dtype == old.dtype else cast(result, dtype=old.dtype)

    return scatter_op(f"{prefix}{ufunc.__name__}_at", write, combine, functools.partial(_gradient, ufunc))


AT: dict[np.ufunc, Op] = {ufunc: ADD_AT if ufunc is np.add else _scatter(ufunc) for ufunc in OF_UFUNC}
#: The steps of `ADD_AT` may be reordered, but not those that round to a narrower dtype.
CASTING_ADD_AT = _scatter(np.add, "casting_")
OPS = [*(op for op in AT.values() if op is not ADD_AT), CASTING_ADD_AT]
