"""Rewrites that shorten the chain of dependent instructions in a loop that must run one iteration at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fusedflow._compiler.loops.dependence import are_apart, are_same
from fusedflow._compiler.loops.trees import (
    ZERO,
    Dependents,
    Substitution,
    accesses,
    has_loops,
    known,
    leaves_in,
    nested,
    read,
    repeated,
)
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, rarely, require
from fusedflow._ir.statements import Assign, Block, Check, For, If, Let, Local, Statement, Store, While


def with_forwarded_stores(loop: For) -> Block:
    """Keeps in a local each element that one trip stores and the next loads, as in `x[i] = f(x[i - 1])`."""
    if has_loops(loop.body):
        return [loop]
    ranges, previous = Ranges(ignores_overflow=True), Substitution({loop.index: loop.index - 1})
    is_computed = Dependents(leaves_in(loop.body).__contains__)
    order = {id(statement): place for place, statement in enumerate(nested(loop.body))}
    stores = [statement for statement in nested(loop.body) if isinstance(statement, Store)]
    before: Block = []
    after: Block = []
    reads: dict[Expr, Expr] = {}

    def is_source(stored: Expr, loaded: Expr) -> bool:
        return are_same(ranges, previous(stored), loaded)

    for memory, subscript, load in accesses(loop.body):
        rivals = [store for store in stores if store.memory is memory]
        if not isinstance(load, Let) or any(index in is_computed for index in (subscript, *(s.index for s in rivals))):
            continue
        sources = [
            s for s in loop.body if isinstance(s, Store) and s.memory is memory and is_source(s.index, subscript)
        ]
        if not sources:
            continue
        source = sources[-1]
        # Nothing else may store to the element in between, and the first trip's load must be safe to make early.
        between = [previous(s.index) for s in rivals if order[id(s)] > order[id(source)]]
        between += [s.index for s in rivals if order[id(s)] < order[id(load)]]
        checks = [s for s in loop.body if isinstance(s, Check) and order[id(s)] < order[id(load)]]
        is_unguarded = all(check.condition in is_computed for check in checks)
        if is_unguarded and all(are_apart(ranges, index, subscript) for index in between):
            local = Local(memory.dtype, location=source.location)
            first = memory[Substitution({loop.index: ZERO})(subscript)]
            before += [Let(first), Assign(local, first, declares=True)]
            after.append(Assign(local, source.value))
            reads[load.value] = local.value
    body = [Let(reads[s.value]) if isinstance(s, Let) and s.value in reads else s for s in loop.body]
    return [*before, replace(loop, body=Substitution(reads).block([*body, *after]))]


def _mode_flag(loop: For) -> Let | None:
    """The read of a carried bool on which the body branches both ways."""
    tests = {statement.condition for statement in loop.body if isinstance(statement, If)}
    both_ways = tests & {test.args[0] for test in tests if test.op == "xor"}
    first_reads: Iterator[Any] = itertools.takewhile(lambda statement: isinstance(statement, Let), loop.body)
    return next((s for s in first_reads if s.value.op == "variable" and s.value in both_ways), None)


def with_a_loop_for_each_mode(loop: For) -> Block:
    """Jump threading for a machine of two states: each gets a loop of its own, which need not test for the other."""
    if has_loops(loop.body) or (flag := _mode_flag(loop)) is None:
        return [loop]
    position, rest = Local(INT64), [statement for statement in loop.body if statement is not flag]

    def in_mode(mode: Expr) -> Block:
        index = read(position, body := Block())
        body += Substitution({loop.index: index, flag.value: mode}, copies_leaves=True).block(rest)
        body.append(Assign(position, index + 1))
        return repeated(lambda at: read(flag.value.payload, at).eq(mode) & (read(position, at) < loop.stop), body)

    modes = [*in_mode(literal(True, BOOL)), *in_mode(literal(False, BOOL))]
    return [Assign(position, loop.start, declares=True), *repeated(lambda at: read(position, at) < loop.stop, modes)]


def is_wrap(expr: Expr) -> bool:
    """Whether it is an index that counts from the end if it is negative."""
    test = expr.args[0] if expr.op == "select" else ZERO
    return test.op == "lt" and test.args[0] is expr.args[2] and known(test.args[1]) == 0


def _checked_wrap(statement: Statement) -> Expr | None:
    """The index that a statement checks against the length of an axis, if it may count from the end."""
    if not isinstance(statement, Check) or statement.condition.op != "lt":
        return None
    unsigned = statement.condition.args[0]
    return unsigned.args[0] if unsigned.op == "bitcast" and is_wrap(unsigned.args[0]) else None


def with_rare_wraps(statements: Sequence[Statement]) -> Block:
    """Leaves the wrapping of a checked index to the slow path of its check, so that no access waits for it."""
    block: Block = []
    rename = Substitution()
    for original in statements:
        statement = rename.statement(original) if rename.exprs else original
        if isinstance(statement, If | For | While):
            statement = replace(statement, body=with_rare_wraps(statement.body))
        elif isinstance(statement, Check) and (old := _checked_wrap(original)) is not None:
            wrapped, fits = rename(old), statement.condition
            index = wrapped.args[2]
            statement = Let(rarely(index.bits >= fits.args[1], require(fits, wrapped, statement.failure), index))
            kept = {key: new for key, new in rename.exprs.items() if key.op in ("load", "variable") or is_wrap(key)}
            rename.exprs = kept | {old: statement.value}
        block.append(statement)
    return block
