"""Dependence analysis: whether two iterations of a loop can touch one element, of which one writes to it.

The test is conservative. Two accesses are independent if, along some axis, their positions provably differ.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from fusedflow._compiler.loops.trees import (
    Access,
    Layout,
    Substitution,
    accesses,
    body_of,
    counter,
    known,
    leaves_in,
    linear_combination,
    nested,
    passed_to_calls,
)
from fusedflow._ir.ranges import Bounds, Ranges, is_nonzero
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.statements import Allocate, Block, For, Invoke, Memory, Statement, Store

# With more pairs of accesses than this to one array, the loop is taken to be serial.
_MOST_PAIRS = 1500


def flat_index(subscript: Expr) -> Expr:
    return linear_combination(0, zip(subscript.args, subscript.payload.strides, strict=True))


def _axes(a: Expr, b: Expr) -> Sequence[tuple[Expr, Expr]]:
    return list(zip(a.args, b.args, strict=True)) if a.payload == b.payload else [(flat_index(a), flat_index(b))]


def are_apart(ranges: Ranges, a: Expr, b: Expr) -> bool:
    """Whether two subscripts never give the same element."""
    return any(is_nonzero(ranges.form(x).minus(ranges.form(y))) for x, y in _axes(a, b))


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


def is_overwritten_first(loop: For, memory: Memory) -> int:
    """The size of an array that each iteration fills before it reads any of it, and otherwise 0.

    Such scratch carries nothing from one iteration to the next, so each thread can have its own.
    """
    ranges, used = Ranges(ignores_overflow=True), [a for a in accesses(nested(loop.body)) if a.memory is memory]
    if memory in passed_to_calls(loop.body):
        return 0
    first = used[0]
    path = _path_to(first.statement, loop.body)
    layout: Layout = first.subscript.payload
    is_filled = isinstance(first.statement, Store) and not first.statement.adds
    if not is_filled or not all(isinstance(outer, For) for outer in path):
        return 0
    covered = {outer.index: known(outer.stop) for outer in path if isinstance(outer, For)}
    sizes = [(index, size) for index, size in zip(first.subscript.args, layout.shape, strict=True) if size > 1]
    if len(covered) != len(sizes) or dict(sizes) != covered:
        return 0
    filling = [access for access in accesses(nested(path[:1])) if access.memory is memory]
    if not all(are_same(ranges, access.subscript, first.subscript) for access in filling):
        return 0
    return layout.span


def _path_to(target: Statement, block: Sequence[Statement]) -> Block:
    """The statements round `target`, from the outermost in."""
    outer = next(s for s in block if any(inner is target for inner in nested([s])))
    return [] if outer is target else [outer, *_path_to(target, body_of(outer))]
