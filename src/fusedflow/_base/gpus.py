"""Detection of this machine's GPUs, and of arrays in GPU memory."""

import ctypes
import functools
import os
from importlib.util import find_spec
from typing import Any

from fusedflow._base.locations import located
from fusedflow.errors import MissingExtraError

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")

# DLPack's device types kDLCUDA and kDLCUDAManaged.
_CUDA_MEMORY = (2, 13)


def has_extra() -> bool:
    """Whether the optional dependencies in the `cuda` extra are installed, or the simulator replaces them."""
    return IS_SIMULATED or all(map(find_spec, ("numba_cuda", "cupy")))


def check_extra() -> None:
    if not has_extra():
        raise MissingExtraError(located('a GPU needs the extra `cuda`. In a clone of fusedflow: pip install ".[cuda]"'))


@functools.cache
def detect_gpus() -> tuple[int, str]:
    """Returns the number of GPUs and, if that is zero, the reason."""
    if IS_SIMULATED:
        return 1, ""
    if not has_extra():
        return 0, "the extra `cuda` is not installed"
    try:  # On Windows, CUDA's runtime can crash the process if there is no driver.
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0, "CUDA found no usable NVIDIA driver and card (the driver's library does not load)"
    import cupy

    try:
        return cupy.cuda.runtime.getDeviceCount(), ""
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return 0, f"CUDA found no usable NVIDIA driver and card ({error})"


def is_gpu_array(value: Any) -> bool:
    """Whether `value` is an array in a GPU's memory."""
    try:
        return hasattr(type(value), "__dlpack_device__") and value.__dlpack_device__()[0] in _CUDA_MEMORY
    except TypeError:  # Arrow raises this for an array that DLPack cannot describe.
        return False
