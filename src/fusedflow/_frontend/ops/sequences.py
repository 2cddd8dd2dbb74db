"""Cumulative ops, sorting and Fourier transforms. NumPy runs them, along the last axis."""

import functools
from typing import Any

import numpy as np

from fusedflow._frontend.ops.indexing import ADD_AT, positions
from fusedflow._frontend.ops.rules import filled, over_leading_axes
from fusedflow._frontend.tracing.tensor import apply
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Array, Spec


def _cumulative_op(name: str, ufunc: np.ufunc, gradient: Rule, has_library: bool = False) -> Op:
    def evaluate(x: Array) -> Array:
        return ufunc.accumulate(x, -1, x.dtype)

    library = (lambda xp, x: getattr(xp, name)(x, -1, x.dtype)) if has_library else None
    return over_leading_axes(name, evaluate, lambda x: x, gradient=gradient, linear=ufunc is np.add, library=library)


def _shifted(x: Any, by: int, fill: int) -> Any:
    """Shifts the last axis to the right, or to the left if `by` is negative, and pads it with `fill`."""
    filler = np.full_like(x[..., : abs(by)], fill)
    return np.concatenate([filler, x[..., :-by]] if by > 0 else [x[..., -by:], filler], -1)


def _cumprod_gradient(g: Any, y: Any, x: Any) -> Any:
    """Solves `total[i] = g[i] + x[i + 1] * total[i + 1]` by recursive doubling. It never divides, so zeros are safe."""
    total, factor = g, _shifted(x, -1, 0)
    for span in (1 << level for level in range(max(x.shape[-1] - 1, 0).bit_length())):
        total, factor = total + factor * _shifted(total, -span, 0), factor * _shifted(factor, -span, 0)
    return total * _shifted(y, 1, 1)


def _scatter_add_rows(g: Any, sources: Any) -> Any:
    """Scatter-adds each row of `g` at the indices in the same row of `sources`."""
    rows = (positions(g.shape, axis) for axis in range(g.ndim - 1))
    return apply(ADD_AT, filled(g.shape, 0, g.dtype), g, *rows, sources, path=())


def _cumulative_extremum_gradient(g: Any, y: Any, x: Any) -> Any:
    """The gradient of `cummax` and `cummin` goes to the latest element that equals the running extreme."""
    return _scatter_add_rows(g, apply(CUMMAX, np.where(x == y, positions(x.shape, x.ndim - 1), 0)))  # type: ignore[arg-type]


CUMSUM: Op = _cumulative_op("cumsum", np.add, lambda g, y, x: apply(CUMSUM, g[..., ::-1])[..., ::-1], has_library=True)
CUMPROD = _cumulative_op("cumprod", np.multiply, _cumprod_gradient, has_library=True)
CUMMAX: Op = _cumulative_op("cummax", np.maximum, _cumulative_extremum_gradient)
CUMMIN = _cumulative_op("cummin", np.minimum, _cumulative_extremum_gradient)

ARGSORT = over_leading_axes(
    "argsort",
    lambda x, *, kind: np.argsort(x, kind=kind),
    lambda x, *, kind: Spec(x.shape, INT64),
    library=lambda xp, x, *, kind: xp.argsort(x, kind="stable"),
)
SORT = over_leading_axes(
    "sort",
    lambda x, *, kind: np.sort(x, kind=kind),
    lambda x, *, kind: x,
    gradient=lambda g, y, x, *, kind: _scatter_add_rows(g, apply(ARGSORT, x, kind="stable")),
    library=lambda xp, x, *, kind: xp.sort(x),
)


def _transform(name: str, result: Rule, gradient: Rule) -> Op:
    """Defines an FFT op. The caller has already padded or truncated the operand for a transform of `n` points."""

    def library(xp: Any, x: Array, *, n: int, norm: str) -> Any:
        if name == "irfft" and xp is not np:  # NumPy ignores these imaginary parts, and cuFFT does not always.
            x = x.copy()
            for edge in (0,) if n % 2 else (0, -1):  # The zero and Nyquist frequencies.
                x[..., edge] = x[..., edge].real
        return getattr(xp.fft, name)(x, n, norm=norm)

    return over_leading_axes(name, functools.partial(library, np), result, gradient=gradient, library=library)


def _irfft_gradient(g: Any, _y: Any, x: Any, *, n: int, norm: str) -> Any:
    """Counts each frequency twice, for its conjugate, except the zero and Nyquist frequencies."""
    weights = np.where(2 * np.arange(x.shape[-1]) % n, 2, 1).astype(g.dtype)
    return apply(RFFT, g, n=n, norm=INVERSE_NORMS[norm]).conj() * weights


INVERSE_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
FFT: Op = _transform("fft", lambda x, **_: x, lambda g, y, x, **attrs: apply(FFT, g, **attrs))
IFFT: Op = _transform("ifft", lambda x, **_: x, lambda g, y, x, **attrs: apply(IFFT, g, **attrs))
RFFT: Op = _transform(
    "rfft",
    lambda x, *, n, norm: Spec((*x.shape[:-1], n // 2 + 1), np.result_type(x.dtype, 1j)),
    lambda g, y, x, *, n, norm: np.fft.fft(g, n, norm=norm).real,
)
IRFFT = _transform("irfft", lambda x, *, n, norm: Spec((*x.shape[:-1], n), np.finfo(x.dtype).dtype), _irfft_gradient)

OPS = (CUMSUM, CUMPROD, CUMMAX, CUMMIN, ARGSORT, SORT, FFT, IFFT, RFFT, IRFFT)
