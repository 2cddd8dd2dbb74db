"""What a trace took from outside its arguments: globals, closure variables, attributes and the items of containers.

They are found by reading code, not by watching it run. From the function, the search follows every name that its
code mentions into helpers, modules, classes and objects, but not into installed libraries.
"""

import array
import functools
import gc
import operator
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.tracing.tensor import Tensor, Traced
from fusedflow._jit import code, draws
from fusedflow._jit.arguments import value_key
from fusedflow.errors import TraceError

_MISSING = object()
# With one of these, code can reach attributes that it does not name, or that do not exist yet.
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple"}
# Attributes that code uses without naming them.
_USED_UNNAMED = [
    f"__{name}__"
    for name in """call wrapped init post_init getattr getitem contains iter next len enter array bool float int index
    add radd sub rsub mul rmul truediv rtruediv pow matmul rmatmul neg""".split()
]
# Packages whose functions may be compiled directly, and that are too large to search.
_NEVER_REBOUND = {"fusedflow", "numpy", "scipy"}
_CONTAINERS = (list, tuple, dict, deque, set, frozenset, bytearray, array.array)
_VIEWS_OF_A_MAPPING: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# A longer container is data rather than structure, and only its length is watched.
LONGEST_WATCHED = 1024


def _is_same(new: Any, old: Any) -> bool:
    return new is old or ((key := value_key(new)) is not None and key == value_key(old))


@dataclass(eq=False, slots=True)
class Binding:
    label: str
    #: The same for any two bindings of one variable.
    place: tuple[int, Any]
    read: Callable[[], Any]
    expected: Any
    #: Sets the variable back. Only a container's items have none.
    write: Callable[[Any], None] | None

    def holds(self) -> bool:
        new, old = self.read(), self.expected
        if self.write is not None:
            return _is_same(new, old)
        return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(_is_same, new, old)))


