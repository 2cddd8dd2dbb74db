"""float16. Kernels only move it, and compute in float32 with a rounding after each op, as NumPy does."""

import math

import numpy as np

from fusedflow._ir.scalar.arithmetic import isnan
from fusedflow._ir.scalar.expr import Expr, Routine, as_expr, select
from fusedflow._ir.scalar.floats import exponent_bias, mantissa_bits

HALF = np.dtype(np.float16)
_SIGN, _INFINITY, _NAN, _SMALLEST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x0400
_MANTISSA_BITS, _BIAS = 10, 15
# Between two zeros, `nextafter` gives the second from NumPy 2.5 on, as it does for wider floats.
_TIES_GO_TOWARDS = np.signbit(np.nextafter(HALF.type(0), HALF.type(-0.0)))


def _from_half(x: Expr) -> Expr:
    bits = x.bits.astype(np.uint32)
    size = bits & (_SIGN - 1)
    normal = (size << 13) + select(size < _INFINITY, as_expr((127 - _BIAS) << 23, size), (255 - 31) << 23)
    subnormal = (size.view(np.int32).astype(np.float32) * 2.0**-24).bits
    return (select(size < _SMALLEST_NORMAL, subnormal, normal) | (bits & _SIGN) << 16).view(np.float32)


def _to_half(x: Expr) -> Expr:
    size, dropped = abs(x), mantissa_bits(x) - _MANTISSA_BITS
    tie_to_even = ((size.bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
    normal = (size.bits - ((exponent_bias(x) - _BIAS) << mantissa_bits(x)) + tie_to_even) >> dropped
    shift = as_expr(2.0 ** (mantissa_bits(x) - 24), x)  # Adding it rounds to a multiple of the least float16.
    finite = select(size < 2.0**-14, (size + shift).bits - shift.bits, normal)
    bits = select(size < 2.0**16, finite, select(isnan(x), _NAN, as_expr(_INFINITY, finite)))
    return (bits | (x.bits >> (8 * x.dtype.itemsize - 16)) & _SIGN).astype(np.uint16).view(HALF)


_FROM_HALF, _TO_HALF = Routine(_from_half, np.dtype(np.float32)), Routine(_to_half, HALF)


def widened(x: Expr) -> Expr:
    """A float16 as a float32. Any other value is returned unchanged."""
    return _FROM_HALF(x) if x.dtype == HALF else x


def narrowed(x: Expr) -> Expr:
    return _TO_HALF(x if x.is_float else x.astype(np.float32))


def nextafter(x: Expr, towards: Expr) -> Expr:
    a, b = widened(x), widened(towards)
    stepped = select(a.eq(0), (towards.bits & _SIGN) | 1, select((a < b).eq(a > 0), x.bits + 1, x.bits - 1))
    tie = towards if _TIES_GO_TOWARDS else x
    return select(isnan(a) | isnan(b), math.nan, select(a.eq(b), tie, stepped.view(HALF)))


def spacing(x: Expr) -> Expr:
    """Unlike that of wider floats, NumPy's is the step towards positive infinity."""
    wide = widened(x)
    step = widened(nextafter(x, as_expr(math.inf, x))) - wide
    return narrowed(select(abs(wide) < math.inf, step, math.nan))
