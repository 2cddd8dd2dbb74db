"""Native forms of the ops that NumPy otherwise runs: loops, unrolled arithmetic, and calls of NumPy's C routines."""

import functools
from typing import Any

from fusedflow._frontend.expansions import linalg, sequences
from fusedflow._frontend.ops.rules import lower_to_function
from fusedflow._ir.graph import Node, Value

#: Each op's expansion takes its operands and attributes, and the specs of its results as `specs`.
_EXPANSIONS: dict[Any, Any] = linalg.EXPANSIONS | sequences.EXPANSIONS


def expand(node: Node) -> list[Value] | None:
    if not all(spec.size for spec in (*node.specs, *(value.spec for value in node.inputs))):
        return None
    return lower_to_function(node, functools.partial(_EXPANSIONS[node.op], specs=node.specs, **node.attrs))
