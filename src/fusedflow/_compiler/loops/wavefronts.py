"""Unroll-and-jam with a skew, for a recurrence along rows, such as a table of dynamic programming.

Each element waits for the one before it. With several rows under way, each a few elements behind the one above, the
processor works on that many chains at once. Every element is computed just as before.
"""

import itertools
from dataclasses import replace

from fusedflow._compiler.loops.dependence import are_apart
from fusedflow._compiler.loops.folds import carried_locals
from fusedflow._compiler.loops.recurrences import with_forwarded_stores
from fusedflow._compiler.loops.transforms import perfect_nest
from fusedflow._compiler.loops.trees import (
    ZERO,
    Substitution,
    accesses,
    counter,
    integer,
    leaves_in,
    linear_combination,
    nested,
)
from fusedflow._ir.ranges import Bounds, Ranges
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.statements import Block, For, If, Store

#: How many rows are under way at once.
ROWS = 4
# A row that is just one element behind would wait for each store of the row above.
_LAGS = (2, 3, 4)
# A longer body has enough independent work of its own.
_MOST_STATEMENTS = 24


def _keeps_order(outer: For, inner: For, lag: int) -> bool:
    """Whether no row touches an element before a row above it has finished with that."""
    used, ranges = list(accesses(nested(inner.body))), Ranges(ignores_overflow=True)
    for below in range(1, ROWS):
        early = Substitution({leaf: Expr("unknown", (), leaf.dtype) for leaf in leaves_in(outer.body)})
        early.exprs[outer.index] = outer.index + below
        early.exprs[inner.index] = Expr("index", (), INT64, Bounds(ZERO, inner.index - lag * below))
        for a, b in itertools.product(used, used):
            is_hazard = a.memory is b.memory and Store in (type(a.statement), type(b.statement))
            if is_hazard and not are_apart(ranges, a.subscript, early(b.subscript)):
                return False
    return True


def as_wavefront(outer: For) -> Block | None:
    """The same nest with several rows under way, or None if that is not possible or gains nothing."""
    if (inner := perfect_nest(outer)) is None or len(list(nested(inner.body))) > _MOST_STATEMENTS:
        return None
    if carried_locals(outer) or carried_locals(inner) or len(with_forwarded_stores(inner)) == 1:
        return None
    if (lag := next((lag for lag in _LAGS if _keeps_order(outer, inner, lag)), None)) is None:
        return None
    length, lead = inner.stop, lag * (ROWS - 1)

    def part(row: Expr, first: Expr, step: Expr) -> tuple[Block, Block]:
        """The statements before the loop over a row, and those for its element `first + step`."""
        places = {outer.index: row, inner.index: linear_combination(0, [(first, 1), (step, 1)])}
        rename = Substitution(places, copies_leaves=True)
        return list(map(rename.statement, outer.body[:-1])), list(map(rename.statement, inner.body))

    def along(rows: list[tuple[Expr, Expr]], trips: Expr) -> Block:
        step = counter(trips)
        before, bodies = zip(*(part(row, first, step) for row, first in rows), strict=True)
        loop = replace(inner, index=step, stop=trips, body=list(itertools.chain(*bodies)), location=None)
        return [*itertools.chain(*before), loop]

    def repeated(index: Expr, body: Block) -> For:
        return For(index, ZERO, index.payload.stop, body)

    groups = select(length > lead, outer.stop / ROWS, 0)
    group, up, down = counter(groups), counter(integer(ROWS - 1)), counter(integer(ROWS - 1))
    top, last = group * ROWS, counter(rest := outer.stop - groups * ROWS)
    body = [
        repeated(up, along([(top + up, ZERO)], lead - up * lag)),
        *along([(top + row, integer(lead - row * lag)) for row in range(ROWS)], length - lead),
        repeated(down, along([(top + down + 1, length - (down + 1) * lag)], (down + 1) * lag)),
    ]
    remainder = repeated(last, along([(groups * ROWS + last, ZERO)], length))
    return [If(groups > 0, [repeated(group, body)]), If(rest > 0, [remainder])]
