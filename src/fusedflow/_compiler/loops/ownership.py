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
from fusedflow._ir.scalar.expr import INT64, Expr, popcount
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

# The indices of a round of iterations are still in cache when their owners read them again.
_ROUND, _WORD, _BYTE, _OWNER_BITS = 1 << 19, 64, 8, 8
PLANE_WORDS = _OWNER_BITS * _ROUND // _WORD
# An owner lists its iterations in this many words at a time, so that it can ask for elements this far ahead.
_BATCH_WORDS, _AHEAD = 64, 32
# The owners' shares of a target of this many bytes stay in their cores' caches.
_MOST_UNPREFETCHED = 1 << 22
_SAMPLES = 16
# Runs of this many elements are dealt out by a multiplicative hash, so that a busy region has several owners.
_RUN_BITS, _HASH_BITS, _GOLDEN = 9, 16, 40503
_HASH_MASK = (1 << _HASH_BITS) - 1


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


class _Round:
    """A round of iterations. Each plane holds one bit of each one's owner, which so finds its own a word at a time."""

    def __init__(self, scatter: Scatter, number: Expr, owners: Expr, planes: Memory) -> None:
        self._scatter, self._first, self._owners, self._planes = scatter, number * _ROUND, owners, planes
        self._bits = sum(((owners > 1 << bit).astype(INT64) for bit in range(_OWNER_BITS)), ZERO)
        self._words = (at_most(scatter.loop.stop - self._first, _ROUND) - 1) / _WORD + 1

    def _iterations_in(self, word: Expr) -> tuple[Expr, Expr]:
        first = self._first + word * _WORD
        return first, at_most(self._scatter.loop.stop - first, _WORD)

    def find_owners(self) -> For:
        word, bit, mask, step = counter(self._words), counter(self._bits), Local(INT64), Block()
        first, length = self._iterations_in(word)
        key = self._scatter.key_of(first + (place := counter(length)), step)
        hashed = (key >> _RUN_BITS & _HASH_MASK) * _GOLDEN & _HASH_MASK  # Narrow factors multiply in one instruction.
        owner = hashed * (self._owners & _HASH_MASK) >> _HASH_BITS
        step.append(Assign(mask, read(mask, step) | (owner >> bit & 1) << place))
        body: Block = [Assign(mask, ZERO, declares=True), For(place, ZERO, length, step, most_trips=_WORD)]
        body.append(Store(self._planes, _in_plane(bit, word), read(mask, body)))
        return For(word, ZERO, self._words, [_in_order(bit, body, _OWNER_BITS)], is_independent=True)

    def _pick(self, owner: Expr, word: Expr, set_bits: Memory, chosen: Memory, count: Local) -> Block:
        """Adds an owner's iterations in one word to `chosen`."""
        (first, length), bit, mask = self._iterations_in(word), counter(self._bits), Local(INT64)
        narrow: Block = [Let(plane := self._planes[_in_plane(bit, word)])]
        narrow.append(Assign(mask, read(mask, narrow) & (plane ^ (owner >> bit & 1) - 1)))
        every = ~(integer(-2) << length - 1)
        body: Block = [Assign(mask, every, declares=True), _in_order(bit, narrow, _OWNER_BITS)]
        own, end = read(mask, body), read(count, body)
        for start in range(0, _WORD, _BYTE):  # Each byte fills a whole vector, whose end the next one overwrites.
            byte, lane = own >> start & 0xFF, counter(integer(_BYTE))
            listing: Block = [Let(place := set_bits[_in_table(byte, lane)])]
            listing.append(Store(chosen, _in_batch(end + lane), place + (first + start)))
            body += [Let(byte), Let(end), replace(_in_order(lane, listing, _BYTE), lanes=_BYTE)]
            end += popcount(byte)
        return [*body, Assign(count, end)]

    def run_owners(self) -> For:
        loop, set_bits, chosen, count = self._scatter.loop, Memory(INT64, -1), Memory(INT64, -1), Local(INT64)
        owner, batch = counter(self._owners), counter((self._words - 1) / _BATCH_WORDS + 1)
        word = counter(at_most(self._words - batch * _BATCH_WORDS, _BATCH_WORDS))
        picking = self._pick(owner, batch * _BATCH_WORDS + word, set_bits, chosen, count)
        body: Block = [Assign(count, ZERO, declares=True), _in_order(word, picking, _BATCH_WORDS)]
        turn, size = counter(total := read(count, body)), _BATCH_WORDS * _WORD
        updates: Block = []
        if self._scatter.nbytes > _MOST_UNPREFETCHED:
            updates.append(Let(later := chosen[_in_batch(at_most(turn + _AHEAD, total - 1))]))
            updates.append(Prefetch(self._scatter.target, self._scatter.key_of(later, updates)))
        index = chosen[_in_batch(turn)]
        updates += [Let(index), *Substitution({loop.index: index}).block(loop.body)]
        body.append(If(total > 0, [_in_order(turn, updates, size)]))
        task = [*_list_set_bits(set_bits), Allocate(chosen, size + _BYTE), _in_order(batch, body)]
        return For(owner, ZERO, self._owners, task, is_independent=True)


def _list_set_bits(table: Memory) -> Block:
    """Makes a table with a row for each byte, which starts with the places of that byte's set bits."""
    byte, bit = counter(integer(1 << _BYTE)), counter(integer(_BYTE))
    note = Store(table, _in_table(byte, popcount(byte & (integer(1) << bit) - 1)), bit)
    return [Allocate(table, _BYTE << _BYTE), _in_order(byte, [_in_order(bit, [note], _BYTE)], 1 << _BYTE)]


def _in_order(index: Expr, body: Block, most_trips: int | None = None) -> For:
    return For(index, ZERO, index.payload.stop, body, most_trips=most_trips, is_independent=False)


def _in_plane(bit: Expr, word: Expr) -> Expr:
    return Expr("subscript", (bit, word), INT64, Layout((_OWNER_BITS, _ROUND // _WORD), (_ROUND // _WORD, 1)))


def _in_table(byte: Expr, place: Expr) -> Expr:
    return Expr("subscript", (byte, place), INT64, Layout((1 << _BYTE, _BYTE), (_BYTE, 1)))


def _in_batch(place: Expr) -> Expr:
    return Expr("subscript", (place,), INT64, Layout((_BATCH_WORDS * _WORD,), (1,)))


def among_owners(scatter: Scatter, threads: Expr, planes: Memory) -> For:
    """In each round, threads share out the finding of owners, and then each runs its own iterations.

    `planes` is scratch of `PLANE_WORDS` words.
    """
    number = counter((scatter.loop.stop - 1) / _ROUND + 1)
    each = _Round(scatter, number, at_most(threads, 1 << _OWNER_BITS), planes)
    return _in_order(number, [each.find_owners(), each.run_owners()])
