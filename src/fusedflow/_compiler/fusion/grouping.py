"""Chooses which nests share a kernel.

A kernel splits its *row axes* into tiles, and runs all of its nests on one tile before the next, so that what they
share is still in cache. Groups are merged greedily, starting with the edges that save the most memory traffic, and each
merge may give up row axes. Then each small group joins a neighbour, to run before or after its tiles.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.lowering import LoweredGraph, Unit
from fusedflow._compiler.fusion.machine import Machine
from fusedflow._compiler.fusion.nests import SHORT, Buffer, LoopStep, Nest, NotFused, NumpyStep
from fusedflow._compiler.fusion.rows import (
    TILE_PER_HALO,
    Body,
    flattened_like,
    is_safe_to_overlap,
    overlapping,
    row_extents,
    shared_rows,
    split_like,
)
from fusedflow._ir.spec import Shape

# The most code in a kernel, which bounds compile time, and what each nest's loops add. Both are in `Nest.cost` units.
_LARGEST_KERNEL, _LOOP_OVERHEAD = 2400, 50
# With this many points, what passes between two kernels leaves a core's own cache, so a larger one is allowed.
_MANY_POINTS = 1 << 14
# A tile takes about this many bytes of cache for each point.
_POINT_BYTES = 8
# A product of fewer rows than this needs tiles of columns too, if its right factor is much larger than a tile.
_TALL = 2048
# A tile spans at least this many elements of the axis that is contiguous in memory.
NARROWEST_TILE = 32
# A strip of columns is read at full memory bandwidth only if it is this many elements wide.
WIDE_STRIP = 512
# A reduction's partial results cost little if there are few of them, or if each covers many elements.
_FEW_PARTIALS, _LONG_REDUCTION = 4096, 256
# What runs before or after the tiles has one thread, so it must have few points or a small share of the work.
_FEW_POINTS, _SMALL_SHARE = 1 << 15, 64


@dataclass(eq=False)
class Group:
    """The nests that will become one kernel, or a single `step` that is not a nest."""

    #: Its place in a topological order of the groups.
    position: int
    #: The units that it was made of. Its own nests may have had their axes joined since.
    units: list[Unit] = field(default_factory=list)
    step: NumpyStep | LoopStep | None = None
    #: Each nest, with its axis for each row axis.
    body: dict[Nest, Shape] = field(default_factory=dict)
    rows: Shape = ()
    before: list[Nest] = field(default_factory=list)
    after: list[Nest] = field(default_factory=list)
    points: int = 0
    cost: int = 0
    producers: set[Group] = field(default_factory=set)
    consumers: set[Group] = field(default_factory=set)
    #: Why it was not merged with the groups that use its results.
    reasons: dict[str, None] = field(default_factory=dict)

    @property
    def nests(self) -> list[Nest]:
        return [*self.before, *self.body, *self.after]

    def is_minor_beside(self, other: Group) -> bool:
        is_brief = self.points <= _FEW_POINTS or self.points * _SMALL_SHARE <= other.points
        return self.points == 1 or (self.points * SHORT < other.points and is_brief)


class _Edge(NamedTuple):
    traffic: int
    first: Unit
    second: Unit
    is_dependency: bool


#: Merges two groups, or refuses to. It returns None if it does not apply, which leaves any earlier reason in place.
_Merge = Callable[[Group, Group], Group | NotFused | None]


def reads_of(unit: Unit) -> list[Buffer]:
    if isinstance(unit, Nest):
        return [access.buffer for access in unit.reads]
    return [*unit.inputs, *(unit.outputs if isinstance(unit, LoopStep) else ())]


def writes_of(unit: Unit) -> list[Buffer]:
    return [sink.target.buffer for sink in unit.sinks] if isinstance(unit, Nest) else list(unit.outputs)


def group_units(lowered: LoweredGraph, machine: Machine) -> list[Group]:
    """Groups the units, and returns the groups in topological order."""
    group_of = {unit: _singleton(unit, position) for position, unit in enumerate(lowered.units)}
    edges = sorted([*_edges(lowered), *_edges_among(lowered.effects)], key=lambda edge: -edge.traffic)
    dependencies = [(edge.first, edge.second) for edge in edges if edge.is_dependency]
    dependencies += [(first, unit) for unit, awaited in lowered.awaited.items() for first in awaited]
    for first, second in dependencies:
        group_of[first].consumers.add(group_of[second])
        group_of[second].producers.add(group_of[first])

    refusals: dict[_Edge, str] = {}
    merges: list[_Merge] = [functools.partial(_share_tiles, machine=machine), _attach_minor]
    for merge in merges:
        # One merge can clear the way for another that was refused.
        while _merge_along(edges, merge, group_of, refusals):
            edges = [edge for edge in edges if group_of[edge.first] is not group_of[edge.second]]
    for edge in edges:
        if edge.is_dependency:
            group_of[edge.first].reasons[refusals[edge]] = None
    return sorted(set(group_of.values()), key=lambda group: group.position)


def _singleton(unit: Unit, position: int) -> Group:
    if not isinstance(unit, Nest):
        return Group(position, [unit], step=unit)
    cost = unit.cost + (_LOOP_OVERHEAD if unit.extents else 0)
    if unit.is_ordered:
        return Group(position, [unit], body={unit: ()}, points=unit.points, cost=cost)
    folded = math.prod(unit.extents[axis] for axis in unit.reduced)
    # In a matrix product, the partial results would be more traffic than the operands.
    reads_each_once = any(2 * SHORT * access.buffer.value.spec.size >= unit.points for access in unit.reads)
    can_accumulate = unit.points // folded <= _FEW_PARTIALS or (folded >= _LONG_REDUCTION and reads_each_once)
    axes = tuple(axis for axis in range(len(unit.extents)) if can_accumulate or axis not in unit.reduced)
    axes = tuple(axis for axis in axes if axis != unit.carried)
    rows = tuple(unit.extents[axis] for axis in axes)
    return Group(position, [unit], body={unit: axes}, rows=rows, points=unit.effort, cost=cost)


def _edges(lowered: LoweredGraph) -> Iterator[_Edge]:
    """Yields a dependency from each writer of a buffer to each reader, and from both to whatever overwrites it.

    Successive nests that read the same buffer, or that fill parts of it, also get an edge, which is not a dependency.
    """
    writers: dict[Buffer, list[Unit]] = defaultdict(list)
    readers: dict[Buffer, list[Unit]] = defaultdict(list)
    last_reader: dict[Buffer, Nest] = {}

    def edge(buffer: Buffer, first: Unit, second: Unit, is_dependency: bool) -> _Edge:
        nests = [unit for unit in (first, second) if isinstance(unit, Nest)]
        traffic = min([buffer.value.spec.size, *(nest.points for nest in nests)]) * buffer.value.spec.dtype.itemsize
        # Whatever needs a grand total cannot join its kernel, so merely sharing a read with one comes second.
        is_barrier = not is_dependency and any(len(nest.reduced) == len(nest.extents) for nest in nests)
        return _Edge(traffic // 2 if is_barrier else traffic, first, second, is_dependency)

    for unit in lowered.units:
        for buffer in dict.fromkeys(reads_of(unit)):
            readers[buffer.base or buffer].append(unit)
            yield from (edge(buffer, writer, unit, True) for writer in writers[buffer])
            if isinstance(unit, Nest):
                if buffer in last_reader:
                    yield edge(buffer, last_reader[buffer], unit, False)
                last_reader[buffer] = unit
        if isinstance(unit, LoopStep):
            yield from _edges_among([writer for buffer in unit.outputs for writer in writers[buffer]])
        for buffer in writes_of(unit):
            if unit in lowered.overwriting:
                earlier = dict.fromkeys([*writers.pop(buffer, ()), *readers.pop(buffer, ())])
                yield from (edge(buffer, other, unit, True) for other in earlier if other is not unit)
            yield from (edge(buffer, writer, unit, False) for writer in writers[buffer][-1:])
            writers[buffer].append(unit)


def _edges_among(units: list[Unit]) -> Iterator[_Edge]:
    """Links nests that share no data but are worth one launch, such as effects or the initial values of carries."""
    nests = [unit for unit in units if isinstance(unit, Nest)]
    by_size = sorted(nests, key=lambda nest: nest.points)
    return (_Edge(0, first, second, False) for first, second in itertools.pairwise(by_size))


def _merge_along(
    edges: list[_Edge],
    merge: _Merge,
    group_of: dict[Unit, Group],
    refusals: dict[_Edge, str],
) -> bool:
    """Tries to merge the two ends of each edge, and records why not. Returns whether anything was merged."""
    has_merged = False
    for edge in edges:
        first, second = sorted((group_of[edge.first], group_of[edge.second]), key=lambda group: group.position)
        if first is second:
            continue
        merged = _try_merge(first, second, merge)
        if isinstance(merged, NotFused):
            refusals[edge] = merged.reason
        elif merged is not None:
            group_of.update(dict.fromkeys(merged.units, merged))
            has_merged = True
    return has_merged


def _try_merge(first: Group, second: Group, merge: _Merge) -> Group | NotFused | None:
    if step := second.step or first.step:
        return NotFused(f"{step.node.op.name} runs next, {'in NumPy' if isinstance(step, NumpyStep) else 'as a loop'}")
    is_long = min(first.points, second.points) >= _MANY_POINTS
    if first.cost + second.cost > _LARGEST_KERNEL * (4 if is_long else 1):
        return NotFused("a larger kernel would be slow to compile")
    merged = merge(first, second)
    return _contract(first, second, merged) if isinstance(merged, Group) else merged


def _contract(first: Group, second: Group, merged: Group) -> Group | NotFused:
    """Replaces two groups with `merged`, unless that makes a cycle. Keeps the order topological (Pearce and Kelly)."""

    def between(groups: set[Group]) -> list[Group]:
        return [group for group in groups if first.position < group.position < second.position]

    needed = set(postorder(between(second.producers), lambda group: between(group.producers)))
    if any(first in group.producers for group in needed):
        return NotFused("a step in between needs its whole result first")
    waiting = set(postorder(between(first.consumers), lambda group: between(group.consumers))) if needed else set()
    slots = sorted(group.position for group in (first, second, *needed, *waiting))
    early, late = (sorted(groups, key=lambda group: group.position) for groups in (needed, waiting))
    for group, slot in (*zip([*early, merged], slots, strict=False), *zip(late[::-1], slots[::-1], strict=False)):
        group.position = slot

    both, merged.units = {first, second}, first.units + second.units
    merged.points, merged.cost = max(first.points, second.points), first.cost + second.cost
    merged.producers = (first.producers | second.producers) - both
    merged.consumers = (first.consumers | second.consumers) - both
    for neighbours in (*(g.consumers for g in merged.producers), *(g.producers for g in merged.consumers)):
        neighbours.difference_update(both)
        neighbours.add(merged)
    return merged


def _attach_minor(first: Group, second: Group) -> Group | None:
    if second.is_minor_beside(first):
        return Group(0, body=first.body, rows=first.rows, before=first.before, after=first.after + second.nests)
    if first.is_minor_beside(second):
        return Group(0, body=second.body, rows=second.rows, before=first.nests + second.before, after=second.after)
    return None


def _share_tiles(first: Group, second: Group, machine: Machine) -> Group | NotFused:
    with_halos, cached_points = machine.is_cpu, machine.near_cache // _POINT_BYTES
    bodies = flattened_like(first.body, second.body), flattened_like(second.body, first.body)
    pairs = shared_rows(*bodies, with_halos)
    # A product's columns are too few to tile, if its rows would match once they are split into a batch and its tokens.
    has_product = any(nest.is_product for nest in (*first.body, *second.body))
    if isinstance(pairs, NotFused) or (has_product and (0, 0) not in pairs):
        split = split_like(first.body, second.body), split_like(second.body, first.body)
        outer = pairs if split == (first.body, second.body) else shared_rows(*split, with_halos)
        if isinstance(pairs, NotFused) or (not isinstance(outer, NotFused) and (0, 0) in outer):
            bodies, pairs = split, outer
    if isinstance(pairs, NotFused):
        return pairs
    side = 0 if first.points >= second.points else 1
    major, minor = (first, second) if side == 0 else (second, first)
    pairs.sort(key=lambda pair: pair[side])
    if minor.is_minor_beside(major) and [pair[side] for pair in pairs] != list(range(len(pairs))):
        return NotFused("its whole result is needed, and fusing along the other axis would scatter the reads")
    body = {
        nest: tuple(axes[pair[which]] for pair in pairs)
        for which, own in enumerate(bodies)
        for nest, axes in own.items()
    }
    if with_halos and not is_safe_to_overlap(body):
        return NotFused("the next step reads other rows of its result")
    extents = row_extents(body)
    rows = tuple(map(min, extents))
    shortest = math.prod(max(1, TILE_PER_HALO * (max(row) - min(row))) for row in extents)
    for nest, axes in body.items():
        is_columnar = len(nest.extents) - 1 in axes and len(axes) < len(nest.extents)
        tile_points = nest.points // math.prod(rows)
        if is_columnar:
            tile_points = _column_height(nest, axes) * min(WIDE_STRIP, nest.extents[-1])
        is_narrow = math.prod(rows) <= (SHORT if nest.effort == nest.points else SHORT * SHORT)
        is_narrow |= nest.effort < nest.points and tile_points > 4 * cached_points and rows[0] < _TALL
        if tile_points * shortest > cached_points and (is_columnar or shortest > 1 or is_narrow):
            return NotFused("the data that it shares with the next step would not stay in cache")
    if shortest > 1 and _loss_from_overlap(body, machine) > sum(_loss_from_overlap(each, machine) for each in bodies):
        return NotFused("computing the rows that tiles share again would take longer than storing them")
    return Group(0, body=body, rows=rows)


def _loss_from_overlap(body: Body, machine: Machine) -> float:
    """The work that tiles repeat, less the traffic that this saves, in points times `Nest.cost`."""
    loss, extents = 0.0, row_extents(body)
    for nest in filter(overlapping(body).__contains__, body):
        nbytes, length = nest.points * nest.widest_item, nest.extents[body[nest][0]]
        halo = length - min(extents[0])
        # A tile is longer than it must be if the first cache has room.
        repeated = halo / max(TILE_PER_HALO * halo, machine.first_cache * length // (4 * nbytes), 1)
        stored = sum(sink.target.buffer.value.spec.size for sink in nest.sinks)
        loss += repeated * nest.effort * nest.cost - stored * machine.cost_of_storing(stored * nest.widest_item)
    return loss


def _column_height(nest: Nest, rows: Shape) -> int:
    """The most elements that one access touches at one point of the row axes. A product has many more points."""
    steps = (enumerate(a.address.strides) for a in nest.accesses if a.is_indirect or a.address.strides[-1])
    heights = (math.prod(nest.extents[axis] for axis, step in each if step and axis not in rows) for each in steps)
    return max(heights, default=1)
