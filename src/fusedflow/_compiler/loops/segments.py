"""Arrays that are a large middle and thin margins, read where those lie, so that a native loop need not copy them."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.margins import PaddedConcat, Segment, box_corner
from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._compiler.loops.arrays import Array, Deferred, Position, deferred, only_moves, origin_of
from fusedflow._compiler.loops.builder import TINY, Builder
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise, Overwrite, View
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr, select
from fusedflow._ir.spec import Spec


def _clamped(index: Expr, length: int) -> Expr:
    """Both tests are of the index itself, so that a loop over it can be split at each."""
    return select(index < 0, 0, at_most(index, length - 1))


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
                own = _clamped(own, segment.length)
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


def stencil_corner(node: Node) -> list[int] | None:
    """Where an update starts, if it replaces all but an array's margins with values that need their neighbours.

    In place, such an update would need a temporary array and a second pass.
    """
    kind = node.op.kind
    if not isinstance(kind, Overwrite) or kind.combine or len(node.inputs) > 2 or len(node.attrs["path"]) != 1:
        return None
    (old, new), ((op, attrs),) = node.inputs, node.attrs["path"]
    if new.spec.size <= TINY**2 or (corner := box_corner(node.derive(op, old, **dict(attrs)).node)) is None:
        return None
    if any(whole - part > min(SHORT, part) for whole, part in zip(old.spec.shape, new.spec.shape, strict=True)):
        return None

    def inlined(each: Node) -> list[Node]:
        return [x.node for x in each.inputs if x != old] if isinstance(each.op.kind, Elementwise | View) else []

    views = (each for each in postorder([new.node], inlined) if isinstance(each.op.kind, View))
    return corner if any(view.inputs[0] == old and box_corner(view) != corner for view in views) else None


def with_middle(builder: Builder, old: Array, new: Array, corner: Sequence[int]) -> Deferred:
    """`old`, with `new` in place of the box that starts at `corner`."""

    def element(position: Position) -> Expr:
        axes = [(index - start, size) for index, start, size in zip(position, corner, new.spec.shape, strict=True)]
        tests = (builder.shared(test) for own, size in axes for test in (own >= 0, own < size))
        if not builder.may_hold(is_inside := functools.reduce(operator.and_, tests)):
            return builder.element(old, position)
        middle = builder.element(new, tuple(_clamped(own, size) for own, size in axes))
        return select(is_inside, middle, builder.element(old, position)) if builder.may_hold(~is_inside) else middle

    return deferred(old.spec, element, [old, new])
