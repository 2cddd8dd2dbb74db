"""Maps an iteration space onto the threads of a block.

Each outer point gets a group of threads, whose members divide the inner points among them. A group combines its
members' reductions through shared memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from fusedflow._compiler.backends.kernel_args import BLOCK_LOCAL, KernelArgs
from fusedflow._compiler.backends.reductions import Accumulator, flush, initialize, reduce_lanes, with_flushes
from fusedflow._compiler.fusion.nests import Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.expr import INT64, Expr, literal, select
from fusedflow._ir.statements import LANE, Barrier, Block, For, If, Let, Memory, Store, argument, new_index

THREAD, THREADS, CHUNK, CHUNKS, SHARED = map(argument, ("thread", "threads", "chunk", "chunks", "shared"))
#: Shared memory starts with this many 8-byte words per thread, through which groups combine their results.
EXCHANGE_WORDS = 8


class AxisBounds(NamedTuple):
    start: Expr
    stop: Expr
    #: An upper bound on `stop - start` that is known while scheduling.
    max_length: int


def _unravel(flat: Expr, ranges: Sequence[AxisBounds]) -> list[Expr]:
    indices = []
    for start, stop, _ in reversed(ranges[1:]):
        rest = flat / (stop - start)
        indices.append(start + (flat - rest * (stop - start)))
        flat = rest
    return [first.start + flat for first in ranges[:1]] + indices[::-1]


def _size(ranges: Sequence[AxisBounds]) -> Expr:
    lengths = [stop - start for start, stop, _ in ranges] or [literal(1, INT64)]
    return math.prod(lengths[1:], start=lengths[0])


def _floor_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


@dataclass(frozen=True, eq=False)
class ThreadGroups:
    """A partition of a block's threads into equal groups, as seen by the current thread."""

    outer_indices: Sequence[Expr]
    inner_indices: Sequence[Expr]
    #: The number of groups, the number of members in each, and the base-2 logarithm of the latter.
    _groups: Expr
    _members: Expr
    _levels: Expr
    #: The current thread's rank in its group, and the distance in thread numbers between consecutive members.
    _member: Expr
    _member_stride: Expr
    #: The flat loop indices over the outer and the inner points, and the number of each.
    _outer_index: Expr
    _inner_index: Expr
    _outer_size: Expr
    _inner_size: Expr
    _is_active: Expr

    @classmethod
    def partition(
        cls,
        args: KernelArgs,
        threads: int,
        outer: Sequence[AxisBounds],
        inner: Sequence[AxisBounds],
        *,
        inner_is_contiguous: bool,
        is_serial: bool = False,
    ) -> Self:
        """Chooses the groups so that accesses are coalesced. If `is_serial`, each group is a single thread.

        If `inner_is_contiguous`, consecutive threads are members of one group. Otherwise they are in different groups.
        """
        count, length = (math.prod(axis.max_length for axis in axes) for axes in (outer, inner))
        if not outer or inner_is_contiguous:
            # Use enough members to occupy every thread, and to fill whole memory transactions.
            members = _floor_power_of_two(min(threads, length * 2 - 1, max(threads // count, threads // 8)))
        else:
            members = _floor_power_of_two(threads // count)
        members = 1 if is_serial else members
        groups = threads // members if inner_is_contiguous else min(count, threads // members)
        member_count, group_count = args.int_param(members), args.int_param(groups)
        levels = args.int_param(members.bit_length() - 1)
        divisor = member_count if inner_is_contiguous else group_count
        slow = THREAD / divisor
        fast = THREAD - slow * divisor
        group, member = (slow, fast) if inner_is_contiguous else (fast, slow)

        outer_index, inner_index, outer_size = new_index(), new_index(), _size(outer)
        inner_indices = _unravel(inner_index, inner)
        if len(inner) > 1:  # All lanes of a vector are in the same row.
            *rows, column = _unravel(inner_index - LANE, inner)
            inner_indices = [*rows, column + LANE]
        return cls(
            outer_indices=_unravel(outer_index + group, outer),
            inner_indices=inner_indices,
            _groups=group_count,
            _members=member_count,
            _levels=levels,
            _member=member,
            _member_stride=literal(1, INT64) if inner_is_contiguous else group_count,
            _outer_index=outer_index,
            _inner_index=inner_index,
            _outer_size=outer_size,
            _inner_size=_size(inner),
            _is_active=(outer_index + group < outer_size) & (member < member_count),
        )

    def loops(
        self,
        invariants: Block,
        body: Block,
        reductions: Sequence[tuple[Sink, State]],
        write_result: Callable[[int, State], Block],
        lanes: int = 1,
        is_aligned: Expr | None = None,
    ) -> Block:
        """Returns loops that run `invariants` once per outer point, and `body` at every point.

        They use vectors of `lanes` if `is_aligned` is true at run time. `write_result(number, state)` generates the
        statements that store the result of each of `reductions`.
        """
        accs = [Accumulator(sink, 1) for sink, _ in reductions]

        def loop(start: Expr, stop: Expr, lanes: int) -> For:
            pairs = zip(accs, reductions, strict=True)
            updates = [s for acc, (_, terms) in pairs for s in acc.add(reduce_lanes(acc.reduction, terms, lanes))]
            first = start + self._member * lanes
            return with_flushes(For(self._inner_index, first, stop, [*body, *updates], self._members, lanes), accs)

        zero = literal(0, INT64)
        if is_aligned is None:
            inner_loops: Block = [loop(zero, self._inner_size, 1)]
        else:
            whole = select(is_aligned, self._inner_size - (self._inner_size & (lanes - 1)), 0)
            inner_loops = [loop(zero, whole, lanes), *flush(accs), loop(whole, self._inner_size, 1)]
        work = [
            *initialize(accs),
            If(self._is_active, [*invariants, *inner_loops]),
            *self._tree_reduce(accs, write_result),
        ]
        return [For(self._outer_index, zero, self._outer_size, work, self._groups), Barrier()]

    def _tree_reduce(self, accs: Sequence[Accumulator], write_result: Callable[[int, State], Block]) -> Block:
        """Combines the members' accumulators by a tree reduction in shared memory, a few reductions at a time."""
        statements: Block = []
        at_once = EXCHANGE_WORDS // max([1, *(len(acc.start) for acc in accs)])
        for first in range(0, len(accs), at_once):
            level, words = new_index(), iter(range(EXCHANGE_WORDS))
            half = self._members >> (level + 1)
            publishing, merging, writes = Block(), Block(), Block()
            for number, acc in enumerate(accs[first : first + at_once], first):
                slots = [
                    Memory(member.dtype, BLOCK_LOCAL, SHARED + THREADS * (8 * next(words))) for member in acc.start
                ]
                mine, theirs = (tuple(slot[i] for slot in slots) for i in (THREAD, THREAD + half * self._member_stride))
                merged = acc.reduction.combine(mine, theirs)
                publishing += [Store(slot, THREAD, value) for slot, value in zip(slots, acc.result(1), strict=True)]
                merging += [*map(Let, merged), *(Store(s, THREAD, v) for s, v in zip(slots, merged, strict=True))]
                writes += write_result(number, mine)
            statements += [
                *publishing,
                For(level, literal(0, INT64), self._levels, [Barrier(), If(self._member < half, merging)]),
                If(self._is_active & self._member.eq(0), writes),
                Barrier(),
            ]
        return statements
