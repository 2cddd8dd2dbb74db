"""Rewrites of counted loops that expose independent iterations: versioning, hoisting, promotion and interchange."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.loops.accumulations import accumulated_in, with_accumulations
from fusedflow._compiler.loops.dependence import are_apart, are_same, conflicts, flat_index
from fusedflow._compiler.loops.folds import carried_locals
from fusedflow._compiler.loops.recurrences import is_wrap
from fusedflow._compiler.loops.trees import (
    LEAVES,
    ZERO,
    Access,
    Dependents,
    Substitution,
    accesses,
    counter,
    has_loops,
    known,
    nested,
    operands,
    passed_to_calls,
    pure_parts,
    read,
    variant_in,
    written_in,
)
from fusedflow._ir.ranges import Ranges, is_nonnegative
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import INT64, Expr, literal
from fusedflow._ir.statements import Allocate, Assign, Block, Check, For, If, Let, Local, Statement, Store, While

# An integer that changes by less than this over a loop cannot wrap round and come back into range.
_WIDEST_SPAN = 2.0**60
# A larger body is not compiled twice.
_MOST_VERSIONED = 120


def optimize(statements: Sequence[Statement]) -> Block:
    """Rewrites every loop, from the innermost out."""
    block: Block = []
    for statement in statements:
        new = (
            replace(statement, body=optimize(statement.body)) if isinstance(statement, If | For | While) else statement
        )
        block += _versioned(new) if isinstance(new, For) else [new]
    return block


def _optimized(loop: For) -> Block:
    before, loop = _hoisted(with_accumulations(loop))
    return [*before, *_promoted(loop)]


def _factors(expr: Expr, loop: For, variant: Dependents) -> list[Expr] | None:
    """What the counter is multiplied by within an integer that is linear in it. None if it is not linear."""
    factors = []
    for part in pure_parts([expr]):
        if part in variant and part is not loop.index:
            invariants = [arg for arg in part.args if arg not in variant]
            if part.dtype != INT64 or not (part.op in ("add", "sub") or (part.op == "mul" and invariants)):
                return None
            factors += invariants if part.op == "mul" else []
    return factors


def step_of(expr: Expr, loop: For, variant: Dependents, ranges: Ranges) -> int | None:
    """How much an integer grows with each trip, or None if that is not constant."""
    factors = _factors(expr, loop, variant)
    if factors is None or any(known(factor) is None for factor in factors):
        return None
    return ranges.form(expr).weight(ranges.form(loop.index).terms[0][0])


def _on_every_trip(loop: For, variant: Dependents, value: Expr, condition: Expr) -> Expr | None:
    """Tests the first and last trips for a condition that confines an integer to an interval, if that is enough.

    It is if the integer is linear, and moves too little to wrap round in between.
    """
    if (factors := _factors(value, loop, variant)) is None:
        return None
    span = functools.reduce(operator.mul, (abs(x.astype(float)) for x in factors), (loop.stop - 1).astype(float))
    first, last = (Substitution({loop.index: trip})(condition) for trip in (ZERO, loop.stop - 1))
    is_short = not factors and loop.most_trips is not None and loop.most_trips < _WIDEST_SPAN
    return first & last if is_short else (first & last) & (span < _WIDEST_SPAN)


def _versioned(loop: For) -> Block:
    """Tests once whether the indices of an innermost loop are ever negative, so that they need not be wrapped."""
    every = list(nested(loop.body))
    if has_loops(loop.body) or len(every) > _MOST_VERSIONED:
        return _optimized(loop)
    variant, ranges, wraps = variant_in(loop), Ranges(ignores_overflow=True), {}
    for wrap in filter(is_wrap, pure_parts(operand for statement in every for operand in operands(statement))):
        is_safe = _on_every_trip(loop, variant, wrap.args[2], ~wrap.args[0]) if wrap in variant else None
        if is_safe is not None and ranges.decide(is_safe) is not False:
            wraps[wrap] = is_safe
    if not wraps:
        return _optimized(loop)
    is_safe = functools.reduce(operator.and_, wraps.values())
    fast = Substitution({wrap: wrap.args[2] for wrap in wraps}).block(loop.body)
    return [
        If(is_safe, _optimized(replace(loop, body=fast))),
        If(~is_safe, [replace(loop, location=None, is_cold=True)]),
    ]


def _checked_value(condition: Expr, variant: Dependents) -> Expr | None:
    """The integer that a check confines to an invariant interval, if it is such a check."""
    if arithmetic.fits_python_int.is_called_by(condition):
        return condition.args[0]
    if condition.op == "lt" and all(arg.op == "bitcast" for arg in condition.args) and condition.args[1] not in variant:
        return condition.args[0].args[0]
    return None


def _hoisted(loop: For) -> tuple[Block, For]:
    """Moves invariant loads and checks out of a loop. A linear index is checked for the first and last trips."""
    stored = written_in(loop.body)
    before: Block = []
    body: Block = list(loop.body)
    variant = variant_in(loop)
    for statement in loop.body:
        moved: Statement | None = None
        if isinstance(statement, Let | Check) and not any(operand in variant for operand in operands(statement)):
            value = statement.value if isinstance(statement, Let) else statement.condition
            moved = None if value.op == "variable" or (value.op == "load" and value.payload in stored) else statement
        elif isinstance(statement, Check) and (index := _checked_value(statement.condition, variant)) is not None:
            everywhere = _on_every_trip(loop, variant, index, statement.condition)
            moved = None if everywhere is None else Check(everywhere, statement.failure)
        if moved:
            before.append(moved)
            body = [other for other in body if other is not statement]
            if isinstance(moved, Let) and moved.value.op in LEAVES:
                variant = variant_in(replace(loop, body=body))
    return before, replace(loop, body=body)


def is_inside(subscript: Expr) -> bool:
    ranges = Ranges()
    return all(
        is_nonnegative(form := ranges.form(index)) and is_nonnegative(form.times(-1).plus(size - 1))
        for index, size in zip(subscript.args, subscript.payload.shape, strict=True)
    )


def _promoted(loop: For) -> Block:
    """Keeps in a local each element that a loop updates on every trip, as `total[i] += ...` does in a loop over `j`."""
    ranges, variant, used = Ranges(ignores_overflow=True), variant_in(loop), list(accesses(nested(loop.body)))
    own = {s.memory for s in nested(loop.body) if isinstance(s, Allocate)} | passed_to_calls(loop.body).keys()
    sums = accumulated_in(loop.body)
    for memory, subscript, store in used:
        if not isinstance(store, Store) or subscript in variant or memory in own:
            continue
        others = [access for access in used if access.memory is memory]
        same = [access for access in others if are_same(ranges, access.subscript, subscript)]
        is_certain = any(access.statement is statement for access in same for statement in loop.body)
        is_sum = memory in sums
        if (is_certain or is_inside(subscript)) and all(
            is_sum or any(access is member for member in same) or are_apart(ranges, access.subscript, subscript)
            for access in others
        ):
            local = Local(memory.dtype, location=store.location)
            start = literal(-0.0, memory.dtype) if is_sum else memory[subscript]
            block: Block = [Let(start), Assign(local, start, declares=True)]
            block += _promoted(replace(loop, body=_in_local(loop.body, same, local)))
            block.append(replace(store, value=read(local, block), adds=is_sum))
            return block
    return [loop]


def _in_local(statements: Sequence[Statement], promoted: Sequence[Access], local: Local) -> Block:
    reads = {access.statement.value: local.value for access in promoted if isinstance(access.statement, Let)}
    stores = {id(access.statement) for access in promoted}

    def replaced(statements: Sequence[Statement]) -> Block:
        block: Block = []
        for statement in statements:
            if isinstance(statement, If | For | While):
                block.append(replace(statement, body=replaced(statement.body)))
            elif isinstance(statement, Let) and statement.value in reads:
                block.append(Let(reads[statement.value]))
            elif isinstance(statement, Store) and id(statement) in stores:
                block.append(Assign(local, read(local, block) + statement.value if statement.adds else statement.value))
            else:
                block.append(statement)
        return block

    return Substitution(reads).block(replaced(statements))


def _strided_accesses(loop: For, body: Sequence[Statement]) -> int:
    """How many of the accesses would jump through memory, if `loop` were the innermost."""
    ranges = Ranges(ignores_overflow=True)
    atom = ranges.form(loop.index).terms[0][0]
    return sum(abs(ranges.form(flat_index(a.subscript)).weight(atom)) > 1 for a in accesses(nested(body)))


def perfect_nest(loop: For) -> For | None:
    """The innermost loop of fixed length that is all of a loop's body, but for values that can be computed again."""
    invariants, inner = loop.body[:-1], loop.body[-1] if loop.body else None
    if not isinstance(inner, For) or has_loops(inner.body) or inner.stop in variant_in(loop):
        return None
    stored = written_in(inner.body)
    is_perfect = all(isinstance(s, Check) or (isinstance(s, Let) and s.value.payload not in stored) for s in invariants)
    return inner if is_perfect else None


def interchanged(loop: For) -> For | None:
    """Swaps a loop with the one that is its body, if that walks memory in order. None if not, or if it cannot be done.

    It can be done if the iterations of the outer loop are independent.
    """
    if (inner := perfect_nest(loop)) is None:
        return None
    gains = _strided_accesses(loop, inner.body) < _strided_accesses(inner, inner.body)
    if not gains or carried_locals(loop) or conflicts(loop).keys() - accumulated_in(loop.body):
        return None
    before, moved = _hoisted(replace(loop, body=[*loop.body[:-1], *inner.body]))
    return replace(inner, body=[*before, moved])


def ascending(loop: For) -> For:
    """Reverses a loop that mostly walks memory backwards. Its iterations must be independent."""
    ranges = Ranges(ignores_overflow=True)
    atom = ranges.form(loop.index).terms[0][0]
    steps = [ranges.form(flat_index(access.subscript)).weight(atom) for access in accesses(nested(loop.body))]
    if sum((step > 0) - (step < 0) for step in steps) >= 0:
        return loop
    index = counter(loop.index.payload.stop)
    return replace(loop, index=index, body=Substitution({loop.index: loop.stop - 1 - index}).block(loop.body))
