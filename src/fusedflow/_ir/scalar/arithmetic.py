"""NumPy's arithmetic where it differs from a processor's: NaN ordering, flooring, shifts, integer powers."""

import math

import numpy as np

from fusedflow._ir.scalar.expr import (
    BOOL,
    Expr,
    Failure,
    as_expr,
    copysign,
    floor,
    fma,
    libm,
    literal,
    literal_value,
    predicate,
    rarely,
    require,
    routine,
    select,
    trunc,
    unsigned_gcd,
)
from fusedflow.errors import InvalidArgumentError


def add(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype == BOOL else a + b


def multiply(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype == BOOL else a * b


def isnan(x: Expr) -> Expr:
    return x.ne(x)


def isinf(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if x.is_float else literal(False, BOOL)


def isfinite(x: Expr) -> Expr:
    return abs(x) < math.inf if x.is_float else literal(True, BOOL)


def signbit(x: Expr) -> Expr:
    return x.view(f"i{x.dtype.itemsize}") < 0


def at_most(x: Expr, limit: Expr | float) -> Expr:
    """The minimum, which is NaN only if `x` is. It is one instruction on most processors."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: Expr | float) -> Expr:
    return select(x < limit, limit, x)


@routine
def maximum(a: Expr, b: Expr) -> Expr:
    """The comparison comes last. LLVM would join it to a later test for NaN, as a branch that scalars mispredict."""
    return at_least(select(isnan(a), a, b), a)


@routine
def minimum(a: Expr, b: Expr) -> Expr:
    return at_most(select(isnan(a), a, b), a)


@predicate
def exceeds(new: Expr, held: Expr) -> Expr:
    """The order that `argmax` uses, in which NaN is greater than any number."""
    return ~(new <= held) & ~isnan(held)


@predicate
def undercuts(new: Expr, held: Expr) -> Expr:
    """The order that `argmin` uses, in which NaN is less than any number."""
    return ~(new >= held) & ~isnan(held)


#: Kernels keep Python's ints within this magnitude, so adding two of them, or a small constant for years, cannot wrap.
PYTHON_INT_LIMIT = 2**62


class WideIntError(OverflowError):
    """A kernel cannot hold an int that Python could."""


INT_OVERFLOW = Failure(WideIntError, "the number does not fit a 64-bit integer")


@predicate
def fits_python_int(x: Expr) -> Expr:
    return x + PYTHON_INT_LIMIT >= 0


#: A number that may be an int or a float is held as a float, beside a tag that has this bit if it is one.
FLOAT_TAG = 2
INEXACT_INT = Failure(WideIntError, "the integer is too large for a float to hold")


@predicate
def is_held_exactly(x: Expr, tag: Expr) -> Expr:
    return (tag & FLOAT_TAG).ne(0) | (abs(x) < 2.0**53)


def fmax(a: Expr, b: Expr) -> Expr:
    return at_least(select(isnan(a), b, a), b)


def fmin(a: Expr, b: Expr) -> Expr:
    return at_most(select(isnan(a), b, a), b)


def sign(x: Expr) -> Expr:
    unit = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return select(isnan(x), x, unit)


def heaviside(x: Expr, at_zero: Expr) -> Expr:
    return select(x.eq(0), at_zero, select(isnan(x), x, (x > 0).astype(x.dtype)))


def two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Returns the rounded sum and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


@routine
def lost_in_sum(a: Expr, b: Expr) -> Expr:
    """The rounding error of `a + b`, or zero if the sum is not finite."""
    lost = two_sum(a, b)[1]
    return select(isfinite(lost), lost, 0.0)


def _quotient_by_floats(a: Expr, b: Expr) -> Expr:
    """Divides integers as floats. That is exact for up to 32 bits and, unlike integer division, it vectorizes."""
    return (a.astype(np.float64) / b.astype(np.float64)).astype(a.dtype)


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    """C's integer quotient, but 0 for a zero divisor, and wrapping where C would trap."""
    minus_one = b.eq(-1) if b.dtype.kind == "i" else literal(False, BOOL)
    divisor = select(b.eq(0) | minus_one, 1, b)
    if a.dtype.itemsize <= 4:
        quotient = _quotient_by_floats(a, divisor)
    else:
        narrow = a.astype(np.int32), divisor.astype(np.int32)
        is_wide = narrow[0].astype(a.dtype).ne(a) | narrow[1].astype(a.dtype).ne(divisor)
        if a.dtype.kind == "u":
            is_wide = is_wide | ((narrow[0] | narrow[1]) < 0)
        quotient = rarely(is_wide, a / divisor, _quotient_by_floats(*narrow).astype(a.dtype))
    return select(b.eq(0), 0, select(minus_one, -a, quotient))


@routine
def fmod(a: Expr, b: Expr) -> Expr:
    if not a.is_float:
        return select(b.eq(0), 0, a - _truncated_quotient(a, b) * b)
    size, step = abs(a), abs(b)
    quotient = trunc(size / step)
    # The rounded quotient is right or one too large, and either remainder is exact.
    rest = fma(-quotient, step, size)
    rest = select(rest < 0, rest + step, rest)
    ordinary = (quotient < 2.0 ** np.finfo(a.dtype).nmant) & (step < math.inf)
    return rarely(~ordinary, libm("fmod", a, b), copysign(rest, a))


def gcd(a: Expr, b: Expr) -> Expr:
    return unsigned_gcd(abs(a).bits, abs(b).bits).astype(a.dtype)


def lcm(a: Expr, b: Expr) -> Expr:
    divisor = unsigned_gcd(size := abs(a).bits, other := abs(b).bits)
    return (size / select(divisor.eq(0), 1, divisor) * other).astype(a.dtype)


def _rounded_wrong_way(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & (divisor < 0).ne(rest < 0)


@routine
def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    floored = select(_rounded_wrong_way(rest, b), rest + b, rest)
    return select(rest.eq(0), copysign(0.0, b), floored) if a.is_float else floored


@routine
def floor_divide(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    step_down = _rounded_wrong_way(rest, b).astype(a.dtype)
    if not a.is_float:
        return _truncated_quotient(a, b) - step_down
    nearly = (a - rest) / b - step_down
    whole = floor(nearly)
    whole = select(nearly - whole > 0.5, whole + 1, whole)
    return select(b.eq(0), a / b, select(nearly.eq(0), copysign(0.0, a / b), whole))


def by_constant(name: str, a: Expr, b: Expr) -> Expr:
    """`floor_divide` or `remainder` of an integer by a positive literal, which LLVM turns into a multiplication."""
    if (divisor := int(literal_value(b))).bit_count() == 1:
        return a >> (divisor.bit_length() - 1) if name == "floor_divide" else a & (divisor - 1)
    rest = a - a / b * b
    return a / b - (rest < 0).astype(a.dtype) if name == "floor_divide" else select(rest < 0, rest + b, rest)


def left_shift(x: Expr, count: Expr) -> Expr:
    width = 8 * x.dtype.itemsize
    return select(count.bits < width, x << (count & (width - 1)), 0)


def right_shift(x: Expr, count: Expr) -> Expr:
    width = 8 * x.dtype.itemsize
    all_out = x >> (width - 1) if x.dtype.kind == "i" else as_expr(0, x)
    return select(count.bits < width, x >> (count & (width - 1)), all_out)


NEGATIVE_POWER = Failure(InvalidArgumentError, "Integers to negative integer powers are not allowed.")
_COMMON_EXPONENT_BITS = 6


def integer_power(base: Expr, exponent: Expr) -> Expr:
    return require(exponent >= 0, _wrapping_power(base, exponent), NEGATIVE_POWER)


@routine
def _wrapping_power(base: Expr, exponent: Expr) -> Expr:
    result = common = as_expr(1, base)
    for bit in range(8 * base.dtype.itemsize):
        if bit == _COMMON_EXPONENT_BITS:
            common = result
        result = select(((exponent >> bit) & 1).ne(0), result * base, result)
        base = base * base
    return rarely((exponent.bits >> _COMMON_EXPONENT_BITS).ne(0), result, common)
