"""The scalar loops of a running total. Several rows run side by side, each with its total in a register."""

from fusedflow._compiler.backends.addresses import Addresses, Shift, TileBounds
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import BufferAccess, Nest
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr, Rewriter
from fusedflow._ir.statements import Assign, Block, For, Let, Local, Store, lower_gather

# This many totals hide the latency of an addition, and leave enough registers for their addresses.
_SIDE_BY_SIDE = 4


def running_total_loops(args: KernelArgs, nest: Nest, carried: int, tile_bounds: TileBounds) -> Block:
    addresses, outer = Addresses(args, nest, tile_bounds), [a for a in range(len(nest.extents)) if a != carried]
    indices, bounds = addresses.indices, addresses.bounds
    at_start = Addresses(args, nest, tile_bounds, [*indices[:carried], bounds[carried][0], *indices[carried + 1 :]])
    starts: Block = []
    steps: Block = []

    def add_row(shift: Shift) -> None:
        totals = {_one_step_before(sink.target, carried): Local(sink.terms[0].dtype) for sink in nest.sinks}

        def lower(leaf: Expr) -> Expr:
            if leaf.op == "position":
                return addresses.linear_index(leaf.payload, shift)
            if leaf.op != "read":
                return args.lower_invariant(leaf)
            memory, index = addresses.locate(leaf.payload, shift)
            return totals[leaf.payload].value if leaf.payload in totals else memory[index]

        lowered = Rewriter()(nest.terms, lower, lower_gather)
        for sink, (previous, total) in zip(nest.sinks, totals.items(), strict=True):
            (memory, index), new = at_start.locate(previous, shift), lowered[sink.terms[0]]
            starts.append(Assign(total, memory[index]))
            steps.extend([Let(new), Store(*addresses.locate(sink.target, shift), new), Assign(total, new)])

    add_row(None)
    rows = -(-_SIDE_BY_SIDE // len(nest.sinks)) if outer else 1
    for copy in range(1, rows):  # A copy past the last row repeats it.
        add_row((outer[-1], at_most(bounds[outer[-1]][1] - indices[outer[-1]] - 1, copy)))
    body: Block = [*starts, For(indices[carried], *bounds[carried], steps)]
    for axis in reversed(outer):
        body = [For(indices[axis], *bounds[axis], body, rows if axis == outer[-1] else 1)]
    return body


def _one_step_before(access: BufferAccess, axis: int) -> BufferAccess:
    offset, strides = access.address
    return access._replace(address=Affine(offset - strides[axis], strides))
