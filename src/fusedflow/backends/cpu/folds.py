"""Reductions in registers, and their partial results in memory. Float sums are kept from drifting."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusedflow.fusion.loops import Assign, Let, Memory, Statement, Store, Variable
from fusedflow.fusion.nests import Sink
from fusedflow.ir.op import State
from fusedflow.scalar.arithmetic import isfinite, two_sum
from fusedflow.scalar.expr import Expr, fma, is_fusible_product, select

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
        self._running = [Variable(member.dtype, lanes) for member in self.start]
        self._banked = [Variable(self.start[0].dtype, lanes)] if self.is_compensated else []

    def begin(self) -> list[Statement]:
        return [*map(Assign, self._running, self.start), *map(Assign, self._banked, self.start)]

    def add(self, terms: State, in_order: bool = False) -> list[Statement]:
        held = tuple(variable.value for variable in self._running)
        if self.reduction.additive and is_fusible_product(terms[0]):
            new: State = (fma(*terms[0].args, held[0]),)
        else:
            new = ((in_order and self.reduction.advance) or self.reduction.combine)(held, terms)
        return [*map(Let, new), *map(Assign, self._running, new)]

    def bank(self) -> list[Statement]:
        if not self.is_compensated:
            return []
        total, lost = _exact_sum(self._banked[0].value, self._running[0].value)
        return [Let(lost), Assign(self._banked[0], total), Assign(self._running[0], lost)]

    def result(self, lanes: int) -> State:
        """Its own lanes are folded down to this many."""
        state = tuple(variable.value for variable in self._running)
        if self.is_compensated:
            state = (self._banked[0].value + state[0],)
        for _ in range((self.lanes // lanes).bit_length() - 1):
            low, high = (tuple(Expr("half", (member,), member.dtype, side) for member in state) for side in (0, 1))
            state = self.reduction.combine(low, high)
        return state


def plain_terms(folds: Sequence[Fold]) -> int:
    """How many steps may pass between banking."""
    return _PLAIN_PRODUCTS if all(is_fusible_product(fold.sink.terms[0]) for fold in folds) else _PLAIN_TERMS


def _exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    total, lost = two_sum(a, b)
    return total, select(isfinite(lost), lost, 0.0)


@dataclass
class Partials:
    """A fold's result so far, for each chunk. A float sum keeps what rounding lost as a second member."""

    fold: Fold
    members: list[Memory]

    def begin(self, index: Expr) -> list[Statement]:
        return [Store(member, index, start) for member, start in zip(self.members, self.starts(self.fold), strict=True)]

    @staticmethod
    def starts(fold: Fold) -> State:
        return fold.start * (2 if fold.is_compensated else 1)

    def add(self, index: Expr, state: State) -> list[Statement]:
        held = tuple(member[index] for member in self.members)
        if self.fold.is_compensated:
            total, lost = _exact_sum(held[0], state[0])
            new: State = (total, held[1] + lost)
        else:
            new = self.fold.reduction.combine(held, state)
        return [*map(Let, new), *(Store(member, index, value) for member, value in zip(self.members, new, strict=True))]

    def state(self, index: Expr) -> State:
        held = tuple(member[index] for member in self.members)
        return (held[0] + held[1],) if self.fold.is_compensated else held
