"""The geometry of regions: the parts of an array that a basic index selects."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType

from fusedflow._frontend.ops.rules import SliceBox
from fusedflow._ir.spec import Shape, dense_strides

# A stride is cut into at most this many interleaved cells.
_MOST_PHASES = 8


def whole(shape: Shape) -> SliceBox:
    return tuple(map(range, shape))


def region_shape(region: SliceBox) -> Shape:
    return tuple(len(part) for part in region if isinstance(part, range))


def as_index(region: SliceBox) -> tuple[int | slice | EllipsisType, ...]:
    """It gives a view even of one element."""

    def as_slice(part: range) -> slice:
        return slice(part.start, part.stop if part.stop >= 0 else None, part.step) if part else slice(0)

    return *(as_slice(part) if isinstance(part, range) else part for part in region), ...


def slice_map(operand: Shape, /, *, region: SliceBox) -> tuple[int, Shape]:
    axes = list(zip(region, dense_strides(operand), strict=True))
    offset = sum((part.start if isinstance(part, range) else part) * stride for part, stride in axes)
    return offset, tuple(part.step * stride for part, stride in axes if isinstance(part, range))


class TooIntricateError(Exception):
    """The regions would cut the array into too many cells."""


def cells(
    shape: Shape, regions: Sequence[SliceBox], members: Sequence[int]
) -> Iterator[tuple[SliceBox, Sequence[int]]]:
    """Cuts an array into cells, each wholly in or out of each region. Yields them with the regions that they are in.

    `members` numbers the regions to consider, none of which is empty.
    """
    if not members or not shape:
        yield whole(shape), members
        return
    axis = len(regions[0]) - len(shape)
    spans = {member: _as_range(regions[member][axis]) for member in members}
    period = math.lcm(*(abs(span.step) for span in spans.values() if len(span) > 1))
    if period > _MOST_PHASES:
        raise TooIntricateError
    cuts = {0, shape[0]}.union(*((min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in spans.values()))
    for start, stop in itertools.pairwise(sorted(cuts)):
        for first in range(start, min(start + period, stop)):
            for rest, inside in cells(shape[1:], regions, [member for member in members if first in spans[member]]):
                yield (range(first, stop, period), *rest), inside


def _as_range(part: int | range) -> range:
    return part if isinstance(part, range) else range(part, part + 1)


def relative(cell: SliceBox, region: SliceBox) -> SliceBox:
    """Where a cell lies in an array that holds just `region`."""

    def positions(part: range, span: range) -> range:
        step = part.step // span.step if len(part) > 1 else 1
        return range(span.index(part[0]), span.index(part[0]) + len(part) * step, step)

    pairs = zip(cell, region, strict=True)
    return tuple(positions(_as_range(part), span) for part, span in pairs if isinstance(span, range))
