"""An array in a GPU's memory, as the rest of fusedflow sees it."""

from typing import Any

from fusedflow._base.devices import LOCAL_CPU
from fusedflow._compiler.backends.cuda.drivers import Driver, driver_of
from fusedflow._ir.resident import Resident
from fusedflow._ir.spec import Array, Shape, supported_dtype


class GpuArray(Resident):
    def __init__(self, driver: Driver, array: Any) -> None:
        device = LOCAL_CPU.replace(device_type="GPU", device_index=driver.index)
        super().__init__(array.shape, supported_dtype(array.dtype), str(device))
        self.driver, self.array = driver, array

    @staticmethod
    def borrowed(foreign: Any) -> "GpuArray":
        """Another library's array, without a copy. DLPack has that library order its work before our stream's."""
        driver = driver_of(int(foreign.__dlpack_device__()[1]))
        with driver.working():
            return GpuArray(driver, driver.xp.from_dlpack(foreign))

    @property
    def strides(self) -> Shape:
        return tuple(self.array.strides)

    def host(self) -> Array:
        with self.driver.working():
            return self.driver.download(self.array)

    def copy(self, order: str = "C") -> "GpuArray":
        with self.driver.working():
            return GpuArray(self.driver, self.array.copy(order))

    def overwrite(self, new: Any) -> None:
        with self.driver.working():
            self.array[...] = on_gpu(new, self.driver).array
            self.driver.finish()  # Its owner may use another stream.

    def bounds(self) -> tuple[int, int]:
        start, reaches = (
            self.driver.address(self.array),
            [s * (n - 1) for s, n in zip(self.strides, self.shape, strict=True)],
        )
        return start + sum(min(reach, 0) for reach in reaches), start + sum(max(r, 0) for r in reaches) + self.itemsize

    def __dlpack__(self, **options: Any) -> Any:
        with self.driver.working():
            return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()


def on_gpu(value: Any, driver: Driver) -> GpuArray:
    if isinstance(value, GpuArray) and value.driver is driver:
        return value
    with driver.working():
        return GpuArray(driver, driver.upload(value.host() if isinstance(value, Resident) else value))
