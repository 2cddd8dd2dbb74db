"""Generates the statements with which one thread takes its part in a `Layout`.

What one nest stores and a later one reads in the same step stays in a register. Anything else goes through memory,
with a barrier. All threads of a block run the same trips of every loop, and skip the points that are out of range.
"""

import itertools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO, Addresses, Shift
from fusedflow._compiler.backends.cuda.layouts import (
    Layout,
    inner_axes,
    is_atomic,
    is_vector,
    member_axis,
    member_stride,
)
from fusedflow._compiler.backends.cuda.thread_groups import THREAD, Exchange
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.reductions import Accumulator, initialize, reduce_lanes, with_flushes
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest, Sink, read_expr
from fusedflow._ir.scalar.expr import INT64, Expr, Rewriter, literal
from fusedflow._ir.spec import Spec, dense_strides
from fusedflow._ir.statements import (
    LANE,
    Assign,
    AtomicAdd,
    Barrier,
    Block,
    For,
    If,
    Let,
    Local,
    Memory,
    Store,
    lower_gather,
    new_index,
)
from fusedflow._ir.structural import PARAMETER

# A float sum is compensated if one thread adds to it in more trips than this.
_MOST_PLAIN_TRIPS = 64


class _Point(NamedTuple):
    """A row, or a strip of a nest in it."""

    #: Whether it is in range, and its index along each axis but that of the members.
    is_valid: Expr
    indices: Mapping[int, Expr]
    #: Where it starts along the members' axis.
    start: Expr = ZERO


class _Step(NamedTuple):
    number: int
    is_valid: Expr
    shift: Shift


#: The accumulators of a nest's reductions, for each step. If members reduce, all steps have the same ones.
_Accumulators = Sequence[Sequence[Accumulator]]


def _unravel(flat: Expr, extents: Mapping[Hashable, Expr]) -> dict[Hashable, Expr]:
    indices = {}
    for name, extent in reversed(list(extents.items())[1:]):
        indices[name], flat = flat - (rest := flat / extent) * extent, rest
    return indices | dict.fromkeys(list(extents)[:1], flat)


def _guarded(parts: Sequence[tuple[Expr, Block]]) -> Block:
    """Puts each part under its condition. Neighbours with the same one share a branch, so that they can overlap."""
    runs = itertools.groupby((part for part in parts if part[1]), key=lambda part: part[0])
    return [If(condition, [statement for _, block in run for statement in block]) for condition, run in runs]


def _is_first(mask: int) -> Expr:
    """Whether this is the first of the threads whose numbers differ only in those bits."""
    return (THREAD & mask).eq(0)


def _keeps_members(nest: Nest) -> bool:
    return member_axis(nest) not in (None, *nest.reduced)


def _is_for_one_member(nest: Nest) -> bool:
    """Whether members that all ran the nest could read what another has just overwritten."""
    return member_axis(nest) is None and any(_owner(sink.target).is_mutable for sink in nest.sinks)


def _owner(access: BufferAccess) -> Buffer:
    return access.buffer.base or access.buffer


