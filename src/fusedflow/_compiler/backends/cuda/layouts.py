"""Decides which threads compute which points of some nests.

A **group** of threads runs all the nests on one row, which is one point of their row axes. Its **members** divide the
last of a nest's other axes among them, a **strip** at a time. Of each strip a member takes a few **steps** of one
vector, and it issues the loads of all of them before it waits for the first.

If the nests have only row axes, the last is *cut*: each of its strips counts as a row. If they reduce over rows,
several groups, the **sharers**, take turns along those, and the blocks of several **segments** may do so too.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusedflow._compiler.backends.cuda.scatters import is_serial
from fusedflow._compiler.backends.cuda.thread_groups import Coordinate, Geometry
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import SHORT, BufferAccess, Nest

#: The size of the widest load or store.
VECTOR_BYTES = 16
_MOST_LANES = 4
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
# These are rough figures for an H100. Only their ratios matter.
_LAUNCH_MICROSECONDS, _LOAD_MICROSECONDS, _COST_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 4, 0.4, 2e7, 3e6


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def inner_axes(nest: Nest) -> list[int]:
    return [axis for axis in range(len(nest.extents)) if axis not in nest.rows]


def member_axis(nest: Nest) -> int | None:
    return None if nest.carried is not None or is_serial(nest) else max(inner_axes(nest), default=None)


def member_stride(nest: Nest, access: BufferAccess) -> int:
    return 0 if (axis := member_axis(nest)) is None else access.address.strides[axis]


def is_vector(address: Affine, axis: int, itemsize: int, lanes: int) -> bool:
    """Whether one instruction can move all lanes, in an array that is aligned."""
    others = (address.offset, *address.strides[:axis], *address.strides[axis + 1 :])
    return address.strides[axis] == 1 and lanes * itemsize <= VECTOR_BYTES and not any(n % lanes for n in others)


@dataclass(frozen=True, eq=False)
class Layout:
    nests: Sequence[Nest]
    is_cut: bool
    lanes: int = 1
    #: The steps in a strip of a loop, and the most that a nest may take without one.
    steps: int = 1
    most_steps: int = 1
    members: Coordinate = Coordinate(1, 1)  # noqa: RUF009
    sharers: Coordinate = Coordinate(1, 1)  # noqa: RUF009
    groups: Coordinate = Coordinate(1, 1)  # noqa: RUF009
    segments: int = 1

    def reduces_rows(self, nest: Nest) -> bool:
        return any(self.is_cut or axis in nest.rows for axis in nest.reduced)

    @cached_property
    def rows(self) -> list[tuple[int, bool]]:
        """The extent of each row axis, and whether it is reduced."""
        nest = next(filter(self.reduces_rows, self.nests), self.nests[0])
        return [(nest.extents[axis], axis in nest.reduced) for axis in nest.rows]

    def row_count(self, is_reduced: bool) -> int:
        return math.prod(extent for extent, kind in self.rows if kind == is_reduced)

    @property
    def reduces_strips(self) -> bool:
        return self.is_cut and any(member_axis(nest) in nest.reduced for nest in self.nests)

    def steps_and_strips(self, nest: Nest) -> tuple[int, int]:
        axis = member_axis(nest)
        steps = 1 if axis is None else _ceil_div(nest.extents[axis], self.members.extent * self.lanes)
        return (steps, 1) if steps <= self.most_steps else (self.steps, _ceil_div(steps, self.steps))

    @property
    def strip_length(self) -> int:
        return self.steps * self.members.extent * self.lanes

    @cached_property
    def steps_back(self) -> bool:
        """Whether the last strip of a cut axis overlaps the one before it, so that no step is out of range."""
        uses = Counter(access.buffer.base or access.buffer for nest in self.nests for access in nest.accesses)
        targets = (sink.target for nest in self.nests for sink in nest.sinks)
        may_repeat = not any(t.is_indirect or (t.buffer.is_mutable and uses[t.buffer] > 1) for t in targets)
        return may_repeat and self.cut_strips(False) > 1

    def has_strip_loop(self, nest: Nest) -> bool:
        return not self.is_cut and self.steps_and_strips(nest)[1] > 1

    def cut_strips(self, is_reduced: bool) -> int:
        return self.steps_and_strips(self.nests[0])[1] if self.is_cut and self.reduces_strips == is_reduced else 1

    @property
    def turns(self) -> int:
        """How many rows and strips add to one result."""
        return self.row_count(True) * self.cut_strips(True)

    @property
    def trips(self) -> int:
        """How many of those one group takes."""
        return _ceil_div(self.turns, self.sharers.extent * self.segments)

    @property
    def row_blocks(self) -> int:
        return _ceil_div(self.row_count(False), self.groups.extent)

    @property
    def blocks(self) -> int:
        return self.segments * self.row_blocks * self.cut_strips(False)

    def loop_trips(self, nest: Nest, is_reduced: bool) -> int:
        """How often one thread repeats its steps within a row, along the nest's kept or its reduced axes."""
        strips = 1 if self.is_cut else self.steps_and_strips(nest)[1]
        axes = (axis for axis in inner_axes(nest) if (axis in nest.reduced) == is_reduced)
        return math.prod(strips if axis == member_axis(nest) else nest.extents[axis] for axis in axes)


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
    arithmetic = (
        threads * sum(count * points[nest] * nest.cost for nest, count in trips.items()) / _COST_PER_MICROSECOND
    )
    waits = sum(count for nest, count in trips.items() if inner_axes(nest)) * max(1, threads / geometry.resident)
    return max(arithmetic, waits * _LOAD_MICROSECONDS)


