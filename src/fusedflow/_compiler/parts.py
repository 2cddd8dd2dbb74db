"""Running the partitions that are on this machine's CPU and GPUs, and moving values between them."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusedflow._base.devices import gpu_index
from fusedflow._compiler.pipeline import Compilation, run_stages
from fusedflow._compiler.placed import PartitionedGraph
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.resident import Resident, on_host
from fusedflow._ir.spec import Shape, element_strides

_STRIDES = operator.attrgetter("strides")


def borrow(foreign: Any) -> Resident:
    """Wraps another library's GPU array without copying it."""
    from fusedflow._compiler.backends.cuda.arrays import GpuArray

    return GpuArray.borrowed(foreign)


@functools.cache
def _mover(device: str) -> Callable[[Any], Any]:
    if (index := gpu_index(device)) is None:
        return on_host
    from fusedflow._compiler.backends.cuda.arrays import on_gpu
    from fusedflow._compiler.backends.cuda.drivers import driver_of

    return functools.partial(on_gpu, driver=driver_of(index))


def to_device(value: Any, device: str) -> Any:
    """Returns `value` on a device of this machine, copying it if it is elsewhere."""
    return _mover(device)(value)


def compile_partition(graph: DataflowGraph, device: str, strides: Sequence[Shape]) -> Compilation:
    return run_stages(graph, strides, {}, is_optimized=True, on_cpu=gpu_index(device) is None)


class PartitionPlan:
    """Runs one partition. Other partitions decide its operands' strides, so it is compiled when it first sees them."""

    def __init__(self, graph: DataflowGraph, device: str, fastmath: bool) -> None:
        self._graph, self._device, self._fastmath = graph, device, fastmath
        self._plans: dict[tuple[Shape, ...], Plan] = {}

    def run(self, threads: int, *operands: Any) -> Sequence[Any]:
        return self.compiled_for(operands)(threads, *operands)

    def compiled_for(self, operands: Sequence[Any]) -> Plan:
        if (plan := self._plans.get(key := tuple(map(_STRIDES, operands)))) is None:
            strides = list(map(element_strides, operands))
            plan = self._plans[key] = self._plan(compile_partition(self._graph, self._device, strides))
        return plan

    def _plan(self, compilation: Compilation) -> Callable[..., Sequence[Any]]:
        if (index := gpu_index(self._device)) is None:
            return compilation.cpu_plan(self._fastmath)
        from fusedflow._compiler.backends.cuda.drivers import driver_of
        from fusedflow._compiler.runtime.gpu_plan import make_gpu_plan

        return make_gpu_plan(compilation.program, driver_of(index), self._fastmath)


def local_plan(placed: PartitionedGraph, fastmath: bool) -> Plan:
    """Generates straight-line Python for partitions that are all on this machine. It transfers a value at most once."""
    namespace: dict[str, Any] = {}
    made = [*placed.inputs, *(value for part in placed.parts for value in part.results)]
    homes = dict(zip(made, [*placed.homes, *(p.device for p in placed.parts for _ in p.results)], strict=True))
    names = {(value, homes[value]): f"v{place}" for place, value in enumerate(made)}
    last_use = {value: part for part in placed.parts for value in part.sources if value not in placed.outputs}

    def bound(function: Callable[..., Any]) -> str:
        namespace[name := f"g{len(namespace)}"] = function
        return name

    def listed(values: Iterable[Value], device: str = "") -> str:
        return "".join(f"{names[value, device or homes[value]]}, " for value in values)

    def moved(value: Value, device: str) -> str:
        return f"{bound(_mover(device))}({listed([value])})"

    lines = [f"def plan(threads, {listed(placed.inputs)}):"]
    for part in placed.parts:
        for value in part.sources:
            if (value, part.device) not in names:
                names[value, part.device] = name = f"v{len(names)}"
                lines.append(f"{name} = {moved(value, part.device)}")
        plan = bound(PartitionPlan(part.graph, part.device, fastmath).run)
        lines.append(f"[{listed(part.results)}] = {plan}(threads, {listed(part.sources, part.device)})")
        lines += [f"del {name}" for (value, _), name in names.items() if last_use.get(value) is part]
    outputs = list[str]()
    for value, device in zip(placed.outputs, placed.destinations, strict=True):
        name = names[value, device] if device == homes[value] else moved(value, device)
        outputs.append(f"{name}.copy()" if name in outputs else name)  # No two outputs share memory.
    source = "\n    ".join([*lines, f"return [{', '.join(outputs)}]"])
    exec(compile(source, "<fusedflow plan>", "exec"), namespace)
    generated: Plan = namespace.pop("plan")
    return generated
