"""Symbolic scalars. Running a scalar body on them builds a graph of built-in ops.

They promote as Python's numbers do, except that every float has one dtype and every int is an int64.
"""

from __future__ import annotations

import builtins
import ctypes
import functools
import itertools
import math
import numbers
import operator
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn

import numpy as np

from fusedflow._base.locations import Location
from fusedflow._frontend.ops import elementwise, transcendental
from fusedflow._ir.graph import Value, make_node
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import BOOL, INT64, c_call, libm
from fusedflow._ir.spec import DType, Spec
from fusedflow._ir.structural import CONSTANT, PARAMETER

_OPS = {op.implements: op for op in (*elementwise.OPS, *transcendental.OPS) if op.implements and op.kind}
_ON_BOOLS = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert}
_C_NUMBERS = {ctypes.c_double, ctypes.c_float, ctypes.c_int, ctypes.c_int64}
NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


class Interruption(BaseException):
    """Unwinds the body. It is not an `Exception`, so the body's own handlers do not catch it."""


class ScalarBuilder:
    """Builds the nodes of one body, and holds the state of the current path. Equal nodes are shared."""

    def __init__(self, floats: DType, location: Location, is_for_integers: bool) -> None:
        self.floats, self._location, self._is_for_integers = floats, location, is_for_integers
        #: Returns a plugin's scalar body for a ufunc that has no built-in op, or None.
        self.implementation: Callable[[np.ufunc], Any] = lambda _: None
        self._nodes: dict[Hashable, Value] = {}
        #: The path condition: the value assumed for each branch on the current path.
        self.assumed: dict[Value, bool] = {}
        #: Why the body was interrupted: a branch that has no assumed value yet, or an unsupported operation.
        self.undecided: Value | None = None
        self.has_given_up = False

    def node(self, op: Op, /, *inputs: Value, **attrs: Any) -> Value:
        key = (op, inputs, *attrs.values())
        if key not in self._nodes:
            self._nodes[key] = Value(make_node(op, inputs, attrs, self._location))
        return self._nodes[key]

    def parameter(self, dtype: DType) -> Value:
        return Value(make_node(PARAMETER, (), {"spec": Spec((), dtype)}, self._location))

    def dtype_of(self, item: Any) -> DType:
        if not isinstance(item, (Scalar, *NUMBERS)):
            self.give_up()
        kind = (item.value.spec if isinstance(item, Scalar) else np.asarray(item)).dtype.kind
        return BOOL if kind == "b" else self.floats if kind == "f" else INT64

    def common_dtype(self, items: Iterable[object]) -> DType:
        dtypes = set(map(self.dtype_of, items))
        return self.floats if self.floats in dtypes else BOOL if dtypes == {BOOL} else INT64

    def value(self, item: Any, dtype: DType) -> Value:
        if isinstance(item, Scalar):
            return (
                item.value if item.value.spec.dtype == dtype else self.node(elementwise.CAST, item.value, dtype=dtype)
            )
        array = np.array(item.item() if isinstance(item, np.generic) else item, dtype)
        key = (dtype, array.tobytes())
        return self._nodes.setdefault(key, Value(make_node(CONSTANT, (), {"value": array}, self._location)))

    def apply(self, ufunc: np.ufunc, *items: Any) -> Any:
        if ufunc not in _OPS:
            return (self.implementation(ufunc) or self.give_up())(*items)
        dtype = self.common_dtype(items)
        if dtype == BOOL and ufunc not in _ON_BOOLS:
            dtype = INT64
        if ufunc is np.power and (not self._is_for_integers if isinstance(items[1], Scalar) else items[1] < 0):
            dtype = self.floats
        given = (self.floats, INT64) if ufunc is np.ldexp else (dtype,) * len(items)
        loop = [self.floats if kind.kind == "f" else kind for kind in ufunc.resolve_dtypes((*given, None))]
        return Scalar(self, self.node(_OPS[ufunc], *map(self.value, items, loop)))

    def choose(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        if not isinstance(condition, Scalar):
            return if_true if condition else if_false
        dtype = self.common_dtype((if_true, if_false))
        choices = (self.value(item, dtype) for item in (if_true, if_false))
        return Scalar(self, self.node(elementwise.WHERE, self.value(condition, BOOL), *choices))

    def give_up(self) -> NoReturn:
        """Abandons symbolic execution, so that Numba compiles the body instead."""
        self.has_given_up = True
        raise Interruption


def _operators(ufunc: np.ufunc) -> tuple[Any, Any]:
    """Returns the method for a binary operator, and its reflected form."""
    return lambda a, b: a.builder.apply(ufunc, a, b), lambda b, a: b.builder.apply(ufunc, a, b)


def _unary(ufunc: np.ufunc) -> Any:
    return lambda x: x.builder.apply(ufunc, x)


class Scalar:
    __slots__ = ("builder", "value")

    def __init__(self, builder: ScalarBuilder, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __lt__, __gt__ = _operators(np.less)
    __le__, __ge__ = _operators(np.less_equal)
    __eq__: Any = _operators(np.equal)[0]
    __ne__: Any = _operators(np.not_equal)[0]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if name == "real" else self.builder.give_up()

    def __array_function__(self, function: Any, _types: Any, args: Any, keywords: Any) -> Any:
        if keywords or len(args) != 3 or any(item is None for item in args) or function not in (np.clip, np.where):
            self.builder.give_up()
        return self.builder.choose(*args) if function is np.where else np.minimum(np.maximum(*args[:2]), args[2])

    def __round__(self, digits: int | None = None) -> Any:
        return self.builder.apply(np.rint, self) if digits is None else self.builder.give_up()

    def __bool__(self) -> bool:
        condition = self.builder.value(self, BOOL)
        if condition not in self.builder.assumed:
            self.builder.undecided = self.builder.undecided or condition
            raise Interruption
        return self.builder.assumed[condition]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *items: Any, **keywords: Any) -> Any:
        return self.builder.apply(ufunc, *items) if method == "__call__" and not keywords else self.builder.give_up()

    def __format__(self, _spec: str) -> str:
        return "..."  # Stands for the value in the message of an error that the body raises.

    def _needs_value(self, *_: Any, **__: Any) -> NoReturn:
        self.builder.give_up()

    __float__ = __int__ = __index__ = __complex__ = __hash__ = __array__ = _needs_value


numbers.Number.register(Scalar)


def _builder_of(items: Iterable[object]) -> ScalarBuilder | None:
    return next((item.builder for item in items if isinstance(item, Scalar)), None)


def _math_function(op: Op) -> Callable[..., Any]:
    """Makes a `math` function from an op. It takes symbolic scalars or plain numbers."""

    def function(*items: Any) -> Any:
        if builder := _builder_of(items):
            dtypes = (builder.floats, INT64 if op.implements is np.ldexp else builder.floats)
            return Scalar(builder, builder.node(op, *map(builder.value, items, dtypes)))
        result = op.evaluate(*(item if op.implements is np.ldexp else float(item) for item in items)).item()
        return int(result) if op.name in ("floor", "ceil", "trunc") and math.isfinite(result) else result

    return function


def _from_libm(name: str, c_name: str, on_error: Callable[[float], float]) -> Op:
    """Makes an op for a function that has no vector form, and calls the C library for each lane."""

    def scalar(x: float) -> float:
        try:
            return float(getattr(math, name)(x))
        except (ValueError, OverflowError):
            return on_error(x)

    def evaluate(x: Any) -> Any:
        return np.vectorize(scalar, [float])(x).astype(np.asarray(x).dtype)

    return elementwise.OpList().op(name, evaluate, lambda dtype: dtype, functools.partial(libm, c_name))


def c_function(pointer: Any) -> Callable[..., Any]:
    """Makes a ctypes function of numbers, which gives a double, callable on symbolic scalars."""
    if pointer.restype is not ctypes.c_double or not set(pointer.argtypes or [None]) <= _C_NUMBERS:
        return pointer  # type: ignore[no-any-return]
    address, dtypes = ctypes.cast(pointer, ctypes.c_void_p).value or 0, list(map(np.dtype, pointer.argtypes))
    evaluate, body = np.vectorize(pointer, [float]), functools.partial(c_call, address)
    op = elementwise.OpList().op("c_call", evaluate, lambda *_: np.dtype(float), body)

    def function(*items: Any) -> Any:
        if not (builder := _builder_of(items)):
            return pointer(*items)
        value = builder.node(op, *itertools.starmap(builder.value, zip(items, dtypes, strict=True)))
        return Scalar(builder, builder.value(Scalar(builder, value), builder.floats))

    return function


_NUMPY_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_NUMPY_NAMES |= {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}
_SAME_NAMES = """exp exp2 expm1 log log1p log2 log10 sqrt cbrt sin cos tan sinh cosh tanh hypot fabs floor ceil trunc
copysign isnan isinf isfinite fmod degrees radians ldexp nextafter""".split()
_MATH = {
    name: _math_function(_OPS[getattr(np, _NUMPY_NAMES.get(name, name))]) for name in (*_NUMPY_NAMES, *_SAME_NAMES)
}
_MATH |= {
    name: _math_function(_from_libm(name, c_name, on_error))
    for name, c_name, on_error in (
        ("erf", "erf", float),
        ("erfc", "erfc", float),
        ("lgamma", "lgamma", lambda _: math.inf),
        ("gamma", "tgamma", lambda x: math.nan if x <= -1 else math.copysign(math.inf, x)),
    )
}
_log, _hypot = _MATH["log"], _MATH["hypot"]
_MATH["log"] = lambda x, *base: _log(x) / _log(*base) if base else _log(x)
_MATH["hypot"] = lambda *sides: functools.reduce(_hypot, sides[1:], abs(sides[0]))
_MATH["modf"] = lambda x: (np.copysign(np.where(np.isinf(x), 0.0, x - np.trunc(x)), x), np.trunc(x * 1.0))
_MATH["isclose"] = lambda a, b, *, rel_tol=1e-9, abs_tol=0.0: (
    (a == b) | ((abs(a - b) < math.inf) & (abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)))
)

