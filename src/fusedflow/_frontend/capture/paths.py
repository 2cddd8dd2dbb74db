"""The paths through a frame. After a branch on data there are several, which run in the order of their positions.

The path that is furthest behind always goes next, so paths that reach one instruction are merged before it runs.
"""

from __future__ import annotations

import copy
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.merging import merge_all
from fusedflow._frontend.capture.predicates import union
from fusedflow._frontend.capture.values import MISSING
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.predicates import Predicate


@dataclass
class Path:
    #: The index of its next instruction.
    next: int
    #: The same, unless it has jumped back to the head of a loop and waits there for the rest of the body.
    position: float
    variables: MutableMapping[str, Any]
    stack: list[Any]
    predicate: Predicate | None

    def copy(self, **changes: Any) -> Path:
        return replace(self, variables=copy.copy(self.variables), stack=list(self.stack), **changes)


def merge(capture: Capture, paths: Sequence[Path], live: frozenset[str]) -> Path:
    """One path for several that are at one position. Only the `live` variables keep their values."""
    old, *others = paths
    for new in others:
        with under(new.predicate):
            both, variables = merge_all(capture, old.predicate), copy.copy(old.variables)
            for name in sorted(old.variables.keys() | new.variables.keys()):
                values = [path.variables.get(name, MISSING) for path in (new, old)] if name in live else [MISSING] * 2
                variables[name] = both(*values)
            stack = list(map(both, new.stack, old.stack))
        old = Path(old.next, old.position, variables, stack, union([old.predicate, new.predicate]))
    return old
