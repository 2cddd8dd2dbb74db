"""Reductions in registers, and their partial results in memory. Float sums are kept from drifting."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.backends.addresses import ZERO, Addresses, Shift
from fusedflow._compiler.backends.frame import Frame
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import Nest, Sink
from fusedflow._ir.op import Reduction, State
from fusedflow._ir.scalar.arithmetic import at_most, lost_in_sum
from fusedflow._ir.scalar.expr import Expr, fma, is_fusible_product
from fusedflow._ir.spec import dense_strides
from fusedflow._ir.statements import Assign, Block, For, If, Let, Local, Store, argument, new_index

# A lane adds this many terms plainly, as NumPy's pairwise sum does, before its sum moves on without loss.
_PLAIN_TERMS = 16
# In a matrix product that would take as long as the terms do. BLAS adds several hundred plainly.
_PLAIN_PRODUCTS = 128


class Fold:
    """The registers of one reduction. A float sum has a second, which takes over the first's total now and then."""

    def __init__(self, sink: Sink, lanes: int, banks: bool = True) -> None:
        assert sink.reduction is not None
        self.sink, self.reduction, self.lanes = sink, sink.reduction, lanes
        self.start = sink.reduction.start(sink.terms[0].dtype)
        self.is_compensated = banks and sink.reduction.additive and sink.terms[0].is_float
        self._running = [Local(member.dtype, lanes) for member in self.start]
        self._banked = [Local(self.start[0].dtype, lanes)] if self.is_compensated else []

    def begin(self) -> Block:
        return [*map(Assign, self._running, self.start), *map(Assign, self._banked, self.start)]

    def add(self, terms: State, in_order: bool = False) -> Block:
        held = tuple(variable.value for variable in self._running)
        if self.reduction.additive and is_fusible_product(terms[0]):
            new: State = (fma(*terms[0].args, held[0]),)
        else:
            new = ((in_order and self.reduction.advance) or self.reduction.combine)(held, terms)
        return [*map(Let, new), *map(Assign, self._running, new)]

    def bank(self) -> Block:
        if not self.is_compensated:
            return []
        total, lost = _exact_sum(self._banked[0].value, self._running[0].value)
        return [Let(lost), Assign(self._banked[0], total), Assign(self._running[0], lost)]

    def result(self, lanes: int) -> State:
        """Its own lanes are folded down to this many."""
        state = tuple(variable.value for variable in self._running)
        if self.is_compensated:
            state = (self._banked[0].value + state[0],)
        return across_lanes(self.reduction, state, self.lanes // lanes)


def across_lanes(reduction: Reduction, state: State, factor: int) -> State:
    """The state in vectors that are shorter by this factor."""
    for _ in range(factor.bit_length() - 1):
        low, high = (tuple(Expr("half", (member,), member.dtype, side) for member in state) for side in (0, 1))
        state = reduction.combine(low, high)
    return state


def begin(folds: Sequence[Fold]) -> Block:
    return [statement for fold in folds for statement in fold.begin()]


def bank(folds: Sequence[Fold]) -> Block:
    return [statement for fold in folds for statement in fold.bank()]


def banking(loop: For, folds: Sequence[Fold], is_repeated: bool = False) -> For:
    """`loop` in blocks, with the float sums banked between them. A repeated loop may start with a sum to bank."""
    banks = bank(folds)
    if not banks:
        return loop
    block, length = new_index(), loop.step * (plain_terms(folds) * loop.lanes)
    inner = replace(loop, start=block, stop=at_most(block + length, loop.stop))
    first = banks if is_repeated else [If(block > loop.start, banks)]
    return For(block, loop.start, loop.stop, [*first, inner], length)


def plain_terms(folds: Sequence[Fold]) -> int:
    """How many steps may pass between banking."""
    return _PLAIN_PRODUCTS if all(is_fusible_product(fold.sink.terms[0]) for fold in folds) else _PLAIN_TERMS


def _exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return a + b, lost_in_sum(a, b)


class Partials:
    """The results so far of a nest's folds, for each chunk. A float sum keeps what rounding lost as a second member."""

    def __init__(self, frame: Frame, nest: Nest) -> None:
        self.sinks = [sink for sink in nest.sinks if sink.reduction]
        self._folds = [Fold(sink, 1) for sink in self.sinks]
        kept = {axis: extent for axis, extent in enumerate(nest.extents) if axis not in nest.reduced}
        strides = dict(zip(kept, dense_strides(list(kept.values())), strict=True))
        self._address = Affine(0, tuple(strides.get(axis, 0) for axis in range(len(nest.extents))))
        #: Of one chunk's results.
        self.size = math.prod(kept.values())
        self._size = frame.integer(self.size)
        self._starts = [fold.start * (2 if fold.is_compensated else 1) for fold in self._folds]
        self._members = [
            [frame.shared_scratch(start.dtype, frame.tiles.chunks * self.size) for start in starts]
            for starts in self._starts
        ]

    def opening(self, first: Expr = ZERO, step: int | Expr = 1) -> For:
        """What a chunk does before its first tile."""
        element = new_index()
        pairs = zip(itertools.chain(*self._members), itertools.chain(*self._starts), strict=True)
        index = argument("chunk") * self._size + element
        return For(element, first, self._size, [Store(member, index, start) for member, start in pairs], step)

    def add(self, number: int, state: State, at: Addresses, shift: Shift = None) -> Block:
        """Adds to the present chunk's result for the fold with this number."""
        fold, members = self._folds[number], self._members[number]
        index = argument("chunk") * self._size + at.position(self._address, shift)
        held = tuple(member[index] for member in members)
        if fold.is_compensated:
            total, lost = _exact_sum(held[0], state[0])
            new: State = (total, held[1] + lost)
        else:
            new = fold.reduction.combine(held, state)
        return [*map(Let, new), *(Store(member, index, value) for member, value in zip(members, new, strict=True))]

    def states(self, chunk: Expr, at: Addresses) -> list[State]:
        index = chunk * self._size + at.position(self._address)
        held = [tuple(member[index] for member in members) for members in self._members]
        return [(own[0] + own[1],) if fold.is_compensated else own for fold, own in zip(self._folds, held, strict=True)]
