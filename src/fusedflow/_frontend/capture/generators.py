"""The state of the caller's random generators, as a region reaches it while it runs."""

import ctypes
import functools
from typing import Any

import numpy as np

from fusedflow._ir.spec import Array

# The size of `mt19937_state`: 624 words and a position. Its `state` property is a hundred times slower to copy.
_MT19937_BYTES = 625 * 4


def bits_of(generator: Any) -> Any:
    return generator.bit_generator if type(generator) is np.random.Generator else generator._bit_generator


def address_of(generator: Any) -> Array:
    """The address of the `bitgen_t` that NumPy's C functions take."""
    return np.array(bits_of(generator).ctypes.bit_generator.value)


@functools.cache
def spare_offset() -> int | None:
    """Where a `RandomState` keeps the second of each pair of normal numbers, if it follows its flag as expected."""
    probe = np.random.RandomState(0)
    probe.standard_normal()
    state: Any = probe.get_state()
    pattern = np.array([state[-2]]).tobytes() + np.array([state[-1]]).tobytes()
    offset = ctypes.string_at(id(probe), type(probe).__basicsize__).find(pattern)
    return offset if offset >= 0 else None


def spare_of(generator: Any, is_flag: bool) -> Array:
    """A view of a `RandomState`'s spare normal number, or of its flag for having one."""
    address = id(generator) + (spare_offset() or 0) + (0 if is_flag else 8)
    return np.asarray(((ctypes.c_int if is_flag else ctypes.c_double) * 1).from_address(address))


class Drawing:
    """Holds the generators' locks for a run. If it `restores`, a run that fails leaves their states as they were."""

    def __init__(self, restores: bool, *generators: Any) -> None:
        self._bits = sorted(set(map(bits_of, generators)), key=id)
        self._restores = restores

    def __enter__(self) -> None:
        for bits in self._bits:
            bits.lock.acquire()
        self._states = list(map(_state_of, self._bits)) if self._restores else []

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        for bits, state in zip(self._bits, self._states if isinstance(error, Exception) else (), strict=False):
            if type(state) is bytes:
                ctypes.memmove(bits.ctypes.state_address, state, len(state))
            else:
                bits.state = state
        for bits in self._bits:
            bits.lock.release()


def _state_of(bits: Any) -> Any:
    return (
        ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if type(bits) is np.random.MT19937 else bits.state
    )
