"""Totals over a grid, such as an energy that each step of a skewed time loop records.

Each band keeps a partial result for each step. What needs a total is put off until all bands have taken the step, so
no sweep may depend on it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedflow._compiler.loops.folds import Fold, carried_locals, find_folds
from fusedflow._compiler.loops.trees import (
    ZERO,
    Dependents,
    Layout,
    accesses,
    counter,
    integer,
    leaves_in,
    nested,
    operands,
    read,
    written_in,
)
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.statements import Allocate, Assign, Block, For, If, Let, Local, Memory, Statement, Store


class Total(NamedTuple):
    fold: Fold
    #: Its value before the sweep.
    first: Expr
    partials: Memory
    #: That of `partials`, which has a row for each band and a column for each step.
    layout: Layout

    def allocation(self) -> Allocate:
        return Allocate(self.partials, self.layout.span)

    def _place(self, band: Expr, step: Expr) -> Expr:
        return Expr("subscript", (band, step), INT64, self.layout)

    def reset(self, band: Expr) -> For:
        step, (start,) = counter(steps := integer(self.layout.shape[1])), self.fold.start((self.first,))
        return For(step, ZERO, steps, [Store(self.partials, self._place(band, step), start)], is_independent=False)

    def round_part(self, part: Block, band: Expr, step: Expr) -> Block:
        """Has a part of the sweep go on from its band's partial result."""
        (variable,), before = self.fold.variables, self.partials[self._place(band, step)]
        block = [Let(before), Assign(variable, before), *part]
        return [*block, Let(after := variable.value), Store(self.partials, self._place(band, step), after)]

    def combined(self, bands: Expr, step: Expr) -> For:
        (variable,), band = self.fold.variables, counter(bands)
        body: Block = [Let(partial := self.partials[self._place(band, step)])]
        body.append(Assign(variable, self.fold.combine((read(variable, body),), (partial,), (self.first,))[0]))
        return For(band, ZERO, bands, body, is_independent=False)


def _parts(statements: Sequence[Statement]) -> Iterator[Statement]:
    """The statements of a step that are in none of its loops."""
    for statement in statements:
        yield statement
        yield from _parts(statement.body) if isinstance(statement, If) else ()


class StepTotals:
    """Finds a step's totals, and the statements that must wait for them."""

    def __init__(self, loop: For, layout: Layout) -> None:
        parts = list(_parts(loop.body))
        self._totals = {id(s): found for s in parts if isinstance(s, For) and (found := _totals_of(s, parts, layout))}
        self.all = [total for totals in self._totals.values() for total in totals]
        self._waiting: dict[int, Statement] = {}
        #: Whether no sweep needs a total, or an array that is filled with them.
        self.can_wait = True
        if self.all:
            self._find_waiting(parts)
            waiting = list(nested(list(self._waiting.values())))
            others = (a.memory for a in accesses(nested(loop.body)) if not any(a.statement is s for s in waiting))
            self.can_wait = written_in(loop.body).isdisjoint(self.arrays().intersection(others))
            self.can_wait &= not any(id(statement) in self._totals for statement in waiting)

    def _find_waiting(self, parts: Sequence[Statement]) -> None:
        totals = {total.fold.variables[0] for total in self.all}
        variables, leaves, count = set(totals), set[Expr](), -1
        while count < (count := len(self._waiting)):
            is_late = Dependents(leaves.__contains__)
            for part in parts:
                own = {total.fold.variables[0] for total in self.of(part)}
                every = [part] if isinstance(part, If) else list(nested([part]))
                reads = {s.value.payload for s in every if isinstance(s, Let) and s.value.op == "variable"}
                writes = {s.variable for s in every if isinstance(s, Assign)} - totals
                if (reads - own | writes) & variables or any(x in is_late for s in every for x in operands(s)):
                    self._waiting[id(part)] = part
                    variables |= {s.variable for s in nested([part]) if isinstance(s, Assign)}
                    leaves |= leaves_in([part])

    def of(self, sweep: Statement) -> Sequence[Total]:
        return self._totals.get(id(sweep), ())

    def waits(self, statement: Statement) -> bool:
        return id(statement) in self._waiting

    def arrays(self) -> set[Memory]:
        """Those that the waiting statements touch."""
        return {access.memory for access in accesses(nested(list(self._waiting.values())))}


def _totals_of(sweep: For, parts: Sequence[Statement], layout: Layout) -> list[Total]:
    """All that a sweep carries, if each is a plain fold of this sweep alone that starts from a constant."""
    if not carried_locals(sweep) or isinstance(folds := find_folds(sweep), Local):
        return []
    totals, others = [], list(nested([part for part in parts if part is not sweep and not isinstance(part, If)]))
    for fold in folds:
        found = [s for s in others if isinstance(s, Assign) and s.variable in fold.variables]
        is_fresh = len(found) == 1 and found[0].declares and found[0].value.op == "literal"
        if not is_fresh or fold.needs_order or len(fold.variables) > 1:
            return []
        totals.append(Total(fold, found[0].value, Memory(found[0].variable.dtype, -1), layout))
    return totals
