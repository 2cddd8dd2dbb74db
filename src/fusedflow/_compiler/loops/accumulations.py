"""Finds the arrays that a loop only adds to, as a histogram or a gradient does. Such additions may run in any order."""

from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.loops.builder import TINY
from fusedflow._compiler.loops.dependence import are_apart, are_same, flat_index
from fusedflow._compiler.loops.trees import (
    Dependents,
    Layout,
    Substitution,
    accesses,
    counter,
    has_loops,
    leaves_in,
    nested,
    operands,
    passed_to_calls,
    pure_parts,
)
from fusedflow._ir.ranges import Linear, Ranges, highest, lowest
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.spec import MACHINE_DTYPES
from fusedflow._ir.statements import Allocate, Block, For, If, Let, Memory, Statement, Store, While

# Stores this many elements apart are in different vectors. More terms than the second would leave the cache.
_NEAR, _MOST_TERMS = 16, 1 << 15
# A row that lives in registers is loaded whole before any of it is stored.
_MOST_HELD = TINY


def accumulated_in(statements: Sequence[Statement]) -> set[Memory]:
    """The arrays that these statements add to, and do not otherwise use."""
    used = list(accesses(nested(statements)))
    others = {access.memory for access in used if not (isinstance(access.statement, Store) and access.statement.adds)}
    return {access.memory for access in used} - others - passed_to_calls(statements).keys()


def with_accumulations(loop: For) -> For:
    """Turns each `x[i] = x[i] + y` into one statement, if the loop then makes no other use of `x`."""
    for memory in dict.fromkeys(s.memory for s in nested(loop.body) if isinstance(s, Store) and not s.adds):
        if memory.dtype in MACHINE_DTYPES and memory.dtype.kind != "b":
            body = _fused(loop.body, memory)
            exprs = pure_parts(operand for statement in nested(body) for operand in operands(statement))
            if memory in accumulated_in(body) and all(expr.payload is not memory for expr in exprs):
                loop = replace(loop, body=body)
    return loop


def _fused(statements: Sequence[Statement], memory: Memory) -> Block:
    block, ranges = Block(), Ranges(ignores_overflow=True)
    # The subscripts and values of the elements that are known, each with the load that has found it, if one has.
    held: list[tuple[Expr, Expr, Let | None]] = []
    for statement in statements:
        new = statement
        if isinstance(statement, If | For | While):
            new, held = replace(statement, body=_fused(statement.body, memory)), []
        elif isinstance(statement, Let) and statement.value.payload is memory:
            held = [*held[1 - _MOST_HELD :], (statement.value.args[0], statement.value, statement)]
        elif isinstance(statement, Store) and statement.memory is memory:
            for subscript, old, load in () if statement.adds else held:
                if (term := _term(statement.value, old)) is not None and are_same(ranges, statement.index, subscript):
                    block, new = [s for s in block if s is not load], replace(statement, value=term, adds=True)
            held = [each for each in held if are_apart(ranges, each[0], statement.index)]
            held += [(statement.index, statement.value, None)] if new is not statement else []
        block.append(new)
    return block


def _term(value: Expr, old: Expr) -> Expr | None:
    """What a value adds to the element that it overwrites."""
    if value.op in ("add", "sub") and value.args[0] is old:
        return value.args[1] if value.op == "add" else -value.args[1]
    return value.args[0] if value.op == "add" and value.args[1] is old else None


def _may_be_near(gap: Linear) -> bool:
    """A slice's clipped start, such as `min(1, length)`, has a bound on one side only."""
    return gap != Linear(0) and min(abs(lowest(gap)), abs(highest(gap))) < _NEAR


def with_overlaps_apart(loop: For, most_trips: int) -> Block | None:
    """Moves an addition to a loop of its own if it is a few elements from another, as in the gradient of a stencil.

    As vectors the two would overlap, and a load that partly overlaps a recent store has to wait for it. The terms pass
    through scratch. It gives None if there is no such pair.
    """
    if has_loops(loop.body) or not _NEAR <= most_trips <= _MOST_TERMS:
        return None
    ranges, sums = Ranges(ignores_overflow=True), accumulated_in(loop.body)
    atom, is_loaded = ranges.form(loop.index).terms[0][0], Dependents(leaves_in(loop.body).__contains__)
    before: Block = []
    body: Block = []
    after: Block = []
    seen: list[tuple[Memory, Linear]] = []
    for statement in loop.body:
        body.append(statement)
        if not isinstance(statement, Store) or statement.memory not in sums or statement.index in is_loaded:
            continue
        if (place := ranges.form(flat_index(statement.index))).weight(atom) != 1:
            continue
        gaps = [place.minus(other) for memory, other in seen if memory is statement.memory]
        if not any(map(_may_be_near, gaps)):
            seen.append((statement.memory, place))
            continue
        terms, index = Memory(statement.memory.dtype, -1), counter(loop.index.payload.stop)
        slot, later = (
            Expr("subscript", (loop.index,), INT64, Layout((most_trips,), (1,))),
            Substitution({loop.index: index}),
        )
        body[-1] = Store(terms, slot, statement.value)
        added: list[Statement] = [
            Let(term := terms[later(slot)]),
            replace(statement, index=later(statement.index), value=term),
        ]
        before.append(Allocate(terms, most_trips))
        after.append(replace(loop, index=index, body=added, location=None))
    return [*before, replace(loop, body=body), *after] if after else None
