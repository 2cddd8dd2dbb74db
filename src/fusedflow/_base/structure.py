"""Nested tuples, lists, dicts, namedtuples and dataclasses. Order is kept, since a function can see it."""

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located
from fusedflow.errors import DTypeError, TraceError

# Walks over structures recurse, and this leaves them room under Python's limit.
_DEEPEST = 100


class Container(NamedTuple):
    #: Equal for two containers that differ only in their children.
    key: Hashable
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    #: What the children are called, where they have more than a position.
    labels: Sequence[Any] = ()


def _typed(key: Any) -> Any:
    """1, 1.0 and True are equal, but not the same."""
    return (type(key), *map(_typed, key)) if isinstance(key, tuple) else (type(key), key)


def as_container(value: Any) -> Container | None:
    kind: Any = type(value)
    if kind is np.ndarray:
        return None
    if kind is tuple or kind is list:
        return Container(kind, value, kind)
    if kind is dict:
        keys = tuple(value)
        key = keys if all(type(name) is str for name in keys) else _typed(keys)
        return Container((kind, key), list(value.values()), lambda new: dict(zip(keys, new, strict=True)), keys)
    if issubclass(kind, tuple | list | dict | deque) or hasattr(kind, "__dataclass_fields__"):
        return _instance(value, kind)
    return None


def _instance(value: Any, kind: Any) -> Container | None:
    """Items, then attributes. It is rebuilt without its constructor, whose signature and effects are unknown."""
    base: Any = next((base for base in (OrderedDict, dict, list, deque, tuple) if issubclass(kind, base)), object)
    if hasattr(kind, "n_fields"):  # A struct sequence, such as a time, which only C code can make.
        return None
    keys = tuple(value) if isinstance(value, dict) else ()
    items = [] if base is object else list(value.values() if keys else value)
    is_own_dict = getattr(value, "__dict__", None) is value
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    fields += ["default_factory"] * isinstance(value, defaultdict)
    named = dict.fromkeys([*fields, *(() if is_own_dict else getattr(value, "__dict__", ()))])
    names, count = tuple(name for name in named if hasattr(value, name)), len(items)
    limit = (value.maxlen,) if base is deque else ()

    def rebuild(children: list[Any]) -> Any:
        items = zip(keys, children, strict=False) if keys else children[:count]
        instance = tuple.__new__(kind, items) if base is tuple else base.__new__(kind)
        if base not in (tuple, object):
            base.__init__(instance, items, *limit)
        if is_own_dict:
            instance.__dict__ = instance
        for name, child in zip(names, children[count:], strict=True):
            object.__setattr__(instance, name, child)
        return instance

    labels = (*(keys or getattr(kind, "_fields", None) or range(count)), *names)
    return Container((kind, _typed(keys), names, limit), [*items, *(getattr(value, n) for n in names)], rebuild, labels)


def deeper(depth: int) -> int:
    if depth >= _DEEPEST:
        raise TraceError(located(f"a structure contains itself, or is nested too deeply (over {_DEEPEST} levels)"))
    return depth + 1


def map_leaves(function: Callable[[Any], Any], value: Any, leaf_type: type | tuple[()] = (), depth: int = 0) -> Any:
    container = None if isinstance(value, leaf_type) else as_container(value)
    if container is None:
        return function(value)
    return container.rebuild([map_leaves(function, child, leaf_type, deeper(depth)) for child in container.children])


Builder = Callable[[Sequence[Any]], Any]


def builder(value: Any, leaf_builder: Callable[[Any], Builder]) -> Builder:
    """A function that makes structures like `value` from a flat sequence. It does not keep `value` alive."""
    container = as_container(value)
    if container is None:
        return leaf_builder(value)
    rebuild, parts = container.rebuild, [builder(child, leaf_builder) for child in container.children]
    if rebuild is tuple and len(parts) in (1, 2):  # The commonest results, for which a loop would double the time.
        first, last = parts[0], parts[-1]
        return (lambda flat: (first(flat),)) if len(parts) == 1 else lambda flat: (first(flat), last(flat))
    return lambda flat: rebuild([part(flat) for part in parts])


def leaves_of(value: Any, leaf_type: type | tuple[()] = (), depth: int = 0) -> list[Any]:
    """Instances of `leaf_type` are not looked into."""
    container = None if isinstance(value, leaf_type) else as_container(value)
    if container is None:
        return [value]
    return [leaf for child in container.children for leaf in leaves_of(child, leaf_type, deeper(depth))]


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    """A structure like `value` that holds `leaves`."""
    rest = iter(leaves)
    return map_leaves(lambda _: next(rest), value)


def paired_children(first: Any, second: Any) -> list[tuple[Any, Any]] | None:
    """The children of two like containers, in the order of the second's. Dicts match by key, the rest by position."""
    if isinstance(first, dict) or isinstance(second, dict):
        is_alike = isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys()
        return [(first[key], item) for key, item in second.items()] if is_alike else None
    ours, theirs = as_container(first), as_container(second)
    if ours is None or theirs is None or len(ours.children) != len(theirs.children):
        return None
    return list(zip(ours.children, theirs.children, strict=True))


def leaves_like(value: Any, model: Any, subject: str, model_name: str) -> list[Any]:
    """What `value` holds in the place of each leaf of `model`."""
    if as_container(model) is None:
        return [value]
    pairs = paired_children(value, model)
    if pairs is None:
        raise DTypeError(located(f"{subject} do not have the structure of {model_name}"))
    return [leaf for pair in pairs for leaf in leaves_like(*pair, subject, model_name)]
