"""What can be told of a call from its real arguments and results."""

import array
import itertools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.locations import located
from fusedflow._base.structure import as_container, map_leaves
from fusedflow._frontend.capture.values import value_key
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.variable import Variable
from fusedflow.errors import DTypeError

_DEEPEST_SAMPLE, _WIDEST_SAMPLE, _MOST_SAMPLED = 8, 64, 4096


def is_array_like(value: Any) -> bool:
    """Whether NumPy would take it for an array. A NumPy scalar and a Variable are not counted."""
    kind = type(value)
    is_buffer = kind in (array.array, bytearray, memoryview)
    return is_buffer or (hasattr(kind, "__array__") and not issubclass(kind, np.generic | Variable | np.poly1d))


def static_key(value: Any, name: str) -> Hashable:
    """Makes a key that compares constants by value, and other objects by identity."""
    if container := as_container(value):
        return container.key, *[static_key(child, name) for child in container.children]
    if is_array_like(value) and not isinstance(value, float | np.generic):
        raise DTypeError(located(f"the static argument {name!r} holds an array. Arrays are always run-time values"))
    # A bound method is made anew each time that it is named.
    parts = (value.__self__, value.__func__) if isinstance(value, types.MethodType) else (value,)
    return value_key(frozenset(value) if type(value) is set else value) or (object, *map(id, parts))


def coarse_key(value: Any) -> Hashable:
    """Narrows down the regions whose guards are worth trying for an argument."""
    return (value.shape, value.dtype) if type(value) is np.ndarray else None


def _sampled_leaves(value: Any, depth: int = _DEEPEST_SAMPLE) -> Iterator[Any]:
    """The leaves of a structure, up to limits that keep it quick for a huge one, or one that contains itself."""
    if not depth or (container := as_container(value)) is None:
        yield value
        return
    for child in container.children[:_WIDEST_SAMPLE]:
        yield from _sampled_leaves(child, depth - 1)


def _first_leaves(value: Any) -> Iterator[Any]:
    return itertools.islice(_sampled_leaves(value), _MOST_SAMPLED)


def belong_to_graph(args: Any, kwargs: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf._graph for leaf in _first_leaves((args, kwargs)))


def hold_tensors(args: Any, kwargs: Any) -> bool:
    return any(isinstance(leaf, Tensor) or gpus.is_gpu_array(leaf) for leaf in _first_leaves((args, kwargs)))


def without_tensors(result: Any, args: Any, kwargs: Any) -> Any:
    """A function gives Tensors only if it is given some, or a tape is recording, however it has run."""
    if type(result) is np.ndarray or not any(isinstance(x, Tensor) and not x._graph for x in _first_leaves(result)):
        return result
    if tapes_of(None) or hold_tensors(args, kwargs):
        return result
    return map_leaves(lambda leaf: leaf.numpy() if isinstance(leaf, Tensor) else leaf, result)
