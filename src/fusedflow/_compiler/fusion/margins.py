"""Recognizes a concatenation of one long segment and thin margins, such as `roll` and `pad` make.

Such a concatenation need not be stored, since its users can read each segment directly.
"""

from typing import NamedTuple

from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Concatenation
from fusedflow._ir.spec import dense_strides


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
    long = [segment for segment in segments if segment.length > SHORT]
    return PaddedConcat(axis, long[0], sorted(segments, key=lambda segment: segment.start)) if len(long) == 1 else None
