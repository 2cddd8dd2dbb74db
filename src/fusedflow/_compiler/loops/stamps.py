"""Makes folds of locals whose last update wins, as in `if x[i] >= best` or `if x[i] > 0: last = i`.

Runs of iterations can be combined in any grouping once a *stamp* says which iteration each one's value comes from.
"""

import functools
from dataclasses import replace

from fusedflow._compiler.loops.folds import Family, Stamp, carried_locals, find_folds
from fusedflow._compiler.loops.speculation import assuming_no_nan, if_converted
from fusedflow._compiler.loops.trees import integer, with_extras
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.statements import Assign, Block, For, Let, Local, Statement


def as_folds(original: For) -> tuple[Block, For, Block] | None:
    """An equal loop whose carried locals are all folds, with what goes before and after it. None if there is none."""
    if not carried_locals(original):
        return None
    before, loop, after = assuming_no_nan(if_converted(original))
    stamped = set[Local]()
    while isinstance(blamed := find_folds(loop), Local):
        family = Family(loop, blamed)
        if blamed in stamped or not family.keeps_last:
            return None
        loop, stamp = _stamped(loop, family)
        stamped |= {blamed, stamp}
        before.append(Assign(stamp, integer(-1), declares=True))
    return before, loop, after


def _stamped(loop: For, family: Family) -> tuple[For, Stamp]:
    """Gives each member of the family a shadow, which gets the loop's index whenever the member gets a new value."""
    shadows = {member: Local(INT64) for member in family.members} | {family.variable: (stamp := Stamp(INT64))}

    @functools.cache
    def shadow(value: Expr) -> Expr:
        if not family.flows_into(value):
            return Expr(value.op, (), INT64) if value.op == "undefined" else loop.index
        return select(value.args[0], *map(shadow, value.args[1:])) if value.args else shadows[value.payload].value

    def extras(statement: Statement) -> Block:
        if isinstance(statement, Assign) and statement.variable in shadows:
            return [Assign(shadows[statement.variable], shadow(statement.value), statement.declares)]
        is_read = isinstance(statement, Let) and statement.value.op == "variable" and statement.value.payload in shadows
        return [Let(shadow(statement.value))] if is_read else []  # type: ignore[union-attr]

    return replace(loop, body=with_extras(loop.body, extras)), stamp
