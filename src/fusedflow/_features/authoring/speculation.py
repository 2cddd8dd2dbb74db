"""Turns a scalar body whose only control flow is branches into one expression, which joins any fused loop."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fusedflow._base.walks import postorder
from fusedflow._frontend.ops.elementwise import OF_UFUNC, WHERE
from fusedflow._frontend.ops.indexing import REQUIRE
from fusedflow._frontend.ops.transcendental import POWER, UNIFORM_POWER
from fusedflow._ir.dataflow import is_loop
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import is_total, is_view, node_cost
from fusedflow._ir.scalar.expr import Expr, Failure, literal, rarely
from fusedflow._ir.structural import CONSTANT, UNSET

# In the units of `Nest.cost`: the largest body to inline, and the cheapest side of a branch that is worth skipping.
_MAX_BODY_COST, _MIN_SKIPPED_COST = 2000, 40
_AND, _NOT = OF_UFUNC[np.bitwise_and], OF_UFUNC[np.invert]


class Speculated(NamedTuple):
    #: It has only elementwise nodes. Its outputs are the body's results, and then the condition of each failure.
    graph: DataflowGraph
    failures: list[Failure]


class _NeedsControlFlowError(Exception):
    pass


def _ancestors(*values: Value) -> list[Node]:
    """Returns the nodes that compute these values, in topological order."""
    return list(postorder([value.node for value in values], Node.dependencies))


def _cost(nodes: Iterable[Node]) -> int:
    return sum(node_cost(node) for node in nodes if node.inputs)


def _select(node: Node, condition: Value, new: Value, old: Value) -> Value:
    """The two sides of an `if` are two branches, of which the second has the opposite condition."""
    if old.node.op is WHERE and condition.node.op is _NOT and condition.node.inputs[0] == old.node.inputs[0]:
        return node.derive(WHERE, *old.node.inputs[:2], new)
    return node.derive(WHERE, condition, new, old)


def _flattened(
    graph: DataflowGraph, operands: Sequence[Value], path: Value | None, raised: list[tuple[Failure, Value]]
) -> list[Value]:
    """Computes both sides of every branch. Each check under `path` adds the condition of its failure to `raised`."""
    known = dict(zip(map(Value, graph.inputs), operands, strict=True))
    for node in (node for node in graph.nodes if Value(node) not in known):
        inputs = [known[value] for value in node.inputs]
        bare = node.rewired(tuple(inputs), ())
        if any(spec.shape for spec in node.specs):
            raise _NeedsControlFlowError
        if is_loop(node) and not node.attrs["repeats"]:
            taken = inputs[0] if path is None else bare.derive(_AND, path, inputs[0])
            news = _flattened(node.attrs["body"], inputs, taken, raised)
            found = [_select(bare, inputs[0], new, old) for new, old in zip(news, inputs, strict=False)]
        elif node.op is REQUIRE:
            failure, fails = node.attrs["failure"], bare.derive(_NOT, inputs[1])
            failure = failure.at(node.location)
            raised.append((failure, fails if path is None else bare.derive(_AND, path, fails)))
            found = inputs[:1]
        elif node.op is UNIFORM_POWER and inputs[1].node.op is not CONSTANT:  # Each element has its own exponent.
            found = [bare.derive(POWER, *inputs)]
        elif node.op is UNSET:
            found = [bare.derive(CONSTANT, value=np.zeros(*node.specs[0]))]
        elif node.op.marker or is_view(node):
            found = inputs[: len(node.specs)]
        elif node.op is CONSTANT or (isinstance(node.op.kind, Elementwise) and is_total(node)):
            found = [Value(bare)]
        else:
            raise _NeedsControlFlowError
        known.update(zip(node.results, found, strict=True))
    return [known[value] for value in graph.outputs]


def speculated(graph: DataflowGraph) -> Speculated | None:
    """Returns None if the body has a loop, an array or a step that is not safe to run in vain, or is very large."""
    raised: list[tuple[Failure, Value]] = []
    try:
        outputs = _flattened(graph, parameters := list(map(Value, graph.inputs)), None, raised)
    except _NeedsControlFlowError:
        return None
    outputs += [condition for _, condition in raised]
    if _cost(nodes := _ancestors(*parameters, *outputs)) > _MAX_BODY_COST:
        return None
    return Speculated(DataflowGraph(tuple(nodes), graph.inputs, tuple(outputs)), [failure for failure, _ in raised])


def scalar_function(graph: DataflowGraph) -> Callable[..., list[Expr]]:
    """Returns a function that builds the graph's outputs as scalar expressions.

    A costly side of a branch is computed only if some vector lane takes it.
    """
    # For each select with a costly side: 0 if that is the true side, and 1 if it is the false side.
    skipped: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op is WHERE:
            condition, *sides = (set(_ancestors(value)) for value in node.inputs)
            costs = [_cost(sides[0] - sides[1] - condition), _cost(sides[1] - sides[0] - condition)]
            if max(costs) >= _MIN_SKIPPED_COST:
                skipped[node] = costs.index(max(costs))

    def function(*operands: Expr) -> list[Expr]:
        known = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            args = [known[value.node] for value in node.inputs]
            if node.op is CONSTANT:
                known[node] = literal(node.attrs["value"], node.specs[0].dtype)
            elif node in skipped:
                known[node] = rarely(~args[0], args[2], args[1]) if skipped[node] else rarely(*args)
            elif isinstance(node.op.kind, Elementwise):
                known[node] = node.op.kind.body(*args, **node.attrs)
        return [known[value.node] for value in graph.outputs]

    return function
