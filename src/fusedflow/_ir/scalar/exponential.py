"""Exponentials, logarithms, powers and hyperbolic functions, with no tables and no branch on the common path."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusedflow._ir.scalar.arithmetic import at_least, at_most, isfinite, isinf, signbit, two_sum
from fusedflow._ir.scalar.expr import (
    Expr,
    as_expr,
    copysign,
    fma,
    libm,
    literal,
    literal_value,
    multiply_add,
    rarely,
    routine,
    select,
    sqrt,
    trunc,
)
from fusedflow._ir.scalar.floats import (
    exponent_bias,
    mantissa_bits,
    polynomial,
    power_of_two,
    rounding_shift,
    smallest_normal,
    split_constant,
)

LN2 = math.log(2)


class _Reduced(NamedTuple):
    """`x` as `n * log(2) + rest`. The low bits of `biased` hold `n + bias`."""

    n: Expr
    biased: Expr
    rest: Expr


def _reduce(x: Expr, bias: int, ln2_pieces: int = 2) -> _Reduced:
    """Reduces the argument of `exp` by multiples of log(2) (Cody and Waite)."""
    shift = rounding_shift(x) + bias
    shifted = multiply_add(x, 1 / LN2, shift)
    n = shifted - shift
    for piece in split_constant("ln2", x, ln2_pieces):
        x = fma(n, -piece, x)
    return _Reduced(n, shifted.bits, x)


def _saturation(x: Expr) -> float:
    """Returns an exponent of two beyond which every result is zero or infinite."""
    return exponent_bias(x) + mantissa_bits(x) + 4


def _clamped(x: Expr, limit: float) -> Expr:
    return at_least(at_most(x, limit), -limit)


def _scaled(x: Expr, twice_biased: Expr) -> Expr:
    """`x * 2**n` in two steps, so that results overflow and become subnormal as they should."""
    half = twice_biased >> 1
    return x * power_of_two(half, x) * power_of_two(twice_biased - half, x)


def _exp_near_zero(x: Expr) -> Expr:
    return multiply_add(multiply_add(polynomial("exp", x), x, 1.0), x, 1.0)


def _exp(x: Expr, halved: bool = False) -> Expr:
    reduced = _reduce(_clamped(x, _saturation(x) * LN2), 2 * exponent_bias(x) - halved)
    if x.dtype == np.float32:
        return _scaled(_exp_near_zero(reduced.rest), reduced.biased)
    half, rest = reduced.biased >> 1, reduced.rest
    first = power_of_two(half, x)
    return fma(fma(rest * rest, polynomial("exp", rest), rest), first, first) * power_of_two(reduced.biased - half, x)


@routine
def exp(x: Expr) -> Expr:
    return _exp(x)


@routine
def exp2(x: Expr) -> Expr:
    x = _clamped(x, _saturation(x))
    shift = rounding_shift(x) + 2 * exponent_bias(x)
    shifted = x + shift
    return _scaled(_exp_near_zero((x - (shifted - shift)) * LN2), shifted.bits)


def _negligible_exp(x: Expr) -> float:
    """Returns the `x` above which `1 + exp(-x)` rounds to 1."""
    return (mantissa_bits(x) + 4) * LN2


def _moderate_expm1(x: Expr) -> Expr:
    """Computes exp(x) - 1, provided that exp(x) is a normal number."""
    _, biased, rest = _reduce(x, exponent_bias(x))
    scale = power_of_two(biased, x)
    return fma(scale, fma(rest * rest, polynomial("exp", rest), rest), scale - 1)


@routine
def expm1(x: Expr) -> Expr:
    limit = _negligible_exp(x)
    return rarely(x > limit, exp(x), copysign(_moderate_expm1(at_least(x, -limit)), x))


@routine
def tanh(x: Expr) -> Expr:
    size = at_most(abs(x), _negligible_exp(x) / 2)
    shift = rounding_shift(x) + exponent_bias(x)
    shifted = multiply_add(size, 2 / LN2, shift)
    # One float of log(2) is enough: the larger the multiple subtracted, the less the remainder matters.
    rest, scale = fma(shifted - shift, -LN2 / 2, size), power_of_two(shifted.bits, x)
    half_expm1 = fma(scale, fma(rest * rest, polynomial("exp", rest, stretch=2), rest), fma(scale, 0.5, -0.5))
    return ((half_expm1 / (half_expm1 + 1)).bits | (x.bits ^ abs(x).bits)).view(x.dtype)


@routine
def sinh(x: Expr) -> Expr:
    size = abs(x)
    grown = _moderate_expm1(size)
    moderate = 0.5 * (grown + grown / (grown + 1))
    return copysign(rarely(size > _negligible_exp(x), _exp(size, halved=True), moderate), x)


@routine
def cosh(x: Expr) -> Expr:
    half = _exp(abs(x), halved=True)
    return half + 0.25 / half


def _split(x: Expr, may_be_subnormal: bool = True) -> tuple[Expr, Expr]:
    """Splits a positive finite `x` into `2**exponent * (1 + f)`, with `1 + f` within a factor of sqrt(2) of 1."""
    width = mantissa_bits(x)
    zero_point = as_expr(2.0**width + exponent_bias(x), x)
    if may_be_subnormal:
        subnormal = x < smallest_normal(x)
        x = select(subnormal, x * 2.0**width, x)
        zero_point = select(subnormal, literal_value(zero_point) + width, zero_point)
    low = as_expr(math.sqrt(0.5), x).bits
    carried = x.bits + (as_expr(1.0, x).bits - low)
    # Convert the exponent by putting it in the mantissa of a large power of two, since few processors can convert
    # vectors of int64 to floats.
    exponent = ((carried >> width) | as_expr(2.0**width, x).bits).view(x.dtype) - zero_point
    return exponent, ((carried & ((1 << width) - 1)) + low).view(x.dtype) - 1


def _log(exponent: Expr, f: Expr, correction: Expr | None = None) -> Expr:
    """log(2**exponent * (1 + f)) + correction, from log(1 + f) = 2 atanh(s) and 2s = f - sf."""
    s = f / (2 + f)
    square = s * s
    high, low = split_constant("ln2", f, 2)
    small = exponent * low if correction is None else fma(exponent, low, correction)
    return fma(exponent, high, f + multiply_add(s, multiply_add(square, polynomial("log", square), -f), small))


def _log_of_special(x: Expr) -> Expr:
    return select(x.eq(0), -math.inf, select(x < 0, math.nan, x))


def _is_outside(x: Expr, least: float) -> Expr:
    """Whether `x` is NaN, infinite or below a positive bound. A single comparison needs no mask to be kept."""
    low, signed = as_expr(least, x).bits, f"i{x.dtype.itemsize}"
    lowest = as_expr(-0.0, x).bits  # Adding it turns an unsigned comparison into a signed one, which x86 has.
    return (x.bits + (lowest - low)).view(signed) >= (as_expr(math.inf, x).bits + (lowest - low)).view(signed)


def _outside_log_domain(x: Expr, inside: Expr) -> Expr:
    return rarely(_is_outside(x, float(np.finfo(x.dtype).smallest_subnormal)), _log_of_special(x), inside)


@routine
def log(x: Expr) -> Expr:
    special = rarely((x > 0) & (x < smallest_normal(x)), libm("log", x), _log_of_special(x))
    return rarely(_is_outside(x, smallest_normal(x)), special, _log(*_split(x, may_be_subnormal=False)))


@routine
def log1p(x: Expr) -> Expr:
    total = 1 + x
    lost = x - (total - 1)
    return copysign(_outside_log_domain(total, _log(*_split(total, may_be_subnormal=False), lost / total)), x)


@routine
def log2(x: Expr) -> Expr:
    exponent, f = _split(x)
    return _outside_log_domain(x, fma(_log(as_expr(0.0, x), f), 1 / LN2, exponent))


def _product(a: Expr, a_low: Expr | float, b: Expr | float, b_low: Expr | float) -> tuple[Expr, Expr]:
    """The product of two double-word numbers."""
    high = a * b
    return high, fma(a, b_low, fma(a_low, as_expr(b, a), fma(a, b, -high)))


def _ordered_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """A cheaper `two_sum`, for when `abs(large) >= abs(small)` (Dekker's FastTwoSum)."""
    total = large + small
    return total, small - (total - large)


def _log_extended(x: Expr) -> tuple[Expr, Expr]:
    """Computes log(x) as a sum of two floats, with about 12 bits more precision than one float has."""
    exponent, f = _split(x)
    denominator, denominator_low = _ordered_sum(as_expr(2.0, f), f)
    inverse = 1 / denominator
    s = f * inverse
    s_low = fma(-s, denominator_low, fma(-s, denominator, f)) * inverse
    square = s * s
    square_low = fma(s + s, s_low, fma(s, s, -square))
    two_thirds, two_thirds_low = split_constant("two_thirds", x, 2)
    series, series_low = _ordered_sum(as_expr(two_thirds, x), square * polynomial("log_extended", square))
    cubic, cubic_low = _product(*_product(square, square_low, s, s_low), series, series_low + two_thirds_low)
    fraction, fraction_low = _ordered_sum(s + s, cubic)
    whole, whole_low = _product(exponent, 0.0, *split_constant("ln2", x, 2))
    total, total_low = two_sum(whole, fraction)
    return _ordered_sum(total, total_low + (whole_low + (fraction_low + fma(s_low, 2.0, cubic_low))))


@routine
def log10(x: Expr) -> Expr:
    # The exponent's part is added last and unrounded, so log10(1000) is exactly 3, which floor(log10(x)) relies on.
    exponent, f = _split(x)
    high, low = split_constant("log10_2", x, 2)
    fraction = fma(_log(as_expr(0.0, x), f), 1 / math.log(10), exponent * low)
    return _outside_log_domain(x, fma(exponent, high, fraction))


def _positive_power(x: Expr, y: Expr) -> Expr:
    """x**y for positive finite x. Results that a float can hold exactly come out exact."""
    if x.dtype == np.float32:
        wide = x.astype(np.float64)
        return exp(y.astype(np.float64) * _log(*_split(wide, may_be_subnormal=False))).astype(x.dtype)
    high, low = _product(*_log_extended(x), y, 0.0)
    limit = _saturation(x) * LN2
    n, biased, rest = _reduce(_clamped(high, limit), 2 * exponent_bias(x), ln2_pieces=1)
    rest_low = fma(n, -split_constant("ln2", x, 2)[1], select(abs(high) < limit, low, 0.0))
    linear, linear_low = _ordered_sum(as_expr(1.0, x), rest)
    curve = fma(rest * rest, polynomial("exp", rest), linear_low)
    return _scaled(linear + fma(rest_low, linear + curve, curve), biased)


@routine
def power(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    ordinary = _positive_power(size, y)
    whole = trunc(y).eq(y)
    odd = whole & trunc(y * 0.5).ne(y * 0.5)
    limit = select((size > 1).eq(y > 0), math.inf, as_expr(0.0, x))
    result = select(size.eq(0) | isinf(x) | isinf(y), limit, ordinary)
    result = select(odd & signbit(x), -result, result)
    result = select((x < 0) & isfinite(x) & ~whole | x.ne(x) | y.ne(y), math.nan, result)
    result = select(x.eq(1) | y.eq(0) | x.eq(-1) & isinf(y), 1.0, result)
    return rarely(~((x > 0) & (x < math.inf) & isfinite(y)), result, ordinary)


@functools.cache
def fixed_power(exponent: float) -> Callable[[Expr], Expr]:
    """Returns the routine for an exponent that is a multiple of 0.5.

    Its name includes the exponent, since the cache key identifies a routine by its name.
    """

    def body(x: Expr) -> Expr:
        return _by_squaring(x, exponent)

    body.__name__ = f"power[{exponent}]"
    return routine(body)


def _by_squaring(x: Expr, exponent: float) -> Expr:
    """Exponentiation by squaring, in double-word arithmetic so that rounding errors do not accumulate."""
    whole, has_root = divmod(abs(exponent), 1)
    high, low = x, as_expr(0.0, x)
    for digit in f"{int(whole):b}"[1:]:
        high, low = _product(high, low, high, low)
        high, low = _product(high, low, x, 0.0) if digit == "1" else (high, low)
    if has_root:
        high, low = _product(high, low, sqrt(x), 0.0) if whole else (sqrt(x), low)
    if exponent > 0:
        result = high + low
    else:
        inverse = 1 / high
        result = fma(inverse, fma(-inverse, low, fma(-inverse, high, 1.0)), inverse)
    # Near the ends of the range the low words would underflow, so use the general routine.
    least = smallest_normal(x) * 2.0 ** mantissa_bits(x)
    return rarely(~((abs(high) > least) & (abs(high) < 1 / least)), power(x, as_expr(exponent, x)), result)


@routine
def cbrt(x: Expr) -> Expr:
    size = abs(x)
    guess = exp(_log(*_split(size)) * (1 / 3))
    root = fma(size / guess / guess - guess, 1 / 3, guess)
    return select((size > 0) & (size < math.inf), copysign(root, x), x)


def _logaddexp(a: Expr, b: Expr, of_gap: Expr, of_tie: float) -> Expr:
    # A tie includes two infinities of one sign, whose difference is NaN.
    return select(a.eq(b), a + of_tie, at_least(a, b) + of_gap)


@routine
def logaddexp(a: Expr, b: Expr) -> Expr:
    return _logaddexp(a, b, log1p(exp(-abs(a - b))), LN2)


@routine
def logaddexp2(a: Expr, b: Expr) -> Expr:
    return _logaddexp(a, b, log1p(exp2(-abs(a - b))) * (1 / LN2), 1.0)


def _log1p_or_log_twice(size: Expr, moderate: Expr) -> Expr:
    """log1p(moderate), or log(2 * size) once `size` is so large that its square might overflow."""
    large = size > 2.0 ** (mantissa_bits(size) + 2)
    return log1p(select(large, size, moderate)) + select(large, LN2, literal(0, size.dtype))


@routine
def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    return copysign(_log1p_or_log_twice(size, fma(size, size / (1 + sqrt(fma(x, x, 1.0))), size)), x)


@routine
def arccosh(x: Expr) -> Expr:
    excess = x - 1
    return select(x < 1, math.nan, _log1p_or_log_twice(x, excess + sqrt(fma(excess, excess, excess + excess))))


@routine
def arctanh(x: Expr) -> Expr:
    size = abs(x)
    return copysign(0.5 * log1p((size + size) / (1 - size)), x)
