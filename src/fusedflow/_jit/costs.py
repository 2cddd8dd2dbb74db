"""Whether a part of a function is worth a call of its own. Times are estimates in microseconds."""

from collections.abc import Sequence

from fusedflow._ir.graph import Node
from fusedflow._ir.op import Elementwise, Overwrite, Reduction
from fusedflow._ir.properties import is_fused, is_view, node_cost
from fusedflow._ir.structural import under_views

# What NumPy takes for a call on arrays, for one on scalars, and for each element of a cheap op.
_ARRAY_CALL, _SCALAR_CALL, _ELEMENT = 0.6, 0.06, 0.0006
# What a region takes beside its kernels, what each array adds, and what a step that NumPy runs for it adds.
_REGION, _OPERAND, _NUMPY_STEP = 7.0, 0.4, 5.0


def _elements(node: Node) -> int:
    kind = node.op.kind
    return (
        node.inputs[1]
        if isinstance(kind, Overwrite)
        else node.inputs[0]
        if isinstance(kind, Reduction)
        else node.results[0]
    ).spec.size


def saving(nodes: Sequence[Node]) -> float:
    """What Python would spend on these nodes that a kernel does not."""
    total = 0.0
    for node in nodes:
        if not node.inputs or is_view(node) or node.op.marker:
            continue
        if node.op.effectful or "body" in node.attrs:  # Called from Python, control flow is traced each time.
            total += _REGION * 10
        elif not is_fused(node):
            total -= _NUMPY_STEP
        elif (count := _elements(node)) == 1:
            total += _SCALAR_CALL
        elif any(under_views(value).spec.size > 1 for value in node.inputs):
            weight = 1 + node_cost(node) / 20 if isinstance(node.op.kind, Elementwise) else 1
            total += _ARRAY_CALL + _ELEMENT * count * weight
    return total


def overhead(nodes: Sequence[Node], operands: int) -> float:
    """What a region costs, with the one pass over its data that any kernel makes."""
    largest = max(
        (_elements(node) for node in nodes if node.inputs and is_fused(node) and not is_view(node)), default=0
    )
    return _REGION + _OPERAND * operands + _ELEMENT * largest * 1.1
