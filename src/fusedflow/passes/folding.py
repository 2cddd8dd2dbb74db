import numpy as np

from fusedflow.ir.graph import Graph, Node, Value, rewrite
from fusedflow.ir.interpreter import evaluate
from fusedflow.ir.structural import BROADCAST, CONSTANT


def _folded(node: Node) -> list[Value] | None:
    if not node.inputs or node.op.effectful:
        return None
    if all(spec.size == 0 for spec in node.specs):
        arrays = [np.empty(*spec) for spec in node.specs]
    # A broadcast is free in a kernel, and as a constant it would fill memory.
    elif node.op is not BROADCAST and all(value.node.op is CONSTANT or not value.spec.size for value in node.inputs):
        operands = [value.node.attrs["value"] if value.spec.size else np.empty(*value.spec) for value in node.inputs]
        arrays = evaluate(node.op, operands, node.attrs, node.location)
    else:
        return None
    return [node.derive(CONSTANT, value=array) for array in arrays]


def fold_constants(graph: Graph) -> Graph:
    """Evaluates nodes whose operands are constant or empty. No later stage has to loop over nothing."""
    return rewrite(graph, _folded)


def _simplified(node: Node) -> list[Value] | None:
    cheaper = node.op.simplify(node) if node.op.simplify else None
    # A replacement that is an old node would not wait for this one's control inputs.
    return None if cheaper is None or (node.control and cheaper in node.inputs) else [cheaper]


def simplify(graph: Graph) -> Graph:
    """Applies each op's own rule for a cheaper form."""
    return rewrite(graph, _simplified)
