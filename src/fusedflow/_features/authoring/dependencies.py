"""Detects changes to the globals and closures that an op's body reads. A compiled body must then be rebuilt."""

import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

from fusedflow._frontend.capture.calls import is_users
from fusedflow._frontend.capture.values import MISSING, is_constant, value_key

# A longer container is assumed to hold data, and only its length is watched.
_MAX_WATCHED_LENGTH = 1024

#: A function that reads some values, and what it returned when the snapshot was taken.
_Watch = tuple[Callable[[], list[Any]], list[Any]]


class UsedNames(NamedTuple):
    """The names that a code object, and the code nested in it, reads."""

    globals: tuple[str, ...]
    #: Every name that the code loads, including attributes.
    names: frozenset[str]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def used_names(code: types.CodeType) -> UsedNames:
    instructions = [i for inner in _with_nested(code) for i in dis.get_instructions(inner)]
    reads = [i for i in instructions if i.opcode in dis.hasname and "STORE" not in i.opname]
    global_names = dict.fromkeys(i.argval for i in reads if i.opname == "LOAD_GLOBAL")
    return UsedNames(tuple(global_names), frozenset(i.argval for i in reads))


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _referents_reader(value: Any, names: frozenset[str]) -> Callable[[], list[Any]]:
    """Returns a function that lists what code using `names` can reach from `value` in one step."""
    if isinstance(value, types.FunctionType):
        global_names, cells = used_names(value.__code__).globals, value.__closure__ or ()
        return lambda: [*map(value.__globals__.get, global_names), *map(cell_contents, cells), value.__defaults__]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return lambda: [*items] if len(value) <= _MAX_WATCHED_LENGTH else [len(value)]
    if isinstance(value, staticmethod | types.MethodType):
        return lambda: [value.__func__, getattr(value, "__self__", None)]
    if hasattr(type(value), "_as_helper"):
        return lambda: [value._body]
    owners = [value, *(value if isinstance(value, type) else type(value)).__mro__[:-1]]
    namespaces = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    return lambda: [namespace.get(name) for namespace in namespaces for name in names]


class Dependencies:
    """A snapshot of everything that is reachable from an op's body."""

    def __init__(self, watched: list[_Watch]) -> None:
        self._watched = watched

    @classmethod
    def reachable_from(cls, roots: Iterable[Any]) -> Self:
        watched: list[_Watch] = []
        pending, seen = [(root, frozenset[str]()) for root in roots], set()
        while pending:
            value, names = pending.pop()
            is_library = isinstance(value, types.FunctionType) and not is_users(value)
            if isinstance(value, types.FunctionType):
                names = used_names(value.__code__).names
            if is_constant(value) or is_library or (id(value), names) in seen:
                continue
            seen.add((id(value), names))
            read = _referents_reader(value, names)
            watched.append((read, referents := read()))
            pending += [(referent, names) for referent in referents]
        return cls(watched)

    def are_unchanged(self) -> bool:
        for read, old in self._watched:
            new = read()
            if len(new) != len(old) or not all(map(_is_same, new, old)):
                return False
        return True


def _is_same(new: Any, old: Any) -> bool:
    return new is old or ((key := value_key(new)) is not None and key == value_key(old))