def _items(container: Any) -> list[Any]:
    if len(container) > LONGEST_WATCHED:
        return [len(container)]
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Surroundings:
    """Everything that `function` can reach, directly or through `objects`."""

    def __init__(self, function: Any, objects: Iterable[tuple[str, Any]]) -> None:
        self.bindings: list[Binding] = []
        self._generators: dict[str, Any] = {}
        #: The function's own package is searched even if it is installed.
        self._home = {str(getattr(function, "__module__", "")).partition(".")[0]} - _NEVER_REBOUND
        self.codes: list[types.CodeType] = []
        self._words = set(_USED_UNNAMED)
        self._namespaces: list[tuple[str, Any]] = []
        self._seen: dict[int, Any] = {}
        self._places: set[tuple[int, Any]] = set()
        self._pending = [("the function", function), *objects]
        searched, known_words = 0, set[str]()
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            # New code may have named more attributes of old objects.
            new_words = self._words if (self._words - known_words) & _REFLECTION else self._words - known_words
            for place, (label, namespace) in enumerate(self._namespaces):
                self._bind_attributes(label, namespace, new_words if place < searched else self._words)
            searched, known_words = len(self._namespaces), set(self._words)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a trace: refuses a random draw, and a traced value that takes the place of the user's array."""
        try:
            with draws.refused(self._generators, self.codes, is_mentioned="random" in self._words):
                yield
        finally:
            replaced = [
                b
                for b in self.bindings
                if b.write and isinstance(b.expected, np.ndarray) and isinstance(b.read(), Traced)
            ]
            for binding in replaced:
                binding.write(binding.expected)  # type: ignore[misc]
        if replaced:
            way_out = "Return the new value and assign it outside, or make it an ff.Variable"
            raise TraceError(located(f"the function assigns a traced value to {replaced[0].label}. {way_out}"))

    def settle(self) -> tuple[list[Binding], dict[Any, tuple[Any, Any]]]:
        """After the trace: the bindings to check, and the old and new values of those that it changed itself.

        Such a change is a side effect, not a rebinding. A container that the function fills is not watched at all.
        """
        changed = [binding for binding in self.bindings if not binding.holds()]
        side_effects = {binding.place: (binding.expected, binding.read()) for binding in changed if binding.write}
        for binding in changed:
            binding.expected = binding.read()
        return [binding for binding in self.bindings if binding.write or binding not in changed], side_effects

    def _bind(
        self, label: str, place: tuple[int, Any], read: Callable[[], Any], write: Callable[[Any], None] | None
    ) -> None:
        if place not in self._places:
            self._places.add(place)
            value = read()
            self._pending += [(label, item) for item in ([value] if write else value)]
            self.bindings.append(Binding(label, place, read, value, write))

    def _bind_name(self, label: str, owner: Any, namespace: Any, name: str) -> None:
        write = (
            functools.partial(operator.setitem, namespace)
            if type(namespace) is dict
            else functools.partial(setattr, owner)
        )
        self._bind(
            label, (id(owner), name), functools.partial(namespace.get, name, _MISSING), functools.partial(write, name)
        )

    def _is_users(self, file: str | None, module: str | None) -> bool:
        return module == "__main__" or not code.is_installed(file) or str(module).partition(".")[0] in self._home

    def _visit(self, label: str, value: Any) -> None:
        is_plain = isinstance(value, np.ndarray | Tensor) or (
            not isinstance(value, set | frozenset) and value_key(value)
        )
        if is_plain or value is _MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        if isinstance(value, types.FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, types.ModuleType):
            self._words.update(["random"] * value.__name__.endswith("random"))
            if self._is_users(vars(value).get("__file__"), value.__name__):
                self._namespaces.append((label, value))
        elif isinstance(value, type):
            module = sys.modules.get(value.__module__)
            if module is None or self._is_users(vars(module).get("__file__"), value.__module__):
                self._namespaces.append((value.__name__, value))
                inner = value.__bases__
        elif draws.is_generator(value):
            self._generators[label] = value
        elif isinstance(value, _VIEWS_OF_A_MAPPING):
            inner = gc.get_referents(value)  # No attribute leads to the mapping.
        elif isinstance(value, functools.partial):
            inner = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, staticmethod | classmethod | property):
            inner = (value.fget if isinstance(value, property) else value.__func__,)
        elif hasattr(type(value), "_as_helper"):
            inner = value._guarded
        elif isinstance(value, types.MethodType | types.BuiltinMethodType) or type(value).__module__.startswith(
            "fusedflow."
        ):
            inner = [getattr(value, name, None) for name in ("__self__", "__func__")]
            inner += [getattr(value, "__wrapped__", None)] * (inner[1] is None)
        else:
            if isinstance(value, _CONTAINERS):
                self._visit_container(label, value)
            elif isinstance(value, UserList | UserDict | ChainMap):
                self._bind_name(label, value, vars(value), "maps" if isinstance(value, ChainMap) else "data")
            self._namespaces.append((label, value))
            inner = (type(value),)
        self._pending += [(label, item) for item in inner]

    def _visit_container(self, label: str, container: Any) -> None:
        if isinstance(container, tuple | frozenset):
            self._pending += [(label, item) for item in _items(container)]
        else:
            self._bind(label, (id(container), "[]"), functools.partial(_items, container), None)

    def _visit_function(self, label: str, function: types.FunctionType) -> None:
        namespace = function.__globals__
        if not self._is_users(function.__code__.co_filename, namespace.get("__name__")):
            self._pending.append((label, getattr(function, "__wrapped__", None)))
            return
        mentions = code.mentions(function.__code__)
        self.codes.append(function.__code__)
        self._words |= mentions.words
        self._namespaces.append((function.__name__, function))
        self._pending += [(name, sys.modules.get(name)) for name in mentions.modules]
        self._pending += [
            (label, item) for item in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        ]
        for name in mentions.globals:
            if name in namespace:
                self._bind_name(name, namespace, namespace, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            write = functools.partial(setattr, cell, "cell_contents")
            self._bind(name, (id(cell), None), functools.partial(cell_contents, cell), write)

    def _bind_attributes(self, label: str, owner: Any, words: set[str]) -> None:
        namespace = getattr(owner, "__dict__", {})
        is_object = not isinstance(owner, type | types.ModuleType | types.FunctionType)
        classes = type(owner).__mro__ if is_object else owner.__mro__ if isinstance(owner, type) else ()
        inherited = {word for kind in classes for word in words.intersection(vars(kind)) if not word.startswith("__")}
        names = words.intersection(namespace)
        if hasattr(owner, "__dict__"):
            names |= inherited  # An attribute can come to shadow one of these.
            if is_object and self._words & _REFLECTION:
                names |= {*namespace, *(word for word in words if word.isidentifier() and not word.startswith("__"))}
        for name in sorted(names):
            self._bind_name(f"{label}.{name}", owner, namespace, name)
        for name in sorted(inherited) if is_object else ():
            if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
                read, write = functools.partial(getattr, owner, name, _MISSING), functools.partial(setattr, owner, name)
                self._bind(f"{label}.{name}", (id(owner), (name,)), read, write)
