"""The threads of a block: how their numbers split into coordinates, and how they combine their reductions."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO
from fusedflow._compiler.backends.kernel_args import BLOCK_LOCAL
from fusedflow._ir.op import Reduction, State
from fusedflow._ir.scalar.expr import Expr, from_parts
from fusedflow._ir.statements import LANE, Barrier, Block, Let, Memory, Store, argument

THREAD, THREADS, CHUNK, CHUNKS, SHARED = map(argument, ("thread", "threads", "chunk", "chunks", "shared"))
# More shared memory would leave room for fewer blocks on a multiprocessor.
_MOST_EXCHANGED_BYTES = 1 << 14


class Geometry(NamedTuple):
    """The sizes of a GPU, in threads. All are powers of two."""

    block: int = 256
    warp: int = 32
    #: About how many a large card runs at once.
    resident: int = 1 << 18


class Coordinate(NamedTuple):
    """A field of bits in a thread's number."""

    stride: int
    extent: int

    @property
    def value(self) -> Expr:
        return (THREAD >> (self.stride.bit_length() - 1)) & (self.extent - 1) if self.extent > 1 else ZERO

    @property
    def mask(self) -> int:
        return self.stride * (self.extent - 1)


def is_first(mask: int) -> Expr:
    """Whether this is the first of the threads whose numbers differ only in those bits."""
    return (THREAD & mask).eq(0)


def _shuffled(value: Expr, thread: Expr) -> Expr:
    if value.is_complex:
        return from_parts(_shuffled(value.real, thread), _shuffled(value.imag, thread))
    return Expr("shuffle", (value, thread), value.dtype)


class Exchange:
    """Combines the states of several threads, by shuffles within a warp and through shared memory between warps."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        #: How much it uses of the start of shared memory.
        self.shared_bytes = 0

    def all_reduce(
        self, pending: Sequence[tuple[Reduction, State]], mask: int, lanes: int, block: Block
    ) -> list[State]:
        """Combines the threads whose numbers differ only in the bits of `mask`, and gives each the same results.

        Every thread must run the statements that it appends to `block`.
        """
        within = mask & (self._geometry.warp - 1)
        pending = [(reduction, self._within_warp(reduction, state, within, block)) for reduction, state in pending]
        if mask == within:
            return [state for _, state in pending]
        size = lanes * self._geometry.block * max(sum(_slot_bytes(x) for x in state) for _, state in pending)
        at_once = max(_MOST_EXCHANGED_BYTES // size, 1)
        batches = (pending[first : first + at_once] for first in range(0, len(pending), at_once))
        return [state for batch in batches for state in self._between_warps(batch, mask - within, lanes, block)]

    def _within_warp(self, reduction: Reduction, state: State, mask: int, block: Block) -> State:
        for bit in (1 << place for place in range(mask.bit_length()) if mask >> place & 1):
            state = reduction.combine(state, tuple(_shuffled(member, THREAD ^ bit) for member in state))
        if mask and not reduction.additive:  # The threads may have broken a tie between +0 and -0 differently.
            state = tuple(_shuffled(member, THREAD & ~mask) for member in state)
        block += map(Let, state)
        return state

    def _between_warps(
        self, pending: Sequence[tuple[Reduction, State]], mask: int, lanes: int, block: Block
    ) -> list[State]:
        threads, used, results = self._geometry.block, 0, []
        own = THREAD + LANE * threads if lanes > 1 else THREAD
        places = [(own & ~mask) + other for other in range(mask + 1) if other & mask == other]
        block.append(Barrier())  # The last exchange may still be reading.
        for reduction, state in pending:
            slots = []
            for member in state:
                slots.append(Memory(member.dtype, BLOCK_LOCAL, SHARED + used))
                block.append(Store(slots[-1], own, member))
                used += lanes * threads * _slot_bytes(member)
            result, *others = (tuple(slot[place] for slot in slots) for place in places)
            for other in others:
                result = reduction.combine(result, other)
            results.append(result)
        block += [Barrier(), *(Let(member) for state in results for member in state)]
        self.shared_bytes = max(self.shared_bytes, used)
        return results


def _slot_bytes(value: Expr) -> int:
    return max(value.dtype.itemsize, 4)
