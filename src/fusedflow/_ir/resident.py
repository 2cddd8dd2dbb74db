"""An array that lives somewhere else: on a GPU, or on a task of a cluster."""

import copy
import math
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from fusedflow._base.devices import HERE
from fusedflow._ir.spec import Array, DType, Shape, dense_strides, is_dense


class Resident:
    """It answers the few questions that are asked of a tensor's contents as an array would."""

    #: The cluster that holds it, if one does.
    cluster: Any = None

    def __init__(self, shape: Shape, dtype: DType, device: str) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize

    @property
    def strides(self) -> Shape:
        return tuple(stride * self.itemsize for stride in dense_strides(self.shape))

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=is_dense(self.shape, tuple(s // self.itemsize for s in self.strides)))

    def host(self) -> Array:
        """A copy in this process's memory, in C order."""
        raise NotImplementedError

    def view(self) -> Self:
        return copy.copy(self)

    def copy(self, order: str = "C") -> "Resident":
        """One that nothing else will write to."""
        return self.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.host(), dtype)


def on_host(value: Any) -> Any:
    return value.host() if isinstance(value, Resident) else value


def home_of(value: Any) -> str:
    return value.device if isinstance(value, Resident) else HERE
