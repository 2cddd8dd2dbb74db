"""Chooses a kernel's tile sizes and chunks. Neither depends on the number of threads, so results do not either."""

import math
from dataclasses import dataclass

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.vectorization import Vectorization, adds_long_rows, reads_in_place, wide_factors
from fusedflow._compiler.backends.tiles import Tiles, reduces_across_tiles
from fusedflow._compiler.fusion.grouping import NARROWEST_TILE, WIDE_STRIP
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, Nest
from fusedflow._compiler.fusion.rows import TILE_PER_HALO
from fusedflow._ir.scalar.expr import is_fusible_product
from fusedflow._ir.spec import Shape

# The first cache must also hold the next tile and the values passed between nests, so a tile takes this share of it.
# It may fill all of it only to avoid splitting an inner axis.
_TILES_PER_CACHE = 4
# A strip of columns shares the second cache with the next few, but a shorter run of each row would read memory slowly.
_STRIPS_PER_CACHE, _LEAST_RUN_BYTES = 16, 1024
# With this many rows, what they share (a partial result, a cache line, a broadcast operand) is reused several times.
_MIN_REUSED_ROWS = 8
# Packing a panel takes as long as using it for up to a dozen rows.
_MIN_PANEL_ROWS, _MOST_PANEL_ROWS = 64, 384
# With at most this many terms a product is bound by its stores, and more rows of results would evict one another.
_FEW_TERMS = 32
# With this much effort, a second thread gains although it must pack the same panels again.
_LEAST_HALVED = 1 << 14
# This is about 10 microseconds of work, in points times `Nest.cost`, which dwarfs the cost of claiming a chunk.
_CHUNK_WORK = 100_000
_ENOUGH_CHUNKS, _MAX_CHUNKS = 16, 256
# This is about a tenth of a second of work, the longest that Ctrl-C should wait.
_UNINTERRUPTED_WORK = 1_000_000_000
# A partial result must stand for this many terms, or this many of a matrix product's, or this much work.
_TERMS_PER_PARTIAL, _PRODUCTS_PER_PARTIAL, _WORK_PER_PARTIAL = 64, 512, 2048
_MAX_PARTIAL_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Tiling(Tiles):
    #: A chunk is a sequence of consecutive tiles, and the smallest unit of work that a thread claims.
    tiles_per_chunk: int
    #: The estimated cost of all tiles, in points times `Nest.cost`.
    work: int

    @property
    def is_brief(self) -> bool:
        """Whether the kernel is too short to be worth releasing the GIL."""
        return self.work < _CHUNK_WORK

    @property
    def chunks_per_check(self) -> int:
        """The number of chunks to run between checks for Ctrl-C."""
        return 1 + _UNINTERRUPTED_WORK * self.chunks // (self.work + 1)

    @property
    def is_parallel(self) -> bool:
        """Whether to use several threads. A smaller kernel would finish before a second thread could help."""
        return self.chunks > 1 and self.work >= 3 * _CHUNK_WORK


