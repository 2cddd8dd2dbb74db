"""Running the partitions that are on this machine's CPU and GPUs, and moving values between them."""

from collections.abc import Callable, Sequence
from typing import Any

from fusedflow._base.devices import gpu_index, is_local
from fusedflow._compiler.passes.partitioning import Partition
from fusedflow._compiler.pipeline import Compilation, run_stages
from fusedflow._compiler.placed import PartitionedGraph
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.resident import Resident, on_host
from fusedflow._ir.spec import Shape, element_strides


def borrow(foreign: Any) -> Resident:
    """Wraps another library's GPU array without copying it."""
    from fusedflow._compiler.backends.cuda.arrays import GpuArray

    return GpuArray.borrowed(foreign)


def to_device(value: Any, device: str) -> Any:
    """Returns `value` on a device of this machine, copying it if it is elsewhere."""
    if (index := gpu_index(device)) is None:
        return on_host(value)
    from fusedflow._compiler.backends.cuda.arrays import on_gpu
    from fusedflow._compiler.backends.cuda.drivers import driver_of

    return on_gpu(value, driver_of(index))


def compile_partition(graph: DataflowGraph, device: str, strides: Sequence[Shape]) -> Compilation:
    return run_stages(graph, strides, {}, is_optimized=True, on_cpu=gpu_index(device) is None)


class PartitionPlan:
    """Runs one partition. Other partitions decide its operands' strides, so it is compiled when it first sees them."""

    def __init__(self, graph: DataflowGraph, device: str, fastmath: bool) -> None:
        self._graph, self._device, self._fastmath = graph, device, fastmath
        self._plans: dict[tuple[Shape, ...], Plan] = {}

    def __call__(self, threads: int, *operands: Any) -> Sequence[Any]:
        return self.compiled_for(operands)(threads, *operands)

    def compiled_for(self, operands: Sequence[Any]) -> Plan:
        if (plan := self._plans.get(key := tuple([operand.strides for operand in operands]))) is None:
            strides = list(map(element_strides, operands))
            plan = self._plans[key] = self._plan(compile_partition(self._graph, self._device, strides))
        return plan

    def _plan(self, compilation: Compilation) -> Callable[..., Sequence[Any]]:
        if (index := gpu_index(self._device)) is None:
            return compilation.cpu_plan(self._fastmath)
        from fusedflow._compiler.backends.cuda.drivers import driver_of
        from fusedflow._compiler.runtime.gpu_plan import make_gpu_plan

        return make_gpu_plan(compilation.program, driver_of(index), self._fastmath)


class ValueStore:
    """The values that one run has computed so far. Each is transferred to a device at most once."""

    def __init__(self, placed: PartitionedGraph, inputs: Sequence[Any]) -> None:
        self._returned: dict[int, Any] = {}
        self.made: dict[Value, Any] = dict(zip(placed.inputs, inputs, strict=True))
        self._copies: dict[Value, dict[str, Any]] = {}

    def on(self, value: Value, device: str) -> Any:
        copies = self._copies.setdefault(value, {})
        if device not in copies:
            copies[device] = to_device(self.made[value], device)
        return copies[device]

    def release(self, values: Sequence[Value]) -> None:
        for value in values:
            del self.made[value]
            self._copies.pop(value, None)

    def output(self, value: Value, device: str) -> Any:
        """Returns an output on `device`, in memory that it shares with no other output."""
        array = to_device(self.made[value], device)
        is_taken = id(array) in self._returned
        self._returned[id(array)] = array
        return array.copy() if is_taken else array


class LocalPlan:
    """Runs a graph whose partitions are all on this machine, one after another."""

    def __init__(self, placed: PartitionedGraph, fastmath: bool) -> None:
        self._placed = placed
        self._plans = {p: PartitionPlan(p.graph, p.device, fastmath) for p in placed.parts if is_local(p.device)}
        last_use = {value: part for part in placed.parts for value in part.sources if value not in placed.outputs}
        self._dead = {part: [value for value in part.sources if last_use.get(value) is part] for part in placed.parts}

    def _run(self, part: Partition, values: ValueStore, threads: int) -> None:
        operands = [values.on(source, part.device) for source in part.sources]
        values.made.update(zip(part.results, self._plans[part](threads, *operands), strict=True))

    def __call__(self, threads: int, *inputs: Any) -> Sequence[Any]:
        values = ValueStore(self._placed, inputs)
        for part in self._placed.parts:
            self._run(part, values, threads)
            values.release(self._dead[part])
        return list(map(values.output, self._placed.outputs, self._placed.destinations))


def local_plan(placed: PartitionedGraph, fastmath: bool) -> Plan:
    """Returns a `LocalPlan`, or a quicker one if there is one partition and nothing is transferred."""
    if len(placed.parts) != 1 or len(placed.devices) != 1:
        return LocalPlan(placed, fastmath)
    (part,) = placed.parts
    if len(set(placed.outputs)) < len(placed.outputs) or not set(placed.outputs) <= set(part.results):
        return LocalPlan(placed, fastmath)
    plan = PartitionPlan(part.graph, part.device, fastmath)
    sources, outputs = list(map(placed.inputs.index, part.sources)), list(map(part.results.index, placed.outputs))

    def run(threads: int, *inputs: Any) -> Sequence[Any]:
        operands = [inputs[place] for place in sources]
        results = plan.compiled_for(operands)(threads, *operands)
        return [results[place] for place in outputs]

    return run
