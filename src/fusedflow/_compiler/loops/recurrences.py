"""Rewrites that shorten the chain of dependent instructions in a loop that must run one iteration at a time."""

from collections.abc import Sequence
from dataclasses import replace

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
)
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.scalar.expr import Expr, rarely, require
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
    for memory, subscript, load in accesses(loop.body):
        rivals = [store for store in stores if store.memory is memory]
        if not isinstance(load, Let) or any(index in is_computed for index in (subscript, *(s.index for s in rivals))):
            continue
        source = next(
            (
                s
                for s in loop.body[::-1]
                if any(s is rival for rival in rivals) and are_same(ranges, previous(s.index), subscript)
            ),
            None,
        )  # type: ignore[union-attr]
        if not isinstance(source, Store):
            continue
        # Nothing else may store to the element in between, and the first trip's load must be safe to make early.
        between = [previous(s.index) for s in rivals if order[id(s)] > order[id(source)]]
        between += [s.index for s in rivals if order[id(s)] < order[id(load)]]
        checks = [s for s in loop.body if isinstance(s, Check) and order[id(s)] < order[id(load)]]
        if all(are_apart(ranges, index, subscript) for index in between) and all(
            s.condition in is_computed for s in checks
        ):
            local = Local(memory.dtype, location=source.location)
            before += [
                Let(first := memory[Substitution({loop.index: ZERO})(subscript)]),
                Assign(local, first, declares=True),
            ]
            after.append(Assign(local, source.value))
            reads[load.value] = local.value
    body = [Let(reads[s.value]) if isinstance(s, Let) and s.value in reads else s for s in loop.body]
    return [*before, replace(loop, body=Substitution(reads).block([*body, *after]))]


def is_wrap(expr: Expr) -> bool:
    """Whether it is an index that counts from the end if it is negative."""
    test = expr.args[0] if expr.op == "select" else ZERO
    return test.op == "lt" and test.args[0] is expr.args[2] and known(test.args[1]) == 0


def with_rare_wraps(statements: Sequence[Statement]) -> Block:
    """Leaves the wrapping of a checked index to the slow path of its check, so that no access waits for it."""
    block: Block = []
    rename = Substitution()
    for original in statements:
        statement = rename.statement(original) if rename.exprs else original
        sides = statement.condition.args if isinstance(statement, Check) and statement.condition.op == "lt" else ()
        if isinstance(statement, If | For | While):
            statement = replace(statement, body=with_rare_wraps(statement.body))
        elif (
            isinstance(statement, Check) and sides and sides[0].op == "bitcast" and is_wrap(wrapped := sides[0].args[0])
        ):
            index = wrapped.args[2]
            statement = Let(
                rarely(index.bits >= sides[1], require(statement.condition, wrapped, statement.failure), index)
            )
            old = original.condition.args[0].args[0]  # type: ignore[union-attr]
            rename.exprs = {
                key: new for key, new in rename.exprs.items() if key.op in ("load", "variable") or is_wrap(key)
            }
            rename.exprs[old] = statement.value
        block.append(statement)
    return block
