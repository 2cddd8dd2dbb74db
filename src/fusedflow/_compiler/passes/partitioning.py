"""Splitting a placed graph into partitions. Once started, each runs on one device without waiting for another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fusedflow._base.devices import LOCAL_CPU_NAME
from fusedflow._base.walks import postorder
from fusedflow._compiler.passes.outputs import give_outputs_own_memory
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import View
from fusedflow._ir.structural import PARAMETER, extract


@dataclass(frozen=True, eq=False)
class Partition:
    device: str
    graph: DataflowGraph
    #: The values of the whole graph that correspond to its inputs and to its outputs.
    sources: Sequence[Value]
    results: Sequence[Value]
    #: The partitions that it must wait for, through data or control edges.
    after: Sequence["Partition"]
    #: The nodes of the whole graph that it computes.
    members: Sequence[Node]


def _is_cheaper_to_recompute(node: Node) -> bool:
    """Whether each partition that uses the node should recompute it, as is cheaper for a constant or a broadcast."""
    if isinstance(node.op.kind, View):
        return node.specs[0].size >= node.inputs[0].spec.size and not node.control
    return not node.inputs and node.op is not PARAMETER and not node.op.effectful and not node.control


def partition(graph: DataflowGraph) -> list[Partition]:
    """Returns the partitions in topological order. Each output of the graph must come from a node with a device."""
    kept = {*(value.node for value in graph.outputs), *graph.effects}
    #: A partition holds the nodes with one key: the most device crossings on any path to the node, and its device.
    key_of: dict[Node, tuple[int, str]] = {}
    awaited: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        awaited[node] = {
            first for other in node.dependencies() for first in ([other] if other in key_of else awaited[other])
        }
        if node.op is not PARAMETER and node.device and (node in kept or not _is_cheaper_to_recompute(node)):
            stages = (key_of[first][0] + (key_of[first][1] != node.device) for first in awaited[node])
            key_of[node] = max(stages, default=0), node.device
    members: dict[tuple[int, str], list[Node]] = defaultdict(list)
    for node, key in key_of.items():
        members[key].append(node)

    def is_copied(node: Node) -> bool:
        return node not in key_of and node.op is not PARAMETER

    order = {node: place for place, node in enumerate(graph.nodes)}
    contents = {
        key: sorted(postorder(own, lambda node: filter(is_copied, node.dependencies())), key=order.__getitem__)
        for key, own in members.items()
    }
    wanted = set(graph.outputs)
    for key, nodes in contents.items():
        wanted.update(value for node in nodes for value in node.inputs if key_of.get(value.node) != key)
        kept.update(first for node in nodes for first in node.control if key_of.get(first, key) != key)

    parts: dict[tuple[int, str], Partition] = {}
    # Running a partition on this CPU blocks the caller, so the others of the same stage are started first.
    for key in sorted(members, key=lambda key: (key[0], key[1] == LOCAL_CPU_NAME, key[1])):
        results = [value for node in members[key] for value in node.results if value in wanted]
        part_graph, sources = extract(contents[key], results, [node for node in members[key] if node in kept])
        part_graph = give_outputs_own_memory(part_graph)
        after = {key_of[first] for node in members[key] for first in awaited[node]} - {key}
        parts[key] = Partition(
            key[1], part_graph, sources, results, [parts[other] for other in sorted(after)], members[key]
        )
    return list(parts.values())
