"""Generates the CPU's plan: straight-line Python that allocates, launches and releases, and keeps no state."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any, NoReturn

import numpy as np

from fusedflow._compiler.backends.cpu import abi, host
from fusedflow._compiler.backends.cpu.loader import kernel_addresses, launcher, launcher_address
from fusedflow._compiler.backends.cpu.schedule import CpuSchedule, schedule_kernel
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._compiler.runtime import memory, threads
from fusedflow._compiler.runtime.scheduler import OverlappedPlan, Plan, gains_from_overlap
from fusedflow._ir.debug import check_statements, dump
from fusedflow._ir.graph import Node
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Call
from fusedflow._ir.properties import is_view
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import BARRIER

# The most bytes of scratch to put on the stack. Being less than a page, it cannot skip the stack's guard page.
_MOST_ON_STACK = 2048
# A rough cost of each element that a NumPy step reads or writes, in the units of `Nest.cost`.
_NUMPY_COST = 30
# A step with less work than this holds the GIL for too much of its time to overlap with another.
_LEAST_OVERLAPPED = 500_000

#: While this is set, each step of a new plan is replaced by `wrap(step, function)`. That is how a profile times them.
STEP_WRAPPER: ContextVar[Callable[..., Any] | None] = ContextVar("fusedflow_step_wrapper", default=None)


def _fail(failures: Sequence[Failure], code: int) -> NoReturn:
    raise failures[code - 1].exception()


def _view(node: Node, operand: Array) -> list[Array]:
    return [np.asarray(node.op.evaluate(operand, **node.attrs))]


def _run_on_numpy(node: Node, *operands: Array) -> list[Array]:
    results = evaluate(node.op, operands, node.attrs, node.location)
    # Kernels assume C order, and callers assume that a result aliases nothing.
    for place, result in enumerate(results):
        for other in (*operands, *results[:place]):
            if np.may_share_memory(result, other):
                results[place] = result.copy()
        if not (result.flags.c_contiguous and result.flags.writeable):
            results[place] = result.copy()
    return results


class _PlanWriter:
    """Writes a plan's source. Only generated names go into it, and every object is passed through its namespace."""

    def __init__(self, program: Program, fastmath: bool) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {
            "ensure_workers": threads.ensure_workers,
            "scratch": memory.scratch,
            "fail": _fail,
        }
        self.names = {buffer: f"a{place}" for place, buffer in enumerate(program.inputs)}
        self._constants, self._fastmath = program.constants, fastmath
        self._goes_backwards = False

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
        function = functools.partial(_view if is_view(step.node) else _run_on_numpy, step.node)
        run = self.bind(function) if is_view(step.node) else self.bind_step(step, function)
        self.lines.append(f"[{self.name_list(step.outputs)}] = {run}({self.name_list(step.inputs)})")

    def loop(self, step: PythonLoop, schedules: Mapping[ProgramStep, CpuSchedule]) -> None:
        self._allocate(step.outputs)
        body, carries = self.bind(make_plan(step.body, schedules, self._fastmath)), self.name_list(step.outputs)
        flag = self.names[step.outputs[0]]
        self.lines.append(f"while {flag}: [{carries}] = {body}(threads, {carries}{self.name_list(step.inputs)})")

    def _allocate(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self.names:  # Several steps may write to one.
                allocate = self.bind(memory.allocator(buffer.value.spec, buffer.strides))
                self.name_list([buffer])
                self.lines.append(f"{self.names[buffer]} = {allocate}()")

    def kernel(self, kernel: Kernel, schedule: CpuSchedule) -> None:
        self._allocate(kernel.outputs)
        listing, frame, tiling = schedule.listing, schedule.args, schedule.tiling
        block = np.frombuffer(b"".join([value.tobytes().ljust(8, b"\0") for value in frame.values()]), np.int64).copy()
        (block[abi.ENTRY],) = kernel_addresses([schedule], self._fastmath)
        block[abi.CHUNKS], block[abi.MAILBOXES] = tiling.chunks, threads.MAILBOXES_ADDRESS
        # A brief kernel keeps the GIL, since getting it back from a busy thread would take far longer than the kernel.
        block[abi.RELEASES_GIL] = not tiling.is_brief
        block[abi.CHUNKS_PER_CHECK] = tiling.chunks_per_check

        workers, size, scratch = "0", frame.shared_bytes + frame.thread_bytes, self.bind(block)
        size += host.CACHE_LINE if size else 0  # The launcher aligns the scratch.
        if isinstance(kernel, LoopKernel):
            block[abi.CHUNKS], block[abi.FORK], block[abi.POLL] = 0, launcher_address("fork"), launcher_address("poll")
        if tiling.is_parallel or schedule.forks:
            # Alternate directions, so that a kernel starts on the data that the previous one left in cache.
            block[abi.BACKWARDS], self._goes_backwards = self._goes_backwards, not self._goes_backwards
            most = "threads" if schedule.forks else f"min(threads, {tiling.chunks})"
            self.lines.append(f"workers = ensure_workers({most} - 1)")
            workers, scratch = "workers", f"scratch({size} + workers * {frame.thread_bytes})" if size else scratch
        elif size > _MOST_ON_STACK:
            scratch = f"scratch({size})"
        else:
            block[abi.STACK_SCRATCH] = size // block.itemsize
        arrays = self.name_list([*kernel.inputs, *kernel.outputs])
        call = f"{self.bind_step(kernel, launcher(block))}({workers}, {scratch}, {arrays})"
        self.lines.append(
            f"if code := {call}: fail({self.bind(list(listing.failures))}, code)" if listing.failures else call
        )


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


def schedule_kernels(program: Program) -> dict[ProgramStep, CpuSchedule]:
    """Builds the statement tree of each kernel, including those in the bodies of Python loops."""
    schedules: dict[ProgramStep, CpuSchedule] = {}
    for step in program.steps:
        if isinstance(step, Kernel):
            schedules[step] = schedule_kernel(step)
            check_statements("CPU scheduling", schedules[step].statements)
        elif isinstance(step, PythonLoop):
            schedules |= schedule_kernels(step.body)
    return schedules


def make_plan(program: Program, schedules: Mapping[ProgramStep, CpuSchedule], fastmath: bool) -> Plan:
    straight_line = functools.partial(_straight_line, schedules=schedules, fastmath=fastmath)
    if gains_from_overlap(program, {step: _serial_work(step, schedules) for step in program.steps}):
        return OverlappedPlan(program, straight_line)
    return straight_line(program)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Compiles a plan's source. Caching pays, since plans for other shapes differ only in their namespaces."""
    return compile(source, "<fusedflow plan>", "exec")


def _straight_line(program: Program, schedules: Mapping[ProgramStep, CpuSchedule], fastmath: bool) -> Plan:
    writer = _PlanWriter(program, fastmath)
    last_use = {buffer: step for step in program.steps for buffer in (*step.inputs, *step.outputs)}
    kept = {*program.inputs, *program.constants, *program.outputs}
    for step in program.steps:
        if isinstance(step, Kernel):
            writer.kernel(step, schedules[step])
        elif isinstance(step, PythonLoop):
            writer.loop(step, schedules)
        elif step.node.op is not BARRIER:
            writer.numpy_step(step)
        touched = dict.fromkeys((*step.inputs, *step.outputs))
        if dead := [buffer for buffer in touched if last_use[buffer] is step and buffer not in kept]:
            writer.lines.append(f"del {writer.name_list(dead)}")
    lines = [
        f"def plan(threads, {writer.name_list(program.inputs)}):",
        *writer.lines,
        f"return [{writer.name_list(program.outputs)}]",
    ]
    source = "\n    ".join(lines)
    dump("planning", lambda: source)
    exec(_compiled(source), writer.namespace)
    plan: Plan = writer.namespace["plan"]
    return plan
