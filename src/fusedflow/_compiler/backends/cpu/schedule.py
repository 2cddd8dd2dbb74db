"""From a kernel to the statement tree that one CPU thread runs for one chunk."""

import math
from collections.abc import Sequence

from fusedflow._compiler.backends.addresses import ZERO, corner_of
from fusedflow._compiler.backends.cpu.abi import AFTER, BEFORE, BLOCK_HEADER
from fusedflow._compiler.backends.cpu.nest_loops import NestLoops
from fusedflow._compiler.backends.cpu.prefetching import Prefetches
from fusedflow._compiler.backends.cpu.tiling import choose_tiling
from fusedflow._compiler.backends.cpu.vectors import choose_vectors
from fusedflow._compiler.backends.frame import Frame
from fusedflow._compiler.fusion.kernels import Kernel, Repeat
from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import INT64, literal
from fusedflow._ir.statements import For, If, Let, Statement, Store, While, argument, new_index


class Schedule:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._vectors = choose_vectors(kernel)
        self.tiling = choose_tiling(kernel, self._vectors)
        self.frame = Frame(kernel, self.tiling, BLOCK_HEADER)
        self._chunk = argument("chunk")
        if kernel.loop:
            self.statements = [If(self._chunk.eq(BEFORE), self._with_local_carries(self._repeat(kernel.loop)))]
            return
        before = self._whole(kernel.before)
        tiles, closing = self._tiles()
        phases = (
            (self._chunk.eq(BEFORE), before),
            (self._chunk >= 0, tiles),
            (self._chunk.eq(AFTER), [*closing, *self._whole(kernel.after)]),
        )
        self.statements = [If(condition, body) for condition, body in phases if body]

    def _whole(self, nests: Sequence[Nest]) -> list[Statement]:
        return [s for nest in nests for s in NestLoops(self.frame, nest, self._vectors[nest]).statements]

    def _repeat(self, loop: Repeat) -> While:
        body = [s for p in loop.parts for s in (self._whole([p]) if isinstance(p, Nest) else [self._repeat(p)])]
        return While(self.frame.memory(loop.flag)[ZERO], body, self.frame.integer(loop.work + 1))

    def _with_local_carries(self, loop: While) -> list[Statement]:
        pairs = [(self.frame.memory(buffer), self.frame.array(buffer)) for buffer in self.kernel.outputs]
        places = [(local, array, literal(at, INT64)) for local, array in pairs for at in range(local.length)]
        return [
            *(Store(local, index, array[index]) for local, array, index in places),
            loop,
            *(Store(array, index, local[index]) for local, array, index in places),
        ]

    def _tiles(self) -> tuple[list[Statement], list[Statement]]:
        """What one chunk does, and what combines the chunks' partial results."""
        tiling, integer, tile = self.tiling, self.frame.integer, new_index()
        corner = corner_of(self.frame, tile)
        ahead = Prefetches(self.frame, self._vectors, corner)
        nests = [NestLoops(self.frame, nest, self._vectors[nest], corner, ahead) for nest in self.kernel.body]
        bounds = [Let(bound) for bounds in corner for bound in bounds]
        body = [*bounds, *ahead.opening, *(s for nest in nests for s in nest.statements)]
        per_chunk = integer(tiling.tiles_per_chunk)
        first = self._chunk * per_chunk
        tiles = For(tile, first, at_most(first + per_chunk, integer(math.prod(tiling.counts))), body)
        return [*(s for nest in nests for s in nest.opening), tiles], [s for nest in nests for s in nest.closing]
