"""Estimates the time of a nest once it is vectorised, in the units of `Nest.cost` for one register."""

import math

from fusedflow._compiler.backends.cpu.interiors import has_wide_margins
from fusedflow._compiler.backends.cpu.transposing import block_width
from fusedflow._compiler.backends.cpu.vectorization import access_cost, stride_along, vectors_for
from fusedflow._compiler.fusion.nests import Nest

# These were fitted to the times of kernels in rows and in columns. They are the costs of moving one row of a block
# through a transposition, of starting and ending a loop, and of each halving when a vector is reduced across its lanes.
_TRANSPOSITION, _LOOP, _HALVING = 3.3, 14, 2.5
# The same for the margins of a row that is rolled or padded.
_MARGINS = 170
# A body with no other register beside it waits for its own results.
_ALONE = 1.25


def estimated_time(nest: Nest, tile: int) -> float:
    """`tile` is the length of a tile along the first row axis."""
    vectors = vectors_for(nest)
    axis, lanes = vectors.axis, vectors.register_lanes
    if axis < 0:
        return nest.points * nest.cost
    if nest.transposes:
        return nest.points / block_width(nest.terms[0].dtype) * _TRANSPOSITION
    length, innermost = tile if axis == nest.rows[0] else nest.extents[axis], vectors.loop_order(nest)[-1]
    accesses = [*nest.interior_reads, *(sink.target for sink in nest.sinks)]
    moving = (a for a in accesses if a not in vectors.packed and (a.is_indirect or a.address.strides[innermost]))
    work = nest.cost + sum(max(access_cost(stride_along(a, axis), lanes) - 1, 0) for a in moving)
    together = 0 if vectors.unrolled else length - length % vectors.lanes
    registers = together / lanes + _ALONE * math.ceil((length - together) / lanes)
    members = sum(len(sink.terms) for sink in nest.sinks if sink.reduction) * (axis in nest.reduced)
    loops = 0 if vectors.unrolled else _LOOP * len(vectors.widths) * (innermost == axis)
    loops += _MARGINS * has_wide_margins(nest, axis)
    return (
        nest.points
        / length
        * (registers * work / math.sqrt(vectors.jam) + loops + _HALVING * math.log2(lanes) * members)
    )
