"""Schedules a kernel for the CPU: builds the statement tree that one thread runs for one chunk."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusedflow._base.locations import Location
from fusedflow._compiler.backends.addresses import TileBounds, bounds_of_tile
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.abi import AFTER, BEFORE, BLOCK_HEADER
from fusedflow._compiler.backends.cpu.columns import in_columns
from fusedflow._compiler.backends.cpu.loop_kernels import schedule_loop
from fusedflow._compiler.backends.cpu.nest_loops import schedule_nest
from fusedflow._compiler.backends.cpu.outlining import Outlined, Outliner
from fusedflow._compiler.backends.cpu.prefetching import Prefetches
from fusedflow._compiler.backends.cpu.products import with_products_arranged
from fusedflow._compiler.backends.cpu.tiling import Tiling, choose_tiling
from fusedflow._compiler.backends.cpu.transposed_reads import with_transposed_reads
from fusedflow._compiler.backends.cpu.vectorization import Vectorization, choose_vectors
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel, unrolled
from fusedflow._compiler.fusion.nests import SHORT, Nest
from fusedflow._ir.listing import Listing, list_statements
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.statements import Block, For, If, Let, argument, new_index


@dataclass(frozen=True, eq=False)
class CpuSchedule:
    kernel: Kernel
    tiling: Tiling
    args: KernelArgs
    statements: Block
    #: For a loop kernel: whether it may use other threads, and what each of the user's loops has become.
    forks: bool = False
    notes: Sequence[tuple[Location, str]] = ()
    outlined: Sequence[Outlined] = ()

    @functools.cached_property
    def listing(self) -> Listing:
        return list_statements(self.statements)


def schedule_kernel(kernel: Kernel, outlines: bool = False) -> CpuSchedule:
    """Vectorises and tiles `kernel`, and generates its statements. The `chunk` argument selects the part that runs.

    If it `outlines`, its nests are functions, which compile side by side and only once for all layers of a model.
    """
    kernel = with_transposed_reads(in_columns(_with_scatter_rows(_with_scalar_scatters(kernel))))
    kernel = with_products_arranged(kernel)
    vectors = choose_vectors(kernel)
    tiling = choose_tiling(kernel, vectors)
    args, chunk = KernelArgs(kernel, tiling, BLOCK_HEADER), argument("chunk")
    if isinstance(kernel, LoopKernel):
        return CpuSchedule(kernel, tiling, args, *schedule_loop(kernel, args))
    outline = Outliner(args, outlines)

    def whole(nests: Sequence[Nest]) -> Block:
        return [s for n in nests for s in outline(schedule_nest(args, n, vectors[n]).statements, outline.takes(n))]

    before = whole(kernel.before)
    tiles, epilogues = _tiled(args, vectors, tiling, outline)
    phases = (chunk.eq(BEFORE), before), (chunk >= 0, tiles), (chunk.eq(AFTER), [*epilogues, *whole(kernel.after)])
    statements: Block = [If(condition, body) for condition, body in phases if body]
    return CpuSchedule(kernel, tiling, args, statements, outlined=outline.functions)


def _with_scalar_scatters(kernel: Kernel) -> Kernel:
    """Unrolls a scatter's short rows, since a masked store is slow, and a load of what it has stored is slower."""

    def scalar(nest: Nest) -> Nest:
        if not nest.is_ordered or not nest.sinks[0].target.address.strides[-1] or nest.extents[-1] > SHORT:
            return nest
        is_masked = nest.extents[-1] % min(host.vector_bytes() // nest.widest_item, SHORT)
        return unrolled(nest, len(nest.extents) - 1) if is_masked else nest

    return replace(kernel, body=tuple(map(scalar, kernel.body)))


def _with_scatter_rows(kernel: Kernel) -> Kernel:
    """Tiles a scatter along the target's outermost axis if it does not index that, as in `x[:, columns] = y`."""
    if len(kernel.body) != 1 or not (nest := kernel.body[0]).is_ordered or len(nest.sinks) > 1:
        return kernel
    buffer, address, *_ = nest.sinks[0].target
    is_inner = [abs(stride) < max(map(abs, buffer.strides)) for stride in address.strides]
    if all(is_inner):
        return kernel
    order = sorted(range(len(nest.extents)), key=is_inner.__getitem__)
    nest = nest.reordered(order, tuple(nest.extents[axis] for axis in order))
    return replace(kernel, rows=nest.extents[:1], body=(replace(nest, rows=(0,)),))


def _tiled(
    args: KernelArgs, vectors: dict[Nest, Vectorization], tiling: Tiling, outline: Outliner
) -> tuple[Block, Block]:
    """Returns the statements that run one chunk's tiles, and those that combine all chunks' partial results."""
    tile = new_index()
    bounds = bounds_of_tile(args, tile)
    prefetches = Prefetches.choose(args, vectors, bounds, may_sweep=not outline.is_on)
    prologues: Block = []
    body: Block = [*prefetches.prologue, *(() if outline.is_on else _computed(bounds))]
    epilogues: Block = []
    for nest in args.kernel.body:
        own = bounds_of_tile(args, argument("tile")) if (is_outlined := outline.takes(nest)) else bounds
        loops = schedule_nest(args, nest, vectors[nest], own, prefetches)
        prologues += outline(loops.prologue, outline.is_on)
        body += outline([*(_computed(own) if outline.is_on else ()), *loops.statements], is_outlined, tile)
        epilogues += outline(loops.epilogue, outline.is_on)
    per_chunk = args.int_param(tiling.tiles_per_chunk)
    first = argument("chunk") * per_chunk
    tiles = For(tile, first, at_most(first + per_chunk, args.int_param(math.prod(tiling.counts))), body)
    return [*prologues, tiles], epilogues


def _computed(bounds: TileBounds) -> Block:
    return [Let(bound) for pair in bounds for bound in pair]
