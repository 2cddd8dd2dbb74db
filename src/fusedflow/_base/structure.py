"""Nested tuples, lists, dicts, namedtuples and dataclasses, like JAX's pytrees.

Dicts keep their order, since a function can observe it.
"""

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located
from fusedflow.errors import DTypeError, TraceError

# Traversals recurse, and this depth keeps them well within Python's recursion limit.
_MAX_DEPTH = 100


class Container(NamedTuple):
    """One level of a nested structure, taken apart."""

    #: Two containers have equal keys if they differ only in their children.
    key: Hashable
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    #: The children's dict keys or field names. It is empty for a plain tuple or list.
    labels: Sequence[Any] = ()


def _typed(key: Any) -> Any:
    """Pairs a dict key with its type, so that 1, 1.0 and True compare unequal."""
    return (type(key), *map(_typed, key)) if isinstance(key, tuple) else (type(key), key)


def as_container(value: Any) -> Container | None:
    """Takes one level of `value` apart, or returns None if it is a leaf."""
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
    """Takes apart a dataclass or a container subclass. Its children are its items, followed by its attributes.

    It is rebuilt without calling its constructor, whose signature and side effects are unknown.
    """
    base: Any = next((base for base in (OrderedDict, dict, list, deque, tuple) if issubclass(kind, base)), object)
    if hasattr(kind, "n_fields"):  # Only C code can construct a struct sequence, such as `time.struct_time`.
        return None
    keys = tuple(value) if isinstance(value, dict) else ()
    items = [] if base is object else list(value.values() if keys else value)
    is_own_dict = getattr(value, "__dict__", None) is value
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    if isinstance(value, defaultdict):
        fields.append("default_factory")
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


def next_depth(depth: int) -> int:
    if depth >= _MAX_DEPTH:
        raise TraceError(located(f"a structure contains itself, or is nested too deeply (over {_MAX_DEPTH} levels)"))
    return depth + 1


def map_leaves(function: Callable[[Any], Any], value: Any, leaf_type: type | tuple[()] = (), depth: int = 0) -> Any:
    container = None if isinstance(value, leaf_type) else as_container(value)
    if container is None:
        return function(value)
    return container.rebuild(
        [map_leaves(function, child, leaf_type, next_depth(depth)) for child in container.children]
    )


Builder = Callable[[Sequence[Any]], Any]


def builder(value: Any, leaf_builder: Callable[[Any], Builder]) -> Builder:
    """Returns a function that builds structures like `value` from a flat sequence, without keeping `value` alive.

    `leaf_builder(leaf)` returns the function that produces that leaf's replacement from the sequence.
    """
    container = as_container(value)
    if container is None:
        return leaf_builder(value)
    rebuild, parts = container.rebuild, [builder(child, leaf_builder) for child in container.children]
    if rebuild is tuple and len(parts) in (1, 2):  # A loop would double the time for these common results.
        first, last = parts[0], parts[-1]
        return (lambda flat: (first(flat),)) if len(parts) == 1 else lambda flat: (first(flat), last(flat))
    return lambda flat: rebuild([part(flat) for part in parts])


def leaves_of(value: Any, leaf_type: type | tuple[()] = (), depth: int = 0) -> list[Any]:
    """Flattens `value` into a list of its leaves. An instance of `leaf_type` counts as a leaf."""
    container = None if isinstance(value, leaf_type) else as_container(value)
    if container is None:
        return [value]
    return [leaf for child in container.children for leaf in leaves_of(child, leaf_type, next_depth(depth))]


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    """Unflattens `leaves` into the structure of `value`."""
    rest = iter(leaves)
    return map_leaves(lambda _: next(rest), value)


def paired_children(first: Any, second: Any) -> list[tuple[Any, Any]] | None:
    """Pairs the children of two containers, in the second's order, or returns None if they do not correspond.

    Dicts are matched by key, and other containers by position.
    """
    if isinstance(first, dict) or isinstance(second, dict):
        is_alike = isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys()
        return [(first[key], item) for key, item in second.items()] if is_alike else None
    ours, theirs = as_container(first), as_container(second)
    if ours is None or theirs is None or len(ours.children) != len(theirs.children):
        return None
    return list(zip(ours.children, theirs.children, strict=True))


def leaves_like(value: Any, model: Any, subject: str, model_name: str) -> list[Any]:
    """Flattens `value` only as deep as `model` goes, like JAX's `flatten_up_to`. The names are for the error."""
    if as_container(model) is None:
        return [value]
    pairs = paired_children(value, model)
    if pairs is None:
        raise DTypeError(located(f"{subject} do not have the structure of {model_name}"))
    return [leaf for pair in pairs for leaf in leaves_like(*pair, subject, model_name)]
