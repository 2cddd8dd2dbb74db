"""Schedules a native loop for a GPU: each thread of a grid takes some of its independent iterations.

Every thread repeats the scalar statements that lead to the loop. Later phases combine the threads' folds, and one
thread then runs the statements that follow the loop.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.cuda.thread_groups import CHUNK, THREAD, THREADS, Geometry
from fusedflow._compiler.backends.kernel_args import SCRATCH, KernelArgs
from fusedflow._compiler.backends.native_loops import finished, program_of
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._compiler.loops.grids import Grid, find_grid, is_fallback
from fusedflow._compiler.loops.trees import ZERO, Substitution, assign_together, body_of, counter, nested, read
from fusedflow._ir.op import State
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.statements import Allocate, Block, For, If, Let, Memory, Statement, Store

# The most blocks if each thread leaves partial folds, and otherwise the most threads over those that are resident.
_MOST_FOLDING_BLOCKS, _MOST_WAVES = 256, 4
_MOST_PRIVATE_BYTES = 1 << 28

_ME = CHUNK * THREADS + THREAD


class ScheduledGrid(NamedTuple):
    #: The statements of each phase, and its number of blocks.
    phases: list[tuple[Block, int]]
    scratch_bytes: int


def schedule_grid(kernel: LoopKernel, args: KernelArgs, geometry: Geometry) -> ScheduledGrid:
    grid = find_grid(program := program_of(kernel, args, []))
    program = grid.program if isinstance(grid, Grid) else program
    args.thread_scratch_base = SCRATCH, args.thread_offset(_ME)
    private = {
        s.memory
        for loop in nested(program)
        if isinstance(loop, For)
        for s in nested(loop.body)
        if isinstance(s, Allocate)
    }
    memories = {
        s.memory: (args.thread_scratch if s.memory in private else args.shared_scratch)(s.memory.dtype, s.size)
        for s in nested(program)
        if isinstance(s, Allocate)
    }
    # Strides can hide an independence that dense arrays showed. One thread is slow, but right.
    phases, blocks, threads = [(program, 1)], 1, geometry.block
    if isinstance(grid, Grid):
        most = _MOST_FOLDING_BLOCKS if grid.folds else _MOST_WAVES * geometry.resident // threads
        blocks = max(
            1, min(-(-grid.most_threads // threads), most, _MOST_PRIVATE_BYTES // (1 + args.thread_bytes * threads))
        )
        phases = _GridScheduler(grid, args, blocks, threads).phases()
    phases[-1] = [If(_ME.eq(0), phases[-1][0])], 1
    scheduled = [(finished(statements, memories, args), count) for statements, count in phases]
    return ScheduledGrid(scheduled, args.shared_bytes + args.thread_bytes * blocks * threads)


class _GridScheduler:
    def __init__(self, grid: Grid, args: KernelArgs, blocks: int, threads: int) -> None:
        self._program, self._grid, self._args, self._blocks, self._threads = grid.program, grid, args, blocks, threads
        self._trips = functools.reduce(operator.mul, (loop.stop for loop in grid.loops))
        self._count = args.int_param(blocks * threads)
        # A fold that depends on order needs each thread's iterations to be consecutive. Otherwise neighbours' are.
        self._is_ordered = any(fold.replaces for fold in grid.folds)
        self._length = (self._trips - 1) / self._count + 1
        self._busy = (self._trips - 1) / self._length + 1 if self._is_ordered else at_most(self._trips, self._count)

    def phases(self) -> list[tuple[Block, int]]:
        by_thread, by_block = self._slots(self._blocks * self._threads), self._slots(self._blocks)
        phases = [(self._up_to_loop([If(self._busy > _ME, self._run(self._iterations(), by_thread))]), self._blocks)]
        last: Block = []
        if self._grid.folds:
            first, groups = _ME * self._threads, (self._busy - 1) / self._threads + 1
            group = self._combining(by_thread, first, at_most(self._busy - first, self._threads))
            phases.append(
                (self._up_to_loop([If(groups > _ME, self._run(group, by_block))]), -(-self._blocks // self._threads))
            )
            last = self._combining(by_block, ZERO, groups)
        return [*phases, (self._in_place_of_loop(self._program, last, is_whole=True), 1)]

    @functools.cached_property
    def _before(self) -> tuple[list[State], Block]:
        """The state of each fold before the loop, and the statements that read it."""
        reads: Block = []
        return [tuple(read(variable, reads) for variable in fold.variables) for fold in self._grid.folds], reads

    def _slots(self, count: int) -> list[list[Memory]]:
        return [[self._args.shared_scratch(v.dtype, count) for v in fold.variables] for fold in self._grid.folds]

    def _iterations(self) -> Block:
        flat, indices = counter(self._trips), dict[Expr, Expr]()
        rest = flat
        for loop in reversed(self._grid.loops[1:]):
            indices[loop.index], rest = rest - (outer := rest / loop.stop) * loop.stop, outer
        indices[self._grid.loops[0].index] = rest
        *outer_loops, innermost = self._grid.loops
        body = Substitution(indices).block([*(s for loop in outer_loops for s in loop.body[:-1]), *innermost.body])
        if self._is_ordered:
            return [For(flat, _ME * self._length, at_most((_ME + 1) * self._length, self._trips), body)]
        return [For(flat, _ME, self._trips, body, self._count)]

    def _run(self, work: Block, slots: list[list[Memory]]) -> Block:
        """Starts the folds afresh, does the work, and leaves their states in this thread's slots."""
        block: Block = []
        for fold, before in zip(self._grid.folds, self._before[0], strict=True):
            block += assign_together(fold.variables, fold.start(before))
        block += work
        for fold, own in zip(self._grid.folds, slots, strict=True):
            state = [read(variable, block) for variable in fold.variables]
            block += [Store(slot, _ME, member) for slot, member in zip(own, state, strict=True)]
        return block

    def _combining(self, slots: list[list[Memory]], first: Expr, count: Expr) -> Block:
        index, body = counter(count), list[Statement]()
        for fold, before, own in zip(self._grid.folds, self._before[0], slots, strict=True):
            held, new = tuple(read(variable, body) for variable in fold.variables), tuple(s[first + index] for s in own)
            body += [*map(Let, new), *assign_together(fold.variables, fold.combine(held, new, before))]
        return [For(index, ZERO, count, body)]

    def _up_to_loop(self, replacement: Block) -> Block:
        return self._in_place_of_loop(self._program, replacement, is_whole=False)

    def _in_place_of_loop(self, block: Sequence[Statement], replacement: Block, is_whole: bool) -> Block:
        at, found = next((at, s) for at, s in enumerate(block) if any(s is step for step in self._grid.path))
        if isinstance(found, If):
            inner: Block = [If(found.condition, self._in_place_of_loop(body_of(found), replacement, is_whole))]
        else:
            inner = [*self._before[1], *replacement]
        if is_whole:
            return [*block[:at], *inner, *block[at + 1 :]]
        return [*(statement for statement in block[:at] if not is_fallback(statement)), *inner]