def _time_alone(nest: Nest) -> float:
    specs = (buffer.value.spec for buffer in {access.buffer for access in nest.accesses})
    traffic = sum(min(spec.size, nest.points) * spec.dtype.itemsize for spec in specs)
    return _LAUNCH_MICROSECONDS + max(nest.points * nest.cost / _COST_PER_MICROSECOND, traffic / _BYTES_PER_MICROSECOND)


def _moving(nest: Nest, accesses: Sequence[BufferAccess]) -> list[tuple[BufferAccess, int]]:
    """Returns those that members do not share, each with the size of its elements."""
    found = (access for access in accesses if member_stride(nest, access) or access.is_indirect)
    return [(access, access.buffer.value.spec.dtype.itemsize) for access in found]


def _lanes(nests: Sequence[Nest]) -> int:
    moving = [(nest, axis, *pair) for nest in nests if (axis := member_axis(nest)) is not None
              for pair in _moving(nest, nest.accesses)]  # fmt: skip
    lanes = min([_MOST_LANES, *(VECTOR_BYTES // itemsize for *_, itemsize in moving)])

    def suits(nest: Nest, axis: int, access: BufferAccess, itemsize: int) -> bool:
        is_plain = not access.is_indirect and access.buffer.value.spec.dtype.kind != "c"
        # Elements that lie far apart take an instruction each in any case.
        is_cheap = abs(access.address.strides[axis]) > SHORT or is_vector(access.address, axis, itemsize, lanes)
        return is_plain and is_cheap and not nest.extents[axis] % lanes

    while lanes > 1 and not all(suits(*each) for each in moving):
        lanes //= 2
    is_whole = all(not nest.extents[axis] % lanes for nest in nests if (axis := member_axis(nest)) is not None)
    return lanes if is_whole and lanes * max(nest.cost for nest in nests) <= 2 * _LARGEST_STRIP else 1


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
    wanted = max(_ceil_div(vectors, steps), min(_coalescing_members(nests, lanes), vectors))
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
        _ceil_div(vectors, _ceil_div(most_steps, 2)),
        geometry.resident // (_SCARCE * rows),
        _coalescing_members(nests, lanes) if is_contiguous else 1,
    )
    most = geometry.block if is_contiguous else max(geometry.warp, geometry.block // _power_of_two(rows))
    layout = Layout(nests, False, lanes, _ceil_div(most_steps, 2), most_steps)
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
    extents = {"sharers": sharers, "groups": groups // sharers}
    order = list(extents) if is_last_reduced else list(extents)[::-1]
    found, stride = {}, 1
    for name in ["members", *order] if is_contiguous else [*order, "members"]:
        found[name] = Coordinate(stride, extents.get(name, members))
        stride *= found[name].extent
    return replace(
        layout, segments=segments, members=found["members"], sharers=found["sharers"], groups=found["groups"]
    )
