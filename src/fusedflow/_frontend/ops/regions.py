"""The geometry of regions. A region is the part of an array that a basic index selects."""

import itertools
import math
from collections.abc import Sequence
from types import EllipsisType

from fusedflow._base.spans import length, span
from fusedflow._frontend.ops.rules import SliceBox
from fusedflow._ir.spec import Shape, dense_strides

# The largest period into which strided regions may split an axis. Each phase becomes a cell.
_MOST_PHASES = 8


def whole(shape: Shape) -> SliceBox:
    return tuple(span(0, size) for size in shape)


def region_shape(region: SliceBox) -> Shape:
    return tuple(length(part) for part in region if isinstance(part, range))


def as_index(region: SliceBox) -> tuple[int | slice | EllipsisType, ...]:
    """Converts a region to a NumPy index. The trailing ellipsis makes even a single element a view."""

    def as_slice(part: range) -> slice:
        return slice(part.start, part.stop if part.stop >= 0 else None, part.step) if part else slice(0)

    return *(as_slice(part) if isinstance(part, range) else part for part in region), ...


def slice_map(operand: Shape, /, *, region: SliceBox) -> tuple[int, Shape]:
    """The offset and strides of a region within a C-ordered array of shape `operand`."""
    axes = list(zip(region, dense_strides(operand), strict=True))
    offset = sum((part.start if isinstance(part, range) else part) * stride for part, stride in axes)
    return offset, tuple(part.step * stride for part, stride in axes if isinstance(part, range))


def cells(
    shape: Shape, regions: Sequence[SliceBox], members: Sequence[int], limit: int
) -> list[tuple[SliceBox, Sequence[int]]] | None:
    """Partitions an array into cells, each of which is entirely inside or outside each region.

    `members` holds the indices of the regions to consider, none of which may be empty. Returns each cell with the
    members that contain it, or None if that takes more than `limit` cells or too long a period.
    """
    if not members or not shape:
        return [(whole(shape), members)] if limit > 0 else None
    axis = len(regions[0]) - len(shape)
    parts = {member: _as_range(regions[member][axis]) for member in members}
    period = math.lcm(*(abs(part.step) for part in parts.values() if length(part) > 1))
    if period > _MOST_PHASES:
        return None
    cuts = {0, shape[0]}.union(*((min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in parts.values()))
    found: list[tuple[SliceBox, Sequence[int]]] = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        for first in span(start, min(start + period, stop)):
            covering = [member for member in members if first in parts[member]]
            if (inner := cells(shape[1:], regions, covering, limit - len(found))) is None:
                return None
            found += [((span(first, stop, period), *rest), inside) for rest, inside in inner]
    return found


def _as_range(part: int | range) -> range:
    return part if isinstance(part, range) else span(part, part + 1)


def relative(cell: SliceBox, region: SliceBox) -> SliceBox:
    """Translates a cell into the coordinates of an array that holds just `region`."""

    def positions(part: range, outer: range) -> range:
        start, step = outer.index(part[0]), part.step // outer.step if length(part) > 1 else 1
        return span(start, start + length(part) * step, step)

    pairs = zip(cell, region, strict=True)
    return tuple(positions(_as_range(part), outer) for part, outer in pairs if isinstance(outer, range))
