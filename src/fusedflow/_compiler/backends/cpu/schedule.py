"""Schedules a kernel for the CPU: builds the statement tree that one thread runs for one chunk."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusedflow._base.locations import Location
from fusedflow._compiler.backends.addresses import bounds_of_tile
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.abi import AFTER, BEFORE, BLOCK_HEADER
from fusedflow._compiler.backends.cpu.columns import in_columns
from fusedflow._compiler.backends.cpu.loop_kernels import schedule_loop
from fusedflow._compiler.backends.cpu.nest_loops import schedule_nest
from fusedflow._compiler.backends.cpu.outlining import Outlined, Outliner
from fusedflow._compiler.backends.cpu.prefetching import Prefetches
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
    kernel = with_transposed_reads(in_columns(_with_scalar_scatters(kernel)))
    vectors = choose_vectors(kernel)
    tiling = choose_tiling(kernel, vectors)
    args, chunk = KernelArgs(kernel, tiling, BLOCK_HEADER), argument("chunk")
    if isinstance(kernel, LoopKernel):
        return CpuSchedule(kernel, tiling, args, *schedule_loop(kernel, args))
    # A function has no way to report a failed check.
    outline = Outliner(args, outlines and all(expr.op != "require" for nest in kernel.nests for expr in nest.exprs))
    before = [schedule_nest(args, nest, vectors[nest]).statements for nest in kernel.before]
    tiles, epilogues = _tiled(args, vectors, tiling, outline)
    after = [*epilogues, *(schedule_nest(args, nest, vectors[nest]).statements for nest in kernel.after)]
    phases = (chunk.eq(BEFORE), outline(before)), (chunk >= 0, tiles), (chunk.eq(AFTER), outline(after))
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


def _tiled(
    args: KernelArgs, vectors: dict[Nest, Vectorization], tiling: Tiling, outline: Outliner
) -> tuple[Block, list[Block]]:
    """Returns the statements that run one chunk's tiles, and those that combine all chunks' partial results."""
    tile = new_index()
    tile_bounds = bounds_of_tile(args, argument("tile") if outline.is_on else tile)
    prefetches = Prefetches.choose(args, vectors, tile_bounds, may_sweep=not outline.is_on)
    nests = [schedule_nest(args, nest, vectors[nest], tile_bounds, prefetches) for nest in args.kernel.body]
    bounds: Block = [Let(bound) for bounds in tile_bounds for bound in bounds]
    body = [*prefetches.prologue, *outline([nest.statements for nest in nests], bounds, tile)]
    per_chunk = args.int_param(tiling.tiles_per_chunk)
    first = argument("chunk") * per_chunk
    tiles = For(tile, first, at_most(first + per_chunk, args.int_param(math.prod(tiling.counts))), body)
    return [*outline([nest.prologue for nest in nests]), tiles], [nest.epilogue for nest in nests]
