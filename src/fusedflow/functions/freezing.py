"""A function that a graph calls is traced again whenever new shapes are fed. It must mean then what it means now."""

import types
from collections.abc import Callable, Sequence
from typing import Any

from fusedflow.errors import TraceError
from fusedflow.functions.guards import Binding, Surroundings, cell_contents
from fusedflow.locations import located


def _with_own_variables(function: Any) -> Any:
    """A copy of the function that keeps today's values of its globals and closure variables."""
    if not isinstance(function, types.FunctionType):
        return function
    cells = tuple(types.CellType(cell_contents(cell)) for cell in function.__closure__ or ())
    copy = types.FunctionType(function.__code__, dict(function.__globals__), None, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy


class FrozenCall:
    """Calls `function` while the op is being built, and after `freeze` a copy that later rebinding cannot reach."""

    def __init__(self, function: Any, call: Callable[..., Any], objects: Sequence[tuple[str, Any]]) -> None:
        self._function, self._call, self._objects = function, call, objects
        self._surroundings = Surroundings(function, objects)
        self._bindings: list[Binding] = []

    def __call__(self, *values: Any) -> Any:
        for binding in self._bindings:
            if not binding.holds():
                message = f"{binding.label} has been rebound since a function that uses it was called in the graph"
                raise TraceError(located(f"{message}. Pass it as an argument, or make it a Variable"))
        with self._surroundings.watching():
            return self._call(self._function, values)

    def freeze(self) -> None:
        side_effects = {binding.label for binding in self._surroundings.bindings if not binding.holds()}
        self._function = _with_own_variables(self._function)
        bindings = Surroundings(self._function, self._objects).bindings
        self._bindings = [binding for binding in bindings if binding.label not in side_effects]
