"""Elementwise ops. Each definition gives a scalar body, followed by a gradient rule for each operand.

A body's operands already have the dtypes of NumPy's inner loop. In a rule, `g` is the cotangent and `y` the result.
Complex cotangents are not conjugated, so an analytic function has the same rule for real and complex numbers.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.sizes import decided
from fusedflow._base.walks import postorder
from fusedflow._frontend.ops.other_dtypes import ScalarBody, cast, for_every_dtype
from fusedflow._frontend.ops.rules import Cotangent
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise, Op, Reduction, Rule
from fusedflow._ir.rewrites import Rewrite
from fusedflow._ir.scalar import arithmetic, expr, floats
from fusedflow._ir.scalar.expr import BOOL, Expr, select
from fusedflow._ir.spec import Array, DType, Spec
from fusedflow._ir.structural import BROADCAST, CONSTANT, uniform_constant, view_base


class OpList(list[Op]):
    """A list of ops, with methods that define an elementwise op and append it."""

    def op(self, name: str, evaluate: Rule, dtype: Rule, body: ScalarBody, *gradient: Rule | None, **rules: Any) -> Op:
        """Defines an op by its NumPy function, its result's dtype, its scalar body and a gradient for each operand."""

        def result(*operands: Spec, **attrs: Any) -> Spec:
            return Spec(operands[0].shape, dtype(*(operand.dtype for operand in operands), **attrs))

        kind = Elementwise(for_every_dtype(name, body, dtype))
        self.append(Op(name, evaluate, result, kind, gradient=gradient or None, **rules))
        return self[-1]

    def ufunc(self, ufunc: np.ufunc, body: ScalarBody, *gradient: Rule | None, **rules: Any) -> Op:
        @functools.cache
        def dtype(*dtypes: DType) -> DType:
            return ufunc.resolve_dtypes((*dtypes, None))[-1]

        return OF_UFUNC.setdefault(
            ufunc, self.op(ufunc.__name__, ufunc, dtype, body, *gradient, implements=ufunc, **rules)
        )


def body_of(op: Op) -> ScalarBody:
    assert isinstance(op.kind, Elementwise)
    return op.kind.body


#: The op of each ufunc that has a scalar body.
OF_UFUNC: dict[np.ufunc, Op] = {}


def partial_derivatives(ufunc: np.ufunc, *operands: Any) -> list[Any]:
    """The slope of an elementwise function along each of its operands, which have one shape."""
    rules: Any = OF_UFUNC[ufunc].gradient or [None] * ufunc.nin
    ones, y = np.ones_like(operands[0]), ufunc(*operands)
    slopes = (rule and rule(ones, y, *operands) for rule in rules)
    return [ones * 0 if x is None else x.materialized() if isinstance(x, Cotangent) else x for x in slopes]


OPS = OpList()
_op, _ufunc = OPS.op, OPS.ufunc


def _same(dtype: DType, *_: DType) -> DType:
    return dtype


def _comparison(compare: Callable[[Expr, Expr], Expr]) -> ScalarBody:
    def body(a: Expr, b: Expr) -> Expr:
        if a.dtype == b.dtype:
            return compare(a, b)
        # This compares int64 with uint64. A negative number is less than every unsigned one.
        below = (a < 0, b < 0)
        return select(below[0] | below[1], compare(below[1], below[0]), compare(a.bits, b.bits))

    return body


def _logical(combine: ScalarBody) -> ScalarBody:
    return lambda *operands: combine(*(operand.astype(BOOL) for operand in operands))


def _rounding(primitive: ScalarBody) -> ScalarBody:
    return lambda x: primitive(x) if x.is_float else x


def _reciprocal(x: Expr) -> Expr:
    # NumPy computes an integer's reciprocal in floating point, so that of zero is whatever infinity converts to.
    if x.is_float:
        return 1 / x
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(x.dtype.type(0))
    return select(x.eq(0), expr.literal(of_zero, x.dtype), select(abs(x).eq(1), x, 0))


def _cast(x: Any, *, dtype: DType) -> Any:
    return (x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x).astype(dtype)


def _complex(real: Any, imag: Any) -> Any:
    return np.stack([real, imag], -1).view(np.result_type(real.dtype, 1j))[..., 0]


def _real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _identity_gradient(g: Any, *_: Any, **__: Any) -> Any:
    return g


