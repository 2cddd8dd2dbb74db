"""Builds the statement tree of a loop kernel: lowers the loop, optimizes and schedules it, and places its memory."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.backends.cpu.abi import BEFORE
from fusedflow._compiler.backends.cpu.forking import Tasks
from fusedflow._compiler.backends.cpu.loop_costs import Costs
from fusedflow._compiler.backends.cpu.loop_schedule import LoopScheduler
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._compiler.fusion.nests import SHORT, Buffer
from fusedflow._compiler.loops.arrays import Storage, Stored
from fusedflow._compiler.loops.dependence import flat_index
from fusedflow._compiler.loops.loop_fusion import with_fused_loops
from fusedflow._compiler.loops.lowering import lower_loop
from fusedflow._compiler.loops.recurrences import with_rare_wraps
from fusedflow._compiler.loops.transforms import optimize
from fusedflow._compiler.loops.trees import Substitution, body_of, nested
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import INT64, Expr, literal_value
from fusedflow._ir.statements import Allocate, Block, For, If, Memory, Statement, While, argument

# LLVM turns these into cheaper instructions if their second operand is part of the code.
_SPECIALIZED = ("div", "and", "shl", "shr", "floor_divide", "remainder", "fmod")
# An integer this large is more likely to be a mask or a multiplier than a size.
_MASK = 1 << 28


class ScheduledLoop(NamedTuple):
    statements: Block
    #: Whether it may use other threads.
    forks: bool
    #: What each of the user's loops has become.
    notes: Sequence[tuple[Location, str]]


def schedule_loop(kernel: LoopKernel, args: KernelArgs) -> ScheduledLoop:
    def stored(buffer: Buffer) -> Stored:
        return Stored(buffer.value.spec, Storage(args.memory(buffer), buffer.value.spec.shape, buffer.strides))

    for number, buffer in enumerate((*kernel.inputs, *kernel.carries), 1):
        args.memory(buffer).alias_class = number
    constants = {buffer.value.node: stored(buffer) for buffer in kernel.constants}
    carries, invariants = (list(map(stored, buffers)) for buffers in (kernel.carries, kernel.invariants))
    notes: list[tuple[Location, str]] = []
    program = optimize(with_fused_loops(lower_loop(kernel.nodes[0], carries, invariants, constants), notes))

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
    parts = [If(chunk.eq(BEFORE), main), *([If(chunk >= 0, tasks)] if tasks else [])]
    addressed = Substitution(memories=memories, rule=_address).block(with_rare_wraps(_without_allocations(parts)))
    statements = Substitution(rule=lambda expr: _with_parameters(expr, args)).block(addressed)
    return ScheduledLoop(statements, bool(tasks), notes)


def _without_allocations(statements: Sequence[Statement]) -> Block:
    return [
        replace(s, body=_without_allocations(body_of(s))) if isinstance(s, If | For | While) else s
        for s in statements
        if not isinstance(s, Allocate)
    ]


def _address(expr: Expr) -> Expr:
    return flat_index(expr) if expr.op == "subscript" else expr


def _with_parameters(expr: Expr, args: KernelArgs) -> Expr:
    """Passes sizes and the program's constants as parameters, so that other values need no compiling."""
    if expr.op == "address":
        return args.lower_invariant(expr)
    if expr.op == "literal":
        value = literal_value(expr)
        is_small = value in range(-SHORT, SHORT + 1) if expr.dtype.kind == "f" else not SHORT < abs(value) < _MASK
        return expr if is_small or (expr.dtype.kind != "f" and expr.dtype != INT64) else args.literal_param(expr)
    name = expr.payload.__name__ if expr.op == "call" else expr.op
    if name not in _SPECIALIZED or expr.is_float or (original := args.literal_of(expr.args[1])) is None:
        return expr
    if name in ("floor_divide", "remainder") and literal_value(original) > 0:
        return arithmetic.by_constant(name, expr.args[0], original)
    return Expr(expr.op, (expr.args[0], original), expr.dtype, expr.payload)
