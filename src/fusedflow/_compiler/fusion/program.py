"""Fusion from end to end: a graph in, kernels and NumPy steps out."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fusedflow._compiler.fusion.grouping import Group, group_units, reads_of, writes_of
from fusedflow._compiler.fusion.kernels import Kernel, make_kernel
from fusedflow._compiler.fusion.lowering import Lowering
from fusedflow._compiler.fusion.materialization import choose_cuts
from fusedflow._compiler.fusion.nests import SHORT, Buffer, LoopStep, Nest, NumpyStep
from fusedflow._compiler.fusion.repeats import TooLargeError, as_kernel
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.spec import Array, Shape


@dataclass(frozen=True, eq=False)
class Subprogram:
    """A loop that Python runs, with a program for its body. That takes the carries and then the invariants."""

    node: Node
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: "Program"
    #: Why it is not a kernel.
    reason: str


Step = Kernel | NumpyStep | Subprogram


@dataclass(frozen=True)
class Program:
    inputs: Sequence[Buffer]
    constants: dict[Buffer, Array]
    #: In an order in which they can run.
    steps: Sequence[Step]
    outputs: Sequence[Buffer]
    #: The steps that each must wait for.
    after: Mapping[Step, set[Step]]


def fuse(
    graph: DataflowGraph,
    strides: Sequence[Shape],
    in_place: Mapping[int, int],
    rebinds: bool = False,
    loops_in_kernels: bool = True,
) -> Program:
    """`strides` are those of the inputs. `Lowering` tells of `in_place` and `rebinds`."""
    program, wasteful = _fuse(graph, strides, in_place, rebinds, loops_in_kernels, set())
    return _fuse(graph, strides, in_place, rebinds, loops_in_kernels, wasteful)[0] if wasteful else program


def _fuse(
    graph: DataflowGraph,
    strides: Sequence[Shape],
    in_place: Mapping[int, int],
    rebinds: bool,
    loops_in_kernels: bool,
    recomputed: set[Node],
) -> tuple[Program, set[Node]]:
    """Also gives the values that went to memory to save work, though they dwarf what they are made from."""
    cuts, optional = choose_cuts(graph, recomputed)
    inputs = [Buffer(Value(node), steps) for node, steps in zip(graph.inputs, strides, strict=True)]
    lowering = Lowering(graph, inputs, cuts, in_place, rebinds)
    groups = group_units(lowering)
    touches = Counter([*lowering.outputs, *(buffer for unit in lowering.effects for buffer in writes_of(unit))])
    for group in groups:
        units = [group.step] if group.step else group.nests
        touches.update({buffer for unit in units for buffer in (*reads_of(unit), *writes_of(unit))})
    arrays = {buffer for buffer, count in touches.items() if count > 1}
    after = _ordered_steps(groups, arrays, lambda step: _loop(step, lowering.constants, loops_in_kernels))
    wasteful = {
        buffer.value.node
        for unit in lowering.units
        if isinstance(unit, Nest) and unit.points > SHORT * sum(b.value.spec.size for b in set(reads_of(unit)))
        for buffer in writes_of(unit)
        if buffer in arrays and buffer.value.node in optional
    }
    return Program(inputs, lowering.constants, list(after), lowering.outputs, after), wasteful


def _loop(step: LoopStep, constants: dict[Buffer, Array], loops_in_kernels: bool) -> Kernel | Subprogram:
    reason = "a GPU's blocks cannot wait for one another"
    try:
        if loops_in_kernels:
            return as_kernel(step, constants)
    except TooLargeError as refusal:
        reason = str(refusal)
    strides = [buffer.strides for buffer in (*step.outputs, *step.inputs)]
    carried = {at: at for at in range(len(step.outputs))}
    body = fuse(step.node.attrs["body"], strides, carried, rebinds=True, loops_in_kernels=loops_in_kernels)
    return Subprogram(step.node, step.inputs, step.outputs, body, reason)


def _ordered_steps(
    groups: Sequence[Group], arrays: set[Buffer], loop: Callable[[LoopStep], Step]
) -> dict[Step, set[Step]]:
    after: dict[Step, set[Step]] = {}
    done: dict[Group, set[Step]] = {}
    allocated_by: dict[Buffer, Step] = {}
    for group in groups:
        alone = loop(group.step) if isinstance(group.step, LoopStep) else group.step
        step = alone or make_kernel(group, arrays)
        done[group] = awaited = set[Step]().union(*(done[producer] for producer in group.producers))
        if isinstance(step, NumpyStep) or step.outputs:
            after[step] = (awaited | {allocated_by.setdefault(buffer, step) for buffer in step.outputs}) - {step}
            done[group] = {step}
    return after
