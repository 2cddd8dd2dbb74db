"""Estimates the time and the code of a nest's vector loops, to choose between the ways of unrolling it.

Every long axis counts as equally long, so that the choice, and with it the kernel's code, does not depend on sizes.
"""

import math
from typing import NamedTuple

from fusedflow._compiler.fusion.nests import SHORT, Nest

#: Up to this stride, loading whole vectors and shuffling out the gaps is faster than loading each lane.
MAX_SHUFFLED_STRIDE = 4

_LONG, _VECTOR_BYTES, _MOST_LANES = 128, 64, 16
# These are in the units of `Nest.cost`: reducing a vector across its lanes, and starting and ending a loop.
_HORIZONTAL, _LOOP = 12, 8


class VectorCost(NamedTuple):
    time: float
    #: How many of its accesses move one lane at a time. Each is dozens of instructions, which are slow to compile.
    scattered: int


def vector_cost(nest: Nest) -> VectorCost:
    """The cost along the best axis."""
    return min((_along(nest, axis) for axis in range(len(nest.extents))), default=VectorCost(nest.cost, 0))


def _along(nest: Nest, axis: int) -> VectorCost:
    extents = [extent if extent <= SHORT else _LONG for extent in nest.extents]
    lanes = min(_VECTOR_BYTES // nest.widest_item, _MOST_LANES, extents[axis])
    accesses = [*nest.interior_reads, *(sink.target for sink in nest.sinks)]
    scattered = [a for a in accesses if abs(a.address.strides[axis]) > MAX_SHUFFLED_STRIDE]
    # An access is hoisted out of the other loops that it does not move with.
    moves = sum(math.prod(n for n, step in zip(extents, a.address.strides, strict=True) if step) for a in scattered)
    rows = math.prod(extents) / extents[axis]
    each_row = _LOOP + _HORIZONTAL * len(nest.sinks) * (axis in nest.reduced)
    return VectorCost(rows * (each_row + nest.cost * math.ceil(extents[axis] / lanes)) + moves, len(scattered))
