"""`.reduce`, `.accumulate` and `.outer` of the binary ufuncs."""

import functools
import math
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import as_axes, converted, implements, reshaped, write_out
from fusedflow._frontend.numpy.statistics import on_axis
from fusedflow._frontend.ops.sequences import CUMMAX, CUMMIN, CUMPROD, CUMSUM
from fusedflow._frontend.tracing.tensor import as_tensor
from fusedflow.errors import ShapeError

_REDUCTIONS: dict[np.ufunc, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_REDUCTIONS |= {np.logical_or: np.any, np.logical_and: np.all}
_RUNNING = {np.add: CUMSUM, np.multiply: CUMPROD, np.maximum: CUMMAX, np.minimum: CUMMIN}
_RUNNING |= {np.logical_or: CUMMAX, np.logical_and: CUMMIN}
_IN_ANY_ORDER = "fmax fmin logaddexp logaddexp2 hypot gcd bitwise_and bitwise_or bitwise_xor logical_xor".split()


def _folded(ufunc: np.ufunc, rows: Any) -> Any:
    """Reduces along axis 0: as a tree if the ufunc is associative and commutative, and otherwise row by row."""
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
        if ufunc in _REDUCTIONS:
            own = {"dtype": a.dtype} if ufunc in (np.add, np.multiply) else {}
            return _REDUCTIONS[ufunc](a, axis, out=out, keepdims=keepdims, **own, **rest)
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

    if ufunc in _RUNNING:

        @implements(ufunc.accumulate)
        def accumulate(array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
            a = in_own_dtype(array, dtype)
            totals = on_axis(_RUNNING[ufunc], a, as_axes(axis, a.ndim)[0])
            return write_out(totals, out[0] if isinstance(out, tuple) else out, "unsafe")


for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        _define(_ufunc)
