"""Dependence analysis: whether two iterations of a loop can touch one element, of which one writes to it.

The test is conservative. Two accesses are independent if, along some axis, their positions provably differ.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fusedflow._base.walks import postorder
from fusedflow._compiler.loops.trees import (
    Access,
    Substitution,
    accesses,
    counter,
    leaves_in,
    linear_combination,
    nested,
    passed_to_calls,
)
from fusedflow._ir.ranges import Bounds, Linear, Ranges, is_nonnegative, is_nonzero
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.statements import Allocate, For, Invoke, Memory, Store

# With more pairs of accesses than this to one array, the loop is taken to be serial.
_MOST_PAIRS = 1500


def flat_index(subscript: Expr) -> Expr:
    return linear_combination(0, zip(subscript.args, subscript.payload.strides, strict=True))


def _axes(a: Expr, b: Expr) -> Sequence[tuple[Expr, Expr]]:
    return list(zip(a.args, b.args, strict=True)) if a.payload == b.payload else [(flat_index(a), flat_index(b))]


def are_apart(ranges: Ranges, a: Expr, b: Expr) -> bool:
    """Whether two subscripts never give the same element."""
    gaps = [ranges.form(x).minus(ranges.form(y)) for x, y in _axes(a, b)]
    # Where two gaps are both zero, so are their sum and difference. That tells diagonals apart.
    pairs = itertools.combinations([gap for gap in gaps if gap.terms], 2)
    mixed = (x.plus(y, sign) for x, y in pairs for sign in (1, -1))
    if any(map(is_nonzero, itertools.chain(gaps, mixed))):
        return True
    return any(_are_in_other_rows(ranges, x, y) for x, y in _axes(a, b))


def _are_in_other_rows(ranges: Ranges, a: Expr, b: Expr) -> bool:
    """Delinearization: `i * n + j` is a row and a column, if `0 <= j < n`."""

    def splits(position: Expr) -> Iterator[tuple[Expr, Linear, Linear]]:
        terms = postorder([position], lambda expr: expr.args if expr.op == "add" else ())
        for product in (term for term in terms if term.op == "mul"):
            column = ranges.form(position).minus(ranges.form(product))
            for width, row in (product.args, product.args[::-1]):
                if is_nonnegative(column) and is_nonnegative(ranges.form(width).minus(column).minus(1)):
                    yield width, ranges.form(row), column

    return any(
        x[0] is y[0] and (is_nonzero(x[1].minus(y[1])) or is_nonzero(x[2].minus(y[2])))
        for x, y in itertools.product(splits(a), splits(b))
    )


def are_same(ranges: Ranges, a: Expr, b: Expr) -> bool:
    return all(ranges.form(x) == ranges.form(y) for x, y in _axes(a, b))


def _later_iteration(loop: For, distance: int) -> Substitution:
    """Renames everything that a loop defines, so that it stands for the same thing in some later iteration."""
    rename = Substitution(
        {leaf: Expr("unknown", (), leaf.dtype) for leaf in leaves_in(loop.body) if leaf.op != "index"}
    )
    rename.exprs[loop.index] = Expr("index", (), INT64, Bounds(loop.index + distance, loop.index.payload.stop))
    for inner in nested(loop.body):
        if isinstance(inner, For):
            rename.exprs[inner.index] = counter(rename(inner.index.payload.stop))
    return rename


def conflicts(loop: For, distance: int = 1) -> dict[Memory, Store | Invoke]:
    """The arrays through which iterations `distance` or more apart may depend, each with a statement to blame."""
    every = list(nested(loop.body))
    private = {statement.memory for statement in every if isinstance(statement, Allocate)}
    written = {statement.memory for statement in every if isinstance(statement, Store)} - private
    ranges, later = Ranges(ignores_overflow=True), _later_iteration(loop, distance)
    groups: dict[Memory, dict[object, Access]] = defaultdict(dict)
    for access in accesses(every):
        if access.memory in written:
            key = type(access.statement), access.subscript.payload, *map(ranges.form, access.subscript.args)
            groups[access.memory][key] = access

    found: dict[Memory, Store | Invoke] = {m: c for m, c in passed_to_calls(loop.body).items() if m not in private}
    for memory, group in groups.items():
        stores = [access.statement for access in group.values() if isinstance(access.statement, Store)]
        for count, (store, other) in enumerate(itertools.product(stores, group.values())):
            a, b = store.index, other.subscript
            if count > _MOST_PAIRS or not (are_apart(ranges, a, later(b)) and are_apart(ranges, later(a), b)):
                found[memory] = store
                break
    return found
