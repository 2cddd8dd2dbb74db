"""How much of a kernel each block of threads takes."""

import math

from fusedflow._compiler.backends.tiles import Tiles, accumulates
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Nest

# The points of a tile for each thread. Combining the threads' sums takes barriers, so a fold gets more.
_POINTS, _ACCUMULATED_POINTS = 16, 128
# Each chunk has scratch or partial results of its own. This many keep every multiprocessor of a large card busy.
_MOST_CHUNKS = 2048
_MOST_PARTIAL_ELEMENTS = 1 << 24
_LARGEST_GRID = (1 << 31) - 1


def _warp(threads: int) -> int:
    """So many adjacent elements make a coalesced access."""
    return max(threads // 8, 4)


def choose_tiles(kernel: Kernel, threads: int) -> Tiles:
    warp, tile = _warp(threads), [1] * len(kernel.rows)
    for nest in kernel.body:
        for row, axis in enumerate(nest.rows):
            if any(access.address.strides[axis] == 1 for access in nest.accesses if all(access.address.strides)):
                tile[row] = min(kernel.rows[row], warp)
    folding = [nest for nest in kernel.body if accumulates(nest)]
    points = threads * (_ACCUMULATED_POINTS if folding else _POINTS)
    per_row = max([1, *(nest.points // math.prod(kernel.rows) for nest in kernel.body)])
    for row in reversed(range(len(tile))):
        fits = points * tile[row] // (per_row * math.prod(tile))
        # Partial results are added once a tile, so a tile must leave room for some length of the folded axes.
        if any(nest.rows[row] not in nest.reduced for nest in folding):
            fits = min(fits, threads)
        whole_warps = fits - fits % warp if fits > warp else fits
        tile[row] = kernel.rows[row] if fits >= kernel.rows[row] else max(tile[row], whole_warps)

    counts = tuple(-(-rows // length) for rows, length in zip(kernel.rows, tile, strict=True))
    chunks = min(math.prod(counts), _MOST_CHUNKS if folding or kernel.tile_scratch else _LARGEST_GRID)
    for nest in folding:
        folded = math.prod(nest.extents[axis] for axis in nest.reduced)
        chunks = max(1, min(chunks, folded // warp, _MOST_PARTIAL_ELEMENTS * folded // nest.points))
    return Tiles(tuple(tile), counts, chunks)


def piece_length(nest_points: int, extent: int, threads: int) -> int:
    """For work that is not tiled: how much of one axis a block takes."""
    warp = _warp(threads)
    return -(-max(1, threads * _POINTS * extent // nest_points) // warp) * warp


def is_atomic(nest: Nest) -> bool:
    """Whether it only adds at its computed places, so that their order changes nothing but the rounding."""
    if not nest.is_ordered:
        return False
    ((target, (term, distance), _),) = nest.sinks
    if term.op != "add" or term.dtype.itemsize < 4 or term.args[0].op != "gather":
        return False
    held = term.args[0]
    return bool(held.args[0].payload == target and held.args[1] is distance)
