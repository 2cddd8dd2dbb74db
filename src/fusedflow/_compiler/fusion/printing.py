"""Text for the result of each stage of fusion, for `FUSEDFLOW_DUMP`. Values are named as in `format_graph`."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from fusedflow._compiler.fusion.grouping import Group
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.lowering import LoweredGraph
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, LoopStep, Nest, NumpyStep
from fusedflow._compiler.fusion.program import Program, PythonLoop
from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.printing import node_numbers, value_name

_Numbers = Mapping[Node, int]


def format_materialized(graph: DataflowGraph, materialized: Container[Node]) -> str:
    return "\n".join(f"%{number} {node.op.name}" for number, node in enumerate(graph.nodes) if node in materialized)


def format_lowered(graph: DataflowGraph, lowered: LoweredGraph) -> str:
    numbers = node_numbers(graph)
    texts = (_nest(unit, numbers) if isinstance(unit, Nest) else _step(unit, numbers) for unit in lowered.units)
    return "\n".join(f"unit {number}: {text}" for number, text in enumerate(texts))


def format_groups(lowered: LoweredGraph, groups: Sequence[Group]) -> str:
    numbers = {unit: number for number, unit in enumerate(lowered.units)}
    lines = []
    for number, group in enumerate(groups):
        units = [numbers[unit] for unit in group.units]
        lines.append(f"group {number}: units {units}, rows {group.rows}")
        lines += [f"  ends because {reason}" for reason in group.reasons]
    return "\n".join(lines)


def format_program(graph: DataflowGraph, program: Program) -> str:
    numbers = node_numbers(graph)
    return "\n".join(
        "\n  ".join(_kernel(step, numbers)) if isinstance(step, Kernel) else _step(step, numbers)
        for step in program.steps
    )


def _kernel(kernel: Kernel, numbers: _Numbers) -> Iterator[str]:
    yield f"{_buffers(kernel.outputs, numbers)} = kernel({_buffers(kernel.inputs, numbers)}), rows {kernel.rows}"
    phases = {"before": kernel.before, "each tile": kernel.body, "after": kernel.after}
    for phase, nests in phases.items():
        yield from (f"{phase}: {_nest(nest, numbers)}" for nest in nests)


def _step(step: NumpyStep | LoopStep | PythonLoop, numbers: _Numbers) -> str:
    return f"{_buffers(step.outputs, numbers)} = {step.node.op.name}({_buffers(step.inputs, numbers)})"


def _buffers(buffers: Iterable[Buffer], numbers: _Numbers) -> str:
    return ", ".join(value_name(buffer.value, numbers) for buffer in buffers)


def _nest(nest: Nest, numbers: _Numbers) -> str:
    def element(access: BufferAccess) -> str:
        offset, strides = access.address
        terms = [f"{stride}*i{axis}" for axis, stride in enumerate(strides) if stride]
        if offset or not terms:
            terms.append(str(offset))
        if access.is_indirect:
            terms.append("indirect")
        return f"{value_name(access.buffer.value, numbers)}[{' + '.join(terms)}]"

    writes = ", ".join(f"{'reduces into' if s.reduction else 'writes'} {element(s.target)}" for s in nest.sinks)
    reads = ", ".join(dict.fromkeys(map(element, nest.reads)))
    return f"nest {nest.extents} {writes} from {reads or 'constants'}"
