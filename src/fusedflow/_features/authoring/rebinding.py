"""Copies of a function, and of the helpers that it calls, in which names mean other things. No source is needed."""

import builtins
import types
from collections.abc import Callable, Mapping
from typing import Any

from fusedflow._features.authoring.dependencies import cell_contents, mentions

_LIBRARIES = {"numpy", "scipy", "numba", "math", "cmath"}


class Rebinder:
    """Each plain function that is reached becomes `wrap(its copy)`, and each object in `replacements` its value."""

    def __init__(
        self,
        wrap: Callable[[Any], Any],
        replacements: Mapping[int, Any],
        names: Mapping[str, Any] = vars(builtins),
    ) -> None:
        self._wrap, self._builtins = wrap, names
        #: By identity.
        self._converted = dict(replacements)
        self._originals: list[Any] = []  # So that no identity is used again.

    def __call__(self, value: Any, words: frozenset[str] = frozenset()) -> Any:
        """`words` are the attributes that may be taken from it."""
        value = value._as_helper() if hasattr(type(value), "_as_helper") else value
        if id(value) in self._converted:
            return self._converted[id(value)]
        if type(value) is tuple:
            return tuple(self(item, words) for item in value)
        if isinstance(value, types.FunctionType) and str(value.__module__).partition(".")[0] not in _LIBRARIES:
            return self._function(value)
        if type(value) is list and any(map(callable, value)):
            return [self(item, words) for item in value]
        if type(value) is dict and any(map(callable, value.values())):
            return {key: self(item, words) for key, item in value.items()}
        if isinstance(value, staticmethod):
            return self(value.__func__)
        # A class of static methods serves as a module.
        is_namespace = isinstance(value, type) and any(isinstance(vars(value).get(w), staticmethod) for w in words)
        if is_namespace or (isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES):
            copy = types.ModuleType(value.__name__)
            vars(copy).update({word: self(vars(value)[word], words - {word}) for word in words if word in vars(value)})
            return copy
        return value

    def _function(self, function: types.FunctionType) -> Any:
        code, source = function.__code__, function.__globals__
        namespace = {"__name__": source.get("__name__"), "__builtins__": self._builtins}
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = types.FunctionType(code, namespace, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._originals.append(function)
        wrapped = self._converted[id(function)] = self._wrap(copy)  # First, since it may call itself.
        used = mentions(code)
        namespace.update({name: self(source[name], used.words) for name in used.globals if name in source})
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(cell_contents(original), used.words)
        return wrapped
