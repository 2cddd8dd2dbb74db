"""Generates the loops with which one thread takes its part in a `Layout`, and finishes its reductions.

All threads of a block run the same trips of every loop, and skip the points that are out of range. So they can shuffle
values, and wait for each other, anywhere between two strips.
"""

import math
from collections.abc import Container, Hashable, Mapping

from fusedflow._compiler.backends.addresses import ZERO
from fusedflow._compiler.backends.cuda.layouts import Layout, inner_axes, member_axis
from fusedflow._compiler.backends.cuda.strips import Accumulators, Point, RowStorage, Step, Strip, guarded
from fusedflow._compiler.backends.cuda.thread_groups import Exchange, is_first
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.reductions import Accumulator, initialize, with_flushes
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest, Sink, read_expr
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import INT64, Expr, literal
from fusedflow._ir.spec import Spec, dense_strides
from fusedflow._ir.statements import Barrier, Block, For, Store, new_index
from fusedflow._ir.structural import PARAMETER

# A float sum is compensated if one thread adds to it in more trips than this.
_MOST_PLAIN_TRIPS = 64
# A number of this many bits, times a reciprocal of one more, fits a signed word.
_DIVIDEND_BITS = 31


def _unravel(args: KernelArgs, flat: Expr, extents: Mapping[Hashable, int]) -> dict[Hashable, Expr]:
    indices, is_small = {}, math.prod(extents.values()) < 1 << _DIVIDEND_BITS
    for name, extent in reversed(list(extents.items())[1:]):
        if is_small:  # A GPU has no instruction for division, so multiply by the reciprocal (Granlund and Montgomery).
            shift = _DIVIDEND_BITS + (extent - 1).bit_length()
            rest = flat * args.int_param((1 << shift) // extent + 1) >> args.int_param(shift)
        else:
            rest = flat / args.int_param(extent)
        indices[name], flat = flat - rest * args.int_param(extent), rest
    return indices | dict.fromkeys(list(extents)[:1], flat)


def _keeps_members(nest: Nest) -> bool:
    return member_axis(nest) not in (None, *nest.reduced)


def _in_nest(nest: Nest, row: Point) -> Point:
    return row._replace(indices={nest.rows[at]: index for at, index in row.indices.items()})


def _distinct(accs: Accumulators) -> list[Accumulator]:
    return list(dict.fromkeys(acc for step in accs for acc in step))


class Phase:
    def __init__(self, args: KernelArgs, exchange: Exchange, layout: Layout, private: Container[Buffer]) -> None:
        """No other phase uses the `private` buffers."""
        self._args, self._exchange, self._layout = args, exchange, layout
        self._segment = ZERO
        self.storage = RowStorage(layout, private)
        #: The nests that combine the partial results of its segments.
        self.sequels: list[Nest] = []

    def statements(self, block: Expr) -> Block:
        """Returns the code of the thread block with that number."""
        layout, before, after = self._layout, Block(), Block()
        counts = {"segment": layout.segments, "rows": layout.row_blocks, "strip": layout.cut_strips(False)}
        place = _unravel(self._args, block, {name: count for name, count in counts.items() if count > 1})
        self._segment, first_row = place.get("segment", ZERO), place.get("rows", ZERO) * layout.groups.extent
        kept, lasting = self._row(first_row + layout.groups.value, False, place.get("strip", ZERO)), {}
        for nest in filter(layout.reduces_rows, layout.nests):
            lasting[nest] = self._accumulators(nest, layout.trips, before)
            after += self._finish(nest, _in_nest(nest, kept), lasting[nest])
        body = [*before, *(self._turns(kept, lasting) if layout.turns > 1 else self._nests(kept, lasting)), *after]
        lanes = layout.lanes
        return [For(new_index(), ZERO, literal(lanes, INT64), body, lanes=lanes)] if lanes > 1 else body

    def _turns(self, kept: Point, lasting: Mapping[Nest, Accumulators]) -> Block:
        """Returns the loop over the rows that are reduced."""
        layout, parameter, turn = self._layout, self._args.int_param, new_index()
        reduced = self._row(turn + layout.sharers.value, True)
        row = Point(kept.is_valid & reduced.is_valid, {**kept.indices, **reduced.indices}, kept.start + reduced.start)
        first, step = self._segment * layout.sharers.extent, parameter(layout.segments * layout.sharers.extent)
        loop = For(turn, first, parameter(layout.turns), self._nests(row, lasting), step)
        unflushed = [step for nest, accs in lasting.items() if layout.loop_trips(nest, True) == 1 for step in accs]
        return [with_flushes(loop, _distinct(unflushed))]

    def _row(self, number: Expr, is_reduced: bool, strip: Expr = ZERO) -> Point:
        """Unravels the number of a row along the kept, or the reduced, row axes."""
        layout, parameter = self._layout, self._args.int_param
        extents: dict[Hashable, int] = {at: n for at, (n, kind) in enumerate(layout.rows) if kind == is_reduced}
        if is_reduced and layout.cut_strips(True) > 1:
            extents["strip"] = layout.cut_strips(True)
        place = _unravel(self._args, number, extents)
        indices = {at: place[at] for at in range(len(layout.rows)) if at in place}
        start = place.get("strip", strip) * layout.strip_length
        if layout.steps_back and not is_reduced:
            (axis,) = inner_axes(nest := layout.nests[0])
            start = at_most(start, parameter(nest.extents[axis] - layout.strip_length))
        return Point(number < parameter(math.prod(extents.values())), indices, start)

    def _accumulators(self, nest: Nest, trips: int, block: Block) -> Accumulators:
        layout, keeps = self._layout, _keeps_members(nest)
        is_long, steps = trips * layout.loop_trips(nest, True) > _MOST_PLAIN_TRIPS, layout.steps_and_strips(nest)[0]
        accs = [
            [Accumulator(sink, layout.lanes if keeps else 1, is_long) for sink in nest.sinks if sink.reduction]
            for _ in range(steps if keeps else 1)
        ]
        block += initialize(_distinct(accs))
        return accs if keeps else accs * steps

    def _nests(self, row: Point, lasting: Mapping[Nest, Accumulators]) -> Block:
        body = [s for nest in self._layout.nests for s in self._nest(nest, _in_nest(nest, row), lasting.get(nest))]
        return [*self.storage.declarations, *body]

    def _nest(self, nest: Nest, row: Point, lasting: Accumulators | None) -> Block:
        """Returns the statements of one nest in one row. `lasting` are its accumulators, if it reduces over rows."""
        layout, along, body = self._layout, member_axis(nest), Block()
        steps = {axis: 1 for axis in inner_axes(nest) if axis != along}
        steps |= {along: layout.strip_length} if along is not None and layout.has_strip_loop(nest) else {}
        loops = {a: For(new_index(), ZERO, self._args.int_param(nest.extents[a]), (), n) for a, n in steps.items()}
        indices = {**row.indices, **{axis: loop.index for axis, loop in loops.items() if axis != along}}
        point = Point(row.is_valid, indices, loops[along].index if along in loops else row.start)
        accs = lasting or self._accumulators(nest, 1, body)
        inner = Strip(self._args, self.storage, nest, point).statements(accs)
        for depth, axis in enumerate(axis for axis in reversed(loops) if axis in nest.reduced):
            loops[axis].body = inner
            inner = [loops[axis] if depth else with_flushes(loops[axis], _distinct(accs), is_repeated=True)]
        if nest.reduced and not lasting:
            kept = {axis: index for axis, index in indices.items() if axis not in nest.reduced}
            inner += self._finish(nest, Point(row.is_valid, kept, point.start if _keeps_members(nest) else ZERO), accs)
        body += inner
        for axis in (axis for axis in reversed(loops) if axis not in nest.reduced):
            loops[axis].body, body = body, [loops[axis]]
        return [*body, Barrier()] if self.storage.needs_barrier(nest) else body

    def _finish(self, nest: Nest, point: Point, accs: Accumulators) -> Block:
        """Combines the threads' accumulators, and stores the results."""
        layout, keeps, block = self._layout, _keeps_members(nest), Block()
        strip, sharers = Strip(self._args, self.storage, nest, point), layout.sharers.mask * layout.reduces_rows(nest)
        steps, lanes = (strip.steps, layout.lanes) if keeps else ([Step(0, point.is_valid)], 1)
        pending = [(acc.reduction, acc.result(lanes)) for acc in _distinct(accs)]
        mask = sharers | layout.members.mask * (member_axis(nest) in nest.reduced)
        states = iter(self._exchange.all_reduce(pending, mask, lanes, block))
        partials = self._partials(nest) if layout.reduces_rows(nest) and layout.segments > 1 else {}
        for step in steps:
            stores = Block()
            for acc, state in zip(accs[step.number], states, strict=False):
                for access, member in zip(partials.get(acc.sink, ()), state, strict=False):
                    memory, index = strip.addresses.locate(access, step.shift)
                    size = self._args.int_param(access.buffer.strides[0], strip)
                    stores.append(Store(memory, (index + self._segment * size) * 1, member))
                stores += [] if partials else strip.store(acc.sink, state[-1:], step)
                block += self.storage.hold(nest, acc.sink, state[-1], step)
            block += guarded([(step.is_valid & is_first(sharers | layout.members.mask * (not keeps)), stores)])
        return block

    def _partials(self, nest: Nest) -> dict[Sink, list[BufferAccess]]:
        """Makes an array for each member of each reduction's state, with a row for each segment."""
        kept = [axis for axis in range(len(nest.extents)) if axis not in nest.reduced]
        extents = (self._layout.segments, *(nest.extents[axis] for axis in kept))
        strides, accesses, sinks = dense_strides(extents), {}, []
        spread = Affine(0, tuple(strides[kept.index(a) + 1] if a in kept else 0 for a in range(len(nest.extents))))
        for sink in (sink for sink in nest.sinks if sink.reduction):
            node, (offset, own) = sink.target.buffer.value.node, sink.target.address
            buffers = [Buffer(node.derive(PARAMETER, spec=Spec(extents, term.dtype)), strides) for term in sink.terms]
            accesses[sink] = [BufferAccess(buffer, spread) for buffer in buffers]
            target = sink.target._replace(address=Affine(offset, (0, *(own[axis] for axis in kept))))
            terms = tuple(read_expr(BufferAccess(buffer, Affine(0, strides))) for buffer in buffers)
            sinks.append(Sink(target, terms, sink.reduction))
        self.sequels.append(Nest(extents, tuple(sinks)))
        return accesses
