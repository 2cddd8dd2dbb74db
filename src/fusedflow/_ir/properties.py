"""Properties of a node that follow from its op's kind: its cost, and whether it fuses or can fail."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fusedflow._base.sizes import example
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Call, Concatenation, Elementwise, Gather, Loop, Overwrite, Reduction, View
from fusedflow._ir.scalar.expr import cost, unknown, walk
from fusedflow._ir.spec import DType

# Copies of a larger target would not stay in cache.
_CACHED_TARGET = 1 << 24
#: A scatter of fewer values than this is left to one thread.
LARGE_SCATTER = 1 << 19
# Each copy of a target needs this many values for each element, to pay for clearing it and reading it back.
_VALUES_PER_COPIED, _MOST_COPIES, _LONG_ROW = 4, 64, 64
# A second thread gains most, so two copies pay sooner. An assignment then has to fetch each element's last value.
_VALUES_PER_COMBINED, _VALUES_PER_ASSIGNED = 2, 5


@functools.lru_cache(maxsize=4096)
def _ops_and_cost(
    kind: Elementwise, dtypes: tuple[DType, ...], attrs: tuple[tuple[str, Any], ...]
) -> tuple[frozenset[str], int]:
    body = [kind.body(*map(unknown, dtypes), **dict(attrs))]
    return frozenset(expr.op for expr in walk(body)), cost(body)


def _ops_and_cost_of(node: Node) -> tuple[frozenset[str], int]:
    attrs = tuple([(name, example(value)) for name, value in node.attrs.items()])
    return _ops_and_cost(node.op.kind, tuple([value.spec.dtype for value in node.inputs]), attrs)


def scalar_ops(node: Node) -> frozenset[str]:
    """The primitives in the body of an elementwise node."""
    return _ops_and_cost_of(node)[0]


def node_cost(node: Node) -> int:
    """Estimates the cost of one output element of an elementwise node or a gather."""
    return 4 * len(node.inputs) if isinstance(node.op.kind, Gather) else _ops_and_cost_of(node)[1]


def is_view(node: Node) -> bool:
    return isinstance(node.op.kind, View)


def is_running_total(node: Node) -> bool:
    """Whether it is one that has something to combine."""
    return bool(node.op.fuses_as and node.specs[0].size and node.specs[0].shape[node.attrs["axis"]] > 1)


def is_fused(node: Node) -> bool:
    """Whether a kernel can compute the node. Empty nodes are excluded, so a kernel's loops run at least once."""
    kind = node.op.kind
    if kind is None or isinstance(kind, Loop | Call) or (isinstance(kind, Overwrite) and not node.inputs[1].spec.size):
        return False
    return 0 not in node.specs[0].shape


def is_total(node: Node) -> bool:
    """Whether the node is known to be a total function: it never fails, and has no side effect."""
    if isinstance(kind := node.op.kind, Elementwise):
        return "require" not in scalar_ops(node)
    return node.op.marker or isinstance(kind, View | Reduction | Concatenation)


def may_fail(node: Node) -> bool:
    """Whether the node can raise an error that depends on its operands' values."""
    if isinstance(node.op.kind, Elementwise):
        return not is_total(node)
    if isinstance(node.op.kind, Call):
        return node.attrs["failure"] is not None
    return node.op.may_fail or any(may_fail(inner) for body in bodies(node).values() for inner in body.nodes)


def bodies(node: Node) -> dict[str, DataflowGraph]:
    """Returns the graphs among the node's attributes, such as a loop's body or the branches of a `cond`."""
    return {name: attribute for name, attribute in node.attrs.items() if isinstance(attribute, DataflowGraph)}


def has_side_effects(graph: DataflowGraph) -> bool:
    """Whether any of a graph's effects is more than a check."""
    return any(node.op.effectful for node in graph.effects)


def alias_chain(value: Value) -> Iterator[Value]:
    """Yields `value`, and then each earlier value whose buffer it could reuse by updating it in place."""
    yield value
    while value.node.op.marker or isinstance(value.node.op.kind, Overwrite | Loop):
        value = value.node.inputs[value.position]
        yield value


def reused_nodes(graph: DataflowGraph) -> set[Node]:
    """The nodes whose elements may be read more than once."""
    uses = Counter(value.node for node in graph.nodes for value in node.inputs * (1 + is_view(node)))
    return {node for node, count in uses.items() if count > 1}


def is_large_scatter(node: Node) -> bool:
    """Whether threads may share it by destination, which only a native loop can do."""
    if not isinstance(node.op.kind, Overwrite) or len(node.inputs) < 3:
        return False
    new, index = (value.spec for value in node.inputs[1:3])
    is_in_order = all(op.name != "transpose" for op, _ in node.attrs["path"])
    return is_in_order and new.size >= LARGE_SCATTER and index.size > 1


def private_copies(node: Node) -> int:
    """How many copies of its target a large scatter can afford. It follows from sizes alone, and so do the results."""
    if not is_large_scatter(node):
        return 0
    target, new, index = (value.spec for value in node.inputs[:3])
    if target.nbytes > _CACHED_TARGET or new.size >= _LONG_ROW * index.size:
        return 0
    assert isinstance(node.op.kind, Overwrite)
    fewest = _VALUES_PER_COMBINED if node.op.kind.combine else _VALUES_PER_ASSIGNED
    affordable, otherwise = new.size // (_VALUES_PER_COPIED * target.size), 2 * (new.size >= fewest * target.size)
    return next((count for count in (_MOST_COPIES, 16, 8, 4, 2) if affordable >= count * max(count // 8, 1)), otherwise)
