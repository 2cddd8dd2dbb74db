"""Elementary functions of complex numbers, with C99's special values and branch cuts.

The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
"""

import math
from collections.abc import Callable

import numpy as np

from fusedflow._ir.scalar import complexes, exponential, expr, trigonometric
from fusedflow._ir.scalar.arithmetic import at_least, isfinite, isinf, isnan, two_sum
from fusedflow._ir.scalar.complexes import by_parts, choose
from fusedflow._ir.scalar.expr import Expr, as_expr, copysign, fma, from_parts, rarely, select
from fusedflow._ir.scalar.floats import exponent_bias, hypot, mantissa_bits
from fusedflow._ir.scalar.trigonometric import arctan2

_LN2 = math.log(2)
#: NumPy multiplies out a whole power that is smaller than this.
WHOLE_POWERS = 100


def _rarely(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return by_parts(lambda a, b: rarely(condition, a, b))(if_true, if_false)


def _largest_part(z: Expr) -> Expr:
    return at_least(abs(z.real), abs(z.imag))


def _rescaling(z: Expr, shift: int) -> tuple[Expr, Expr]:
    """A power of two that brings `z` to where its square neither overflows nor underflows, and -1, 0 or 1 for it."""
    size, limit = _largest_part(z), 2.0 ** (exponent_bias(z.real) // 3)
    direction = (size < 1 / limit).astype(size.dtype) - (size > limit).astype(size.dtype)
    return select(direction.eq(0), 1.0, select(direction > 0, 2.0**shift, as_expr(2.0**-shift, size))), direction


def _shift(x: Expr) -> int:
    return 2 * (3 * exponent_bias(x) // 8)


def sqrt(z: Expr) -> Expr:
    shift = _shift(z.real)
    scale, _ = _rescaling(z, shift)
    x, y = z.real * scale, z.imag * scale
    major = expr.sqrt((abs(x) + expr.sqrt(fma(x, x, y * y))) * 0.5) / expr.sqrt(scale)
    major = select(isinf(z.real), math.inf, major)
    minor = select(major.eq(0), 0.0, abs(z.imag) / (2 * major))
    root = from_parts(select(x < 0, minor, major), copysign(select(x < 0, major, minor), z.imag))
    return choose(isinf(z.imag), from_parts(abs(z.imag), z.imag), root)


def _log_size(z: Expr) -> Expr:
    """The logarithm of `abs(z)`. The square is summed with its rounding errors, which matter near the unit circle."""
    shift = _shift(z.real)
    scale, direction = _rescaling(z, shift)
    x, y = z.real * scale, z.imag * scale
    square, lost = two_sum(x * x, y * y)
    lost = lost + (fma(x, x, -(x * x)) + fma(y, y, -(y * y)))
    twice = exponential.log(square) + select(square > 0, lost / square, 0.0)
    return select(complexes.isinf(z), math.inf, fma(direction, -shift * _LN2, twice * 0.5))


def log(z: Expr) -> Expr:
    return from_parts(_log_size(z), arctan2(z.imag, z.real))


def _times(z: Expr, factor: float) -> Expr:
    return by_parts(lambda x: x * factor)(z)


def log2(z: Expr) -> Expr:
    return _times(log(z), 1 / _LN2)


def log10(z: Expr) -> Expr:
    return _times(log(z), 1 / math.log(10))


def log1p(z: Expr) -> Expr:
    return from_parts(exponential.log(hypot(z.real + 1, z.imag)), arctan2(z.imag, z.real + 1))


def _overflows(x: Expr) -> Expr:
    """Whether `exp(x)` is about to overflow, although its product with a sine might not."""
    return x > math.log(np.finfo(x.dtype).max) - 1


def _times_large_exp(factor: Expr, x: Expr, share: float = 1.0) -> Expr:
    root = exponential.exp(x * 0.25)
    return factor * root * root * root * (root * share)


def _turn(y: Expr) -> Expr:
    return from_parts(trigonometric.cos(y), trigonometric.sin(y))


def exp(z: Expr) -> Expr:
    x, y, size = z.real, z.imag, exponential.exp(z.real)
    usual = by_parts(lambda part: rarely(_overflows(x), _times_large_exp(part, x), part * size))(_turn(y))
    limit = from_parts(size, select(x < 0, copysign(0.0, y), math.nan))
    found = choose(isinf(x) & ~isfinite(y), limit, usual)
    return from_parts(found.real, select(y.eq(0), y, found.imag))


def exp2(z: Expr) -> Expr:
    return exp(_times(z, _LN2))


def expm1(z: Expr) -> Expr:
    turn, half_sine = _turn(z.imag), trigonometric.sin(z.imag * 0.5)
    real = exponential.expm1(z.real) * turn.real - 2 * half_sine * half_sine
    return from_parts(real, exponential.exp(z.real) * turn.imag)


def _hyperbolic(x: Expr, factor: Expr, is_odd: bool) -> Expr:
    """`factor` times the hyperbolic sine or cosine of `x`. A zero on either side wins over a NaN or an infinity."""
    sign = copysign(1.0, x) if is_odd else as_expr(1, x)
    usual = (exponential.sinh if is_odd else exponential.cosh)(x) * factor
    product = rarely(_overflows(abs(x)), _times_large_exp(factor * sign, abs(x), 0.5), usual)
    product = select(factor.eq(0), factor * sign, product)
    return select(x.eq(0) & isnan(factor), x, product) if is_odd else product


def _with_infinite_real_part(z: Expr, found: Expr) -> Expr:
    return from_parts(select(isinf(z.real) & ~isfinite(z.imag), math.inf, found.real), found.imag)


def sinh(z: Expr) -> Expr:
    x, turn = z.real, _turn(z.imag)
    return _with_infinite_real_part(z, from_parts(_hyperbolic(x, turn.real, True), _hyperbolic(x, turn.imag, False)))


def cosh(z: Expr) -> Expr:
    x, turn = z.real, _turn(z.imag)
    return _with_infinite_real_part(z, from_parts(_hyperbolic(x, turn.real, False), _hyperbolic(x, turn.imag, True)))


def tanh(z: Expr) -> Expr:
    x, y = z.real, z.imag
    tangent, sine = trigonometric.tan(y), exponential.sinh(x)
    secant2 = fma(tangent, tangent, 1.0)
    scale = fma(secant2 * sine, sine, 1.0)
    usual = from_parts(secant2 * expr.sqrt(fma(sine, sine, 1.0)) * sine / scale, tangent / scale)
    decay = exponential.exp(-abs(x))
    far = from_parts(copysign(1.0, x), select(isfinite(y), 4 * tangent / secant2 * decay * decay, copysign(0.0, y)))
    found = _rarely((abs(x) > mantissa_bits(x) * _LN2 / 2 + 1) & isfinite(y) | isinf(x), far, usual)
    return from_parts(select(x.eq(0), x, found.real), select(y.eq(0), y, found.imag))


def _rotated(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Gives `-i f(iz)`, which turns an odd circular function into the hyperbolic one, and back."""

    def rotated(z: Expr) -> Expr:
        found = function(from_parts(-z.imag, z.real))
        return from_parts(found.imag, -found.real)

    return rotated


def cos(z: Expr) -> Expr:
    return cosh(from_parts(-z.imag, z.real))


def _is_far(z: Expr) -> Expr:
    """Whether 1 is negligible beside `z`, or a part is NaN."""
    limit = 2.0 ** mantissa_bits(z.real)
    return ~((abs(z.real) < limit) & (abs(z.imag) < limit))


def _inverse_circular(z: Expr, is_sine: bool) -> Expr:
    x, y = z.real, z.imag
    below, above = sqrt(from_parts(1 - x, -y)), sqrt(from_parts(1 + x, y))
    if is_sine:
        angle = arctan2(x, below.real * above.real - below.imag * above.imag)
    else:
        angle = 2 * arctan2(below.real, above.real)
    height = exponential.arcsinh(abs(below.real * above.imag - below.imag * above.real))
    distance = select(x.eq(0), 1.0, abs(y))
    far = from_parts(arctan2(x, distance) if is_sine else arctan2(distance, x), _log_size(z) + _LN2)
    found = _rarely(_is_far(z), far, from_parts(angle, height))
    return from_parts(found.real, copysign(found.imag, y if is_sine else -y))


def arcsin(z: Expr) -> Expr:
    return _inverse_circular(z, True)


def arccos(z: Expr) -> Expr:
    return _inverse_circular(z, False)


def arccosh(z: Expr) -> Expr:
    found = arccos(z)
    return from_parts(abs(found.imag), copysign(found.real, z.imag))


def arctanh(z: Expr) -> Expr:
    x, y = abs(z.real), z.imag
    gap = fma(1 - x, 1 - x, y * y)
    near_pole = 0.5 * (_LN2 - exponential.log(abs(y)))
    real = rarely(gap < 2.0 ** (-3 * mantissa_bits(x)), near_pole, 0.25 * exponential.log1p(4 * x / gap))
    usual = from_parts(real, 0.5 * arctan2(2 * y, fma(-y, y, (1 - x) * (1 + x))))
    size = hypot(x * 0.5, y * 0.5)
    is_flat = isinf(size) | x.eq(0)
    right_angle = select(isnan(y) | isnan(size), math.nan, copysign(math.pi / 2, y))
    found = _rarely(_is_far(z), from_parts(select(is_flat, 0.0, x * 0.25 / size / size), right_angle), usual)
    return from_parts(copysign(found.real, z.real), found.imag)


sin, tan, arcsinh, arctan = map(_rotated, (sinh, tanh, arcsin, arctanh))


def _recovered_product(a: Expr, b: Expr) -> Expr:
    """C's product, in which an infinite factor gives an infinity where the plain formula gives only NaNs."""

    def plain(a: Expr, b: Expr) -> Expr:
        return from_parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)

    def direction(z: Expr) -> Expr:
        boxed = by_parts(lambda x: copysign(isinf(x).astype(x.dtype), x))(z)
        return choose(complexes.isinf(z), boxed, by_parts(lambda x: select(isnan(x), 0.0, x))(z))

    usual = plain(a, b)
    is_lost = isnan(usual.real) & isnan(usual.imag) & (complexes.isinf(a) | complexes.isinf(b))
    return _rarely(is_lost, _times(plain(direction(a), direction(b)), math.inf), usual)


def power(z: Expr, w: Expr) -> Expr:
    one, count = as_expr(1, z), abs(w.real).astype(np.int32)
    whole, square = one, z
    for bit in range(WHOLE_POWERS.bit_length()):
        # NumPy starts from 1, which turns an infinite part into NaN, but not for the first three powers.
        is_first = count.eq(1 << bit) & (w.real > 0) if bit < 2 else count.eq(-1)
        is_copy = (is_first | w.real.eq(3)) if not bit else is_first
        product = choose(is_copy, square, complexes.multiply(whole, square))
        whole, square = choose((count & (1 << bit)).ne(0), product, whole), complexes.multiply(square, square)
    whole = choose(w.real < 0, complexes.divide(one, whole), whole)
    is_whole = w.imag.eq(0) & (abs(w.real) < WHOLE_POWERS) & expr.rint(w.real).eq(w.real)
    found = _rarely(is_whole, whole, exp(_recovered_product(w, log(z))))
    of_zero = choose(w.real > 0, as_expr(0, z), as_expr(complex(math.nan, math.nan), z))
    return choose(complexes.is_zero(z) & ~complexes.is_zero(w), of_zero, found)
