"""A function that a graph calls is traced again whenever new shapes are fed. It must mean then what it means now."""

import copy
import functools
import hashlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import is_ours, located
from fusedflow._frontend.tracing.snapshots import private_copy
from fusedflow._ir.spec import Array
from fusedflow._jit.code import mentions
from fusedflow._jit.guards import LONGEST_WATCHED, Binding, Surroundings, cell_contents
from fusedflow.errors import TraceError


def _fingerprint(array: Array) -> Any:
    return array.shape, array.dtype, hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()


class _Copier:
    """Copies the user's functions, and the arrays, lists and dicts that they name. Other objects stay themselves."""

    def __init__(self, codes: Sequence[types.CodeType]) -> None:
        self._codes = codes
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind is np.ndarray:
            return private_copy(value, value.dtype) if value.dtype.kind in "biufc" else value.copy("K")
        if kind is types.FunctionType and value.__code__ in self._codes:
            return self._function(value)
        if kind is functools.partial:
            return kind(self(value.func), *self(value.args), **self(value.keywords))
        if kind is tuple and len(value) <= LONGEST_WATCHED:
            return tuple(map(self, value))
        if kind in (list, dict) and len(value) <= LONGEST_WATCHED:
            duplicate = self._copies[id(value)] = copy.copy(value)
            for key in value if kind is dict else range(len(value)):
                duplicate[key] = self(value[key])
            return duplicate
        if is_ours(kind) and "__wrapped__" in vars(value):
            duplicate = object.__new__(kind)
            vars(duplicate).update({k: self(v) if v is value.__wrapped__ else v for k, v in vars(value).items()})
            return duplicate
        return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        namespace, cells = dict(function.__globals__), tuple(types.CellType() for _ in function.__closure__ or ())
        duplicate = self._copies[id(function)] = types.FunctionType(function.__code__, namespace, closure=cells)
        vars(duplicate).update(vars(function))
        duplicate.__defaults__, duplicate.__kwdefaults__ = self((function.__defaults__, function.__kwdefaults__))
        duplicate.__module__ = function.__module__
        namespace.update({n: self(namespace[n]) for n in mentions(function.__code__).globals if n in namespace})
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(cell_contents(original))
        return duplicate


class FrozenCall:
    """Calls `function` while the op is being built, and after `freeze` a copy that later changes cannot reach.

    What it takes from the attributes of objects and modules cannot be copied, so a change to that is an error.
    """

    def __init__(self, function: Any, call: Callable[..., Any], objects: Sequence[tuple[str, Any]]) -> None:
        self._function, self._call, self._objects = function, call, objects
        self._surroundings = Surroundings(function, objects)
        self._bindings: list[Binding] = []
        self._arrays: list[tuple[str, Array, Any]] = []

    def __call__(self, *values: Any) -> Any:
        changed = [binding.label for binding in self._bindings if not binding.holds()]
        changed += [label for label, array, fingerprint in self._arrays if _fingerprint(array) != fingerprint]
        if changed:
            message = f"{changed[0]} has changed since a function that uses it was called in the graph"
            raise TraceError(located(f"{message}. Pass its value as an argument, or keep it in a Variable"))
        with self._surroundings.watching():
            return self._call(self._function, values)

    def freeze(self) -> None:
        side_effects = {binding.label for binding in self._surroundings.bindings if not binding.holds()}
        self._function = _Copier(self._surroundings.codes)(self._function)
        bindings = Surroundings(self._function, self._objects).bindings
        self._bindings = [binding for binding in bindings if binding.label not in side_effects]
        self._arrays = [
            (binding.label, item, _fingerprint(item))
            for binding in self._bindings
            for item in ([binding.expected] if binding.write else binding.expected)
            if type(item) is np.ndarray
        ]
