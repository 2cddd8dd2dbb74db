"""The pool of recycled memory, which the launcher and NumPy both allocate from. Its code is in `backends.cpu.pool`."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import numpy as np

from fusedflow._base import c_api
from fusedflow._base.config import current_options
from fusedflow._base.locations import located
from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.builtins import make_immortal, runtime_addresses
from fusedflow._ir.spec import Array, Shape, Spec
from fusedflow.errors import ResourceExhaustedError

_CAPSULE_NAME = b"mem_handler"


@functools.cache
def pool() -> Array:
    words, table = np.zeros(abi.IDLE_BLOCKS + abi.MOST_IDLE_BLOCKS + 1, np.int64), c_api.numpy_table()
    words[: abi.CONTEXT] = np.frombuffer(b"fusedflow".ljust(127, b"\0") + b"\1", np.int64)  # Its name and version.
    words[abi.CONTEXT] = words.ctypes.data
    for place, name in enumerate(("allocate", "allocate_zeros", "reallocate", "release"), abi.MALLOC):
        words[place] = runtime_addresses()[name]
    capsule = c_api.new_capsule(words.ctypes.data, _CAPSULE_NAME, None)
    words[abi.SYSTEM] = c_api.in_capsule(ctypes.py_object.from_address(table[c_api.DEFAULT_HANDLER]).value)
    words[abi.CAPSULE], words[abi.ARRAY_TYPE], words[abi.NEW_ARRAY] = (
        id(capsule),
        id(np.ndarray),
        table[c_api.NEW_FROM_DESCR],
    )
    make_immortal((words, capsule, _CAPSULE_NAME))
    return words


@contextlib.contextmanager
def _recycling() -> Iterator[None]:
    """Makes NumPy allocate from the pool."""
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(c_api.numpy_table()[c_api.SET_HANDLER])
    before = set_handler(ctypes.cast(int(pool()[abi.CAPSULE]), ctypes.py_object))
    try:
        yield
    finally:
        set_handler(before)


def shortage(spec: Spec) -> Exception:
    return ResourceExhaustedError(
        located(f"there is no memory for an array of shape {spec.shape} ({spec.nbytes:,} bytes)")
    )


def empty(spec: Spec, strides: Shape) -> Array:
    """An uninitialized array. `strides` are in elements, and leave no gaps."""
    try:
        with _recycling() if spec.nbytes >= abi.LEAST_RECYCLED else contextlib.nullcontext():
            return np.ndarray(*spec, strides=[stride * spec.dtype.itemsize for stride in strides])
    except (MemoryError, ValueError):  # The second is NumPy's error for a size beyond any address space.
        raise shortage(spec) from None


def backup(array: Array) -> Array:
    """A copy of an array, in recycled memory."""
    if array.nbytes < abi.LEAST_RECYCLED or not current_options().jit:
        return array.copy("K")
    with _recycling():
        return array.copy("K")
