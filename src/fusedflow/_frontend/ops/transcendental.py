"""Powers, exponentials and trigonometric functions. They follow the conventions of `elementwise`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.ops.elementwise import MULTIPLY, RECIPROCAL, SQRT, SQUARE, OpList
from fusedflow._frontend.ops.rules import Axes, all_batched
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.rewrites import Rewrite
from fusedflow._ir.scalar import arithmetic, exponential, expr, floats, trigonometric
from fusedflow._ir.scalar.complex_functions import WHOLE_POWERS
from fusedflow._ir.scalar.expr import Expr, rarely, select
from fusedflow._ir.structural import uniform_constant

OPS = OpList()
_ufunc = OPS.ufunc
_LN2, _LN10 = math.log(2), math.log(10)
# Each constant exponent up to this one compiles to a separate kernel, so their number is limited.
_LARGEST_FIXED_POWER = 16


def _power(x: Expr, y: Expr) -> Expr:
    return exponential.power(x, y) if x.is_float else arithmetic.integer_power(x, y)


def _uniform_power(x: Expr, y: Expr) -> Expr:
    """Raises to a scalar exponent. Like NumPy, it has fast paths for 2, 0.5 and -1."""
    shortcut = select(y.eq(2), x * x, select(y.eq(0.5), expr.sqrt(x), 1 / x))
    return rarely(y.eq(2) | y.eq(0.5) | y.eq(-1), shortcut, exponential.power(x, y))


def _simplify_power(node: Node) -> Value | None:
    (base, exponent), (spec,) = node.inputs, node.specs
    constant = uniform_constant(exponent)
    if constant is None:
        return None
    if spec.dtype.kind == "c" or spec.dtype == np.float16:
        limit = WHOLE_POWERS if spec.dtype.kind == "c" else _LARGEST_FIXED_POWER
        is_whole = 0 < abs(constant) < limit and constant == round(float(constant.real))
        return node.derive(FIXED_POWER, base, exponent=float(constant.real)) if is_whole else None
    if spec.dtype.kind == "f" and constant in (0.5, -1):
        return node.derive(SQRT if constant == 0.5 else RECIPROCAL, base)
    if constant not in (1, 2, 3, 4):  # Each multiplication rounds, so a longer chain could exceed 4 ULP of error.
        is_fixed = spec.dtype.kind == "f" and 0 < abs(constant) <= _LARGEST_FIXED_POWER and not constant % 0.5
        return node.derive(FIXED_POWER, base, exponent=float(constant)) if is_fixed else None
    square = node.derive(SQUARE, base)
    if constant == 3:
        return node.derive(MULTIPLY, square, base)
    return base if constant == 1 else square if constant == 2 else node.derive(SQUARE, square)


def _power_rules(power: Rule) -> tuple[Rule, Rule]:
    # The derivative in x is 0 for x ** 0, even at x = 0, and the derivative in p is 0 for 0 ** p with p > 0.
    return (
        lambda g, y, x, p: g * np.where((p == 0) & (x == 0), 0, p * power(x, p - 1)),
        lambda g, y, x, p: g * (y * np.log(np.where(x == 0, 1, x))),
    )


def _batched_power(inputs: Sequence[Tensor], axes: Axes) -> tuple[Tensor, int]:
    return apply(UNIFORM_POWER if axes[1] is None else POWER, *all_batched(inputs, axes)), 0


def _log_sum_rules(exp: np.ufunc) -> tuple[Rule, Rule]:
    def shares(a: Any, b: Any) -> tuple[Any, Any]:
        """The softmax of `a` and `b`, computed without overflow. Equal infinities get a half each."""
        lead = np.where((a == b) & np.isinf(a), 0, a - b)
        is_first = lead >= 0
        lesser = exp(np.where(is_first, -lead, lead))
        return np.where(is_first, 1, lesser) / (1 + lesser), np.where(is_first, lesser, 1) / (1 + lesser)

    return lambda g, y, a, b: g * shares(a, b)[0], lambda g, y, a, b: g * shares(a, b)[1]


def _over_squared_length(x: Any, a: Any, b: Any) -> Any:
    length = np.hypot(a, b)
    return x / length / length


def _degrees(x: Expr) -> Expr:
    return x * float(x.dtype.type(180) / x.dtype.type(math.pi))


def _radians(x: Expr) -> Expr:
    return x * float(x.dtype.type(math.pi) / x.dtype.type(180))


POWER = _ufunc(np.power, _power, *_power_rules(np.power))
UNIFORM_POWER: Op = OPS.op(
    "uniform_power",
    lambda x, y: np.power(x, y.flat[0] if y.size else y),
    lambda dtype, _: dtype,
    _uniform_power,
    *_power_rules(lambda x, p: apply(UNIFORM_POWER, x, p)),
    batch=_batched_power,
)
FIXED_POWER = OPS.op(
    "fixed_power",
    lambda x, *, exponent: np.power(x, exponent),
    lambda dtype, *, exponent: dtype,
    lambda x, *, exponent: exponential.fixed_power(exponent)(x),
    lambda g, y, x, *, exponent: g * (exponent * x ** (exponent - 1)),
)
_ufunc(np.float_power, exponential.power, *_power_rules(np.power))
_ufunc(np.cbrt, exponential.cbrt, lambda g, y, x: g / (3 * y * y))

_ufunc(np.exp, exponential.exp, lambda g, y, x: g * y)
_ufunc(np.exp2, exponential.exp2, lambda g, y, x: g * (y * _LN2))
_ufunc(np.expm1, exponential.expm1, lambda g, y, x: g * np.exp(x))
_ufunc(np.log, exponential.log, lambda g, y, x: g / x)
_ufunc(np.log2, exponential.log2, lambda g, y, x: g / (x * _LN2))
_ufunc(np.log10, exponential.log10, lambda g, y, x: g / (x * _LN10))
_ufunc(np.log1p, exponential.log1p, lambda g, y, x: g / (1 + x))
_ufunc(np.logaddexp, exponential.logaddexp, *_log_sum_rules(np.exp))
_ufunc(np.logaddexp2, exponential.logaddexp2, *_log_sum_rules(np.exp2))

_ufunc(np.sinh, exponential.sinh, lambda g, y, x: g * np.cosh(x))
_ufunc(np.cosh, exponential.cosh, lambda g, y, x: g * np.sinh(x))
_ufunc(np.tanh, exponential.tanh, lambda g, y, x: g * ((1 - y) * (1 + y)))
_ufunc(np.arcsinh, exponential.arcsinh, lambda g, y, x: g / np.sqrt(x * x + 1))
_ufunc(np.arccosh, exponential.arccosh, lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)))
_ufunc(np.arctanh, exponential.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))

_ufunc(np.sin, trigonometric.sin, lambda g, y, x: g * np.cos(x))
_ufunc(np.cos, trigonometric.cos, lambda g, y, x: -g * np.sin(x))
_ufunc(np.tan, trigonometric.tan, lambda g, y, x: g * (1 + y * y))
_ufunc(np.arcsin, trigonometric.arcsin, lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)))
_ufunc(np.arccos, trigonometric.arccos, lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)))
_ufunc(np.arctan, trigonometric.arctan, lambda g, y, x: g / (1 + x * x))
_ufunc(
    np.arctan2,
    trigonometric.arctan2,
    lambda g, y, a, b: g * _over_squared_length(b, a, b),
    lambda g, y, a, b: -g * _over_squared_length(a, a, b),
)
_ufunc(np.hypot, floats.hypot, lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y))
_ufunc(np.degrees, _degrees, lambda g, y, x: np.degrees(g))
_ufunc(np.rad2deg, _degrees, lambda g, y, x: np.degrees(g))
_ufunc(np.radians, _radians, lambda g, y, x: np.radians(g))
_ufunc(np.deg2rad, _radians, lambda g, y, x: np.radians(g))

REWRITES = (Rewrite("a constant power", ("power", "uniform_power"), _simplify_power),)
