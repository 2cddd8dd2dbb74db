"""Functions that read and add to the collections of the default graph."""

from collections.abc import Iterable
from typing import Any

from fusedflow._features.session.building import get_default_graph, group
from fusedflow._features.session.graph import Graph, GraphKeys
from fusedflow._features.session.operation import Operation
from fusedflow._frontend.tracing.variable import Variable

# Holds the collections that are used outside any graph. No op is ever added to it.
_EAGER_COLLECTIONS = Graph()


def _graph() -> Graph:
    return get_default_graph() or _EAGER_COLLECTIONS


def add_to_collection(name: Any, value: Any) -> None:
    """Appends `value` to the default graph's collection called `name`."""
    _graph().add_to_collection(name, value)


def add_to_collections(names: Any, value: Any) -> None:
    """Appends `value` once to each of the default graph's collections in `names`."""
    _graph().add_to_collections(names, value)


def get_collection(key: Any, scope: str | None = None) -> list[Any]:
    """Returns a copy of a collection. `scope` is a regular expression that must match the start of an item's name."""
    return _graph().get_collection(key, scope)


def get_collection_ref(key: Any) -> list[Any]:
    """Returns the collection itself, which may be changed in place."""
    return _graph().get_collection_ref(key)


def global_variables(scope: str | None = None) -> list[Variable]:
    """Returns the default graph's global variables, which a Saver saves by default. `scope` filters by name."""
    return get_collection(GraphKeys.GLOBAL_VARIABLES, scope)


def local_variables(scope: str | None = None) -> list[Variable]:
    """Returns the variables in the default graph's `LOCAL_VARIABLES` collection. `scope` filters by name."""
    return get_collection(GraphKeys.LOCAL_VARIABLES, scope)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    """Returns the default graph's variables that were made with `trainable=True`. `scope` filters by name."""
    return get_collection(GraphKeys.TRAINABLE_VARIABLES, scope)


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation | None:
    """Returns an op that gives these variables their initial values. Eager variables already have theirs."""
    return group([variable.initializer for variable in var_list if variable.initializer], name=name)


def global_variables_initializer() -> Operation | None:
    """Returns an op that initialises the global variables made so far. Outside a graph, returns None."""
    return variables_initializer(global_variables())


def local_variables_initializer() -> Operation | None:
    """Returns an op that initialises the local variables made so far. Outside a graph, returns None."""
    return variables_initializer(local_variables())
