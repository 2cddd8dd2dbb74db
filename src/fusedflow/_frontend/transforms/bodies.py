"""A function traced into a graph of its own, within a trace, and such a graph applied to new operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusedflow._base.locations import located
from fusedflow._base.walks import postorder
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, traced_value, wrap
from fusedflow._frontend.tracing.trace import charged_to, current_trace, tracing
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import Graph, Node, Value, rewrite
from fusedflow._ir.properties import bodies
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import CONSTANT
from fusedflow.errors import TraceError


class Body(NamedTuple):
    #: Its inputs are the function's parameters, and then one for each captured value.
    graph: Graph
    #: The values of enclosing traces that it uses.
    captured: list[Tensor]


def _sources(node: Node) -> list[Node]:
    return [value.node for value in node.inputs]


def trace_body(function: Callable[..., Sequence[Any]], specs: Sequence[Spec], subject: str) -> Body:
    """Traces a function from tensors to a flat list of them."""
    outer = current_trace()
    assert outer is not None
    with tracing(outer.user_graph, outer.value_of, outer) as trace:
        parameters = [wrap(trace.parameter(spec), trace, Layout.DENSE, is_scalar=not spec.shape) for spec in specs]
        outputs = [traced_value(result) for result in function(*parameters)]
        if trace.variables_written:
            name = next(iter(trace.variables_written))._name
            raise TraceError(located(f"{subject} cannot assign to the variable {name!r}. Return the value instead"))
        own, values = set(trace.nodes), dict[Value, Value]()
        captured: list[Value] = []

        def inside(value: Value) -> Value:
            if value not in values:
                captured.append(value)
                values[value] = trace.parameter(value.spec)
            return values[value]

        nodes = list(trace.parameters)
        values.update((Value(node), Value(node)) for node in nodes)
        roots = [*trace.effects, *(value.node for value in outputs)]
        used = set(postorder(filter(own.__contains__, roots), lambda n: filter(own.__contains__, _sources(n)), nodes))
        # In the program's own order, in which an array is read before it is overwritten.
        for old in [node for node in trace.nodes if node in used]:
            earlier = [node for node in nodes if node.op.effectful][-1:] if old.op.effectful else []
            nodes.append(old.rewired(tuple(map(inside, old.inputs)), tuple(earlier)))
            values.update(zip(old.results, nodes[-1].results, strict=True))
        results = tuple(map(inside, outputs))
    nodes = [*trace.parameters, *nodes[len(specs) :]]
    effects = tuple(node for node in nodes if node.op.effectful)
    return Body(Graph(tuple(nodes), tuple(trace.parameters), results, effects), list(map(tensor_of, captured)))


def without_effects(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """The part of `graph` that computes `outputs`."""

    def silenced(node: Node) -> Sequence[Value] | None:
        if not node.op.effectful:
            return None
        inner = {name: without_effects(g, g.outputs) for name, g in bodies(node).items()}
        return replace(node, op=replace(node.op, effectful=False), attrs={**node.attrs, **inner}).results

    used = set(postorder([*graph.inputs, *(value.node for value in outputs)], _sources))
    nodes = (node for node in graph.nodes if node in used)
    return rewrite(Graph(tuple(nodes), graph.inputs, tuple(outputs)), silenced)


def _applied(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensor_of(node.attrs["value"])] if node.op is CONSTANT else apply_multiple(node.op, *operands, **node.attrs)


def inline(graph: Graph, operands: Sequence[Any], apply_node: Callable[..., Sequence[Any]] = _applied) -> list[Any]:
    """Applies each node again, in order. With `apply_node`, operands and results are whatever that works with."""
    known = {Value(node): operand for node, operand in zip(graph.inputs, operands, strict=True)}
    for node in graph.nodes:
        if Value(node) not in known:
            with charged_to(node.location, node.device):
                known.update(zip(node.results, apply_node(node, [known[value] for value in node.inputs]), strict=True))
    return [known[value] for value in graph.outputs]
