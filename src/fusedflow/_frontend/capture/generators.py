"""The state of the caller's random generators, as a region reaches it while it runs."""

import ctypes
import functools
from typing import Any

import numpy as np

from fusedflow._ir.spec import Array

# The size of `mt19937_state`: 624 words and a position. Its `state` property is a hundred times slower to copy.
_MT19937_BYTES = 625 * 4


@functools.lru_cache(maxsize=64)
def address_of(identity: int) -> Array:
    """The address of the `bitgen_t` that NumPy's C functions take. It lies within the bit generator of that `id`."""
    return np.array(identity + _bitgen_offset())


@functools.cache
def _bitgen_offset() -> int:
    probe = np.random.PCG64(0)
    return int(probe.ctypes.bit_generator.value) - id(probe)


@functools.cache
def pcg64_next_double() -> int | None:
    """The address of that function of a PCG64, if its state is two little-endian 128-bit integers."""
    probe = np.random.PCG64(0)
    stored = ctypes.string_at(ctypes.c_int64.from_address(probe.ctypes.state_address).value, 32)
    expected = b"".join(probe.state["state"][name].to_bytes(16, "little") for name in ("state", "inc"))
    return ctypes.cast(probe.ctypes.next_double, ctypes.c_void_p).value if stored == expected else None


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
    """Holds the bit generators' locks for a run. If it `restores`, a failed run leaves their states as they were."""

    def __init__(self, restores: bool, *generators: Any) -> None:
        self._bits = sorted(set(generators), key=id)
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
