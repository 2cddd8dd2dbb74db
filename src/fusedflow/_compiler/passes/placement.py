"""Device placement. A node that requests no device goes to the one that holds its operands."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fusedflow._base.devices import LOCAL_CPU_NAME, DeviceSpec, as_device_spec, gpu_index, is_local, nearest_device
from fusedflow._ir.debug import check_graph
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node, rewrite
from fusedflow._ir.induction import fixed_trips
from fusedflow._ir.op import Elementwise, Loop, Overwrite, Reduction, View
from fusedflow._ir.properties import bodies, is_fused, is_running_total, is_view, scalar_ops
from fusedflow._ir.resident import Resident
from fusedflow._ir.structural import CONSTANT, COPY, PARAMETER

# Each iteration of a loop takes the host tens of microseconds, in which time it could process this many elements.
_MIN_GPU_LOOP_ELEMENTS = 1 << 15


def _with_nested_nodes(node: Node) -> Iterator[Node]:
    yield node
    for body in bodies(node).values():
        for inner in body.nodes:
            yield from _with_nested_nodes(inner)


def with_devices(graph: DataflowGraph, device_of: Callable[[Node], str]) -> DataflowGraph:
    """Gives each node the device that `device_of` returns, and the nodes of its bodies that same device.

    `device_of` sees a node after its operands have been placed. Nodes with no operands and no effect get no device.
    """
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        inputs = tuple(Value(new[node], position) for node, position in old.inputs)
        node = old.rewired(inputs, tuple(new[first] for first in old.control))
        if old.op is not PARAMETER:
            device = device_of(node) if inputs or node.op.effectful else ""
            inner = {name: all_on(body, device) for name, body in bodies(old).items()}
            node = replace(node, device=device, attrs={**old.attrs, **inner})
        new[old] = node
    outputs = tuple(Value(new[node], position) for node, position in graph.outputs)
    return DataflowGraph(tuple(new.values()), graph.inputs, outputs, tuple(new[node] for node in graph.effects))


def all_on(graph: DataflowGraph, device: str) -> DataflowGraph:
    return with_devices(graph, lambda _: device)


def is_tied_to_devices(graph: DataflowGraph) -> bool:
    """Whether any node requests a device, or is a constant that is held on another device."""
    return any(
        inner.device or (inner.op is CONSTANT and isinstance(inner.attrs["value"], Resident))
        for node in graph.nodes
        for inner in (_with_nested_nodes(node) if node.attrs else [node])
    )


def with_host_constants(graph: DataflowGraph) -> DataflowGraph:
    """Fetches the constants that are on other devices, as a tensor that the function closes over may be."""

    def fetched(node: Node) -> list[Value] | None:
        is_away = node.op is CONSTANT and isinstance(node.attrs["value"], Resident)
        return [node.derive(CONSTANT, value=node.attrs["value"].host())] if is_away else None

    return rewrite(graph, fetched)


def with_dense_constants(graph: DataflowGraph) -> DataflowGraph:
    """Puts each constant in C order, which is the layout that it will have after a transfer."""

    def plain(node: Node) -> Sequence[Value] | None:
        if inner := bodies(node):
            return replace(node, attrs={**node.attrs, **{k: with_dense_constants(v) for k, v in inner.items()}}).results
        array = node.attrs["value"] if node.op is CONSTANT else None
        if array is None or array.flags.c_contiguous:
            return None
        return [node.derive(CONSTANT, value=np.array(array, order="C"))]

    return rewrite(graph, plain)


def place(graph: DataflowGraph, homes: Mapping[Node, str], scope: DeviceSpec) -> DataflowGraph:
    """Places every node. `homes` gives the device of each input, and `scope` is the request for the whole graph."""
    gpu = next((home for home in homes.values() if gpu_index(home) is not None), LOCAL_CPU_NAME)

    @functools.cache
    def resolved(request: str, neighbour: str) -> str:
        return nearest_device(scope.make_merged_spec(as_device_spec(request)), neighbour)

    def device_of(node: Node) -> str:
        members = list(_with_nested_nodes(node))
        sources = (homes.get(value.node, value.node.device) or LOCAL_CPU_NAME for value in node.inputs)
        request = next((member.device for member in members if member.device), "")
        device = resolved(request, next((device for device in sources if device != LOCAL_CPU_NAME), gpu))
        return LOCAL_CPU_NAME if not is_local(device) and any(member.op.needs_caller for member in members) else device

    return check_graph("placement", with_devices(check_graph("tracing", graph), device_of))


def why_not_on_gpu(node: Node, is_grid: Callable[[Node], bool]) -> str:
    """Returns the reason that the node must run on the CPU, or "" if it can run on a GPU."""
    members = [member for member in _with_nested_nodes(node) if member.inputs or member.op.effectful]
    for member in members:
        if isinstance(member.op.kind, Elementwise) and is_fused(member) and "libm" in scalar_ops(member):
            return f"the body of {member.op.name} can only be compiled for the CPU"
        has_kernel = is_fused(member) or is_running_total(member)
        if not (has_kernel or member.op.library or isinstance(member.op.kind, View | Loop)):
            return f"{member.op.name} has no GPU form"
    if isinstance(node.op.kind, Loop) and not (is_grid(node) or _fills_gpu(node, is_grid)):
        return f"each iteration of {node.op.name} is too small for a GPU"
    return ""


def _elements(node: Node) -> float:
    """Estimates the elements of a node's largest pass, over all the trips of its loops."""
    if isinstance(node.op.kind, Loop):
        trips = fixed_trips(node) or node.attrs.get("most_steps") or math.inf
        return trips * max([1, *map(_elements, _computing(node))])
    # The work of an update is the size of what it writes, not that of the whole array.
    work = node.inputs[1].spec if isinstance(node.op.kind, Overwrite) else node.specs[0]
    return max(work.size, node.inputs[0].spec.size * isinstance(node.op.kind, Reduction))


