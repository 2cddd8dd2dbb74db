"""How large a kernel's tiles are, and how they form chunks. Neither depends on the threads, so nor do results."""

import math
from dataclasses import dataclass

from fusedflow._compiler.backends.cpu.vectors import Vectors
from fusedflow._compiler.backends.tiles import Tiles, accumulates
from fusedflow._compiler.fusion.grouping import NARROWEST_TILE, WIDE_STRIP
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, Nest

# A first-level data cache.
_TILE_BYTES = 32 * 1024
# It also holds the next tile and what the nests hand on. Only to avoid cutting an inner axis may a tile fill it.
_USUAL_TILE_BYTES = _TILE_BYTES // 4
# Enough rows for what they share (a partial result, a cache line, a broadcast operand) to be used several times.
_FEWEST_REUSED_ROWS = 8
# Packing a panel takes as long as using it for up to a dozen rows.
_FEWEST_PANEL_ROWS = 64
# About 10 microseconds of work, in points times `Nest.cost`: much more than claiming a chunk takes.
_CHUNK_WORK = 100_000
_MOST_CHUNKS = 256
# About a tenth of a second, which is as long as Ctrl-C should wait.
_UNINTERRUPTED_WORK = 1_000_000_000
_MOST_PARTIAL_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Tiling(Tiles):
    #: A chunk is a run of tiles, and the unit that a thread claims.
    tiles_per_chunk: int
    work: int

    @property
    def is_brief(self) -> bool:
        return self.work < _CHUNK_WORK

    @property
    def uninterrupted_chunks(self) -> int:
        return 1 + _UNINTERRUPTED_WORK * self.chunks // (self.work + 1)

    @property
    def is_shared(self) -> bool:
        """With less work the kernel is over before a second thread could help."""
        return self.chunks > 1 and self.work >= 3 * _CHUNK_WORK


def choose_tiling(kernel: Kernel, vectors: dict[Nest, Vectors]) -> Tiling:
    work = {nest: nest.points * nest.cost for nest in kernel.body}
    tile = [1] * len(kernel.rows)
    for nest in kernel.body:
        if work[nest] * SHORT >= max(work.values()):
            for row, axis in enumerate(nest.rows):
                tile[row] = min(kernel.rows[row], max(tile[row], _fewest_rows(nest, axis, vectors[nest])))

    # Grow from the innermost axis outwards, until the largest nest fills its share of the cache.
    row_bytes = max([1, *(nest.points // math.prod(kernel.rows) * nest.widest_item for nest in kernel.body)])
    for row in reversed(range(len(tile))):
        fits = (_TILE_BYTES if row else _USUAL_TILE_BYTES) * tile[row] // (row_bytes * math.prod(tile))
        whole_vectors = fits - fits % NARROWEST_TILE if fits > NARROWEST_TILE else fits
        tile[row] = kernel.rows[row] if fits >= kernel.rows[row] else max(tile[row], whole_vectors)

    counts = tuple(-(-rows // length) for rows, length in zip(kernel.rows, tile, strict=True))
    chunks = min(sum(work.values()) // _CHUNK_WORK, _MOST_CHUNKS + sum(work.values()) // _UNINTERRUPTED_WORK)
    for nest in filter(accumulates, kernel.body):
        folded = math.prod(nest.extents[axis] for axis in nest.reduced)
        # Adding up the partial results takes one thread, and they take memory.
        chunks = min(chunks, folded // 64, _MOST_PARTIAL_ELEMENTS * folded // nest.points)
    tiles_per_chunk = -(-math.prod(counts) // max(chunks, 1))
    chunks = -(-math.prod(counts) // tiles_per_chunk)
    return Tiling(tuple(tile), counts, chunks, tiles_per_chunk, sum(work.values()))


def _fewest_rows(nest: Nest, axis: int, vectors: Vectors) -> int:
    if vectors.packed and (axis == vectors.reuse_axis or axis in nest.reduced):
        return _FEWEST_PANEL_ROWS
    accesses = [*nest.usual_reads, *(sink.target for sink in nest.sinks)]
    steps = [(abs(a.address.strides[axis]), abs(a.address.strides[vectors.axis])) for a in accesses]
    is_transposed = any(along == 1 and across > 1 for along, across in steps)
    if axis == vectors.axis == len(nest.extents) - 1 and len(nest.rows) < len(nest.extents):
        # Narrower strips only where there would be too few to share out.
        return min(WIDE_STRIP, NARROWEST_TILE * (1 + nest.extents[axis] // (NARROWEST_TILE * SHORT)))
    if axis == vectors.axis or is_transposed:
        return NARROWEST_TILE
    # A short row of a broadcast operand stays in cache anyway, and cutting it would break up the other streams.
    is_long = nest.reduced or nest.extents[vectors.axis] * nest.widest_item > _TILE_BYTES
    is_cut = axis in nest.reduced or (len(nest.rows) > 1 and is_long)
    is_reused = is_cut and any(along == 0 and across for along, across in steps)
    return _FEWEST_REUSED_ROWS if is_reused else 1
