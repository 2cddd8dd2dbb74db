"""Complex arithmetic and comparisons, over the real and imaginary parts, rounded as NumPy rounds them."""

import math
from collections.abc import Callable

from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import Expr, as_expr, copysign, from_parts, multiply_add, select
from fusedflow._ir.scalar.floats import hypot


def by_parts(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Applies a real function to the real parts of its operands, and to their imaginary parts."""
    return lambda *zs: from_parts(function(*(z.real for z in zs)), function(*(z.imag for z in zs)))


def choose(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return by_parts(lambda a, b: select(condition, a, b))(if_true, if_false)


def conjugate(z: Expr) -> Expr:
    return from_parts(z.real, -z.imag)


def multiply(a: Expr, b: Expr) -> Expr:
    """NumPy's vector loops fuse one of the two products of each part."""
    return from_parts(multiply_add(a.real, b.real, -(a.imag * b.imag)), multiply_add(a.real, b.imag, a.imag * b.real))


def divide(a: Expr, b: Expr) -> Expr:
    """Smith's algorithm, which does not square the divisor."""
    is_flat = abs(b.real) >= abs(b.imag)
    large, small = select(is_flat, b.real, b.imag), select(is_flat, b.imag, b.real)
    ratio = select(is_flat & large.eq(0), 0.0, small / large)
    scale = 1 / select(is_flat & large.eq(0), 0.0, large + small * ratio)
    real = select(is_flat, a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = select(is_flat, a.imag - a.real * ratio, a.imag * ratio - a.real)
    return by_parts(lambda x, own: select(is_flat & large.eq(0), own, x) * scale)(from_parts(real, imag), a)


def reciprocal(z: Expr) -> Expr:
    is_flat = abs(z.imag) <= abs(z.real)
    large, small = select(is_flat, z.real, z.imag), select(is_flat, z.imag, z.real)
    ratio = small / large
    scale = large + small * ratio
    return from_parts(select(is_flat, 1.0, ratio) / scale, -select(is_flat, ratio, 1.0) / scale)


def whole_power(z: Expr, exponent: int) -> Expr:
    """A power by repeated squaring."""
    if exponent in (1, 2, 3):
        result = z if exponent == 1 else multiply(z, whole_power(z, exponent - 1))
    else:
        result, square = as_expr(1, z), z
        for bit in range(abs(exponent).bit_length()):
            square = multiply(square, square) if bit else square
            result = multiply(result, square) if abs(exponent) >> bit & 1 else result
        result = divide(as_expr(1, z), result) if exponent < 0 else result
    return choose(is_zero(z), as_expr(0 if exponent > 0 else complex(math.nan, math.nan), z), result)


def absolute(z: Expr) -> Expr:
    return hypot(z.real, z.imag)


def sign(z: Expr) -> Expr:
    size = absolute(z)
    is_flat = arithmetic.isinf(z.real)
    axis = from_parts(select(is_flat, copysign(1.0, z.real), 0.0), select(is_flat, 0.0, copysign(1.0, z.imag)))
    far = choose(is_flat & arithmetic.isinf(z.imag), as_expr(complex(math.nan, math.nan), z), axis)
    return choose(arithmetic.isinf(size), far, by_parts(lambda x: select(size.eq(0), 0.0, x / size))(z))


def is_zero(z: Expr) -> Expr:
    return z.real.eq(0) & z.imag.eq(0)


def isnan(z: Expr) -> Expr:
    return arithmetic.isnan(z.real) | arithmetic.isnan(z.imag)


def isinf(z: Expr) -> Expr:
    return arithmetic.isinf(z.real) | arithmetic.isinf(z.imag)


def isfinite(z: Expr) -> Expr:
    return arithmetic.isfinite(z.real) & arithmetic.isfinite(z.imag)


def equal(a: Expr, b: Expr) -> Expr:
    return a.real.eq(b.real) & a.imag.eq(b.imag)


def less(a: Expr, b: Expr) -> Expr:
    """The order is lexicographic, and a number with a NaN in either part has no place in it."""
    return (a.real < b.real) & a.imag.eq(a.imag) & b.imag.eq(b.imag) | a.real.eq(b.real) & (a.imag < b.imag)


def less_equal(a: Expr, b: Expr) -> Expr:
    return less(a, b) | equal(a, b)


def exceeds(new: Expr, held: Expr) -> Expr:
    return ~less_equal(new, held) & ~isnan(held)


def undercuts(new: Expr, held: Expr) -> Expr:
    return ~less_equal(held, new) & ~isnan(held)
