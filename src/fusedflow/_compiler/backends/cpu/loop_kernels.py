"""Builds the statement tree of a loop kernel: lowers the loop, optimizes and schedules it, and places its memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.backends.cpu.abi import BEFORE
from fusedflow._compiler.backends.cpu.forking import Tasks
from fusedflow._compiler.backends.cpu.loop_costs import Costs
from fusedflow._compiler.backends.cpu.loop_schedule import LoopScheduler
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.native_loops import finished, program_of
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._compiler.loops.programs import Notes
from fusedflow._compiler.loops.trees import nested
from fusedflow._ir.statements import Allocate, Block, If, Memory, argument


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
