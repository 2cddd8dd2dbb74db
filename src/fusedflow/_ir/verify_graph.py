"""The verifier for dataflow graphs. It checks the invariants that every pass may assume and must preserve."""

from collections.abc import Iterable, Iterator

from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Concatenation, Elementwise, Gather, Loop, Overwrite, Reduction, View
from fusedflow._ir.properties import bodies
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import PARAMETER


def graph_violations(graph: DataflowGraph) -> Iterator[str]:
    """Yields a message for each broken invariant. Nodes are numbered as `format_graph` numbers them."""
    members, inputs, earlier = set(graph.nodes), set(graph.inputs), set[Node]()
    for number, node in enumerate(graph.nodes):
        for message in (*_edge_violations(node, members, earlier, inputs), *_node_violations(node)):
            yield f"%{number} ({node.op.name} at {node.location}): {message}"
        earlier.add(node)
    if len(inputs) != len(graph.inputs):
        yield "a node is listed twice as an input"
    for number, node in enumerate(graph.inputs):
        if node.op is not PARAMETER:
            yield f"input {number} is {node.op.name}, not a parameter"
    outputs = [value.node for value in graph.outputs]
    for role, nodes in (("input", graph.inputs), ("output", outputs), ("effect", graph.effects)):
        yield from (f"{role} {number} is not in the graph" for number, node in enumerate(nodes) if node not in members)
    for number, value in enumerate(graph.outputs):
        if not _exists(value):
            yield f"output {number} is a result that its node does not have"


def _exists(value: Value) -> bool:
    return 0 <= value.position < len(value.node.specs)


def _listed(specs: Iterable[Spec]) -> str:
    return f"({', '.join(map(str, specs))})"


def _edge_violations(node: Node, members: set[Node], earlier: set[Node], inputs: set[Node]) -> Iterator[str]:
    if node in earlier:
        yield "it is listed twice"
    if node.op is PARAMETER and node not in inputs:
        yield "it is a parameter, but not an input of the graph"
    for role, sources in (("operand", [value.node for value in node.inputs]), ("control input", node.control)):
        for number, source in enumerate(sources):
            if source not in earlier:
                yield f"{role} {number} {'is defined after its use' if source in members else 'is not in the graph'}"


def _node_violations(node: Node) -> Iterator[str]:
    if not all(map(_exists, node.inputs)):
        yield "an operand is a result that its node does not have"
        return
    in_bodies = [f"in its {name}, {text}" for name, body in bodies(node).items() for text in graph_violations(body)]
    if in_bodies:  # The checks below would read the specs of a malformed body.
        yield from in_bodies
        return
    operands = [value.spec for value in node.inputs]
    try:
        inferred = node.op.result(*operands, **node.attrs)
    except Exception as error:
        yield f"its op rejects the operands {_listed(operands)}: {error}"
        return
    expected = (inferred,) if isinstance(inferred, Spec) else tuple(inferred)
    if node.specs != expected:
        yield f"its specs are {_listed(node.specs)}, but its op gives {_listed(expected)}"
    else:
        yield from _kind_violations(node, operands)


def _kind_violations(node: Node, operands: list[Spec]) -> Iterator[str]:
    """Checks what fusion assumes about each kind of op."""
    match node.op.kind:
        case Elementwise():
            # A marker passes its first operands through. The others only tie it to further nodes.
            used = operands[: len(node.specs)] if node.op.marker else operands
            if any(spec.shape != node.specs[0].shape for spec in used):
                yield f"its operands {_listed(operands)} do not all have the shape of its result, {node.specs[0]}"
        case View() | Concatenation():
            if any(spec.dtype != node.specs[0].dtype for spec in operands):
                yield f"its operands {_listed(operands)} do not all have the dtype of its result, {node.specs[0]}"
        case Reduction():
            shape, axes = operands[0].shape, node.attrs["axes"]
            kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
            if len(kept) + len(axes) != len(shape) or kept != node.specs[0].shape:
                yield f"reducing {operands[0]} over the axes {axes} does not give {node.specs[0]}"
        case Gather():
            yield from _index_violations(operands[1:])
        case Overwrite(combine=combine):
            if operands[1].dtype != operands[0].dtype and not combine:
                yield f"it writes {operands[1].dtype} into an array of {operands[0].dtype}"
            yield from _index_violations(operands[2:])
        case Loop():
            yield from _loop_violations(node.attrs["body"], operands)


def _index_violations(indices: list[Spec]) -> Iterator[str]:
    if any(spec != Spec(indices[0].shape, INT64) for spec in indices):
        yield f"its indices {_listed(indices)} are not int64 arrays of one shape"


def _loop_violations(body: DataflowGraph, operands: list[Spec]) -> Iterator[str]:
    parameters, results = [node.specs[0] for node in body.inputs], [value.spec for value in body.outputs]
    if parameters != operands:
        yield f"its body takes {_listed(parameters)}, but its operands are {_listed(operands)}"
    if results != (carries := operands[: len(results)]):
        yield f"its body returns {_listed(results)}, but its carries are {_listed(carries)}"
    if results[:1] != [Spec((), BOOL)]:
        yield "its first carry, the condition, is not a bool scalar"
