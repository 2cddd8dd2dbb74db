"""Generates the CPU's plan: straight-line Python that calls launches and NumPy steps, and keeps no state."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

import numpy as np

from fusedflow._base.locations import Location
from fusedflow._base.sizes import later
from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.schedule import CpuSchedule, schedule_kernel
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._compiler.runtime import memory
from fusedflow._compiler.runtime.launches import Launches
from fusedflow._compiler.runtime.scheduler import Plan, gains_from_overlap, overlapped_plan
from fusedflow._ir.debug import check_statements, dump
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Call, Op, View
from fusedflow._ir.properties import is_view
from fusedflow._ir.spec import Array, is_dense
from fusedflow._ir.structural import BARRIER

# A rough cost of each element that a NumPy step reads or writes, in the units of `Nest.cost`.
_NUMPY_COST = 30
# A step with less work than this holds the GIL for too much of its time to overlap with another.
_LEAST_OVERLAPPED = 500_000

#: While this is set, each step of a new plan is replaced by `wrap(step, function)`. That is how a profile times them.
STEP_WRAPPER: ContextVar[Callable[..., Any] | None] = ContextVar("fusedflow_step_wrapper", default=None)


def _numpy_function(is_a_view: bool, op: Op, attrs: Iterable[tuple[str, Any]], location: Location) -> Plan:
    return functools.partial(_view if is_a_view else _run_on_numpy, op, dict(attrs), location)


def _view(op: Op, attrs: Mapping[str, Any], _: Location, operand: Array) -> list[Array]:
    return [np.asarray(op.evaluate(operand, **attrs))]


def _run_on_numpy(op: Op, attrs: Mapping[str, Any], location: Location, *operands: Array) -> list[Array]:
    results = evaluate(op, operands, attrs, location)
    # Kernels assume C order, and callers assume that a result aliases nothing.
    for place, result in enumerate(results):
        flags = result.flags
        for other in (*operands, *results[:place]):
            is_apart = flags.owndata and other is not result and other.base is None
            if not is_apart and np.may_share_memory(result, other):
                results[place] = result.copy()
        if not (flags.c_contiguous and flags.writeable):
            results[place] = result.copy()
    return results


class _PlanWriter:
    """Writes a plan's source. Only generated names go into it, and every object is passed through its namespace."""

    def __init__(self, program: Program, schedules: Mapping[ProgramStep, CpuSchedule], fastmath: bool) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.names = {buffer: f"a{place}" for place, buffer in enumerate(program.inputs)}
        self._program, self._constants, self._schedules, self._fastmath = (
            program,
            program.constants,
            schedules,
            fastmath,
        )
        self._launches = Launches(program.constants, fastmath)
        self._last_use = {buffer: step for step in program.steps for buffer in (*step.inputs, *step.outputs)}
        self._kept = {*program.inputs, *program.constants, *program.outputs}

    def bind(self, value: Any) -> str:
        name = f"g{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def bind_step(self, step: Kernel | NumpyStep, function: Callable[..., Any]) -> str:
        return self.bind(wrap(step, function) if (wrap := STEP_WRAPPER.get()) else function)

    def name_list(self, buffers: Sequence[Buffer]) -> str:
        for buffer in buffers:
            if buffer not in self.names:
                is_constant = buffer in self._constants
                self.names[buffer] = self.bind(self._constants[buffer]) if is_constant else f"a{len(self.names)}"
        return "".join(f"{self.names[buffer]}, " for buffer in buffers)

    def numpy_step(self, step: NumpyStep) -> None:
        node = step.node
        function = later(_numpy_function, is_view(node), node.op, tuple(node.attrs.items()), node.location)
        run = self.bind(function) if is_view(node) else self.bind_step(step, function)
        self.lines.append(f"[{self.name_list(step.outputs)}] = {run}({self.name_list(step.inputs)})")

    def loop(self, step: PythonLoop) -> None:
        for buffer in step.outputs:
            if buffer not in self.names:  # An earlier step may have written to it.
                allocate = self.bind(later(functools.partial, memory.empty, buffer.value.spec, buffer.strides))
                self.lines.append(f"[{self.name_list([buffer])}] = [{allocate}()]")
        body, carries = self.bind(make_plan(step.body, self._schedules, self._fastmath)), self.name_list(step.outputs)
        flag = self.names[step.outputs[0]]
        self.lines.append(f"while {flag}: [{carries}] = {body}(threads, {carries}{self.name_list(step.inputs)})")

    def launch(self, kernels: Sequence[Kernel]) -> None:
        used = [buffer for buffer in _buffers_of(kernels) if buffer not in self._constants]
        given, dead = [buffer for buffer in used if buffer in self.names], set(self.dying_in(kernels))
        results = [buffer for buffer in used if buffer not in self.names and buffer not in dead]
        launch = self._launches.make({kernel: self._schedules[kernel] for kernel in kernels}, given, results)
        call = f"{self.bind_step(kernels[0], launch)}(threads, {self.name_list(given)})"
        self.lines.append(f"[{self.name_list(results)}] = {call}")

    def dying_in(self, steps: Sequence[ProgramStep]) -> list[Buffer]:
        own = set(steps)
        return [buffer for buffer in _buffers_of(steps) if self._last_use[buffer] in own and buffer not in self._kept]

    def write_steps(self) -> None:
        """Kernels in a row share a launch, until Python has a large array to release. A profile times each alone."""
        pending: list[Kernel] = []
        for step, following in itertools.zip_longest(self._program.steps, self._program.steps[1:]):
            if isinstance(step, Kernel):
                pending.append(step)
                held = (buffer.value.spec.nbytes for buffer in self.dying_in([step]) if buffer in self.names)
                if isinstance(following, Kernel) and not STEP_WRAPPER.get() and sum(held) < abi.LEAST_RECYCLED:
                    continue
                self.launch(pending)
            elif isinstance(step, PythonLoop):
                self.loop(step)
            elif step.node.op is not BARRIER:
                self.numpy_step(step)
            if dead := [buffer for buffer in self.dying_in(pending or [step]) if buffer in self.names]:
                self.lines.append(f"del {self.name_list(dead)}")
            pending = []


def _buffers_of(steps: Sequence[ProgramStep]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for step in steps for buffer in (*step.inputs, *step.outputs)))


def _serial_work(step: ProgramStep, schedules: Mapping[ProgramStep, CpuSchedule]) -> int:
    """Estimates the single-threaded work of a step, or returns 0 if it has too little to overlap with another."""
    if isinstance(step, Kernel):
        tiling = schedules[step].tiling
        work = 0 if tiling.is_parallel else tiling.work
        if isinstance(step, LoopKernel):
            # A library call outside any inner loop has one thread, even if the copies round it have several.
            calls = (node for node in step.nodes[0].attrs["body"].nodes if isinstance(node.op.kind, Call))
            work += sum(node.attrs["work"] for node in calls) + (0 if schedules[step].forks else step.work)
    else:
        work = 0 if is_view(step.node) else _NUMPY_COST * sum(b.value.spec.size for b in (*step.inputs, *step.outputs))
    return work if work >= _LEAST_OVERLAPPED else 0


# A program with more nests than this is likely to repeat them, and is slow to compile unless they share their code.
_MOST_INLINED_NESTS = 32
# The nests of a kernel with more code than this, in the units of `Nest.cost`, had better compile side by side.
_MOST_INLINED_COST = 1600


def schedule_kernels(program: Program) -> dict[ProgramStep, CpuSchedule]:
    """Builds the statement tree of each kernel, including those in the bodies of Python loops."""
    schedules: dict[ProgramStep, CpuSchedule] = {}
    is_large = sum(len(step.nests) for step in program.steps if isinstance(step, Kernel)) > _MOST_INLINED_NESTS
    for step in program.steps:
        if isinstance(step, Kernel):
            schedules[step] = schedule_kernel(step, is_large or sum(n.cost for n in step.nests) > _MOST_INLINED_COST)
            check_statements("CPU scheduling", schedules[step].statements)
        elif isinstance(step, PythonLoop):
            schedules |= schedule_kernels(step.body)
    return schedules


def make_plan(program: Program, schedules: Mapping[ProgramStep, CpuSchedule], fastmath: bool) -> Plan:
    straight_line = functools.partial(_straight_line, schedules=schedules, fastmath=fastmath)
    if gains_from_overlap(program, {step: _serial_work(step, schedules) for step in program.steps}):
        return overlapped_plan(program, straight_line)
    return straight_line(program)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Compiles a plan's source. Caching pays, since plans for other shapes differ only in their namespaces."""
    return compile(source, "<fusedflow plan>", "exec")


def _only_reshapes(step: ProgramStep) -> bool:
    """Whether it is a reshape of a buffer in C order, which a launch can as well make in the new shape."""
    if not isinstance(step, NumpyStep) or not isinstance(kind := step.node.op.kind, View):
        return False
    (old,), (new,) = ([buffer.value.spec for buffer in side] for side in (step.inputs, step.outputs))
    is_in_c_order = step.inputs[0].base is not None or is_dense(old.shape, step.inputs[0].strides)
    _, strides = kind.index_map(old.shape, **step.node.attrs)
    return is_in_c_order and old.size == new.size and is_dense(new.shape, strides)


def _straight_line(program: Program, schedules: Mapping[ProgramStep, CpuSchedule], fastmath: bool) -> Plan:
    kernels = {step: schedules[step] for step in program.steps if isinstance(step, Kernel)}
    is_one_launch = kernels and all(step in kernels or _only_reshapes(step) for step in program.steps)
    new = set(_buffers_of(list(kernels))) - {*program.inputs, *program.constants}
    made = new.intersection(buffer.base or buffer for buffer in program.outputs)
    if is_one_launch and len(made) == len(program.outputs) and not STEP_WRAPPER.get():
        dump("planning", lambda: "The plan is one launch.")
        return Launches(program.constants, fastmath).make(kernels, program.inputs, program.outputs)
    writer = _PlanWriter(program, schedules, fastmath)
    writer.write_steps()
    lines = [
        f"def plan(threads, {writer.name_list(program.inputs)}):",
        *writer.lines,
        f"return [{writer.name_list(program.outputs)}]",
    ]
    source = "\n    ".join(lines)
    dump("planning", lambda: source)
    return later(_defined, _compiled(source), tuple(writer.namespace.items()))


def _defined(code: CodeType, names: Iterable[tuple[str, Any]]) -> Plan:
    exec(code, namespace := dict(names))
    plan: Plan = namespace["plan"]
    return plan
