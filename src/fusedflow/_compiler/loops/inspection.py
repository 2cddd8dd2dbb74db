"""Inspectors: loops that work out, ahead of another, which elements each of its iterations will touch.

A sparse row `x[start[i] : start[i + 1]]` overlaps no other if `start` is sorted, and only the data can tell that.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fusedflow._compiler.loops.dependence import conflicts, flat_index
from fusedflow._compiler.loops.transforms import step_of
from fusedflow._compiler.loops.trees import (
    LEAVES,
    ZERO,
    Dependents,
    Substitution,
    accesses,
    assign_together,
    body_of,
    counter,
    integer,
    leaves_in,
    nested,
    operands,
    passed_to_calls,
    pure_parts,
    read,
    written_in,
)
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, select
from fusedflow._ir.statements import Assign, Block, Check, For, Let, Local, Memory, Statement

_FAR = integer(1 << 62)


class Head:
    """The reads and checks of a loop's body that need no other iteration, and so can be made early."""

    def __init__(self, loop: For) -> None:
        self._index, self._statements = loop.index, Block()
        changed = {*written_in(loop.body), *(s.variable for s in nested(loop.body) if isinstance(s, Assign))}
        late = leaves_in(loop.body)
        for statement in loop.body:
            is_early = not any(part in late for part in pure_parts(operands(statement)))
            if isinstance(statement, Let) and statement.value.op in LEAVES:
                if is_early and statement.value.payload not in changed:
                    late.remove(statement.value)
                    self._statements.append(statement)
            elif isinstance(statement, Check):
                if not is_early:  # A later read may rely on it.
                    break
                self._statements.append(statement)
        #: The expressions that it is not enough for.
        self.late = Dependents(late.__contains__)

    def needed_for(self, exprs: Sequence[Expr]) -> Block:
        leaves, statements = set(pure_parts(exprs)), list(self._statements)
        while statements and not (isinstance(last := statements[-1], Let) and last.value in leaves):
            statements.pop()
        return statements

    def evaluate(self, exprs: Sequence[Expr], index: Expr, block: Block) -> list[Expr]:
        """Finds the values that these have in one iteration, at the end of `block`."""
        trial = Substitution({self._index: index}, copies_leaves=True)
        block += map(trial.statement, self.needed_for(exprs))
        return list(map(trial, exprs))


class Inspection(NamedTuple):
    statements: Block
    memories: Collection[Memory]
    #: Whether no two iterations touch one element of those arrays.
    are_apart: Expr


def _uses(
    statements: Sequence[Statement], memory: Memory, loops: tuple[For, ...]
) -> Iterator[tuple[Expr, Sequence[For]]]:
    """The place of each access to an array, with the loops round it."""
    yield from ((flat_index(a.subscript), loops) for a in accesses(statements) if a.memory is memory)
    for statement in statements:
        yield from _uses(body_of(statement), memory, (*loops, statement) if isinstance(statement, For) else loops)


def _span(loop: For, memory: Memory, head: Head) -> list[Expr] | None:
    """The least and the greatest place that one iteration can touch, if they lie along its inner loops."""
    ranges, spans = Ranges(ignores_overflow=True), []
    uses = list(_uses(loop.body, memory, ()))
    for place, loops in uses:
        ends, is_reached = (Substitution(), Substitution()), literal(True, BOOL)
        for inner in loops:
            step = step_of(place, inner, Dependents(leaves_in([inner]).__contains__), ranges)
            if step is None or (step and inner.stop in head.late):
                return None
            for end, index in zip(ends, (ZERO, inner.stop - 1)[:: -1 if step < 0 else 1], strict=True):
                end.exprs[inner.index] = index if step else ZERO
            is_reached = is_reached & (inner.stop > 0) if step else is_reached
        spans.append((select(is_reached, ends[0](place), _FAR), select(is_reached, ends[1](place), -_FAR)))
    lows, highs = zip(*spans, strict=True)
    span = [functools.reduce(at_most, lows), functools.reduce(at_least, highs)]
    is_read = bool(head.needed_for(span)) and not any(end in head.late for end in span)
    return span if is_read and any(loops for _, loops in uses) else None


def inspected(loop: For) -> Inspection | None:
    """Tests whether the iterations go through their arrays in order, be it upwards or downwards."""
    head, called = Head(loop), passed_to_calls(loop.body)
    spans = {memory: span for memory in conflicts(loop) if memory not in called and (span := _span(loop, memory, head))}
    if not spans or loop.is_cold:
        return None
    index, before, body, after = counter(loop.stop), Block(), Block(), Block()
    are_apart = literal(True, BOOL)
    for span in spans.values():
        first, last = head.evaluate(span, index, body)
        state = [Local(dtype) for dtype in (INT64, INT64, BOOL, BOOL)]
        starts = _FAR, -_FAR, literal(True, BOOL), literal(True, BOOL)
        before += (Assign(variable, start, declares=True) for variable, start in zip(state, starts, strict=True))
        least, most, rises, falls = (read(variable, body) for variable in state)
        new = at_most(least, first), at_least(most, last), rises & (first > most), falls & (last < least)
        body += assign_together(state, new)
        are_apart &= read(state[2], after) | read(state[3], after)
    return Inspection([*before, For(index, ZERO, loop.stop, body), *after], spans.keys(), are_apart)
