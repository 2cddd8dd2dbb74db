"""Estimates what the statements of a native loop cost, run one iteration at a time or in vector lanes.

The unit is one simple instruction.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.simd import Divergence, allocations
from fusedflow._compiler.loops.dependence import flat_index
from fusedflow._compiler.loops.transforms import step_of
from fusedflow._compiler.loops.trees import (
    LEAVES,
    Dependents,
    accesses,
    integer,
    known,
    leaves_in,
    nested,
    operands,
    pure_parts,
    variant_in,
)
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import INT64, Expr, own_cost
from fusedflow._ir.statements import Assign, For, If, Invoke, Let, Statement, Store, While

# The guesses for a trip count that is not known: one that the caller gives, and one that depends on the data.
_GIVEN_TRIPS, _COMPUTED_TRIPS = 256, 16
# The latency of a float operation, which a scalar recurrence waits for on each trip.
_LATENCY = 6
# Lanes that disagree wait for each other.
_DIVERGENCE = 2
# Two lanes may add to one element, so each is taken out of its vectors and added by itself.
_SCATTERED_ADD = 9
#: Estimates of work are capped at this, so that their products fit 64 bits.
MOST_WORK = 1 << 30


def _outside_loops(statements: Sequence[Statement]) -> list[Statement]:
    """These statements and those of their branches, but not those of their loops."""
    return [each for s in statements for each in (s, *_outside_loops(s.body if isinstance(s, If) else ()))]


def own_work(statements: Sequence[Statement], variant: Dependents | None = None) -> int:
    """The cost of running these statements once, leaving out inner loops and what is not `variant`."""
    flat = _outside_loops(statements)
    exprs = pure_parts(operand for statement in flat for operand in operands(statement))
    computed = (expr for expr in exprs if expr.op not in LEAVES and (variant is None or expr in variant))
    steps = sum(min(s.work, MOST_WORK) if isinstance(s, Invoke) else not isinstance(s, Let | Assign) for s in flat)
    steps += sum(isinstance(s, Store) and s.adds for s in flat)
    return sum(map(own_cost, computed)) + steps + len(list(accesses(flat)))


def inner_loops(statements: Sequence[Statement]) -> list[For | While]:
    """The outermost loops among these statements, but for those that are not expected to run."""
    found: list[For | While] = []
    for statement in statements:
        if isinstance(statement, If):
            found += inner_loops(statement.body)
        elif isinstance(statement, While) or (isinstance(statement, For) and not statement.is_cold):
            found.append(statement)
    return found


class Costs:
    """The estimates for the loops of one kernel, whose `inputs` are the leaves that it reads before any loop."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._ranges = Ranges(ignores_overflow=True)
        inputs = leaves_in(statements) - leaves_in(inner_loops(statements))
        self._is_computed = Dependents(lambda leaf: leaf not in inputs and leaf.op != "index")
        self._windows = set(self._windows_in(statements, [], Dependents(lambda leaf: leaf not in inputs)))

    def _windows_in(self, statements: Sequence[Statement], outer: list[Expr], varies: Dependents) -> Iterator[Expr]:
        """The counters that are added to an outer loop's in a subscript, as a filter's are. Such loops are short."""
        for loop in inner_loops(statements):
            own = [loop.index] if isinstance(loop, For) else []
            if isinstance(loop, For) and outer and loop.stop not in varies and self.most_trips(loop) >= MOST_WORK:
                subscripts = (access.subscript for access in accesses(nested(loop.body)))
                sums = (x for x in pure_parts(subscripts) if x.op in ("add", "sub") and x.dtype == INT64)
                if any(self._moves_with(x, own[0]) and any(self._moves_with(x, each) for each in outer) for x in sums):
                    yield own[0]
            yield from self._windows_in(loop.body, outer + own, varies)

    def _moves_with(self, expr: Expr, index: Expr) -> bool:
        return any(abs(self._ranges.form(expr).weight(atom)) == 1 for atom, _ in self._ranges.form(index).terms)

    def most_trips(self, loop: For) -> int:
        return min(self._ranges.interval(loop.index.payload.stop)[1], loop.most_trips or 2**63)

    def trips(self, loop: For | While) -> int:
        if isinstance(loop, While):
            return _COMPUTED_TRIPS
        low, high = self._ranges.interval(stop := loop.index.payload.stop)[0], self.most_trips(loop)
        if stop in self._is_computed or loop.index in self._windows:
            return max(min(_COMPUTED_TRIPS, high), low, 1)
        return max((max(low, 1) + high) // 2 if high < MOST_WORK else _GIVEN_TRIPS, 1)

    def work(self, loop: For | While, variant: Dependents) -> Expr:
        """The cost of all of a loop's trips, as an expression that uses nothing `variant`."""
        is_known = isinstance(loop, For) and loop.stop not in variant and known(loop.stop) is None
        trips = at_most(at_least(loop.stop, 0), MOST_WORK) if isinstance(loop, For) and is_known else None
        each = self.work_of_trip(loop, variant)
        if trips is None and (fixed := known(each)) is not None:
            return integer(min(fixed * self.trips(loop), MOST_WORK))
        return at_most(each * (min(self.trips(loop), MOST_WORK) if trips is None else trips), MOST_WORK)

    def work_of_trip(self, loop: For | While, variant: Dependents) -> Expr:
        parts = [self.work(inner, variant) for inner in inner_loops(loop.body)]
        fixed = 1 + own_work(loop.body) + sum(known(part) or 0 for part in parts)
        return sum((part for part in parts if known(part) is None), integer(fixed))

    def bytes_moved(self, loop: For | While) -> int:
        """The traffic of a loop, if neighbouring reads of one array cost no more than one does."""
        streams = {(access.memory, type(access.statement)) for access in accesses(_outside_loops(loop.body))}
        own = sum(memory.dtype.itemsize for memory, _ in streams)
        return self.trips(loop) * (own + sum(map(self.bytes_moved, inner_loops(loop.body))))

    def scalar_time(self, loop: For | While, inner_time: float) -> float:
        """The time of a loop that takes one iteration at a time, given that of the inner loops in each."""
        is_recurrence = any(
            isinstance(s, Assign) and not s.declares and s.variable.dtype.kind == "f" for s in loop.body
        )
        own = 1 + own_work(loop.body, Dependents(leaves_in([loop]).__contains__))
        return self.trips(loop) * (max(own, _LATENCY * is_recurrence) + inner_time)

    def vector_time(self, loop: For, folds: int) -> float:
        lanes, divergence = register_lanes(loop), Divergence(loop)
        variant, private = Dependents(divergence.__contains__), allocations(loop)

        def time(inner: For | While) -> float:
            own, flat = own_work(inner.body, variant_in(loop)), _outside_loops(inner.body)
            for access in accesses(flat):
                step = step_of(flat_index(access.subscript), loop, variant, self._ranges)
                step = step if access.memory not in private else 1 if step == 0 else None
                if step is None and isinstance(access.statement, Store) and access.statement.adds:
                    own += lanes * _SCATTERED_ADD
                elif step not in (0, 1):
                    own += lanes * (4 if isinstance(access.statement, Store) else 3 if step is None else 1)
                elif not step and isinstance(access.statement, Store):
                    own += 2 * lanes.bit_length()
            for expr in pure_parts(operand for statement in flat for operand in operands(statement)):
                own += 4 * lanes if expr.op == "div" and not expr.is_float and expr in divergence else 0
            subs = inner_loops(inner.body)
            return own + sum(self.trips(s) * time(s) * (_DIVERGENCE if divergence.diverges(s) else 1) for s in subs)

        return (self.trips(loop) / lanes + 0.5) * (2 + time(loop)) + 8 + 4 * folds * lanes.bit_length()


def register_lanes(loop: For) -> int:
    """How many of the widest values that a loop loads, stores or carries fit a register."""
    every = list(nested(loop.body))
    sizes = [access.memory.dtype.itemsize for access in accesses(every)]
    sizes += [statement.variable.dtype.itemsize for statement in every if isinstance(statement, Assign)]
    exprs = pure_parts(operand for statement in every for operand in operands(statement))
    sizes += [expr.dtype.itemsize for expr in exprs if expr.is_float]
    return host.vector_bytes() // min(max(4, *sizes or [INT64.itemsize]), INT64.itemsize)
