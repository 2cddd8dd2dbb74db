"""Loop optimizations: dropping dead carries, sinking constants and views into a body, and hoisting invariants."""

from collections.abc import Callable
from dataclasses import replace

from fusedflow._base.walks import postorder
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.identity import remove_identities
from fusedflow._compiler.passes.outputs import give_outputs_own_memory
from fusedflow._compiler.passes.rotation import rotated
from fusedflow._ir.dataflow import Flow, is_loop, upstream, with_live_carries
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node, rewrite
from fusedflow._ir.op import Gather, View
from fusedflow._ir.properties import is_total
from fusedflow._ir.structural import CONSTANT, IOTA, PARAMETER, UNSET, uniform_constant, view_base


def optimize_loops(graph: DataflowGraph, optimize: Callable[[DataflowGraph], DataflowGraph]) -> DataflowGraph:
    """Optimizes each loop of the graph. `optimize` is run on each body, before the loops nested in that body."""
    loops = list(filter(is_loop, graph.nodes))
    if not loops:
        return graph
    used = upstream(graph, graph.outputs, Flow.EFFECTS)
    bodies = (with_live_carries(loop.attrs["body"], [y in used for y in loop.results], Flow.EFFECTS) for loop in loops)

    def optimized(node: Node) -> list[Value] | None:
        return optimized_loop(node, remove_dead_code(next(bodies)), optimize) if is_loop(node) else None

    graph = remove_dead_code(rewrite(graph, optimized))
    return graph if (new := rewrite(graph, rotated)) is graph else optimize_loops(remove_dead_code(new), optimize)


def _is_free(value: Value) -> bool:
    """Whether the value needs no memory of its own: it is a view, an iota or a scalar constant."""
    op = value.node.op
    return isinstance(op.kind, View) or op is IOTA or (op is CONSTANT and value.spec.size == 1)


def _views_behind(value: Value) -> list[Node]:
    return list(postorder([value.node], lambda node: [node.inputs[0].node] if isinstance(node.op.kind, View) else []))[
        :0:-1
    ]


def optimized_loop(loop: Node, body: DataflowGraph, optimize: Callable[[DataflowGraph], DataflowGraph]) -> list[Value]:
    """The results of a loop that has been given a new body, and optimized. The first is always the new loop's."""
    body = remove_identities(body)
    changing = [
        place for place, output in enumerate(body.outputs) if output.node is not body.inputs[place] or not place
    ]
    carries = [body.inputs[place] for place in changing]
    outer = {node: value for node, value in zip(body.inputs, loop.inputs, strict=True) if node not in carries}
    invariants: dict[Value, Node] = {}

    def inside(value: Value, is_table: bool = False) -> Value:
        """Returns the body's counterpart of a value from outside the loop.

        Views and scalar constants are copied in, where they cost nothing and can be simplified. A reshaped table of a
        gather stays outside, since it may need a copy in another layout.
        """
        is_table = is_table and any(view.op.name == "reshape" for view in _views_behind(value))
        chain = _views_behind(value) if not is_table or uniform_constant(value) is not None else []
        value = chain[-1].inputs[0] if chain else value
        if _is_free(value) and (not is_table or uniform_constant(value) is not None):
            inner = Value(replace(value.node, control=()))
        else:
            if value not in invariants:
                invariants[value] = make_node(PARAMETER, (), {"spec": value.spec}, loop.location)
            inner = Value(invariants[value])
        for view in reversed(chain):
            inner = Value(replace(view, inputs=(inner,), control=()))
        return inner

    def replaced(body: DataflowGraph, replacements: dict[Node, Value]) -> DataflowGraph:
        tables = {view_base(node.inputs[0]).node for node in body.nodes if isinstance(node.op.kind, Gather)}
        found = ([inside(replacements[node], node in tables)] if node in replacements else None for node in body.nodes)
        body = remove_dead_code(rewrite(body, lambda _: next(found)))
        present = set(body.nodes)
        return replace(body, inputs=(*carries, *(node for node in invariants.values() if node in present)))

    body = replace(body, inputs=tuple(carries), outputs=tuple(body.outputs[place] for place in changing))
    body = optimize_loops(optimize(replaced(body, outer)), optimize)
    hoisted = _hoisted(loop, body, {node: value for value, node in invariants.items()}) if loop.attrs["repeats"] else {}
    body = replaced(replace(body, inputs=tuple(carries)), hoisted)
    given = [value for value, node in invariants.items() if node in body.inputs]
    operands = [*(loop.inputs[place] for place in changing), *given]
    attrs = {name: loop.attrs.get(name) for name in ("repeats", "steps", "most_steps", "is_counted")}
    new = loop.derive(loop.op, *operands, body=give_outputs_own_memory(body), **attrs).node
    results = dict(enumerate(loop.inputs[: len(loop.specs)])) | dict(zip(changing, new.results, strict=True))
    # The first carry is always kept, so whatever had a control edge from the old loop gets one from the new loop.
    return list(results.values())


def _hoisted(loop: Node, body: DataflowGraph, invariants: dict[Node, Value]) -> dict[Node, Value]:
    """Maps each loop-invariant node of the body that is worth hoisting to a copy outside the loop."""
    outside = dict(invariants)
    for node in body.nodes:
        is_invariant = all(value.node in outside for value in node.inputs)
        if (
            is_invariant
            and node.op not in (PARAMETER, UNSET)
            and not node.op.effectful
            and (not node.inputs or is_total(node))
        ):
            outside[node] = loop.derive(node.op, *(outside[value.node] for value in node.inputs), **node.attrs)
    return {node: value for node, value in outside.items() if node not in invariants and not _is_free(value)}
