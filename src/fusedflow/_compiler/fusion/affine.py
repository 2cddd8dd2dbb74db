"""Positions as affine functions of loop indices. Every view is followed through `restride`."""

from typing import NamedTuple

from fusedflow._base.sizes import cached
from fusedflow._ir.spec import Shape


class Affine(NamedTuple):
    """`offset + indices @ strides`, for the indices of a loop nest."""

    offset: int
    strides: Shape


class Straddle(NamedTuple):
    """The result of `restride` when a loop crosses the end of an array's axis, so that its address is not affine."""

    #: `(axis, length)` if splitting that loop into runs of that length would help.
    split: tuple[int, int] | None


def _merged_dimensions(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Returns the `(size, stride)` of each axis, after dropping those of size 1 and merging contiguous ones."""
    dimensions: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and dimensions and dimensions[-1][1] == size * stride:
            dimensions[-1] = (dimensions[-1][0] * size, stride)
        elif size > 1:
            dimensions.append((size, stride))
    return dimensions


@cached
def restride(position: Affine, extents: Shape, shape: Shape, offset: int, strides: Shape) -> Affine | Straddle:
    """Converts a C-order `position` in an array of `shape` to an address, given that array's `offset` and `strides`.

    `extents` are the trip counts of the loops that `position` is a function of.
    """
    dimensions = _merged_dimensions(shape, strides)
    if len(dimensions) <= 1:
        scale = dimensions[0][1] if dimensions else 0
        return Affine(offset + position.offset * scale, tuple([step * scale for step in position.strides]))
    sizes = [size for size, _ in dimensions]

    def unravel(flat: int) -> list[int]:
        index = []
        for size in reversed(sizes):
            flat, digit = divmod(flat, size)
            index.append(digit)
        return index[::-1]

    def address(index: list[int]) -> int:
        return sum([digit * stride for digit, (_, stride) in zip(index, dimensions, strict=True)])

    # Assume that each step of a loop moves the index as its first step does, which holds if the index stays in bounds.
    first = unravel(position.offset)
    moves = [[b - a for a, b in zip(first, unravel(position.offset + step), strict=True)] for step in position.strides]
    for dimension, (start, size) in enumerate(zip(first, sizes, strict=True)):
        travel = [move[dimension] * (extent - 1) for move, extent in zip(moves, extents, strict=True)]
        if start + sum(d for d in travel if d < 0) < 0 or start + sum(d for d in travel if d > 0) >= size:
            return Straddle(_split(first, sizes, moves, extents))
    return Affine(offset + address(first), tuple(map(address, moves)))


def _split(first: list[int], sizes: list[int], moves: list[list[int]], extents: Shape) -> tuple[int, int] | None:
    """Finds a loop that leaves the array after a run whose length divides its extent. Returns `(axis, run)`."""
    for axis, (move, extent) in enumerate(zip(moves, extents, strict=True)):
        room = [
            (size - 1 - at if by > 0 else at) // abs(by) for at, by, size in zip(first, move, sizes, strict=True) if by
        ]
        run = min(room, default=extent) + 1
        if 1 < run < extent and extent % run == 0:
            return axis, run
    return None


def owns_digit(address: Affine, extents: Shape, axis: int, slack: int = 0) -> bool:
    """Whether `address // stride % (extent + slack)` is the index of `axis`, or at most `slack` more, at every point.

    If that holds, with one stride, for the writer of a buffer and its reader, row `i` of one needs only rows `i` to
    `i + slack` of the other.
    """
    stride = address.strides[axis]
    if stride <= 0:
        return False
    period = stride * (extents[axis] + slack)
    steps = zip(address.strides, extents, strict=True)
    travel = [step * (extent - 1) for other, (step, extent) in enumerate(steps) if other != axis and step % period]
    start = address.offset % period
    return start + sum(d for d in travel if d < 0) >= 0 and start + sum(d for d in travel if d > 0) < stride * (
        1 + slack
    )
