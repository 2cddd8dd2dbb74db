"""What an op's body takes from outside. The body is compiled, not called, so a change to that needs a new op."""

import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fusedflow._frontend.capture.calls import is_users
from fusedflow._frontend.capture.values import MISSING, is_constant, value_key

# A longer container is data rather than structure, and only its length is watched.
_LONGEST_WATCHED = 1024


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    #: Every name that the code reads.
    words: frozenset[str]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def mentions(code: types.CodeType) -> Mentions:
    instructions = [i for inner in _with_nested(code) for i in dis.get_instructions(inner)]
    reads = [i for i in instructions if i.opcode in dis.hasname and "STORE" not in i.opname]
    names = dict.fromkeys(i.argval for i in reads if i.opname == "LOAD_GLOBAL")
    return Mentions(tuple(names), frozenset(i.argval for i in reads))


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _parts(value: Any, words: frozenset[str]) -> Callable[[], list[Any]] | None:
    """A function that gives what the code can reach from a value in one step."""
    if isinstance(value, types.FunctionType):
        names, cells = mentions(value.__code__).globals, value.__closure__ or ()
        return lambda: [*map(value.__globals__.get, names), *map(cell_contents, cells), value.__defaults__]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return lambda: [*items] if len(value) <= _LONGEST_WATCHED else [len(value)]
    if isinstance(value, staticmethod | types.MethodType):
        return lambda: [value.__func__, getattr(value, "__self__", None)]
    if hasattr(type(value), "_as_helper"):
        return lambda: [value._body]
    owners = [value, *(value if isinstance(value, type) else type(value)).__mro__[:-1]]
    namespaces = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    return lambda: [namespace.get(word) for namespace in namespaces for word in words]


class Dependencies:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._watched: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        pending, seen = [(root, frozenset[str]()) for root in roots], set()
        while pending:
            value, words = pending.pop()
            is_library = isinstance(value, types.FunctionType) and not is_users(value)
            if isinstance(value, types.FunctionType):
                words = mentions(value.__code__).words
            if is_constant(value) or is_library or (id(value), words) in seen or not (read := _parts(value, words)):
                continue
            seen.add((id(value), words))
            self._watched.append((read, parts := read()))
            pending += [(part, words) for part in parts]

    def are_unchanged(self) -> bool:
        for read, old in self._watched:
            new = read()
            if len(new) != len(old) or not all(map(_is_same, new, old)):
                return False
        return True


def _is_same(new: Any, old: Any) -> bool:
    return new is old or ((key := value_key(new)) is not None and key == value_key(old))