def _tile_lengths(kernel: Kernel, vectors: dict[Nest, Vectorization], work: dict[Nest, int]) -> Shape:
    tile = [1] * len(kernel.rows)
    for nest in kernel.body:
        if vectors[nest].unrolled and vectors[nest].axis in nest.rows:
            row = nest.rows.index(vectors[nest].axis)
            tile[row] = kernel.rows[row] + kernel.halo(nest, vectors[nest].axis)
        if work[nest] * SHORT >= max(work.values()):
            for row, axis in enumerate(nest.rows):
                least = -(-_min_tile_length(nest, axis, vectors[nest]) // nest.scale(axis))
                tile[row] = min(kernel.rows[row], max(tile[row], least))

    halos = [max(kernel.halo(n, n.rows[row]) * n.overlaps for n in kernel.body) for row in range(len(tile))]
    tile = [
        min(rows, max(length, TILE_PER_HALO * halo))
        for rows, length, halo in zip(kernel.rows, tile, halos, strict=True)
    ]
    # Tiles that overlap are too large for the first-level cache anyway, and narrow ones would read memory slowly.
    first, second, _ = host.caches()
    inner_bytes = 3 * second // 8 // max(1, len(kernel.tile_scratch)) if any(halos) else first

    # Grow from the innermost axis outwards, until the largest nest fills its share of the cache.
    row_bytes = max([1, *(nest.points // math.prod(kernel.rows) * nest.widest_item for nest in kernel.body)])
    for row in reversed(range(len(tile))):
        fits = (inner_bytes if row else first // _TILES_PER_CACHE) * tile[row] // (row_bytes * math.prod(tile))
        whole_vectors = fits - fits % NARROWEST_TILE if fits > NARROWEST_TILE else fits
        tile[row] = kernel.rows[row] if fits >= kernel.rows[row] else max(tile[row], whole_vectors)
        for nest in kernel.body:
            if vectors[nest].block and vectors[nest].axis == nest.rows[row]:
                tile[row] = min(kernel.rows[row], tile[row] + -tile[row] % vectors[nest].lanes)
            if vectors[nest].dots_rows(nest) and vectors[nest].reuse_axis == nest.rows[row]:
                tile[row] = min(kernel.rows[row], tile[row] + -tile[row] % vectors[nest].jam)
    return tuple(tile)


def choose_tiling(kernel: Kernel, vectors: dict[Nest, Vectorization]) -> Tiling:
    work = {nest: nest.points * nest.cost for nest in kernel.body}
    tile = kernel.tile or _tile_lengths(kernel, vectors, work)
    counts = tuple(-(-rows // length) for rows, length in zip(kernel.rows, tile, strict=True))
    chunks = min(sum(work.values()) // _CHUNK_WORK, _MAX_CHUNKS + sum(work.values()) // _UNINTERRUPTED_WORK)
    for nest in filter(reduces_across_tiles, kernel.body):
        chunks = min(chunks, _affordable_chunks(nest, vectors[nest], sum(work.values())))
    tiles_per_chunk = -(-math.prod(counts) // max(chunks, 1))
    chunks = -(-math.prod(counts) // tiles_per_chunk)
    return Tiling(tile, counts, chunks, tiles_per_chunk, sum(work.values()))


def _affordable_chunks(nest: Nest, vectors: Vectorization, work: int) -> int:
    """How many chunks may have partial results of their own. Those take memory, and a single thread combines them."""
    reduced = math.prod(nest.extents[axis] for axis in nest.reduced)
    largest = max([1, *(access.buffer.value.spec.size for access in nest.reads)])
    sharing = -(-nest.points // largest) if vectors.jam > 1 and not vectors.packed else 1
    results, chunks = nest.points // reduced, reduced // (_TERMS_PER_PARTIAL * sharing)
    if adds_long_rows(nest, vectors.axis):
        chunks = max(chunks // 4, _rounded_down(chunks, _ENOUGH_CHUNKS))
    if vectors.jam > 1 and not vectors.dots_rows(nest):
        fewest = _rounded_down(reduced // (16 * max(sharing, SHORT)), 4)
        chunks = max(min(chunks, reduced // _PRODUCTS_PER_PARTIAL), fewest)
    effort = work - (nest.points - nest.effort) * nest.cost
    return min(max(chunks, effort // (results * _WORK_PER_PARTIAL)), _MAX_PARTIAL_ELEMENTS // results)


def _rounded_down(chunks: int, most: int) -> int:
    """A few chunks must divide evenly among threads, so they are a power of two."""
    return next(count for count in (16, 8, 4, 2, 1) if count <= most and (count <= chunks or count == 1))


def _min_tile_length(nest: Nest, axis: int, vectors: Vectorization) -> int:
    """Returns the shortest tile length along `axis` at which the nest runs efficiently."""
    if vectors.packed and axis == vectors.reuse_axis:
        return _panel_rows(nest, vectors)
    if reads_in_place(nest, vectors) and axis not in nest.reduced:  # It writes a few long rows at a time.
        groups = 2 if nest.extents[nest.reduced[0]] <= _FEW_TERMS else 4
        return {vectors.reuse_axis: groups * vectors.jam, vectors.axis: WIDE_STRIP}.get(axis, 1)
    if nest.is_product and vectors.packed and axis == vectors.axis and axis not in nest.reduced:
        return NARROWEST_TILE if vectors.block else _shared_strip(nest, axis, _LEAST_RUN_BYTES)
    if wide_factors(nest, vectors) and axis != vectors.reuse_axis and len(nest.rows) == len(nest.extents) == 3:
        return 2 * (_MIN_PANEL_ROWS if axis in nest.reduced else WIDE_STRIP)
    has_few_columns = len(nest.sinks) > 1 and all(map(is_fusible_product, nest.terms)) and axis != vectors.axis
    if (vectors.packed or vectors.jam > 1 or has_few_columns) and axis in nest.reduced:
        return _MIN_PANEL_ROWS * (2 if nest.effort < nest.points else 1)
    if vectors.packed and not nest.reduced and axis == vectors.axis:  # Only the panels need stay in the first cache.
        fitting = host.caches().first // 2 // (len(vectors.packed) * nest.widest_item)
        return min(max(fitting - fitting % NARROWEST_TILE, NARROWEST_TILE), WIDE_STRIP)
    if vectors.packed and axis != vectors.axis:  # Each of its trips packs the panels again, so they share nothing.
        return 1
    if nest.carried is not None and vectors.axis < 0:
        return _MIN_REUSED_ROWS if axis == nest.rows[-1] else 1
    accesses = [*nest.interior_reads, *(sink.target for sink in nest.sinks)]
    steps = [(abs(a.address.strides[axis]), abs(a.address.strides[vectors.axis])) for a in accesses]
    is_transposed = any(along == 1 and across > 1 for along, across in steps)
    if vectors.blocks_rows:
        return _shared_strip(nest, axis, host.caches().first // _TILES_PER_CACHE)
    if axis == vectors.axis == len(nest.extents) - 1 and len(nest.rows) < len(nest.extents):
        return _strip_width(nest)
    if axis == vectors.axis or is_transposed:
        return NARROWEST_TILE
    # A small broadcast operand stays in cache anyway, and splitting a row for it would fragment the other accesses.
    shared = [a.buffer for a, (along, across) in zip(accesses, steps, strict=True) if across and not along]
    is_long = nest.reduced or len(shared) * nest.extents[vectors.axis] * nest.widest_item > host.caches().first
    is_large = is_long and any(buffer.value.spec.nbytes > _LEAST_RUN_BYTES for buffer in shared)
    is_reused = shared if axis in nest.reduced else len(nest.rows) > 1 and is_large
    return _MIN_REUSED_ROWS if is_reused else 1


def _strip_width(nest: Nest) -> int:
    """A strip of columns is narrower if it would crowd the next one out of the cache, or leave threads idle."""
    height = math.prod(extent for axis, extent in enumerate(nest.extents) if axis not in nest.rows)
    fitting = max(host.caches().second // _STRIPS_PER_CACHE // height, _LEAST_RUN_BYTES)
    return min(WIDE_STRIP, _shared_strip(nest, -1, fitting))


def _shared_strip(nest: Nest, axis: int, most_bytes: int) -> int:
    """The width of a strip whose rows have at most that many bytes, and which leaves strips for several threads."""
    width = min(most_bytes // nest.widest_item, NARROWEST_TILE + nest.extents[axis] // SHORT)
    return width - width % NARROWEST_TILE


def _panel_rows(nest: Nest, vectors: Vectorization) -> int:
    """Returns how many rows share a panel: more in a long product, if that leaves enough tiles for the threads."""
    length = nest.extents[vectors.reuse_axis]
    others = (axis for axis in nest.rows if axis != vectors.reuse_axis and axis not in nest.reduced)
    strips = math.prod(
        max(1, nest.extents[axis] // (2 * NARROWEST_TILE if axis == vectors.axis else 1)) for axis in others
    )
    is_long = vectors.jam > 1 and (vectors.axis in nest.rows or nest.extents[nest.reduced[0]] >= _MIN_PANEL_ROWS)
    wanted = min(max(length * strips // SHORT, _MIN_PANEL_ROWS), _MOST_PANEL_ROWS if is_long else _MIN_PANEL_ROWS)
    is_alone = strips == 1 and set(nest.rows).isdisjoint(nest.reduced) and nest.effort >= _LEAST_HALVED
    tiles = max(1 + is_alone, round(length / wanted))
    even = -(-length // (tiles + -tiles % 4 * (tiles > 4)))  # Two or four threads then finish together.
    return -(-even // vectors.jam) * vectors.jam
