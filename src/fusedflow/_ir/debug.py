"""The hooks that run after each stage of the compiler. Two environment variables, read at import, turn them on.

`FUSEDFLOW_VERIFY=1` verifies each graph and statement tree, and `FUSEDFLOW_DUMP=1` prints each stage to stderr.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec

from fusedflow._base.config import parse_bool
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.listing import list_statements
from fusedflow._ir.printing import format_graph
from fusedflow._ir.statements import Statement
from fusedflow._ir.verify_graph import graph_violations
from fusedflow._ir.verify_statements import statement_violations

P = ParamSpec("P")

VERIFY, DUMP = (parse_bool(os.environ.get(name) or False, name) for name in ("FUSEDFLOW_VERIFY", "FUSEDFLOW_DUMP"))
_MOST_REPORTED = 10


class VerificationError(AssertionError):
    """A stage of the compiler has produced invalid IR. This is a bug in fusedflow or in an op's rules."""


def dump(stage: str, describe: Callable[P, str], *args: P.args, **kwargs: P.kwargs) -> None:
    """Prints `describe(*args)` under the name of the stage. If dumping is off, `describe` is not called."""
    if DUMP:
        sys.stderr.write(f"=== after {stage} ===\n{describe(*args, **kwargs)}\n\n")


def check_graph(stage: str, graph: DataflowGraph) -> DataflowGraph:
    """Dumps and verifies the graph that `stage` has produced, as far as those are turned on, and returns it."""
    dump(stage, format_graph, graph)
    if VERIFY:
        _raise_if_any(graph_violations(graph), f"invalid graph after {stage}")
    return graph


def check_statements(stage: str, statements: Sequence[Statement]) -> None:
    """Dumps and verifies the statement tree that `stage` has produced, as far as those are turned on."""
    dump(stage, lambda: list_statements(statements).text)
    if VERIFY:
        _raise_if_any(statement_violations(statements), f"invalid statement tree after {stage}")


def _raise_if_any(violations: Iterable[str], heading: str) -> None:
    if messages := list(violations):
        lines = [f"{heading}:", *messages[:_MOST_REPORTED], "Set FUSEDFLOW_DUMP=1 to print every stage."]
        raise VerificationError("\n  ".join(lines))
