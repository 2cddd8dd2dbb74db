"""Which loads are announced to the cache, and when. The aim is that memory never stands idle."""

import math
from collections import defaultdict
from collections.abc import Iterator

from fusedflow._compiler.backends.addresses import Addresses, Corner
from fusedflow._compiler.backends.cpu.vectors import Vectors
from fusedflow._compiler.backends.frame import Frame
from fusedflow._compiler.fusion.nests import SHORT, Access, Buffer, Nest
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import dense_strides
from fusedflow._ir.statements import Assign, Block, Local, Prefetch, Sweep

# Enough to cover memory's latency, and little enough to stay in the first-level cache.
_BYTES_AHEAD = 2048


class Prefetches:
    """An input is fetched ahead by the costliest nest that reads it.

    If a tile of it is one piece of memory, all passes over that tile take turns to fetch the next, each for its share
    of the time. Such a sweep also serves a single pass whose lanes are not adjacent.
    """

    def __init__(self, frame: Frame, vectors: dict[Nest, Vectors], corner: Corner) -> None:
        self._frame, kernel = frame, frame.kernel
        self._reads: dict[Nest, list[Access]] = defaultdict(list)
        self._sweeps: dict[Nest, Block] = defaultdict(list)
        #: What a tile does first.
        self.opening: Block = []
        fetchers: dict[Buffer, Nest] = {}
        for nest in sorted(kernel.body if kernel.rows else (), key=lambda nest: -nest.cost):
            passes = [other for other in kernel.body if (other.extents, other.rows) == (nest.extents, nest.rows)]
            for access in _streams(nest) if vectors[nest].lanes > 1 else ():
                if access.buffer not in kernel.inputs or fetchers.setdefault(access.buffer, nest) is not nest:
                    continue
                (offset, strides), members = access.address, access.address.strides[-1]
                is_adjacent = strides[vectors[nest].axis] == 1
                is_dense = 0 < members <= SHORT and strides == tuple(members * n for n in dense_strides(nest.extents))
                if is_dense and nest.rows == (0,) and (len(passes) > 1 or not is_adjacent):
                    cursor, memory = Local(INT64), frame.memory(access.buffer)
                    start = corner[0][1] * frame.integer(strides[0]) + frame.integer(offset)
                    self.opening.append(Assign(cursor, start))
                    for other in passes:
                        share = other.cost / sum(each.cost for each in passes)
                        self._sweeps[other].append(Sweep(memory, cursor, share * members * vectors[other].jam))
                elif is_adjacent:
                    self._reads[nest].append(access)

    def of(self, nest: Nest, at: Addresses) -> Block:
        """For each step of the nest's innermost loop."""
        block = list(self._sweeps[nest])
        for access in self._reads[nest]:
            memory, index = at.of(access)
            block.append(Prefetch(memory, index + self._frame.integer(self._distance(nest, access))))
        return block

    def _distance(self, nest: Nest, access: Access) -> int:
        """To the same place in the next tile, unless the kernel goes straight through memory."""
        frame, strides = self._frame, access.address.strides
        rows = zip(nest.rows, frame.tiles.tile, frame.tiles.counts, strict=True)
        distance = [0, *(strides[axis] * length for axis, length, count in rows if count > 1)][-1]
        gaps = distance - math.prod(frame.span(nest, axis) for axis in range(len(strides)))
        is_by_columns = nest.reduced and len(strides) - 1 not in nest.reduced
        is_straight = len(frame.kernel.body) == 1 and not is_by_columns and 0 <= gaps <= distance // SHORT
        return _BYTES_AHEAD // access.buffer.value.spec.dtype.itemsize if is_straight else distance


def _streams(nest: Nest) -> Iterator[Access]:
    """The reads that move along every axis. Close neighbours count as one."""
    last: dict[object, int] = {}
    for access in sorted(nest.usual_reads, key=lambda access: -access.address.offset):
        buffer, (offset, strides), _ = access
        if all(strides) and last.get((buffer, strides), math.inf) > offset + SHORT:
            yield access
        last[buffer, strides] = offset
