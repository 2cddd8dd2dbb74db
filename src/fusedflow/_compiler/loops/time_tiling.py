"""Tiles a time loop whose sweeps keep the rows of their arrays apart, as the steps of an ensemble do.

Each block of rows then goes through all of the steps while it is in cache, and threads share the blocks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.folds import carried_locals
from fusedflow._compiler.loops.trees import ZERO, Substitution, counter, integer, known, nested, read
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.statements import Allocate, Assign, Block, For, If, Invoke, Local, Statement, While

# A block has about this many elements of each array, which keeps a dozen arrays in the first-level cache.
_BLOCK, _WHOLE_VECTORS, _LEAST_BLOCKS = 256, 32, 16


def _with_sweeps(statements: Sequence[Statement], replacement: Callable[[For], Block]) -> Block:
    """Replaces the outermost loops among these statements."""
    block: Block = []
    for statement in statements:
        if isinstance(statement, If):
            block.append(replace(statement, body=_with_sweeps(statement.body, replacement)))
        else:
            block += replacement(statement) if isinstance(statement, For) else [statement]
    return block


def _sweeps(statements: Sequence[Statement]) -> list[For]:
    inner = (_sweeps(s.body) if isinstance(s, If) else [s] if isinstance(s, For) else [] for s in statements)
    return [sweep for found in inner for sweep in found]


def _block_length(rows: int, sweeps: Sequence[For]) -> int:
    each = max(math.prod(known(s.stop) or 1 for s in nested(sweep.body) if isinstance(s, For)) for sweep in sweeps)
    if each > 1:
        return min(max(_BLOCK // each, 1), rows // _LEAST_BLOCKS)
    return min(_BLOCK, rows // _LEAST_BLOCKS) // _WHOLE_VECTORS * _WHOLE_VECTORS


def tiled_in_time(loop: For) -> Block | None:
    """A loop over blocks of rows round `loop`, or None if one row's steps may need another's."""
    sweeps = _sweeps(loop.body)
    lengths = {known(sweep.stop) for sweep in sweeps}
    if len(lengths) != 1 or not (rows := lengths.pop()) or not (length := _block_length(rows, sweeps)):
        return None
    if any(map(carried_locals, sweeps)) or any(isinstance(s, Invoke | While) for s in nested(loop.body)):
        return None
    block = counter(count := integer(-(-rows // length)))
    trips = at_most(integer(rows) - block * length, length)

    def restricted(sweep: For) -> Block:
        index = counter(trips)
        body = Substitution({sweep.index: block * length + index}).block(sweep.body)
        return [replace(sweep, index=index, stop=trips, body=body, most_trips=length)]

    # Each block counts the steps in locals of its own.
    before: Block = []
    copies = {variable: Local(variable.dtype, location=variable.location) for variable in carried_locals(loop)}
    starts = [Assign(copy, read(variable, before), declares=True) for variable, copy in copies.items()]
    steps = Substitution(variables=copies, copies_leaves=True).statement(loop)
    assert isinstance(steps, For)
    body = _with_sweeps(steps.body, restricted)
    # A step's temporary arrays pass values from one sweep to the next, so they count as shared in the test.
    if conflicts(For(block, ZERO, count, [*starts, replace(steps, body=_without_allocations(body))])):
        return None
    blocks = For(block, ZERO, count, [*starts, replace(steps, body=body)])
    counting = replace(loop, body=_without_allocations(_with_sweeps(loop.body, lambda _: [])), location=None)
    return [*before, blocks, counting]


def _without_allocations(statements: Sequence[Statement]) -> Block:
    kept = (s for s in statements if not isinstance(s, Allocate))
    return [replace(s, body=_without_allocations(s.body)) if isinstance(s, If) else s for s in kept]
