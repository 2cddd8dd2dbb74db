"""A loop node's statements, once optimized and before any back end has scheduled them."""

from collections.abc import Mapping, Sequence

from fusedflow._base.locations import Location
from fusedflow._compiler.loops.arrays import Stored
from fusedflow._compiler.loops.loop_fusion import with_fused_loops
from fusedflow._compiler.loops.lowering import lower_loop
from fusedflow._compiler.loops.transforms import optimize
from fusedflow._ir.graph import Node
from fusedflow._ir.statements import Block

#: What has become of each of the user's loops.
Notes = list[tuple[Location, str]]


def loop_program(
    loop: Node, carries: Sequence[Stored], invariants: Sequence[Stored], constants: Mapping[Node, Stored], notes: Notes
) -> Block:
    return optimize(with_fused_loops(lower_loop(loop, carries, invariants, constants), notes))
