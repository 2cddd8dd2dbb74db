"""The CPU's choices for a kernel: which loops become vectors, how large tiles are, how tiles form chunks.

None depends on the number of threads, so neither do results.
"""

import math
from dataclasses import dataclass

from fusedflow.backends.cpu import host
from fusedflow.fusion.grouping import NARROWEST_TILE
from fusedflow.fusion.kernels import Kernel
from fusedflow.fusion.nests import SHORT, Access, Nest
from fusedflow.ir.spec import Shape
from fusedflow.scalar.expr import walk

# A first-level data cache.
_TILE_BYTES = 32 * 1024
# Enough rows for what they share (a partial result, a cache line, a broadcast operand) to be used several times.
_FEWEST_REUSED_ROWS = 8
# About 10 microseconds of work, in points times `Nest.cost`: much more than claiming a chunk takes.
_CHUNK_WORK = 100_000
_MOST_CHUNKS = 256
_MOST_PARTIAL_ELEMENTS = 1 << 22
# The most code in one step of a loop, in registers times `Nest.cost`. More only spills, and slows the compiler.
_LONGEST_STEP = 1000
# Moving lanes one at a time, against moving a whole vector.
_STRIDED = 6


@dataclass(frozen=True)
class Vectors:
    axis: int
    lanes: int
    #: The lanes of one register.
    tail_lanes: int


NO_VECTORS = Vectors(-1, 1, 1)


def loop_order(nest: Nest, vector_axis: int) -> list[int]:
    """Kept axes outside folded ones, so that accumulators stay in registers; the vector axis last of its sort."""
    return sorted(range(len(nest.extents)), key=lambda axis: (axis in nest.reduced, axis == vector_axis))


def widest_item(nest: Nest) -> int:
    return max([1, *(expr.dtype.itemsize for expr in walk(nest.terms) if expr.op != "position")])


def _step(access: Access, axis: int) -> int:
    return access.address.strides[axis] or _STRIDED * access.is_indirect


def choose_vectors(nest: Nest) -> Vectors:
    # Of a scatter, only a row of elements that lie side by side is sure to have none twice.
    if not nest.extents or (nest.is_ordered and not nest.sinks[0].target.address.strides[-1]):
        return NO_VECTORS
    native = min(host.vector_bytes() // widest_item(nest), NARROWEST_TILE)

    def work(axis: int) -> int:
        innermost = loop_order(nest, axis)[-1]
        steps = [_step(a, axis) for a in nest.accesses if a.is_indirect or a.address.strides[innermost]]
        return nest.cost + sum(step if step in (0, 1) else _STRIDED for step in steps) + (axis in nest.reduced)

    def price(axis: int) -> float:
        is_too_short = nest.extents[axis] <= SHORT < max(nest.extents)
        return work(axis) * (max(1, 2 * native / nest.extents[axis]) if is_too_short else 1)

    axis = len(nest.extents) - 1 if nest.is_ordered else min(reversed(range(len(nest.extents))), key=price)
    # Several registers at a time, so that one's latency hides behind the others' work.
    strided = sum(_step(a, axis) not in (0, 1) for a in nest.accesses)
    length = nest.cost + 8 * native * strided + 40 * sum(len(sink.terms) for sink in nest.sinks if sink.reduction)
    registers = next(count for count in (4, 2, 1) if count * length <= _LONGEST_STEP or count == 1)
    return Vectors(axis, min(registers * native, NARROWEST_TILE), native)


@dataclass(frozen=True)
class Tiling:
    #: A tile's length along each row axis, and how many tiles there are along it.
    tile: Shape
    counts: Shape
    #: A chunk is a run of tiles: the unit that a thread claims, and that has its own partial results.
    tiles_per_chunk: int
    chunks: int
    work: int

    @property
    def is_brief(self) -> bool:
        return self.work < _CHUNK_WORK


def accumulates(nest: Nest) -> bool:
    return any(axis in nest.reduced for axis in nest.rows)


def choose_tiling(kernel: Kernel, vectors: dict[Nest, Vectors]) -> Tiling:
    work = {nest: nest.points * nest.cost for nest in kernel.body}
    tile = [1] * len(kernel.rows)
    for nest in kernel.body:
        if work[nest] * SHORT >= max(work.values()):
            for row, axis in enumerate(nest.rows):
                tile[row] = min(kernel.rows[row], max(tile[row], _fewest_rows(nest, axis, vectors[nest])))

    # Grow from the innermost axis outwards, until the largest nest fills the cache.
    row_bytes = max([1, *(nest.points // math.prod(kernel.rows) * widest_item(nest) for nest in kernel.body)])
    for row in reversed(range(len(tile))):
        fits = _TILE_BYTES * tile[row] // (row_bytes * math.prod(tile))
        whole_vectors = fits - fits % NARROWEST_TILE if fits > NARROWEST_TILE else fits
        tile[row] = kernel.rows[row] if fits >= kernel.rows[row] else max(tile[row], whole_vectors)

    counts = tuple(-(-rows // length) for rows, length in zip(kernel.rows, tile, strict=True))
    chunks = min(sum(work.values()) // _CHUNK_WORK, _MOST_CHUNKS)
    for nest in filter(accumulates, kernel.body):
        folded = math.prod(nest.extents[axis] for axis in nest.reduced)
        # Adding up the partial results takes one thread, and they take memory.
        chunks = min(chunks, folded // 64, _MOST_PARTIAL_ELEMENTS * folded // nest.points)
    tiles_per_chunk = -(-math.prod(counts) // max(chunks, 1))
    chunks = -(-math.prod(counts) // tiles_per_chunk)
    return Tiling(tuple(tile), counts, tiles_per_chunk, chunks, sum(work.values()))


def _fewest_rows(nest: Nest, axis: int, vectors: Vectors) -> int:
    steps = [(abs(a.address.strides[axis]), abs(a.address.strides[vectors.axis])) for a in nest.accesses]
    is_transposed = any(along == 1 and across > 1 for along, across in steps)
    if axis == vectors.axis or is_transposed:
        return NARROWEST_TILE
    # A whole row of a broadcast operand is reused anyway, by the next tile.
    is_reused = any(along == 0 and across for along, across in steps) and (len(nest.rows) > 1 or axis in nest.reduced)
    return _FEWEST_REUSED_ROWS if is_reused else 1
