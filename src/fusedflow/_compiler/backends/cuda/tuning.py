"""Chooses the layout of some nests: how many threads share a row, and how much of it each takes at once."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.backends.cuda.layouts import (
    VECTOR_BYTES,
    Layout,
    ceil_div,
    inner_axes,
    is_vector,
    member_axis,
    member_stride,
)
from fusedflow._compiler.backends.cuda.scatters import is_serial
from fusedflow._compiler.backends.cuda.thread_groups import Coordinate, Geometry
from fusedflow._compiler.fusion.nests import SHORT, BufferAccess, Nest

# Memory is busy if every thread awaits this many bytes, and no fetch is wasted if neighbours take that many together.
_BYTES_IN_FLIGHT, _SECTOR_BYTES = 64, 64
_MOST_STEPS, _MOST_LOADED_BYTES = 8, 192
# A thread holds this many bytes of a row in registers, or up to twice as many if a block is too small for that.
_HELD_BYTES = 64
# These bound the code of one strip, and of all the nests of a row. They are in the units of `Nest.cost`.
_LARGEST_STRIP, _LARGEST_ROW = 600, 4000
# Narrow strips leave fewer partial results, and let a block read a transposed array in whole sectors.
_REDUCING_MEMBERS, _TRANSPOSING_MEMBERS = 16, 8
# A thread takes at least so many rows to make up for combining its results, and so many rather than another launch.
_FEWEST_TRIPS, _TRIPS_PER_LAUNCH = 4, 16
# Threads are enough at this multiple of those that are resident, and too few at that fraction.
_WAVES, _SCARCE = 2, 4
_BLOCKS_PER_MULTIPROCESSOR = 8
# These are rough figures for an H100. Only their ratios matter.
_LAUNCH_MICROSECONDS, _LOAD_MICROSECONDS, _COST_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 4, 0.4, 2e7, 3e6


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def layout_of(nest: Nest, geometry: Geometry, is_aligned: bool) -> Layout:
    """Lays out one nest, whatever its row axes have been."""
    axes = range(len(nest.extents))
    if nest.carried is None and not is_serial(nest):
        return _cut([replace(nest, rows=tuple(axes))], geometry, is_aligned)
    # Where order matters, one thread takes a whole running total, or all the writes to an element.
    rows = tuple(axis for axis in axes if nest.sinks[0].target.address.strides[axis] and axis != nest.carried)
    return Layout([replace(nest, rows=rows)], False, groups=Coordinate(1, geometry.block))


def joint_layout(nests: Sequence[Nest], geometry: Geometry, is_aligned: bool) -> Layout | None:
    """Lays out nests that share their rows. Returns None if they had better run one after another."""
    reduced = {tuple(axis in nest.reduced for axis in nest.rows) for nest in nests}
    if len(nests) == 1 or any(nest.carried is not None for nest in nests) or len(set(filter(any, reduced))) > 1:
        return None
    if not any(map(inner_axes, nests)):
        return _cut(nests, geometry, is_aligned)
    layout = _whole_rows(nests, geometry, is_aligned)
    # A result for all rows is held in registers, which a loop cannot index.
    if any(layout.reduces_rows(nest) and layout.loop_trips(nest, False) > 1 for nest in nests):
        return None
    return layout if _time_together(layout, geometry) <= sum(map(_time_alone, nests)) else None


def _time_together(layout: Layout, geometry: Geometry) -> float:
    """Estimates the microseconds of arithmetic or of waiting. Members with no point of their own count as busy."""
    threads = math.prod(extent for extent, _ in layout.rows) * layout.members.extent
    trips = {nest: layout.loop_trips(nest, False) * layout.loop_trips(nest, True) for nest in layout.nests}
    points = {nest: layout.steps_and_strips(nest)[0] * layout.lanes if inner_axes(nest) else 1 for nest in trips}
    cost = threads * sum(count * points[nest] * nest.cost for nest, count in trips.items())
    # A block runs on one multiprocessor, so a few blocks leave most of the card idle.
    busy = min(1, layout.blocks * geometry.block * _BLOCKS_PER_MULTIPROCESSOR / geometry.resident)
    rounds = max(layout.trips, threads / geometry.resident)
    waits = rounds * sum(count for nest, count in trips.items() if inner_axes(nest))
    return max(cost / (busy * _COST_PER_MICROSECOND), waits * _LOAD_MICROSECONDS)


def _time_alone(nest: Nest) -> float:
    specs = (buffer.value.spec for buffer in {access.buffer for access in nest.accesses})
    traffic = sum(min(spec.size, nest.points) * spec.dtype.itemsize for spec in specs)
    return _LAUNCH_MICROSECONDS + max(nest.points * nest.cost / _COST_PER_MICROSECOND, traffic / _BYTES_PER_MICROSECOND)


def _moving(nest: Nest, accesses: Sequence[BufferAccess]) -> list[tuple[BufferAccess, int]]:
    """Returns those that members do not share, each with the size of its elements."""
    found = (access for access in accesses if member_stride(nest, access) or access.is_indirect)
    return [(access, access.buffer.value.spec.dtype.itemsize) for access in found]


def _has_vectors(nest: Nest, lanes: int) -> bool:
    if (axis := member_axis(nest)) is None:
        return True

    def suits(access: BufferAccess, itemsize: int) -> bool:
        is_plain = not access.is_indirect and access.buffer.value.spec.dtype.kind != "c"
        # Elements that lie far apart take an instruction each in any case.
        is_cheap = abs(access.address.strides[axis]) > SHORT or is_vector(access.address, axis, itemsize, lanes)
        return is_plain and is_cheap and lanes * itemsize <= VECTOR_BYTES

    is_small = lanes * nest.cost <= 2 * _LARGEST_STRIP
    return is_small and not nest.extents[axis] % lanes and all(suits(*pair) for pair in _moving(nest, nest.accesses))


def _lanes(nests: Sequence[Nest]) -> int:
    return next((lanes for lanes in (4, 2) if all(_has_vectors(nest, lanes) for nest in nests)), 1)


def _steps(nests: Sequence[Nest], lanes: int) -> int:
    """Returns how many steps keep enough loads in flight."""
    reads = dict(pair for nest in nests for pair in _moving(nest, nest.bounded_reads))
    specs = [buffer.value.spec for buffer in {access.buffer for access in reads}]
    # A far smaller array is read again and again, and so is in cache.
    fetched = sum(spec.dtype.itemsize for spec in specs if spec.size * SHORT >= max(each.size for each in specs))
    steps = min(
        _BYTES_IN_FLIGHT // (lanes * max(fetched, 1)),
        _MOST_LOADED_BYTES // (lanes * max(sum(reads.values()), 4)),
        _LARGEST_STRIP // (lanes * max(sum(nest.cost for nest in nests), 1)),
    )
    return max(1, min(steps, _MOST_STEPS))


def _coalescing_members(nests: Sequence[Nest], lanes: int) -> int:
    """Returns how many members fill a sector of each array that has other elements for each row."""
    written = {sink.target.buffer for nest in nests for sink in nest.sinks}
    held = written & {access.buffer for nest in nests for access in nest.reads}
    sizes = (
        itemsize
        for nest in nests
        for access, itemsize in _moving(nest, nest.accesses)
        if access.buffer not in held
        and member_stride(nest, access) == 1
        and any(access.address.strides[axis] for axis in nest.rows)
    )
    return _SECTOR_BYTES // (lanes * min(sizes, default=_SECTOR_BYTES))


def _cut(nests: Sequence[Nest], geometry: Geometry, is_aligned: bool) -> Layout:
    if not nests[0].rows:
        return Layout(nests, False, groups=Coordinate(1, geometry.block))
    nests = [replace(nest, rows=nest.rows[:-1]) for nest in nests]
    first, lanes = nests[0], _lanes(nests) if is_aligned else 1
    steps = _steps(nests, lanes)
    if first.points * _SCARCE < geometry.resident * lanes * steps:
        steps = 1
    layout = Layout(nests, True, lanes, steps, steps)
    vectors = first.extents[inner_axes(first)[0]] // lanes
    # A block that spans several rows finds a stencil's neighbours in its own cache.
    most = _REDUCING_MEMBERS if layout.row_count(True) > 1 and not layout.reduces_strips else geometry.warp
    if any(_is_transposed(nest, access) for nest in nests for access, _ in _moving(nest, nest.accesses)):
        most = _TRANSPOSING_MEMBERS
    most = min(max(most, geometry.block // _power_of_two(first.points // (vectors * lanes))), geometry.block)
    wanted = max(ceil_div(vectors, steps), min(_coalescing_members(nests, lanes), vectors))
    return _shared_out(layout, min(_power_of_two(wanted), most), True, geometry)


def _is_transposed(nest: Nest, access: BufferAccess) -> bool:
    return bool(nest.rows) and access.address.strides[nest.rows[-1]] == 1 and member_stride(nest, access) > SHORT


def _whole_rows(nests: Sequence[Nest], geometry: Geometry, is_aligned: bool) -> Layout:
    largest = max(nests, key=lambda nest: nest.points)
    is_contiguous = len(largest.extents) - 1 not in largest.rows
    lanes = _lanes(nests) if is_aligned and is_contiguous else 1
    lengths = {nest: nest.extents[axis] // lanes for nest in nests if (axis := member_axis(nest)) is not None}
    vectors, cost = max(lengths.values()), sum(nest.cost for nest in lengths)
    itemsize = max([4, *(size for nest in nests for _, size in _moving(nest, nest.accesses))])
    most_steps = max(min(2 * _HELD_BYTES // (lanes * itemsize), 2 * _MOST_STEPS, _LARGEST_ROW // (lanes * cost)), 1)
    rows = math.prod(largest.extents[axis] for axis in largest.rows)
    wanted = max(
        ceil_div(vectors, ceil_div(most_steps, 2)),
        geometry.resident // (_SCARCE * rows),
        _coalescing_members(nests, lanes) if is_contiguous else 1,
    )
    most = geometry.block if is_contiguous else max(geometry.warp, geometry.block // _power_of_two(rows))
    layout = Layout(nests, False, lanes, ceil_div(most_steps, 2), most_steps)
    return _shared_out(layout, min(_power_of_two(min(wanted, vectors)), most), is_contiguous, geometry)


def _shared_out(layout: Layout, members: int, is_contiguous: bool, geometry: Geometry) -> Layout:
    """Divides a block among groups of so many members. If `is_contiguous`, those have consecutive numbers."""
    layout, groups = replace(layout, members=Coordinate(1, members)), geometry.block // members
    kept, turns = layout.row_count(False), layout.turns
    is_last_reduced = layout.reduces_strips or any(is_reduced for _, is_reduced in layout.rows[-1:])
    wanted = _WAVES * geometry.resident // (kept * layout.cut_strips(False) * members)
    wanted = min(wanted, turns // _FEWEST_TRIPS)
    neighbours = SHORT // (members if is_contiguous else 1) if is_last_reduced else 1
    sharers = min(groups, _power_of_two(max(wanted, min(turns, max(neighbours, groups // kept)))))
    segments = max(wanted // sharers, 1) if turns > sharers * _TRIPS_PER_LAUNCH else 1
    groups //= sharers
    # Consecutive threads go along the axis that is last in memory.
    first = members if is_contiguous else 1
    return replace(
        layout,
        members=Coordinate(1 if is_contiguous else sharers * groups, members),
        sharers=Coordinate(first * (1 if is_last_reduced else groups), sharers),
        groups=Coordinate(first * (sharers if is_last_reduced else 1), groups),
        segments=segments,
    )
