"""Schedules a kernel for a GPU: builds the statement tree that one thread runs.

A thread block takes a tile, and its threads run each nest on it together. Blocks cannot synchronise with one another,
so the work before and after the tiles forms separate *phases*, and each launch runs a range of phases.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO, Addresses, bounds_of_tile
from fusedflow._compiler.backends.cuda.grids import schedule_grid
from fusedflow._compiler.backends.cuda.thread_groups import (
    CHUNK,
    CHUNKS,
    EXCHANGE_WORDS,
    SHARED,
    THREAD,
    THREADS,
    AxisBounds,
    ThreadGroups,
)
from fusedflow._compiler.backends.cuda.tiling import choose_tiles, is_atomic, piece_length
from fusedflow._compiler.backends.kernel_args import BLOCK_LOCAL, KernelArgs
from fusedflow._compiler.backends.reductions import PartialResults
from fusedflow._compiler.backends.tiles import Tiles, reduces_across_tiles
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import BufferAccess, Nest, Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr, Rewriter, select
from fusedflow._ir.statements import AtomicAdd, Barrier, Block, For, If, Let, Store, argument, lower_gather, new_index

#: The size of the widest load or store.
VECTOR_BYTES = 16
# The source repeats the loop body for each lane, and Numba compiles long source slowly.
_MAX_LANES, _MAX_BODY_COST = 4, 1000
# A block may use this much shared memory without opting in to more.
_MAX_SHARED_BYTES = 48 * 1024


class Launch(NamedTuple):
    first_phase: int
    last_phase: int
    blocks: int


@dataclass(frozen=True, eq=False)
class CudaSchedule:
    args: KernelArgs
    statements: Block
    launches: Sequence[Launch]
    #: The dynamic shared memory of each block, and the global scratch of the whole kernel.
    shared_bytes: int
    scratch_bytes: int


def schedule_kernel(kernel: Kernel, threads: int) -> CudaSchedule:
    """Tiles `kernel` for blocks of `threads` threads, and generates its statements and launches."""
    if isinstance(kernel, LoopKernel):
        grid = schedule_grid(kernel, args := KernelArgs(kernel, Tiles((), (), 1)), threads)
        launches = [Launch(number, number, blocks) for number, (_, blocks) in enumerate(grid.phases)]
        phases: Block = [_in_phase(number, block) for number, (block, _) in enumerate(grid.phases)]
        return CudaSchedule(args, phases, launches, VECTOR_BYTES, grid.scratch_bytes)
    if not kernel.rows:
        kernel = replace(kernel, before=kernel.before + kernel.body, body=(), tile_scratch=frozenset())
    args = KernelArgs(kernel, choose_tiles(kernel, threads))
    exchange = 8 * EXCHANGE_WORDS * threads if any(nest.reduced for nest in kernel.nests) else 0
    # A block's scratch goes in shared memory if it fits, which is known only after scheduling.
    uses_shared = args.bool_param(False)
    in_shared, in_global = SHARED + args.int_param(exchange), argument("scratch") + args.thread_offset(CHUNK)
    args.thread_scratch_base = BLOCK_LOCAL, select(uses_shared, in_shared, in_global)

    statements, launches = _Scheduler(args, threads).build()

    shared_bytes, scratch_bytes = exchange + VECTOR_BYTES, args.shared_bytes
    fits = shared_bytes + args.thread_bytes <= _MAX_SHARED_BYTES
    args.set_param(uses_shared, fits)
    if fits:
        shared_bytes += args.thread_bytes
    else:
        scratch_bytes += args.thread_bytes * args.tiles.chunks
    return CudaSchedule(args, statements, launches, shared_bytes, scratch_bytes)


def _in_phase(number: int, statements: Block) -> If:
    return If((argument("first_phase") <= number) & (argument("last_phase") >= number), statements)


class _Scheduler:
    def __init__(self, args: KernelArgs, threads: int) -> None:
        self._args, self._threads = args, threads
        self._statements: Block = []
        self._launches: list[Launch] = []
        #: Resets a block's partial results, before its first tile.
        self._prologue: Block = []
        self._accumulating: list[tuple[Nest, PartialResults]] = []

    def build(self) -> tuple[Block, list[Launch]]:
        kernel = self._args.kernel
        for nest in kernel.before:
            self._untiled(nest)
        if kernel.body:
            self._tiled(kernel)
        for nest, partials in self._accumulating:
            self._combine_partials(nest, partials)
        for nest in kernel.after:
            self._untiled(nest)
        return self._statements, self._launches

    def _add_phase(self, statements: Block, blocks: int) -> None:
        """Appends a phase that runs on `blocks` blocks. Consecutive single-block phases share a launch."""
        number = len(self._statements)
        self._statements.append(_in_phase(number, statements))
        if blocks == 1 and self._launches and self._launches[-1].blocks == 1:
            self._launches[-1] = self._launches[-1]._replace(last_phase=number)
        else:
            self._launches.append(Launch(number, number, blocks))

    def _tiled(self, kernel: Kernel) -> None:
        args, tile = self._args, new_index()
        tile_bounds = bounds_of_tile(args, tile)
        ranges = [AxisBounds(*bounds, length) for bounds, length in zip(tile_bounds, args.tiles.tile, strict=True)]
        body: Block = [Let(bound) for bounds in tile_bounds for bound in bounds]
        for nest in kernel.body:
            body += self._nest(nest, dict(zip(nest.rows, ranges, strict=True)))
        tiles = For(tile, CHUNK, args.int_param(math.prod(args.tiles.counts)), body, CHUNKS)
        self._add_phase([*self._prologue, tiles], args.tiles.chunks)

    def _split_among_blocks(
        self, nest: Nest, axes: Sequence[int], points: int
    ) -> tuple[dict[int, AxisBounds], For, int]:
        """Splits the first of `axes` among blocks.

        Returns a block's bounds on that axis, a grid-stride loop with an empty body, and the number of blocks.
        """
        args, piece, extent = self._args, new_index(), nest.extents[axes[0]] if axes else 1
        length = min(piece_length(points, extent, self._threads), extent)
        step, count = args.int_param(length), -(-extent // length)
        ranges = {
            axis: AxisBounds(piece * step, at_most(piece * step + step, args.int_param(extent)), length)
            for axis in axes[:1]
        }
        return ranges, For(piece, CHUNK, args.int_param(count), (), CHUNKS), count

    def _untiled(self, nest: Nest) -> None:
        outer, inner = _split_axes(nest)
        ranges, loop, blocks = self._split_among_blocks(
            nest, outer if nest.reduced or _is_serial(nest) else inner, nest.points
        )
        self._add_phase([replace(loop, body=self._nest(nest, ranges))], blocks)

    def _ranges(self, nest: Nest, given: Mapping[int, AxisBounds]) -> list[AxisBounds]:
        return [given.get(axis) or AxisBounds(ZERO, self._args.int_param(n), n) for axis, n in enumerate(nest.extents)]

    def _nest(self, nest: Nest, given: Mapping[int, AxisBounds]) -> Block:
        """Returns the statements with which one block runs `nest`. Axes without `given` bounds are run in full."""
        args, ranges, (outer, inner) = self._args, self._ranges(nest, given), _split_axes(nest)
        groups = ThreadGroups.partition(
            args,
            self._threads,
            *([ranges[axis] for axis in axes] for axes in (outer, inner)),
            inner_is_contiguous=len(nest.extents) - 1 not in outer,
            is_serial=_is_serial(nest),
        )
        indices = dict(zip([*outer, *inner], [*groups.outer_indices, *groups.inner_indices], strict=True))
        addresses = Addresses(
            args, nest, [ranges[axis][:2] for axis in nest.rows], [indices[a] for a in sorted(indices)]
        )
        invariants: Block = []
        loads: Block = []

        def lower_leaf(expr: Expr) -> Expr:
            if expr.op != "read":
                return addresses.linear_index(expr.payload) if expr.op == "position" else args.lower_invariant(expr)
            memory, index = addresses.locate(access := expr.payload)
            load = memory[index]
            if not access.is_indirect:
                moves = not inner or any(access.address.strides[axis] for axis in inner)
                (loads if moves else invariants).append(Let(load))
            return load

        new = Rewriter()(nest.terms, lower_leaf, lower_gather)

        def store(sink: Sink) -> Store | AtomicAdd:
            (memory, index), value = addresses.locate(sink.target), new[sink.terms[0]]
            index = index + new[sink.terms[1]] if sink.target.is_indirect else index
            return AtomicAdd(memory, index, value.args[1]) if is_atomic(nest) else Store(memory, index, value)

        reductions = [sink for sink in nest.sinks if sink.reduction]
        partials = PartialResults.allocate(args, nest) if reduces_across_tiles(nest) else None
        if partials:
            self._accumulating.append((nest, partials))
            self._prologue += [partials.initialize(THREAD, THREADS), Barrier()]

        def write_result(number: int, state: State) -> Block:
            if partials:
                return partials.add(number, state, addresses)
            return [Store(*addresses.locate(reductions[number].target), state[-1])]

        body = [*loads, *(store(sink) for sink in nest.sinks if not sink.reduction)]
        terms = [(sink, tuple(new[term] for term in sink.terms)) for sink in reductions]
        return groups.loops(invariants, body, terms, write_result, *self._vector_width(nest, ranges, inner))

    def _vector_width(self, nest: Nest, ranges: Sequence[AxisBounds], inner: Sequence[int]) -> tuple[int, Expr | None]:
        """Returns the nest's vector width, and the run-time condition that its accesses are aligned for that width."""
        widest = max(access.buffer.value.spec.dtype.itemsize for access in nest.accesses)
        lanes, axis = min(VECTOR_BYTES // widest, _MAX_LANES), len(nest.extents) - 1
        is_regular = axis in inner and all(
            not a.is_indirect and a.address.strides[axis] in (0, 1) for a in nest.accesses
        )
        if not is_regular or lanes * nest.cost > _MAX_BODY_COST:
            return 1, None

        def distances(access: BufferAccess) -> Sequence[int]:
            offset, strides = (
                self._args.tile_local_address(access) if self._args.is_tile_local(access.buffer) else access.address
            )
            return (offset, *strides[:-1]) if strides[-1] else ()

        multiples = [distance for access in nest.accesses for distance in distances(access)]
        if ranges[axis].max_length < nest.extents[axis]:
            multiples.append(ranges[axis].max_length)
        if len(inner) > 1:
            multiples.append(nest.extents[axis])
        return lanes, argument("is_aligned").ne(0) & self._args.bool_param(not any(n % lanes for n in multiples))

    def _combine_partials(self, nest: Nest, partials: PartialResults) -> None:
        """Appends the phase that combines the chunks' partial results."""
        args, kept, chunks = self._args, _split_axes(nest)[0], self._args.tiles.chunks
        given, loop, blocks = self._split_among_blocks(nest, kept, partials.size * chunks)
        ranges = self._ranges(nest, given)
        all_chunks = AxisBounds(ZERO, args.int_param(chunks), chunks)
        groups = ThreadGroups.partition(
            args, self._threads, [ranges[axis] for axis in kept], [all_chunks], inner_is_contiguous=not kept
        )
        indices = dict(zip(kept, groups.outer_indices, strict=True))
        addresses = Addresses(args, nest, (), [indices.get(a, ZERO) for a in range(len(nest.extents))])
        terms = list(zip(partials.sinks, partials.states(groups.inner_indices[0], addresses), strict=True))
        body = groups.loops(
            [], [], terms, lambda number, state: [Store(*addresses.locate(partials.sinks[number].target), state[-1])]
        )
        self._add_phase([replace(loop, body=body)], blocks)


def _is_serial(nest: Nest) -> bool:
    return nest.is_ordered and not is_atomic(nest)


def _split_axes(nest: Nest) -> tuple[list[int], list[int]]:
    """Splits the axes into outer ones, divided among thread groups, and inner ones, divided within a group.

    The inner axes of a reduction or an ordered scatter are those along which its target does not move. So where order
    matters, a single thread makes all the writes to an element.
    """
    axes = range(len(nest.extents))
    if not nest.reduced and not _is_serial(nest):
        return [], list(axes)
    strides = next(sink for sink in nest.sinks if sink.reduction or not nest.reduced).target.address.strides
    return [axis for axis in axes if strides[axis]], [axis for axis in axes if not strides[axis]]
