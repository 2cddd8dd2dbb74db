"""What the host queues on a GPU: launches and matrix products, complete but for their arrays' addresses."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedflow._compiler.backends.cuda.layouts import VECTOR_BYTES
from fusedflow._compiler.backends.cuda.schedule import Launch
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._ir.spec import DType, Shape

# cuBLAS takes sizes as 32-bit integers.
_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """Its arrays are the error word, the scratch, and the kernel's inputs and outputs."""

    #: What the driver loaded.
    function: Any
    launch: Launch
    first_code: int
    parameters: Sequence[np.generic]
    #: The bytes that each array spans, relative to its address. The simulator checks accesses against them.
    spans: Sequence[range]

    def words(self, addresses: Sequence[int]) -> tuple[int, ...]:
        """The kernel's arguments that come before its parameters."""
        return self.launch.first_phase, self.launch.last_phase, self.first_code, *addresses

    @property
    def shared_bytes(self) -> int:
        """What the launch needs, with room to align it."""
        return self.launch.shared_bytes and self.launch.shared_bytes + VECTOR_BYTES

    @functools.cached_property
    def packed_parameters(self) -> bytes:
        return b"".join(parameter.tobytes().ljust(8, b"\0") for parameter in self.parameters)


class Factor(NamedTuple):
    """A stack of column-major matrices, as BLAS describes one. Distances are in elements."""

    offset: int
    is_transposed: bool
    leading_dimension: int
    batch_stride: int


class Gemm(NamedTuple):
    """BLAS's `c = a @ b` for a batch. Its arrays are those three, and `c` is dense."""

    dtype: DType
    m: int
    n: int
    k: int
    a: Factor
    b: Factor
    batch: int


Command = KernelLaunch | Gemm


def _transposed_factor(shape: Shape, layout: Affine) -> Factor | None:
    """Describes the transposes of a stack of matrices, if BLAS can read them where they lie."""
    *batch, (rows, row_stride), (columns, column_stride) = zip(shape, layout.strides, strict=True)
    batch = [(size, stride) for size, stride in batch if size > 1]
    batch_stride = batch[-1][1] if batch else 0
    for place, (_, stride) in enumerate(batch):
        if stride != batch_stride * math.prod(size for size, _ in batch[place + 1 :]) or stride < 0:
            return None
    if column_stride == 1 and columns <= row_stride <= _LARGEST_SIZE:
        return Factor(layout.offset, False, row_stride, batch_stride)
    if row_stride == 1 and rows <= column_stride <= _LARGEST_SIZE:
        return Factor(layout.offset, True, column_stride, batch_stride)
    return None


def transposed_product(dtype: DType, shapes: Sequence[Shape], layouts: Sequence[Affine]) -> Gemm | None:
    """Returns the command for `right.T @ left.T`, whose column-major result is `left @ right` in C order."""
    (*batch, rows, inner), columns = shapes[0], shapes[1][-1]
    left, right = map(_transposed_factor, shapes, layouts)
    if left and right and dtype.char in "fdFD" and max(rows, inner, columns, math.prod(batch)) <= _LARGEST_SIZE:
        return Gemm(dtype, columns, rows, inner, right, left, math.prod(batch))
    return None
