"""Schedules a kernel for a GPU: builds the statement tree that one thread runs.

Blocks cannot wait for one another, so a kernel is a series of *phases*, and each launch runs a range of them.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedflow._compiler.backends.cuda.grids import schedule_grid
from fusedflow._compiler.backends.cuda.layouts import VECTOR_BYTES, Layout
from fusedflow._compiler.backends.cuda.phases import Phase
from fusedflow._compiler.backends.cuda.scatters import without_order
from fusedflow._compiler.backends.cuda.thread_groups import CHUNK, CHUNKS, SHARED, Exchange, Geometry
from fusedflow._compiler.backends.cuda.tuning import joint_layout, layout_of
from fusedflow._compiler.backends.kernel_args import BLOCK_LOCAL, KernelArgs
from fusedflow._compiler.backends.tiles import Tiles
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, Nest
from fusedflow._ir.scalar.expr import select
from fusedflow._ir.statements import Barrier, Block, For, If, argument, new_index

# A block may use this much shared memory without opting in to more.
_MOST_SHARED_BYTES = 48 * 1024
# If rows need more scratch than that, it is global, and blocks take turns so that it stays within this size.
_MOST_SCRATCH_BYTES = 1 << 27


class Launch(NamedTuple):
    first_phase: int
    last_phase: int
    blocks: int
    shared_bytes: int = 0


@dataclass(frozen=True, eq=False)
class CudaSchedule:
    args: KernelArgs
    statements: Block
    launches: Sequence[Launch]
    scratch_bytes: int
    #: If true, its arrays must start at multiples of `VECTOR_BYTES`.
    needs_alignment: bool = False


def schedule_kernel(kernel: Kernel, geometry: Geometry, is_aligned: bool = True) -> CudaSchedule:
    if isinstance(kernel, LoopKernel):
        grid = schedule_grid(kernel, args := KernelArgs(kernel, Tiles((), (), 1)), geometry)
        launches = [Launch(number, number, blocks) for number, (_, blocks) in enumerate(grid.phases)]
        phases: Block = [_in_phase(number, block) for number, (block, _) in enumerate(grid.phases)]
        return CudaSchedule(args, phases, launches, grid.scratch_bytes)
    joint = joint_layout(kernel.body, geometry, is_aligned) if kernel.rows else None
    # Scratch is laid out for one row, unless the rows are cut or the nests run apart.
    local = kernel.tile_scratch if joint and not joint.is_cut else frozenset()
    args = KernelArgs(replace(kernel, tile_scratch=local), Tiles((1,) * len(kernel.rows), kernel.rows, 1))
    scheduler = _Scheduler(args, geometry, is_aligned)
    scheduler.add_each(kernel.before if joint else kernel.nests)
    if joint:
        scheduler.add(joint, kernel.tile_scratch)
        scheduler.add_each(kernel.after)
    scratch_bytes = args.shared_bytes + scheduler.row_scratch_bytes
    return CudaSchedule(args, scheduler.statements, scheduler.launches, scratch_bytes, scheduler.has_vectors)


def _in_phase(number: int, statements: Block) -> If:
    return If((argument("first_phase") <= number) & (argument("last_phase") >= number), statements)


class _Scheduler:
    def __init__(self, args: KernelArgs, geometry: Geometry, is_aligned: bool) -> None:
        self._args, self._geometry, self._is_aligned = args, geometry, is_aligned
        self.statements: Block = []
        self.launches: list[Launch] = []
        self.row_scratch_bytes, self.has_vectors = 0, False

    def add(self, layout: Layout, private: Container[Buffer] = ()) -> None:
        """Appends the phase of a layout, and those that combine its partial results."""
        args, exchange, blocks = self._args, Exchange(self._geometry), layout.blocks
        phase = Phase(args, exchange, layout, private)
        if any(map(args.is_tile_local, phase.storage.stored)):
            statements, blocks, shared_bytes = self._with_row_scratch(phase, exchange, layout)
        else:
            statements, shared_bytes = phase.statements(CHUNK), exchange.shared_bytes
        number, last = len(self.statements), self.launches[-1] if self.launches else None
        if last and blocks == last.blocks == 1:
            self.launches[-1] = Launch(last.first_phase, number, 1, max(last.shared_bytes, shared_bytes))
            statements = [Barrier(), *statements]
        else:
            self.launches.append(Launch(number, number, blocks, shared_bytes))
        self.statements.append(_in_phase(number, statements))
        self.has_vectors |= layout.lanes > 1
        self.add_each(phase.sequels)

    def add_each(self, nests: Sequence[Nest]) -> None:
        for nest in (part for whole in nests for part in without_order(whole)):
            self.add(layout_of(nest, self._geometry, self._is_aligned))

    def _with_row_scratch(self, phase: Phase, exchange: Exchange, layout: Layout) -> tuple[Block, int, int]:
        """Gives each group scratch for its row. Returns the statements, the blocks and the bytes of shared memory."""
        args, block, groups = self._args, new_index(), layout.groups.extent * layout.sharers.extent
        # Whether it fits in shared memory is known only after scheduling.
        fits, start, size = args.bool_param(False), args.int_param(0), args.int_param(0)
        group = layout.groups.value * layout.sharers.extent + layout.sharers.value
        in_global = argument("scratch") + args.thread_offset(CHUNK * groups + group)
        args.thread_scratch_base = BLOCK_LOCAL, select(fits, SHARED + start + group * size, in_global)
        loop = For(block, CHUNK, args.int_param(layout.blocks), phase.statements(block), CHUNKS)
        args.thread_bytes += VECTOR_BYTES  # Neighbouring groups then use different banks.
        shared_bytes = exchange.shared_bytes + groups * args.thread_bytes
        if shared_bytes + VECTOR_BYTES <= _MOST_SHARED_BYTES:
            for parameter, value in (fits, True), (start, exchange.shared_bytes), (size, args.thread_bytes):
                args.set_param(parameter, value)
            return [loop], layout.blocks, shared_bytes
        blocks = max(1, min(layout.blocks, _MOST_SCRATCH_BYTES // (groups * args.thread_bytes)))
        self.row_scratch_bytes = blocks * groups * args.thread_bytes
        return [loop], blocks, exchange.shared_bytes
