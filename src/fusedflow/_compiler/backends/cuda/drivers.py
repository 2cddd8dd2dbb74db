"""Drivers provide a GPU's memory, array library and kernel launches, through CuPy or Numba's simulator."""

import contextlib
import functools
import hashlib
import struct
import threading
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fusedflow._base.counters import COUNTS
from fusedflow._base.devices import LOCAL_CPU
from fusedflow._base.gpus import IS_SIMULATED
from fusedflow._base.locations import located
from fusedflow._compiler.backends import cache
from fusedflow._compiler.backends.cuda import toolchain
from fusedflow._compiler.backends.cuda.emulation import Emulation
from fusedflow._compiler.backends.cuda.thread_groups import Geometry
from fusedflow._ir.spec import Array, Shape, Spec
from fusedflow.errors import ResourceExhaustedError

#: A CuPy array, or a NumPy array in the simulator. CuPy has no type stubs.
DeviceArray: TypeAlias = Any
#: `launch(blocks, shared_bytes, words, arrays)`. The `words` are the kernel's arguments before its parameters, with the
#: arrays' addresses among them. `arrays` serves only the simulator's bounds checks.
Launcher = Callable[[int, int, Sequence[int], Sequence[DeviceArray]], None]
#: Gives a kernel its parameters.
_Binder = Callable[[Sequence[np.generic], int], Launcher]
_Result = TypeVar("_Result")
# The modules that decide what a source compiles to.
_COMPILER = ("toolchain", "translation", "intrinsics")
# Up to this size, copying an array on the host is cheaper than waiting for the GPU to have taken it.
_COPIED_BYTES = 1 << 20


class Driver:
    """The interface to one GPU."""

    #: The array module, which has NumPy's interface.
    xp: ModuleType
    geometry = Geometry()

    def __init__(self, index: int) -> None:
        self.index, self.device = index, str(LOCAL_CPU.replace(device_type="GPU", device_index=index))
        self._loaded = functools.cache(self._load)

    def launcher(self, source: str, words: int, parameters: Sequence[np.generic]) -> Launcher:
        """Loads a kernel that takes so many 64-bit words, and then these parameters."""
        return self._loaded(source)(parameters, words)

    def _load(self, source: str) -> _Binder:
        raise NotImplementedError

    def address(self, array: DeviceArray) -> int:
        raise NotImplementedError

    def download(self, array: DeviceArray) -> Array:
        """Waits for all launched work, and returns a host copy of `array` in C order."""
        raise NotImplementedError

    def finish(self) -> None:
        """Waits for all launched work."""

    def _select(self, index: int) -> int:
        """Makes that GPU the current one, and returns the one that was."""
        return index

    def call(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Calls with this GPU as the current device, and turns running out of memory into `ResourceExhaustedError`."""
        previous = self._select(self.index)
        try:
            return function(*args)
        except MemoryError as error:
            advice = "Use smaller arrays, or let go of Tensors that are no longer needed"
            raise ResourceExhaustedError(
                located(f"GPU:{self.index} is out of memory ({str(error).splitlines()[0]}). {advice}")
            ) from None
        finally:
            if previous != self.index:
                self._select(previous)

    def raising_linalg_errors(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def upload(self, array: Array) -> DeviceArray:
        return self.xp.array(array, array.dtype.newbyteorder("="), order="C")

    def allocator(self, spec: Spec, strides: Shape) -> Callable[[], DeviceArray]:
        """Returns what allocates an uninitialised array. `strides` are in elements, and describe a dense layout."""
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        empty = functools.partial(self.xp.ndarray, tuple(spec.shape[axis] for axis in order), spec.dtype)
        axes = np.argsort(order).tolist()
        return empty if order == sorted(order) else lambda: empty().transpose(axes)


def _cubin(source: str, capability: toolchain.Capability) -> bytes:
    """Returns the kernel's cubin, from the disk cache if possible."""
    compiler = (Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in _COMPILER)
    facts = (*compiler, version("numba-cuda"), str(capability), source)
    key = hashlib.sha256("\n".join(facts).encode()).hexdigest()[:40]
    cached = code = cache.load(key)
    if code is None:
        cache.save(key, code := toolchain.to_cubin(source, capability))
    COUNTS["kernels_loaded" if cached else "kernels_compiled"] += 1
    return code


class _CuPy(Driver):
    def __init__(self, index: int) -> None:
        import cupy

        super().__init__(index)
        self.xp, self._runtime = cupy, cupy.cuda.runtime

    def _select(self, index: int) -> int:
        previous: int = self._runtime.getDevice()
        self._runtime.setDevice(index)  # This also gives a new thread its context.
        return previous

    def raising_linalg_errors(self) -> contextlib.AbstractContextManager[None]:
        import cupyx

        context: contextlib.AbstractContextManager[None] = cupyx.errstate(linalg="raise")
        return context

    def _load(self, source: str) -> _Binder:
        code = _cubin(source, divmod(int(self.xp.cuda.Device(self.index).compute_capability), 10))
        module = self.xp.cuda.Module()
        module.load(code)
        function, threads = module.get_function("kernel"), (self.geometry.block,)

        def bind(parameters: Sequence[np.generic], count: int) -> Launcher:
            # CuPy converts each argument in turn, so all of them travel as one.
            packed = b"".join(parameter.tobytes().ljust(8, b"\0") for parameter in parameters)
            pack, whole = struct.Struct(f"{count}q").pack, np.dtype(f"V{8 * count + len(packed)}")
            return lambda blocks, shared_bytes, words, _: function(
                (blocks,), threads, (np.frombuffer(pack(*words) + packed, whole),), shared_bytes
            )

        return bind

    def upload(self, array: Array) -> DeviceArray:
        # CuPy reads pinned memory asynchronously, by which time the caller may have overwritten it. It also uploads a
        # 0-d array with a fill, which loses the sign of a zero.
        is_small, dtype = array.nbytes <= _COPIED_BYTES, array.dtype.newbyteorder("=")
        source = np.array(array, copy=is_small or None, ndmin=1)
        return self.xp.array(source, dtype, order="C", blocking=not is_small).reshape(array.shape)

    def address(self, array: DeviceArray) -> int:
        return int(array.data.ptr)

    def download(self, array: DeviceArray) -> Array:
        result: Array = array.get(order="C")
        return result

    def finish(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()


class _Simulator(Driver):
    xp = np
    # Blocks are small, because each simulated thread is a Python thread.
    geometry = Geometry(block=4, warp=2, resident=32)
    _launch_lock = threading.Lock()

    def _load(self, source: str) -> _Binder:
        emulation = Emulation()
        kernel = toolchain.simulated(source, emulation.names())
        COUNTS["kernels_compiled"] += 1

        def bind(parameters: Sequence[np.generic], _count: int) -> Launcher:
            def launch(blocks: int, shared_bytes: int, words: Sequence[int], arrays: Sequence[Array]) -> None:
                with self._launch_lock:
                    emulation.prepare([array for array in arrays if array is not None], self.geometry.warp)
                    kernel[blocks, self.geometry.block, 0, shared_bytes](*map(np.int64, words), *parameters)

            return launch

        return bind

    def address(self, array: DeviceArray) -> int:
        return int(array.ctypes.data)

    def download(self, array: DeviceArray) -> Array:
        return np.array(array, order="C")


@functools.cache
def driver_of(index: int) -> Driver:
    return _Simulator(index) if IS_SIMULATED else _CuPy(index)
