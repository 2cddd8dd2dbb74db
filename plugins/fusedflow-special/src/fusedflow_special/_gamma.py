"""The logarithm of the gamma function, and its derivatives.

Below `_LARGE`, the recurrence reduces an argument to [1, 2), where a polynomial has the function's roots factored out.
Above it, Stirling's series is exact to rounding. Negative arguments use the reflection formula.
"""

import math

import scipy.special

import fusedflow as ff
from fusedflow_special._coefficients import BERNOULLI, DIGAMMA, DIGAMMA_ROOT, LOG_GAMMA
from fusedflow_special._polynomials import polynomial

_LARGE = 10


def _stirling(n: int, inverse: float) -> float:
    """Sums the Bernoulli terms of the series for derivative `n` of digamma, divided by `inverse**(n + 2)`."""
    terms = [b * math.factorial(2 * k + n - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)]
    return polynomial(terms[::-1], inverse * inverse)


def _angle(x: float) -> float:
    """Returns `pi * x` reduced to [-pi/2, pi/2]. The integer part of `x` is removed first, which is exact."""
    return math.pi * (x - round(x))


def _log_gamma(x: float) -> float:
    fraction, product = x - math.floor(x), 1.0
    for step in range(1, _LARGE - 1):
        product *= max(x - step, 1.0)
    log = math.log(product if 1 <= x < _LARGE else x)
    if x >= _LARGE:
        return (x - 0.5) * (log - 1) + (0.5 * math.log(2 * math.pi) - 0.5 + _stirling(-1, 1 / x) / x)
    return fraction * (fraction - 1) * polynomial(LOG_GAMMA, fraction - 0.5) + (-log if x < 1 else log)


@ff.elementwise_op(implements=scipy.special.gammaln, gradient=lambda g, y, x: g * digamma(x))
def gammaln(x: float) -> float:
    """The logarithm of the absolute value of the gamma function."""
    of_size = _log_gamma(abs(x))
    if math.isinf(x) or x >= 0:
        return x if x == -math.inf else of_size
    if x > -1e-17:  # The product below could underflow.
        return of_size
    return math.inf if x == round(x) else -math.log(abs(x * math.sin(_angle(x))) / math.pi) - of_size


def _plus_reciprocal(numerator: float, denominator: float, x: float) -> tuple[float, float]:
    """Adds `1 / x` to a fraction if `x >= 1`. Keeping a common denominator leaves one division for the whole sum."""
    return (numerator * x + denominator, denominator * x) if x >= 1 else (numerator, denominator)


def _digamma(x: float) -> float:
    fraction = from_root = x - math.floor(x)
    for piece in DIGAMMA_ROOT:
        from_root -= piece
    numerator, denominator = (-1.0, x) if x < 1 else (0.0, 1.0)
    for step in range(1, _LARGE - 1):
        numerator, denominator = _plus_reciprocal(numerator, denominator, x - step)
    if x >= _LARGE:
        inverse = 1 / x
        return math.log(x) - inverse * (0.5 + inverse * _stirling(0, inverse))
    return from_root * polynomial(DIGAMMA, fraction - 0.5) + numerator / denominator


def _nonnegative(x: float) -> float:
    return 1 - x if x < 0 else x


@ff.elementwise_op(implements=scipy.special.digamma, gradient=lambda g, y, x: g * digamma_derivative(x, n=1))
def digamma(x: float) -> float:
    """The derivative of `gammaln`."""
    value = _digamma(_nonnegative(x))
    if x < 0:
        return math.nan if x == round(x) else value - math.pi / math.tan(_angle(x))
    return value


def _cotangent_derivative(n: int) -> list[float]:
    """Returns derivative `n` of `pi * cot(pi * x)`, as the coefficients of a polynomial in the cotangent."""
    rising = [0.0, math.pi]
    for _ in range(n):
        slope = [-math.pi * power * coefficient for power, coefficient in enumerate(rising)][1:]
        rising = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return rising[::-1]


@ff.elementwise_op(gradient=lambda g, y, x, *, n: g * digamma_derivative(x, n=n + 1))
def digamma_derivative(x: float, *, n: int) -> float:
    """Returns derivative `n >= 1` of digamma: the first terms of its sum, plus the asymptotic series for the rest."""
    start, steps = _nonnegative(x), _LARGE + n
    inverse = 1 / (start + steps)
    series = math.factorial(n - 1) + inverse * (math.factorial(n) / 2 + inverse * _stirling(n, inverse))
    size = math.prod([inverse] * n) * series
    for step in reversed(range(steps)):
        size += math.factorial(n) * math.prod([1 / (start + step)] * (n + 1))
    if x < 0:
        return -size - polynomial(_cotangent_derivative(n), 1 / math.tan(_angle(x)))
    return size if n % 2 else -size
