"""Immutable nodes, and graphs of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedflow._base.locations import Location
from fusedflow._base.walks import postorder
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Spec


class Value(NamedTuple):
    """One result of a node."""

    node: Node
    position: int = 0

    @property
    def spec(self) -> Spec:
        return self.node.specs[self.position]


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    specs: tuple[Spec, ...]
    location: Location
    #: Control dependencies: nodes that must run first, although this one uses none of their results.
    control: tuple[Node, ...] = ()
    #: The requested device, or "" for the default.
    device: str = ""

    @property
    def results(self) -> tuple[Value, ...]:
        count = len(self.specs)
        return (Value(self),) if count == 1 else tuple([Value(self, position) for position in range(count)])

    def dependencies(self) -> list[Node]:
        return [*[value.node for value in self.inputs], *self.control]

    def rewired(self, inputs: tuple[Value, ...], control: tuple[Node, ...]) -> Node:
        """Returns this node with other operands and control inputs, or the node itself if they are the same."""
        if inputs == self.inputs and control == self.control:
            return self
        return Node(self.op, inputs, self.attrs, self.specs, self.location, control, self.device)

    def derive(self, op: Op, /, *inputs: Value, **attrs: Any) -> Value:
        """Makes a node with this one's location, device and control inputs, and returns its first result."""
        return Value(make_node(op, inputs, attrs, self.location, self.control, self.device))

    def __repr__(self) -> str:
        return f"<{self.op.name} -> {', '.join(map(str, self.specs))} at {self.location}>"


def make_node(
    op: Op,
    inputs: Sequence[Value],
    attrs: Mapping[str, Any],
    location: Location,
    control: tuple[Node, ...] = (),
    device: str = "",
) -> Node:
    """Makes a node, and infers its specs from the op's result rule."""
    specs = op.result(*[value.spec for value in inputs], **attrs)
    return Node(op, tuple(inputs), attrs, (specs,) if isinstance(specs, Spec) else specs, location, control, device)


@dataclass(frozen=True, eq=False, repr=False)
class DataflowGraph:
    #: The nodes in topological order. As this field comes first, a graph of any depth pickles without recursion.
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Value, ...]
    #: Nodes that must run although no output needs them.
    effects: tuple[Node, ...] = ()


def rewrite(graph: DataflowGraph, rule: Callable[[Node], Sequence[Value] | None]) -> DataflowGraph:
    """Calls `rule` on each node in order, after connecting the node to its rewritten dependencies.

    The rule returns the values that replace the node's results, or None to keep the node. If it keeps them all, the
    result is `graph` itself.
    """
    # Only what has changed is recorded, so a pass with little to do takes little time.
    values: dict[Value, Value] = {}
    replacements: dict[Node, tuple[Node, ...]] = {}
    nodes: dict[Node, None] = {}

    def rewired(control: tuple[Node, ...]) -> tuple[Node, ...]:
        return control and tuple(dict.fromkeys(new for old in control for new in replacements.get(old, (old,))))

    for old in graph.nodes:
        node = old
        if replacements:
            node = old.rewired(tuple([values.get(value, value) for value in old.inputs]), rewired(old.control))
        replacement = rule(node)
        # Values that were there before need not wait for the node's control inputs, so they cannot replace it.
        if replacement and all(v.node in nodes and not set(node.control) <= set(v.node.control) for v in replacement):
            replacement = None
        if replacement is not None:
            values.update(zip(old.results, replacement, strict=True))
            # A result that is only handed through stands for no work, so nothing need wait for it.
            sources = [value.node for value in replacement]
            replacements[old] = tuple([source for source in sources if source not in nodes] or sources)
            nodes.update(dict.fromkeys(postorder(sources, Node.dependencies, nodes)))
            continue
        nodes[node] = None
        if node is not old:
            values.update(zip(old.results, node.results, strict=True))
            replacements[old] = (node,)
    if not replacements:
        return graph
    outputs = tuple(values.get(value, value) for value in graph.outputs)
    return DataflowGraph(tuple(nodes), graph.inputs, outputs, rewired(graph.effects))
