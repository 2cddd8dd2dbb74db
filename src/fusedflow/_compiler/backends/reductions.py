"""The accumulators of reductions, in registers. Float sums are compensated."""

from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.fusion.nests import Sink
from fusedflow._ir.op import Reduction, State
from fusedflow._ir.scalar.arithmetic import at_most, lost_in_sum
from fusedflow._ir.scalar.complexes import by_parts
from fusedflow._ir.scalar.expr import Expr, is_fusible_product
from fusedflow._ir.statements import Assign, Block, For, If, Let, Local, new_index

# Each lane adds this many terms naively, as NumPy's pairwise sum does, before a compensated addition to its total.
TERMS_PER_FLUSH = 16
# In a matrix product, flushing that often would cost as much as the terms do. BLAS adds several hundred naively.
_PRODUCTS_PER_FLUSH = 128


class Accumulator:
    """The registers that hold the state of one reduction.

    A compensated float sum has two: a running sum of the latest terms, and a total into which that is flushed.
    """

    def __init__(self, sink: Sink, lanes: int, compensate: bool = True) -> None:
        assert sink.reduction is not None
        self.sink, self.reduction, self.lanes = sink, sink.reduction, lanes
        self.start = sink.reduction.start(sink.terms[0].dtype)
        self.is_compensated = compensate and sink.reduction.additive and sink.terms[0].dtype.kind in "fc"
        self._running = [Local(member.dtype, lanes) for member in self.start]
        self._total = [Local(self.start[0].dtype, lanes)] if self.is_compensated else []

    def initialize(self) -> Block:
        return [*map(Assign, self._running, self.start), *map(Assign, self._total, self.start)]

    def add(self, terms: State, in_order: bool = False) -> Block:
        """Accumulates `terms`. If `in_order`, they follow all earlier terms, which allows a cheaper update."""
        current = tuple(variable.value for variable in self._running)
        new = ((in_order and self.reduction.advance) or self.reduction.with_terms)(current, terms)
        return [*map(Let, new), *map(Assign, self._running, new)]

    def flush(self) -> Block:
        """Adds the running sum to the total, and restarts it from the rounding error of that addition."""
        if not self.is_compensated:
            return []
        total, error = sum_and_error(self._total[0].value, self._running[0].value)
        return [Let(error), Assign(self._total[0], total), Assign(self._running[0], error)]

    def result(self, lanes: int) -> State:
        """Returns the final state, reduced horizontally to `lanes` lanes."""
        state = tuple(variable.value for variable in self._running)
        if self.is_compensated:
            state = (self._total[0].value + state[0],)
        return reduce_lanes(self.reduction, state, self.lanes // lanes)


def reduce_lanes(reduction: Reduction, state: State, factor: int) -> State:
    """Reduces a vector state horizontally, by repeated halving, until it is `factor` times narrower."""
    for _ in range(factor.bit_length() - 1):
        low, high = (tuple(Expr("half", (member,), member.dtype, side) for member in state) for side in (0, 1))
        state = reduction.combine(low, high)
    return state


def initialize(accs: Sequence[Accumulator]) -> Block:
    return [statement for acc in accs for statement in acc.initialize()]


def flush(accs: Sequence[Accumulator]) -> Block:
    return [statement for acc in accs for statement in acc.flush()]


def with_flushes(loop: For, accs: Sequence[Accumulator], is_repeated: bool = False, terms: int = 1) -> For:
    """Strip-mines `loop`, and flushes the compensated sums between strips.

    If `is_repeated`, an outer loop may have left a running sum, so the first strip is preceded by a flush too. Each
    iteration adds that many `terms` to a lane.
    """
    flushes = flush(accs)
    if not flushes:
        return loop
    block, length = new_index(), loop.step * (steps_per_flush([acc.sink for acc in accs]) // terms * loop.lanes)
    inner = replace(loop, start=block, stop=at_most(block + length, loop.stop))
    first = flushes if is_repeated else [If(block > loop.start, flushes)]
    return For(block, loop.start, loop.stop, [*first, inner], length)


def steps_per_flush(sinks: Sequence[Sink]) -> int:
    """Returns how many iterations may run between two flushes."""
    return _PRODUCTS_PER_FLUSH if all(is_fusible_product(sink.terms[0]) for sink in sinks) else TERMS_PER_FLUSH


def sum_and_error(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Returns the rounded sum and its rounding error (the 2Sum algorithm)."""
    return a + b, (by_parts(lost_in_sum) if a.is_complex else lost_in_sum)(a, b)
