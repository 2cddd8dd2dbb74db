"""Arrays that are one large part and thin margins, as `roll`, `pad` and a write to an array's interior make.

Such a concatenation need not be stored, since its users can read each segment directly.
"""

import math
from typing import NamedTuple

from fusedflow._base.spans import length, span
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Concatenation, View
from fusedflow._ir.spec import Shape, dense_strides

# Most vectors of a shorter row would touch a margin, so it is faster to store the row.
_SHORTEST_ROW_BYTES = 384


class Segment(NamedTuple):
    value: Value
    start: int
    length: int


class PaddedConcat(NamedTuple):
    axis: int
    middle: Segment
    #: Every segment, including the middle one, in order along the axis.
    segments: list[Segment]


def as_padded_concat(node: Node, kind: Concatenation) -> PaddedConcat | None:
    shape = node.specs[0].shape
    placed = [(value, *at) for value, at in zip(node.inputs, kind.index_maps(**node.attrs), strict=True)]
    placed = [entry for entry in placed if entry[0].spec.size]
    joined_axes = {axis for value, _, _ in placed for axis, size in enumerate(shape) if value.spec.shape[axis] != size}
    if len(joined_axes) != 1 or len(placed) > 3:
        return None
    (axis,), dense = joined_axes, dense_strides(shape)
    for value, _, strides in placed:
        if any(size > 1 and a != b for size, a, b in zip(value.spec.shape, strides, dense, strict=True)):
            return None
    segments = [Segment(value, offset // dense[axis], value.spec.shape[axis]) for value, offset, _ in placed]
    if axis == len(shape) - 1 > 0 and shape[axis] * node.specs[0].dtype.itemsize < _SHORTEST_ROW_BYTES:
        return None
    long = [segment for segment in segments if segment.length > SHORT]
    return PaddedConcat(axis, long[0], sorted(segments, key=lambda segment: segment.start)) if len(long) == 1 else None


def box_corner(node: Node) -> list[int] | None:
    """Where a view starts along each axis of its operand, if it is a box with the same axes and steps."""
    if not isinstance(node.op.kind, View) or len(outer := node.inputs[0].spec.shape) != len(
        shape := node.specs[0].shape
    ):
        return None
    (offset, strides), dense = node.op.kind.index_map(outer, **node.attrs), dense_strides(outer)
    corner = [offset // step % size for step, size in zip(dense, outer, strict=True)]
    axes = zip(corner, shape, outer, strides, dense, strict=True)
    return corner if all(start + size <= whole and (size == 1 or a == b) for start, size, whole, a, b in axes) else None


def margins_round(shape: Shape, inner: Shape, address: Affine) -> list[list[range]] | None:
    """Returns boxes that cover what a view leaves of an array in C order, or None if the view is no box itself.

    The view has the shape `inner`. Each box has a range for each axis that is longer than 1.
    """
    sizes = [size for size in shape if size > 1]
    strides = dense_strides(sizes)
    lengths = {stride: size for size, stride in zip(inner, address.strides, strict=True) if size > 1}
    starts = [address.offset // stride % size for stride, size in zip(strides, sizes, strict=True)]
    box = [span(start, start + lengths.get(stride, 1)) for start, stride in zip(starts, strides, strict=True)]
    if math.prod(map(length, box)) != math.prod(inner) or any(p.stop > n for p, n in zip(box, sizes, strict=True)):
        return None
    sides = ((at, side) for at, part in enumerate(box) for side in (span(0, part.start), span(part.stop, sizes[at])))
    return [[*box[:axis], side, *(span(0, size) for size in sizes[axis + 1 :])] for axis, side in sides if side]
