"""The stages for a graph that spans devices: it is optimized, and then split into partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusedflow._base.devices import LOCAL_CPU_NAME, is_local
from fusedflow._compiler.loops.grids import is_grid
from fusedflow._compiler.passes.partitioning import Partition, partition
from fusedflow._compiler.passes.placement import copy_aliased_outputs, fall_back_to_cpu, with_dense_constants
from fusedflow._compiler.pipeline import optimize
from fusedflow._ir.debug import check_graph
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.rewrites import Tally

#: Two special destinations for an output. `STAYS` leaves it on the device that computes it. `STAYS_IF_LOCAL` does so if
#: that device is on this machine, and otherwise fetches it to the CPU.
STAYS, STAYS_IF_LOCAL = "", "local"


@dataclass(frozen=True)
class PartitionedGraph:
    inputs: Sequence[Value]
    #: The device of each input.
    homes: Sequence[str]
    parts: Sequence[Partition]
    outputs: Sequence[Value]
    #: The device of each output.
    destinations: Sequence[str]
    #: For the report: how many nodes the optimizer removed, and why each node that left the GPU did so.
    removed: Tally
    cpu_fallbacks: Mapping[Node, str]

    @property
    def devices(self) -> set[str]:
        return {*self.homes, *(part.device for part in self.parts), *self.destinations}


def optimize_and_partition(graph: DataflowGraph, homes: Sequence[str], requests: Sequence[str]) -> PartitionedGraph:
    """Optimizes and partitions a graph whose nodes have been placed.

    `homes` gives the device of each input, and `requests` the destination of each output.
    """
    home = dict(zip(graph.inputs, homes, strict=True))

    def destination(value: Value, request: str) -> str:
        origin = home.get(value.node, value.node.device) or LOCAL_CPU_NAME
        return (
            origin
            if request == STAYS
            else (origin if is_local(origin) else LOCAL_CPU_NAME)
            if request == STAYS_IF_LOCAL
            else request
        )

    # Resolve these first, since the optimizer removes an identity whose only purpose is to move an output.
    destinations = list(map(destination, graph.outputs, requests))
    graph, removed = optimize(graph)
    graph = check_graph("with_dense_constants", with_dense_constants(graph))
    graph, cpu_fallbacks = fall_back_to_cpu(graph, is_grid)
    check_graph("fall_back_to_cpu", graph)
    graph = check_graph("copy_aliased_outputs", copy_aliased_outputs(graph, home, destinations))
    parts = partition(graph)
    for number, part in enumerate(parts):
        check_graph(f"partitioning (partition {number}, on {part.device})", part.graph)
    return PartitionedGraph(
        list(map(Value, graph.inputs)), homes, parts, graph.outputs, destinations, removed, cpu_fallbacks
    )
