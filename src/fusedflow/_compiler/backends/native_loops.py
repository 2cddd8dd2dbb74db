"""What both back ends do to a loop kernel's statements, before and after they schedule them."""

from collections.abc import Mapping

from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._compiler.fusion.nests import SHORT, Buffer
from fusedflow._compiler.loops.arrays import Storage, Stored
from fusedflow._compiler.loops.dependence import flat_index
from fusedflow._compiler.loops.programs import Notes, loop_program
from fusedflow._compiler.loops.recurrences import with_rare_wraps
from fusedflow._compiler.loops.trees import Substitution, without_allocations
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import INT64, Expr, literal_value
from fusedflow._ir.statements import Block, Memory

# LLVM turns these into cheaper instructions if their second operand is part of the code.
_SPECIALIZED = ("div", "and", "shl", "shr", "floor_divide", "remainder", "fmod")
# An integer this large is more likely to be a mask or a multiplier than a size.
_MASK = 1 << 28


def program_of(kernel: LoopKernel, args: KernelArgs, notes: Notes) -> Block:
    def stored(buffer: Buffer) -> Stored:
        return Stored(buffer.value.spec, Storage(args.memory(buffer), buffer.value.spec.shape, buffer.strides))

    constants = {buffer.value.node: stored(buffer) for buffer in kernel.constants}
    carries, invariants = (list(map(stored, buffers)) for buffers in (kernel.carries, kernel.invariants))
    dead = [
        carry.storage.memory for carry, buffer in zip(carries, kernel.carries, strict=True) if buffer in kernel.dead
    ]
    return loop_program(kernel.nodes[0], carries, invariants, constants, notes, dead)


def finished(statements: Block, memories: Mapping[Memory, Memory], args: KernelArgs) -> Block:
    """Gives each allocation its place among `memories`, each subscript its address, and each size a parameter."""
    addressed = Substitution(memories=memories, rule=_address).block(with_rare_wraps(without_allocations(statements)))
    return Substitution(rule=lambda expr: _with_parameters(expr, args)).block(addressed)


def _address(expr: Expr) -> Expr:
    return flat_index(expr) if expr.op == "subscript" else expr


def _with_parameters(expr: Expr, args: KernelArgs) -> Expr:
    """Passes sizes and the program's constants as parameters, so that other values need no compiling."""
    if expr.op == "address":
        return args.lower_invariant(expr)
    if expr.op == "literal":
        value = literal_value(expr)
        is_small = abs(value) <= SHORT and not value % 1 if expr.dtype.kind == "f" else not SHORT < abs(value) < _MASK
        return expr if is_small or (expr.dtype.kind != "f" and expr.dtype != INT64) else args.literal_param(expr)
    name = expr.payload.__name__ if expr.op == "call" else expr.op
    if name not in _SPECIALIZED or expr.is_float or (original := args.literal_of(expr.args[1])) is None:
        return expr
    if name in ("floor_divide", "remainder") and literal_value(original) > 0:
        return arithmetic.by_constant(name, expr.args[0], original)
    return Expr(expr.op, (expr.args[0], original), expr.dtype, expr.payload)
