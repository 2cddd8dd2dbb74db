"""The fields of IEEE floats, polynomial evaluation, and functions such as `frexp` that work on those fields."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fusedflow._ir.scalar.arithmetic import at_least, at_most, isfinite, isinf, isnan
from fusedflow._ir.scalar.coefficients import CONSTANTS, POLYNOMIALS
from fusedflow._ir.scalar.expr import Expr, as_expr, copysign, fma, multiply_add, rarely, routine, select, sqrt, trunc


def mantissa_bits(x: Expr) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Expr) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def smallest_normal(x: Expr) -> float:
    return float(np.finfo(x.dtype).smallest_normal)


def rounding_shift(x: Expr) -> float:
    """Adding this rounds a small number to an integer, and leaves that integer in the low bits."""
    return 1.5 * 2.0 ** mantissa_bits(x)


def power_of_two(biased_exponent: Expr, model: Expr) -> Expr:
    """The float whose exponent field holds the low bits of `biased_exponent`."""
    return (biased_exponent << mantissa_bits(model)).view(model.dtype)


def split_constant(name: str, x: Expr, count: int) -> tuple[float, ...]:
    """Splits a named constant into a sum of `count` floats of `x`'s dtype, largest first."""
    return _split_constant(name, x.dtype, count)


@functools.cache
def _split_constant(name: str, dtype: np.dtype[Any], count: int) -> tuple[float, ...]:
    rest, found = Fraction(CONSTANTS[name]), []
    for _ in range(count):
        found.append(float(dtype.type(float(rest))))
        rest -= Fraction(found[-1])
    return tuple(found)


def polynomial(name: str, x: Expr, stretch: int = 1) -> Expr:
    """Evaluates `stretch * P(stretch * x)` for a fitted polynomial `P`.

    `stretch` is folded into the coefficients, which is exact if it is a power of two.
    """
    first, *rest = coefficients = [c * stretch**n for n, c in enumerate(POLYNOMIALS[name, x.dtype.name], 1)]
    if len(coefficients) <= 6:
        return _horner(coefficients, x)
    # Separate even and odd Horner chains halve the latency. The largest term is added last, and so rounded once.
    square = x * x
    return multiply_add(multiply_add(_horner(rest[1::2], square), x, _horner(rest[::2], square)), x, first)


def _horner(coefficients: Sequence[float], x: Expr) -> Expr:
    total = as_expr(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _normalised(x: Expr) -> tuple[Expr, Expr]:
    """Returns `x` scaled out of the subnormal range, and its exponent as `frexp` defines it."""
    lift = mantissa_bits(x) + 1
    subnormal = abs(x) < smallest_normal(x)
    scaled = select(subnormal, x * 2.0**lift, x)
    exponent = (abs(scaled).bits >> mantissa_bits(x)).astype(np.int32) - (exponent_bias(x) - 1)
    return scaled, select(subnormal, exponent - lift, exponent)


def frexp_mantissa(x: Expr) -> Expr:
    fraction = _normalised(x)[0].bits & ((1 << mantissa_bits(x)) - 1)
    mantissa = copysign((fraction | as_expr(0.5, x).bits).view(x.dtype), x)
    return select(isfinite(x) & x.ne(0), mantissa, x)


def frexp_exponent(x: Expr) -> Expr:
    # C leaves the exponent of infinity and NaN open, and Windows gives -1.
    return select(isfinite(x), select(x.ne(0), _normalised(x)[1], 0), int(np.frexp(np.inf)[1]))


@routine
def ldexp(x: Expr, shift: Expr) -> Expr:
    limit = 2 * exponent_bias(x) - 4
    shift = at_least(at_most(shift, 2 * limit), -2 * limit).astype(np.int32)
    exponent = at_least(at_most(frexp_exponent(x) + shift, limit), -limit)
    # One power of two cannot cover the whole range, so use two. Only the second product can round.
    half = exponent >> 1
    first, second = (
        power_of_two((part + exponent_bias(x)).astype(x.bits.dtype), x) for part in (half, exponent - half)
    )
    return frexp_mantissa(x) * first * second


def fractional_part(x: Expr) -> Expr:
    return copysign(select(isinf(x), 0.0, x - trunc(x)), x)


@routine
def nextafter(x: Expr, towards: Expr) -> Expr:
    away_from_zero = (x < towards).eq(x > 0)
    stepped = select(away_from_zero, x.bits + 1, x.bits - 1).view(x.dtype)
    stepped = select(x.eq(0), copysign(float(np.finfo(x.dtype).smallest_subnormal), towards), stepped)
    return select(isnan(x) | isnan(towards), x + towards, select(x.eq(towards), towards, stepped))


def spacing(x: Expr) -> Expr:
    x = x + 0.0  # NumPy steps up from either zero.
    return select(isfinite(x), (x.bits + 1).view(x.dtype) - x, math.nan)


@routine
def hypot(a: Expr, b: Expr) -> Expr:
    def length(x: Expr, y: Expr) -> Expr:
        return sqrt(fma(x, x, y * y))

    is_infinite = isinf(a) | isinf(b)
    if a.dtype == np.float32:
        return select(is_infinite, math.inf, length(a.astype(np.float64), b.astype(np.float64)).astype(a.dtype))
    large, small = at_least(abs(a), abs(b)), at_most(abs(b), abs(a))
    scale = select(large > 2.0**500, 2.0**-600, select(large < 2.0**-400, 2.0**600, as_expr(1.0, a)))
    scaled = select(is_infinite, math.inf, length(large * scale, small * scale) / scale)
    return rarely(~(abs(a) + abs(b) < 2.0**500) | ((large < 2.0**-400) & (large > 0)), scaled, length(large, small))
