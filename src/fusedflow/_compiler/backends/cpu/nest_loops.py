"""The loops that run one nest on one tile."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusedflow._compiler.backends.addresses import ZERO, Addresses, Corner, Shift
from fusedflow._compiler.backends.cpu.nontemporal import Streams
from fusedflow._compiler.backends.cpu.prefetching import Prefetches
from fusedflow._compiler.backends.cpu.vectors import NO_VECTORS, Vectors
from fusedflow._compiler.backends.folds import Fold, Partials, bank, banking, begin, plain_terms
from fusedflow._compiler.backends.frame import Frame
from fusedflow._compiler.backends.tiles import accumulates
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import SHORT, Access, Nest, Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr, Rewriter, like, select
from fusedflow._ir.statements import (
    LANE,
    Block,
    For,
    If,
    Interleave,
    Let,
    Memory,
    Store,
    gathered,
    new_index,
)

# In registers. On a shorter row, wide steps save less than setting them up and folding them down takes.
_SHORT_ROW = 9


def _whole_steps_end(start: Expr, stop: Expr, lanes: int) -> Expr:
    return stop - ((stop - start) & (lanes - 1))


def _loops(index: Expr, start: Expr, stop: Expr, body: Callable[[int], Block], vectors: Vectors) -> Block:
    """`body(lanes)` in each width of vector in turn, and then under a mask."""
    loops: Block = []
    at = start
    for lanes in vectors.widths:
        end = _whole_steps_end(start, stop, lanes)
        loops.append(For(index, at, end, body(lanes), lanes=lanes))
        at = end
    lanes = vectors.native
    return [
        *loops,
        For(index, at, stop, body(lanes), 1, lanes, is_masked=lanes > 1, is_remainder=lanes in vectors.widths),
    ]


def _neighbours(nest: Nest, axis: int) -> list[list[Sink]]:
    """Its stores, with those together that an unrolled axis makes side by side."""
    groups: list[list[Sink]] = []
    for sink in (sink for sink in nest.sinks if not sink.reduction):
        buffer, (offset, strides), is_indirect = sink.target
        is_short = axis >= 0 and 1 < strides[axis] <= SHORT and not is_indirect and not buffer.is_mutable
        before = Access(buffer, Affine(offset - 1, strides))
        group = next((g for g in groups if is_short and g[-1].target == before and len(g) < strides[axis]), None)
        if group is None:
            groups.append(group := [])
        group.append(sink)
    return groups


class NestLoops:
    def __init__(
        self, frame: Frame, nest: Nest, vectors: Vectors, corner: Corner = (), prefetches: Prefetches | None = None
    ) -> None:
        self._frame, self._nest, self._vectors = frame, nest, vectors
        stored = _neighbours(nest, vectors.axis)
        self._at, self._streams = Addresses(frame, nest, corner), Streams(frame, nest, vectors, stored)
        self._order = vectors.loop_order(nest)
        self._kept = [axis for axis in self._order if axis not in nest.reduced]
        #: Each load stands just inside the last loop that moves it.
        self._loads: dict[int, dict[Expr, None]] = defaultdict(dict)
        self._panels: dict[Access, Store] = {}
        self._folding = [sink for sink in nest.sinks if sink.reduction]
        self._partials = Partials(frame, nest) if accumulates(nest) else None
        #: What a chunk does before its first tile, and what is done after the last chunk.
        self.opening: Block = []
        self.closing: Block = []

        # Past the last row, a jammed copy repeats that row, and its result is dropped.
        self._shifts: list[Shift] = [None]
        for copy in range(1, vectors.jam):
            left = self._at.bounds[vectors.reuse_axis][1] - self._at.indices[vectors.reuse_axis]
            self._shifts.append((vectors.reuse_axis, at_most(left - 1, copy)))
        rewriter = Rewriter()
        leaves: dict[tuple[Access, Shift], Expr] = {}
        self._copies = [
            rewriter(nest.terms, functools.partial(self._leaf, shift=shift, known=leaves), gathered)
            for shift in self._shifts
        ]
        self._stores: Block = list(map(self._store, stored))
        self._stores += prefetches.of(nest, self._at) if prefetches else []
        if self._partials:
            self._combine(self._partials)
        self.statements = [*self._loaded(-1), *self._kept_loops(self._kept, 1)]

    def _leaf(self, leaf: Expr, shift: Shift, known: dict[tuple[Access, Shift], Expr]) -> Expr:
        if leaf.op == "position":
            return self._at.position(leaf.payload, shift)
        if leaf.op != "read":
            return self._frame.fixed(leaf)
        access, strides = leaf.payload, leaf.payload.address.strides
        key = access, shift if shift and strides[shift[0]] else None
        if key not in known:
            memory, index = self._panel(access) if access in self._vectors.packed else self._at.of(access, shift)
            known[key] = memory[index]
            if not access.is_indirect:
                self._loads[[-1, *(axis for axis in self._order if strides[axis])][-1]][known[key]] = None
        return known[key]

    def _loaded(self, axis: int) -> Block:
        return [Let(load) for load in self._loads[axis]]

    def _store(self, sinks: Sequence[Sink]) -> Store | Interleave:
        (memory, index), new, sink = self._at.of(sinks[0].target), self._copies[0], sinks[0]
        streams = self._streams.condition(sink.target)
        if len(sinks) > 1:
            return Interleave(memory, index, [new[member.terms[0]] for member in sinks], streams)
        if sink.target.is_indirect:
            return Store(memory, index + new[sink.terms[1]], new[sink.terms[0]])
        return Store(memory, index, new[sink.terms[0]], streams)

    # Panels

    def _panel(self, access: Access) -> tuple[Memory, Expr]:
        if access not in self._panels:
            (folded,), lanes = self._nest.reduced, self._vectors.lanes
            index, size = self._at.indices[folded] - self._at.bounds[folded][0], self._frame.span(self._nest, folded)
            if folded != self._vectors.axis:
                index, size = index * lanes + LANE, size * lanes
            memory, place = self._at.of(access)
            self._panels[access] = Store(self._frame.thread_scratch(memory.dtype, size), index, memory[place])
        return self._panels[access].memory, self._panels[access].index

    def _packing(self) -> Block:
        folded = self._order[-1]
        return [For(self._at.indices[folded], *self._at.bounds[folded], [*self._panels.values()])] * bool(self._panels)

    # Loops

    def _kept_loops(self, axes: Sequence[int], lanes: int) -> Block:
        if not axes:
            return self._folded_loops(lanes) if self._folding else self._stores
        (axis, *inner), vectors = axes, self._vectors
        index, (start, stop) = self._at.indices[axis], self._at.bounds[axis]

        @functools.cache
        def body(lanes: int) -> Block:
            return [*self._loaded(axis), *self._kept_loops(inner, lanes)]

        if axis == vectors.axis and self._streams.lead:
            return self._peeled_loops(self._streams.lead, body(1))
        if axis == vectors.axis:
            return _loops(index, start, stop, body if self._folding else lambda _: body(1), vectors)
        if axis == vectors.reuse_axis:
            return [*self._packing(), For(index, start, stop, body(lanes), vectors.jam)]
        return [For(index, start, stop, body(lanes))]

    def _peeled_loops(self, target: Access, body: Block) -> Block:
        """A row in two parts, of which the second is aligned for `target`. Unless it peels, the first is skipped."""
        axis, part = self._vectors.axis, new_index()
        index, (start, stop) = self._at.indices[axis], self._at.bounds[axis]
        first = Addresses(self._frame, self._nest, indices=[start if at is index else at for at in self._at.indices])
        peels = self._frame.flag(self._streams.peels)
        cut = select(peels, at_most(start + self._streams.to_alignment(first.of(target)[1]), stop), start)
        is_second = part > 0
        bounds = select(is_second, cut, start), select(is_second, stop, cut)
        return [For(part, select(peels, ZERO, 1), like(2, ZERO), _loops(index, *bounds, lambda _: body, self._vectors))]

    def _folded_loops(self, lanes: int) -> Block:
        *outer, axis = self._order[len(self._kept) :]
        if axis == self._vectors.axis:
            folds = [Fold(sink, self._vectors.native) for sink in self._folding]
            body = self._across_lanes(axis, folds, is_repeated=bool(outer))
        else:
            folds = [Fold(sink, lanes) for _ in self._copies for sink in self._folding]
            loop = For(self._at.indices[axis], *self._at.bounds[axis], self._step(axis, folds))
            body = [banking(loop, folds, is_repeated=bool(outer))]
        for axis in reversed(outer):
            body = [For(self._at.indices[axis], *self._at.bounds[axis], [*self._loaded(axis), *body])]
        results = iter([fold.result(lanes) for fold in folds])
        for copy, shift in enumerate(self._shifts):
            delivery = self._deliver([next(results) for _ in self._folding], shift)
            body += [If(shift[1].eq(copy), delivery)] if shift else delivery
        return [*begin(folds), *body]

    def _step(self, axis: int, folds: Sequence[Fold]) -> Block:
        body = [*self._loaded(axis), *self._stores]
        for place, fold in enumerate(folds):
            new = self._copies[place // len(self._folding)]
            in_order = len(self._nest.reduced) == 1 and fold.sink.terms[-1].op == "position"
            body += fold.add(tuple(new[term] for term in fold.sink.terms), in_order)
        return body

    def _across_lanes(self, axis: int, folds: Sequence[Fold], is_repeated: bool) -> Block:
        """Each block of wide steps is folded down to one register, so a short row pays for no more than that."""
        index, (start, stop), lanes = self._at.indices[axis], self._at.bounds[axis], self._vectors.lanes
        if not self._vectors.widths:
            loop = For(index, start, stop, self._step(axis, folds), lanes=lanes, is_masked=True)
            return [banking(loop, folds, is_repeated)]
        wide = [Fold(fold.sink, lanes, banks=False) for fold in folds]
        block, length, whole = new_index(), plain_terms(folds) * lanes, _whole_steps_end(start, stop, lanes)
        if len(self._vectors.widths) > 1:
            whole = select(stop - start < _SHORT_ROW * self._vectors.native, start, whole)
        narrow = self._step(axis, folds)
        blocks = [
            *([If(block > start, banks)] if (banks := bank(folds)) else []),
            *begin(wide),
            For(index, block, at_most(block + length, whole), self._step(axis, wide), lanes=lanes),
            *(s for fold, part in zip(folds, wide, strict=True) for s in fold.add(part.result(fold.lanes))),
        ]
        return [
            *(bank(folds) if is_repeated else []),
            For(block, start, whole, blocks, length),
            *_loops(index, whole, stop, lambda _: narrow, replace(self._vectors, widths=self._vectors.widths[1:])),
        ]

    # Results

    def _deliver(self, results: Sequence[State], shift: Shift) -> Block:
        if not self._partials:
            pairs = zip(self._folding, results, strict=True)
            return [Store(*self._at.of(sink.target, shift), state[-1]) for sink, state in pairs]
        return [s for number, state in enumerate(results) for s in self._partials.add(number, state, self._at, shift)]

    def _combine(self, partials: Partials) -> None:
        frame, kept = self._frame, sorted(self._kept)
        # These loops run seldom, so one masked register at a time will do.
        lanes = (self._vectors if kept else NO_VECTORS).native
        at, chunk = Addresses(frame, self._nest), new_index()
        folds = [Fold(sink, lanes) for sink in self._folding]
        adding = [s for fold, state in zip(folds, partials.states(chunk, at), strict=True) for s in fold.add(state)]
        self.opening = [partials.opening()]
        self.closing = [
            *begin(folds),
            banking(For(chunk, ZERO, frame.integer(frame.tiles.chunks), adding), folds),
            *(Store(*at.of(fold.sink.target), fold.result(lanes)[-1]) for fold in folds),
        ]
        for axis in reversed(kept):
            pace = lanes if axis == kept[-1] else 1
            self.closing = [For(at.indices[axis], *at.bounds[axis], self.closing, lanes=pace, is_masked=pace > 1)]
