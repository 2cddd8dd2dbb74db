"""Shares a scatter among threads by the owner-computes rule: each runs the iterations that write to its own elements.

Every element still gets its updates in order. So any update will do, and no result depends on the number of threads.
"""

import math
from typing import NamedTuple

from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.folds import carried_locals
from fusedflow._compiler.loops.inspection import Head
from fusedflow._compiler.loops.trees import (
    ZERO,
    Layout,
    Substitution,
    accesses,
    counter,
    integer,
    linear_combination,
    nested,
    read,
    variant_in,
)
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.statements import (
    Allocate,
    Assign,
    Block,
    For,
    If,
    Invoke,
    Let,
    Local,
    Memory,
    Prefetch,
    Store,
)

# An owner picks its iterations out of this many at a time, without a branch, since none could be predicted.
_BATCH = 1024
_SAMPLES = 16
# Runs of this many elements are dealt out by a multiplicative hash, so that a busy region has several owners.
_RUN_BITS, _HASH_BITS, _GOLDEN = 9, 16, 40503


class Scatter(NamedTuple):
    """A loop whose iterations depend on each other only if they have the same `key`, which `head` is enough to find."""

    loop: For
    head: Head
    key: Expr
    #: The array that it writes to, and its size. A key is the place in it where an iteration's writes begin.
    target: Memory
    nbytes: int

    def key_of(self, index: Expr, block: Block) -> Expr:
        """Finds the key of one iteration, at the end of `block`."""
        return self.head.evaluate([self.key], index, block)[0]


def as_scatter(loop: For) -> Scatter | None:
    targets, every = list(conflicts(loop)), list(nested(loop.body))
    if len(targets) != 1 or loop.is_cold or carried_locals(loop) or any(isinstance(s, Invoke) for s in every):
        return None
    first, *others = (access.subscript for access in accesses(every) if access.memory is targets[0])
    layout: Layout = first.payload
    if any(other.payload != layout for other in others):
        return None

    head, variant = Head(loop), variant_in(loop)
    terms = [
        (place, stride)
        for axis, (place, stride) in enumerate(zip(first.args, layout.strides, strict=True))
        if place in variant and place not in head.late and all(other.args[axis] is place for other in others)
    ]
    key, nbytes = linear_combination(0, terms), math.prod(layout.shape) * targets[0].dtype.itemsize
    return Scatter(loop, head, key, targets[0], nbytes) if head.needed_for([key]) else None


def jumps_about(scatter: Scatter, block: Block) -> Expr:
    """Tells from a sample whether most iterations write far from the one before. Sorted indices meet few misses."""
    sample, jumps, body = counter(integer(_SAMPLES)), Local(INT64), Block()
    index = sample * ((scatter.loop.stop - 1) / _SAMPLES)
    first, second = (scatter.key_of(at, body) for at in (index, at_most(index + 1, scatter.loop.stop - 1)))
    is_far = abs(first - second) >= 1 << _RUN_BITS
    body.append(Assign(jumps, read(jumps, body) + is_far.astype(INT64)))
    block += [Assign(jumps, ZERO, declares=True), For(sample, ZERO, integer(_SAMPLES), body)]
    return read(jumps, block) > _SAMPLES // 2


def among_owners(scatter: Scatter, owners: Expr) -> For:
    """A loop over the owners, whose iterations are independent."""
    loop, owner = scatter.loop, counter(owners)
    batch = counter(batches := (loop.stop - 1) / _BATCH + 1)
    step = counter(length := at_most(loop.stop - batch * _BATCH, _BATCH))
    chosen, count = Memory(INT64, -1), Local(INT64)

    def slot(place: Expr) -> Expr:
        return Expr("subscript", (place,), INT64, Layout((_BATCH,), (1,)))

    picking: Block = []
    key = scatter.key_of(index := batch * _BATCH + step, picking)
    hashed = (key >> _RUN_BITS) * _GOLDEN & (1 << _HASH_BITS) - 1
    is_own = (hashed * owners >> _HASH_BITS).eq(owner).astype(INT64)
    taken = read(count, picking)
    picking += [
        Store(chosen, slot(taken), index),
        Assign(count, taken + is_own),
        Prefetch(scatter.target, key & -is_own),
    ]

    body: Block = [Assign(count, ZERO, declares=True), For(step, ZERO, length, picking, most_trips=_BATCH)]
    turn = counter(total := read(count, body))
    updates = [Let(index := chosen[slot(turn)]), *Substitution({loop.index: index}).block(loop.body)]
    body.append(If(total > 0, [For(turn, ZERO, total, updates, most_trips=_BATCH, is_independent=False)]))
    batches_loop = For(batch, ZERO, batches, body, is_independent=False)
    return For(owner, ZERO, owners, [Allocate(chosen, _BATCH), batches_loop], is_independent=True)
