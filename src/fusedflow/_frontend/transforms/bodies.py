"""Tracing a function into a subgraph of the current trace, and inlining such a graph on new operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedflow._base.locations import located
from fusedflow._base.walks import postorder
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, traced_value, wrap
from fusedflow._frontend.tracing.trace import Trace, attributed_to, tracing
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.properties import is_view, may_fail
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import CONSTANT, extract
from fusedflow.errors import TraceError


class ClosedGraph(NamedTuple):
    """A traced function after closure conversion, like JAX's `ClosedJaxpr`."""

    #: The graph's inputs are the function's parameters, followed by one for each captured value.
    graph: DataflowGraph
    #: The values of enclosing traces that the function uses.
    captured: list[Tensor]


def _sources(node: Node) -> list[Node]:
    return [value.node for value in node.inputs]


def trace_body(function: Callable[..., Sequence[Any]], specs: Sequence[Spec], subject: str) -> ClosedGraph:
    """Traces a function from tensors to a flat list of tensors. Error messages call it `subject`."""
    with tracing(open_trace()) as trace:
        parameters = [wrap(trace.parameter(spec), trace, Contiguity.DENSE, is_scalar=not spec.shape) for spec in specs]
        outputs = [traced_value(result) for result in function(*parameters)]
        if trace.variables_written:
            name = next(iter(trace.variables_written))._name
            raise TraceError(located(f"{subject} cannot assign to the variable {name!r}. Return the value instead"))
    return closed(trace, outputs, trace.parameters, keeps_checks=False)


def closed(trace: Trace, outputs: Sequence[Value], inputs: Sequence[Node], keeps_checks: bool = True) -> ClosedGraph:
    """The graph of a nested trace. If it `keeps_checks`, each node that may fail is one of its effects."""
    whole = trace.graph(inputs, outputs)
    checks = [node for node in whole.nodes if keeps_checks and node.inputs and may_fail(node)]
    own, effects = set(whole.nodes), list(dict.fromkeys([*whole.effects, *checks]))
    roots = filter(own.__contains__, [*effects, *(value.node for value in whole.outputs)])
    used = set(postorder(roots, lambda node: filter(own.__contains__, _sources(node))))
    # Keep the nodes in program order, in which an array is read before it is overwritten.
    graph, captured = extract(filter(used.__contains__, whole.nodes), whole.outputs, effects, inputs)
    return ClosedGraph(graph, list(map(tensor_of, captured)))


def with_own_views(body: ClosedGraph, subject: str) -> ClosedGraph:
    """The same function, which makes for itself the views and constants that it captured. They need not be stored."""

    def remade(value: Value) -> Tensor:
        is_free = value.node.op is CONSTANT or is_view(value.node)
        return applied(value.node, list(map(remade, value.node.inputs)))[0] if is_free else tensor_of(value)

    def function(*parameters: Tensor) -> list[Tensor]:
        return inline(body.graph, [*parameters, *(remade(traced_value(x)) for x in body.captured)])

    own = body.graph.inputs[: len(body.graph.inputs) - len(body.captured)]
    return trace_body(function, [node.specs[0] for node in own], subject)


def applied(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Records a node again, on other operands."""
    return [tensor_of(node.attrs["value"])] if node.op is CONSTANT else apply_multiple(node.op, *operands, **node.attrs)


def inline(
    graph: DataflowGraph, operands: Sequence[Any], apply_node: Callable[..., Sequence[Any]] = applied
) -> list[Any]:
    """Replays the graph on `operands`, with its checks. A custom `apply_node` may work on values other than tensors."""
    known = {Value(node): operand for node, operand in zip(graph.inputs, operands, strict=True)}
    trace, checks = open_trace(), {node: list[Node]() for node in graph.effects if not node.op.effectful}
    outer = trace.control
    for node in graph.nodes:
        if Value(node) not in known:
            first = len(trace.nodes)
            trace.control = (*outer, *(check for other in node.control for check in checks.get(other, ())))
            with attributed_to(node.location, node.device):
                known.update(zip(node.results, apply_node(node, [known[value] for value in node.inputs]), strict=True))
            trace.control = outer
            if node in checks:
                checks[node] = [new for new in trace.nodes[first:] if new.inputs and may_fail(new)]
                trace.effects += checks[node]
    return [known[value] for value in graph.outputs]
