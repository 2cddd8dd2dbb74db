"""Specs, which are the shape and dtype of an array without its values, and helpers for dtypes and strides."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusedflow._base.locations import located
from fusedflow.errors import NotSupportedError

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
#: An array's shape, its strides in bytes, and its dtype.
Layout: TypeAlias = tuple[Shape, Shape, DType]

#: The dtypes that processors compute with. The others that tensors hold are built from these.
MACHINE_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))
DTYPES = MACHINE_DTYPES | frozenset(map(np.dtype, ("f2", "c8", "c16")))
_SUPPORTED = {dtype: dtype for dtype in DTYPES}


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def is_supported(dtype: DType) -> bool:
    # On some platforms a long double equals float64, but its scalars have a type of their own.
    return dtype.kind in "biufc" and dtype.char not in "gG" and dtype.newbyteorder("=") in _SUPPORTED


def supported_dtype(dtype: DType) -> DType:
    """Returns `dtype` in native byte order. Raises `NotSupportedError` if tensors cannot hold it."""
    found = _SUPPORTED.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None:
        raise NotSupportedError(
            located(f"dtype {dtype} is not supported: use bool, an integer, or a float or complex of up to 64 bits")
        )
    return found


def dense_strides(shape: Sequence[int]) -> Shape:
    """The strides, in elements, of a C-ordered array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """Unlike NumPy's function, it leaves sizes symbolic. Raises ValueError if the shapes do not broadcast."""
    found = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        found.append(next((size for size in sizes if size != 1), 1))
        if any(size not in (1, found[-1]) for size in sizes):
            raise ValueError
    return tuple(found[::-1])


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether `strides` walk `shape` in C order without gaps."""
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape), strict=True))


def byte_span(spec: Spec, strides: Sequence[int]) -> range:
    """The bytes that an array with these strides, also in bytes, may touch. They are counted from its first element."""
    reaches = [stride * (length - 1) for stride, length in zip(strides, spec.shape, strict=True)]
    return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + spec.dtype.itemsize)


def element_strides(array: Array) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)
