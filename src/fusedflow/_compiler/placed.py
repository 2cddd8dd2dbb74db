"""A graph that spans devices, optimised and divided into parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusedflow._base.devices import HERE, is_local
from fusedflow._compiler.passes.partitioning import Part, partition
from fusedflow._compiler.passes.placement import delivered, with_dense_constants, without_gpu_misfits
from fusedflow._compiler.pipeline import optimize
from fusedflow._ir.graph import DataflowGraph, Node, Value

#: As a destination: where the value is made. Or there only if that is on this machine, and otherwise on the CPU.
STAYS, STAYS_IF_LOCAL = "", "local"


@dataclass(frozen=True)
class Placed:
    inputs: Sequence[Value]
    homes: Sequence[str]
    parts: Sequence[Part]
    outputs: Sequence[Value]
    destinations: Sequence[str]
    #: For the report: how many nodes the optimizer removed, and why some have left the GPU.
    removed: Mapping[str, int]
    misfits: Mapping[Node, str]

    @property
    def devices(self) -> set[str]:
        return {*self.homes, *(part.device for part in self.parts), *self.destinations}


def divide(graph: DataflowGraph, homes: Sequence[str], wishes: Sequence[str]) -> Placed:
    """The nodes of `graph` have their devices. Its inputs live at `homes`, and its outputs are wanted at `wishes`."""
    home = dict(zip(graph.inputs, homes, strict=True))

    def destination(value: Value, wish: str) -> str:
        origin = home.get(value.node, value.node.device) or HERE
        return origin if wish == STAYS else (origin if is_local(origin) else HERE) if wish == STAYS_IF_LOCAL else wish

    # These are settled first, since an identity that only moves an output is about to be removed.
    destinations = list(map(destination, graph.outputs, wishes))
    graph, removed = optimize(graph)
    graph, misfits = without_gpu_misfits(with_dense_constants(graph))
    graph = delivered(graph, home, destinations)
    return Placed(
        list(map(Value, graph.inputs)), homes, partition(graph), graph.outputs, destinations, removed, misfits
    )
