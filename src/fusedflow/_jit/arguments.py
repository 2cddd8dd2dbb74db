"""Telling run-time values from what is fixed per trace, and the key that a trace is found under."""

import array
import struct
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.locations import located
from fusedflow._base.structure import as_container
from fusedflow._compiler.parts import borrow
from fusedflow._frontend.tracing.recording import GraphMember
from fusedflow._frontend.tracing.tensor import Tensor, as_plain_array, contents_of
from fusedflow._frontend.tracing.variable import Variable
from fusedflow.errors import DTypeError

BY_VALUE = frozenset({int, bool, str, bytes, type(None), type(...), range})


_BUFFERS = frozenset({array.array, bytearray, memoryview})


class InGraphError(Exception):
    """An argument belongs to a graph, so the call is to be recorded there."""


def is_run_time(value: Any) -> bool:
    kind = type(value)
    if kind in _BUFFERS:
        return True
    return kind is float or (hasattr(kind, "__array__") and not issubclass(kind, str | bytes | Variable | np.poly1d))


def key_of(value: Any, leaves: list[Any]) -> Hashable:
    """What a trace depends on in `value`. Its run-time values are added to `leaves`."""
    kind: Any = type(value)
    if kind is np.ndarray:
        leaves.append(value)
        return value.shape, value.strides, value.dtype
    if kind in BY_VALUE:
        return kind, value
    if kind is float:
        leaves.append(value)
        return kind
    if container := as_container(value):
        return container.key, *[key_of(child, leaves) for child in container.children]
    if isinstance(value, GraphMember) and value._graph is not None:
        raise InGraphError
    if not is_run_time(value):
        return _fixed_key(value)
    if isinstance(value, Tensor):
        leaves.append(value)
        contents: Any = contents_of(value)
        return Tensor, contents.shape, contents.strides, contents.dtype, value._layout, value._is_scalar
    if gpus.holds(value):
        leaves.append(lent := borrow(value))
        return kind, lent.shape, lent.strides, lent.dtype, lent.device
    return kind, key_of(as_plain_array(value), leaves)


def static_key(value: Any, name: str) -> Hashable:
    """The key of an argument that is fixed whatever it is."""
    if container := as_container(value):
        return container.key, *[static_key(child, name) for child in container.children]
    if is_run_time(value) and not isinstance(value, float | np.generic):
        raise DTypeError(located(f"the static argument {name!r} holds an array. Arrays are always run-time values"))
    return _fixed_key(value)


def value_key(value: Any) -> Hashable | None:
    """A key for immutable things that are the same whenever they are equal; None for the rest."""
    kind: Any = type(value)
    if kind in BY_VALUE or isinstance(value, np.dtype):
        return kind, value
    if issubclass(kind, np.generic):
        return kind, value.dtype, value.tobytes()
    if kind is float or kind is complex:  # By bits: -0.0 is not 0.0, and NaN is itself.
        return kind, struct.pack("dd", value.real, value.imag)
    if kind is slice:
        return kind, *map(_fixed_key, (value.start, value.stop, value.step))
    if (kind is set or kind is frozenset) and all(map(value_key, value)):
        return kind, *map(value_key, value)
    return None


def identity_of(value: Any) -> tuple[Any, ...]:
    """The objects whose identities stand for `value`. A bound method is made anew each time it is named."""
    return (value.__self__, value.__func__) if isinstance(value, types.MethodType) else (value,)


def _fixed_key(value: Any) -> Hashable:
    return value_key(value) or (object, *map(id, identity_of(value)))
