"""Chooses how much of a kernel each thread block computes."""

import math

from fusedflow._compiler.backends.tiles import Tiles, reduces_across_tiles
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Nest

# The number of points in a tile per thread. Reductions get more, to amortise the barriers that combine their results.
_POINTS, _ACCUMULATED_POINTS = 16, 128
# Chunks are limited if each needs scratch or partial results. This many still fill every multiprocessor of a large GPU.
_MAX_CHUNKS = 2048
_MAX_PARTIAL_ELEMENTS = 1 << 24
_MAX_GRID = (1 << 31) - 1


def _warp(threads: int) -> int:
    """Returns how many contiguous elements make a coalesced access."""
    return max(threads // 8, 4)


def choose_tiles(kernel: Kernel, threads: int) -> Tiles:
    warp, tile = _warp(threads), [1] * len(kernel.rows)
    for nest in kernel.body:
        for row, axis in enumerate(nest.rows):
            if any(access.address.strides[axis] == 1 for access in nest.accesses if all(access.address.strides)):
                tile[row] = min(kernel.rows[row], warp)
    reducing = [nest for nest in kernel.body if reduces_across_tiles(nest)]
    points = threads * (_ACCUMULATED_POINTS if reducing else _POINTS)
    per_row = max([1, *(nest.points // math.prod(kernel.rows) for nest in kernel.body)])
    for row in reversed(range(len(tile))):
        fits = points * tile[row] // (per_row * math.prod(tile))
        # Partial results are updated once per tile, so leave room in the tile for a good length of the reduced axes.
        if any(nest.rows[row] not in nest.reduced for nest in reducing):
            fits = min(fits, threads)
        whole_warps = fits - fits % warp if fits > warp else fits
        tile[row] = kernel.rows[row] if fits >= kernel.rows[row] else max(tile[row], whole_warps)

    counts = tuple(-(-rows // length) for rows, length in zip(kernel.rows, tile, strict=True))
    chunks = min(math.prod(counts), _MAX_CHUNKS if reducing or kernel.tile_scratch else _MAX_GRID)
    for nest in reducing:
        reduced = math.prod(nest.extents[axis] for axis in nest.reduced)
        chunks = max(1, min(chunks, reduced // warp, _MAX_PARTIAL_ELEMENTS * reduced // nest.points))
    return Tiles(tuple(tile), counts, chunks)


def piece_length(nest_points: int, extent: int, threads: int) -> int:
    """Returns how much of an axis of length `extent` one block takes, in a nest that is not tiled."""
    warp = _warp(threads)
    return -(-max(1, threads * _POINTS * extent // nest_points) // warp) * warp


def is_atomic(nest: Nest) -> bool:
    """Returns whether the nest is a scatter-add that can use atomics, since order affects only its rounding."""
    if not nest.is_ordered:
        return False
    ((target, (term, distance), _),) = nest.sinks
    if term.op != "add" or term.dtype.itemsize < 4 or term.args[0].op != "gather":
        return False
    current = term.args[0]
    return bool(current.args[0].payload == target and current.args[1] is distance)
