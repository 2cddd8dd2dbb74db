"""What can be told of a node from its kind."""

import functools
from collections.abc import Iterator
from typing import Any

from fusedflow.ir.graph import Graph, Node, Value
from fusedflow.ir.op import Concatenation, Elementwise, Loop, Overwrite, Reduction, View
from fusedflow.ir.spec import FUSED_DTYPES, DType
from fusedflow.scalar.expr import Failure, unknown, walk


@functools.lru_cache(maxsize=1024)
def _can_fail(kind: Elementwise, dtypes: tuple[DType, ...], attrs: tuple[tuple[str, Any], ...]) -> bool:
    return any(isinstance(expr.payload, Failure) for expr in walk([kind.body(*map(unknown, dtypes), **dict(attrs))]))


def is_total(node: Node) -> bool:
    """Whether it is known to give a result for any operands, and to do nothing else."""
    kind, dtypes = node.op.kind, tuple(value.spec.dtype for value in node.inputs)
    if isinstance(kind, Elementwise):
        is_fused = FUSED_DTYPES.issuperset([*dtypes, node.specs[0].dtype])
        return not is_fused or not _can_fail(kind, dtypes, tuple(node.attrs.items()))
    return node.op.marker or isinstance(kind, View | Reduction | Concatenation)


def has_body(node: Node) -> bool:
    return any(isinstance(attribute, Graph) for attribute in node.attrs.values())


def versions(value: Value) -> Iterator[Value]:
    """`value`, and back from it each value whose memory it could take over."""
    yield value
    while value.node.op.marker or isinstance(value.node.op.kind, Overwrite | Loop):
        value = value.node.inputs[value.position]
        yield value
