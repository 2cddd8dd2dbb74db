"""What a trace took from outside its arguments: globals, closure variables and attributes.

They are found by reading code, not by watching it run. From the function, the search follows every name that its
code mentions into helpers, modules, classes and objects, but not into installed libraries.
"""

import dis
import functools
import inspect
import os
import pickle
import site
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedflow.functions.arguments import value_key
from fusedflow.locations import Location

_MISSING = object()
_INSTALLED = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
# With one of these, code can reach attributes that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__"}
# Methods that code calls without naming them.
_CALLED_UNNAMED = [
    f"__{name}__"
    for name in """call init post_init getattr getitem iter next len enter array
    add radd sub rsub mul rmul truediv rtruediv pow matmul rmatmul neg""".split()
]
# A longer list is data rather than structure.
_LONGEST_SEARCHED = 256


@dataclass(eq=False, slots=True)
class Binding:
    label: str
    #: The same for any two bindings of one variable.
    place: tuple[int, Any]
    read: Callable[[], Any]
    expected: Any

    def holds(self) -> bool:
        value = self.read()
        if value is self.expected:
            return True
        key = value_key(value)
        return key is not None and key == value_key(self.expected)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


@functools.lru_cache(maxsize=1024)
def _mentions(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that code reads, and every name that it reads or holds as a string."""
    codes = list(_code_objects(code))
    reads = [i for c in codes for i in dis.get_instructions(c) if i.opcode in dis.hasname and "STORE" not in i.opname]
    global_names = (i.argval for i in reads if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    strings = (constant for c in codes for constant in c.co_consts if isinstance(constant, str))
    return tuple(dict.fromkeys(global_names)), frozenset([*(i.argval for i in reads), *strings])


class Surroundings:
    """Everything that `function` can reach, directly or through `objects`."""

    def __init__(self, function: Any, objects: Iterable[tuple[str, Any]]) -> None:
        self.bindings: list[Binding] = []
        #: Stateful random generators, by label.
        self.generators: dict[str, Any] = {}
        self._home = str(getattr(function, "__module__", "")).partition(".")[0]
        self._codes: list[types.CodeType] = []
        self._words = set(_CALLED_UNNAMED)
        self._namespaces: list[tuple[str, Any]] = []
        self._seen: dict[int, Any] = {}
        self._places: set[tuple[int, Any]] = set()
        self._pending = [("the function", function), *objects]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            # New code may have named more attributes of old objects.
            for label, namespace in self._namespaces:
                self._bind_attributes(label, namespace)
        if "random" in self._words:
            self.generators["NumPy's global random state"] = np.random.mtrand._rand

    def line_that_draws(self, label: str) -> Location | None:
        """The first line that mentions the generator with this label."""
        word = "random" if " " in label else label.rpartition(".")[2]
        for code in (inner for outer in self._codes for inner in _code_objects(outer)):
            for instruction in dis.get_instructions(code):
                names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
                if (
                    word in names
                    and "LOAD" in instruction.opname
                    and instruction.positions
                    and instruction.positions.lineno
                ):
                    return Location(code.co_filename, instruction.positions.lineno)
        return None

    def _bind(self, label: str, owner: Any, name: Any, read: Callable[[], Any]) -> None:
        if (place := (id(owner), name)) not in self._places:
            self._places.add(place)
            self.bindings.append(Binding(label, place, read, read()))
            self._pending.append((label, self.bindings[-1].expected))

    def _is_users(self, file: str | None, module: str | None) -> bool:
        is_installed = file is None or file.startswith(_INSTALLED) or file.startswith("<frozen")
        return not is_installed or str(module).partition(".")[0] == self._home

    def _visit(self, label: str, value: Any) -> None:
        if id(value) in self._seen or value is _MISSING or value_key(value) or isinstance(value, np.ndarray):
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        if isinstance(value, types.FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, types.ModuleType):
            if self._is_users(vars(value).get("__file__"), value.__name__):
                self._namespaces.append((label, value))
        elif isinstance(value, type):
            module = inspect.getmodule(value)
            if (
                module is None
                or module.__name__ == "__main__"
                or self._is_users(getattr(module, "__file__", None), module.__name__)
            ):
                self._namespaces.append((value.__name__, value))
                inner = value.__bases__
        elif type(value).__module__.startswith("numpy.random"):
            self.generators[label] = value
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            inner = (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, functools.partial):
            inner = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, staticmethod | classmethod | property):
            inner = (value.fget if isinstance(value, property) else value.__func__,)
        elif type(value).__module__.startswith("fusedflow."):
            inner = (getattr(value, "__wrapped__", None), getattr(value, "__self__", None))
        else:
            if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_SEARCHED:
                inner = value.values() if isinstance(value, dict) else value
            self._namespaces.append((label, value))
            self._pending.append((label, type(value)))
        self._pending += [(label, item) for item in inner]

    def _visit_function(self, label: str, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if not self._is_users(code.co_filename, namespace.get("__name__")):
            self._pending.append((label, getattr(function, "__wrapped__", None)))
            return
        global_names, words = _mentions(code)
        self._codes.append(code)
        self._words |= words
        for name in global_names:
            if name in namespace:
                self._bind(name, namespace, name, functools.partial(namespace.get, name, _MISSING))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._bind(name, cell, None, functools.partial(_cell_contents, cell))

    def _bind_attributes(self, label: str, owner: Any) -> None:
        is_object = not isinstance(owner, type | types.ModuleType)
        # A dict argument is looked into by its keys, and so is a dict that the code closes over.
        for namespace in (getattr(owner, "__dict__", None), owner if isinstance(owner, dict) else None):
            if namespace is None:
                continue
            names = set(namespace) if is_object and namespace is not owner and self._words & _REFLECTION else set()
            names |= {word for word in self._words if word in namespace}
            if is_object and namespace is not owner:  # An instance can come to shadow its class.
                names |= {word for word in self._words if not word.startswith("__") and hasattr(type(owner), word)}
            for name in sorted(names):
                self._bind(f"{label}.{name}", owner, name, functools.partial(namespace.get, name, _MISSING))
        if is_object:
            for name in sorted(self._words):
                if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType) and not name.startswith(
                    "__"
                ):
                    self._bind(f"{label}.{name}", owner, name, functools.partial(getattr, owner, name, _MISSING))


def random_state(generator: Any) -> bytes:
    """Changes whenever something is drawn."""
    source = getattr(generator, "bit_generator", generator)
    state = source.get_state(legacy=False) if hasattr(source, "get_state") else getattr(source, "state", None)
    return pickle.dumps(state)
