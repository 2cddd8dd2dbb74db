"""What a kernel is handed: its arrays, its scratch, and the block of numbers that its code leaves open."""

import functools
from collections.abc import Hashable

import numpy as np

from fusedflow.backends.cpu import host
from fusedflow.backends.cpu.abi import BLOCK_HEADER, FIRST_ARRAY, SCRATCH
from fusedflow.backends.cpu.tiling import Tiling
from fusedflow.backends.cpu.vectors import Vectors
from fusedflow.fusion.affine import Affine
from fusedflow.fusion.kernels import Kernel
from fusedflow.fusion.loops import Memory, argument
from fusedflow.fusion.nests import SHORT, Access, Buffer, Nest
from fusedflow.ir.spec import DType
from fusedflow.scalar.expr import BOOL, INT64, Expr

# Streaming to part of a cache line is slow, so the lines at the ends of a run must be few among the rest.
_SHORTEST_STREAM = 2048
# A processor has only a few buffers in which to gather such lines.
_MOST_STREAMS = 4


class Frame:
    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self.words: list[bytes] = [bytes(8)] * BLOCK_HEADER
        self.shared_bytes = self.thread_bytes = 0
        self.chunks = tiling.chunks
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

    def fixed(self, leaf: Expr) -> Expr:
        """A nest's leaf that is the same at every point."""
        if leaf.op == "constant":
            return self._parameter(leaf.payload, leaf.payload.value.tobytes(), leaf.dtype)
        return self.integer(leaf.payload, "address") if leaf.op == "address" else leaf

    def span(self, nest: Nest, axis: int) -> int:
        """The most steps that a loop takes in one tile."""
        return self._tiling.tile[nest.rows.index(axis)] if axis in nest.rows else nest.extents[axis]

    def streams(self, nest: Nest, vectors: Vectors, target: Access) -> Expr | None:
        """A parameter that says whether stores to `target` should go round the cache. None if they never could."""
        kernel, strides, itemsize = self._kernel, target.address.strides, target.buffer.value.spec.dtype.itemsize
        order = vectors.loop_order(nest)
        is_adjacent = vectors.lanes > 1 and order[-1] == vectors.axis and strides[vectors.axis] == 1
        is_suited = nest.rows and is_adjacent and itemsize >= 4 and len(nest.sinks) <= _MOST_STREAMS
        if not (is_suited and target.buffer in self._only_written):
            return None
        run = 1
        for axis in reversed(order):
            if strides[axis] == run:
                run *= self.span(nest, axis)
        traffic = sum(buffer.value.spec.nbytes for buffer in (*kernel.inputs, *kernel.outputs))
        is_large = traffic > 2 * host.cache_bytes() and SHORT * nest.points * itemsize > host.cache_bytes()
        return self._parameter(object(), bytes([is_large and run * itemsize >= _SHORTEST_STREAM]), BOOL)

    def to_next_tile(self, nest: Nest, access: Access) -> Expr:
        """How far an address moves from one tile to the next."""
        rows = zip(nest.rows, self._tiling.tile, self._tiling.counts, strict=True)
        return self.integer(
            [0, *(access.address.strides[axis] * length for axis, length, count in rows if count > 1)][-1]
        )

    @functools.cached_property
    def _only_written(self) -> set[Buffer]:
        read = {access.buffer for nest in self._kernel.nests for access in nest.reads}
        return {buffer for buffer in self._kernel.outputs if not buffer.is_mutable and buffer not in read}

    def thread_scratch(self, dtype: DType, size: int) -> Memory:
        memory = Memory(dtype, SCRATCH, self._thread_start + self.integer(self.thread_bytes))
        self.thread_bytes += _padded(size * dtype.itemsize)
        return memory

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
                self._memory[buffer] = self.thread_scratch(spec.dtype, _packed_size(spec.size, self._tile_axes[buffer]))
            else:
                self._memory[buffer] = self.shared_scratch(spec.dtype, spec.size)
        return self._memory[buffer]

    def is_in_tile(self, buffer: Buffer) -> bool:
        return buffer in self._tile_axes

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
    return -(-size // host.CACHE_LINE) * host.CACHE_LINE
