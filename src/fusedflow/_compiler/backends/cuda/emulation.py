"""NumPy versions of the kernel intrinsics, for the simulator. An out-of-bounds or misaligned access raises."""

import ctypes
import functools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, SupportsInt

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from fusedflow._compiler.backends.cuda.commands import Factor, Gemm
from fusedflow._compiler.backends.cuda.libdevice import FUNCTIONS
from fusedflow._compiler.backends.cuda.source import TYPE_NAMES
from fusedflow._ir.spec import Array, DType


class _Type:
    """A scalar type that casts as C does, where NumPy's own scalar types would raise."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.itemsize = dtype, dtype.itemsize

    def __call__(self, value: np.generic | float) -> np.generic:
        scalar: np.generic = np.asarray(value).astype(self.dtype).flat[0]
        return scalar


def _memory(address: int, size: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def multiply(gemm: Gemm, addresses: Sequence[int]) -> None:
    """Does what cuBLAS does for the command."""
    itemsize = gemm.dtype.itemsize

    def matrices(address: int, factor: Factor, rows: int, columns: int) -> Array:
        first = _memory(address + factor.offset * itemsize, itemsize).view(gemm.dtype)
        steps = (factor.leading_dimension, 1) if factor.is_transposed else (1, factor.leading_dimension)
        return as_strided(first, (gemm.batch, rows, columns), [s * itemsize for s in (factor.batch_stride, *steps)])

    factors = gemm.a, gemm.b, Factor(0, False, gemm.m, gemm.m * gemm.n)
    a, b, c = map(matrices, addresses, factors, (gemm.m, gemm.k, gemm.m), (gemm.k, gemm.n, gemm.n))
    with np.errstate(all="ignore"):
        c[...] = a @ b


class Emulation:
    """The intrinsics of one simulated kernel, and the memory ranges that its current launch may access."""

    def __init__(self) -> None:
        self._warp, self._offered = 1, dict[int, np.generic]()
        self._bounds: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def prepare(self, bounds: Iterable[tuple[int, int]], warp: int) -> None:
        """Sets the memory that the next launch may access, and the size of its warps."""
        self._bounds, self._warp = list(bounds), warp

    def names(self) -> dict[str, object]:
        """Returns the globals that the kernel's source needs."""
        names: dict[str, object] = {
            "INF": math.inf,
            "NAN": math.nan,
            "select": lambda condition, if_true, if_false: if_true if condition else if_false,
            "bitcast": lambda kind, value: np.asarray(value).view(kind)[()],
            "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
            "popcount": lambda value: type(value)(np.bitwise_count(value)),
            "gcd": np.gcd,
            "shuffle": self._shuffle,
            "address_of": self._address_of,
            "atomic_add": self._atomic_add,
            "compare_exchange": self._compare_exchange,
            "require": self._require,
            **{name: _Type(dtype) for dtype, name in TYPE_NAMES.items()},
            **{name: function.emulation for function in FUNCTIONS.values() for name in function[:2]},
        }
        for suffix in ("", "_own"):
            for lanes, count in (("", 1), ("2", 2), ("4", 4)):
                names[f"load{suffix}{lanes}"] = functools.partial(self._load, count)
                names[f"store{suffix}{lanes}"] = self._store
        return names

    def _shuffle(self, value: np.generic, source: SupportsInt) -> np.generic:
        thread: Any = threading.current_thread()
        if int(source) // self._warp != thread.threadIdx.x // self._warp:
            raise SystemError("a kernel shuffled a value between two warps")
        self._offered[thread.threadIdx.x] = value
        thread.syncthreads()
        taken = self._offered[int(source)]
        thread.syncthreads()
        return taken

    def _address_of(self, array: Array) -> np.int64:
        if (bounds := byte_bounds(array)) not in self._bounds:
            self._bounds.append(bounds)
        return np.int64(bounds[0])

    def _elements(self, kind: DTypeLike, base: SupportsInt, index: SupportsInt, count: int) -> Array:
        itemsize = np.dtype(kind).itemsize
        start, size = int(base) + int(index) * itemsize, count * itemsize
        if start % size or not any(low <= start <= high - size for low, high in self._bounds):
            raise SystemError(f"a kernel made an out-of-bounds or misaligned access of {size} bytes at {start:#x}")
        return _memory(start, size).view(kind)

    def _load(
        self, count: int, kind: DTypeLike, base: SupportsInt, index: SupportsInt
    ) -> np.generic | tuple[np.generic, ...]:
        elements = self._elements(kind, base, index, count)
        return elements[0] if count == 1 else tuple(elements)

    def _store(self, base: SupportsInt, index: SupportsInt, value: np.generic | tuple[np.generic, ...]) -> None:
        values = np.array(value, ndmin=1)
        self._elements(values.dtype, base, index, len(values))[:] = values

    def _atomic_add(self, base: SupportsInt, index: SupportsInt, value: np.generic) -> None:
        with self._lock:
            self._elements(type(value), base, index, 1)[0] += value

    def _compare_exchange(self, base: SupportsInt, index: SupportsInt, expected: np.generic, new: np.generic) -> Any:
        with self._lock:
            if (found := self._load(1, type(new), base, index)) == expected:
                self._store(base, index, new)
        return found

    def _require(self, holds: bool | np.bool, error: SupportsInt, code: np.generic) -> None:
        with self._lock:
            if not holds and not self._load(1, np.int64, error, 0):
                self._store(error, 0, code)
