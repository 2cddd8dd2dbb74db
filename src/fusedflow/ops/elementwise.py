"""Elementwise ops. A body sees scalars that already have the dtypes of NumPy's inner loop."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow.ir.graph import Node, Value
from fusedflow.ir.op import Elementwise, Op
from fusedflow.ir.spec import DType, Spec
from fusedflow.ir.structural import uniform_constant
from fusedflow.scalar import arithmetic, exponential, expr, floats, trigonometric
from fusedflow.scalar.expr import BOOL, Expr, rarely, select

OPS: list[Op] = []
Body = Callable[..., Expr]


def _op(name: str, evaluate: Callable[..., Any], dtype: Callable[..., DType], body: Body | None, **rules: Any) -> Op:
    def result(*operands: Spec, **attrs: Any) -> Spec:
        return Spec(operands[0].shape, dtype(*(operand.dtype for operand in operands), **attrs))

    OPS.append(Op(name, evaluate, result, Elementwise(body) if body else None, **rules))
    return OPS[-1]


def _ufunc(ufunc: np.ufunc, body: Body | None, **rules: Any) -> Op:
    def dtype(*dtypes: DType) -> DType:
        return ufunc.resolve_dtypes((*dtypes, None))[-1]

    return _op(ufunc.__name__, ufunc, dtype, body, implements=ufunc, **rules)


def _same(dtype: DType, *_: DType) -> DType:
    return dtype


def _comparison(compare: Callable[[Expr, Expr], Expr]) -> Body:
    def body(a: Expr, b: Expr) -> Expr:
        if a.dtype == b.dtype:
            return compare(a, b)
        # int64 against uint64: a negative number is below every unsigned one.
        below = (a < 0, b < 0)
        return select(below[0] | below[1], compare(below[1], below[0]), compare(a.bits, b.bits))

    return body


def _logical(combine: Body) -> Body:
    return lambda *operands: combine(*(operand.astype(BOOL) for operand in operands))


def _rounding(primitive: Body) -> Body:
    return lambda x: primitive(x) if x.is_float else x


def _reciprocal(x: Expr) -> Expr:
    # NumPy takes an integer's reciprocal in floating point; that of zero is whatever infinity converts to.
    if x.is_float:
        return 1 / x
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(x.dtype.type(0))
    return select(x.eq(0), expr.literal(of_zero, x.dtype), select(abs(x).eq(1), x, 0))


def _degrees(x: Expr) -> Expr:
    return x * float(x.dtype.type(180) / x.dtype.type(math.pi))


def _radians(x: Expr) -> Expr:
    return x * float(x.dtype.type(math.pi) / x.dtype.type(180))


def _power(x: Expr, y: Expr) -> Expr:
    return exponential.power(x, y) if x.is_float else arithmetic.integer_power(x, y)


def _uniform_power(x: Expr, y: Expr) -> Expr:
    """NumPy gives one exponent for a whole array a shortcut where it has one."""
    shortcut = select(y.eq(2), x * x, select(y.eq(0.5), expr.sqrt(x), 1 / x))
    return rarely(y.eq(2) | y.eq(0.5) | y.eq(-1), shortcut, exponential.power(x, y))


def _simplify_power(node: Node) -> Value | None:
    (base, exponent), (spec,) = node.inputs, node.specs
    constant = uniform_constant(exponent)
    if constant is None or spec.dtype.kind == "c" or spec.dtype == np.float16:
        return None
    if spec.dtype.kind == "f" and constant in (0.5, -1):
        return node.derive(SQRT if constant == 0.5 else RECIPROCAL, base)
    if constant not in (1, 2, 3, 4):  # Each product rounds, so a longer chain could pass 4 ULP.
        return None
    square = node.derive(SQUARE, base)
    if constant == 3:
        return node.derive(MULTIPLY, square, base)
    return base if constant == 1 else square if constant == 2 else node.derive(SQUARE, square)


def _cast(x: Any, *, dtype: DType) -> Any:
    return (x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x).astype(dtype)


def _real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


CAST = _op("cast", _cast, lambda _, *, dtype: dtype, lambda x, *, dtype: x.astype(dtype))
WHERE = _op("where", np.where, lambda _, dtype, __: dtype, select)
REAL, IMAG = _op("real", np.real, _real_dtype, None), _op("imag", np.imag, _real_dtype, None)

# The halves of ufuncs with two results.
FRACTION = _op("modf_fraction", lambda x: np.modf(x)[0], _same, floats.fractional_part)
MANTISSA = _op("frexp_mantissa", lambda x: np.frexp(x)[0], _same, floats.frexp_mantissa)
EXPONENT = _op("frexp_exponent", lambda x: np.frexp(x)[1], lambda _: np.dtype(np.int32), floats.frexp_exponent)

MULTIPLY = _ufunc(np.multiply, arithmetic.multiply)
SQUARE = _ufunc(np.square, lambda x: x * x)
SQRT = _ufunc(np.sqrt, expr.sqrt)
RECIPROCAL = _ufunc(np.reciprocal, _reciprocal)
POWER = _ufunc(np.power, _power, simplify=_simplify_power)
UNIFORM_POWER = _op(
    "uniform_power",
    lambda x, y: np.power(x, y.flat[0] if y.size else y),
    _same,
    _uniform_power,
    simplify=_simplify_power,
)

_BODIES: dict[np.ufunc, Body | None] = {
    np.add: arithmetic.add,
    np.subtract: operator.sub,
    np.divide: operator.truediv,
    np.floor_divide: arithmetic.floor_divide,
    np.remainder: arithmetic.remainder,
    np.fmod: arithmetic.fmod,
    np.negative: operator.neg,
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.absolute: abs,
    np.fabs: abs,
    np.sign: arithmetic.sign,
    np.heaviside: arithmetic.heaviside,
    np.maximum: arithmetic.maximum,
    np.minimum: arithmetic.minimum,
    np.fmax: arithmetic.fmax,
    np.fmin: arithmetic.fmin,
    np.gcd: None,  # Euclid's loop runs a different number of times in each lane.
    np.lcm: None,
    # Comparisons and logic
    np.equal: _comparison(Expr.eq),
    np.not_equal: _comparison(Expr.ne),
    np.less: _comparison(operator.lt),
    np.less_equal: _comparison(operator.le),
    np.greater: _comparison(operator.gt),
    np.greater_equal: _comparison(operator.ge),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_xor: _logical(operator.xor),
    np.logical_not: _logical(operator.invert),
    # Bits
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.left_shift: arithmetic.left_shift,
    np.right_shift: arithmetic.right_shift,
    np.bitwise_count: lambda x: expr.popcount(abs(x)).astype(np.uint8),
    # The anatomy of floats
    np.isnan: arithmetic.isnan,
    np.isinf: arithmetic.isinf,
    np.isfinite: arithmetic.isfinite,
    np.signbit: arithmetic.signbit,
    np.copysign: expr.copysign,
    np.floor: _rounding(expr.floor),
    np.ceil: _rounding(expr.ceil),
    np.trunc: _rounding(expr.trunc),
    np.rint: expr.rint,
    np.ldexp: floats.ldexp,
    np.nextafter: floats.nextafter,
    np.spacing: floats.spacing,
    # Exponentials and their relatives
    np.exp: exponential.exp,
    np.exp2: exponential.exp2,
    np.expm1: exponential.expm1,
    np.log: exponential.log,
    np.log2: exponential.log2,
    np.log10: exponential.log10,
    np.log1p: exponential.log1p,
    np.logaddexp: exponential.logaddexp,
    np.logaddexp2: exponential.logaddexp2,
    np.float_power: exponential.power,
    np.cbrt: exponential.cbrt,
    np.sinh: exponential.sinh,
    np.cosh: exponential.cosh,
    np.tanh: exponential.tanh,
    np.arcsinh: exponential.arcsinh,
    np.arccosh: exponential.arccosh,
    np.arctanh: exponential.arctanh,
    # Angles
    np.sin: trigonometric.sin,
    np.cos: trigonometric.cos,
    np.tan: trigonometric.tan,
    np.arcsin: trigonometric.arcsin,
    np.arccos: trigonometric.arccos,
    np.arctan: trigonometric.arctan,
    np.arctan2: trigonometric.arctan2,
    np.hypot: floats.hypot,
    np.degrees: _degrees,
    np.rad2deg: _degrees,
    np.radians: _radians,
    np.deg2rad: _radians,
}
for _key, _body in _BODIES.items():
    _ufunc(_key, _body)
