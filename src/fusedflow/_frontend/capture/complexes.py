"""Python's complex numbers in kernels, as pairs of floats, with the arithmetic that CPython does on them."""

import functools
import math
import operator
import types
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles, intercepts
from fusedflow._frontend.capture.numbers import as_computed, derive, is_scalar, typed_scalar
from fusedflow._frontend.capture.values import Complex, Number, is_constant
from fusedflow._frontend.numpy.common import converted, with_check
from fusedflow._frontend.ops.elementwise import COMPLEX
from fusedflow._frontend.tracing.tensor import Traced, apply

# CPython raises to a greater whole power by way of logarithms.
_HIGHEST_POWER = 100
_IN_PLACE = {getattr(operator, f"i{name}"): getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")}

Parts = tuple[Any, Any]


def is_python_complex(value: Any) -> bool:
    return type(value) is Complex or type(value.value if type(value) is Number else value) is complex


def _parts(capture: Capture, value: Any) -> Parts:
    """The real and imaginary parts of a number, as float64 tensors."""
    pair = (
        [capture.call(getattr, value, name) for name in ("real", "imag")] if is_python_complex(value) else [value, 0.0]
    )
    real, imag = (as_computed(capture, capture.call(float, part)).tensor for part in pair)
    return real, imag


def _made(parts: Parts, kind: type) -> Complex:
    """A complex number. Its parts are NumPy's floats if it is NumPy's."""
    return Complex(typed_scalar(parts[0], [kind]), typed_scalar(parts[1], [kind]))


@handles(complex)
def _complex(capture: Capture, function: Any, *args: Any) -> Any:
    if len(args) == 1 and type(args[0]) in (Complex, Traced) and (z := as_complex128(capture, args[0])) is not None:
        return _made((z.real, z.imag), float)
    if not args or not all(map(is_scalar, args)) or all(is_constant(arg) or type(arg) is Number for arg in args):
        return derive(capture, function, *(arg if type(arg) is Number else capture.plain(arg) for arg in args))
    return Complex(capture.call(float, args[0]), capture.call(float, args[1]) if args[1:] else 0.0)


def _product(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _quotient(a: Parts, b: Parts) -> Parts:
    """Smith's algorithm. NumPy's scalars give infinities where this fails, and Python then finds that out."""
    is_flat, where = abs(b[0]) >= abs(b[1]), cast(Any, np.where)
    large, small, first, second = (where(is_flat, x[at], x[1 - at]) for x in (b, a) for at in (0, 1))
    ratio = small / with_check(large, large != 0, ZeroDivisionError, "complex division by zero")
    scale, imag = large + small * ratio, second - first * ratio
    return (first + second * ratio) / scale, where(is_flat, imag, -imag) / scale


def _power(base: Parts, one: Parts, exponent: int) -> Parts:
    result = one
    for bit in range(abs(exponent).bit_length()):
        base = _product(base, base) if bit else base
        result = _product(result, base) if abs(exponent) >> bit & 1 else result
    real, imag = _quotient(one, result) if exponent < 0 else result
    return with_check(real, ~(np.isinf(real) | np.isinf(imag)), OverflowError, "complex exponentiation"), imag


def as_complex128(capture: Capture, value: Any) -> Any:
    """A number of any type as a complex tensor, or None if the value is no number."""
    if is_python_complex(value) or is_scalar(value):
        return apply(COMPLEX, *_parts(capture, value))
    return converted(value, np.dtype(complex)) if type(value) is Traced and value._is_scalar else None


def python_complex(result: Any, operands: Sequence[Any], error: type[Exception]) -> Complex:
    """The result of a NumPy function as Python's, which would raise rather than give an infinity or a new NaN."""
    is_fine = functools.reduce(operator.or_, map(np.isnan, operands), np.isfinite(result))
    result = with_check(result, is_fine, error, "the complex result is not finite")
    return _made((result.real, result.imag), float)


def _any_power(base: Parts, exponent: Parts, kind: type) -> Complex:
    z, w = cast(Any, (apply(COMPLEX, *parts) for parts in (base, exponent)))
    result = z**w
    return python_complex(result, (z, w), OverflowError) if kind is float else _made((result.real, result.imag), kind)


def _part_type(capture: Capture, operands: tuple[Any, ...]) -> type | None:
    """`float` if the result is Python's, `np.float64` if it is NumPy's, and None if it is neither."""
    kinds = []
    for operand in operands:
        part = operand.real if type(operand) is Complex else 0.0 if is_python_complex(operand) else operand
        kinds.append(set(as_computed(capture, part).types) if is_scalar(part) else {object})
    if is_python_complex(operands[0]) and kinds[0] == {float} and kinds[-1] <= {bool, int, float, np.float64}:
        # Python's complex takes a NumPy float or complex as it takes its own, but NumPy's complex gets the first try.
        return np.float64 if type(operands[-1]) is Complex and kinds[-1] == {np.float64} else float
    if all(kind <= {bool, int, float} for kind in kinds):
        return float
    is_numpys = all(kind <= {bool, int, float, np.float64, np.int64} for kind in kinds)
    return np.float64 if is_numpys and any(kind <= {np.float64, np.int64} for kind in kinds) else None


@intercepts(Complex)
def complex_operation(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is getattr and args[1] in ("real", "imag"):
        return getattr(args[0], args[1])
    if function is getattr and args[1] == "conjugate":
        return types.MethodType(_conjugate, args[0])
    if function is operator.pos:
        return args[0]
    known = (*_IN_PLACE, *_IN_PLACE.values(), operator.neg, operator.eq, operator.ne, abs, operator.abs, bool)
    if kwargs or not any(function is each for each in known) or (kind := _part_type(capture, args)) is None:
        return NotImplemented
    function = _IN_PLACE.get(function, function)
    a, b = _parts(capture, args[0]), _parts(capture, args[-1])
    if function in (operator.add, operator.sub):
        return _made((function(a[0], b[0]), function(a[1], b[1])), kind)
    if function in (operator.mul, operator.truediv):
        return _made((_product if function is operator.mul else _quotient)(a, b), kind)
    if function is operator.pow:
        exponent = capture.settled(args[1])
        is_whole = type(exponent) is int and abs(exponent) <= _HIGHEST_POWER
        return _made(_power(a, _parts(capture, 1), exponent), kind) if is_whole else _any_power(a, b, kind)
    if function is operator.neg:
        return _made((-a[0], -a[1]), kind)
    if function is bool:
        return typed_scalar((a[0] != 0) | (a[1] != 0), [bool])
    if function in (operator.eq, operator.ne):
        combine = operator.and_ if function is operator.eq else operator.or_
        return typed_scalar(functools.reduce(combine, map(function, a, b)), [bool if kind is float else np.bool_])
    return capture.call(math.hypot if kind is float else np.hypot, *a)


def _conjugate(number: complex) -> complex:
    return number.conjugate()


handles(_conjugate)(lambda capture, _, z: Complex(z.real, capture.call(operator.neg, z.imag)))
