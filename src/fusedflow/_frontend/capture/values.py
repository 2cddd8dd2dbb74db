"""The values that capture works with, beside real constants, local objects and traced tensors."""

import enum
import struct
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any, NoReturn, cast

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import map_leaves
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow.errors import TraceError

PYTHON_NUMBERS = (bool, int, float, complex)
_ATOMS = frozenset({*PYTHON_NUMBERS, str, bytes, range, type(None), type(...), type(NotImplemented)})


_DESCRIPTIONS = dict.fromkeys(("Number", "Computed", "Complex"), "a number that changes") | {
    "Choice": "a value that depends on a branch",
    "Deferred": "the result of a call that is not compiled",
    "Flat": "a flat iterator",
    "Ragged": "an array whose length changes",
    "Range": "a range that changes",
    "Rows": "a list that changes with the data",
}


class _Missing(enum.Enum):
    MISSING = enum.auto()


#: Stands for an absent key, attribute or variable.
MISSING: Any = _Missing.MISSING


class UnsupportedError(TraceError):
    """Capture does not understand something. The user's handlers never see this."""


class UnprofitableError(UnsupportedError):
    """The code is understood, but it would not pay to compile it."""


class UnknownValueError(TraceError):
    """Python needs a value that only a kernel will have, as for an `if`."""


class RetryError(TraceError):
    """The capture has left a hint that it needed earlier, and must start again."""

    def __init__(self) -> None:
        super().__init__("the capture must start again")


class RaisedError(Exception):
    """Carries an exception that the plain function would raise here too. Only these reach the user's handlers."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(located(f"it raises {type(error).__name__}"))
        self.error = error
        #: The code and line of each frame that it has left, innermost first.
        self.frames: list[tuple[CodeType, int]] = []

    def with_frames(self) -> BaseException:
        """The exception, with a traceback through the lines that were interpreted."""
        self.error.args = tuple(arg.value if type(arg) is Number else arg for arg in self.error.args)
        traceback = None
        for code, line in self.frames:
            stub = compile("\n" * (line - 1) + "frame = _getframe()", code.co_filename, "exec")
            exec(stub.replace(co_name=code.co_name), namespace := {"_getframe": sys._getframe})
            traceback = TracebackType(traceback, cast(FrameType, namespace["frame"]), -1, line)
        return self.error.with_traceback(traceback)


def unsupported(reason: str) -> NoReturn:
    raise UnsupportedError(located(reason))


def natively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a pure function on real values, so any exception is the one that the plain function would meet."""
    try:
        return function(*args, **kwargs)
    except (RaisedError, TraceError, RecursionError, Warning):
        raise
    except Exception as error:
        raise RaisedError(error) from None


class Held:
    """Hides a value from code that walks nested containers."""

    def __init__(self, value: Any) -> None:
        self.value = value


class StandIn:
    """Native code must never decide anything from a stand-in, so each way of asking is refused."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        unsupported("a value that is not fixed is used in a way that cannot be compiled")

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse


@dataclass(frozen=True, eq=False, slots=True)
class Number(StandIn):
    """A Python number that the prologue reads or computes on each call."""

    symbol: str
    #: Its value in this call.
    value: Any
    #: The labels of the sources that it comes from.
    labels: frozenset[str]
    #: If it is an int `base * scale + offset`: those three. Kernels then compute it, so its relations prove checks.
    origin: "tuple[Number, int, int] | None" = None


@dataclass(frozen=True, eq=False, slots=True)
class Computed(StandIn):
    """A scalar that a kernel computes, but whose Python type is not a NumPy array's element: `float(x.sum())`.

    `max(x.sum(), 0.0)` has one of several types. Then `tag` tells which. See `type_tags.py`.
    """

    tensor: Tensor
    types: tuple[type, ...]
    tag: Tensor | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Complex(StandIn):
    """A complex number that a kernel computes. It is NumPy's if its parts are."""

    real: Any
    imag: Any


@dataclass(frozen=True, eq=False, slots=True)
class Choice(StandIn):
    """One of several values, of which the data decides: `options[which]`."""

    which: Tensor
    options: tuple[Any, ...]
    #: The place of a complex number that equals the value whichever option it is, if there is one.
    holder: int | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Range(StandIn):
    """A `range` whose bounds change between calls, or are computed."""

    start: Any
    stop: Any
    step: Any


@dataclass(eq=False, slots=True)
class Deferred(StandIn):
    """A Python object that exists only when a transform runs: `build(run, arrays)`, with the values of `tensors`."""

    build: Callable[..., Any]
    tensors: Sequence[Tensor]
    #: If it is a progress bar, what that goes through.
    items: Any = None


class Items(StandIn):
    """The only item of a list whose real items are kept in arrays."""

    __slots__ = ()

    def arrays(self) -> Sequence[Tensor]:
        raise NotImplementedError

    def unpacker(self) -> Callable[..., list[Any]]:
        """A function that makes the real list from the contents of `arrays`."""
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Flat(StandIn):
    """Stands for `array.flat`, which is also an iterator."""

    array: Tensor
    items: Iterator[Any] | None = None


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


def is_python_number(value: Any) -> bool:
    return type(value) in PYTHON_NUMBERS or type(value) is Number


def is_constant(value: Any) -> bool:
    """Whether the value is immutable all the way down, and its methods are pure."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, np.generic):
        return kind.__module__ == "numpy" and kind is not np.void
    return issubclass(kind, np.dtype | np.finfo | np.iinfo)


def value_key(value: Any) -> Hashable | None:
    """Makes a key that is equal only for constants that behave alike. Gives None for anything else."""
    kind: Any = type(value)
    if not is_constant(value):
        return None
    if issubclass(kind, np.generic):
        return kind, value.dtype, value.tobytes()
    if kind is float or kind is complex:  # By bits, since -0.0 is not 0.0 and NaN is itself.
        return kind, struct.pack("dd", value.real, value.imag)
    if kind is slice or kind is range:
        return kind, *map(value_key, (value.start, value.stop, value.step))
    if kind is tuple or kind is frozenset:
        return kind, *map(value_key, value)
    return (kind, value.dtype) if kind is np.finfo or kind is np.iinfo else (kind, value)


_CALLABLES = ("Method", "function", "method", "descriptor", "ufunc", "Dispatcher")


def describe(value: Any) -> str:
    """A name for a function or an object in a message. It runs none of the object's code."""
    if type(value) is np.ndarray:
        return f"an array of dtype {value.dtype}"
    if isinstance(value, type) or type(value).__name__.endswith(_CALLABLES):
        return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", "a function"))
    return _DESCRIPTIONS.get(type(value).__name__, "") if isinstance(value, StandIn) else f"a {type(value).__name__}"


def map_operands(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies a function to each tensor among the arguments of a NumPy call, within slices too."""

    def mapped(leaf: Any) -> Any:
        if type(leaf) is slice:  # If `mapped` called itself, that cycle would keep the function's arrays alive.
            return slice(*map_operands(function, (leaf.start, leaf.stop, leaf.step)))
        return function(leaf) if is_tensor(leaf) else leaf

    return map_leaves(mapped, value)
