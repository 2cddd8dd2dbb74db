"""The logistic function and its relatives, and the terms of an entropy."""

import math
from typing import Any

import numpy as np
import scipy.special

import fusedflow as ff
from fusedflow_special._library import from_scipy


# y * (1 - y) would be zero wherever y rounds to 1.
@ff.elementwise_op(implements=scipy.special.expit, gradient=lambda g, y, x: g * (y * expit(-x)))
def expit(x: float) -> float:
    """The logistic sigmoid, `1 / (1 + exp(-x))`."""
    small = math.exp(-abs(x))
    return (1 if x > 0 else small) / (1 + small)


@ff.elementwise_op(implements=scipy.special.log_expit, gradient=lambda g, y, x: g * expit(-x))
def log_expit(x: float) -> float:
    """The logarithm of `expit(x)`, computed without overflow."""
    return min(x, -0.0) - math.log1p(math.exp(-abs(x)))


@ff.elementwise_op(implements=scipy.special.logit, gradient=lambda g, y, p: g / (p * (1 - p)))
def logit(p: float) -> float:
    """The inverse of `expit`, `log(p / (1 - p))`."""
    return math.log(p / (1 - p)) if p < 0.25 else math.log1p((2 * p - 1) / (1 - p))


def _ratio(x: Any, y: Any) -> Any:
    """Returns `x / y`, but 0 where both are 0: a term with zero weight is constant, even at the logarithm's pole."""
    return np.where((x == 0) & (y == 0), 0, x / y)


@ff.elementwise_op(implements=scipy.special.xlogy, gradient=lambda g, _, x, y: (g * np.log(y), g * _ratio(x, y)))
def xlogy(x: float, y: float) -> float:
    """`x * log(y)`, which is 0 where `x` is 0 unless `y` is NaN."""
    return 0.0 if x == 0 and not math.isnan(y) else x * math.log(y)


@ff.elementwise_op(
    implements=scipy.special.xlog1py, gradient=lambda g, _, x, y: (g * np.log1p(y), g * _ratio(x, 1 + y))
)
def xlog1py(x: float, y: float) -> float:
    """`x * log1p(y)`, which is 0 where `x` is 0 unless `y` is NaN."""
    return 0.0 if x == 0 and not math.isnan(y) else x * math.log1p(y)


@ff.elementwise_op(implements=scipy.special.entr, gradient=lambda g, y, x: -g * (1 + np.log(x)))
def entr(x: float) -> float:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below it."""
    return 0.0 if x == 0 else -math.inf if x < 0 else -x * math.log(x)


rel_entr = from_scipy("rel_entr", lambda g, _, x, y: (g * (1 + np.log(x / y)), -g * _ratio(x, y)))
kl_div = from_scipy("kl_div", lambda g, _, x, y: (g * np.log(x / y), g * (1 - _ratio(x, y))))
