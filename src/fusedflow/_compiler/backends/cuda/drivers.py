"""Drivers provide a GPU's memory, array library and kernel launches, through CuPy or Numba's simulator."""

import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from fusedflow._base.counters import COUNTS
from fusedflow._base.gpus import IS_SIMULATED
from fusedflow._base.locations import located
from fusedflow._compiler.backends import cache
from fusedflow._compiler.backends.cuda import toolchain
from fusedflow._compiler.backends.cuda.emulation import Emulation
from fusedflow._ir.spec import Array, Shape, Spec
from fusedflow.errors import ResourceExhaustedError

#: A CuPy array, or a NumPy array in the simulator. CuPy has no type stubs.
DeviceArray: TypeAlias = Any
#: `launch(blocks, shared_bytes, arguments, arrays)`. The kernel gets the arrays' addresses among its `arguments`;
#: `arrays` serves only the simulator's bounds checks.
Launcher = Callable[[int, int, Sequence[np.generic], Sequence[DeviceArray]], None]
THREADS_PER_BLOCK = 256
# Up to this size, copying an array on the host is cheaper than waiting for the GPU to have taken it.
_COPIED_BYTES = 1 << 20


class Driver:
    """The interface to one GPU."""

    #: The array module, which has NumPy's interface.
    xp: ModuleType
    #: The number of threads per block.
    threads: int

    def __init__(self, index: int) -> None:
        self.index = index
        self.kernel = functools.cache(self._load)

    def _load(self, source: str) -> Launcher:
        raise NotImplementedError

    def address(self, array: DeviceArray) -> int:
        raise NotImplementedError

    def download(self, array: DeviceArray) -> Array:
        """Waits for all launched work, and returns a host copy of `array` in C order."""
        raise NotImplementedError

    def finish(self) -> None:
        """Waits for all launched work."""

    def _selected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Makes this GPU the current device, and turns running out of memory into `ResourceExhaustedError`."""
        try:
            with self._selected():
                yield
        except MemoryError as error:
            advice = "Use smaller arrays, or let go of Tensors that are no longer needed"
            raise ResourceExhaustedError(
                located(f"GPU:{self.index} is out of memory ({str(error).splitlines()[0]}). {advice}")
            ) from None

    def upload(self, array: Array) -> DeviceArray:
        return self.xp.array(array, array.dtype.newbyteorder("="), order="C")

    def empty(self, spec: Spec, strides: Shape) -> DeviceArray:
        """Allocates an uninitialised array. `strides` are in elements, and must describe a dense layout."""
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        return self.xp.empty([spec.shape[axis] for axis in order], spec.dtype).transpose(np.argsort(order).tolist())


def _cubin(source: str, capability: toolchain.Capability) -> tuple[str, bytes]:
    """Returns the kernel's entry point and its cubin, from the disk cache if possible."""
    facts = (Path(toolchain.__file__).read_text("utf-8"), version("numba-cuda"), str(capability), source)
    key = hashlib.sha256("\n".join(facts).encode()).hexdigest()[:40]
    cached = content = cache.load(key)
    if content is None:
        ptx = toolchain.to_ptx(source, capability)
        (entry,) = re.findall(r"\.entry\s+(\w+)", ptx)
        cache.save(key, content := entry.encode() + b"\n" + toolchain.to_cubin(ptx, capability))
    COUNTS["kernels_loaded" if cached else "kernels_compiled"] += 1
    name, _, code = content.partition(b"\n")
    return name.decode(), code


class _CuPy(Driver):
    threads = THREADS_PER_BLOCK

    def __init__(self, index: int) -> None:
        import cupy

        super().__init__(index)
        self.xp = cupy

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        import cupyx

        with self.xp.cuda.Device(self.index), cupyx.errstate(linalg="raise"):
            yield

    def _load(self, source: str) -> Launcher:
        entry, code = _cubin(source, divmod(int(self.xp.cuda.Device(self.index).compute_capability), 10))
        module = self.xp.cuda.Module()
        module.load(code)
        function = module.get_function(entry)
        return lambda blocks, shared_bytes, arguments, _: function((blocks,), (self.threads,), arguments, shared_bytes)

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
    threads = 4
    _launch_lock = threading.Lock()

    def _load(self, source: str) -> Launcher:
        emulation = Emulation()
        kernel = toolchain.simulated(source, emulation.names())
        COUNTS["kernels_compiled"] += 1

        def launch(blocks: int, shared_bytes: int, arguments: Sequence[np.generic], arrays: Sequence[Array]) -> None:
            with self._launch_lock:
                emulation.set_valid_memory(arrays)
                kernel[blocks, self.threads, 0, shared_bytes](*arguments)

        return launch

    def address(self, array: DeviceArray) -> int:
        return int(array.ctypes.data)

    def download(self, array: DeviceArray) -> Array:
        return np.array(array, order="C")


@functools.cache
def driver_of(index: int) -> Driver:
    return _Simulator(index) if IS_SIMULATED else _CuPy(index)
