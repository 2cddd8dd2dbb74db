"""`implements=`: puts an op in a function's place, in the one table that all calls on traced values go through."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow._jit.region import forget_all_regions

#: Makes an op's entry in the table, given the function that it stands for.
Dispatcher = Callable[[Any], Callable[..., Any]]


class _Named(NamedTuple):
    """A function that is given as `"module:name"`, and whose module has not been imported yet."""

    name: str
    dispatcher: Dispatcher
    replaces: bool


_waiting: list[_Named] = []


def implement(function: Any, dispatcher: Dispatcher, replaces: bool) -> None:
    """Unless it `replaces` one, it leaves a function that has an op alone."""
    if isinstance(function, str):
        _waiting.append(_Named(function, dispatcher, replaces))
        resolve_names()
    elif replaces or function not in NUMPY_FUNCTIONS:
        NUMPY_FUNCTIONS[function] = dispatcher(function)
        if replaces:
            forget_all_regions()


def resolve_names() -> None:
    for named in [named for named in _waiting if named.name.partition(":")[0] in sys.modules]:
        _waiting.remove(named)
        implement(pkgutil.resolve_name(named.name), named.dispatcher, named.replaces)
