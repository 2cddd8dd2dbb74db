"""The nodes that can fail at run time. When one does, the plain code is run instead, to fail in Python's own way.

For that, no check may be optimised away, and nothing may have been written or printed before it fails.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from fusedflow._base.sizes import decided
from fusedflow._base.walks import postorder
from fusedflow._frontend.ops.effects import ASSERT
from fusedflow._frontend.ops.indexing import CHECKED_INDEX
from fusedflow._frontend.ops.reductions import MAX
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.properties import LARGE_SCATTER, alias_chain, may_fail
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import BARRIER, view_base


def _are_inside(indices: Array, size: int) -> bool:
    return bool(((indices >= -size) & (indices < size)).all())


def checks_in(nodes: Iterable[Node]) -> list[Node]:
    """Picks out the nodes that may fail."""

    def is_safe(node: Node) -> bool:
        if node.op is not CHECKED_INDEX:
            return False
        index, size = view_base(node.inputs[0]), node.attrs["size"]
        values = index.node.attrs.get("value")
        return values is not None and size is not None and decided(_are_inside, values, size)

    return [node for node in nodes if node.inputs and may_fail(node) and not is_safe(node)]


def with_checks_kept(graph: DataflowGraph, checks: Sequence[Node]) -> DataflowGraph:
    """Makes an effect of each check. The optimizer releases those that its final graph evaluates in full."""
    return replace(graph, effects=tuple(dict.fromkeys((*graph.effects, *checks))))


def _as_awaited(check: Node) -> Node:
    """A check that a barrier waits for is stored, unless it is reduced. Many indices are quicker to check again."""
    if check.op is not CHECKED_INDEX or check.specs[0].size < LARGE_SCATTER:
        return check
    return check.derive(MAX, Value(check), axes=tuple(range(len(check.specs[0].shape)))).node


def _writers_of(graph: DataflowGraph, outputs: Collection[int]) -> set[Node]:
    """The nodes that may store into the arrays that these outputs belong in."""
    return {value.node for place in outputs for value in alias_chain(graph.outputs[place]) if value.node.inputs}


def lasting_effects(graph: DataflowGraph) -> set[Node]:
    return {node for node in graph.nodes if node.op.effectful and node.op is not ASSERT}


def with_checks_first(
    graph: DataflowGraph, checks: Sequence[Node], effects: set[Node], written: Collection[int] = ()
) -> DataflowGraph | None:
    """A graph in which the effects and the stores of the `written` outputs wait for all checks.

    It is None if a check needs the result of one of them.
    """
    # An output that is merely another input has no node to delay, but its copy waits for the barrier.
    if not checks or not (effects or written):
        return graph
    later = effects | _writers_of(graph, written)

    def needs(node: Node) -> list[Node]:
        """An assertion waits for the prints before it, but the plain code will make those if it fails."""
        return [*(value.node for value in node.inputs), *(first for first in node.control if first not in later)]

    early = set(postorder(checks, needs))
    if early & later:
        return None
    new: dict[Node, Node] = {}

    def moved(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(Value(new[value.node], value.position) for value in values)

    for node in filter(early.__contains__, graph.nodes):
        new[node] = node.rewired(moved(node.inputs), tuple(new[first] for first in node.control if first in early))
    awaited = {check: _as_awaited(new[check]) for check in checks}
    barrier = make_node(BARRIER, (), {}, checks[-1].location, tuple(awaited.values()), checks[-1].device)
    nodes = list(dict.fromkeys((*new.values(), *awaited.values(), barrier)))
    latest_effect = barrier
    for node in itertools.filterfalse(early.__contains__, graph.nodes):
        waits = [latest_effect] if node.op.effectful else [barrier] if node in later else []
        nodes.append(
            new.setdefault(node, node.rewired(moved(node.inputs), (*map(new.__getitem__, node.control), *waits)))
        )
        latest_effect = nodes[-1] if node.op.effectful else latest_effect
    others = (new[node] for node in graph.effects if node not in awaited)
    return DataflowGraph(tuple(nodes), graph.inputs, moved(graph.outputs), (*awaited.values(), barrier, *others))
