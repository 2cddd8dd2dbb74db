"""Handles to arrays that are not in this process's memory, but on a GPU or on a task of a cluster."""

import copy
import math
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from fusedflow._base.devices import LOCAL_CPU_NAME
from fusedflow._ir.spec import Array, DType, Shape, dense_strides


class Resident:
    """A handle to an array on another device. It has the few attributes of an `ndarray` that tensors need."""

    #: The cluster that holds it, if one does.
    cluster: Any = None

    def __init__(self, shape: Shape, dtype: DType, device: str, strides: Shape | None = None) -> None:
        """Without `strides`, which are in bytes, it is in C order."""
        self.shape, self.dtype, self.device = shape, dtype, device
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize
        self.strides = tuple(step * self.itemsize for step in dense_strides(shape)) if strides is None else strides

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=True)

    def host(self) -> Array:
        """Returns a copy in this process's memory, in C order."""
        raise NotImplementedError

    def view(self) -> Self:
        return copy.copy(self)

    def copy(self, order: str = "C") -> "Resident":
        """Returns a handle to contents that nothing else will write to. By default they are immutable, and shared."""
        return self.view()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.host(), dtype)


def on_host(value: Any) -> Any:
    return value.host() if isinstance(value, Resident) else value


def home_of(value: Any) -> str:
    """Returns the name of the device that holds `value`."""
    return value.device if isinstance(value, Resident) else LOCAL_CPU_NAME
