"""A pool of recycled buffers. The page faults of fresh memory can cost as much as the kernel that fills it."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._ir.spec import Array, Shape, Spec, is_dense
from fusedflow.errors import ResourceExhaustedError

# Below this many bytes, malloc recycles well enough, and a lease would cost more than it saves.
_SMALLEST = 1 << 18
_MOST_IDLE_BYTES, _MOST_IDLE_BLOCKS = 1 << 29, 64
# Page alignment avoids 4K aliasing. NumPy's large arrays start 16 bytes into a page. If a result started a little
# further in, the processor, which first compares only offsets in the page, would stall each load on a recent store.
_ALIGNMENT = 4096

# The idle blocks by their aligned address, oldest first. A lease can end at any moment on any thread, even inside this
# module's own code, so there is no lock: a block belongs to whoever pops it.
_idle: dict[int, Array] = {}


class Lease:
    """Owns the memory of a large result and its views. When the last of them dies, the block returns to the pool."""

    __slots__ = ("__array_interface__", "_address", "_block")

    def __init__(self, address: int, block: Array, interface: dict[str, Any]) -> None:
        self._address, self._block = address, block
        self.__array_interface__ = interface | {"data": (address, False)}

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or self._block.size > _MOST_IDLE_BYTES:
            return
        _idle[self._address] = self._block
        blocks = _idle.copy()
        total, count = sum(map(len, blocks.values())), len(blocks)
        for address, block in blocks.items():
            if total <= _MOST_IDLE_BYTES and count <= _MOST_IDLE_BLOCKS:
                break
            _idle.pop(address, None)
            total, count = total - block.size, count - 1


def _new_block(size: int, shape: Shape) -> Array:
    for _ in range(2):
        with contextlib.suppress(MemoryError, ValueError):  # NumPy's error for a size beyond any address space.
            return np.empty(size, np.uint8)
        _idle.clear()
    raise ResourceExhaustedError(located(f"there is no memory for an array of shape {shape} ({size:,} bytes)"))


def _leased(size: int, interface: dict[str, Any]) -> Array:
    # The latest block is the likeliest to be in cache.
    for address, block in reversed(_idle.copy().items()):
        if block.size == size and _idle.pop(address, None) is block:
            break
    else:
        block = _new_block(size, interface["shape"])
        address = -(-block.ctypes.data // _ALIGNMENT) * _ALIGNMENT
    # NumPy lets an array that was made read-only be writable again only if its base is a writable array.
    return np.asarray(Lease(address, block, interface)).view()


def allocator(spec: Spec, strides: Shape) -> Callable[[], Array]:
    """Returns a function that allocates an uninitialized array. `strides` are in elements, and leave no gaps."""
    in_bytes = tuple(stride * spec.dtype.itemsize for stride in strides)
    if spec.nbytes >= _SMALLEST:
        interface = {"version": 3, "shape": spec.shape, "typestr": spec.dtype.str, "strides": in_bytes}
        # Round up to one of eight size classes per power of two, so that arrays of similar lengths share blocks.
        grain = 1 << (spec.nbytes.bit_length() - 4)
        return functools.partial(_leased, -(-spec.nbytes // grain) * grain + _ALIGNMENT, interface)
    if is_dense(spec.shape, strides):
        return functools.partial(np.empty, *spec)
    return lambda: np.ndarray(*spec, strides=in_bytes)


def scratch(size: int) -> Array:
    return np.empty(size, np.uint8) if size < _SMALLEST else allocator(Spec((size,), np.dtype(np.uint8)), (1,))()


def backup(array: Array) -> Array:
    """A copy of an array, in recycled memory."""
    if array.nbytes < _SMALLEST:
        return array.copy("K")
    copy = scratch(array.nbytes).view(array.dtype).reshape(array.shape, order="F" if array.flags.fnc else "C")
    np.copyto(copy, array)
    return copy
