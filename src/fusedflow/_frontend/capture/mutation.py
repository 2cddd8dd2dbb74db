"""Notices when a call that capture cannot follow changes a container, which the captured code would not see."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Any

from fusedflow._base.walks import postorder

_CONTAINERS = (list, dict, set, deque, tuple)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def call_watching_containers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """Gives the result of a call, and whether it has changed a built-in container within its arguments."""
    found: dict[int, Any] = {}

    def within(value: Any) -> list[int]:
        inner = {id(item): item for item in _items(value) if type(item) in _CONTAINERS}
        found.update(inner)
        return list(inner)

    before = [
        (found[key], _items(found[key])) for key in postorder(within((args, kwargs)), lambda key: within(found[key]))
    ]
    result = function(*args, **kwargs)
    return result, any(
        len(old) != len(new := _items(container)) or any(map(operator.is_not, old, new)) for container, old in before
    )
