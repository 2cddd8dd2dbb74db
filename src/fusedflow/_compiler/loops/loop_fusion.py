"""Fuses neighbouring innermost loops of one length, and keeps in registers what one passed to the other in memory.

Statements on slices with computed bounds are a loop each. On short slices, starting and ending those loops costs more
than their work does.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.loops.accumulations import accumulated_in, with_accumulations
from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.folds import find_folds
from fusedflow._compiler.loops.transforms import ascending
from fusedflow._compiler.loops.trees import (
    LEAVES,
    Substitution,
    accesses,
    has_loops,
    known,
    leaves_in,
    nested,
    operands,
    passed_to_calls,
    pure_parts,
    written_in,
)
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.statements import Allocate, Assign, Block, Check, For, If, Let, Memory, Statement, Store, While

# A body with more statements would spill its registers.
_LARGEST_BODY = 48
# With more trips, starting and ending a loop is a small part of its cost.
_LONG = 64


def with_fused_loops(program: Sequence[Statement], notes: list[tuple[Location, str]]) -> Block:
    """Fuses loops at every depth. Each of the user's loops that joins another gets a note."""
    fused = _fused_block(program, notes)
    read = {access.memory for access in accesses(nested(fused)) if isinstance(access.statement, Let)}
    temporaries = {statement.memory for statement in nested(fused) if isinstance(statement, Allocate)}
    return _without(fused, temporaries - read - passed_to_calls(fused).keys())


class _Effects(NamedTuple):
    """The leaves, locals and memories that some statements use and set."""

    reads: set[Hashable]
    writes: set[Hashable]

    def conflict_with(self, other: "_Effects") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


def _effects(statements: Sequence[Statement]) -> _Effects:
    every, defined = list(nested(statements)), leaves_in(statements)
    used = {expr for expr in pure_parts(x for statement in every for x in operands(statement)) if expr.op in LEAVES}
    loaded = {leaf.payload for leaf in defined if leaf.op != "index"}
    assigned = {s.variable for s in every if isinstance(s, Assign)}
    allocated = {s.memory for s in every if isinstance(s, Allocate)}
    return _Effects({*used, *loaded}, {*defined, *assigned, *allocated, *written_in(statements)})


def _innermost(statement: Statement) -> For | None:
    """The innermost loop that a statement is, if need be behind the test that it has any trips."""
    loop = statement.body[0] if isinstance(statement, If) and len(statement.body) == 1 else statement
    return loop if isinstance(loop, For) and not has_loops(loop.body) else None


def _is_independent(loop: For) -> bool:
    folds = find_folds(loop)
    is_unordered = isinstance(folds, list) and not any(fold.replaces for fold in folds)
    return is_unordered and conflicts(loop).keys() <= accumulated_in(loop.body)


def _fused_block(statements: Sequence[Statement], notes: list[tuple[Location, str]]) -> Block:
    block: Block = []
    for old in statements:
        new = replace(old, body=_fused_block(old.body, notes)) if isinstance(old, If | For | While) else old
        place = len(block) - 1
        while _innermost(new) and place >= 0 and isinstance(block[place], Let | Assign | Allocate):
            place -= 1
        joined = _joined(block[place], block[place + 1 :], new) if place >= 0 else None
        if joined is None:
            block.append(new)
            continue
        first, second = (loop and loop.location for loop in map(_innermost, (block[place], new)))
        if first and second and first != second:
            notes.append((second, f"fused with the loop of line {first.line}"))
        block[place:] = joined
    return block


def _joined(first: Statement, between: Sequence[Statement], second: Statement) -> Block | None:
    """Makes one loop of two. What lies between them goes before it, or after it if it needs the first one's result."""
    a, b = _innermost(first), _innermost(second)
    guards = [statement.condition if isinstance(statement, If) else None for statement in (first, second)]
    if not (a and b) or a.stop is not b.stop or guards[0] is not guards[1]:
        return None
    before: Block = []
    after: Block = []
    for statement in between:
        (after if _effects([statement]).conflict_with(_effects([first, *after])) else before).append(statement)
    if _effects([second]).conflict_with(_effects(after)) or (loop := _fused(a, b)) is None:
        return None
    return [*before, loop if guards[0] is None else If(guards[0], [loop]), *after]


def _fused(a: For, b: For) -> For | None:
    """If no iteration of the fused loop depends on another, it does what the two did."""
    a, b = (loop if _is_independent(loop) else with_accumulations(loop) for loop in (a, b))
    every = list(nested([*a.body, *b.body]))
    # A later iteration's failure may now be met first, which must not change the class of the exception.
    failures = {statement.failure.error for statement in every if isinstance(statement, Check)}
    if len(every) > _LARGEST_BODY or len(failures) > 1 or not (_is_independent(a) and _is_independent(b)):
        return None
    a, b = ascending(a), ascending(b)
    scalars = (_Effects(*({x for x in part if not isinstance(x, Memory)} for part in _effects([s]))) for s in (a, b))
    loop = replace(a, body=[*a.body, *Substitution({b.index: a.index}).block(b.body)])
    if _Effects.conflict_with(*scalars) or not _is_independent(loop):
        return None
    body = _forwarded(loop.body)
    # Long loops that share nothing gain nothing, and may be the two edges of a grid, which time skewing must part.
    if len(body) == len(loop.body) and (known(a.stop) or 0) > _LONG:
        return None
    return replace(loop, body=body, location=a.location or b.location)


def _forwarded(body: Sequence[Statement]) -> Block:
    """Replaces each load of an element that the iteration has already stored or loaded by its value."""
    ranges, rename = Ranges(ignores_overflow=True), Substitution()
    held: dict[Memory, dict[Hashable, Expr]] = {}

    def element(subscript: Expr) -> Hashable:
        return subscript.payload, *map(ranges.form, subscript.args)

    block: Block = []
    for old in body:
        new = rename.statement(old)
        if isinstance(old, Let) and isinstance(new, Let) and old.value.op == "load":
            load = new.value
            rename.exprs[old.value] = held.setdefault(load.payload, {}).setdefault(element(load.args[0]), load)
            if rename.exprs[old.value] is not load:
                continue
        elif isinstance(new, Store):
            if new.adds and (addend := held.get(new.memory, {}).get(element(new.index))) is not None:
                new = replace(new, value=addend + new.value, adds=False)
            held[new.memory] = {} if new.adds else {element(new.index): new.value}
        else:
            held |= {memory: {} for memory in written_in([new])}
        block.append(new)
    return block


def _without(statements: Sequence[Statement], unread: set[Memory]) -> Block:
    return [
        replace(s, body=_without(s.body, unread)) if isinstance(s, If | For | While) else s
        for s in statements
        if not (isinstance(s, Store | Allocate) and s.memory in unread)
    ]
