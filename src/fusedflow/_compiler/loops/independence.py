"""Whether a loop's iterations can run in any order, and what they share if so."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.loops.accumulations import accumulated_in
from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.folds import Fold, find_folds
from fusedflow._compiler.loops.privatization import scratch_size
from fusedflow._compiler.loops.trees import nested
from fusedflow._ir.statements import For, Invoke, Local, Memory


class Independence(NamedTuple):
    #: Why the iterations must run in order, or "" if they need not.
    dependence: str
    folds: Sequence[Fold] = ()
    #: The arrays that each thread needs its own copy of, with their sizes.
    scratch: dict[Memory, int] = {}  # noqa: RUF012
    #: The arrays to whose elements several iterations add.
    sums: Sequence[Memory] = ()


def _line(location: Location | None) -> str:
    return f"line {location.line}" if location else "an earlier line"


def independence(loop: For, apart: Collection[Memory] = ()) -> Independence:
    """The arrays in `apart` are taken to have no element that two iterations touch."""
    if loop.is_cold:
        return Independence("its indices may be negative")
    if ordered := [s for s in nested(loop.body) if isinstance(s, Invoke) and s.is_ordered]:
        return Independence(f"the calls of {_line(ordered[0].location)} must be made in order")
    if isinstance(folds := find_folds(loop), Local):
        return Independence(f"each iteration needs what {_line(folds.location)} computed in the one before")
    found = {memory: store for memory, store in conflicts(loop).items() if memory not in apart}
    accumulated = accumulated_in(loop.body)
    sums = [memory for memory in found if memory in accumulated]
    found = {memory: store for memory, store in found.items() if memory not in accumulated}
    scratch = {memory: scratch_size(loop, memory) for memory in found}
    if blamed := [store for memory, store in found.items() if not scratch[memory]]:
        return Independence(f"an element that {_line(blamed[0].location)} writes may be used by another iteration")
    return Independence("", folds, scratch, sums)
