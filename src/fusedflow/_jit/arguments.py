"""Telling arrays from what is fixed, for the features that key work by their arguments."""

import array
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import as_container
from fusedflow._frontend.capture.values import value_key
from fusedflow._frontend.tracing.variable import Variable
from fusedflow.errors import DTypeError


def is_array_like(value: Any) -> bool:
    """Whether NumPy would take it for an array. A NumPy scalar and a Variable are not counted."""
    kind = type(value)
    is_buffer = kind in (array.array, bytearray, memoryview)
    return is_buffer or (hasattr(kind, "__array__") and not issubclass(kind, np.generic | Variable | np.poly1d))


def static_key(value: Any, name: str) -> Hashable:
    """A key that is equal for constants that are, and otherwise only for one and the same object."""
    if container := as_container(value):
        return container.key, *[static_key(child, name) for child in container.children]
    if is_array_like(value) and not isinstance(value, float | np.generic):
        raise DTypeError(located(f"the static argument {name!r} holds an array. Arrays are always run-time values"))
    # A bound method is made anew each time that it is named.
    parts = (value.__self__, value.__func__) if isinstance(value, types.MethodType) else (value,)
    return value_key(frozenset(value) if type(value) is set else value) or (object, *map(id, parts))
