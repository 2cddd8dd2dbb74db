"""Drivers provide a GPU's memory, array library and kernel launches, through CuPy or Numba's simulator."""

import contextlib
import functools
import hashlib
import itertools
import operator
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
from fusedflow._compiler.backends.cuda import emulation, toolchain
from fusedflow._compiler.backends.cuda.commands import Command, Gemm, KernelLaunch
from fusedflow._compiler.backends.cuda.thread_groups import Geometry
from fusedflow._ir.spec import Array, DType, Shape, Spec
from fusedflow.errors import ResourceExhaustedError

#: A CuPy array, or a NumPy array in the simulator. CuPy has no type stubs.
DeviceArray: TypeAlias = Any
#: Queues some work on the current stream.
Call = Callable[[], object]
_Result = TypeVar("_Result")
# The modules that decide what a source compiles to.
_COMPILER = ("toolchain", "translation", "intrinsics")
# Up to this size, copying an array on the host is cheaper than waiting for the GPU to have taken it.
_COPIED_BYTES = 1 << 20
_BLAS_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


class Driver:
    """The interface to one GPU."""

    #: The array module, which has NumPy's interface.
    xp: ModuleType
    #: Returns the address of an array's first element.
    address: Callable[[DeviceArray], int]
    geometry = Geometry()

    def __init__(self, index: int) -> None:
        self.index, self.device = index, str(LOCAL_CPU.replace(device_type="GPU", device_index=index))
        #: Returns the driver's own form of the kernel with this source.
        self.load = functools.cache(self._load)

    def _load(self, source: str) -> Any:
        raise NotImplementedError

    def bind(self, command: Command, addresses: Sequence[int]) -> Call:
        """Gives a command the addresses of its arrays."""
        return self._gemm(command, addresses) if isinstance(command, Gemm) else self._launch(command, addresses)

    def _gemm(self, gemm: Gemm, addresses: Sequence[int]) -> Call:
        raise NotImplementedError

    def _launch(self, kernel: KernelLaunch, addresses: Sequence[int]) -> Call:
        raise NotImplementedError

    def chain(self, launches: Sequence[tuple[KernelLaunch, Sequence[int]]]) -> Call:
        """Binds several launches as one call."""
        calls = list(itertools.starmap(self._launch, launches))
        return lambda: [call() for call in calls]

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


@functools.cache
def _one_and_zero(dtype: DType) -> Array:
    return np.array([1, 0], dtype)


def _argument(kernel: KernelLaunch, addresses: Sequence[int]) -> Array:
    """CuPy converts each argument in turn, so all of them travel as one."""
    words = kernel.words(addresses)
    packed = struct.pack(f"{len(words)}q", *words) + kernel.packed_parameters
    return np.frombuffer(packed, f"V{len(packed)}")


class _CuPy(Driver):
    address = operator.attrgetter("data.ptr")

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

    def _load(self, source: str) -> Any:
        module = self.xp.cuda.Module()
        module.load(_cubin(source, divmod(int(self.xp.cuda.Device(self.index).compute_capability), 10)))
        return module.get_function("kernel")

    def _gemm(self, gemm: Gemm, addresses: Sequence[int]) -> Call:
        dtype, m, n, k, a, b, batch = gemm
        function = getattr(self.xp.cuda.cublas, f"{_BLAS_PREFIXES[dtype.char]}gemmStridedBatched")
        handle, scales = self.xp.cuda.device.get_cublas_handle, _one_and_zero(dtype).ctypes.data
        arguments = [a.is_transposed, b.is_transposed, m, n, k, scales]
        for factor, address in zip((a, b), addresses, strict=False):
            arguments += [address + factor.offset * dtype.itemsize, factor.leading_dimension, factor.batch_stride]
        arguments += [scales + dtype.itemsize, addresses[2], m, m * n, batch]
        return lambda: function(handle(), *arguments)

    def _launch(self, kernel: KernelLaunch, addresses: Sequence[int]) -> Call:
        grid, block, argument = (kernel.launch.blocks,), (self.geometry.block,), _argument(kernel, addresses)
        return functools.partial(kernel.function, grid, block, (argument,), kernel.shared_bytes)

    def chain(self, launches: Sequence[tuple[KernelLaunch, Sequence[int]]]) -> Call:
        from fusedflow._compiler.backends.cuda.graphs import Chain, Node

        threads, stream = self.geometry.block, self.xp.cuda.get_current_stream
        nodes = [Node(k.function.ptr, k.launch.blocks, threads, k.shared_bytes, _argument(k, at)) for k, at in launches]
        chain = Chain(nodes)
        return lambda: chain.launch(stream().ptr)

    def upload(self, array: Array) -> DeviceArray:
        dtype = array.dtype.newbyteorder("=")
        if array.nbytes > _COPIED_BYTES:
            return self.xp.array(array, dtype, order="C", blocking=True)
        # CUDA has read ordinary memory when this returns. The caller's may be pinned, which it would read later.
        source, result = np.array(array, dtype, order="C"), self.xp.ndarray(array.shape, dtype)
        direction, stream = self._runtime.memcpyHostToDevice, self.xp.cuda.get_current_stream().ptr
        self._runtime.memcpyAsync(result.data.ptr, source.ctypes.data, source.nbytes, direction, stream)
        return result

    def download(self, array: DeviceArray) -> Array:
        result: Array = array.get(order="C")
        return result

    def finish(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()


class _Simulator(Driver):
    xp, address = np, operator.attrgetter("ctypes.data")
    # Blocks are small, because each simulated thread is a Python thread.
    geometry = Geometry(block=4, warp=2, resident=32)
    _launch_lock = threading.Lock()

    def _load(self, source: str) -> Any:
        emulated = emulation.Emulation()
        COUNTS["kernels_compiled"] += 1
        return emulated, toolchain.simulated(source, emulated.names())

    def _gemm(self, gemm: Gemm, addresses: Sequence[int]) -> Call:
        return functools.partial(emulation.multiply, gemm, addresses)

    def _launch(self, kernel: KernelLaunch, addresses: Sequence[int]) -> Call:
        emulated, function = kernel.function
        bounds = [(at + span.start, at + span.stop) for at, span in zip(addresses, kernel.spans, strict=True)]

        def launch() -> None:
            with self._launch_lock:
                emulated.prepare(bounds, self.geometry.warp)
                configured = function[kernel.launch.blocks, self.geometry.block, 0, kernel.shared_bytes]
                configured(*map(np.int64, kernel.words(addresses)), *kernel.parameters)

        return launch

    def download(self, array: DeviceArray) -> Array:
        return np.array(array, order="C")


@functools.cache
def driver_of(index: int) -> Driver:
    return _Simulator(index) if IS_SIMULATED else _CuPy(index)
