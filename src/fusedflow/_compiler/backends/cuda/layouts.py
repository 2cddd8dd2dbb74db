"""A layout says which threads compute which points of some nests.

A **group** of threads runs all the nests on one row, which is one point of their row axes. Its **members** divide the
last of a nest's other axes among them, a **strip** at a time. Of each strip a member takes a few **steps** of one
vector, and it issues the loads of all of them before it waits for the first.

If the nests have only row axes, the last is *cut*: each of its strips counts as a row. If they reduce over rows,
several groups, the **sharers**, take turns along those, and the blocks of several **segments** may do so too.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fusedflow._compiler.backends.cuda.scatters import is_serial
from fusedflow._compiler.backends.cuda.thread_groups import Coordinate
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import BufferAccess, Nest

#: The size of the widest load or store.
VECTOR_BYTES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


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
        steps = 1 if axis is None else ceil_div(nest.extents[axis], self.members.extent * self.lanes)
        return (steps, 1) if steps <= self.most_steps else (self.steps, ceil_div(steps, self.steps))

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
        return ceil_div(self.turns, self.sharers.extent * self.segments)

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.row_count(False), self.groups.extent)

    @property
    def blocks(self) -> int:
        return self.segments * self.row_blocks * self.cut_strips(False)

    def loop_trips(self, nest: Nest, is_reduced: bool) -> int:
        """How often one thread repeats its steps within a row, along the nest's kept or its reduced axes."""
        strips = 1 if self.is_cut else self.steps_and_strips(nest)[1]
        axes = (axis for axis in inner_axes(nest) if (axis in nest.reduced) == is_reduced)
        return math.prod(strips if axis == member_axis(nest) else nest.extents[axis] for axis in axes)
