"""Shares a scatter among threads by the owner-computes rule: each runs the iterations that write to its own elements.

Every element still gets its updates in order. So any update will do, and no result depends on the number of threads.
"""

import math
from dataclasses import replace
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
    repeated,
    variant_in,
)
from fusedflow._ir.scalar.arithmetic import at_least, at_most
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


def is_sorted(scatter: Scatter, is_wanted: Expr, block: Block) -> Expr:
    """Whether the keys never fall. A sample comes first, which spares most other indices the full pass."""
    last = scatter.loop.stop - 1
    for count, stride in ((integer(_SAMPLES), last / _SAMPLES), (last, integer(1))):
        step, falls, body = counter(count), Local(INT64), Block()
        first, second = (scatter.key_of(at * stride, body) for at in (step, step + 1))
        body.append(Assign(falls, read(falls, body) + (second < first).astype(INT64)))
        block += [Assign(falls, ZERO, declares=True), If(is_wanted, [For(step, ZERO, count, body)])]
        is_wanted &= read(falls, block).eq(0)
    return is_wanted


def in_runs(scatter: Scatter, count: Expr) -> For:
    """A loop over that many runs of iterations. If the keys are sorted, none is in two runs."""
    loop, run, body = scatter.loop, counter(count), Block()

    def boundary(number: Expr) -> Expr:
        place, step = Local(INT64), Block()

        def splits_a_key(block: Block) -> Expr:
            at = read(place, block)
            before, after = (scatter.key_of(x, block) for x in (at_least(at - 1, 0), at_most(at, loop.stop - 1)))
            return (at > 0) & (at < loop.stop) & before.eq(after)

        step.append(Assign(place, read(place, step) + 1))
        body.extend([Assign(place, number * loop.stop / count, declares=True), *repeated(splits_a_key, step)])
        return read(place, body)

    first, stop = boundary(run), boundary(run + 1)
    turn = counter(stop - first)
    updates = Substitution({loop.index: first + turn}).block(loop.body)
    body.append(If(stop > first, [replace(loop, index=turn, stop=stop - first, body=updates, is_independent=False)]))
    return For(run, ZERO, count, body, is_independent=True)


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