def _computing(loop: Node) -> list[Node]:
    return [node for node in loop.attrs["body"].nodes if node.inputs and node.specs and not is_view(node)]


def _fills_gpu(loop: Node, is_grid: Callable[[Node], bool]) -> bool:
    """Whether each trip of a loop is worth its launches, and holds no loop that would take one for each small step."""
    inner = {
        node: _elements(node) >= _MIN_GPU_LOOP_ELEMENTS
        and (not isinstance(node.op.kind, Loop) or is_grid(node) or _fills_gpu(node, is_grid))
        for node in _computing(loop)
    }
    repeating = (each for each in inner if any(m.attrs.get("repeats") for m in _with_nested_nodes(each)))
    return any(inner.values()) and all(inner[each] or is_grid(each) for each in repeating)


def fall_back_to_cpu(graph: DataflowGraph, is_grid: Callable[[Node], bool]) -> tuple[DataflowGraph, dict[Node, str]]:
    """Moves the nodes that cannot run on a GPU to the CPU. Returns the new graph, and the reason for each move."""
    reasons: list[str] = []

    def device_of(node: Node) -> str:
        reasons.append("" if gpu_index(node.device) is None else why_not_on_gpu(node, is_grid))
        return LOCAL_CPU_NAME if reasons[-1] else node.device or LOCAL_CPU_NAME

    graph = with_devices(graph, device_of)
    asked = (node for node in graph.nodes if node.device)
    return graph, {node: reason for node, reason in zip(asked, reasons, strict=True) if reason}


def copy_aliased_outputs(graph: DataflowGraph, homes: Mapping[Node, str], destinations: Sequence[str]) -> DataflowGraph:
    """Copies each output that would not get memory of its own. A transfer to a local device counts as a copy."""
    nodes, outputs, taken = list(graph.nodes), [], set[Value]()
    for value, destination in zip(graph.outputs, destinations, strict=True):
        origin = homes.get(value.node, value.node.device)
        if origin == destination and value.node not in homes and value not in taken:
            taken.add(value)
        elif not origin or origin == destination or not is_local(destination):
            nodes.append(make_node(COPY, [value], {}, value.node.location, device=destination))
            value = Value(nodes[-1])  # noqa: PLW2901
        outputs.append(value)
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
