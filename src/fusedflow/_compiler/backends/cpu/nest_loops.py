"""Generates the loops that run one nest on one tile."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO, Addresses, Shift, TileBounds
from fusedflow._compiler.backends.cpu.interiors import interior_of
from fusedflow._compiler.backends.cpu.interleaving import fields_of, store_groups
from fusedflow._compiler.backends.cpu.nontemporal import NontemporalStores
from fusedflow._compiler.backends.cpu.panels import Panels
from fusedflow._compiler.backends.cpu.partial_results import PartialResults
from fusedflow._compiler.backends.cpu.prefetching import Prefetches
from fusedflow._compiler.backends.cpu.running_totals import running_total_loops
from fusedflow._compiler.backends.cpu.transposing import transposing_loops
from fusedflow._compiler.backends.cpu.vectorization import (
    SCALAR,
    Vectorization,
    adds_long_rows,
    unrolls_rows,
)
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.reductions import (
    Accumulator,
    flush,
    initialize,
    steps_per_flush,
    with_flushes,
)
from fusedflow._compiler.backends.tiles import reduces_across_tiles
from fusedflow._compiler.fusion.nests import SHORT, BufferAccess, Nest, Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import Expr, Rewriter, as_expr, select
from fusedflow._ir.statements import (
    Block,
    For,
    If,
    InterleavedStore,
    Let,
    Memory,
    Store,
    lower_gather,
    new_index,
)

# On a row shorter than this many registers, a wide loop saves less than it costs to set up and reduce its accumulators.
_SHORT_ROW = 9


def _whole_vectors_end(start: Expr, stop: Expr, lanes: int) -> Expr:
    """Returns where the last whole vector in the range ends. `lanes` is a power of two."""
    return stop - ((stop - start) & (lanes - 1))


def _vector_loops(
    index: Expr, start: Expr, stop: Expr, body: Callable[[int], Block], vectors: Vectorization, steps_back: bool = False
) -> Block:
    """Returns a loop of `body(lanes)` for each vector width, widest first, and a masked loop for the remainder.

    If it `steps_back`, the last vector instead overlaps the one before it, since masks are slow on some processors.
    """
    lanes, done = vectors.register_lanes, start

    def once(first: Expr) -> For:
        return For(index, first, first + lanes, body(lanes), 1, lanes, is_remainder=True)

    if vectors.unrolled:
        *firsts, done = (as_expr(lanes * place, ZERO) for place in range(vectors.unrolled))
        masked = For(index, done, stop, body(lanes), 1, lanes, is_masked=True, is_remainder=True)
        return [*map(once, firsts), once(stop - lanes) if steps_back else masked]
    loops: Block = []
    for width in vectors.widths:
        end = _whole_vectors_end(start, stop, width)
        loops.append(For(index, done, end, body(width), lanes=width))
        done = end
    if steps_back:
        return [*loops, For(piece := new_index(), done, stop, [once(at_most(piece, stop - lanes))], lanes)]
    last = For(index, done, stop, body(lanes), 1, lanes, is_masked=lanes > 1, is_remainder=lanes in vectors.widths)
    return [*loops, last]


def _is_idempotent(nest: Nest) -> bool:
    return not any(sink.target.buffer.is_mutable for sink in nest.sinks)


class NestLoops(NamedTuple):
    #: Runs the nest on one tile.
    statements: Block
    #: Resets a chunk's partial results, before its first tile.
    prologue: Block
    #: Combines the partial results, after the last chunk.
    epilogue: Block


def schedule_nest(
    args: KernelArgs,
    nest: Nest,
    vectors: Vectorization,
    tile_bounds: TileBounds = (),
    prefetches: Prefetches | None = None,
) -> NestLoops:
    """Generates the loops of `nest` over one tile, or over all of its points if no bounds are given."""
    if nest.transposes:
        return NestLoops(transposing_loops(args, nest, tile_bounds), [], [])
    if nest.carried is not None and vectors.axis < 0:
        return NestLoops(running_total_loops(args, nest, nest.carried, tile_bounds), [], [])
    addresses, axis = Addresses(args, nest, tile_bounds, order=vectors.loop_order(nest)), vectors.axis
    if axis < 0:
        return _NestScheduler(args, nest, vectors, addresses).build(prefetches)
    length = nest.extents[axis] * (axis not in nest.rows or vectors.unrolled > 0)
    if vectors.unrolled or vectors.packed or (interior := interior_of(nest, axis)) is None:
        return _NestScheduler(args, nest, vectors, addresses, length).build(prefetches)
    # Vectors take the interior of each row, and scalar code then takes the few elements at its two ends.
    (start, stop), side, margins = addresses.bounds[axis], new_index(), Addresses(args, nest, tile_bounds)
    first, last = (at_most(at_least(args.int_param(cut), start), stop) for cut in (interior.start, interior.stop))
    addresses.bounds[axis] = first, last
    margins.bounds[axis] = select(side > 0, last, start), select(side > 0, stop, first)
    inside = (
        _NestScheduler(args, interior.nest, vectors, addresses, min(length, interior.stop) - interior.start)
        .build(prefetches)
        .statements
    )
    outside = _NestScheduler(args, nest, SCALAR, margins).build(None).statements
    return NestLoops([*inside, For(side, ZERO, as_expr(2, ZERO), outside)], [], [])


class _NestScheduler:
    def __init__(
        self, args: KernelArgs, nest: Nest, vectors: Vectorization, addresses: Addresses, shortest: int = 0
    ) -> None:
        """`shortest` is the least length that a row along the vector axis can have in a tile."""
        self._args, self._nest, self._vectors, self._shortest = args, nest, vectors, shortest
        self._store_groups = store_groups(nest, vectors.axis)
        loaded = (read for read in nest.reads if read not in vectors.packed and vectors.axis >= 0)
        self._fields = fields_of(loaded, vectors.axis, vectors.register_lanes)
        self._addresses = addresses
        self._nontemporal = NontemporalStores(args, nest, vectors, self._store_groups)
        self._order = vectors.loop_order(nest)
        self._kept = [axis for axis in self._order if axis not in nest.reduced]
        self._reductions = [sink for sink in nest.sinks if sink.reduction]
        self._partials = PartialResults.allocate(args, nest) if reduces_across_tiles(nest) else None
        #: If each tile adds only a few rows to the partial results, the tile's number along those rows.
        self._turn: Expr | None = None
        if adds_long_rows(nest, vectors.axis) and args.tile_extent(nest, 0) == SHORT:
            self._turn = addresses.bounds[0][0] / SHORT
        is_whole = vectors.unrolled > 0 and shortest % vectors.register_lanes == 0
        is_repeatable = is_whole or (not self._partials and not vectors.block and _is_idempotent(nest))
        self._steps_back = shortest >= vectors.register_lanes > 1 and is_repeatable
        #: Each load is hoisted to the innermost loop whose index it uses. Axis -1 is outside all loops.
        self._loads: dict[int, dict[Expr, None]] = defaultdict(dict)
        self._panels = Panels(args, vectors, addresses)
        #: The row offset and the lowered terms of each copy of the body that unroll-and-jam makes.
        self._shifts: list[Shift] = [None]
        self._copies: list[Mapping[Expr, Expr]] = []
        self._stores: Block = []
        #: The loop over the blocks of a long sum, which has no body yet.
        self._blocks: For | None = None
        if vectors.block:
            (start, stop), first = addresses.bounds[nest.reduced[0]], new_index()
            addresses.bounds[nest.reduced[0]] = first, at_most(first + vectors.block, stop)
            self._blocks = For(first, start, stop, [], vectors.block)

    def build(self, prefetches: Prefetches | None) -> NestLoops:
        self._unroll_and_jam()
        self._stores += map(self._store, self._store_groups)
        if prefetches:
            self._stores += prefetches.statements(self._addresses)
        lanes = (self._vectors if self._kept else SCALAR).register_lanes
        prologue: Block = (
            [replace(self._partials.initialize(), lanes=lanes, is_masked=lanes > 1)] if self._partials else []
        )
        epilogue = self._combine_partials(self._partials, lanes) if self._partials else []
        loops = self._kept_loops(self._kept, 1)
        loops = [replace(self._blocks, body=loops)] if self._blocks else loops
        return NestLoops([*self._hoisted_loads(-1), *loops], prologue, epilogue)

    def _unroll_and_jam(self) -> None:
        """Lowers the terms once per jammed row. A copy past the last row repeats it, and its result is dropped."""
        axis = self._vectors.reuse_axis
        for copy in range(1, self._vectors.jam):
            left = self._addresses.bounds[axis][1] - self._addresses.indices[axis]
            self._shifts.append((axis, at_most(left - 1, copy)))
        rewriter = Rewriter()
        leaves: dict[tuple[BufferAccess, Shift], Expr] = {}
        for shift in self._shifts:
            lower = functools.partial(self._lower_leaf, shift=shift, known=leaves)
            self._copies.append(rewriter(self._nest.terms, lower, lower_gather))

    def _lower_leaf(self, leaf: Expr, shift: Shift, known: dict[tuple[BufferAccess, Shift], Expr]) -> Expr:
        if leaf.op == "position":
            return self._addresses.linear_index(leaf.payload, shift)
        if leaf.op != "read":
            return self._args.lower_invariant(leaf)
        access, strides = leaf.payload, leaf.payload.address.strides
        key = access, shift if shift and strides[shift[0]] else None
        if key not in known:
            known[key] = self._load(access, shift)
            if not access.is_indirect:
                self._loads[[-1, *(axis for axis in self._order if strides[axis])][-1]][known[key]] = None
        return known[key]

    def _load(self, access: BufferAccess, shift: Shift) -> Expr:
        if field := self._fields.get(access):
            memory, index = self._addresses.locate(field.first, shift)
            return Expr("field", (memory[index],), memory.dtype, (field.place, field.last))
        is_packed = access in self._vectors.packed
        memory, index = self._panels.locate(access) if is_packed else self._addresses.locate(access, shift)
        return memory[index]

    def _hoisted_loads(self, axis: int) -> Block:
        return [Let(load) for load in self._loads[axis]]

    def _store(self, sinks: Sequence[Sink]) -> Store | InterleavedStore:
        (memory, index), new, sink = self._addresses.locate(sinks[0].target), self._copies[0], sinks[0]
        nontemporal = self._nontemporal.condition(sink.target)
        if len(sinks) > 1:
            return InterleavedStore(memory, index, [new[member.terms[0]] for member in sinks], nontemporal)
        if sink.target.is_indirect:
            return Store(memory, index + new[sink.terms[1]], new[sink.terms[0]])
        return Store(memory, index, new[sink.terms[0]], nontemporal)

    # Loops

    def _scalar_loop(self, axis: int, body: Block) -> For:
        return For(self._addresses.indices[axis], *self._addresses.bounds[axis], body)

    def _kept_loops(self, axes: Sequence[int], lanes: int) -> Block:
        """Returns the loops over `axes`, which are not reduced, with the reduction loops or the stores inside them."""
        if not axes:
            return self._reduction_loops(lanes) if self._reductions else self._stores
        (axis, *inner), vectors = axes, self._vectors
        index, (start, stop) = self._addresses.indices[axis], self._addresses.bounds[axis]

        @functools.cache
        def body(lanes: int) -> Block:
            return [*self._hoisted_loads(axis), *self._kept_loops(inner, lanes)]

        if axis == vectors.axis and self._nontemporal.peel_target:
            return self._peeled_loops(self._nontemporal.peel_target, body(1))
        is_product = axis == vectors.axis and vectors.jam > 1
        if is_product and vectors.widths and self._shortest and not self._shortest % vectors.lanes:
            # A matrix product's remainder would double its code, and most have widths that leave none.
            return [For(index, start, stop, body(vectors.lanes), lanes=vectors.lanes)]
        if axis == vectors.axis:
            each = body if self._reductions else lambda _: body(1)
            return _vector_loops(index, start, stop, each, vectors, self._steps_back)
        if axis == vectors.reuse_axis:
            return [*self._panels.packing(lanes), For(index, start, stop, body(lanes), vectors.jam)]
        return [For(index, start, stop, body(lanes))]

    def _peeled_loops(self, target: BufferAccess, body: Block) -> Block:
        """Splits a row into a peeled head, which may be skipped, and a remainder that is aligned for `target`."""
        axis, part = self._vectors.axis, new_index()
        index, (start, stop) = self._addresses.indices[axis], self._addresses.bounds[axis]
        first = Addresses(self._args, self._nest, indices=[start if i is index else i for i in self._addresses.indices])
        peels = self._args.bool_param(self._nontemporal.peels)
        cut = select(peels, at_most(start + self._nontemporal.to_alignment(first.locate(target)[1]), stop), start)
        is_second = part > 0
        bounds = select(is_second, cut, start), select(is_second, stop, cut)
        loops = _vector_loops(index, *bounds, lambda _: body, self._vectors)
        return [For(part, select(peels, ZERO, 1), as_expr(2, ZERO), loops)]

    def _reduction_loops(self, lanes: int) -> Block:
        *outer, axis = self._order[len(self._kept) :]
        if axis == self._vectors.axis:
            steps, vectors = steps_per_flush(self._reductions), self._vectors
            is_long = not vectors.unrolled and self._may_exceed(axis, steps * vectors.lanes)
            sinks = self._reductions * vectors.jam
            accs = [Accumulator(sink, vectors.register_lanes, bool(outer) or is_long) for sink in sinks]
            body = self._vector_reduction(axis, accs, is_repeated=bool(outer))
            if outer and vectors.unrolled:
                loop = self._scalar_loop(outer[-1], [*self._hoisted_loads(outer.pop()), *body])
                body = [with_flushes(loop, accs, bool(outer), vectors.unrolled)]
        else:
            is_long = self._nest.extents[axis] > (steps_per_flush(self._reductions) if self._vectors.jam > 1 else SHORT)
            compensate = not self._blocks and self._turn is None and (bool(outer) or is_long or len(self._kept) < 2)
            accs = [Accumulator(sink, lanes, compensate) for _ in self._copies for sink in self._reductions]
            loop = self._scalar_loop(axis, self._reduction_body(axis, accs))
            body = [with_flushes(loop, accs, is_repeated=bool(outer))]
            has_few_rows = self._turn is not None or self._vectors.blocks_rows
            if has_few_rows and lanes == self._vectors.lanes and unrolls_rows(self._nest, self._vectors):
                firsts, is_full = [loop.start + row for row in range(SHORT)], (loop.stop - loop.start).eq(SHORT)
                rows: Block = [replace(loop, start=first, stop=first + 1, is_remainder=True) for first in firsts]
                body = [If(is_full, rows), If(~is_full, body)]
        for axis in reversed(outer):
            body = [self._scalar_loop(axis, [*self._hoisted_loads(axis), *body])]
        results = iter([acc.result(lanes) for acc in accs])
        for copy, shift in enumerate(self._shifts):
            writes = self._write_results([next(results) for _ in self._reductions], shift)
            body += [If(shift[1].eq(copy), writes)] if shift else writes
        return [*initialize(accs), *body]

    def _may_exceed(self, axis: int, length: int) -> bool:
        """The first axis and the tiled ones count as long, so that a new number of rows needs no new code."""
        return not axis or axis in self._nest.rows or self._nest.extents[axis] > length

    def _reduction_body(self, axis: int, accs: Sequence[Accumulator]) -> Block:
        """Returns the body of the innermost reduction loop."""
        body = [*self._hoisted_loads(axis), *self._stores]
        for place, acc in enumerate(accs):
            new = self._copies[place // len(self._reductions)]
            in_order = len(self._nest.reduced) == 1 and acc.sink.terms[-1].op == "position"
            body += acc.add(tuple(new[term] for term in acc.sink.terms), in_order)
        return body

    def _vector_reduction(self, axis: int, accs: Sequence[Accumulator], is_repeated: bool) -> Block:
        """Reduces along the vector axis with several accumulators, and combines them after each block.

        Short rows skip the wide loop.
        """
        index, (start, stop), lanes = self._addresses.indices[axis], self._addresses.bounds[axis], self._vectors.lanes
        if self._vectors.unrolled:
            is_whole = not self._nest.extents[axis] % self._vectors.register_lanes
            return _vector_loops(
                index, start, stop, lambda _: self._reduction_body(axis, accs), self._vectors, is_whole
            )
        if not self._vectors.widths:
            loop = For(index, start, stop, self._reduction_body(axis, accs), lanes=lanes, is_masked=True)
            return [with_flushes(loop, accs, is_repeated)]
        wide = [Accumulator(acc.sink, lanes, compensate=False) for acc in accs]
        block, length, whole = (
            new_index(),
            steps_per_flush(self._reductions) * lanes,
            _whole_vectors_end(start, stop, lanes),
        )
        if len(self._vectors.widths) > 1:
            whole = select(stop - start < _SHORT_ROW * self._vectors.register_lanes, start, whole)
        narrow = self._reduction_body(axis, accs)
        is_blocked = is_repeated or self._may_exceed(axis, length)
        first, last = (block, at_most(block + length, whole)) if is_blocked else (start, whole)
        blocks = [
            *([If(block > start, flushes)] if (flushes := flush(accs)) else []),
            *initialize(wide),
            For(index, first, last, self._reduction_body(axis, wide), lanes=lanes),
            *(s for acc, part in zip(accs, wide, strict=True) for s in acc.add(part.result(acc.lanes))),
        ]
        return [
            *(flush(accs) if is_repeated else []),
            For(block, start, whole, blocks, length) if is_blocked else If(whole > start, blocks),
            *_vector_loops(
                index, whole, stop, lambda _: narrow, replace(self._vectors, widths=self._vectors.widths[1:])
            ),
        ]

    # Results

    def _write_results(self, results: Sequence[State], shift: Shift) -> Block:
        """Writes finished reductions to their targets, or accumulates them into the chunk's partial results."""
        if not self._partials:
            pairs = zip(self._reductions, results, strict=True)
            return [self._result_store(*self._addresses.locate(sink.target, shift), state[-1]) for sink, state in pairs]
        add = functools.partial(self._partials.add, addresses=self._addresses, shift=shift, turn=self._turn)
        return [s for number, state in enumerate(results) for s in add(number, state)]

    def _result_store(self, memory: Memory, index: Expr, result: Expr) -> Store:
        if self._blocks:
            result = select(self._blocks.index > self._blocks.start, memory[index] + result, result)
        return Store(memory, index, result)

    def _combine_partials(self, partials: PartialResults, lanes: int) -> Block:
        """Returns the loops that reduce the partial results of all chunks into the targets."""
        args, kept = self._args, sorted(self._kept)
        # These loops run once per call, so a single masked loop is fast enough.
        addresses, chunk = Addresses(args, self._nest), new_index()
        accs = [Accumulator(sink, lanes) for sink in self._reductions]
        updates = [
            s for acc, state in zip(accs, partials.states(chunk, addresses), strict=True) for s in acc.add(state)
        ]
        body: Block = [
            *initialize(accs),
            with_flushes(For(chunk, ZERO, args.int_param(args.tiles.chunks), updates), accs),
            *(Store(*addresses.locate(acc.sink.target), acc.result(lanes)[-1]) for acc in accs),
        ]
        for axis in reversed(kept):
            width = lanes if axis == kept[-1] else 1
            body = [For(addresses.indices[axis], *addresses.bounds[axis], body, lanes=width, is_masked=width > 1)]
        return body
