"""Predicates: the conditions under which nodes are recorded, on the sides of Python's branches on data.

They form a tree, in which each holds only if its parent does. None is the root, and always holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusedflow._ir.graph import Value
from fusedflow._ir.op import Op
from fusedflow._ir.ranges import Facts


def _never_run(*_: object) -> None:
    raise AssertionError("a move is a carry of a branch by the time that a graph runs")


#: `move(new, old)` is `new` if the predicate that it is recorded under holds, and otherwise `old`.
MOVE = Op("move", _never_run, lambda new, _old: new, linear=True)


@dataclass(eq=False)
class Predicate:
    parent: Predicate | None
    #: It has a meaning only where the parent holds.
    condition: Value
    #: What is known of integers where it holds.
    facts: Facts
    #: The other side of its branch.
    opposite: Predicate | None = None
    #: If it is a union: the predicates, no two of which hold at once, that it is the union of.
    members: Sequence[Predicate] = ()


def lineage(predicate: Predicate | None) -> list[Predicate]:
    """The predicate and its ancestors, from the outermost in."""
    chain = []
    while predicate is not None:
        chain.append(predicate)
        predicate = predicate.parent
    return chain[::-1]


def simplest_union(predicates: Sequence[Predicate | None]) -> list[Predicate | None]:
    """Replaces each pair of opposite predicates by its parent, for as long as there is such a pair."""
    found = list(predicates)
    while None not in found:
        side = next((p for p in found if p and p.opposite and p.opposite in found), None)
        # A union is opened only when that is of use, since the paths below it still refer to it.
        union = next((p for p in found if p and p.members and len(found) > 1), None)
        if side:
            found = [side.parent, *(p for p in found if p is not side and p is not side.opposite)]
        elif union:
            found = [*union.members, *(p for p in found if p is not union)]
        else:
            return found
    return [None]
