"""A kernel's run-time arguments: its arrays, its scratch memory, and its block of scalar parameters."""

from collections.abc import Hashable

import numpy as np

from fusedflow._base.sizes import computed
from fusedflow._compiler.backends.tiles import Tiles
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest
from fusedflow._ir.scalar.expr import Expr, from_parts, literal_value
from fusedflow._ir.spec import DType
from fusedflow._ir.statements import Memory, argument

# The values of `Memory.array`: the parameter block, scratch, and then the kernel's inputs and outputs.
PARAMETERS, SCRATCH, FIRST_ARRAY = range(3)
# A GPU passes parameters by value, so there the first number stands for memory that is private to a thread block.
BLOCK_LOCAL = PARAMETERS

# Scratch is allocated in whole cache lines, to avoid false sharing between threads.
_CACHE_LINE = 64

#: The (stride, extent, length in a tile) of each row axis of a buffer, outermost first.
_TileAxes = list[tuple[int, int, int]]


class KernelArgs:
    """Allocates parameter slots and scratch memory while a kernel is being scheduled."""

    def __init__(self, kernel: Kernel, tiles: Tiles, reserved_words: int = 0) -> None:
        self.kernel, self.tiles = kernel, tiles
        self._values: list[np.generic] = [np.int64(0)] * reserved_words
        self.shared_bytes = self.thread_bytes = 0
        self._parameters: dict[Hashable, Expr] = {}
        self._repeats: dict[int, int] = {}
        self._literals: dict[Expr, Expr] = {}
        self._memory: dict[Buffer, Memory] = {}
        self._arrays = {
            buffer: Memory(buffer.value.spec.dtype, FIRST_ARRAY + place)
            for place, buffer in enumerate((*kernel.inputs, *kernel.outputs))
        }
        # Scratch is a shared part followed by one part per thread. `values` fills in the two sizes at the end.
        self._sizes = self.int_param(0), self.int_param(0)
        #: The `Memory.array` and the byte offset at which the current thread's scratch starts.
        self.thread_scratch_base = SCRATCH, self.thread_offset(argument("thread"))
        self._tile_axes = {
            sink.target.buffer: self._row_axes(nest, sink.target)
            for nest in kernel.body
            for sink in nest.sinks
            if sink.target.buffer in kernel.tile_scratch
        }

    def _row_axes(self, nest: Nest, target: BufferAccess) -> _TileAxes:
        axes = ((target.address.strides[a], nest.extents[a], self.tile_extent(nest, a)) for a in nest.rows)
        return sorted(axes, reverse=True)

    def _parameter(self, key: Hashable, value: np.generic) -> Expr:
        if key not in self._parameters:
            self._parameters[key] = Expr("parameter", (), value.dtype, len(self._values))
            self._values.append(value.view(np.uint16) if value.dtype == np.float16 else value)
        return self._parameters[key]

    def int_param(self, value: int, shared_by: Hashable = None) -> Expr:
        """Returns an integer parameter that holds `value`.

        Equal values share a slot only if they have the same `shared_by` key, so that sizes which happen to be equal do
        not change the generated code.
        """
        return self._parameter(object() if shared_by is None else (shared_by, value), computed(np.int64, value))

    def bool_param(self, value: bool) -> Expr:
        return self._parameter(object(), computed(np.bool, value))

    def literal_param(self, literal: Expr) -> Expr:
        """Returns a parameter with the value of a literal. Equal literals share one."""
        value = computed(literal.dtype.type, literal_value(literal))
        self._literals[parameter := self._parameter((literal.dtype, literal.payload), value)] = literal
        return parameter

    def literal_of(self, parameter: Expr) -> Expr | None:
        """Undoes `literal_param`."""
        return parameter if parameter.op == "literal" else self._literals.get(parameter)

    def repeat_param(self, number: int) -> None:
        """Adds a parameter that holds whatever value parameter `number` ends up with."""
        self._repeats[self.int_param(0).payload] = number

    def set_param(self, parameter: Expr, value: int) -> None:
        """Fills in a parameter whose value is known only after the statements have been generated."""
        self._values[parameter.payload] = computed(parameter.dtype.type, value)

    def lower_invariant(self, leaf: Expr) -> Expr:
        """Replaces a constant or a function address by a parameter. Any other leaf is returned unchanged."""
        if leaf.op == "constant" and leaf.is_complex:
            parts = (getattr(leaf.payload.value[()], name) for name in ("real", "imag"))
            return from_parts(*(self._parameter((leaf.payload, place), part) for place, part in enumerate(parts)))
        if leaf.op == "constant":
            return self._parameter(leaf.payload, leaf.payload.value[()])
        return self.int_param(leaf.payload, "address") if leaf.op == "address" else leaf

    def tile_extent(self, nest: Nest, axis: int) -> int:
        """Returns the largest trip count, within one tile, of the nest's loop over `axis`."""
        if axis not in nest.rows:
            return nest.extents[axis]
        return self.tiles.tile[nest.rows.index(axis)] * nest.scale(axis) + self.kernel.halo(nest, axis)

    def thread_offset(self, thread: Expr) -> Expr:
        """Returns the byte offset in scratch of the part that belongs to `thread`."""
        return self._sizes[0] + thread * self._sizes[1]

    def thread_scratch(self, dtype: DType, size: int) -> Memory:
        array, start = self.thread_scratch_base
        memory = Memory(dtype, array, start + self.int_param(self.thread_bytes))
        self.thread_bytes += _padded(size * dtype.itemsize)
        return memory

    def shared_scratch(self, dtype: DType, size: int) -> Memory:
        memory = Memory(dtype, SCRATCH, self.int_param(self.shared_bytes))
        self.shared_bytes += _padded(size * dtype.itemsize)
        return memory

    def array(self, buffer: Buffer) -> Memory:
        """Returns the caller's array for an input or output buffer."""
        return self._arrays[buffer]

    def memory(self, buffer: Buffer) -> Memory:
        """Returns the storage for `buffer`: the caller's array, per-thread scratch or shared scratch."""
        if buffer not in self._memory:
            spec = buffer.value.spec
            if buffer in self._arrays:
                self._memory[buffer] = self._arrays[buffer]
            elif buffer in self._tile_axes:
                self._memory[buffer] = self.thread_scratch(spec.dtype, _packed_size(spec.size, self._tile_axes[buffer]))
            else:
                self._memory[buffer] = self.shared_scratch(spec.dtype, spec.size)
        return self._memory[buffer]

    def is_tile_local(self, buffer: Buffer) -> bool:
        return buffer in self._tile_axes

    def tile_local_address(self, access: BufferAccess) -> Affine:
        """Maps an address in a tile-local buffer to its packed layout, in which each row axis is one tile long."""
        axes = self._tile_axes[access.buffer]

        def packed(distance: int) -> int:
            sign, rest, total = (-1 if distance < 0 else 1), abs(distance), 0
            for place, (stride, extent, length) in enumerate(axes):
                beyond, rest = divmod(rest, stride * extent)
                row, rest = divmod(rest, stride)
                total += (beyond * length + row) * _packed_size(stride, axes[place + 1 :])
            return sign * (total + rest)

        return Affine(packed(access.address.offset), tuple(map(packed, access.address.strides)))

    def values(self) -> list[np.generic]:
        """Returns the value of each parameter. Call it only after all statements have been generated."""
        self.set_param(self._sizes[0], self.shared_bytes)
        self.set_param(self._sizes[1], self.thread_bytes)
        return [self._values[self._repeats.get(number, number)] for number in range(len(self._values))]


def _packed_size(size: int, axes: _TileAxes) -> int:
    """Returns what is left of `size` elements when each of `axes` is shrunk to the length of a tile."""
    if not axes:
        return size
    (stride, extent, length), *inner = axes
    return -(-size // (stride * extent)) * length * _packed_size(stride, inner)


def _padded(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE
