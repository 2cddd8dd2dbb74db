"""A program is the result of fusion: kernels, NumPy steps and Python loops, in an order in which they can run."""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from fusedflow._compiler.fusion.grouping import Group, reads_of, writes_of
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel, make_kernel
from fusedflow._compiler.fusion.loop_kernels import nodes_within, work_of
from fusedflow._compiler.fusion.lowering import LoweredGraph, Unit
from fusedflow._compiler.fusion.machine import Machine
from fusedflow._compiler.fusion.nests import SHORT, Buffer, LoopStep, Nest, NumpyStep
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.spec import Array, element_strides
from fusedflow._ir.structural import CONSTANT


@dataclass(frozen=True, eq=False)
class PythonLoop:
    """A loop that Python runs. Its body is a program that takes the carries and then the invariants."""

    node: Node
    #: The invariants.
    inputs: tuple[Buffer, ...]
    #: The carries.
    outputs: tuple[Buffer, ...]
    body: "Program"
    #: Why it is not a kernel.
    reason: str


ProgramStep = Kernel | NumpyStep | PythonLoop


@dataclass(frozen=True)
class Program:
    inputs: Sequence[Buffer]
    constants: dict[Buffer, Array]
    #: The steps, in topological order.
    steps: Sequence[ProgramStep]
    outputs: Sequence[Buffer]
    #: The steps that each step must wait for.
    after: Mapping[ProgramStep, set[ProgramStep]]


def make_program(
    lowered: LoweredGraph,
    groups: Sequence[Group],
    compile_body: Callable[[LoopStep], Program],
    machine: Machine,
) -> tuple[Program, set[Buffer]]:
    """Makes a step of each group. Returns the program, and the buffers that need an array of their own."""
    arrays, constants = _escaping_buffers(lowered, groups), dict(lowered.constants)
    last_user: dict[Buffer, Unit | None] = {
        buffer.base or buffer: unit for unit in lowered.units for buffer in (*reads_of(unit), *writes_of(unit))
    }
    last_user |= {buffer.base or buffer: None for buffer in (*lowered.inputs, *lowered.outputs)}

    def step_of(group: Group) -> ProgramStep:
        if not isinstance(loop := group.step, LoopStep):
            return loop or make_kernel(group, arrays, machine)
        if loop.reason:
            return PythonLoop(loop.node, loop.inputs, loop.outputs, compile_body(loop), loop.reason)
        return _loop_kernel(loop, constants, arrays, frozenset(b for b in loop.outputs if last_user[b] is loop))

    after: dict[ProgramStep, set[ProgramStep]] = {}
    done: dict[Group, set[ProgramStep]] = {}
    allocated_by: dict[Buffer, ProgramStep] = {}
    for group in groups:
        step = step_of(group)
        done[group] = awaited = set[ProgramStep]().union(*(done[producer] for producer in group.producers))
        if isinstance(step, NumpyStep) or step.outputs:
            after[step] = (awaited | {allocated_by.setdefault(buffer, step) for buffer in step.outputs}) - {step}
            done[group] = {step}
    return Program(lowered.inputs, constants, list(after), lowered.outputs, after), arrays


def _loop_kernel(
    step: LoopStep, constants: dict[Buffer, Array], arrays: Container[Buffer], dead: frozenset[Buffer]
) -> LoopKernel:
    """Also adds the constants of its body to `constants`."""
    nodes = list(nodes_within(step.node))
    tables = {node: node.attrs["value"] for node in nodes if node.op is CONSTANT and node.specs[0].size > 1}
    own = {Buffer(Value(node), element_strides(table)): table for node, table in tables.items()}
    constants.update(own)
    return LoopKernel(
        inputs=tuple(dict.fromkeys((*step.inputs, *own))),
        outputs=tuple(carry for carry in step.outputs if carry in arrays),
        carries=step.outputs,
        dead=dead,
        nodes=(step.node,),
        reasons=("a loop is a kernel of its own",),
        invariants=step.inputs,
        constants=tuple(own),
        work=sum(map(work_of, nodes)) * (step.node.attrs["steps"] or 0),
    )


def _escaping_buffers(lowered: LoweredGraph, groups: Sequence[Group]) -> set[Buffer]:
    """Returns the buffers that several groups use. Being an input or an output, or written by an effect, is a use."""
    written = (buffer for unit in lowered.effects for buffer in writes_of(unit))
    uses = Counter([*lowered.inputs, *lowered.outputs, *written])
    for group in groups:
        uses.update({buffer for unit in group.units for buffer in (*reads_of(unit), *writes_of(unit))})
    return {buffer for buffer, count in uses.items() if count > 1}


# The registers of a GPU's block hold a row of at most this size.
_HELD_ROW_BYTES = 1 << 15


def long_rows(program: Program) -> set[Buffer]:
    """Returns the scratch whose rows a GPU would write to memory, like an array."""
    kernels = (step for step in program.steps if isinstance(step, Kernel))
    return {b for k in kernels for b in k.tile_scratch if b.value.spec.nbytes > _HELD_ROW_BYTES * math.prod(k.rows)}


def _is_dearer_to_store(nest: Nest, itemsize: int, uses: int, inputs: Container[Buffer], machine: Machine) -> bool:
    size, sources = nest.points * itemsize, {access.buffer: access.buffer.value.spec.nbytes for access in nest.reads}
    read, given = sum(sources.values()), sum(sources[buffer] for buffer in sources if buffer in inputs)
    is_cheap = nest.cost * uses <= machine.cost_of_storing(size) and not any(a.is_indirect for a in nest.reads)
    is_like_an_input = max(read - size, read - given) * SHORT <= size
    return (is_cheap and is_like_an_input) or size > max(machine.first_cache, SHORT * read)


def worth_recomputing(
    lowered: LoweredGraph, arrays: Container[Buffer], optional: Container[Node], machine: Machine
) -> set[Node]:
    """Returns those of the `optional` nodes that were stored in an array, and would better not have been.

    Such a value is far larger than its sources, or it follows cheaply from an input of its own size.
    """
    uses = Counter(buffer for unit in lowered.units for buffer in reads_of(unit))
    return {
        buffer.value.node
        for unit in lowered.units
        if isinstance(unit, Nest)
        for buffer in writes_of(unit)
        if buffer in arrays and buffer.value.node in optional
        if _is_dearer_to_store(unit, buffer.value.spec.dtype.itemsize, uses[buffer], lowered.inputs, machine)
    }
