"""Symbolic sizes, with which one compilation serves many shapes.

A `Size` acts as the number that it is in this call. Each sum or product of sizes is recorded as a formula, and each
comparison as a guard. Code that needs a real int *pins* the size, with a guard on its value. For any sizes that pass
all the guards, the compiler would have made the same decisions, so what it made needs only its numbers filled in.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

FORMULAS: ContextVar[Formulas | None] = ContextVar("fusedflow_formulas", default=None)


class NeedsFixedSizes(BaseException):
    """Ends a compilation with symbolic sizes. No handler of errors must mistake it for one."""


def need_fixed_sizes() -> None:
    if FORMULAS.get():
        raise NeedsFixedSizes


def is_guessing() -> bool:
    return (formulas := FORMULAS.get()) is not None and formulas.is_guess


class Later(NamedTuple):
    """A call that is made once the sizes are known."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


def later(function: Callable[P, R], /, *args: P.args, **_: P.kwargs) -> R:
    """Calls the function, at once if sizes are fixed. Only within tuples may the arguments hold sizes."""
    return Later(function, args) if FORMULAS.get() else function(*args)  # type: ignore[return-value, call-arg]


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """An LRU cache for a function of sizes. A compilation with symbolic ones has its own, which goes when it does."""
    fixed = functools.lru_cache(maxsize=1024)(function)

    @functools.wraps(function)
    def call(*args: Any) -> R:
        formulas = FORMULAS.get()
        result: R = (fixed if formulas is None else formulas.cache_of(function))(*args)
        return result

    return call  # type: ignore[return-value]


