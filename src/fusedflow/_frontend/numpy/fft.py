"""`np.fft`. A multidimensional transform is a sequence of one-dimensional ones."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.fft

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import as_axes, as_operand, converted, implements, write_out
from fusedflow._frontend.ops.sequences import FFT, IFFT, INVERSE_NORMS, IRFFT, RFFT
from fusedflow._frontend.tracing.tensor import apply, as_tensor
from fusedflow._ir.op import Op
from fusedflow.errors import DTypeError, InvalidArgumentError


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in INVERSE_NORMS:
        raise InvalidArgumentError(located(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}"))
    return norm or "backward"


def _along_one(op: Op) -> Callable[..., Any]:
    @implements(getattr(np.fft, op.name))
    def transform(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
        a = as_tensor(a)
        if op is RFFT and a.dtype.kind == "c":
            raise DTypeError(located("rfft takes real values"))
        dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.float32 if op is RFFT else np.complex64)
        rows: Any = np.moveaxis(converted(a, dtype), axis, -1)  # type: ignore[type-var]
        length = rows.shape[-1]
        if (n := (2 * (length - 1) if op is IRFFT else length) if n is None else operator.index(n)) < 1:
            raise InvalidArgumentError(located(f"a Fourier transform cannot have {n} points"))
        wanted = n // 2 + 1 if op is IRFFT else n
        rows = np.pad(rows, [(0, 0)] * (a.ndim - 1) + [(0, wanted - length)]) if wanted > length else rows[..., :wanted]
        found: Any = apply(op, rows, n=n, norm=_norm(norm))
        return write_out(np.moveaxis(found, -1, axis), out)

    return transform


fft, ifft, rfft, irfft = map(_along_one, (FFT, IFFT, RFFT, IRFFT))


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return irfft(as_tensor(a).conj(), n, axis, INVERSE_NORMS[_norm(norm)], out)


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return write_out(rfft(a, n, axis, INVERSE_NORMS[_norm(norm)]).conj(), out)


def _along_several(name: str, on_last: Callable[..., Any], on_others: Callable[..., Any]) -> None:
    @implements(getattr(np.fft, f"{name}n"))
    def transform(a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None) -> Any:
        a = as_tensor(a)
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        if s is not None and len(s) != len(axes):
            raise InvalidArgumentError(located(f"{len(s)} sizes do not fit {len(axes)} axes"))
        steps = list(
            zip([on_others] * (len(axes) - 1) + [on_last], [None] * len(axes) if s is None else s, axes, strict=False)
        )
        for along, n, axis in steps if on_last is irfft else reversed(steps):
            a = along(a, a.shape[axis] if n == -1 else n, axis, norm)
        return write_out(a, out)

    @implements(getattr(np.fft, f"{name}2"))
    def over_two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: Any = None) -> Any:
        return transform(a, s, axes, norm, out)


for _steps in (("fft", fft, fft), ("ifft", ifft, ifft), ("rfft", rfft, fft), ("irfft", irfft, ifft)):
    _along_several(*_steps)


def _centred(x: Any, axes: Any, direction: int) -> Any:
    x = as_tensor(x)
    axes = tuple(range(x.ndim)) if axes is None else as_axes(axes, x.ndim)
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


implements(np.fft.fftshift)(lambda x, axes=None: _centred(x, axes, 1))
implements(np.fft.ifftshift)(lambda x, axes=None: _centred(x, axes, -1))


def _frequencies(counts: Any, n: int, d: Any) -> Any:
    if not isinstance(n, int | np.integer):
        raise InvalidArgumentError(located("the number of frequencies must be an integer"))
    return as_tensor(counts) * (1.0 / (n * as_operand(d)))


implements(np.fft.fftfreq)(lambda n, d=1.0: _frequencies(np.fft.ifftshift(np.arange(n) - n // 2), n, d))
implements(np.fft.rfftfreq)(lambda n, d=1.0: _frequencies(np.arange(n // 2 + 1), n, d))
