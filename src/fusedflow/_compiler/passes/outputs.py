"""Copy insertion, so that no output of a graph aliases anything else."""

from dataclasses import replace

from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.op import Elementwise, View
from fusedflow._ir.spec import is_dense
from fusedflow._ir.structural import COPY


def _storage(value: Value) -> Value | None:
    """Returns the computed value whose memory can be returned as `value`, or None if `value` must be copied."""
    viewed = value
    while isinstance(kind := viewed.node.op.kind, View):
        (shape, _), (operand,) = viewed.spec, viewed.node.inputs
        _, strides = kind.index_map(operand.spec.shape, **viewed.node.attrs)
        if viewed.spec.size != operand.spec.size or not is_dense(shape, strides):
            return None
        viewed = operand
    # Copying a reshaped elementwise value is free: the copy fuses with it.
    if not viewed.node.inputs or (viewed != value and isinstance(kind, Elementwise)):
        return None
    return viewed


def give_outputs_own_memory(graph: DataflowGraph) -> DataflowGraph:
    """Copies each output that would otherwise share memory with an argument, a constant or another output."""
    taken: set[Value | None] = {None}
    nodes, outputs = list(graph.nodes), []
    for value in graph.outputs:
        storage = _storage(value)
        outputs.append(value.node.derive(COPY, value) if storage in taken else value)
        if storage in taken:
            nodes.append(outputs[-1].node)
        taken.add(storage)
    if len(nodes) == len(graph.nodes):
        return graph
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