MATH = types.ModuleType("math")
vars(MATH).update(vars(math) | _MATH)
#: The symbolic replacements for `math` and its functions, by the `id` of the original.
REPLACEMENTS = {id(math): MATH} | {id(getattr(math, name)): function for name, function in _MATH.items()}


def _min_or_max(builtin: Any, beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Makes a version of `min` or `max` that uses selects instead of branches."""

    def function(*items: Any, **keywords: Any) -> Any:
        items = tuple(items[0]) if len(items) == 1 else items
        if keywords or not (builder := _builder_of(items)):
            return builtin(items, **keywords)
        return functools.reduce(lambda best, new: builder.choose(beats(new, best), new, best), items)

    return function


def _conversion(builtin: type) -> type:
    """Makes a version of `float`, `int` or `bool` that also casts symbolic scalars."""

    class Meta(type):
        def __instancecheck__(cls, item: Any) -> bool:
            return item.builder.give_up() if isinstance(item, Scalar) else isinstance(item, builtin)

        def __call__(cls, item: Any = 0) -> Any:
            if not isinstance(item, Scalar):
                return builtin(item)
            return Scalar(item.builder, item.builder.value(item, item.builder.dtype_of(builtin())))

    return Meta(builtin.__name__, (), {"dtype": np.dtype(builtin)})


_CONVERSIONS: dict[type, type] = {builtin: _conversion(builtin) for builtin in (float, int, bool)}
BUILTINS = vars(builtins) | {
    "max": _min_or_max(max, operator.gt),
    "min": _min_or_max(min, operator.lt),
    **{builtin.__name__: conversion for builtin, conversion in _CONVERSIONS.items()},
    "type": lambda item: (
        item.builder.give_up() if isinstance(item, Scalar) else _CONVERSIONS.get(type(item), type(item))
    ),
    "isinstance": lambda item, kinds: item.builder.give_up() if isinstance(item, Scalar) else isinstance(item, kinds),
    "__import__": lambda name, *args: MATH if name == "math" else builtins.__import__(name, *args),
}
