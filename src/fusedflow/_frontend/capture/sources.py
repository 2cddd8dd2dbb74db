"""The values that existed before the call. Each gets a stand-in, a symbol in the prologue, and guards.

Such an *external* object stands for itself during capture, but is only ever read through the heap, and never changed.
Any other object was made during capture, so it is *local*, and is used directly.
"""

import enum
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusedflow._base.locations import is_ours
from fusedflow._base.sizes import Size, pinned
from fusedflow._frontend.capture.inputs import Inputs, is_array
from fusedflow._frontend.capture.prologue import Prologue
from fusedflow._frontend.capture.values import MISSING, PYTHON_NUMBERS, Number, is_constant, unsupported, value_key
from fusedflow._frontend.capture.varying import ShapeHistory
from fusedflow._frontend.tracing.tensor import Tensor, check_no_derivative
from fusedflow._frontend.tracing.trace import current_trace

_BASES = (OrderedDict, dict, list, deque, tuple, set, frozenset)
_UNIQUE = (
    type,
    types.ModuleType,
    types.CodeType,
    types.UnionType,
    enum.Enum,
    np.ufunc,
    type(np.sum),
    type(str.join),
    type(int.__add__),
)


def base_of(kind: type) -> Any:
    """The built-in container that a class derives from, or None."""
    return next((base for base in _BASES if issubclass(kind, base)), None)


def is_library_class(kind: type) -> bool:
    """Whether it is one of our classes, and more than a record. Its instances are known by their identity."""
    return is_ours(kind) and not issubclass(kind, tuple) and not hasattr(kind, "__dataclass_fields__")


def is_seen_by_value() -> bool:
    """Whether a capture by value would know the values here. It would not in a lane of `vmap` or a traced body."""
    trace = current_trace()
    while trace and trace.lane is None and trace.borrowed is not None:
        trace = trace.parent
    return not (trace and trace.parent)


def is_in_traced_body() -> bool:
    """Whether this is the body of `ff.scan` or its like, or a gradient rule, which may run any number of times."""
    trace = current_trace()
    while trace and trace.parent and (trace.lane is not None or trace.borrowed is not None):
        trace = trace.parent
    return bool(trace and trace.parent)


@dataclass
class History:
    """What earlier captures of one piece of code have learnt."""

    #: The latest value of each source that holds a constant, by label.
    values: dict[str, Hashable] = field(default_factory=dict)
    #: The sources that have changed. Their numbers are no longer compiled in.
    changing: set[str] = field(default_factory=set)
    shapes: ShapeHistory = field(default_factory=ShapeHistory)
    #: An estimate of the microseconds that they have taken.
    effort: float = 0
    #: Whether lengths have differed at run time, so that any which is 1 must be broadcast.
    stretches_lengths: bool = False
    #: How many times a list has been too short. Its gradient costs all of its capacity, so that starts small.
    list_overflows: int = 0
    #: A hash of each of the first ways through the branches that guards have decided.
    ways: set[int] = field(default_factory=set)
    #: The positions at which opening a number has failed.
    guarded: set[Hashable] = field(default_factory=set)
    #: Whether a standby has just turned a call away, so that its way gets code of its own.
    is_promoting: bool = False


@dataclass
class Hints:
    """What a capture has learnt before it had to start again. Loops and calls are known by their positions."""

    #: The loops to unroll, each with the reason why it cannot be native, if there is one.
    unrolled: dict[Hashable, str | None] = field(default_factory=dict)
    rolled: set[Hashable] = field(default_factory=set)
    #: The native loops whose first trip is taken by itself.
    peeled: set[Hashable] = field(default_factory=set)
    #: The calls that must run a generator expression as a loop.
    drained: set[Hashable] = field(default_factory=set)
    #: Whether `x[i : i + 3]` is checked to have three elements, so that all of NumPy's functions can take it.
    fixes_windows: bool = False
    #: Whether a guard decides if each loop has any trips, so that what it leaves is of a narrower kind.
    guards_trips: bool = False
    #: If true, `x[mask]` is a ragged array. Otherwise it is a selection, which is faster but suits fewer uses.
    compacts: bool = False
    #: How many times the program has needed the result of a deferred call.
    refusals: int = 0
    #: The results of the calls that have really been made, so that none is made again.
    results: dict[Hashable, Any] = field(default_factory=dict)
    #: Whether some list has been made short, and whether none may be, since a call could not be repeated.
    has_short_lists: bool = False
    needs_long_lists: bool = False
    #: The plan of each list that changes with the data.
    lists: dict[Hashable, Any] = field(default_factory=dict)


