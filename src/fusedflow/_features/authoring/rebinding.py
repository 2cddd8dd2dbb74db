"""Copies a function and its helpers so that Numba can compile them all. No source code is needed."""

import builtins
import types
from collections.abc import Callable
from typing import Any

from fusedflow._features.authoring.dependencies import cell_contents, used_names

LIBRARIES = {"numpy", "scipy", "numba", "math", "cmath"}


class Rebinder:
    """Replaces each plain function that it reaches by `wrap(copy)`."""

    def __init__(self, wrap: Callable[[Any], Any]) -> None:
        self._wrap = wrap
        #: The replacement for each function, by its `id`.
        self._converted: dict[int, Any] = {}
        self._originals: list[Any] = []  # Keeps them alive, so that their ids are not reused.

    def __call__(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """Returns the replacement for `value`. `names` are the attributes that the code may read from it."""
        value = value._as_helper() if hasattr(type(value), "_as_helper") else value
        if id(value) in self._converted:
            return self._converted[id(value)]
        if type(value) is tuple:
            return tuple(self(item, names) for item in value)
        if isinstance(value, types.FunctionType) and str(value.__module__).partition(".")[0] not in LIBRARIES:
            return self._function(value)
        if type(value) is list and any(map(callable, value)):
            return [self(item, names) for item in value]
        if type(value) is dict and any(map(callable, value.values())):
            return {key: self(item, names) for key, item in value.items()}
        if isinstance(value, staticmethod):
            return self(value.__func__)
        # A class of static methods is treated as a module.
        is_namespace = isinstance(value, type) and any(isinstance(vars(value).get(w), staticmethod) for w in names)
        if is_namespace or (isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] not in LIBRARIES):
            copy = types.ModuleType(value.__name__)
            vars(copy).update({name: self(vars(value)[name], names - {name}) for name in names if name in vars(value)})
            return copy
        return value

    def _function(self, function: types.FunctionType) -> Any:
        code, source = function.__code__, function.__globals__
        namespace = {"__name__": source.get("__name__"), "__builtins__": vars(builtins)}
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = types.FunctionType(code, namespace, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._originals.append(function)
        wrapped = self._converted[id(function)] = self._wrap(copy)  # Stored first, since it may be recursive.
        used = used_names(code)
        namespace.update({name: self(source[name], used.names) for name in used.globals if name in source})
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(cell_contents(original), used.names)
        return wrapped
