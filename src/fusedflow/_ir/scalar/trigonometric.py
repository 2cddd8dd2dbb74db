"""Trigonometric functions and their inverses."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from fusedflow._ir.scalar.arithmetic import at_least, at_most, isinf, signbit
from fusedflow._ir.scalar.coefficients import CONSTANTS
from fusedflow._ir.scalar.expr import Expr, as_expr, copysign, fma, libm, multiply_add, rarely, routine, select, sqrt
from fusedflow._ir.scalar.floats import polynomial, rounding_shift, split_constant

# Below these limits, pi/2 as a sum of three floats reduces every argument accurately, even those near its multiples.
_REDUCIBLE = {np.dtype(np.float32): 2.0**17, np.dtype(np.float64): 2.0**36}


# Enough bits of 2/pi to reduce the largest float32.
_INVERSE_BITS = 224
_INVERSE_HALF_PI = int(2**_INVERSE_BITS / Fraction(CONSTANTS["half_pi"]))


def _quarter_turns(size: Expr) -> tuple[Expr, Expr]:
    """Splits `size` into `n * pi/2 + r`. Returns an integer whose low bits are `n`, and `r`."""
    shifted = multiply_add(size, 2 / math.pi, rounding_shift(size))
    n, rest = shifted - rounding_shift(size), size
    for piece in split_constant("half_pi", size, 3):
        rest = fma(n, -piece, rest)
    return shifted.bits, rest


def _bits_of_inverse(start: Expr) -> Expr:
    """Returns 64 bits of 2/pi, starting `start` bits above the lowest that is stored."""

    def word(first: int) -> Expr:
        low, middle, high = (as_expr(_INVERSE_HALF_PI >> 64 * (first + at) & (2**64 - 1), start) for at in range(3))
        return select(start < 64, low, select(start < 128, middle, high))

    within = start & 63
    return word(0) >> within | (word(1) << 1) << (63 - within)


def _many_quarter_turns(size: Expr) -> tuple[Expr, Expr]:
    """`_quarter_turns` for a huge float32 (Payne and Hanek). It uses integers, so that a GPU needs no float64."""
    bits = size.bits.astype(np.uint64)
    mantissa = bits & (2**23 - 1) | 2**23
    # The product of 2/pi and the float's power of two is needed to only 2 integer bits and 94 fraction bits.
    start = (_INVERSE_BITS - 94 + 150) - (bits >> 23)
    turns = mantissa * _bits_of_inverse(start + 32) + (mantissa * (_bits_of_inverse(start) & (2**32 - 1)) >> 32)
    fraction = (turns << 2).view(np.int64) >> 2
    coarse = fraction.astype(size.dtype)
    fine = (fraction - coarse.astype(np.int64)).astype(size.dtype)
    high, low = split_constant("half_pi", size, 2)
    rest = fma(coarse, high, fma(fine, high, coarse * low)) * 2.0**-62
    return ((turns + 2**61) >> 62).astype(np.uint32), rest + (size - size)  # Infinity gives NaN.


def _circular(name: str, x: Expr, finish: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
    """Reduces `abs(x)` to quarter turns and a remainder, and returns `finish(turns, sine, cosine)` for those."""

    def reduced(turns: Expr, rest: Expr) -> Expr:
        square = rest * rest
        sine = multiply_add(rest * square, polynomial("sin", square), rest)
        return finish(turns, sine, multiply_add(multiply_add(polynomial("cos", square), square, -0.5), square, 1.0))

    size = abs(x)
    of_huge = reduced(*_many_quarter_turns(size)) if x.dtype == np.float32 else libm(name, x)
    return rarely(size > _REDUCIBLE[x.dtype], of_huge, reduced(*_quarter_turns(size)))


def _bit_as_sign(bits: Expr, bit: int, model: Expr) -> Expr:
    """Returns a float whose sign is the given bit. Its other bits are unspecified."""
    return (bits << (8 * bits.dtype.itemsize - 1 - bit)).view(model.dtype)


def _flipped(x: Expr, by: Expr) -> Expr:
    return (x.bits ^ (by.bits & as_expr(-0.0, x).bits)).view(x.dtype)


def _sine_of_turns(turns: Expr, sine: Expr, cosine: Expr) -> Expr:
    return _flipped(select(signbit(_bit_as_sign(turns, 0, sine)), cosine, sine), _bit_as_sign(turns, 1, sine))


@routine
def sin(x: Expr) -> Expr:
    return _circular("sin", x, lambda turns, sine, cosine: _flipped(_sine_of_turns(turns, sine, cosine), x))


@routine
def cos(x: Expr) -> Expr:
    return _circular("cos", x, lambda turns, sine, cosine: _sine_of_turns(turns + 1, sine, cosine))


@routine
def tan(x: Expr) -> Expr:
    def quotient(turns: Expr, sine: Expr, cosine: Expr) -> Expr:
        odd = signbit(_bit_as_sign(turns, 0, x))
        return _flipped(select(odd, -cosine, sine) / select(odd, sine, cosine), x)

    return _circular("tan", x, quotient)


def _half_angle(x: Expr) -> tuple[Expr, Expr]:
    """Returns whether |x| > 1/2, and an angle: arccos(|x|) / 2 if so, and otherwise arcsin(|x|)."""
    size = abs(x)
    steep = size > 0.5
    square = select(steep, fma(size, -0.5, 0.5), x * x)
    root = select(steep, sqrt(square), size)
    return steep, multiply_add(root * square, polynomial("arcsin", square), root)


def _subtracted_from(quarter_turns: int, angle: Expr) -> Expr:
    high, low = split_constant("half_pi", angle, 2)
    return quarter_turns * high - (angle - quarter_turns * low)


@routine
def arcsin(x: Expr) -> Expr:
    steep, angle = _half_angle(x)
    high, low = split_constant("half_pi", x, 2)
    return copysign(select(steep, high - fma(angle, 2.0, -low), angle), x)


@routine
def arccos(x: Expr) -> Expr:
    steep, angle = _half_angle(x)
    twice = angle + angle
    return select(steep, select(x < 0, _subtracted_from(2, twice), twice), _subtracted_from(1, copysign(angle, x)))


def _first_quadrant(steep: Expr, ratio: Expr) -> Expr:
    """Returns the angle whose tangent, or cotangent if `steep`, is `ratio`, which is at most 1."""
    square = ratio * ratio
    angle = multiply_add(ratio * square, polynomial("arctan", square), ratio)
    return select(steep, _subtracted_from(1, angle), angle)


@routine
def arctan(x: Expr) -> Expr:
    size = abs(x)
    return copysign(_first_quadrant(size > 1, select(size > 1, 1 / size, size)), x)


@routine
def arctan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    small, large = at_most(rise, run), at_least(run, rise)
    ratio = select(small.eq(large), select(isinf(small), 1.0, (small > 0).astype(x.dtype)), small / large)
    angle = _first_quadrant(rise > run, ratio)
    return copysign(select(signbit(x), _subtracted_from(2, angle), angle), y)
