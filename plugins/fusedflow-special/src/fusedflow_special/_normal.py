"""The error function and the normal distribution."""

import math
from typing import Any

import numpy as np
import scipy.special

import fusedflow as ff
from fusedflow_special._coefficients import ERF, ERFCX
from fusedflow_special._polynomials import polynomial

_SQRT_HALF = math.sqrt(0.5)
_ERF_SLOPE, _PEAK_DENSITY = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)


def _erfcx(size: float) -> float:
    """Returns `exp(size**2) * erfc(size)`, for `size >= 0`."""
    return polynomial(ERFCX, 1 - 8 / (size + 4)) * 0.5 / (size + 0.5)


def _times_gaussian(factor: float, size: float, rate: float) -> float:
    """Returns `factor * exp(-rate * size**2)`. The square is split, since `exp` would magnify its rounding error."""
    size = min(size, 40.0)  # Beyond this the result underflows to zero.
    coarse = math.floor(64 * size) / 64
    return factor * math.exp(rate * (coarse - size) * (coarse + size)) * math.exp(-rate * coarse * coarse)


def _tail(size: float) -> float:
    return _times_gaussian(0.5 * _erfcx(size * _SQRT_HALF), size, 0.5)


@ff.elementwise_op(implements=scipy.special.erf, gradient=lambda g, y, x: g * (_ERF_SLOPE * np.exp(-x * x)))
def erf(x: float) -> float:
    """The error function."""
    size = abs(x)
    near, far = size + size * polynomial(ERF, x * x), 1 - _erfcx(size) * math.exp(-x * x)
    return math.copysign(near if size < 1 else far, x)


@ff.elementwise_op(implements=scipy.special.erfc, gradient=lambda g, y, x: g * (-_ERF_SLOPE * np.exp(-x * x)))
def erfc(x: float) -> float:
    """The complementary error function, `1 - erf(x)`."""
    tail = _times_gaussian(_erfcx(abs(x)), abs(x), 1)
    return 1 - (x + x * polynomial(ERF, x * x)) if abs(x) < 0.5 else 2 - tail if x < 0 else tail


@ff.elementwise_op(implements=scipy.special.ndtr, gradient=lambda g, y, x: g * (_PEAK_DENSITY * np.exp(-0.5 * x * x)))
def ndtr(x: float) -> float:
    """The cumulative distribution function of the standard normal."""
    scaled, tail = x * _SQRT_HALF, _tail(abs(x))
    if abs(x) < 0.7:
        return 0.5 + 0.5 * (scaled + scaled * polynomial(ERF, scaled * scaled))
    return tail if x < 0 else 1 - tail


@ff.elementwise_op(implements=scipy.special.log_ndtr, gradient=lambda g, y, x: g * _hazard(x))
def log_ndtr(x: float) -> float:
    """The logarithm of `ndtr(x)`, accurate in both tails."""
    scaled_tail = 0.5 * _erfcx(abs(x) * _SQRT_HALF)
    if x < 0:
        return math.log(scaled_tail) - 0.5 * x * x
    return math.log1p(-_times_gaussian(scaled_tail, x, 0.5))


def _hazard_gradient(g: Any, y: Any, x: Any) -> Any:
    """For very negative `x`, the sum `x + y` cancels, so it is taken from Laplace's continued fraction."""
    fraction = -x
    for depth in range(30, 1, -1):
        fraction = depth / fraction - x
    return -g * y * np.where(x < -5, 1 / fraction, x + y)


@ff.elementwise_op(gradient=_hazard_gradient, name="log_ndtr_slope")
def _hazard(x: float) -> float:
    """Returns the density over `ndtr`. Both underflow for very negative `x`, so their common factor is left out."""
    scaled_tail, gaussian = 0.5 * _erfcx(abs(x) * _SQRT_HALF), math.exp(-0.5 * x * x)
    return _PEAK_DENSITY / scaled_tail if x < 0 else _PEAK_DENSITY * gaussian / (1 - scaled_tail * gaussian)
