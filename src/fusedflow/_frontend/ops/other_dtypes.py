"""The scalar bodies of elementwise ops for complex numbers and for float16, by the name of the op."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._ir.scalar import complex_functions, complexes, expr, half
from fusedflow._ir.scalar.complexes import by_parts, choose, isnan, less, less_equal
from fusedflow._ir.scalar.expr import BOOL, Expr, as_expr, from_parts
from fusedflow._ir.spec import DType

ScalarBody = Callable[..., Expr]

_FUNCTIONS = """sqrt exp exp2 expm1 log log2 log10 log1p power sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh
arccosh arctanh"""
_ARITHMETIC = "multiply divide reciprocal conjugate absolute sign isnan isinf isfinite equal less less_equal exceeds"

_COMPLEX: dict[str, ScalarBody] = {
    **{name: getattr(complex_functions, name) for name in _FUNCTIONS.split()},
    **{name: getattr(complexes, name) for name in (*_ARITHMETIC.split(), "undercuts")},
    "float_power": complex_functions.power,
    "fixed_power": lambda z, *, exponent: complexes.whole_power(z, int(exponent)),
    "product": complexes.multiply,
    "square": lambda z: complexes.multiply(z, z),
    "negative": by_parts(operator.neg),
    "rint": by_parts(expr.rint),
    "not_equal": lambda a, b: ~complexes.equal(a, b),
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: less_equal(b, a),
    "maximum": lambda a, b: choose(isnan(a) | less_equal(b, a), a, b),
    "minimum": lambda a, b: choose(isnan(a) | less_equal(a, b), a, b),
    "fmax": lambda a, b: choose(isnan(b) | less_equal(b, a), a, b),
    "fmin": lambda a, b: choose(isnan(b) | less_equal(a, b), a, b),
}
_HALF: dict[str, ScalarBody] = {"nextafter": half.nextafter, "spacing": half.spacing}
# These only move their operands, which need not be widened.
_MOVES = ("where", "require")


def cast(x: Expr, *, dtype: DType) -> Expr:
    x = half.widened(x)
    if dtype.kind == "c":
        parts = (x.real, x.imag) if x.is_complex else (x, as_expr(0, x))
        return from_parts(*(part.astype(np.finfo(dtype).dtype) for part in parts))
    x = x.real if x.is_complex and dtype != BOOL else x
    return half.narrowed(x) if dtype == half.HALF else x.astype(dtype)


def for_every_dtype(name: str, real: ScalarBody, result: Callable[..., DType]) -> ScalarBody:
    """Extends the body of a built-in op. `result(*dtypes, **attrs)` gives the dtype of its result."""

    def body(*operands: Expr, **attrs: Any) -> Expr:
        dtypes = [operand.dtype for operand in operands]
        if half.HALF not in dtypes or name in _MOVES:
            return (_COMPLEX.get(name, real) if operands[0].is_complex else real)(*operands, **attrs)
        if name in _HALF:
            return _HALF[name](*operands)
        found = real(*map(half.widened, operands), **attrs)
        return found if found.dtype == result(*dtypes, **attrs) else half.narrowed(found)

    return body
