"""What a kernel is handed: its arrays, its scratch, and the block of numbers that its code leaves open."""

from collections.abc import Hashable

import numpy as np

from fusedflow.backends.cpu.abi import BLOCK_HEADER, FIRST_ARRAY, SCRATCH
from fusedflow.backends.cpu.tiling import Tiling
from fusedflow.fusion.affine import Affine
from fusedflow.fusion.kernels import Kernel
from fusedflow.fusion.loops import Memory, argument
from fusedflow.fusion.nests import SHORT, Access, Buffer, Constant
from fusedflow.ir.spec import DType
from fusedflow.scalar.expr import INT64, Expr

_CACHE_LINE = 64


class Frame:
    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self.words: list[bytes] = [bytes(8)] * BLOCK_HEADER
        self.shared_bytes = self.thread_bytes = 0
        self._kernel, self._tiling = kernel, tiling
        self._parameters: dict[Hashable, Expr] = {}
        self._memory: dict[Buffer, Memory] = {}
        self._arrays = {
            buffer: Memory(buffer.value.spec.dtype, FIRST_ARRAY + place)
            for place, buffer in enumerate((*kernel.inputs, *kernel.outputs))
        }
        # Scratch holds what all threads share, then a part for each thread. The sizes are known last.
        self._sizes = self.integer(0), self.integer(0)
        self._thread_start = self._sizes[0] + argument("thread") * self._sizes[1]
        #: For each tile buffer, the (stride, extent, length in a tile) of each row axis, outermost first.
        self._tile_axes = {
            sink.target.buffer: sorted(
                zip((sink.target.address.strides[axis] for axis in nest.rows), kernel.rows, tiling.tile, strict=True),
                reverse=True,
            )
            for nest in kernel.body
            for sink in nest.sinks
            if sink.target.buffer in kernel.tile_scratch
        }

    def _parameter(self, key: Hashable, data: bytes, dtype: DType) -> Expr:
        if key not in self._parameters:
            self._parameters[key] = Expr("parameter", (), dtype, len(self.words))
            self.words.append(data.ljust(8, b"\0"))
        return self._parameters[key]

    def integer(self, value: int, shared_by: Hashable = None) -> Expr:
        """A parameter. Equal values get one slot only under one `shared_by`, lest coincidences change the code."""
        key = object() if shared_by is None else (shared_by, value)
        return self._parameter(key, np.int64(value).tobytes(), INT64)

    def constant(self, constant: Constant) -> Expr:
        return self._parameter(constant, constant.value.tobytes(), constant.value.dtype)

    def shared_scratch(self, dtype: DType, size: int) -> Memory:
        memory = Memory(dtype, SCRATCH, self.integer(self.shared_bytes))
        self.shared_bytes += _padded(size * dtype.itemsize)
        return memory

    def array(self, buffer: Buffer) -> Memory:
        return self._arrays[buffer]

    def memory(self, buffer: Buffer) -> Memory:
        if buffer not in self._memory:
            spec = buffer.value.spec
            is_tiny = spec.size <= SHORT**2 and max(spec.shape, default=0) <= SHORT
            if self._kernel.loop and is_tiny and buffer not in self._kernel.inputs:
                self._memory[buffer] = Memory(spec.dtype, -1 - len(self._memory), length=spec.size)
            elif buffer in self._arrays:
                self._memory[buffer] = self._arrays[buffer]
            elif buffer in self._tile_axes:
                self._memory[buffer] = Memory(spec.dtype, SCRATCH, self._thread_start + self.integer(self.thread_bytes))
                self.thread_bytes += _padded(_packed_size(spec.size, self._tile_axes[buffer]) * spec.dtype.itemsize)
            else:
                self._memory[buffer] = self.shared_scratch(spec.dtype, spec.size)
        return self._memory[buffer]

    def within_tile(self, access: Access) -> Affine:
        """An address in a tile buffer, once its row axes are cut to a tile and counted from the tile's corner."""
        axes = self._tile_axes[access.buffer]

        def packed(distance: int) -> int:
            sign, rest, total = (-1 if distance < 0 else 1), abs(distance), 0
            for place, (stride, extent, length) in enumerate(axes):
                beyond, rest = divmod(rest, stride * extent)
                row, rest = divmod(rest, stride)
                total += (beyond * length + row) * _packed_size(stride, axes[place + 1 :])
            return sign * (total + rest)

        return Affine(packed(access.address.offset), tuple(map(packed, access.address.strides)))

    def block(self) -> bytes:
        words = list(self.words)
        for size, value in zip(self._sizes, (self.shared_bytes, self.thread_bytes), strict=True):
            words[size.payload] = np.int64(value).tobytes()
        return b"".join(words)


def _packed_size(size: int, axes: list[tuple[int, int, int]]) -> int:
    if not axes:
        return size
    (stride, extent, length), *inner = axes
    return -(-size // (stride * extent)) * length * _packed_size(stride, inner)


def _padded(size: int) -> int:
    """Whole cache lines, so that threads never write to the same one."""
    return -(-size // _CACHE_LINE) * _CACHE_LINE
