"""Builds the statement tree of a loop kernel: lowers the loop, optimizes and schedules it, and places its memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.abi import BEFORE
from fusedflow._compiler.backends.cpu.forking import Tasks
from fusedflow._compiler.backends.cpu.loop_costs import Costs, inner_loops
from fusedflow._compiler.backends.cpu.loop_schedule import LoopScheduler
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.native_loops import finished, program_of
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._compiler.fusion.loop_kernels import why_not_a_kernel
from fusedflow._compiler.loops.programs import Notes, trial_program
from fusedflow._compiler.loops.time_skewing import skewed_in_time
from fusedflow._compiler.loops.trees import nested
from fusedflow._ir.graph import Node
from fusedflow._ir.spec import Shape
from fusedflow._ir.statements import Allocate, Block, For, If, Memory, argument

# The shared cache is about this many times as fast as memory. A native loop makes more passes than a fused plan does.
_CACHE_OVER_MEMORY = 2


class ScheduledLoop(NamedTuple):
    statements: Block
    #: Whether it may use other threads.
    forks: bool
    #: What each of the user's loops has become.
    notes: Sequence[tuple[Location, str]]


def schedule_loop(kernel: LoopKernel, args: KernelArgs) -> ScheduledLoop:
    for number, buffer in enumerate((*kernel.inputs, *kernel.carries), 1):
        args.memory(buffer).alias_class = number
    notes: Notes = []
    program = program_of(kernel, args, notes)

    scheduler = LoopScheduler(Tasks(args), Costs(program), notes)
    main, tasks = scheduler.block(program), scheduler.tasks.statements
    classes = itertools.count(len(kernel.inputs) + len(kernel.carries) + 1)
    memories: dict[Memory, Memory] = {}
    for part, place in ((main, args.shared_scratch), (tasks, args.thread_scratch)):
        for allocation in nested(part):
            if isinstance(allocation, Allocate):
                memories[allocation.memory] = memory = place(allocation.memory.dtype, allocation.size)
                memory.alias_class = next(classes)

    chunk = argument("chunk")
    parts: Block = [If(chunk.eq(BEFORE), main), *([If(chunk >= 0, tasks)] if tasks else [])]
    return ScheduledLoop(finished(parts, memories, args), bool(tasks), notes)


def why_not_native(loop: Node, strides: Sequence[Shape]) -> str:
    """Why Python must run a loop whose operands have these strides, or "" if it need not."""

    def gains_from_skewing() -> bool:
        least = sum(value.spec.nbytes for value in (*loop.inputs, *loop.results))
        if not loop.attrs["repeats"] or 2 * least < host.cache_bytes():
            return False
        costs = Costs(program := trial_program(loop, strides))
        return any(
            sum(map(costs.bytes_moved, inner_loops(each.body))) <= _CACHE_OVER_MEMORY * least
            and skewed_in_time(each, host.cache_bytes())
            for each in inner_loops(program)
            if isinstance(each, For)
        )

    return why_not_a_kernel(loop, gains_from_skewing)
