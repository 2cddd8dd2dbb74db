"""The gamma and beta functions, their incomplete forms, and the inverses of the normal distribution."""

import math
from collections.abc import Callable
from typing import Any

import scipy.special

import fusedflow as ff
import fusedflow.numpy as np
from fusedflow_special._gamma import digamma, digamma_derivative, gammaln
from fusedflow_special._library import from_scipy, slope
from fusedflow_special._logistic import xlog1py, xlogy

_HIGHEST_ORDER = 16
_HALF_SQRT_PI, _SQRT_TAU = math.sqrt(math.pi) / 2, math.sqrt(math.tau)


def _rgamma_gradient(g: Any, y: Any, x: Any) -> Any:
    """At a pole of the gamma function `y * digamma(x)` is undefined, so the reflection formula is differentiated."""
    angle = math.pi * x
    reflected = gamma(1 - x) * (np.cos(angle) - digamma(1 - x) * np.sin(angle) / math.pi)
    return g * np.where((x <= 0) & (x == np.rint(x)), reflected, -y * digamma(x))


def _betaln_gradient(g: Any, _y: Any, a: Any, b: Any) -> Any:
    return g * (digamma(a) - digamma(a + b)), g * (digamma(b) - digamma(a + b))


gamma = from_scipy("gamma", lambda g, y, x: g * y * digamma(x))
rgamma = from_scipy("rgamma", _rgamma_gradient)
beta = from_scipy("beta", lambda g, y, a, b: _betaln_gradient(g * y, y, a, b))
betaln = from_scipy("betaln", _betaln_gradient)

erfcx = from_scipy("erfcx", lambda g, y, x: g * (2 * x * y - 1 / _HALF_SQRT_PI))
erfinv = from_scipy("erfinv", lambda g, y, x: g * _HALF_SQRT_PI * np.exp(y * y))
erfcinv = from_scipy("erfcinv", lambda g, y, x: -g * _HALF_SQRT_PI * np.exp(y * y))
ndtri = from_scipy("ndtri", lambda g, y, p: g * _SQRT_TAU * np.exp(0.5 * y * y))


def _by_shape(lower: Callable[[Any], Any], upper: Callable[[Any], Any], shape: Any) -> Any:
    """The derivative of the lower tail. The logarithm of the smaller tail is smooth, however far out it lies."""
    is_lower = lower(shape) < 0.5

    def tail(at: Any) -> Any:
        return np.where(is_lower, lower(at), upper(at))

    size = tail(shape)
    found = size * slope(lambda at: np.log(tail(at)), shape, np.minimum(shape, np.sqrt(shape)))
    return np.where(size < 1e-290, 0, np.where(is_lower, found, -found))


def _gammainc_gradient(g: Any, _y: Any, a: Any, x: Any) -> Any:
    by_a = _by_shape(lambda a: gammainc(a, x), lambda a: gammaincc(a, x), a.astype(float))
    return g * by_a, g * np.exp(xlogy(a - 1, x) - x - gammaln(a))


def _betainc_gradient(g: Any, _y: Any, a: Any, b: Any, x: Any) -> Any:
    by_a = _by_shape(lambda a: betainc(a, b, x), lambda a: betaincc(a, b, x), a.astype(float))
    by_b = _by_shape(lambda b: betainc(a, b, x), lambda b: betaincc(a, b, x), b.astype(float))
    return g * by_a, g * by_b, g * np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


gammainc = from_scipy("gammainc", _gammainc_gradient)
gammaincc = from_scipy("gammaincc", lambda g, *rest: _gammainc_gradient(-g, *rest))
betainc = from_scipy("betainc", _betainc_gradient)
betaincc = from_scipy("betaincc", lambda g, *rest: _betainc_gradient(-g, *rest))


@ff.composite_op(implements=scipy.special.polygamma)
def polygamma(n: int, x: Any) -> Any:
    """Derivative `n` of `digamma`. The order is one fixed integer."""
    if not 0 <= n <= _HIGHEST_ORDER or (x := np.asarray(x)).dtype.kind == "c":
        raise ff.errors.NotSupportedError(f"polygamma compiles for real values, and orders up to {_HIGHEST_ORDER}")
    return np.asarray(digamma_derivative(x.astype(float), n=range(n + 1)[n]) if n else digamma(x).astype(float))
