"""Constant folding and algebraic simplification."""

import math
from collections import Counter
from contextvars import ContextVar

import numpy as np

from fusedflow._base.sizes import SizedArray, computed, pinned
from fusedflow._base.structure import map_leaves
from fusedflow._ir.graph import DataflowGraph, Node, Value, rewrite
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import bodies
from fusedflow._ir.rewrites import REWRITES, Rewrite
from fusedflow._ir.spec import Array, broadcast_shapes
from fusedflow._ir.structural import BROADCAST, CONSTANT, uniform_constant, view_base

# Plugins' rewrites may undo one another.
_MOST_ROUNDS = 12

#: If it is set, it counts the rewrites that fire.
FIRED: ContextVar[Counter[Rewrite] | None] = ContextVar("fusedflow_fired", default=None)


def _folded(node: Node) -> list[Value] | None:
    if not node.inputs or node.op.effectful or bodies(node):
        return None
    if all(spec.size == 0 for spec in node.specs):
        arrays = [np.empty(*spec) for spec in node.specs]
    # A broadcast is not folded: it costs nothing in a kernel, whereas as a constant it would fill memory.
    elif node.op is not BROADCAST and all(value.node.op is CONSTANT or not value.spec.size for value in node.inputs):
        operands = [value.node.attrs["value"] if value.spec.size else np.empty(*value.spec) for value in node.inputs]
        try:
            arrays = _evaluated(node, operands)
        except Exception:
            if all(operand.size for operand in operands):
                return None  # It may be in a branch that is never taken. If not, the run raises this again.
            raise
    else:
        return _before_broadcast(node) if isinstance(node.op.kind, Elementwise) else None
    return [node.derive(CONSTANT, value=array) for array in arrays]


def _evaluated(node: Node, operands: list[Array]) -> list[Array]:
    if SizedArray in map(type, operands) and [spec.size for spec in node.specs] == [1]:
        op, attrs = node.op, {name: map_leaves(pinned, value) for name, value in node.attrs.items()}
        return [computed(lambda *arrays: evaluate(op, arrays, attrs)[0], *operands)]
    return evaluate(node.op, list(map(pinned, operands)), node.attrs, node.location)


def _unbroadcast(value: Value) -> Value:
    if (constant := uniform_constant(value)) is not None:
        source = view_base(value)
        return source.node.derive(CONSTANT, value=constant) if source.spec.shape else source
    while value.node.op is BROADCAST:
        value = value.node.inputs[0]
    return value


def _before_broadcast(node: Node) -> list[Value] | None:
    """Rewrites `op(broadcast(x), ...)` to `broadcast(op(x, ...))`. Gradients and `vmap` make many such nodes."""
    if any(view_base(value) == value or value.node.control for value in node.inputs):
        return None
    sources = [_unbroadcast(value) for value in node.inputs]
    shape = broadcast_shapes([source.spec.shape for source in sources])
    if math.prod(shape) >= node.specs[0].size:
        return None
    operands = [
        source if source.spec.shape == shape else node.derive(BROADCAST, source, shape=shape) for source in sources
    ]
    small = node.derive(node.op, *operands, **node.attrs)
    (small,) = _folded(small.node) or [small]
    return [node.derive(BROADCAST, small, shape=node.specs[0].shape)]


def fold_constants(graph: DataflowGraph) -> DataflowGraph:
    """Evaluates the nodes whose operands are constant or empty, so that no later stage sees an empty loop."""
    return rewrite(graph, _folded)


def _rewritten(node: Node, is_early: bool) -> list[Value] | None:
    for each in REWRITES.by_root.get(node.op.name, ()):
        if each.is_early == is_early and (new := each.rule(node)) is not None:
            if (fired := FIRED.get()) is not None:
                fired[each] += 1
            return [new]
    return None


def apply_patterns(graph: DataflowGraph) -> DataflowGraph:
    """Applies the rewrites that were written as array code."""
    REWRITES.discover()
    for _ in range(_MOST_ROUNDS * any(each.is_early for each in REWRITES.all().values())):
        if (new := rewrite(graph, lambda node: _rewritten(node, is_early=True))) is graph:
            break
        graph = new
    return graph


def _simplified(node: Node) -> list[Value] | None:
    cheaper: Value | list[Value] | None = _rewritten(node, is_early=False)
    cheaper = cheaper or (node.op.simplify(node) if node.op.simplify else None)
    return cheaper if cheaper is None or isinstance(cheaper, list) else [cheaper]


def simplify(graph: DataflowGraph) -> DataflowGraph:
    """Applies the other rewrites and each op's `simplify` rule, also to the nodes that those make."""
    while (new := rewrite(graph, _simplified)) is not graph:
        graph = new
    return graph
