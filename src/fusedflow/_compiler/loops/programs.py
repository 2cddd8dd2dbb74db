"""A loop node's statements, once optimized and before any back end has scheduled them."""

from collections.abc import Collection, Mapping, Sequence

from fusedflow._base.locations import Location
from fusedflow._compiler.fusion.loop_kernels import nodes_within
from fusedflow._compiler.loops.arrays import Storage, Stored
from fusedflow._compiler.loops.loop_fusion import with_fused_loops
from fusedflow._compiler.loops.lowering import lower_loop
from fusedflow._compiler.loops.privatization import with_scratch_inside_loops
from fusedflow._compiler.loops.transforms import optimize
from fusedflow._ir.graph import Node
from fusedflow._ir.spec import Shape, Spec, dense_strides
from fusedflow._ir.statements import Block, Memory
from fusedflow._ir.structural import CONSTANT

#: What has become of each of the user's loops.
Notes = list[tuple[Location, str]]


def loop_program(
    loop: Node,
    carries: Sequence[Stored],
    invariants: Sequence[Stored],
    constants: Mapping[Node, Stored],
    notes: Notes,
    dead: Collection[Memory] = (),
) -> Block:
    """`dead` has the carries that nothing reads afterwards."""
    lowered = with_scratch_inside_loops(lower_loop(loop, carries, invariants, constants), dead)
    return optimize(with_fused_loops(lowered, notes))


def trial_program(loop: Node, strides: Sequence[Shape]) -> Block:
    """The statements that a loop would have, if it became a kernel and its operands had these strides."""

    def stored(spec: Spec, strides: Shape) -> Stored:
        return Stored(spec, Storage(Memory(spec.dtype, -1), spec.shape, strides))

    operands, count = list(map(stored, (value.spec for value in loop.inputs), strides)), len(loop.specs)
    tables = (node for node in nodes_within(loop) if node.op is CONSTANT)
    constants = {node: stored(node.specs[0], dense_strides(node.specs[0].shape)) for node in tables}
    return loop_program(loop, operands[:count], operands[count:], constants, [])
