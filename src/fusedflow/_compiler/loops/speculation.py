"""Rewrites that do work which a loop might not have done, so that its extremes become folds."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.loops.folds import TAKES_NAN, Family, carried_locals
from fusedflow._compiler.loops.transforms import is_inside
from fusedflow._compiler.loops.trees import (
    Dependents,
    Substitution,
    accesses,
    assign_together,
    nested,
    pure_parts,
    read,
    with_extras,
    written_in,
)
from fusedflow._ir.scalar.arithmetic import isnan
from fusedflow._ir.scalar.expr import BOOL, Expr, select
from fusedflow._ir.statements import Allocate, Assign, Block, For, If, Invoke, Let, Local, Statement, Store, While

_OPPOSITES = {"lt": operator.ge, "le": operator.gt}


def if_converted(loop: For) -> For:
    """Turns `if x[i] > best and wanted: best, label = x[i], labels[i]` into selects, with the comparison innermost."""
    members = {member for variable in carried_locals(loop) for member in Family(loop, variable).members}
    on_state = Dependents(lambda leaf: leaf.op == "variable" and leaf.payload in members)

    def sunk(expr: Expr) -> Expr:
        if expr.op != "select" or expr.args[0] not in on_state:
            return expr
        test, new, old = expr.args
        if new.op == "select" and new in on_state and new.args[0] not in on_state:
            return select(new.args[0], *(sunk(select(test, side, old)) for side in new.args[1:]))
        return old if new is old else expr

    return replace(loop, body=Substitution(rule=sunk).block(_without_branches(loop.body, on_state, set())))


def _without_branches(statements: Sequence[Statement], on_state: Dependents, valid: set[Expr]) -> Block:
    """`valid` has the subscripts that have been used on the way here."""
    block, held, valid = Block(), dict[Local, Expr](), set(valid)
    for statement in statements:
        if isinstance(statement, If) and statement.condition in on_state and _can_run_anyway(statement.body, valid):
            for inner in statement.body:
                if isinstance(inner, Assign):
                    old = held[inner.variable] if inner.variable in held else read(inner.variable, block)
                    held[inner.variable] = select(statement.condition, inner.value, old)
                block.append(replace(inner, value=held[inner.variable]) if isinstance(inner, Assign) else inner)
        elif isinstance(statement, If | For | While):
            block.append(replace(statement, body=_without_branches(statement.body, on_state, valid)))
            for inner in nested(statement.body):
                if isinstance(inner, Assign):
                    held.pop(inner.variable, None)
        else:
            block.append(statement)
            valid.update(access.subscript for access in accesses([statement]))
            if isinstance(statement, Assign):
                held[statement.variable] = statement.value
            elif isinstance(statement, Let) and statement.value.op == "variable":
                held.setdefault(statement.value.payload, statement.value)
    return block


def _can_run_anyway(statements: Sequence[Statement], valid: set[Expr]) -> bool:
    """Any other `Let` than a load is of something costly."""
    are_cheap = all(isinstance(s, Assign) or (isinstance(s, Let) and s.value.op == "load") for s in statements)
    return are_cheap and all(
        access.subscript in valid or is_inside(access.subscript) for access in accesses(statements)
    )


def _can_be_repeated(loop: For) -> bool:
    every = list(nested(loop.body))
    outer = written_in(loop.body) - {statement.memory for statement in every if isinstance(statement, Allocate)}
    uses = (access.statement for access in accesses(every) if access.memory in outer)
    only_stores = all(isinstance(statement, Store) and not statement.adds for statement in uses)
    return only_stores and not any(isinstance(statement, Invoke) for statement in every)


def assuming_no_nan(loop: For) -> tuple[Block, For, Block]:
    """`max(x, best)` starts afresh after a NaN, which no fold can do. If one is met, the loop runs again in order."""
    every = (Family(loop, variable) for variable in carried_locals(loop))
    families = [family for family in every if family.kinds == {TAKES_NAN}]
    if not families or not _can_be_repeated(loop):
        return [], loop, []
    has_nan, before, variables = Local(BOOL), Block(), carried_locals(loop)
    starts = {variable: read(variable, before) for variable in variables}
    is_nan = functools.reduce(operator.or_, (isnan(starts[family.variable]) for family in families))
    before.append(Assign(has_nan, is_nan, declares=True))
    updates = [update for family in families for update in family.updates]
    rivals = {u.test: u.value for u in updates if u.test is not None and u.value is not None}

    def extras(statement: Statement) -> Block:
        block: Block = []
        for test in pure_parts([statement.value]) if isinstance(statement, Assign) else ():
            if test in rivals:
                block.append(Assign(has_nan, read(has_nan, block) | isnan(rivals[test])))
        return block

    ordered = Substitution({test: ~_OPPOSITES[test.op](*test.args) for test in rivals})
    again = replace(loop, is_independent=False, location=None)
    after: Block = []
    after.append(If(read(has_nan, after), [*assign_together(variables, list(starts.values())), again]))
    return before, replace(loop, body=ordered.block(with_extras(loop.body, extras))), after