class Formulas:
    """Straight-line Python from the sizes of the inputs to all that has been computed from them."""

    def __init__(self, is_guess: bool = False) -> None:
        #: Whether no size has changed yet, so that any might.
        self.is_guess = is_guess
        #: The parameters of the function that the lines make.
        self.parameters: dict[str, None] = {}
        #: The sizes of the inputs, by their values in this call.
        self.sizes: dict[int, Size] = {}
        self.cache_of: Callable[[Callable[..., Any]], Any] = functools.cache(functools.cache)
        self._lines: dict[str, None] = {}
        self._symbols: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self.parameters)

    def define(self, kind: type[_Symbol], expression: str, value: Any) -> Any:
        """The symbol of an expression. Equal expressions share one."""
        if (symbol := self._symbols.get(expression)) is None:
            symbol = self._symbols[expression] = kind(self, f"v{len(self._symbols)}", value)
            self._lines[f"{symbol.name} = {expression}"] = None
        return symbol

    def guard(self, condition: str, holds: bool) -> bool:
        self._lines[f"if {'not ' * holds}({condition}): return None"] = None
        return holds

    def name(self, value: Any) -> str:
        if type(value) in (int, bool):
            return f"({value})"
        # Some Pythons never free a name that code has used, so every compilation uses the same ones.
        name = self._names.setdefault(id(value), f"g{len(self._names)}")
        self._objects[name] = value
        return name

    def text(self, value: Any) -> str:
        return self._formula(value) or self.name(value)

    def _formula(self, value: Any) -> str:
        """The expression of a value, or "" if it does not depend on the sizes."""
        kind = type(value)
        if issubclass(kind, _Symbol):
            return str(value.name)
        if kind is Later:
            return f"{self.name(value.function)}(*{self.text(value.args)})"
        if kind is slice or hasattr(kind, "stands_for"):
            parts, make = (value.start, value.stop, value.step), getattr(kind, "stands_for", slice)
            return (found := self._formula(parts)) and f"{self.name(make)}(*{found})"
        if not issubclass(kind, tuple) or not any(formulas := list(map(self._formula, value))):
            return ""
        items = "".join(f"{formula or self.name(item)}, " for formula, item in zip(formulas, value, strict=True))
        return f"({items})" if kind is tuple else f"{self.name(kind)}({items})"

    def function(self, result: Any) -> Callable[..., Any]:
        """Compiles a function of the parameters. It gives `result` for their sizes, or None if a guard fails."""
        writer = Formulas()  # Caches may keep this one alive, so it must not hold the result's objects.
        namespace = writer._objects = dict(self._objects)
        writer._names = dict(self._names)
        lines = [f"def resized({', '.join(self.parameters)}):", *self._lines, f"return {writer.text(result)}"]
        exec(compile("\n    ".join(lines), "<fusedflow sizes>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("resized")
        return function


class _Symbol:
    __slots__ = ("_formulas", "name", "value")

    def __init__(self, formulas: Formulas, name: str, value: Any) -> None:
        self._formulas, self.name, self.value = formulas, name, value

    @property
    def formulas(self) -> Formulas:
        assert self._formulas is FORMULAS.get(), "a symbolic size has outlived its compilation"
        return self._formulas

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        if any(not isinstance(x, _Symbol) and type(x).__module__ not in ("builtins", "numpy") for x in operands):
            return NotImplemented
        return getattr(ufunc, method)(*map(pinned, operands), **kwargs)

    def __float__(self) -> float:
        return float(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __format__(self, spec: str) -> str:
        return format(pinned(self), spec)

    def __repr__(self) -> str:
        return repr(pinned(self))


def _arithmetic(function: Callable[[Any, Any], Any], sign: str, is_reflected: bool = False) -> Any:
    neutral = {"+": 0, "*": 1}.get(sign) if is_reflected else {"+": 0, "-": 0, "*": 1, "//": 1}.get(sign)

    def method(self: Size, other: Any) -> Any:
        if (kind := type(other)) not in _NUMBERS:
            return NotImplemented
        if kind in (int, bool) and type(self.value) is int and (other == neutral or (sign == "*" and not other)):
            return self if other == neutral else 0
        formulas = self.formulas
        name, number = (other.name, other.value) if kind is Size else (formulas.name(other), other)
        if is_reflected:
            expression, value = f"{name} {sign} {self.name}", function(number, self.value)
        else:
            expression, value = f"{self.name} {sign} {name}", function(self.value, number)
        if type(value) is bool:
            return value if self is other else formulas.guard(expression, value)
        return formulas.define(Size, expression, value)

    return method


def _both_ways(function: Callable[[Any, Any], Any], sign: str) -> tuple[Any, Any]:
    return _arithmetic(function, sign), _arithmetic(function, sign, is_reflected=True)


def _unary(function: Callable[..., Any]) -> Any:
    return lambda self, *args: computed(function, self, *args)


class Size(_Symbol):
    """A number that follows from the sizes of the inputs, or a message that names one."""

    __slots__ = ()

    __add__, __radd__ = _both_ways(operator.add, "+")
    __sub__, __rsub__ = _both_ways(operator.sub, "-")
    __mul__, __rmul__ = _both_ways(operator.mul, "*")
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, "//")
    __mod__, __rmod__ = _both_ways(operator.mod, "%")
    __pow__, __rpow__ = _both_ways(operator.pow, "**")
    __lshift__, __rlshift__ = _both_ways(operator.lshift, "<<")
    __rshift__, __rrshift__ = _both_ways(operator.rshift, ">>")
    __lt__, __le__ = _arithmetic(operator.lt, "<"), _arithmetic(operator.le, "<=")
    __gt__, __ge__ = _arithmetic(operator.gt, ">"), _arithmetic(operator.ge, ">=")
    __neg__, __abs__, __round__ = _unary(operator.neg), _unary(abs), _unary(round)
    __ceil__, __floor__, bit_length = _unary(math.ceil), _unary(math.floor), _unary(int.bit_length)
    _equals = _arithmetic(operator.eq, "==")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __eq__(self, other: object) -> Any:
        return self._formulas is FORMULAS.get() and (self is other or self._equals(other))

    def __hash__(self) -> int:
        """A miss in a dict is not guarded. It makes sizes that might be equal count as different, which is safe."""
        return hash(self.value)

    def __bool__(self) -> bool:
        return self.formulas.guard(self.name, bool(self.value))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


_NUMBERS = (int, Size, float, bool)


class SizedArray(_Symbol):
    """A constant array whose values follow from the sizes, as the divisor of a mean does."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_layout = name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags", "base")
        return getattr(self.value if is_layout else pinned(self), name)

    def __getitem__(self, index: Any) -> Any:
        return computed(operator.getitem, self, index)

    def __eq__(self, other: object) -> Any:
        return decided(operator.eq, self, other)

    def __bool__(self) -> bool:
        return decided(bool, self)


def example(value: Any) -> Any:
    """What a value is in this call. No guard records the use, so it must not decide anything that others would not."""
    return value.value if issubclass(type(value), _Symbol) else value


def _examples(value: Any) -> Any:
    """The same, within tuples and spans too. A value that has no symbols is returned itself."""
    if hasattr(kind := type(value), "stands_for"):
        return kind.stands_for(*map(example, (value.start, value.stop, value.step)))
    if kind is not tuple:
        return example(value)
    items = tuple(map(_examples, value))
    return value if all(map(operator.is_, items, value)) else items


def pinned(value: Any) -> Any:
    """What a value is in this call, and now must be in any other."""
    if type(value) is Size:
        value.formulas.guard(f"{value.name} == {value.formulas.name(value.value)}", True)
    elif type(value) is SizedArray:
        value.formulas.guard(f"{value.name}.tobytes() == {value.formulas.name(value.value.tobytes())}", True)
    return example(value)


def as_int(number: Any) -> int:
    """Like `int`, which would pin a size."""
    result: int = number if type(number) is Size and isinstance(number, int) else computed(int, number)
    return result


def computed(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls a pure function that gives a number, or an array of a fixed shape. It is symbolic if an argument is."""
    if (formulas := FORMULAS.get()) is None or (examples := _examples(args)) is args:
        return function(*args)
    value = function(*examples)
    call = f"{formulas.name(function)}({', '.join(map(formulas.text, args))})"
    return formulas.define(SizedArray if isinstance(value, np.ndarray | np.generic) else Size, call, value)


def decided(test: Callable[..., Any], /, *args: Any) -> bool:
    """Calls a pure test, with a guard on its outcome alone."""
    outcome = computed(test, *args)
    return outcome.formulas.guard(outcome.name, bool(outcome.value)) if isinstance(outcome, _Symbol) else bool(outcome)
