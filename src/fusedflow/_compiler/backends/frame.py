"""What a kernel is handed: its arrays, its scratch, and the block of numbers that its code leaves open."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fusedflow._compiler.backends.tiles import Tiles
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, Access, Buffer, Nest
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.spec import DType
from fusedflow._ir.statements import Memory, argument

# What a `Memory` may lie in: the parameters (on a GPU, a block's own memory), scratch, or an input or output array.
BLOCK, SCRATCH, FIRST_ARRAY = range(3)

# Scratch is dealt out in whole cache lines, so that threads never write to the same one.
_LINE = 64


class Frame:
    def __init__(self, kernel: Kernel, tiles: Tiles, reserved_words: int = 0) -> None:
        self.kernel, self.tiles = kernel, tiles
        #: The parameters, as NumPy scalars.
        self._values: list[Any] = [np.int64(0)] * reserved_words
        self.shared_bytes = self.thread_bytes = 0
        self._parameters: dict[Hashable, Expr] = {}
        self._memory: dict[Buffer, Memory] = {}
        self._arrays = {
            buffer: Memory(buffer.value.spec.dtype, FIRST_ARRAY + place)
            for place, buffer in enumerate((*kernel.inputs, *kernel.outputs))
        }
        # Scratch holds what all threads share, then a part for each thread. The sizes are known last.
        self._sizes = self.integer(0), self.integer(0)
        self.thread_home = SCRATCH, self.after_shared(argument("thread"))
        #: For each tile buffer, the (stride, extent, length in a tile) of each row axis, outermost first.
        self._tile_axes = {
            sink.target.buffer: sorted(
                zip((sink.target.address.strides[axis] for axis in nest.rows), kernel.rows, tiles.tile, strict=True),
                reverse=True,
            )
            for nest in kernel.body
            for sink in nest.sinks
            if sink.target.buffer in kernel.tile_scratch
        }

    def _parameter(self, key: Hashable, value: Any) -> Expr:
        if key not in self._parameters:
            self._parameters[key] = Expr("parameter", (), value.dtype, len(self._values))
            self._values.append(value)
        return self._parameters[key]

    def integer(self, value: int, shared_by: Hashable = None) -> Expr:
        """A parameter. Equal values get one slot only under one `shared_by`, lest coincidences change the code."""
        return self._parameter(object() if shared_by is None else (shared_by, value), np.int64(value))

    def flag(self, value: bool) -> Expr:
        return self._parameter(object(), np.bool(value))

    def settle(self, parameter: Expr, value: int) -> None:
        self._values[parameter.payload] = parameter.dtype.type(value)

    def fixed(self, leaf: Expr) -> Expr:
        """A nest's leaf that is the same at every point."""
        if leaf.op == "constant":
            return self._parameter(leaf.payload, leaf.payload.value[()])
        return self.integer(leaf.payload, "address") if leaf.op == "address" else leaf

    def span(self, nest: Nest, axis: int) -> int:
        """The most steps that a loop takes in one tile."""
        return self.tiles.tile[nest.rows.index(axis)] if axis in nest.rows else nest.extents[axis]

    def after_shared(self, thread: Expr) -> Expr:
        """Where the part of scratch for that thread starts."""
        return self._sizes[0] + thread * self._sizes[1]

    def thread_scratch(self, dtype: DType, size: int) -> Memory:
        array, start = self.thread_home
        memory = Memory(dtype, array, start + self.integer(self.thread_bytes))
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
            if self.kernel.loop and is_tiny and buffer not in self.kernel.inputs:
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

    def values(self) -> list[Any]:
        """The parameters, once all the statements have been made."""
        self.settle(self._sizes[0], self.shared_bytes)
        self.settle(self._sizes[1], self.thread_bytes)
        return self._values


def _packed_size(size: int, axes: list[tuple[int, int, int]]) -> int:
    if not axes:
        return size
    (stride, extent, length), *inner = axes
    return -(-size // (stride * extent)) * length * _packed_size(stride, inner)


def _padded(size: int) -> int:
    return -(-size // _LINE) * _LINE
