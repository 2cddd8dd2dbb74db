"""Software prefetching: chooses which loads are prefetched, and how far ahead, to keep memory busy."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from fusedflow._compiler.backends.addresses import Addresses, TileBounds
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.host import CACHE_LINE
from fusedflow._compiler.backends.cpu.vectorization import Vectorization, transposed_factors, unrolls_rows, wide_factors
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, Buffer, BufferAccess, Nest
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Shape, dense_strides
from fusedflow._ir.statements import Assign, Block, Local, Prefetch, PrefetchAhead

# This share of the first cache is far enough ahead to hide memory's latency, and near enough for the data to stay.
_AHEAD = 16
# The same for each of several long rows that are read side by side. The next tile would evict this one.
_ALONG_ROWS = 32
# The same for each of a hundred rows of a product's right factor.
_ALONG_FACTOR = 128
# A read that follows another by at most this many elements for each byte of the second cache finds them there.
_FOLLOWING = 1 / 16


@dataclass(frozen=True, eq=False)
class Prefetches:
    """The prefetches of one kernel. An input is prefetched by the costliest nest that reads it.

    If a tile of the input is contiguous, all passes over that tile take turns to prefetch the next one, each in
    proportion to its cost. Such a `PrefetchAhead` also serves a single pass whose vector loads are strided.
    """

    _args: KernelArgs
    #: The reads that each nest prefetches at a fixed distance, and that distance in elements.
    _reads: dict[Nest, dict[BufferAccess, int]]
    _sweeps: dict[Nest, Block]
    #: Sets the sweeps' cursors at the start of each tile.
    prologue: Block

    @classmethod
    def choose(
        cls, args: KernelArgs, vectors: dict[Nest, Vectorization], tile_bounds: TileBounds, may_sweep: bool
    ) -> Self:
        kernel = args.kernel
        reads: dict[Nest, dict[BufferAccess, int]] = defaultdict(dict)
        sweeps: dict[Nest, Block] = defaultdict(list)
        prologue: Block = []
        fetchers: dict[Buffer, Nest] = {}

        def sweep(access: BufferAccess, passes: list[Nest], size: int) -> None:
            """Has the passes prefetch the next tile of `size` elements in all."""
            (offset, strides), cursor, memory = access.address, Local(INT64), args.memory(access.buffer)
            prologue.append(Assign(cursor, tile_bounds[0][1] * args.int_param(strides[0]) + args.int_param(offset)))
            for other in passes:
                # It is rounded, so that most sizes share their code.
                share = -(-16 * other.cost * size // sum(each.cost * each.points for each in passes)) / 16
                sweeps[other].append(PrefetchAhead(memory, cursor, share * vectors[other].jam))

        for nest in (nest for nest in kernel.body if nest.transposes):
            table = next(access for access in nest.accesses if access.buffer not in kernel.tile_scratch)
            if len(kernel.rows) == 1 and may_sweep:
                sweep(table, [other for other in kernel.body if not other.transposes], nest.points)
            fetchers[table.buffer] = nest
        alike = defaultdict[Shape, list[Nest]](list)
        for nest in kernel.body:
            alike[_across_rows(nest)].append(nest)
        for nest in sorted(kernel.body if kernel.rows else (), key=lambda nest: -nest.cost):
            passes = alike[_across_rows(nest)]
            for access in _streaming_reads(nest) if vectors[nest].lanes > 1 and not nest.transposes else ():
                if access.buffer not in kernel.inputs or fetchers.setdefault(access.buffer, nest) is not nest:
                    continue
                strides, members = access.address.strides, access.address.strides[-1]
                is_adjacent = strides[vectors[nest].axis] == 1
                is_dense = 0 < members <= SHORT and strides == tuple(members * n for n in dense_strides(nest.extents))
                if (
                    may_sweep
                    and is_dense
                    and nest.rows == (0,)
                    and nest.trips_per_row == 1
                    and (len(passes) > 1 or not is_adjacent)
                ):
                    sweep(access, passes, members * nest.points)
                elif is_adjacent and not _has_many_streams(kernel, nest, vectors[nest]):
                    reads[nest][access] = _distance(args, nest, access)
            for access in wide_factors(nest, vectors[nest]):
                reads[nest][access] = host.caches().first // _ALONG_FACTOR // access.buffer.value.spec.dtype.itemsize
            own = vectors[nest]
            for access in transposed_factors(nest, own.axis, own.reuse_axis) if own.block and own.packed else ():
                reads[nest][access] = CACHE_LINE // access.buffer.value.spec.dtype.itemsize
        return cls(args, reads, sweeps, prologue)

    def statements(self, addresses: Addresses) -> Block:
        """Returns the prefetches for one iteration of the nest's innermost loop."""
        nest = addresses.nest
        block = list(self._sweeps[nest])
        for access, distance in self._reads[nest].items():
            memory, index = addresses.locate(access)
            block.append(Prefetch(memory, index + self._args.int_param(distance)))
        return block


def _has_many_streams(kernel: Kernel, nest: Nest, vectors: Vectorization) -> bool:
    """Whether it reads several rows side by side, each at a steady stride that the processor follows by itself."""
    return vectors.dots_rows(nest) or vectors.blocks_rows or (len(kernel.body) == 1 and unrolls_rows(nest, vectors))


def _distance(args: KernelArgs, nest: Nest, access: BufferAccess) -> int:
    """Returns how many elements ahead to prefetch: one tile, or a fixed distance if access is sequential."""
    strides, itemsize = access.address.strides, access.buffer.value.spec.dtype.itemsize
    rows = zip(nest.rows, args.tiles.tile, args.tiles.counts, strict=True)
    distance = [0, *(strides[axis] * nest.scale(axis) * length for axis, length, count in rows if count > 1)][-1]
    gaps = distance - math.prod(args.tile_extent(nest, axis) for axis in range(len(strides)))
    is_by_columns = nest.reduced and len(strides) - 1 not in nest.reduced
    cached = host.caches().first // itemsize
    if is_by_columns and len(nest.rows) == len(strides) == 2 and nest.extents[1] >= 3 * cached // _ALONG_ROWS:
        return cached // _ALONG_ROWS
    is_sequential = len(args.kernel.body) == 1 and not is_by_columns and 0 <= gaps <= distance // SHORT
    is_sequential |= any(other.overlaps for other in args.kernel.body)  # The next tile is too far ahead.
    return cached // _AHEAD if is_sequential else distance


def _streaming_reads(nest: Nest) -> Iterator[BufferAccess]:
    """Yields the reads that advance along every axis. Reads at nearby offsets count as one."""
    last: dict[object, int] = {}
    for access in sorted(nest.interior_reads, key=lambda access: -access.address.offset):
        buffer, (offset, strides) = access.buffer, access.address
        if all(strides) and last.get((buffer, strides), math.inf) > offset + _FOLLOWING * host.caches().second:
            yield access
        last[buffer, strides] = offset


def _across_rows(nest: Nest) -> Shape:
    """The nest's extents, with zero for each row axis, whose length may differ by a halo."""
    return tuple(0 if axis in nest.rows else extent for axis, extent in enumerate(nest.extents))
