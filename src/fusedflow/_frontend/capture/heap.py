"""The contents of external objects as capture sees them: read lazily, and changed only in a journal."""

import math
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusedflow._frontend.capture.inputs import Inputs
from fusedflow._frontend.capture.prologue import Prologue
from fusedflow._frontend.capture.sources import History, Sources, base_of, is_in_traced_body
from fusedflow._frontend.capture.values import MISSING, Number, is_constant, natively, unsupported, value_key
from fusedflow._frontend.tracing.trace import current_trace

# A longer container is data rather than structure. Guarding each item would cost more than compiling saves.
_LONGEST = 1024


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
MEMBERS = Accessors(
    lambda owner, key, default: key in owner or default, lambda owner, key, _: set.add(owner, key), set.discard
)
CONTENTS = vars(types.CellType)["cell_contents"]


@dataclass(frozen=True)
class Place:
    """A key of one object."""

    access: Accessors
    owner: Any = field(compare=False)
    key: Any
    identity: int

    @property
    def address(self) -> tuple[Accessors, Any, Any]:
        return self.access, self.owner, self.key


class _Overlay(NamedTuple):
    """The stores that the body of a native loop makes to older objects, and the most trips that the loop can have."""

    stores: dict[Place, Any]
    most_trips: int


class Birth(NamedTuple):
    """Where a local object was made."""

    value: Any
    scope: tuple[object, ...]
    #: The overlays that were open.
    loops: tuple[_Overlay, ...]
    site: Hashable


@dataclass(eq=False)
class JournalEntry:
    """A change that is made once the kernels have run: `function(owner, *arguments)`."""

    function: Callable[..., Any]
    owner: Any
    arguments: tuple[Any, ...]


@dataclass
class _Table:
    """What is known of an external mapping. Until it is complete, `items` has only the keys that were used."""

    items: dict[Any, Any] = field(default_factory=dict)
    changes: list[JournalEntry] = field(default_factory=list)
    #: For each key, the stores since it was last deleted.
    stores: dict[Any, list[JournalEntry]] = field(default_factory=dict)
    #: The label of each key that has been read. `MISSING` stands for one that differs between calls.
    keys_read: dict[Any, str] = field(default_factory=dict)
    is_complete: bool = False
    #: The stores whose keys are `Number`s. Any later use of the mapping pins those.
    unplaced: list[JournalEntry] = field(default_factory=list)


@dataclass
class _Sequence:
    """What is known of an external list or deque. Appending needs no knowledge of it, so a log can keep growing."""

    changes: list[JournalEntry] = field(default_factory=list)
    #: Once all of it has been needed, a local copy that is changed in its place.
    copy: Any = None

    @property
    def appended(self) -> list[Any] | None:
        """The new items, if nothing else has changed, and no copy has been made."""
        if self.copy is not None or any(change.function.__name__ != "append" for change in self.changes):
            return None
        return [change.arguments[0] for change in self.changes]


def _is_only_thread() -> bool:
    return all(t is threading.current_thread() or t.name.startswith("fusedflow-") for t in threading.enumerate())


