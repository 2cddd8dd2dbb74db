"""Schedules a kernel for the CPU: builds the statement tree that one thread runs for one chunk."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusedflow._base.locations import Location
from fusedflow._compiler.backends.addresses import bounds_of_tile
from fusedflow._compiler.backends.cpu.abi import AFTER, BEFORE, BLOCK_HEADER
from fusedflow._compiler.backends.cpu.columns import in_columns
from fusedflow._compiler.backends.cpu.loop_kernels import schedule_loop
from fusedflow._compiler.backends.cpu.nest_loops import schedule_nest
from fusedflow._compiler.backends.cpu.prefetching import Prefetches
from fusedflow._compiler.backends.cpu.tiling import Tiling, choose_tiling
from fusedflow._compiler.backends.cpu.transposed_reads import with_transposed_reads
from fusedflow._compiler.backends.cpu.vectorization import Vectorization, choose_vectors
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.listing import Listing, list_statements
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr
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

    @functools.cached_property
    def listing(self) -> Listing:
        return list_statements(self.statements)


def schedule_kernel(kernel: Kernel) -> CpuSchedule:
    """Vectorises and tiles `kernel`, and generates its statements. The `chunk` argument selects the part that runs."""
    kernel = with_transposed_reads(in_columns(kernel))
    vectors = choose_vectors(kernel)
    tiling = choose_tiling(kernel, vectors)
    args, chunk = KernelArgs(kernel, tiling, BLOCK_HEADER), argument("chunk")
    if isinstance(kernel, LoopKernel):
        return CpuSchedule(kernel, tiling, args, *schedule_loop(kernel, args))
    before = _untiled(args, vectors, kernel.before)
    tiles, epilogue = _tiled(args, vectors, tiling, chunk)
    phases = (
        (chunk.eq(BEFORE), before),
        (chunk >= 0, tiles),
        (chunk.eq(AFTER), [*epilogue, *_untiled(args, vectors, kernel.after)]),
    )
    return CpuSchedule(kernel, tiling, args, [If(condition, body) for condition, body in phases if body])


def _untiled(args: KernelArgs, vectors: dict[Nest, Vectorization], nests: Sequence[Nest]) -> Block:
    return [s for nest in nests for s in schedule_nest(args, nest, vectors[nest]).statements]


def _tiled(args: KernelArgs, vectors: dict[Nest, Vectorization], tiling: Tiling, chunk: Expr) -> tuple[Block, Block]:
    """Returns the statements that run one chunk's tiles, and those that combine all chunks' partial results."""
    tile = new_index()
    tile_bounds = bounds_of_tile(args, tile)
    prefetches = Prefetches.choose(args, vectors, tile_bounds)
    nests = [schedule_nest(args, nest, vectors[nest], tile_bounds, prefetches) for nest in args.kernel.body]
    bounds = [Let(bound) for bounds in tile_bounds for bound in bounds]
    body = [*bounds, *prefetches.prologue, *(s for nest in nests for s in nest.statements)]
    per_chunk = args.int_param(tiling.tiles_per_chunk)
    first = chunk * per_chunk
    tiles = For(tile, first, at_most(first + per_chunk, args.int_param(math.prod(tiling.counts))), body)
    return [*(s for nest in nests for s in nest.prologue), tiles], [s for nest in nests for s in nest.epilogue]
