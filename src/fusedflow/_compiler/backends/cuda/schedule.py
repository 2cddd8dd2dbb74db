"""From a kernel to the statement tree that one GPU thread runs.

A block takes a tile, and its threads run each nest on it together. Blocks cannot wait for one another, so what comes
before and after the tiles is a *phase* of its own, and a launch says which phases it runs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO, Addresses, corner_of
from fusedflow._compiler.backends.cuda.teams import CHUNK, CHUNKS, EXCHANGE_WORDS, SHARED, THREAD, THREADS, Range, Teams
from fusedflow._compiler.backends.cuda.tiling import choose_tiles, is_atomic, piece_length
from fusedflow._compiler.backends.folds import Partials
from fusedflow._compiler.backends.frame import BLOCK, Frame
from fusedflow._compiler.backends.tiles import accumulates
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Access, Nest, Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr, Rewriter, select
from fusedflow._ir.statements import AtomicAdd, Barrier, Block, For, If, Let, Store, argument, gathered, new_index

#: The widest access, in bytes.
VECTOR_BYTES = 16
# Every lane is a copy of the source, and Numba is slow on long source.
_MOST_LANES, _LONGEST_STEP = 4, 1000
# A block may have this much shared memory without asking for more.
_SHARED_BYTES = 48 * 1024


class Launch(NamedTuple):
    first_phase: int
    last_phase: int
    blocks: int


class Schedule:
    def __init__(self, kernel: Kernel, threads: int) -> None:
        if not kernel.rows:
            kernel = replace(kernel, before=kernel.before + kernel.body, body=(), tile_scratch=frozenset())
        self.threads, self.frame = threads, Frame(kernel, choose_tiles(kernel, threads))
        frame, exchange = self.frame, 8 * EXCHANGE_WORDS * threads * any(nest.reduced for nest in kernel.nests)
        is_near = frame.flag(False)
        near, far = SHARED + frame.integer(exchange), argument("scratch") + frame.after_shared(CHUNK)
        frame.thread_home = BLOCK, select(is_near, near, far)
        self.statements: Block = []
        self.launches: list[Launch] = []
        self._opening: Block = []
        self._accumulating: list[tuple[Nest, Partials]] = []

        for nest in kernel.before:
            self._untiled(nest)
        if kernel.body:
            self._tiled(kernel)
        for nest, partials in self._accumulating:
            self._closing(nest, partials)
        for nest in kernel.after:
            self._untiled(nest)

        fits = exchange + frame.thread_bytes + VECTOR_BYTES <= _SHARED_BYTES
        frame.settle(is_near, fits)
        self.shared_bytes = exchange + frame.thread_bytes * fits + VECTOR_BYTES
        self.scratch_bytes = frame.shared_bytes + (0 if fits else frame.thread_bytes * frame.tiles.chunks)

    def _phase(self, statements: Block, blocks: int) -> None:
        number = len(self.statements)
        self.statements.append(If((argument("first_phase") <= number) & (argument("last_phase") >= number), statements))
        if blocks == 1 and self.launches and self.launches[-1].blocks == 1:
            self.launches[-1] = self.launches[-1]._replace(last_phase=number)
        else:
            self.launches.append(Launch(number, number, blocks))

    def _tiled(self, kernel: Kernel) -> None:
        frame, tile = self.frame, new_index()
        corner = corner_of(frame, tile)
        ranges = [Range(*bounds, span) for bounds, span in zip(corner, frame.tiles.tile, strict=True)]
        body: Block = [Let(bound) for bounds in corner for bound in bounds]
        for nest in kernel.body:
            body += self._nest(nest, dict(zip(nest.rows, ranges, strict=True)))
        tiles = For(tile, CHUNK, frame.integer(math.prod(frame.tiles.counts)), body, CHUNKS)
        self._phase([*self._opening, tiles], frame.tiles.chunks)

    def _in_pieces(self, nest: Nest, axes: Sequence[int], points: int) -> tuple[dict[int, Range], For, int]:
        """Blocks share the first of `axes`. It gives a block's range, the loop for its work, and the blocks."""
        piece, integer, extent = new_index(), self.frame.integer, nest.extents[axes[0]] if axes else 1
        length = min(piece_length(points, extent, self.threads), extent)
        step, count = integer(length), -(-extent // length)
        ranges = {axis: Range(piece * step, at_most(piece * step + step, integer(extent)), length) for axis in axes[:1]}
        return ranges, For(piece, CHUNK, integer(count), (), CHUNKS), count

    def _untiled(self, nest: Nest) -> None:
        outer, inner = _axes(nest)
        ranges, loop, blocks = self._in_pieces(nest, outer if nest.reduced or _is_serial(nest) else inner, nest.points)
        self._phase([replace(loop, body=self._nest(nest, ranges))], blocks)

    def _ranges(self, nest: Nest, given: Mapping[int, Range]) -> list[Range]:
        return [given.get(axis) or Range(ZERO, self.frame.integer(n), n) for axis, n in enumerate(nest.extents)]

    def _nest(self, nest: Nest, given: Mapping[int, Range]) -> Block:
        frame, ranges, (outer, inner) = self.frame, self._ranges(nest, given), _axes(nest)
        teams = Teams(
            frame,
            self.threads,
            *([ranges[axis] for axis in axes] for axes in (outer, inner)),
            members_adjoin=len(nest.extents) - 1 not in outer,
            is_serial=_is_serial(nest),
        )
        indices = dict(zip([*outer, *inner], [*teams.outer_indices, *teams.inner_indices], strict=True))
        at = Addresses(frame, nest, [ranges[axis][:2] for axis in nest.rows], [indices[a] for a in sorted(indices)])
        invariants: Block = []
        loads: Block = []

        def leaf(expr: Expr) -> Expr:
            if expr.op != "read":
                return at.position(expr.payload) if expr.op == "position" else frame.fixed(expr)
            memory, index = at.of(access := expr.payload)
            load = memory[index]
            if not access.is_indirect:
                moves = not inner or any(access.address.strides[axis] for axis in inner)
                (loads if moves else invariants).append(Let(load))
            return load

        new = Rewriter()(nest.terms, leaf, gathered)

        def store(sink: Sink) -> Store | AtomicAdd:
            (memory, index), value = at.of(sink.target), new[sink.terms[0]]
            index = index + new[sink.terms[1]] if sink.target.is_indirect else index
            return AtomicAdd(memory, index, value.args[1]) if is_atomic(nest) else Store(memory, index, value)

        folding = [sink for sink in nest.sinks if sink.reduction]
        partials = Partials(frame, nest) if accumulates(nest) else None
        if partials:
            self._accumulating.append((nest, partials))
            self._opening += [partials.opening(THREAD, THREADS), Barrier()]

        def deliver(number: int, state: State) -> Block:
            return partials.add(number, state, at) if partials else [Store(*at.of(folding[number].target), state[-1])]

        body = [*loads, *(store(sink) for sink in nest.sinks if not sink.reduction)]
        terms = [(sink, tuple(new[term] for term in sink.terms)) for sink in folding]
        return teams.run(invariants, body, terms, deliver, *self._vectors(nest, ranges, inner))

    def _vectors(self, nest: Nest, ranges: Sequence[Range], inner: Sequence[int]) -> tuple[int, Expr | None]:
        """The lanes that the nest could use, and whether this launch lets it."""
        widest = max(access.buffer.value.spec.dtype.itemsize for access in nest.accesses)
        lanes, axis = min(VECTOR_BYTES // widest, _MOST_LANES), len(nest.extents) - 1
        is_regular = axis in inner and all(
            not a.is_indirect and a.address.strides[axis] in (0, 1) for a in nest.accesses
        )
        if not is_regular or lanes * nest.cost > _LONGEST_STEP:
            return 1, None

        def distances(access: Access) -> Sequence[int]:
            offset, strides = self.frame.within_tile(access) if self.frame.is_in_tile(access.buffer) else access.address
            return (offset, *strides[:-1]) if strides[-1] else ()

        lengths = [ranges[axis].span] * (ranges[axis].span < nest.extents[axis]) + [nest.extents[axis]] * (
            len(inner) > 1
        )
        multiples = [*lengths, *(distance for access in nest.accesses for distance in distances(access))]
        return lanes, argument("is_aligned").ne(0) & self.frame.flag(not any(n % lanes for n in multiples))

    def _closing(self, nest: Nest, partials: Partials) -> None:
        """Combines the chunks' partial results."""
        frame, kept, chunks = self.frame, _axes(nest)[0], self.frame.tiles.chunks
        given, loop, blocks = self._in_pieces(nest, kept, partials.size * chunks)
        ranges = self._ranges(nest, given)
        all_chunks = Range(ZERO, frame.integer(chunks), chunks)
        teams = Teams(frame, self.threads, [ranges[axis] for axis in kept], [all_chunks], members_adjoin=not kept)
        indices = dict(zip(kept, teams.outer_indices, strict=True))
        at = Addresses(frame, nest, (), [indices.get(a, ZERO) for a in range(len(nest.extents))])
        terms = list(zip(partials.sinks, partials.states(teams.inner_indices[0], at), strict=True))
        body = teams.run([], [], terms, lambda number, state: [Store(*at.of(partials.sinks[number].target), state[-1])])
        self._phase([replace(loop, body=body)], blocks)


def _is_serial(nest: Nest) -> bool:
    return nest.is_ordered and not is_atomic(nest)


def _axes(nest: Nest) -> tuple[list[int], list[int]]:
    """The outer axes, and the inner ones. Where order matters, one thread makes all the writes to a place."""
    axes = range(len(nest.extents))
    if not nest.reduced and not _is_serial(nest):
        return [], list(axes)
    strides = next(sink for sink in nest.sinks if sink.reduction or not nest.reduced).target.address.strides
    return [axis for axis in axes if strides[axis]], [axis for axis in axes if not strides[axis]]
