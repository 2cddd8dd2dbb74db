"""The objects and containers that are differentiated: finding a model's arrays, and passing on stores to a copy."""

import operator
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusedflow._base.structure import as_container, next_depth
from fusedflow._frontend.capture.calls import is_opaque_package
from fusedflow._frontend.capture.containers import shallow_copy
from fusedflow._frontend.capture.core import Capture, current_capture
from fusedflow._frontend.capture.objects import can_instantiate, is_mutable_class
from fusedflow._frontend.capture.slots import slots_of
from fusedflow._frontend.capture.sources import base_of
from fusedflow._frontend.capture.values import MISSING, StandIn, is_constant, is_tensor
from fusedflow._frontend.tracing.predicates import Predicate
from fusedflow._frontend.tracing.tape import is_inexact
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.transforms.derivatives import Model

#: The attribute names, keys and positions that lead from a model to one of its arrays.
Name = tuple[Any, ...]


def is_model(value: Any) -> bool:
    """Whether it is an instance of one of the user's classes, or a namespace."""
    kind = type(value)
    is_users = is_mutable_class(kind) and not is_opaque_package(kind.__module__.partition(".")[0])
    return (is_users and can_instantiate(kind) and not isinstance(value, StandIn)) or kind is types.SimpleNamespace


def _is_record(items: list[Any]) -> bool:
    """A list that is empty or starts with a number is taken for a record of the run. It may grow, so it is not read."""
    return not items or is_constant(items[0])


def map_arrays(function: Callable[[Name, Tensor], Any], model: Any, keys: dict[Name, Any] | None = None) -> Any:
    """A copy of a model in which each float array has been replaced, and all that holds none is None.

    `keys` gets the heap's key for each attribute.
    """
    capture, copies = current_capture(), dict[int, Any]()
    assert capture is not None
    prologue, heap = capture.prologue, capture.heap

    def mapped(value: Any, name: Name) -> Any:
        if is_tensor(value):
            is_array = value.trainable if isinstance(value, Variable) else not value._is_scalar
            return function(name, value) if is_array and is_inexact(value) else None
        base = base_of(type(value))
        if id(value) in copies or id(value) in heap.rows or not (base in (list, tuple, dict) or is_model(value)):
            return copies.get(id(value))
        if (
            base is list
            and heap.is_external(value)
            and prologue.guard_value(prologue.call(_is_record, heap.symbol(value)))
        ):
            return None
        next_depth(len(name))
        copies[id(value)], local = None, shallow_copy(capture, value)
        if container := as_container(local):
            labels = container.labels or range(len(container.children))
            parts = [mapped(child, (*name, label)) for label, child in zip(labels, container.children, strict=True)]
            local = capture.make(container.rebuild(parts))
        else:
            slots = {slot.__name__: slot for slot in slots_of(type(local)) if hasattr(local, slot.__name__)}
            names = [*getattr(local, "__dict__", ()), *slots]
            for label in names if keys is not None else ():
                key = (id(value), slots[label]) if label in slots else (id(heap.field(value, "__dict__")), label)
                keys[*name, label] = key  # type: ignore[index]
            parts = [mapped(object.__getattribute__(local, label), (*name, label)) for label in names]
            for label, part in zip(names, parts, strict=True):
                object.__setattr__(local, label, part)
        copies[id(value)] = local if not name or any(part is not None for part in parts) else None
        return copies[id(value)]

    return mapped(model, ())


def arrays_of(model: Any) -> dict[Name, Tensor]:
    found: dict[Name, Tensor] = {}
    map_arrays(found.setdefault, model)
    return found


@contextmanager
def watching_models() -> Iterator[Callable[[Any], Model]]:
    """Yields the function that describes a model for a derivative. That is taken within the `with` block."""
    capture = current_capture()
    assert capture is not None
    heap, outer, start = capture.heap, capture.heap.first_uses, capture.heap.scope()
    first_uses: dict[tuple[int, Any], Any] = {}

    def is_cache(key: Any) -> bool:
        """An attribute that is always assigned before it is read only holds on to an array, which may be data."""
        scope = first_uses.get(key)
        return scope is not None and not any(type(part) is Predicate and part not in start for part in scope)

    def as_model(value: Any) -> Model:
        heap.first_uses, keys = None, dict[Name, Any]()
        arrays = arrays_of(outline := map_arrays(lambda _, array: array, value, keys))
        heap.first_uses = first_uses

        def rebuild(new: Sequence[Any]) -> Any:
            kept = {name: x for name, x in zip(arrays, new, strict=True) if not is_cache(keys.get(name))}
            return map_arrays(lambda name, _: kept.get(name), outline)

        return Model(value, list(arrays.values()), rebuild)

    try:
        yield as_model
    finally:
        heap.first_uses = outer


def _entries(capture: Capture, value: Any) -> dict[Any, Any] | None:
    """The present children of a container, by their labels. None for a leaf."""
    is_container = base_of(type(value)) not in (None, set, frozenset) or hasattr(type(value), "__dataclass_fields__")
    container = as_container(shallow_copy(capture, value)) if is_container and can_instantiate(type(value)) else None
    return container and dict(zip(container.labels or range(len(container.children)), container.children, strict=True))


@contextmanager
def passing_on_stores(originals: Any, copies: Any) -> Iterator[None]:
    """Makes to each container of `originals` the stores that the `with` block makes to its counterpart in `copies`."""
    if (capture := current_capture()) is None:  # An op's rule is traced directly, and has no stores to pass on.
        yield
        return
    pending, watched, counterparts = [(originals, copies)], list[tuple[Any, Any, dict[Any, Any]]](), dict[int, Any]()
    while pending:
        original, copy = pending.pop()
        if original is not copy and (before := _entries(capture, copy)) is not None:
            pending += zip((_entries(capture, original) or {}).values(), before.values(), strict=False)
            watched.append((original, capture.make(copy), before))
            counterparts[id(copy)] = original
    yield
    for original, copy, before in watched:
        after = _entries(capture, copy) or {}
        changed = [key for key in before | after if before.get(key, MISSING) is not after.get(key, MISSING)]
        values = {key: counterparts.get(id(value), value) for key, value in after.items()}
        if changed and isinstance(copy, list):
            capture.call(list.clear, original)
            capture.call(list.extend, original, capture.make(list(values.values())))
            continue
        for key in changed:
            is_item = base_of(type(copy)) is not None and key not in getattr(copy, "__dict__", ())
            store, delete = (operator.setitem, operator.delitem) if is_item else (setattr, delattr)
            capture.call(*((store, original, key, values[key]) if key in values else (delete, original, key)))
