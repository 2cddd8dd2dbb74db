"""Turns a time loop inside out if its sweeps keep their elements apart, as the steps of simulated paths do.

One iteration then takes one element through all of the steps, so a GPU needs a single launch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.independence import independence
from fusedflow._compiler.loops.trees import ZERO, Substitution, accesses, body_of, counter, integer, known, nested
from fusedflow._ir.statements import Allocate, Block, For, If, Statement, Store, While

# An element takes no more trips of an inner loop in one step. With more, a launch for each step has more threads.
_MOST_INNER_TRIPS = SHORT**2


class Ensemble(NamedTuple):
    #: The arrays that the elements share, the loops over the elements, and what is left of the program without them.
    allocations: Block
    loops: list[For]
    scalar_part: Block


def _is_sweep(statement: Statement) -> bool:
    return isinstance(statement, For) and bool(known(statement.stop)) and not any(independence(statement))


def _rewritten(block: Sequence[Statement], rule: Callable[[Statement], Block]) -> Block:
    """Applies the rule to each sweep, and to each simple statement outside the sweeps."""
    new: Block = []
    for statement in block:
        if isinstance(statement, If | For | While) and not _is_sweep(statement):
            new.append(replace(statement, body=_rewritten(statement.body, rule)))
        else:
            new += rule(statement)
    return new


def _outside_sweeps(block: Sequence[Statement]) -> Iterator[Statement]:
    """Yields each statement that is not within a sweep."""
    for statement in block:
        yield statement
        yield from () if _is_sweep(statement) else _outside_sweeps(body_of(statement))


def _inside_out(block: Sequence[Statement]) -> tuple[Block, For] | None:
    """Returns the allocations outside the sweeps, and a loop round the rest in which each sweep takes one trip."""
    outside = list(_outside_sweeps(block))
    lengths = {known(s.stop) or 0 for s in outside if isinstance(s, For) and _is_sweep(s)}
    if len(lengths) != 1:
        return None
    index = counter(length := integer(lengths.pop()))

    def one_trip(statement: Statement) -> Block:
        if isinstance(statement, For):
            return Substitution({statement.index: index}, copies_leaves=True).block(statement.body)
        return [] if isinstance(statement, Allocate) else [statement]

    loop = For(index, ZERO, length, _rewritten(block, one_trip))
    return None if conflicts(loop) else ([s for s in outside if isinstance(s, Allocate)], loop)


def _final_stores(program: Sequence[Statement]) -> set[int]:
    """Returns the identities of the stores outside any loop that nothing later uses, such as a counter's result."""
    order, final, used = list(nested(program)), set(), set()
    in_loops = {id(inner) for loop in order if isinstance(loop, For | While) for inner in nested(loop.body)}
    for memory, _, statement in accesses(reversed(order)):
        if isinstance(statement, Store) and id(statement) not in in_loops and memory not in used:
            final.add(id(statement))
        else:
            used.add(memory)
    return final


def _is_long_pass(statement: Statement) -> bool:
    """Whether it is a loop that every element would repeat in each of its steps, and that takes many trips."""
    if not isinstance(statement, For | While) or _is_sweep(statement):
        return False
    is_short = isinstance(statement, For) and 0 < (known(statement.stop) or 0) <= _MOST_INNER_TRIPS
    return not is_short and not any(map(_is_sweep, _outside_sweeps(statement.body)))


def as_ensemble(program: Sequence[Statement]) -> Ensemble | None:
    if any(map(_is_long_pass, _outside_sweeps(program))):
        return None
    final = _final_stores(program)
    if not (outer := _inside_out(_rewritten(program, lambda s: [] if id(s) in final else [s]))):
        return None
    allocations, loops = outer[0], [outer[1]]
    # An array that a row allocates for itself could not be shared by the threads of its elements.
    while (inner := _inside_out(loops[-1].body)) and not inner[0]:
        loops.append(inner[1])
    for place in reversed(range(len(loops) - 1)):
        loops[place] = replace(loops[place], body=[loops[place + 1]])
    scalar_part = _rewritten(program, lambda statement: [] if isinstance(statement, For | Allocate) else [statement])
    steps = {loop.index for loop in nested(scalar_part) if isinstance(loop, For)}
    within = (loop for loop in nested(loops[-1].body) if isinstance(loop, For) and loop.index not in steps)
    if any((known(loop.stop) or _MOST_INNER_TRIPS + 1) > _MOST_INNER_TRIPS for loop in within):
        return None
    return Ensemble(allocations, loops, scalar_part)
