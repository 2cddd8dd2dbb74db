"""Wraps an array in GPU memory as a `Resident`, the form in which the rest of fusedflow handles it."""

import functools
import operator
from typing import Any

from fusedflow._compiler.backends.cuda.drivers import DeviceArray, Driver, driver_of
from fusedflow._ir.resident import Resident
from fusedflow._ir.spec import Array, Spec, byte_span, supported_dtype


class GpuArray(Resident):
    def __init__(self, driver: Driver, array: DeviceArray) -> None:
        super().__init__(array.shape, supported_dtype(array.dtype), driver.device, array.strides)
        self.driver, self.array = driver, array

    @staticmethod
    def borrowed(foreign: DeviceArray) -> "GpuArray":
        """Wraps another library's array without a copy. DLPack orders that library's work before our stream's."""
        driver = driver_of(int(foreign.__dlpack_device__()[1]))
        is_own = type(foreign) is driver.xp.ndarray  # CuPy's current stream is ours.
        return GpuArray(driver, foreign if is_own else driver.call(driver.xp.from_dlpack, foreign))

    @property
    def flags(self) -> Any:
        return self.array.flags

    def host(self) -> Array:
        return self.driver.call(self.driver.download, self.array)

    def copy(self, order: str = "C") -> "GpuArray":
        return GpuArray(self.driver, self.driver.call(self.array.copy, order))

    def overwrite(self, new: Array | Resident) -> None:
        self.driver.call(operator.setitem, self.array, ..., on_gpu(new, self.driver).array)
        self.driver.call(self.driver.finish)  # The array's owner may read it on another stream.

    def bounds(self) -> tuple[int, int]:
        """Returns the address of the array's lowest byte, and the address just past its highest."""
        start, span = self.driver.address(self.array), byte_span(Spec(self.shape, self.dtype), self.strides)
        return start + span.start, start + span.stop

    def __dlpack__(self, **options: object) -> object:
        return self.driver.call(functools.partial(self.array.__dlpack__, **options))

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self.array.__dlpack_device__()
        return device


def on_gpu(value: Array | Resident, driver: Driver) -> GpuArray:
    """Returns `value` on the driver's GPU, and copies it there if it is anywhere else."""
    if isinstance(value, GpuArray) and value.driver is driver:
        return value
    return GpuArray(driver, driver.call(driver.upload, value.host() if isinstance(value, Resident) else value))
