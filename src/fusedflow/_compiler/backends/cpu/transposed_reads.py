"""Has each tile first transpose the inputs that its nest would read across their rows, as in `x + x.T`."""

from dataclasses import replace

from fusedflow._compiler.backends.cpu.transposing import block_width
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.grouping import NARROWEST_TILE
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest, Sink, read_expr
from fusedflow._ir.scalar.expr import Rewriter
from fusedflow._ir.spec import Spec, dense_strides
from fusedflow._ir.structural import PARAMETER

# A tile takes this many bytes from each of this many rows, which fills an L1 cache.
_ROW_BYTES, _ROWS = 128, 256
_FEWEST_POINTS = 1 << 14
# Rows whose distance is a multiple of this many bytes evict each other.
_CONFLICTING_BYTES = 1024


def _is_worth_transposing(nest: Nest, access: BufferAccess, along: int) -> bool:
    strides, dtype = access.address.strides, access.buffer.value.spec.dtype
    if access.is_indirect or not all(strides) or 1 not in strides or not block_width(dtype):
        return False
    # Wide elements are as quick to load one by one, and those loads overlap with the stores.
    is_slow = dtype.itemsize == 4 or not strides[along] * dtype.itemsize % _CONFLICTING_BYTES
    return is_slow and min(abs(strides[along]), nest.extents[strides.index(1)]) >= NARROWEST_TILE


def with_transposed_reads(kernel: Kernel) -> Kernel:
    if len(kernel.body) != 1 or (nest := kernel.body[0]).reduced or nest.is_ordered or nest.carried is not None:
        return kernel
    stored, axes = nest.sinks[0].target.address.strides, range(len(nest.extents))
    if nest.rows != tuple(axes) or 1 not in stored or nest.points < _FEWEST_POINTS or nest.interior_reads != nest.reads:
        return kernel
    along = stored.index(1)
    found = [access for access in nest.reads if _is_worth_transposing(nest, access, along)]
    if len(found) not in (1, 2) or nest.extents[along] < NARROWEST_TILE:
        return kernel

    packed: dict[BufferAccess, BufferAccess] = {}
    copies, tile = list[Nest](), [min(n, _ROWS) if axis == along else 1 for axis, n in enumerate(nest.extents)]
    for access in found:
        across, spec = access.address.strides.index(1), Spec(nest.extents, access.buffer.value.spec.dtype)
        others = [axis for axis in axes if axis not in (along, across)]
        layout = [*others, across, along]
        steps = dict(zip(layout, dense_strides([nest.extents[axis] for axis in layout]), strict=True))
        address = Affine(0, tuple(steps[axis] for axis in axes))
        scratch = Buffer(access.buffer.value.node.derive(PARAMETER, spec=spec), address.strides)
        packed[access], tile[across] = BufferAccess(scratch, address), _ROW_BYTES // spec.dtype.itemsize
        copy = Nest(nest.extents, (Sink(packed[access], (read_expr(access),)),), rows=nest.rows, transposes=True)
        order = [*others, along, across]
        copies.append(copy.reordered(order, tuple(nest.extents[axis] for axis in order)))
    new = Rewriter()(nest.terms, lambda leaf: read_expr(packed[leaf.payload]) if leaf.payload in packed else leaf)
    sinks = tuple(sink._replace(terms=tuple(new[term] for term in sink.terms)) for sink in nest.sinks)
    buffers = kernel.tile_scratch.union(access.buffer for access in packed.values())
    return replace(kernel, body=(*copies, replace(nest, sinks=sinks)), tile_scratch=buffers, tile=tuple(tile))
