"""The arithmetic of an op's scalar body: every float has one dtype, every integer is an int64, and nothing raises.

It takes the place of Python's own, so that a float32 body stays float32, and has no checks to slow it down.
"""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.numbers import as_computed, is_computed, is_scalar
from fusedflow._frontend.capture.values import RaisedError, is_constant, is_tensor, natively, unsupported
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.ops import c_functions
from fusedflow._frontend.tracing.tensor import apply, as_tensor
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import DType

_NAMES = """add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power and_:bitwise_and
or_:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift lt:less le:less_equal gt:greater ge:greater_equal
eq:equal ne:not_equal neg:negative pos:positive abs:absolute invert"""
_UFUNCS: dict[Any, np.ufunc] = {abs: np.absolute, pow: np.power, round: np.rint, math.gcd: np.gcd, math.lcm: np.lcm}
for _name, _, _ufunc in (entry.partition(":") for entry in _NAMES.split()):
    for _form in (_name, "i" + _name.rstrip("_")):
        if hasattr(operator, _form):
            _UFUNCS[getattr(operator, _form)] = getattr(np, _ufunc or _name)
_OF_FLOATS: dict[Any, Any] = {
    getattr(math, name): getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
    for name in """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh
    atanh fabs copysign degrees radians fmod isnan isinf isfinite floor ceil trunc nextafter modf""".split()
}
_OF_FLOATS |= {function: functools.partial(apply, op) for function, op in c_functions.OF_MATH.items()}
_OF_FLOATS |= {
    math.pow: np.power,
    math.log: lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x),
    math.hypot: lambda *sides: functools.reduce(np.hypot, sides[1:], abs(sides[0])),
    math.isclose: lambda a, b, *, rel_tol=1e-9, abs_tol=0.0: (
        (a == b) | ((abs(a - b) < math.inf) & (abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)))
    ),
    float: lambda x: x,
}
_C_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]
_ON_BOOLS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)


class Arithmetic:
    def __init__(self, capture: Capture, name: str, floats: DType, is_for_integers: bool) -> None:
        self._capture, self._name, self._floats, self._is_for_integers = capture, name, floats, is_for_integers

    def message_of(self, error: BaseException) -> str:
        """What a call fails with, if an element takes a path that raises."""
        if isinstance(error, TypeError | IndexError | AttributeError) and id(error) not in self._capture.made:
            unsupported("its numbers do not have the types that it needs")
        detail = str(error) if all(map(is_constant, error.args)) else ""
        return f"the op {self._name} failed" + (f": {detail}" if detail else "")

    def common(self, dtypes: Sequence[DType]) -> DType:
        kinds = {dtype.kind for dtype in dtypes}
        return self._floats if "f" in kinds else BOOL if kinds == {"b"} else INT64

    def converted(self, value: Any, dtype: DType) -> Any:
        """Any real number as one of NumPy's scalars."""
        if is_constant(value):
            return as_tensor(np.asarray(value).astype(dtype)[()])
        tensor = converted(as_computed(self._capture, value).tensor, dtype)
        return tensor if tensor._is_scalar else tensor[()]

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a function of numbers, or NotImplemented for any other call."""
        self._capture.tensor_typed.clear()  # An op that the body calls gives it numbers.
        if (function is isinstance or function is type) and args and is_computed(args[0]):
            unsupported("it asks for the type of a number")
        if not args or not all(map(is_scalar, (*args, *kwargs.values()))) or not (form := self._form(function, args)):
            return NotImplemented
        if kwargs and function is not math.isclose:
            return NotImplemented
        if all(map(is_constant, args)) and not isinstance(function, _C_FUNCTION):
            try:
                found = natively(function, *args, **kwargs)
            except RaisedError as raised:
                if not isinstance(raised.error, ArithmeticError | ValueError):
                    raise
            else:
                if type(found) is not complex:
                    return found
            return form(*(float(arg) for arg in args), **kwargs)
        return form(*args, **{name: self.converted(value, self._floats) for name, value in kwargs.items()})

    def _form(self, function: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
        if isinstance(function, _C_FUNCTION):
            found = c_functions.of_pointer(function)
            return found and (lambda *args: apply(found[0], *map(self.converted, args, found[1])))
        if function is np.where and len(args) == 3:
            dtype = self.common(list(map(self._dtype_of, args[1:])))
            return lambda test, *sides: np.where(
                self.converted(test, BOOL), *(self.converted(x, dtype) for x in sides)
            )[()]
        if not isinstance(function, np.ufunc | type(abs) | type):
            return None
        if function is divmod:
            return lambda a, b: (self._apply(np.floor_divide, a, b), self._apply(np.remainder, a, b))
        if function is math.ldexp or function is np.ldexp:
            return lambda x, n: np.ldexp(self.converted(x, self._floats), self.converted(n, INT64))
        if function is int and len(args) == 1:
            return functools.partial(self.converted, dtype=INT64)
        if function in _OF_FLOATS:
            return lambda *args, **named: _OF_FLOATS[function](
                *(self.converted(x, self._floats) for x in args), **named
            )
        ufunc = function if isinstance(function, np.ufunc) else _UFUNCS.get(function)
        return functools.partial(self._apply, ufunc) if ufunc is not None and ufunc.nin == len(args) else None

    def _dtype_of(self, number: Any) -> DType:
        return np.asarray(number).dtype if is_constant(number) else as_computed(self._capture, number).tensor.dtype

    def _apply(self, ufunc: np.ufunc, *args: Any) -> Any:
        dtype = self.common(list(map(self._dtype_of, args)))
        if dtype == BOOL and ufunc not in _ON_BOOLS:
            dtype = INT64
        if ufunc is np.power and (args[1] < 0 if is_constant(args[1]) else not self._is_for_integers):
            dtype = self._floats
        loop = ufunc.resolve_dtypes((*[dtype] * ufunc.nin, *[None] * ufunc.nout))
        found = ufunc(
            *(self.converted(x, self._floats if d.kind == "f" else d) for x, d in zip(args, loop, strict=False))
        )
        return found[()] if is_tensor(found) and not found._is_scalar else found
