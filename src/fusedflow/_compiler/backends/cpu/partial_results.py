"""Each chunk's partial results of the reductions that run across tiles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fusedflow._compiler.backends.addresses import ZERO, Addresses, Shift
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.reductions import TERMS_PER_FLUSH, Accumulator, sum_and_error
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import Nest, Sink
from fusedflow._ir.op import State
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.spec import dense_strides
from fusedflow._ir.statements import Block, For, If, Let, Memory, Store, argument, new_index


@dataclass(frozen=True, eq=False)
class PartialResults:
    """Scratch that holds each chunk's partial results of a nest's reductions.

    A compensated sum has a second state member, which collects its rounding errors.
    """

    sinks: Sequence[Sink]
    #: The number of result elements per chunk.
    size: int
    _size: Expr
    _address: Affine
    _accs: Sequence[Accumulator]
    #: The initial value and the scratch array of each state member of each reduction.
    _starts: Sequence[State]
    _members: Sequence[Sequence[Memory]]

    @classmethod
    def allocate(cls, args: KernelArgs, nest: Nest) -> Self:
        sinks = [sink for sink in nest.sinks if sink.reduction]
        accs = [Accumulator(sink, 1) for sink in sinks]
        kept = {axis: extent for axis, extent in enumerate(nest.extents) if axis not in nest.reduced}
        strides = dict(zip(kept, dense_strides(list(kept.values())), strict=True))
        address = Affine(0, tuple(strides.get(axis, 0) for axis in range(len(nest.extents))))
        size = math.prod(kept.values())
        size_param = args.int_param(size)
        starts = [(*acc.start, *acc.start) if acc.is_compensated else acc.start for acc in accs]
        members = [[args.shared_scratch(s.dtype, args.tiles.chunks * size) for s in state] for state in starts]
        return cls(sinks, size, size_param, address, accs, starts, members)

    def initialize(self) -> For:
        """Returns the loop that resets the current chunk's partial results, before its first tile."""
        element = new_index()
        pairs = zip(itertools.chain(*self._members), itertools.chain(*self._starts), strict=True)
        index = argument("chunk") * self._size + element
        return For(element, ZERO, self._size, [Store(member, index, start) for member, start in pairs])

    def add(
        self, number: int, state: State, addresses: Addresses, shift: Shift = None, turn: Expr | None = None
    ) -> Block:
        """Accumulates `state` into the current chunk's partial result of reduction `number`.

        If `turn` counts the additions to each element, most of them are plain, as they are in an `Accumulator`.
        """
        acc, members = self._accs[number], self._members[number]
        index = argument("chunk") * self._size + addresses.linear_index(self._address, shift)
        current = tuple(member[index] for member in members)

        def stores(new: State) -> Block:
            return [*map(Let, new), *(Store(member, index, value) for member, value in zip(members, new, strict=True))]

        if not acc.is_compensated:
            return stores(acc.reduction.combine(current, state))
        if turn is None:
            total, error = sum_and_error(current[0], state[0])
            return stores((total, current[1] + error))
        running, is_due = current[1] + state[0], (turn & (TERMS_PER_FLUSH - 1)).eq(0)
        return [Let(running), Store(members[1], index, running), If(is_due, stores(sum_and_error(current[0], running)))]

    def states(self, chunk: Expr, addresses: Addresses) -> list[State]:
        """Loads the partial result of each reduction for `chunk`."""
        index = chunk * self._size + addresses.linear_index(self._address)
        current = [tuple(member[index] for member in members) for members in self._members]
        return [(own[0] + own[1],) if acc.is_compensated else own for acc, own in zip(self._accs, current, strict=True)]