class Phase:
    def __init__(self, args: KernelArgs, exchange: Exchange, layout: Layout, private: Container[Buffer]) -> None:
        """No other phase uses the `private` buffers."""
        self._args, self._exchange, self._layout = args, exchange, layout
        self._registers: dict[tuple[Hashable, int], Local] = {}
        self._declarations: Block = []
        self._segment = ZERO
        #: The nests that combine the partial results of its segments.
        self.sequels: list[Nest] = []
        nests = layout.nests
        held = {self._key(nest, sink.target) for nest in nests for sink in nest.sinks} - {None}
        loads = {nest: [a for a in nest.bounded_reads if self._key(nest, a) not in held] for nest in nests}
        self._forwarded = held & {self._key(nest, access) for nest in nests for access in nest.bounded_reads}
        self._loaded = {nest: set(map(_owner, accesses)) for nest, accesses in loads.items()}
        loaded = set[Buffer]().union(*self._loaded.values())
        targets = {nest: {_owner(sink.target) for sink in nest.sinks} for nest in nests}
        self._stored = {nest: {b for b in own if b in loaded or b not in private} for nest, own in targets.items()}
        #: The buffers that it stores in memory.
        self.stored = set[Buffer]().union(*self._stored.values())

    def statements(self, block: Expr) -> Block:
        """Returns the code of the thread block with that number."""
        layout, parameter, before, after = self._layout, self._args.int_param, Block(), Block()
        counts = {"segment": layout.segments, "rows": layout.row_blocks, "strip": layout.cut_strips(False)}
        place = _unravel(block, {name: parameter(count) for name, count in counts.items() if count > 1})
        self._segment, row = place.get("segment", ZERO), place.get("rows", ZERO) * layout.groups.extent
        kept = self._row(row + layout.groups.index, False, place.get("strip", ZERO))
        turn, lasting = new_index(), {}
        both = self._row(turn + layout.sharers.index, True) if layout.turns > 1 else None
        both = both and _Point(kept.is_valid & both.is_valid, {**kept.indices, **both.indices}, kept.start + both.start)
        for nest in filter(layout.reduces_rows, layout.nests):
            lasting[nest] = self._accumulators(nest, layout.trips, before)
            after += self._finish(nest, self._in_nest(nest, kept), lasting[nest])
        body = [s for nest in layout.nests for s in self._nest(nest, both or kept, lasting.get(nest))]
        body = [*self._declarations, *body]
        if both:
            first, step = self._segment * layout.sharers.extent, parameter(layout.segments * layout.sharers.extent)
            direct = [accs for nest, accs in lasting.items() if layout.loop_trips(nest, True) == 1]
            loop = For(turn, first, parameter(layout.turns), body, step)
            body = [with_flushes(loop, _distinct([each for accs in direct for each in accs]))]
        body = [*before, *body, *after]
        return (
            [For(new_index(), ZERO, literal(lanes, INT64), body, lanes=lanes)] if (lanes := layout.lanes) > 1 else body
        )

    def _row(self, number: Expr, is_reduced: bool, strip: Expr = ZERO) -> _Point:
        """Unravels the number of a row along the kept, or the reduced, row axes."""
        layout, parameter = self._layout, self._args.int_param
        extents: dict[Hashable, int] = {at: n for at, (n, kind) in enumerate(layout.rows) if kind == is_reduced}
        if is_reduced and layout.cut_strips(True) > 1:
            extents["strip"] = layout.cut_strips(True)
        place = _unravel(number, {name: parameter(extent) for name, extent in extents.items()})
        start = place.pop("strip", strip) * self._strip_length
        indices = {at: place[at] for at in range(len(layout.rows)) if at in place}
        return _Point(number < parameter(math.prod(extents.values())), indices, start)

    @property
    def _strip_length(self) -> int:
        return self._layout.steps * self._layout.members.extent * self._layout.lanes

    def _in_nest(self, nest: Nest, row: _Point) -> _Point:
        return row._replace(indices={nest.rows[at]: index for at, index in row.indices.items()})

    def _has_strip_loop(self, nest: Nest) -> bool:
        return not self._layout.is_cut and self._layout.steps_and_strips(nest)[1] > 1

    def _key(self, nest: Nest, access: BufferAccess) -> Hashable:
        """Names the elements that a thread accesses in a row, or returns None if registers cannot hold them."""
        (offset, strides), axis = access.address, member_axis(nest)
        moving = [each for each in inner_axes(nest) if strides[each]]
        is_looped = moving and (moving != [axis] or self._has_strip_loop(nest))
        if is_looped or access.is_indirect or _owner(access).is_mutable or _is_for_one_member(nest):
            return None
        return (
            access.buffer,
            offset,
            *(strides[row] for row in nest.rows),
            *((strides[a], nest.extents[a]) for a in moving),
        )

    def _steps(self, nest: Nest, point: _Point) -> list[_Step]:
        layout, axis = self._layout, member_axis(nest)
        if axis is None:
            return [_Step(0, point.is_valid & _is_first(layout.members.mask * _is_for_one_member(nest)), None)]
        (count, strips), steps = layout.steps_and_strips(nest), []
        left = self._args.int_param(nest.extents[axis]) - (point.start + layout.members.index * layout.lanes)
        for number in range(count):
            shift = literal(number * layout.members.extent * layout.lanes, INT64)
            is_valid = point.is_valid if strips == 1 and number < count - 1 else point.is_valid & (shift < left)
            steps.append(_Step(number, is_valid, (axis, shift) if number else None))
        return steps

    def _accumulators(self, nest: Nest, trips: int, block: Block) -> _Accumulators:
        layout, keeps = self._layout, _keeps_members(nest)
        is_long, steps = trips * layout.loop_trips(nest, True) > _MOST_PLAIN_TRIPS, layout.steps_and_strips(nest)[0]
        accs = [
            [Accumulator(sink, layout.lanes if keeps else 1, is_long) for sink in nest.sinks if sink.reduction]
            for _ in range(steps if keeps else 1)
        ]
        block += initialize(_distinct(accs))
        return accs if keeps else accs * steps

    def _nest(self, nest: Nest, row: _Point, lasting: _Accumulators | None) -> Block:
        """Returns the statements of one nest in one row. `lasting` are its accumulators, if it reduces over rows."""
        point, loops, body = self._in_nest(nest, row), dict[int, For](), Block()
        for axis in inner_axes(nest):
            if axis != member_axis(nest):
                loops[axis] = For(new_index(), ZERO, self._args.int_param(nest.extents[axis]), ())
            elif self._has_strip_loop(nest):
                loops[axis] = For(new_index(), ZERO, self._args.int_param(nest.extents[axis]), (), self._strip_length)
        indices = {**point.indices, **{axis: loop.index for axis, loop in loops.items()}}
        point = _Point(point.is_valid, indices, indices.pop(member_axis(nest), point.start))
        accs = lasting or self._accumulators(nest, 1, body)
        inner = self._strip(nest, point, accs)
        for depth, axis in enumerate(axis for axis in reversed(loops) if axis in nest.reduced):
            loops[axis].body = inner
            inner = [loops[axis] if depth else with_flushes(loops[axis], _distinct(accs), is_repeated=True)]
        body += [*inner, *(self._finish(nest, point, accs) if nest.reduced and not lasting else ())]
        for axis in (axis for axis in reversed(loops) if axis not in nest.reduced):
            loops[axis].body, body = body, [loops[axis]]
        return [*body, Barrier()] if self._layout.members.extent > 1 and self._shares_memory(nest) else body

    def _shares_memory(self, nest: Nest) -> bool:
        loaded, stored = self._loaded[nest], self._stored[nest]
        others = (other for other in self._layout.nests if other is not nest)
        return any(stored & self._loaded[other] or (loaded | stored) & self._stored[other] for other in others)

    def _addresses(self, nest: Nest, point: _Point) -> Addresses:
        """Returns the addresses of a thread's first step."""
        layout, indices = self._layout, [point.indices.get(axis, ZERO) for axis in range(len(nest.extents))]
        if (axis := member_axis(nest)) is not None:
            first = point.start + layout.members.index * layout.lanes
            indices[axis] = first + LANE if layout.lanes > 1 else first
        has_scratch = any(self._args.is_tile_local(access.buffer) for access in nest.accesses)
        return Addresses(self._args, nest, [(indices[row],) * 2 for row in nest.rows if has_scratch], indices)

    def _locate(self, addresses: Addresses, access: BufferAccess, step: _Step) -> tuple[Memory, Expr]:
        args, axis, lanes = self._args, member_axis(addresses.nest), self._layout.lanes
        memory, index = addresses.locate(access, step.shift)
        address = args.tile_local_address(access) if args.is_tile_local(access.buffer) else access.address
        if lanes == 1 or axis is None or is_vector(address, axis, memory.dtype.itemsize, lanes):
            return memory, index
        return memory, index * 1  # Only a sum counts as contiguous.

    def _register(self, nest: Nest, access: BufferAccess, step: _Step, scope: Block) -> tuple[Local, bool]:
        """Returns the variable for an element, and whether it is new. One for this nest only is declared in `scope`."""
        key, is_own = self._key(nest, access), member_stride(nest, access) != 0
        name = (nest, access) if key is None else key, step.number * is_own
        if is_new := name not in self._registers:
            dtype = access.buffer.value.spec.dtype
            self._registers[name] = local = Local(dtype, self._layout.lanes if is_own else 1)
            (scope if key is None else self._declarations).append(Assign(local, Expr("undefined", (), dtype)))
        return self._registers[name], is_new

    def _strip(self, nest: Nest, point: _Point, accs: _Accumulators) -> Block:
        scope, loads, work, addresses = Block(), [], [], self._addresses(nest, point)
        folded_lanes = self._layout.lanes if member_axis(nest) in nest.reduced else 1
        for step in self._steps(nest, point):
            registers = {}
            for access in (access for access in nest.bounded_reads if not access.is_indirect):
                registers[access], is_new = self._register(nest, access, step, scope)
                if is_new:
                    memory, index = self._locate(addresses, access, step)
                    # A member with no step in range may later need what all members share.
                    is_valid = step.is_valid if member_stride(nest, access) else point.is_valid
                    loads.append((is_valid, [Assign(registers[access], memory[index])]))
            new = self._lowered(addresses, registers, step)
            body: Block = [Let(new[term]) for term in nest.terms]  # Every gather precedes every store.
            for sink in (sink for sink in nest.sinks if not sink.reduction):
                body += self._store(addresses, sink, [new[term] for term in sink.terms], step)
                body += self._hold(nest, sink, new[sink.terms[0]], step)
            for acc in accs[step.number]:
                body += acc.add(reduce_lanes(acc.reduction, tuple(new[t] for t in acc.sink.terms), folded_lanes))
            work.append((step.is_valid, body))
        return [*scope, *_guarded(loads), *_guarded(work)]

    def _lowered(self, addresses: Addresses, registers: Mapping[BufferAccess, Local], step: _Step) -> dict[Expr, Expr]:
        def leaf(expr: Expr) -> Expr:
            if expr.op == "position":
                return addresses.linear_index(expr.payload, step.shift)
            if expr.op != "read":
                return self._args.lower_invariant(expr)
            if expr.payload in registers:
                return registers[expr.payload].value
            memory, index = self._locate(addresses, expr.payload, step)
            return memory[index]

        return Rewriter()(addresses.nest.terms, leaf, lower_gather)

    def _hold(self, nest: Nest, sink: Sink, value: Expr, step: _Step) -> Block:
        if self._key(nest, sink.target) not in self._forwarded:
            return []
        return [Assign(self._register(nest, sink.target, step, [])[0], value)]

    def _store(self, addresses: Addresses, sink: Sink, terms: Sequence[Expr], step: _Step) -> Block:
        if _owner(sink.target) not in self._stored[nest := addresses.nest]:
            return []
        memory, index = self._locate(addresses, sink.target, step)
        index = index + terms[1] if sink.target.is_indirect else index
        store = AtomicAdd(memory, index, terms[0].args[1]) if is_atomic(nest) else Store(memory, index, terms[0])
        return [store] if member_axis(nest) is not None else [If(_is_first(self._layout.members.mask), [store])]

    def _finish(self, nest: Nest, point: _Point, accs: _Accumulators) -> Block:
        """Combines the threads' accumulators, and stores the results."""
        layout, keeps, block = self._layout, _keeps_members(nest), Block()
        steps, lanes = (self._steps(nest, point), layout.lanes) if keeps else ([_Step(0, point.is_valid, None)], 1)
        addresses, sharers = self._addresses(nest, point), layout.sharers.mask * layout.reduces_rows(nest)
        pending = [(acc.reduction, acc.result(lanes)) for acc in _distinct(accs)]
        mask = sharers | layout.members.mask * (member_axis(nest) in nest.reduced)
        states = iter(self._exchange.all_reduce(pending, mask, lanes, block))
        partials = self._partials(nest) if layout.reduces_rows(nest) and layout.segments > 1 else {}
        for step in steps:
            stores = Block()
            for acc, state in zip(accs[step.number], states, strict=False):
                for access, member in zip(partials.get(acc.sink, ()), state, strict=False):
                    memory, index = addresses.locate(access, step.shift)
                    size = self._args.int_param(access.buffer.strides[0], addresses)
                    stores.append(Store(memory, (index + self._segment * size) * 1, member))
                stores += [] if partials else self._store(addresses, acc.sink, state[-1:], step)
                block += self._hold(nest, acc.sink, state[-1], step)
            block += _guarded([(step.is_valid & _is_first(sharers | layout.members.mask * (not keeps)), stores)])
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


def _distinct(accs: _Accumulators) -> list[Accumulator]:
    return list(dict.fromkeys(acc for step in accs for acc in step))
