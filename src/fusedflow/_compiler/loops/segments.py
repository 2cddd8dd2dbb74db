"""Reads a roll or a padding where its segments lie, so that a native loop need not copy it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusedflow._compiler.fusion.margins import PaddedConcat, Segment
from fusedflow._compiler.loops.arrays import Array, Deferred, Position, deferred, only_moves, origin_of
from fusedflow._compiler.loops.builder import Builder
from fusedflow._ir.graph import Value
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import Expr, select
from fusedflow._ir.spec import Spec


def in_segments(builder: Builder, spec: Spec, padded: PaddedConcat, arrays: Mapping[Value, Array]) -> Deferred:
    """Segments that are views of one array share a load, whose place is chosen. Others choose between their values."""
    axis = padded.axis

    def chosen(segments: Sequence[Segment], index: Expr, part: Callable[[Segment], Expr]) -> Expr:
        found = part(segments[-1])
        for segment in reversed(segments[:-1]):
            if (other := part(segment)) is not found:
                found = builder.shared(select(index < segment.start + segment.length, other, found))
        return found

    def element(position: Position) -> Expr:
        index, views = position[axis], defaultdict[Array, list[Segment]](list)
        for segment in padded.segments:
            if builder.may_hold((index >= segment.start) & (index < segment.start + segment.length)):
                views[origin_of(arrays[segment.value])[0]].append(segment)

        def place(segment: Segment) -> Position:
            own = index - segment.start
            if len(views) > 1:  # Every array is read, whichever is chosen.
                own = at_most(at_least(own, 0), segment.length - 1)
            move = origin_of(arrays[segment.value])[1]
            return tuple(map(builder.shared, move((*position[:axis], own, *position[axis + 1 :]))))

        values: dict[Segment, Expr] = {}
        for base, segments in views.items():
            places = {segment: place(segment) for segment in segments}
            axes = (dict(zip(segments, parts, strict=True)) for parts in zip(*places.values(), strict=True))
            value = builder.element(base, tuple(chosen(segments, index, parts.__getitem__) for parts in axes))
            values |= dict.fromkeys(segments, value)
        return chosen(sorted(values, key=lambda segment: segment.start), index, values.__getitem__)

    pieces = [arrays[segment.value] for segment in padded.segments]
    return replace(deferred(spec, element, pieces), only_moves=all(map(only_moves, pieces)))
