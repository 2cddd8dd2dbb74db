"""Common subexpression elimination."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fusedflow._ir.graph import DataflowGraph, Node, Value, rewrite
from fusedflow._ir.structural import PARAMETER

# Larger constants are compared by identity, which the tracer preserves for an array that is used twice.
COMPARED_BYTES = 4096


def attribute_key(attribute: Any) -> tuple[Any, ...]:
    """Returns a hashable key that compares numbers by their bits and type: 0.0 is not -0.0, and 1 is not True."""
    if isinstance(attribute, tuple):
        return tuple(map(attribute_key, attribute))
    if isinstance(attribute, np.ndarray | np.generic | float | complex):
        array = np.asarray(attribute)
        return (
            type(attribute),
            array.dtype,
            array.shape,
            array.tobytes() if array.nbytes <= COMPARED_BYTES else id(array),
        )
    return type(attribute), attribute


def merge_common_subexpressions(graph: DataflowGraph) -> DataflowGraph:
    """Keeps one of each set of nodes that compute the same thing."""
    first: dict[Hashable, Node] = {}

    def earlier(node: Node) -> tuple[Value, ...] | None:
        if node.op is PARAMETER or node.op.effectful:
            return None
        original = first.setdefault(
            (node.op, node.inputs, attribute_key(tuple(node.attrs.items())), node.control, node.device), node
        )
        return None if original is node else original.results

    return rewrite(graph, earlier)
