"""All use of numba-cuda: compilation to PTX and cubins, and the simulator."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Protocol
from unittest import mock

import numpy as np

from fusedflow._base.gpus import IS_SIMULATED, check_extra
from fusedflow._base.locations import located
from fusedflow._compiler.backends.importing import import_numba
from fusedflow.errors import FailedPreconditionError

#: A card's compute capability.
Capability = tuple[int, int]


class _SimulatedKernel(Protocol):
    def __getitem__(self, configuration: tuple[int, int, int, int]) -> Callable[..., None]:
        """Configures a launch with (blocks, threads per block, stream, bytes of shared memory)."""


@functools.cache
def _cuda() -> ModuleType:
    """Imports and returns `numba.cuda`."""
    check_extra()
    import_numba()
    # On first use, numba-cuda 0.30 refers to np.row_stack, which NumPy 2.5 lacks, and to other names that it
    # deprecates.
    row_stack = getattr(np, "row_stack", lambda arrays: None)
    with mock.patch.object(np, "row_stack", row_stack, create=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from numba import cuda

        if not IS_SIMULATED:
            import numba.cuda.np.arrayobj  # noqa: F401
    module: ModuleType = cuda
    return module


def _compiled(source: str, capability: Capability, **options: None) -> bytes:
    if IS_SIMULATED:
        raise FailedPreconditionError(located("PTX cannot be made while NUMBA_ENABLE_CUDASIM is set"))
    _cuda()
    from llvmlite import ir
    from numba.cuda.cudadrv import nvvm

    from fusedflow._compiler.backends.cuda.translation import translate

    module = ir.Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    nvvm.set_cuda_kernel(translate(source, module))
    return bytes(nvvm.compile_ir(str(module), arch="compute_{}{}".format(*capability), **options))


def to_ptx(source: str, capability: Capability) -> str:
    """Compiles a kernel's source to PTX. Like `to_cubin`, it needs neither a GPU nor a driver."""
    return _compiled(source, capability).decode().rstrip("\0")


def to_cubin(source: str, capability: Capability) -> bytes:
    code = _compiled(source, capability, gen_lto=None)
    from cuda.core import Linker, LinkerOptions, ObjectCode

    # The linker would compile PTX as relocatable code, whose calls for a division or a root take more registers.
    options = LinkerOptions(arch="sm_{}{}".format(*capability), link_time_optimization=True)
    return bytes(Linker(ObjectCode.from_ltoir(code), options=options).link("cubin").code)


def simulated(source: str, names: dict[str, object]) -> _SimulatedKernel:
    """Returns the kernel for Numba's simulator, with `names` in place of the intrinsics."""
    cuda = _cuda()
    namespace = {"__name__": __name__, "cuda": cuda, "ignore_errors": lambda: np.errstate(all="ignore"), **names}
    # The simulator changes `cuda` in the globals of what it runs, so the wrapper must share the kernel's.
    wrapper = "def wrapper(*arguments):\n    with ignore_errors():\n        kernel(*arguments)"
    exec(compile(source + wrapper, "<fusedflow kernel>", "exec"), namespace)
    kernel: _SimulatedKernel = cuda.jit(namespace["wrapper"])
    return kernel
