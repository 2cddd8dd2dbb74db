"""How a block's threads share a box of points: a team for each outer point, whose members share the inner ones."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.folds import Fold, across_lanes, bank, banking, begin
from fusedflow._compiler.backends.frame import BLOCK, Frame
from fusedflow._compiler.fusion.nests import Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.expr import INT64, Expr, literal, select
from fusedflow._ir.statements import LANE, Barrier, Block, For, If, Let, Memory, Store, argument, new_index

THREAD, THREADS, CHUNK, CHUNKS, SHARED = map(argument, ("thread", "threads", "chunk", "chunks", "shared"))
#: The start of shared memory has this many words for each thread, through which teams combine their results.
EXCHANGE_WORDS = 8


class Range(NamedTuple):
    start: Expr
    stop: Expr
    #: Its greatest length.
    span: int


def _unravelled(flat: Expr, ranges: Sequence[Range]) -> list[Expr]:
    indices = []
    for start, stop, _ in reversed(ranges[1:]):
        rest = flat / (stop - start)
        indices.append(start + (flat - rest * (stop - start)))
        flat = rest
    return [first.start + flat for first in ranges[:1]] + indices[::-1]


def _size(ranges: Sequence[Range]) -> Expr:
    lengths = [stop - start for start, stop, _ in ranges] or [literal(1, INT64)]
    return math.prod(lengths[1:], start=lengths[0])


def _power_of_two_below(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


class Teams:
    def __init__(
        self,
        frame: Frame,
        threads: int,
        outer: Sequence[Range],
        inner: Sequence[Range],
        *,
        members_adjoin: bool,
        is_serial: bool = False,
    ) -> None:
        """Neighbouring threads should touch neighbouring elements, which are inner ones if `members_adjoin`."""
        count, length = (math.prod(axis.span for axis in axes) for axes in (outer, inner))
        if not outer or members_adjoin:
            # As many members as it takes to use every thread, and to read whole memory transactions.
            members = _power_of_two_below(min(threads, length * 2 - 1, max(threads // count, threads // 8)))
        else:
            members = _power_of_two_below(threads // count)
        members = 1 if is_serial else members
        teams = threads // members if members_adjoin else min(count, threads // members)
        self._members, self._teams = frame.integer(members), frame.integer(teams)
        self._levels = frame.integer(members.bit_length() - 1)
        divisor = self._members if members_adjoin else self._teams
        slow = THREAD / divisor
        fast = THREAD - slow * divisor
        self._team, self._member = (slow, fast) if members_adjoin else (fast, slow)
        self._apart = literal(1, INT64) if members_adjoin else self._teams

        self._first, self._step = new_index(), new_index()
        self._count, self._length = _size(outer), _size(inner)
        self._is_busy = (self._first + self._team < self._count) & (self._member < self._members)
        self.outer_indices = _unravelled(self._first + self._team, outer)
        self.inner_indices = _unravelled(self._step, inner)
        if len(inner) > 1:  # The lanes of a vector are in one row.
            *rows, column = _unravelled(self._step - LANE, inner)
            self.inner_indices = [*rows, column + LANE]

    def run(
        self,
        invariants: Block,
        body: Block,
        folding: Sequence[tuple[Sink, State]],
        deliver: Callable[[int, State], Block],
        lanes: int = 1,
        is_aligned: Expr | None = None,
    ) -> Block:
        """`body` at every point, in vectors if `is_aligned`. Each fold's result goes to `deliver(its number, …)`."""
        folds = [Fold(sink, 1) for sink, _ in folding]

        def loop(start: Expr, stop: Expr, lanes: int) -> For:
            pairs = zip(folds, folding, strict=True)
            adding = [s for fold, (_, terms) in pairs for s in fold.add(across_lanes(fold.reduction, terms, lanes))]
            first = start + self._member * lanes
            return banking(For(self._step, first, stop, [*body, *adding], self._members, lanes), folds)

        zero = literal(0, INT64)
        if is_aligned is None:
            loops: Block = [loop(zero, self._length, 1)]
        else:
            whole = select(is_aligned, self._length - (self._length & (lanes - 1)), 0)
            loops = [loop(zero, whole, lanes), *bank(folds), loop(whole, self._length, 1)]
        work = [*begin(folds), If(self._is_busy, [*invariants, *loops]), *self._combined(folds, deliver)]
        return [For(self._first, zero, self._count, work, self._teams), Barrier()]

    def _combined(self, folds: Sequence[Fold], deliver: Callable[[int, State], Block]) -> Block:
        """A tree in shared memory, for a few folds at a time."""
        statements: Block = []
        at_once = EXCHANGE_WORDS // max([1, *(len(fold.start) for fold in folds)])
        for first in range(0, len(folds), at_once):
            level, words = new_index(), iter(range(EXCHANGE_WORDS))
            half = self._members >> (level + 1)
            posting, merging, delivery = Block(), Block(), Block()
            for number, fold in enumerate(folds[first : first + at_once], first):
                slots = [Memory(member.dtype, BLOCK, SHARED + THREADS * (8 * next(words))) for member in fold.start]
                mine, theirs = (tuple(slot[at] for slot in slots) for at in (THREAD, THREAD + half * self._apart))
                merged = fold.reduction.combine(mine, theirs)
                posting += [Store(slot, THREAD, value) for slot, value in zip(slots, fold.result(1), strict=True)]
                merging += [*map(Let, merged), *(Store(s, THREAD, v) for s, v in zip(slots, merged, strict=True))]
                delivery += deliver(number, mine)
            statements += [
                *posting,
                For(level, literal(0, INT64), self._levels, [Barrier(), If(self._member < half, merging)]),
                If(self._is_busy & self._member.eq(0), delivery),
                Barrier(),
            ]
        return statements
