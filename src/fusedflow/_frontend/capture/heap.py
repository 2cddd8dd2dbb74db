"""The objects that existed before the call. Each read of one has a source, and each write goes to a journal.

Such an *external* object stands for itself during capture, but is only ever read through this module, and never
changed. Any other object was made during capture, so it is *local*, and is used directly.
"""

import enum
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import is_ours
from fusedflow._frontend.capture.inputs import Inputs, is_array
from fusedflow._frontend.capture.prologue import Prologue
from fusedflow._frontend.capture.values import MISSING, Number, is_constant, unsupported, value_key
from fusedflow._frontend.tracing.tensor import Tensor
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


class Accessors(NamedTuple):
    """How one kind of mapping from keys to values is used. `get` takes a default."""

    get: Callable[[Any, Any, Any], Any]
    set: Callable[[Any, Any, Any], None]
    delete: Callable[[Any, Any], None]


def _get_slot(owner: Any, descriptor: Any, default: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return default


ITEMS = Accessors(dict.get, dict.__setitem__, dict.__delitem__)
ORDERED_ITEMS = Accessors(dict.get, OrderedDict.__setitem__, OrderedDict.__delitem__)
CLASS_ATTRIBUTES = Accessors(
    lambda cls, name, default: vars(cls).get(name, default), type.__setattr__, type.__delattr__
)
#: The keys are the descriptors of slots, or that of a cell's contents.
SLOTS = Accessors(
    _get_slot, lambda owner, slot, value: slot.__set__(owner, value), lambda owner, slot: slot.__delete__(owner)
)
CONTENTS = vars(types.CellType)["cell_contents"]


@dataclass
class History:
    """What earlier captures of one piece of code have learnt."""

    #: The latest value of each source that holds a constant, by label.
    values: dict[str, Hashable] = field(default_factory=dict)
    #: The sources that have changed. Their numbers are no longer compiled in.
    changing: set[str] = field(default_factory=set)


@dataclass
class JournalEntry:
    """An entry in the journal: `function(owner, *arguments)`."""

    function: Callable[..., Any]
    owner: Any
    arguments: tuple[Any, ...]


@dataclass
class _Table:
    """What is known of an external mapping. Until it is complete, `items` has only the keys that were used."""

    items: dict[Any, Any] = field(default_factory=dict)
    stores: list[JournalEntry] = field(default_factory=list)
    latest: dict[Any, JournalEntry] = field(default_factory=dict)
    is_complete: bool = False


@dataclass
class _Sequence:
    """What is known of an external list or deque. Appending needs no knowledge of it, so a log can keep growing."""

    appended: list[Any] = field(default_factory=list)
    #: Once all of it has been needed: the items that it had, and a local copy that is changed in its place.
    original: list[Any] = field(default_factory=list)
    copy: Any = None


class Heap:
    """The external objects of one capture. It reads at most `longest` items of a container one by one."""

    def __init__(self, prologue: Prologue, inputs: Inputs, history: History, longest: float) -> None:
        self.prologue, self.inputs = prologue, inputs
        #: The labels of the constants that differ from the last capture's, and of those that the region depends on.
        self.changed: set[str] = set()
        self.pinned: set[str] = set()
        self.has_written = False
        #: Called with each new array's stand-in and its symbol.
        self.on_array: Callable[[Tensor, str], None] = lambda *_: None
        self.history, self._longest = history, longest
        #: By the identity of a stand-in: itself, its symbol and its label.
        self._externals: dict[int, tuple[Any, str, str]] = {}
        #: By the identity of a real object: its stand-in.
        self._stand_ins: dict[int, Any] = {}
        self._tables: dict[tuple[int, Accessors], tuple[Any, _Table]] = {}
        self._sequences: dict[int, tuple[Any, _Sequence]] = {}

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
            elif issubclass(kind, tuple) and not hasattr(kind, "n_fields"):
                stand_in = tuple.__new__(kind, self._items(symbol, label, is_argument, is_static))
                if kind is tuple and is_constant(stand_in):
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
        may_change = label in self.history.changing or (is_argument and type(value) is float)
        if may_change and not is_static and type(value) in (int, float, complex):
            self.prologue.guard_type(symbol)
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

    def get(self, access: Accessors, owner: Any, key: Any, label: str | None = None) -> Any:
        """The value under a key, or `MISSING`."""
        if not self.is_external(owner):
            return access.get(owner, key, MISSING)
        table = self._table(access, owner)
        if key not in table.items and not table.is_complete:
            symbol = self._read(access, owner, key)
            table.items[key] = self.adopt(symbol, label or self._item_label(owner, key))
        return table.items.get(key, MISSING)

    def _read(self, access: Accessors, owner: Any, key: Any) -> str:
        """A key that is present is read in the fastest way. If it has gone, the error makes the prologue miss."""
        prologue, name = self.prologue, self.prologue.constant(key)
        # A class is always a constant, and its namespace is a live view.
        symbol = prologue.constant(vars(owner)) if access is CLASS_ATTRIBUTES else self.symbol(owner)
        if access is SLOTS:
            is_present = key is CONTENTS and prologue.is_live and _get_slot(owner, key, MISSING) is not MISSING
            return (
                prologue.let(f"{symbol}.cell_contents")
                if is_present
                else prologue.call(_get_slot, symbol, name, "MISSING")
            )
        if access is not CLASS_ATTRIBUTES and type(owner) is not dict:
            return prologue.call(dict.get, symbol, name, "MISSING")
        return prologue.let(
            f"{symbol}[{name}]" if prologue.is_live and key in prologue[symbol] else f"{symbol}.get({name}, MISSING)"
        )

    def _item_label(self, owner: Any, key: Any) -> str:
        return f"{self.label(owner)}[{key!r}]" if is_constant(key) else f"{self.label(owner)}[{id(key)}]"

    def set(self, access: Accessors, owner: Any, key: Any, value: Any) -> None:
        """Stores a value, or deletes the key if the value is `MISSING`."""
        function, arguments = (access.delete, (key,)) if value is MISSING else (access.set, (key, value))
        if not self.is_external(owner):
            function(owner, *arguments)
            return
        self._check_may_write(owner)
        table = self._table(access, owner)
        earlier = table.latest.pop(key, None)
        if earlier and value is not MISSING:  # Nothing can have seen the earlier value, so it is never made.
            earlier.arguments, table.latest[key] = arguments, earlier
        else:
            table.stores.append(JournalEntry(function, owner, arguments))
            if value is not MISSING:
                table.latest[key] = table.stores[-1]
        table.items[key] = value
        if table.is_complete and value is MISSING:
            del table.items[key]

    def _table(self, access: Accessors, owner: Any) -> _Table:
        return self._tables.setdefault((id(owner), access), (owner, _Table()))[1]

    def _sequence(self, owner: Any) -> _Sequence:
        return self._sequences.setdefault(id(owner), (owner, _Sequence()))[1]

    def _check_may_write(self, owner: Any) -> None:
        self.has_written = True
        trace = current_trace()
        while trace and trace.parent:
            if trace.lane is None:
                unsupported(f"a body that is traced cannot change {self.label(owner) or 'a global'}. Return the value")
            trace = trace.parent

    def append(self, owner: Any, item: Any) -> None:
        self._check_may_write(owner)
        sequence = self._sequence(owner)
        (sequence.appended if sequence.copy is None else sequence.copy).append(item)

    def length(self, owner: Any) -> Any:
        """The length of an external list, as a number that may change."""
        sequence, prologue = self._sequence(owner), self.prologue
        if sequence.copy is not None:
            return len(sequence.copy)
        expression = f"{prologue.call(list.__len__, self.symbol(owner))} + {len(sequence.appended)}"
        return self.adopt(prologue.let(expression), f"len({self.label(owner)}) + {len(sequence.appended)}")

    def item(self, owner: Any, index: Any) -> Any:
        """One item of an external list, without reading the others. It is `MISSING` if that cannot be done."""
        sequence, prologue = self._sequence(owner), self.prologue
        place = index.value if type(index) is Number else index
        if sequence.copy is not None or (sequence.appended and type(index) is Number):
            return MISSING
        if -len(sequence.appended) <= place < 0:
            return sequence.appended[place]
        place += len(sequence.appended) if place < 0 else 0
        if not -list.__len__(owner) <= place < list.__len__(owner):
            return MISSING
        where, name = (index.symbol, "...") if type(index) is Number else (str(place), place)
        return self.adopt(prologue.call(list.__getitem__, self.symbol(owner), where), f"{self.label(owner)}[{name}]")

    def contents(self, owner: Any, will_change: bool = False) -> Any:
        """A built-in container of stand-ins that holds what `owner` does. A dict's is changed only through `set`."""
        base = base_of(type(owner))
        if not self.is_external(owner) or base is tuple:
            return owner
        if will_change:
            self._check_may_write(owner)
        if issubclass(base, dict):
            return self._complete(ITEMS if base is dict else ORDERED_ITEMS, owner, base)
        sequence = self._sequence(owner)
        if sequence.copy is None:
            sequence.original = self._all(base, owner)
            if base is list or base is deque:
                sequence.copy = base(sequence.original, *([self.field(owner, "maxlen")] if base is deque else []))
                sequence.copy.extend(sequence.appended)
            else:  # A set of our own might iterate in another order.
                sequence.copy = dict.fromkeys(map(self.key, sequence.original)).keys()
        return sequence.copy

    def _all(self, base: Any, owner: Any) -> list[Any]:
        prologue = self.prologue
        if type(owner) is base and not owner and prologue.is_live:
            prologue.guard(f"not {self.symbol(owner)}")
            return []
        if base.__len__(owner) > self._longest:
            unsupported(f"it uses each item of {self.label(owner)}, and only {self._longest} are compiled")
        return self._items(
            prologue.let(f"[*{prologue.constant(base.__iter__)}({self.symbol(owner)})]"), self.label(owner)
        )

    def _complete(self, access: Accessors, owner: Any, base: Any) -> dict[Any, Any]:
        table = self._table(access, owner)
        if not table.is_complete:
            keys = map(self.key, self._all(base, owner))
            table.items, table.is_complete = base((key, self.get(access, owner, key)) for key in keys), True
            for store in table.stores:
                store.function(table.items, *store.arguments)
        return table.items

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
        if is_constant(value):
            return value
        if issubclass(kind, Tensor) and value._is_scalar:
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

    def journal(self) -> list[JournalEntry]:
        """The stores that bring the external objects to their final state."""
        stores = [store for _, table in self._tables.values() for store in table.stores]
        for owner, sequence in self._sequences.values():
            base, new = base_of(type(owner)), sequence.appended
            if sequence.copy is not None:
                old, now = sequence.original, list(sequence.copy)
                if base is not list and base is not deque:
                    continue
                is_prefix = len(old) <= len(now) and all(map(operator.is_, old, now))
                new = now[len(old) :] if is_prefix else now
                if not is_prefix:
                    stores.append(JournalEntry(base.clear, owner, ()))
            stores += [JournalEntry(base.append, owner, (item,)) for item in new]
        return stores

    def guard_no_aliases(self, stores: Iterable[JournalEntry]) -> None:
        """Guards that each object that was changed is none of those that were taken to be others."""
        changed = {id(store.owner) for store in stores}
        by_kind: dict[type, dict[int, str]] = {}
        for owner, _ in (*self._tables.values(), *self._sequences.values()):
            by_kind.setdefault(type(owner), {})[id(owner)] = self.symbol(owner)
        for group in by_kind.values():
            symbols = list(group.values())
            if changed & group.keys() and len(symbols) > 1 and not self.prologue.constants.keys() >= set(symbols):
                self.prologue.guard_distinct(symbols)


def _is_bound(function: types.BuiltinFunctionType) -> bool:
    return not isinstance(function.__self__, types.ModuleType | type | None)


def _has_self(value: Any) -> bool:
    return hasattr(type(value), "__self__") or "__self__" in getattr(value, "__dict__", ())


def _is_method(value: Any) -> bool:
    return type(value) is types.MethodType or (is_library_class(type(value)) and _has_self(value))
