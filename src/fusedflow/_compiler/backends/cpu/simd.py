"""Vectorizes a native loop whose iterations are independent, by running one iteration in each lane.

The body may hold branches and inner loops. Where lanes disagree about them, the emitter masks the lanes that are idle.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.loops.folds import Fold, carried_locals
from fusedflow._compiler.loops.trees import (
    LEAVES,
    Dependents,
    Layout,
    Substitution,
    assign_together,
    integer,
    nested,
    read,
)
from fusedflow._ir.op import State
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.statements import LANE, Allocate, Assign, Block, For, If, Let, Local, Memory, Statement, While


def allocations(loop: For) -> dict[Memory, int]:
    """The arrays that each iteration has to itself, with their sizes."""
    return {s.memory: s.size for s in nested(loop.body) if isinstance(s, Allocate)}


class Divergence:
    """What differs between the lanes of a vectorized loop: some leaves, all that is computed from them, and locals."""

    def __init__(self, loop: For) -> None:
        self.variables = set(carried_locals(loop))
        self._leaves, self._private = {loop.index}, allocations(loop)
        self._depths: dict[Local, int] = {}
        self._varying = Dependents(self._leaves.__contains__)
        size = 0
        while size < (size := len(self.variables) + len(self._leaves)):
            self._varying = Dependents(self._leaves.__contains__)
            self._propagate(loop.body, 0)

    def __contains__(self, expr: Expr) -> bool:
        return expr in self._varying

    def diverges(self, statement: If | For | While) -> bool:
        if isinstance(statement, While):
            return statement.condition.payload in self.variables
        return (statement.stop if isinstance(statement, For) else statement.condition) in self

    def _propagate(self, statements: Sequence[Statement], depth: int) -> None:
        """`depth` counts the branches and loops round the statements about which lanes may disagree."""
        for statement in statements:
            match statement:
                case Let(value) if value.op in LEAVES:
                    if (
                        value.payload in self.variables
                        or value.payload in self._private
                        or any(arg in self for arg in value.args)
                    ):
                        self._leaves.add(value)
                case Assign(variable, value):
                    if value in self or self._depths.setdefault(variable, depth) < depth:
                        self.variables.add(variable)
                    if statement.declares:
                        self._depths[variable] = depth
                case If() | For() | While():
                    self._propagate(statement.body, depth + self.diverges(statement))


def vectorized(loop: For, folds: Sequence[Fold], widths: Sequence[int]) -> Block:
    """A loop for each of `widths` lanes in turn, of which the last is masked and takes whatever is left."""
    varying, block, start = Divergence(loop).variables, list[Statement](), loop.start
    for place, lanes in enumerate(widths):
        is_last = place == len(widths) - 1
        stop = loop.stop if is_last else loop.stop - ((loop.stop - loop.start) & (lanes - 1))
        part = replace(loop, start=start, stop=stop, lanes=lanes, is_masked=is_last, location=None)
        block.append(If(start < stop, _in_lanes(part, folds, varying)))
        start = stop
    return block


def _in_lanes(loop: For, folds: Sequence[Fold], varying: set[Local]) -> Block:
    wide = {variable: Local(variable.dtype, loop.lanes) for variable in varying}
    before: Block = []
    body, after = Substitution(variables=wide).block(_interleaved(loop)), list[Statement]()
    for fold in folds:
        outer = tuple(read(variable, before) for variable in fold.variables)
        variables, state = [wide[variable] for variable in fold.variables], fold.start(outer)
        if fold.replaces:
            # Lanes take turns, so each notes the iteration that its state comes from.
            variables, state = [*variables, Local(INT64, loop.lanes)], (*state, integer(-1))
            body.insert(0, Let(old := variables[0].value))
            is_new = fold.replaces(read(variables[0], body), old)
            body.append(Assign(variables[-1], select(is_new, loop.index, read(variables[-1], body))))
        before += assign_together(variables, state)
        state = tuple(read(variable, after) for variable in variables)
        for _ in range(loop.lanes.bit_length() - 1):
            state = _combine_lanes(fold, outer, *(tuple(map(functools.partial(_half, side), state)) for side in (0, 1)))
        after += assign_together(fold.variables, fold.combine(outer, state[: len(outer)], outer))
    return [*before, replace(loop, body=body), *after]


def _interleaved(loop: For) -> Block:
    """The body, in which each lane has a copy of an iteration's own arrays. An element's copies are adjacent."""
    wide = {memory: Memory(memory.dtype, -1) for memory in allocations(loop)}

    def widened(statement: Statement) -> Statement:
        if isinstance(statement, If | For | While):
            return replace(statement, body=list(map(widened, statement.body)))
        return (
            Allocate(wide[statement.memory], statement.size * loop.lanes)
            if isinstance(statement, Allocate)
            else statement
        )

    def in_lane(_: Memory, subscript: Expr) -> Expr:
        layout = subscript.payload
        layout = Layout((*layout.shape, loop.lanes), (*(stride * loop.lanes for stride in layout.strides), 1))
        return Expr("subscript", (*subscript.args, LANE), INT64, layout)

    return Substitution(memories=wide, relocate=in_lane).block(list(map(widened, loop.body)))


def _half(side: int, vector: Expr) -> Expr:
    return Expr("half", (vector,), vector.dtype, side)


def _combine_lanes(fold: Fold, outer: State, a: State, b: State) -> State:
    if fold.replaces is None:
        return fold.combine(a, b, outer)
    is_later = b[-1] > a[-1]
    wins = is_later if fold.is_last else fold.replaces(b[0], a[0]) | ~(fold.replaces(a[0], b[0]) | is_later)
    return tuple(select(wins, new, old) for old, new in zip(a, b, strict=True))