class Heap(Sources):
    """The external objects of one capture. If it `may_split`, what Python does better is left to Python."""

    def __init__(self, prologue: Prologue, inputs: Inputs, history: History, may_split: bool) -> None:
        super().__init__(prologue, inputs, history, _LONGEST if may_split else math.inf)
        #: The changes, in the program's order.
        self.journal: list[JournalEntry] = []
        #: Whether it changes something that it has read, which another thread must not do at the same time.
        self.reads_and_writes = False
        #: The labels of the numbers that it has taken for constants, and then changed.
        self.advanced: set[str] = set()
        #: By identity: where the local objects that may be changed were made, and the rows of lists that have those.
        self.births: dict[int, Birth] = {}
        self.rows: dict[int, Any] = {}
        #: `merge(new, old)` gives the value that a store under a predicate leaves.
        self.merge: Callable[[Any, Any], Any]
        #: Whether a native loop has failed because it adds a key, which only its first trip does.
        self.wants_first_store = False
        #: While a model is differentiated: for each key that has been used, the scope of a store that came first.
        self.first_uses: dict[tuple[int, Any], tuple[object, ...] | None] | None = None
        self._overlays: list[_Overlay] = []
        self._may_split = may_split
        self._tables: dict[tuple[int, Accessors], tuple[Any, _Table]] = {}
        self._sequences: dict[int, tuple[Any, _Sequence]] = {}

    def get(self, access: Accessors, owner: Any, key: Any, label: str | None = None) -> Any:
        """The value under a key, or `MISSING`."""
        if self.first_uses is not None:
            self.first_uses.setdefault((id(owner), key), None)
        for overlay in reversed(self._overlays):
            if (place := Place(access, owner, key, id(owner))) in overlay.stores:
                return overlay.stores[place]
        if not self.is_external(owner):
            return access.get(owner, key, MISSING)
        table = self._table(access, owner)
        if key not in table.items and not table.is_complete:
            table.keys_read[key] = label = label or self._item_label(owner, key)
            table.items[key] = self.adopt(self._read(access, owner, key), label)
        return table.items.get(key, MISSING)

    def _read(self, access: Accessors, owner: Any, key: Any) -> str:
        """Emits a read. One of a key that is present is direct: if the key has gone, the error fails the guard."""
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
            return prologue.call(access.get, symbol, name, "MISSING")
        return prologue.let(
            f"{symbol}[{name}]" if prologue.is_live and key in prologue[symbol] else f"{symbol}.get({name}, MISSING)"
        )

    def _item_label(self, owner: Any, key: Any) -> str:
        return f"{self.label(owner)}[{key!r}]" if is_constant(key) else f"{self.label(owner)}[{id(key)}]"

    def set(self, access: Accessors, owner: Any, key: Any, value: Any) -> None:
        """Stores a value, or deletes the key if the value is `MISSING`."""
        if self.first_uses is not None:
            self.first_uses.setdefault((id(owner), key), self.scope())
        if not self.is_young(owner):
            value = self._conditional(value, self.get(access, owner, key), may_be_unset=key is CONTENTS)
            if self.loops_since(owner):
                self._overlays[-1].stores[Place(access, owner, key, id(owner))] = value
                return
        function, arguments = (access.delete, (key,)) if value is MISSING else (access.set, (key, value))
        if not self.is_external(owner):
            function(owner, *arguments)
            return
        table = self._table(access, owner)
        self.reads_and_writes |= table.is_complete or key in table.keys_read or MISSING in table.keys_read
        old = table.items.get(key)
        if key in table.keys_read and type(old) in (int, float) and value_key(value) != value_key(old):
            self.advanced.add(table.keys_read[key])
        table.changes.append(change := self._record(function, owner, arguments))
        table.items[key] = value
        if value is MISSING:
            self._check_no_rival(owner)
            table.stores.pop(key, None)
            if table.is_complete:
                del table.items[key]
            return
        # An overwritten value is never made. The first store is kept, since it fixes the order of a dict's keys.
        stores = table.stores.setdefault(key, [])
        if len(stores) == 2:
            self.journal.remove(superseded := stores.pop())
            table.changes.remove(superseded)
        if stores and not is_constant(stores[0].arguments[1]):
            stores[0].arguments = stores[0].arguments[0], value
        stores.append(change)

    def is_unchanged(self, access: Accessors, owner: Any) -> bool:
        """Whether a mapping is external, and still holds what it did before the call."""
        table = self._tables.get((id(owner), access), (owner, _Table()))[1]
        return self.is_external(owner) and not table.changes and not table.unplaced

    def get_by_number(self, access: Accessors, owner: Any, key: Number) -> Any:
        """`get` on a mapping that is unchanged, for whichever key a call has."""
        self._table(access, owner).keys_read[MISSING] = label = f"{self.label(owner)}[...]"
        symbol = self.prologue.call(access.get, self.symbol(owner), key.symbol, "MISSING")
        return self.adopt(symbol, label, is_argument=access is not MEMBERS)

    def set_by_number(self, access: Accessors, owner: Any, key: Number, value: Any) -> None:
        """`set` on an external mapping, for whichever key a call has, as in `losses[step] = loss`."""
        table = self._tables.setdefault((id(owner), access), (owner, _Table()))[1]
        self.reads_and_writes |= table.is_complete or bool(table.keys_read)
        table.unplaced.append(self._record(access.set, owner, (key, value)))

    def _conditional(self, new: Any, old: Any, may_be_unset: bool) -> Any:
        """What a store leaves in an object that is older than the current loop or branch."""
        trace = current_trace()
        assert trace is not None
        if not may_be_unset and (old is MISSING or new is MISSING):
            self.wants_first_store = True
            unsupported("it adds or removes an attribute or a key in a native loop or branch")
        if is_in_traced_body() or trace.lane is not None:
            unsupported("a body that is traced changes an object in a native loop or branch")
        return self.merge(new, old) if trace.predicate else new

    # Native loops and branches

    def scope(self) -> tuple[object, ...]:
        """The native loops and the predicates round the current point. It is empty for code that runs just once."""
        found: list[object] = []
        trace = current_trace()
        while trace:
            found += filter(None, (trace.predicate, trace.borrowed is not None and trace))
            trace = trace.parent
        return tuple(found)

    def note_birth(self, value: Any, site: Hashable) -> None:
        self.births.setdefault(id(value), Birth(value, self.scope(), tuple(self._overlays), site))

    def is_young(self, owner: Any) -> bool:
        """Whether every change to an object here is made exactly once after it was made."""
        return (self.births[id(owner)].scope if id(owner) in self.births else ()) == self.scope()

    def loops_since(self, owner: Any) -> list[int]:
        """The most trips of each native loop that has been entered since an object was made."""
        older = self.births[id(owner)].loops if id(owner) in self.births else ()
        return [overlay.most_trips for overlay in self._overlays if not any(overlay is other for other in older)]

    def site_of(self, owner: Any) -> Hashable:
        """What a list is known by in another capture. It is None for one that was not seen to be made."""
        return self.label(owner) if self.is_external(owner) else getattr(self.births.get(id(owner)), "site", None)

    @contextmanager
    def overlay(self, most_trips: int) -> Iterator[dict[Place, Any]]:
        """Diverts the stores to older objects, while the body of a native loop is traced."""
        self._overlays.append(_Overlay({}, most_trips))
        try:
            yield self._overlays[-1].stores
        finally:
            self._overlays.pop()

    def before_overlay(self, place: Place) -> Any:
        innermost = self._overlays.pop()
        try:
            return self.get(*place.address)
        finally:
            self._overlays.append(innermost)

    def put_in_rows(self, owner: Any, rows: Any) -> None:
        """From now on a list's items, or for an external list its new ones, are kept in `rows`."""
        self.rows[id(owner)] = rows
        if self.is_external(owner):
            self._sequence(owner)
            self.journal.append(JournalEntry(list.extend, owner, (rows,)))
        else:
            owner[:] = [rows]

    # Sequences

    def _table(self, access: Accessors, owner: Any) -> _Table:
        table = self._tables.setdefault((id(owner), access), (owner, _Table()))[1]
        while table.unplaced:
            table.changes.append(change := table.unplaced.pop(0))
            change.arguments = key, value = self.pin(change.arguments[0]), change.arguments[1]
            table.items[key] = value
        return table

    def _sequence(self, owner: Any) -> _Sequence:
        return self._sequences.setdefault(id(owner), (owner, _Sequence()))[1]

    def _record(self, function: Callable[..., Any], owner: Any, arguments: tuple[Any, ...]) -> JournalEntry:
        if is_in_traced_body():
            unsupported(f"a body that is traced cannot change {self.label(owner) or 'a global'}. Return the value")
        self.journal.append(JournalEntry(function, owner, arguments))
        return self.journal[-1]

    def _check_no_rival(self, owner: Any) -> None:
        """Python takes an item from a container in one step, which threads rely on. A region does not."""
        if self._may_split and not self.prologue.guard_value(self.prologue.call(_is_only_thread)):
            unsupported(f"it takes from {self.label(owner)}, which another thread may be doing too")

    def change(self, method: Any, owner: Any, *arguments: Any) -> Any:
        """Calls a method that changes a list or a deque. Only the index of an assignment may be a `Number`."""
        if not self.is_young(owner) or id(owner) in self.rows:
            unsupported(f"it calls {method.__qualname__} in a native loop or branch, or after one")
        if not self.is_external(owner):
            return self._apply(method, owner, arguments)
        sequence, name, result = self._sequence(owner), method.__name__, None
        if name not in ("append", "appendleft", "__setitem__"):
            self._check_no_rival(owner)
        if sequence.copy is not None or not (name == "append" or self._is_blind_store(method, owner, arguments)):
            result, self.reads_and_writes = self._apply(method, self.contents(owner), arguments), True
        sequence.changes.append(self._record(method, owner, arguments))
        return result

    def _apply(self, method: Any, sequence: Any, arguments: tuple[Any, ...]) -> Any:
        if method.__name__ == "__setitem__" and type(arguments[0]) is Number:
            arguments = self.pin(arguments[0]), arguments[1]
        return natively(method, sequence, *arguments)

    def _is_blind_store(self, method: Any, owner: Any, arguments: tuple[Any, ...]) -> bool:
        """Whether it assigns to one item that is there already, which needs no knowledge of the others."""
        changes, prologue = self._sequence(owner).changes, self.prologue
        if method is not list.__setitem__ or any(change.function is not method for change in changes):
            return False
        index = arguments[0]
        place, where = (index.value, index.symbol) if type(index) is Number else (index, prologue.constant(index))
        if type(place) is not int or not -list.__len__(owner) <= place < list.__len__(owner):
            return False
        prologue.call(list.__getitem__, self.symbol(owner), where)
        return True

    def length(self, owner: Any) -> Any:
        """The length of an external list, as a number that may change."""
        prologue, appended = self.prologue, self._sequence(owner).appended
        if appended is None:
            return len(self.contents(owner))
        expression = f"{prologue.call(list.__len__, self.symbol(owner))} + {len(appended)}"
        return self.adopt(prologue.let(expression), f"len({self.label(owner)}) + {len(appended)}")

    def item(self, owner: Any, index: Any) -> Any:
        """One item of an external list, without reading the others. It is `MISSING` if that cannot be done."""
        prologue, appended = self.prologue, self._sequence(owner).appended
        place = index.value if type(index) is Number else index
        if appended is None or (appended and type(index) is Number):
            return MISSING
        if -len(appended) <= place < 0:
            return appended[place]
        place += len(appended) if place < 0 else 0
        if not -list.__len__(owner) <= place < list.__len__(owner):
            return MISSING
        where, name = (index.symbol, "...") if type(index) is Number else (str(place), place)
        symbol = prologue.call(list.__getitem__, self.symbol(owner), where)
        return self.adopt(symbol, f"{self.label(owner)}[{name}]", is_argument=type(index) is Number)

    def contents(self, owner: Any) -> Any:
        """A built-in container of stand-ins that holds what `owner` does. It is changed only through the heap."""
        base = base_of(type(owner))
        if id(owner) in self.rows or any(place.owner is owner for each in self._overlays for place in each.stores):
            unsupported("it uses all the items of a container that a native loop or branch changes")
        if not self.is_external(owner) or base is tuple:
            return owner
        if issubclass(base, dict):
            return self._complete(ITEMS if base is dict else ORDERED_ITEMS, owner, base)
        if base is not list and base is not deque:
            if self._table(MEMBERS, owner).changes:
                unsupported(f"it goes through {self.label(owner)} after changing it")
            return dict.fromkeys(map(self.key, self._all(base, owner))).keys()  # A new set might have another order.
        sequence = self._sequence(owner)
        if sequence.copy is None:
            sequence.copy = base(self._all(base, owner), *([self.field(owner, "maxlen")] if base is deque else []))
            for change in sequence.changes:
                self._apply(change.function, sequence.copy, change.arguments)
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
            for change in table.changes:
                change.function(table.items, *change.arguments)
        return table.items

    def guard_no_aliases(self) -> None:
        """Guards that each object that was changed is none of those that were taken to be others."""
        changed = {id(store.owner) for store in self.journal}
        by_kind: dict[type, dict[int, str]] = {}
        for owner, _ in (*self._tables.values(), *self._sequences.values()):
            by_kind.setdefault(type(owner), {})[id(owner)] = self.symbol(owner)
        for group in by_kind.values():
            symbols = list(group.values())
            if changed & group.keys() and len(symbols) > 1 and not self.prologue.constants.keys() >= set(symbols):
                self.prologue.guard_distinct(symbols)
