"""Bessel functions of real order and argument. Their derivatives by the argument follow from recurrences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow_special._library import from_scipy, slope

OPS: dict[str, Any] = {}


def _of_any_order(name: str, below: float, above: float, scaling: Callable[[Any], Any]) -> None:
    """The derivative weighs the orders below and above, and adds that of the exponential that scales the function."""

    def gradient(g: Any, y: Any, order: Any, x: Any) -> Any:
        by_x = below * op(order - 1, x) + above * op(order + 1, x) + scaling(x) * y
        return g * slope(lambda order: op(order, x), order, 1.0), g * by_x

    op = OPS[name] = from_scipy(name, gradient)


_of_any_order("jv", 0.5, -0.5, lambda x: 0)
_of_any_order("yv", 0.5, -0.5, lambda x: 0)
_of_any_order("iv", 0.5, 0.5, lambda x: 0)
_of_any_order("kv", -0.5, -0.5, lambda x: 0)
_of_any_order("ive", 0.5, 0.5, lambda x: -np.sign(x))
_of_any_order("kve", -0.5, -0.5, lambda x: 1)

_DERIVATIVES: dict[str, Callable[[Any, Any], Any]] = {
    "j0": lambda y, x: -OPS["j1"](x),
    "j1": lambda y, x: (OPS["j0"](x) - OPS["jv"](2.0, x)) / 2,
    "y0": lambda y, x: -OPS["y1"](x),
    "y1": lambda y, x: OPS["y0"](x) - y / x,
    "i0": lambda y, x: OPS["i1"](x),
    "i1": lambda y, x: (OPS["i0"](x) + OPS["iv"](2.0, x)) / 2,
    "i0e": lambda y, x: OPS["i1e"](x) - np.sign(x) * y,
    "i1e": lambda y, x: (OPS["i0e"](x) + OPS["ive"](2.0, x)) / 2 - np.sign(x) * y,
    "k0": lambda y, x: -OPS["k1"](x),
    "k1": lambda y, x: -OPS["k0"](x) - y / x,
    "k0e": lambda y, x: y - OPS["k1e"](x),
    "k1e": lambda y, x: y - OPS["k0e"](x) - y / x,
}
OPS |= {name: from_scipy(name, lambda g, y, x, rule=rule: g * rule(y, x)) for name, rule in _DERIVATIVES.items()}
