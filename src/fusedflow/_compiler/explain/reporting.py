"""Builds a report from a program, or from the partitions of a graph that spans devices."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fusedflow._base.devices import LOCAL_CPU_NAME, gpu_index, short_name
from fusedflow._base.locations import Location
from fusedflow._compiler.backends.cpu.schedule import schedule_kernel
from fusedflow._compiler.explain.report import Report, ReportLabels
from fusedflow._compiler.explain.steps import StepReport, Wiring
from fusedflow._compiler.explain.work import bytes_touched
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._compiler.parts import compile_partition
from fusedflow._compiler.placed import PartitionedGraph
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.properties import is_view
from fusedflow._ir.rewrites import Tally
from fusedflow._ir.spec import Shape, dense_strides
from fusedflow._ir.structural import BARRIER


def _loops(step: ProgramStep, is_on_gpu: bool) -> list[tuple[Location, str]]:
    """What has become of each loop in a step."""
    if isinstance(step, PythonLoop):
        own = (step.node.location, f"Python runs a compiled plan for each trip, since {step.reason}")
        return [
            *([own] if step.node.attrs["repeats"] else []),
            *(note for s in step.body.steps for note in _loops(s, is_on_gpu)),
        ]
    if not isinstance(step, LoopKernel):
        return []
    return [(step.nodes[0].location, "a grid of GPU threads")] if is_on_gpu else list(schedule_kernel(step).notes)


def _steps(
    program: Program, numbers: Iterator[int], device: str = LOCAL_CPU_NAME, fastmath: bool = False
) -> Iterator[StepReport]:
    for step in program.steps:
        if isinstance(step, Kernel):
            name, nodes, kernel = f"kernel {next(numbers)}", step.nodes, step
            read, written = (bytes_touched(step, buffers) for buffers in (step.inputs, step.outputs))
            reason = "; ".join(step.reasons) or "no later step uses its results"
        elif not is_view(step.node) and step.node.op is not BARRIER:
            name, nodes, kernel, reason = "NumPy step", (step.node,), None, f"{step.node.op.name} cannot be fused"
            if isinstance(step, PythonLoop):
                name, reason = (
                    "Python loop",
                    f"it runs a plan of {len(step.body.steps)} steps, since {step.reason}",
                )
            read, written = (sum(buffer.value.spec.nbytes for buffer in side) for side in (step.inputs, step.outputs))
        else:
            continue
        if gpu_index(device) is not None:
            name, reason = (text.replace("NumPy", "CuPy") for text in (name, reason))
        reads, writes = (tuple(str(buffer.value.spec) for buffer in side) for side in (step.inputs, step.outputs))
        ops = tuple(node.op.name for node in nodes)
        yield StepReport(
            name,
            ops,
            read,
            written,
            reason,
            reads,
            writes,
            nodes,
            kernel,
            device,
            fastmath,
            _loops(step, gpu_index(device) is not None),
        )


def _values(buffers: Iterable[Buffer]) -> list[Value]:
    return [buffer.value for buffer in buffers]


def _wiring(
    names: ReportLabels,
    inputs: Sequence[Value],
    constants: Sequence[Value],
    outputs: Sequence[Value],
    origins: Mapping[Node, Value],
) -> Wiring:
    return Wiring(
        list(zip(names.inputs, inputs, strict=True)), constants, list(zip(names.outputs, outputs, strict=True)), origins
    )


def report_of_program(names: ReportLabels, program: Program, removed: Tally) -> Report:
    wiring = _wiring(names, _values(program.inputs), _values(program.constants), _values(program.outputs), {})
    return Report(names.title, list(_steps(program, itertools.count(1))), removed, wiring)


def report_of_partitions(
    names: ReportLabels, placed: PartitionedGraph, input_strides: Sequence[Shape], fastmath: bool
) -> Report:
    """Lists each partition's steps, with the transfers that a run would make between them."""
    steps: list[StepReport] = []
    numbers, constants, origins = itertools.count(1), list[Value](), dict[Node, Value]()
    homes = dict(zip(placed.inputs, placed.homes, strict=True))
    strides, made = dict(zip(placed.inputs, input_strides, strict=True)), {value: value for value in placed.inputs}
    arrived = set(homes.items())

    def transfer(values: Iterable[Value], device: str, why: Iterable[str] = ()) -> None:
        sent = [value for value in dict.fromkeys(values) if (value, device) not in arrived]
        arrived.update((value, device) for value in sent)
        for home in dict.fromkeys(homes[value] for value in sent):
            specs = [value.spec for value in sent if homes[value] == home]
            size, listed = sum(spec.nbytes for spec in specs), tuple(map(str, specs))
            reason = "; ".join([f"from {short_name(home)} to {short_name(device)}", *dict.fromkeys(why)])
            steps.append(StepReport("transfer", (), size, size, reason, listed, listed, (), device=device))

    for part in placed.parts:
        transfer(
            part.sources,
            part.device,
            [placed.cpu_fallbacks[node] for node in part.members if node in placed.cpu_fallbacks],
        )
        given = [strides[x] if homes[x] == part.device else dense_strides(x.spec.shape) for x in part.sources]
        program = compile_partition(part.graph, part.device, given).program
        steps += _steps(program, numbers, part.device, fastmath)
        constants += _values(program.constants)
        origins.update(zip(part.graph.inputs, map(made.__getitem__, part.sources), strict=True))
        for value, buffer in zip(part.results, program.outputs, strict=True):
            homes[value], made[value] = part.device, buffer.value
            strides[value] = buffer.strides or dense_strides(value.spec.shape)
            arrived.add((value, part.device))
    for device in dict.fromkeys(placed.destinations):
        transfer((x for x, to in zip(placed.outputs, placed.destinations, strict=True) if to == device), device)
    wiring = _wiring(names, placed.inputs, constants, [made[value] for value in placed.outputs], origins)
    return Report(names.title, steps, placed.removed, wiring)
