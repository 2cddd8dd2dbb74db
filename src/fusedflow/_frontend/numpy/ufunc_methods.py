"""The methods of ufuncs: `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

import functools
import math
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import (
    as_axes,
    converted,
    implements,
    reshaped,
    with_check,
    write_out,
)
from fusedflow._frontend.numpy.fallback import on_numpy, unsupported
from fusedflow._frontend.numpy.indexing import checked_index, modify, write_at
from fusedflow._frontend.ops.elementwise import OF_UFUNC
from fusedflow._frontend.ops.indexing import ADD_AT
from fusedflow._frontend.ops.scatters import AT, CASTING_ADD_AT
from fusedflow._frontend.ops.sequences import ACCUMULATE, CUMMAX, CUMMIN, REDUCEAT, RUNNING
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.arithmetic import NEGATIVE_POWER
from fusedflow._ir.spec import DType
from fusedflow.errors import NotSupportedError, OutOfRangeError, ShapeError

REDUCTIONS: dict[np.ufunc, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
REDUCTIONS |= {np.logical_or: np.any, np.logical_and: np.all}
_RUNNING = RUNNING | {np.logical_or: CUMMAX, np.logical_and: CUMMIN}
_IN_ANY_ORDER = "fmax fmin logaddexp logaddexp2 hypot gcd bitwise_and bitwise_or bitwise_xor logical_xor".split()


def has_steps(ufunc: np.ufunc, dtype: DType) -> bool:
    """Whether a loop can apply the ufunc to its own results. An integer power, which may fail, is left out."""
    is_closed = f"{dtype.char * 2}->{dtype.char}" in ufunc.types
    return is_closed and ufunc in OF_UFUNC and not (ufunc is np.power and dtype.kind == "i")


def _running(ufunc: np.ufunc, a: Tensor, axis: int) -> Tensor:
    if ufunc in _RUNNING:
        return apply(_RUNNING[ufunc], a, axis=axis - a.ndim)
    if not has_steps(ufunc, a.dtype):
        return as_tensor(on_numpy(ufunc.accumulate, (a, axis), {}, unsupported(f"{ufunc.__name__}.accumulate")))
    return apply(ACCUMULATE, a, ufunc=ufunc, axis=axis - a.ndim)


def _folded(ufunc: np.ufunc, rows: Any) -> Any:
    """Reduces along axis 0: as a tree if the ufunc is associative and commutative, and otherwise row by row."""
    if ufunc.__name__ not in _IN_ANY_ORDER and has_steps(ufunc, rows.dtype):
        return _running(ufunc, rows, 0)[-1]
    while len(rows) > 1 and ufunc.__name__ in _IN_ANY_ORDER:
        half = len(rows) // 2
        rows = np.concatenate([ufunc(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return functools.reduce(ufunc, rows)


def _define(ufunc: np.ufunc) -> None:
    def in_own_dtype(array: Any, dtype: Any) -> Any:
        array = as_tensor(array)
        with numpy_errors():
            return converted(array, ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype)

    @implements(ufunc.reduce)
    def reduce(
        array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False, **rest: Any
    ) -> Any:
        a, out = in_own_dtype(array, dtype), out[0] if isinstance(out, tuple) else out
        if ufunc in REDUCTIONS:
            own = {"dtype": a.dtype} if ufunc in (np.add, np.multiply) else {}
            return REDUCTIONS[ufunc](a, axis, out=out, keepdims=keepdims, **own, **rest)
        axes = tuple(range(a.ndim)) if axis is None or not a.ndim else as_axes(axis, a.ndim)
        kept = tuple(size for at, size in enumerate(a.shape) if at not in axes)
        count = math.prod(a.shape[at] for at in axes)
        rows = reshaped(np.moveaxis(a, axes, range(len(axes))), (count, *kept))
        start = rest.get("initial", ufunc.identity)
        if (
            rest.get("where", True) is not True
            or (start is None and not count)
            or (len(axes) > 1 and ufunc.__name__ not in _IN_ANY_ORDER)
        ):
            raise ShapeError(
                located(f"{ufunc.__name__}.reduce needs some elements, takes no where=, or has only one axis")
            )
        if start is not None:
            first = np.broadcast_to(converted(as_tensor(start), a.dtype), (1, *kept))
            rows = np.concatenate([first, rows])  # type: ignore[assignment]
        found = _folded(ufunc, rows)
        shape = tuple(1 if at in axes else size for at, size in enumerate(a.shape)) if keepdims else kept
        return write_out(reshaped(found, shape), out, "unsafe")

    @implements(ufunc.outer)
    def outer(a: Any, b: Any, /, **options: Any) -> Any:
        a, b = as_tensor(a), as_tensor(b)
        return ufunc(reshaped(a, a.shape + (1,) * b.ndim), b, **options)

    @implements(ufunc.accumulate)
    def accumulate(array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        a = in_own_dtype(array, dtype)
        totals = _running(ufunc, a, as_axes(axis, a.ndim)[0])
        return write_out(totals, out[0] if isinstance(out, tuple) else out, "unsafe")

    @implements(ufunc.reduceat)
    def reduceat(array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        a, starts = in_own_dtype(array, dtype), as_tensor(indices)
        if not has_steps(ufunc, a.dtype) or starts.ndim != 1:
            refusal = unsupported(f"this use of {ufunc.__name__}.reduceat")
            return on_numpy(ufunc.reduceat, (a, starts, axis, dtype, out), {}, refusal)
        (axis,) = as_axes(axis, a.ndim)
        starts = with_check(starts, starts >= 0, OutOfRangeError, "an index of reduceat is negative")
        found: Any = apply(REDUCEAT, np.moveaxis(a, axis, -1), checked_index(starts, a.shape[axis]), ufunc=ufunc)
        return write_out(np.moveaxis(found, -1, axis), out[0] if isinstance(out, tuple) else out, "unsafe")


def _holds_exactly(dtype: DType, number: Any) -> bool:
    with np.errstate(all="ignore"):
        return type(number) in (int, float) and dtype.type(number).item() == number


def scatter_of(ufunc: np.ufunc, dtype: DType, *operands: Any) -> tuple[Op, Tensor]:
    """The op for `ufunc.at` on an array of `dtype`, and the values to give it."""
    if len(operands) != ufunc.nin - 1:
        raise NotSupportedError(located(f"this use of {ufunc.__name__}.at is not supported on traced arrays"))
    values = as_tensor(operands[0] if operands else False)  # Even a Python number keeps its own dtype here.
    with numpy_errors():
        wide = ufunc.resolve_dtypes((*(dtype, values.dtype)[: ufunc.nin], None))[0]
    if wide.kind == "c" and dtype.kind != "c":
        raise NotSupportedError(located(f"{ufunc.__name__}.at would discard imaginary parts"))
    is_sum = ufunc in (np.add, np.subtract)
    # These give the same result whether the cast comes first or last.
    wraps = is_sum and {dtype.kind, values.dtype.kind} <= {"i", "u"}
    is_exact = is_sum and dtype.kind in "fc" and _holds_exactly(dtype, operands[0])
    is_extreme = ufunc in (np.maximum, np.minimum, np.fmax, np.fmin) and dtype.kind in "fc"
    if wraps or is_exact or is_extreme or (np.can_cast(values.dtype, dtype) and ufunc is not np.ldexp):
        values = converted(values, dtype)
    if ufunc is np.power and wide.kind == "i":
        # A scatter must not fail once it has begun to write.
        values = with_check(values, values >= 0, NEGATIVE_POWER.error, NEGATIVE_POWER.message)
    if values.dtype != dtype:
        return CASTING_ADD_AT if ufunc is np.add else AT[ufunc], values
    return (ADD_AT, -values) if ufunc is np.subtract else (AT[ufunc], values)


def _define_at(ufunc: np.ufunc) -> None:
    @implements(ufunc.at)
    def at(a: Any, indices: Any, /, *operands: Any) -> None:
        def edit(x: Tensor) -> None:
            op, values = scatter_of(ufunc, x.dtype, *operands)
            write_at(x, indices, values, op)

        modify(a, edit)


for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        _define(_ufunc)
for _ufunc in AT:
    _define_at(_ufunc)
