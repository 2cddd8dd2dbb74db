"""The default graph's collections."""

from collections.abc import Iterable
from typing import Any

from fusedflow._features.session.building import get_default_graph, group
from fusedflow._features.session.graph import Graph, GraphKeys
from fusedflow._features.session.operation import Operation
from fusedflow._frontend.tracing.variable import Variable

# Holds what eager code collects. No op ever joins it.
_OUTSIDE = Graph()


def _graph() -> Graph:
    return get_default_graph() or _OUTSIDE


def add_to_collection(name: Any, value: Any) -> None:
    _graph().add_to_collection(name, value)


def add_to_collections(names: Any, value: Any) -> None:
    _graph().add_to_collections(names, value)


def get_collection(key: Any, scope: str | None = None) -> list[Any]:
    """A copy of the collection. `scope` is a regular expression that the start of an item's name must match."""
    return _graph().get_collection(key, scope)


def get_collection_ref(key: Any) -> list[Any]:
    """The collection itself, which may be changed in place."""
    return _graph().get_collection_ref(key)


def global_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.GLOBAL_VARIABLES, scope)


def local_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.LOCAL_VARIABLES, scope)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    return get_collection(GraphKeys.TRAINABLE_VARIABLES, scope)


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation | None:
    """An op that gives these variables their initial values. Eager variables have theirs already."""
    return group([variable.initializer for variable in var_list if variable.initializer], name=name)


def global_variables_initializer() -> Operation | None:
    return variables_initializer(global_variables())


def local_variables_initializer() -> Operation | None:
    return variables_initializer(local_variables())
