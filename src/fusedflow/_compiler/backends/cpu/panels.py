"""Packing: as in BLAS, a strip of an operand that many rows use is first copied to a contiguous panel."""

from fusedflow._compiler.backends.addresses import Addresses
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.transposing import block_width
from fusedflow._compiler.backends.cpu.vectorization import Vectorization
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.nests import BufferAccess
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.statements import LANE, Block, For, Memory, Prefetch, Store, Transpose


class Panels:
    """The panels of one nest. Each is as wide as a vector, and runs along the innermost loop."""

    def __init__(self, args: KernelArgs, vectors: Vectorization, addresses: Addresses) -> None:
        self._args, self._vectors, self._addresses = args, vectors, addresses
        self._inner = vectors.loop_order(addresses.nest)[-1] if vectors.packed else -1
        self._memory: dict[BufferAccess, Memory] = {}

    def locate(self, access: BufferAccess) -> tuple[Memory, Expr]:
        """Returns the access's panel, and the index of its element in the current iteration."""
        vectors, is_row = self._vectors, self._inner == self._vectors.axis
        if access not in self._memory:
            length = self._args.tile_extent(self._addresses.nest, self._inner)
            size = (vectors.block or length) * (1 if is_row else vectors.lanes)
            self._memory[access] = self._args.thread_scratch(access.buffer.value.spec.dtype, size)
        return self._memory[access], self._term if is_row else self._term * vectors.lanes + LANE

    @property
    def _term(self) -> Expr:
        return self._addresses.indices[self._inner] - self._addresses.bounds[self._inner][0]

    def packing(self, lanes: int) -> Block:
        """Returns the loops that fill them, for use within a loop of that many lanes."""
        turned = [access for access in self._memory if lanes > 1 and self._can_turn(access)]
        loops = [loop for access in turned for loop in self._transposing(access, lanes)]
        if copies := [s for access in self._memory if access not in turned for s in self._copy_ahead(access, lanes)]:
            loops.append(For(self._addresses.indices[self._inner], *self._addresses.bounds[self._inner], copies))
        return loops

    def _copy(self, access: BufferAccess) -> Store:
        memory, index = self._addresses.locate(access)
        return Store(*self.locate(access), memory[index])

    def _copy_ahead(self, access: BufferAccess, lanes: int) -> Block:
        """No hardware prefetcher follows a strip down so many rows, so this asks for the strip after the next."""
        memory, index = self._addresses.locate(access)
        is_strip = access.address.strides[self._vectors.axis] == 1 and self._inner != self._vectors.axis
        return [self._copy(access), *([Prefetch(memory, index + 2 * lanes)] if is_strip else [])]

    def _can_turn(self, access: BufferAccess) -> bool:
        dtype, vectors = access.buffer.value.spec.dtype, self._vectors
        fills_registers = dtype.itemsize * vectors.register_lanes == host.vector_bytes() and block_width(dtype) > 0
        is_strip = vectors.jam > 1 and self._inner != vectors.axis
        return is_strip and access.address.strides[self._inner] == 1 and fills_registers

    def _transposing(self, access: BufferAccess, lanes: int) -> Block:
        """Packs a strip whose columns are contiguous, a cache line of each at a time. A narrow one repeats its last."""
        (table, first), vectors = self._addresses.locate(access), self._vectors
        width, line = block_width(table.dtype), host.CACHE_LINE // table.dtype.itemsize
        down, place = self._addresses.step(access, vectors.axis), self._term * vectors.lanes
        last = self._addresses.bounds[vectors.axis][1] - (self._addresses.indices[vectors.axis] - LANE) - 1
        columns = [at if lanes > vectors.register_lanes else at_most(last, at) for at in range(lanes)]
        moves: Block = [
            Transpose(
                table,
                [first + down * column + term for column in columns[lane : lane + vectors.register_lanes]],
                self._memory[access],
                [place + ((term + at) * vectors.lanes + lane) for at in range(width)],
                is_inward=True,
            )
            for lane in range(0, lanes, vectors.register_lanes)
            for term in range(0, line, width)
        ]
        index, (start, stop) = self._addresses.indices[self._inner], self._addresses.bounds[self._inner]
        whole = stop - ((stop - start) & (line - 1))
        return [For(index, start, whole, moves, line), For(index, whole, stop, [self._copy(access)])]