class Sources:
    """The external objects of one capture. It reads at most `longest` items of a container one by one."""

    def __init__(self, prologue: Prologue, inputs: Inputs, history: History, longest: float) -> None:
        self.prologue, self.inputs = prologue, inputs
        #: The labels of the constants that differ from the last capture's, and of those that the region depends on.
        self.changed: set[str] = set()
        self.pinned: set[str] = set()
        #: The labels of the ints that are read on each call.
        self.counters: set[str] = set()
        #: Called with each new array's stand-in and its symbol.
        self.on_array: Callable[[Tensor, str], None] = lambda *_: None
        self.history, self._longest = history, longest
        #: By the identity of a stand-in: itself, its symbol and its label.
        self._externals: dict[int, tuple[Any, str, str]] = {}
        #: By the identity of a real object: its stand-in.
        self._stand_ins: dict[int, Any] = {}

    def is_external(self, value: Any) -> bool:
        return id(value) in self._externals

    def symbol(self, value: Any) -> str:
        return self._externals[id(value)][1]

    def label(self, value: Any) -> str:
        return self._externals[id(value)][2]

    def adopt(self, symbol: str, label: str, is_argument: bool = False, is_static: bool = False) -> Any:
        """The stand-in for what a symbol holds, with the guards under which it is one."""
        prologue = self.prologue
        value = prologue[symbol]
        kind = type(value)
        if value is MISSING:
            prologue.guard_identity(symbol)
            return value
        if is_constant(value) and kind is not tuple and (is_static or not is_array(value)):
            return self._constant(symbol, label, is_argument, is_static)
        if id(value) in self._stand_ins and kind is not tuple and not isinstance(value, np.generic):
            if symbol != (first := self.symbol(self._stand_ins[id(value)])):
                prologue.guard(f"{symbol} is {first}")
            return self._stand_ins[id(value)]
        stand_in = value
        if issubclass(kind, _UNIQUE) or (kind is types.BuiltinFunctionType and not _is_bound(value)):
            prologue.guard_identity(symbol)
            symbol = prologue.constant(value)
        elif (is_library_class(kind) or issubclass(kind, Tensor)) and kind is not Tensor and not _is_method(value):
            prologue.guard_identity(symbol, is_weak=hasattr(kind, "__weakref__"))
        else:
            prologue.guard_type(symbol)
            if is_array(value):
                stand_in = self.inputs.array(symbol, label)
                self.on_array(stand_in, symbol)
            elif _is_method(value):
                function, owner = (self._field(symbol, label, name, True) for name in ("__func__", "__self__"))
                stand_in = types.MethodType(function, owner)
            elif kind is types.BuiltinMethodType and (cls := type(value.__self__)) in (list, dict, set, deque):
                prologue.guard_value(prologue.let(f"{symbol}.__name__"))
                method = getattr(cls, value.__name__)
                stand_in = types.MethodType(method, self._field(symbol, label, "__self__", True))
            elif issubclass(kind, tuple) and not hasattr(kind, "n_fields"):
                stand_in = tuple.__new__(kind, self._items(symbol, label, is_argument, is_static))
                if kind is tuple and not stand_in:  # There is only one empty tuple.
                    return stand_in
        self._externals[id(stand_in)] = stand_in, symbol, label
        self._stand_ins[id(value)] = stand_in
        return stand_in

    def fixed(self, value: Any, label: str) -> Any:
        """The stand-in for an object that is the same on every call."""
        return self.adopt(self.prologue.constant(value), label)

    def note(self, label: str, key: Hashable) -> None:
        """Records what a source holds in this call."""
        if self.history.values.get(label, key) != key:
            self.changed.add(label)
            self.history.changing.add(label)
        self.history.values[label] = key

    def _constant(self, symbol: str, label: str, is_argument: bool, is_static: bool) -> Any:
        value = self.prologue[symbol]
        if symbol in self.prologue.constants:
            return value
        self.note(label, value_key(value))
        may_change = label in self.history.changing or is_argument
        if may_change and not is_static and type(value) in PYTHON_NUMBERS:
            self.prologue.guard_type(symbol)
            self.counters |= {label} if type(value) is int else set()
            return Number(symbol, value, frozenset([label]))
        self.pinned.add(label)
        return self.prologue.guard_value(symbol)

    def _items(self, symbol: str, label: str, is_argument: bool = False, is_static: bool = False) -> list[Any]:
        """The stand-ins for all the items of a tuple or a list that nothing else changes."""
        prologue = self.prologue
        items = prologue[symbol]
        base = base_of(type(items))
        if (count := base.__len__(items)) > self._longest:
            unsupported(f"it uses each of the {count} items of {label}, and only {self._longest} are compiled")
        if symbol in prologue.constants:
            symbols = list(map(prologue.constant, base.__iter__(items)))
        else:
            symbol = symbol if type(items) is base else prologue.let(f"[*{prologue.constant(base.__iter__)}({symbol})]")
            prologue.guard(f"len({symbol}) == {count}")
            symbols = [prologue.let(f"{symbol}[{place}]") for place in range(count)]
        return [self.adopt(item, f"{label}[{at}]", is_argument, is_static) for at, item in enumerate(symbols)]

    def field(self, owner: Any, name: str, is_fixed: bool = False) -> Any:
        """An attribute that C code keeps, such as a function's `__code__`. A fixed one cannot be assigned to."""
        if not self.is_external(owner):
            return getattr(owner, name)
        return self._field(self.symbol(owner), self.label(owner), name, is_fixed)

    def _field(self, symbol: str, label: str, name: str, is_fixed: bool) -> Any:
        prologue = self.prologue
        label = "" if name == "__globals__" else label if name in ("__dict__", "__self__") else f"{label}.{name}"
        if is_fixed and symbol in prologue.constants:
            return self.fixed(getattr(prologue[symbol], name), label)
        return self.adopt(prologue.let(f"{symbol}.{name}"), label)

    def pin(self, number: Number) -> Any:
        """The number's value. The region then holds for that value alone."""
        if type(number.value) is not bool:
            self.pinned |= number.labels
        return self.prologue.guard_value(number.symbol)

    def key(self, value: Any) -> Any:
        """A value as a key of a real dict or set, whose hash and equality run none of the user's code."""
        kind: Any = type(value)
        if kind is Number:
            return self.pin(value)
        if is_constant(value) or kind is Size:
            return pinned(value)
        if issubclass(kind, Tensor) and value._is_scalar:
            check_no_derivative(value, "a set member or dict key")
            known = value._values("a set member or dict key")[()]
            return float(known) if isinstance(value, float) and value.__class__ is float else known
        if issubclass(kind, tuple) and kind.__hash__ is tuple.__hash__:
            return tuple.__new__(kind, map(self.key, value))
        is_by_identity = kind.__eq__ is object.__eq__ and kind.__hash__ in (object.__hash__, enum.Enum.__hash__)
        if not (is_by_identity or isinstance(value, _UNIQUE) or (is_ours(kind) and self._is_real(value))):
            unsupported(f"it uses a {kind.__name__} as a key")
        if self.is_external(value):
            self.prologue.guard_identity(self.symbol(value), is_weak=hasattr(kind, "__weakref__"))
        return value

    def _is_real(self, value: Any) -> bool:
        return not issubclass(type(value), Tensor) or hasattr(value, "_slot") or value._graph is not None


def _is_bound(function: types.BuiltinFunctionType) -> bool:
    return not isinstance(function.__self__, types.ModuleType | type | None)


def _has_self(value: Any) -> bool:
    return hasattr(type(value), "__self__") or "__self__" in getattr(value, "__dict__", ())


def _is_method(value: Any) -> bool:
    return type(value) is types.MethodType or (is_library_class(type(value)) and _has_self(value))
