"""Nested tuples, lists, dicts, namedtuples and dataclasses. Order is kept, since a function can see it."""

import dataclasses
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple


class Container(NamedTuple):
    #: Equal for two containers that differ only in their children.
    key: Hashable
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


def _dataclass(kind: Any, names: tuple[str, ...], children: list[Any]) -> Any:
    instance = object.__new__(kind)  # `__post_init__` has had its turn.
    for name, child in zip(names, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance


def as_container(value: Any) -> Container | None:
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return Container(kind, value, kind)
    if isinstance(value, tuple | list):
        return Container(kind, value, getattr(kind, "_make", kind))
    if isinstance(value, deque):
        return Container((kind, value.maxlen), value, functools.partial(kind, maxlen=value.maxlen))
    if isinstance(value, dict):
        keys, factory = tuple(value), (value.default_factory,) if isinstance(value, defaultdict) else ()
        key = (kind, factory, keys, tuple(map(type, keys)))
        return Container(key, list(value.values()), lambda new: kind(*factory, dict(zip(keys, new, strict=True))))
    if hasattr(kind, "__dataclass_fields__"):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names = tuple(dict.fromkeys([*fields, *getattr(value, "__dict__", ())]))
        return Container(
            (kind, names), [getattr(value, name) for name in names], functools.partial(_dataclass, kind, names)
        )
    return None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    container = as_container(value)
    if container is None:
        return function(value)
    return container.rebuild([map_leaves(function, child) for child in container.children])


Builder = Callable[[Sequence[Any]], Any]


def builder(value: Any, leaf_builder: Callable[[Any], Builder]) -> Builder:
    """A function that makes structures like `value` from a flat sequence. It does not keep `value` alive."""
    container = as_container(value)
    if container is None:
        return leaf_builder(value)
    rebuild, parts = container.rebuild, [builder(child, leaf_builder) for child in container.children]
    return lambda flat: rebuild([part(flat) for part in parts])