def _sign_gradient(g: Any, y: Any, x: Any) -> Any:
    return 1j * (g * y).imag / x if x.dtype.kind == "c" else None


def _choice(wins: Rule) -> tuple[Rule, Rule]:
    """The gradient rules of an op that selects one of two operands. A tie splits the cotangent equally."""
    return (
        lambda g, y, a, b: Cotangent(np.where(a == b, g * 0.5, g), wins(a, b)),
        lambda g, y, a, b: Cotangent(np.where(a == b, g * 0.5, g), wins(b, a)),
    )


def _without_factor_one(node: Node) -> Value | None:
    a, b = node.inputs
    if node.specs[0].dtype.kind == "c":  # Multiplying by 1 is not the identity: (inf + 0j) * 1 contains a NaN.
        return None
    return a if uniform_constant(b) == 1 else b if uniform_constant(a) == 1 else None


def _has_exact_reciprocal(constant: Array) -> bool:
    mantissa, exponent = math.frexp(constant)
    return abs(mantissa) == 0.5 and abs(exponent) < -np.finfo(constant.dtype).minexp


def _by_reciprocal(node: Node) -> Value | None:
    """Dividing by a power of two gives the same bits as multiplying by its reciprocal, which is faster.

    A mean is left alone, since its code would then depend on its length.
    """
    (x, divisor), (shape, dtype) = node.inputs, node.specs[0]
    constant = uniform_constant(divisor)
    if constant is None or dtype.kind != "f" or isinstance(view_base(x).node.op.kind, Reduction):
        return None
    if not decided(_has_exact_reciprocal, constant):
        return None
    reciprocal = node.derive(CONSTANT, value=np.asarray(np.divide(1, constant), dtype))
    return node.derive(MULTIPLY, x, node.derive(BROADCAST, reciprocal, shape=shape) if shape else reciprocal)


def _conjuncts(mask: Value) -> set[Value]:
    return set(postorder([mask], lambda x: x.node.inputs if x.node.op.implements is np.bitwise_and else ()))


def _repeated_choice(node: Node) -> Value | None:
    """Drops the inner one of two choices if the outer condition implies its own. Gradients make many of these."""
    mask, chosen, other = node.inputs
    if chosen.node.op is not WHERE or chosen.node.control or chosen.node.inputs[0] not in _conjuncts(mask):
        return None
    return node.derive(WHERE, mask, chosen.node.inputs[1], other)


def _known_choice(node: Node) -> Value | None:
    condition = uniform_constant(node.inputs[0])
    return None if condition is None else node.inputs[1 if condition else 2]


def _known_conjunction(node: Node) -> Value | None:
    return next((value for value in node.inputs if uniform_constant(value) == 0), None)


CAST = _op("cast", _cast, lambda _, *, dtype: dtype, cast, _identity_gradient)
WHERE = _op(
    "where",
    np.where,
    lambda _, dtype, __: dtype,
    select,
    None,
    lambda g, y, condition, a, b: Cotangent(g, condition),
    lambda g, y, condition, a, b: Cotangent(g, ~condition),
)
REAL = _op("real", np.real, _real_dtype, lambda x: x.real, _identity_gradient)
IMAG = _op("imag", np.imag, _real_dtype, lambda x: x.imag, lambda g, y, x: -1j * g)

COMPLEX = _op(
    "complex",
    _complex,
    lambda dtype, _: np.result_type(dtype, 1j),
    expr.from_parts,
    lambda g, *_: g.real,
    lambda g, *_: -g.imag,
)

