"""The text printer for dataflow graphs, in a notation like LLVM's. `listing.py` prints statement trees."""

from collections.abc import Iterator, Mapping

import numpy as np

from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.properties import bodies
from fusedflow._ir.spec import Spec

# A constant with more elements is shown by its spec alone.
_MOST_ELEMENTS = 8


def node_numbers(graph: DataflowGraph) -> dict[Node, int]:
    return {node: number for number, node in enumerate(graph.nodes)}


def value_name(value: Value, numbers: Mapping[Node, int]) -> str:
    """Returns `%3` for the result of node 3, `%3.1` for one of several, and `%?` if the node has no number."""
    name = f"%{numbers.get(value.node, '?')}"
    return f"{name}.{value.position}" if len(value.node.specs) > 1 else name


def format_graph(graph: DataflowGraph) -> str:
    """Prints a line for each node, with any bodies indented below it. The graph need not be valid."""
    return "\n".join(_lines(graph, "graph"))


def _lines(graph: DataflowGraph, title: str) -> Iterator[str]:
    numbers = node_numbers(graph)

    def names(nodes: tuple[Node, ...]) -> str:
        return ", ".join(f"%{numbers.get(node, '?')}" for node in nodes)

    yield f"{title}({names(graph.inputs)}):"
    for number, node in enumerate(graph.nodes):
        inner = bodies(node)
        arguments = [value_name(value, numbers) for value in node.inputs]
        arguments += [f"{key}={_attribute(item)}" for key, item in node.attrs.items() if key not in (*inner, "spec")]
        line = f"  %{number}: {', '.join(map(str, node.specs)) or '()'} = {node.op.name}({', '.join(arguments)})"
        if node.control:
            line += f" after {names(node.control)}"
        yield f"{line} on {node.device}" if node.device else line
        for name, body in inner.items():
            yield from (f"    {text}" for text in _lines(body, name))
    if graph.effects:
        yield f"  effects {names(graph.effects)}"
    yield f"  return {', '.join(value_name(value, numbers) for value in graph.outputs)}".rstrip()


def _attribute(item: object) -> str:
    if isinstance(item, np.ndarray):
        return str(item.tolist() if item.size <= _MOST_ELEMENTS else Spec(item.shape, item.dtype))
    return str(item) if isinstance(item, np.dtype) else repr(item)
