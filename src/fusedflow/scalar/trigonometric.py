"""Circular functions and their inverses."""

import math

import numpy as np

from fusedflow.scalar.arithmetic import at_least, at_most, isinf, signbit
from fusedflow.scalar.expr import Expr, copysign, fma, libm, like, rarely, routine, select, sqrt
from fusedflow.scalar.floats import pieces, polynomial, rounding_shift

# Three pieces of pi/2 reduce any smaller argument with room to spare, even the floats nearest a multiple of it.
_REDUCIBLE = {np.dtype(np.float32): 2.0**17, np.dtype(np.float64): 2.0**36}


def _quarter_turns(size: Expr) -> tuple[Expr, Expr, Expr]:
    """For `size = n * pi/2 + r`: an integer whose low bits are `n`, sin(r) and cos(r)."""
    shifted = fma(size, 2 / math.pi, rounding_shift(size))
    n, rest = shifted - rounding_shift(size), size
    for piece in pieces("half_pi", size, 3):
        rest = fma(n, -piece, rest)
    square = rest * rest
    sine = fma(rest * square, polynomial("sin", square), rest)
    cosine = fma(fma(polynomial("cos", square), square, -0.5), square, 1.0)
    return shifted.bits, sine, cosine


def _bit_as_sign(bits: Expr, bit: int, model: Expr) -> Expr:
    """A float whose sign is the given bit. Its other bits mean nothing."""
    return (bits << (8 * bits.dtype.itemsize - 1 - bit)).view(model.dtype)


def _flipped(x: Expr, by: Expr) -> Expr:
    return (x.bits ^ (by.bits & like(-0.0, x).bits)).view(x.dtype)


def _sine_of_turns(turns: Expr, sine: Expr, cosine: Expr) -> Expr:
    return _flipped(select(signbit(_bit_as_sign(turns, 0, sine)), cosine, sine), _bit_as_sign(turns, 1, sine))


def _unless_huge(name: str, x: Expr, result: Expr) -> Expr:
    return rarely(abs(x) > _REDUCIBLE[x.dtype], libm(name, x), result)


@routine
def sin(x: Expr) -> Expr:
    return _unless_huge("sin", x, _flipped(_sine_of_turns(*_quarter_turns(abs(x))), x))


@routine
def cos(x: Expr) -> Expr:
    turns, sine, cosine = _quarter_turns(abs(x))
    return _unless_huge("cos", x, _sine_of_turns(turns + 1, sine, cosine))


@routine
def tan(x: Expr) -> Expr:
    turns, sine, cosine = _quarter_turns(abs(x))
    odd = signbit(_bit_as_sign(turns, 0, x))
    return _unless_huge("tan", x, _flipped(select(odd, -cosine, sine) / select(odd, sine, cosine), x))


def _half_angle(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| > 1/2, and then arccos(|x|) / 2; otherwise arcsin(|x|)."""
    size = abs(x)
    steep = size > 0.5
    square = select(steep, fma(size, -0.5, 0.5), x * x)
    root = select(steep, sqrt(square), size)
    return steep, fma(root * square, polynomial("arcsin", square), root)


def _subtracted_from(quarter_turns: int, angle: Expr) -> Expr:
    high, low = pieces("half_pi", angle, 2)
    return quarter_turns * high - (angle - quarter_turns * low)


@routine
def arcsin(x: Expr) -> Expr:
    steep, angle = _half_angle(x)
    high, low = pieces("half_pi", x, 2)
    return copysign(select(steep, high - fma(angle, 2.0, -low), angle), x)


@routine
def arccos(x: Expr) -> Expr:
    steep, angle = _half_angle(x)
    twice = angle + angle
    return select(steep, select(x < 0, _subtracted_from(2, twice), twice), _subtracted_from(1, copysign(angle, x)))


def _first_quadrant(steep: Expr, ratio: Expr) -> Expr:
    """The angle whose tangent, or cotangent if it is `steep`, is `ratio`, at most 1."""
    square = ratio * ratio
    angle = fma(ratio * square, polynomial("arctan", square), ratio)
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