# Arithmetic
ADD = _ufunc(np.add, arithmetic.add, _identity_gradient, _identity_gradient)
MULTIPLY = _ufunc(np.multiply, arithmetic.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
SQUARE = _ufunc(np.square, lambda x: x * x, lambda g, y, x: g * (2 * x))
SQRT = _ufunc(np.sqrt, expr.sqrt, lambda g, y, x: g * 0.5 / y)
RECIPROCAL = _ufunc(np.reciprocal, _reciprocal, lambda g, y, x: -g * y * y)
_ufunc(np.subtract, operator.sub, _identity_gradient, lambda g, *_: -g)
_ufunc(np.divide, operator.truediv, lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y)
_ufunc(np.floor_divide, arithmetic.floor_divide, None, None)
_ufunc(np.remainder, arithmetic.remainder, _identity_gradient, lambda g, y, a, b: -g * (a // b))
_ufunc(np.fmod, arithmetic.fmod, _identity_gradient, lambda g, y, a, b: g * np.rint((y - a) / b))
_ufunc(np.negative, operator.neg, lambda g, *_: -g)
_ufunc(np.positive, lambda x: x, _identity_gradient)
_ufunc(np.conjugate, lambda x: x, lambda g, *_: g.conj())
_ufunc(np.absolute, abs, lambda g, y, x: g * np.sign(x).conj())
_ufunc(np.fabs, abs, lambda g, y, x: g * np.sign(x))
_ufunc(np.sign, arithmetic.sign, _sign_gradient)
_ufunc(np.heaviside, arithmetic.heaviside, None, lambda g, y, x, at_zero: Cotangent(g, x == 0))
MAXIMUM = _ufunc(np.maximum, arithmetic.maximum, *_choice(lambda mine, other: ~(mine < other)))
MINIMUM = _ufunc(np.minimum, arithmetic.minimum, *_choice(lambda mine, other: ~(mine > other)))
_ufunc(np.fmax, arithmetic.fmax, *_choice(lambda mine, other: (mine >= other) | np.isnan(other)))
_ufunc(np.fmin, arithmetic.fmin, *_choice(lambda mine, other: (mine <= other) | np.isnan(other)))
_ufunc(np.gcd, arithmetic.gcd)
_ufunc(np.lcm, arithmetic.lcm)

# Comparisons and logic
_ufunc(np.equal, _comparison(Expr.eq))
_ufunc(np.not_equal, _comparison(Expr.ne))
_ufunc(np.less, _comparison(operator.lt))
_ufunc(np.less_equal, _comparison(operator.le))
_ufunc(np.greater, _comparison(operator.gt))
_ufunc(np.greater_equal, _comparison(operator.ge))
_ufunc(np.logical_and, _logical(operator.and_))
_ufunc(np.logical_or, _logical(operator.or_))
_ufunc(np.logical_xor, _logical(operator.xor))
_ufunc(np.logical_not, _logical(operator.invert))

# Bits
_ufunc(np.bitwise_and, operator.and_)
_ufunc(np.bitwise_or, operator.or_)
_ufunc(np.bitwise_xor, operator.xor)
_ufunc(np.invert, operator.invert)
_ufunc(np.left_shift, arithmetic.left_shift)
_ufunc(np.right_shift, arithmetic.right_shift)
_ufunc(np.bitwise_count, lambda x: expr.popcount(abs(x)).astype(np.uint8))

# Floating-point classification, rounding and representation
_ufunc(np.isnan, arithmetic.isnan)
_ufunc(np.isinf, arithmetic.isinf)
_ufunc(np.isfinite, arithmetic.isfinite)
_ufunc(np.signbit, arithmetic.signbit)
_ufunc(np.copysign, expr.copysign, lambda g, y, a, b: np.where(np.signbit(a) == np.signbit(b), g, -g), None)
_ufunc(np.floor, _rounding(expr.floor), None)
_ufunc(np.ceil, _rounding(expr.ceil), None)
_ufunc(np.trunc, _rounding(expr.trunc), None)
_ufunc(np.rint, expr.rint, None)
_ufunc(np.ldexp, floats.ldexp, lambda g, y, x, shift: np.ldexp(g, shift), None)
_ufunc(np.nextafter, floats.nextafter, _identity_gradient, None)
_ufunc(np.spacing, floats.spacing, None)

# Ufuncs with two results are split into an op for each result.
FRACTION = _op("modf_fraction", lambda x: np.modf(x)[0], _same, floats.fractional_part, _identity_gradient)
MANTISSA = _op(
    "frexp_mantissa",
    lambda x: np.frexp(x)[0],
    _same,
    floats.frexp_mantissa,
    lambda g, y, x: np.ldexp(g, -np.frexp(x)[1]),
)
EXPONENT = _op("frexp_exponent", lambda x: np.frexp(x)[1], lambda _: np.dtype(np.int32), floats.frexp_exponent)

REWRITES = (
    Rewrite("a factor of one", ("multiply",), _without_factor_one),
    Rewrite("division by a power of two", ("divide",), _by_reciprocal),
    Rewrite("a known choice", ("where",), _known_choice),
    Rewrite("a repeated choice", ("where",), _repeated_choice),
    Rewrite("a false conjunct", ("bitwise_and",), _known_conjunction),
)
