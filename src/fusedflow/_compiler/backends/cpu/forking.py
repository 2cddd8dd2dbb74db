"""Outlines a loop with independent iterations as a task, whose chunks all threads share.

The number of chunks follows from the loop's work alone, and their folds are combined in order. So no result depends on
the number of threads.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._base.walks import postorder
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.loops.dependence import conflicts, flat_index
from fusedflow._compiler.loops.folds import Fold
from fusedflow._compiler.loops.trees import (
    LEAVES,
    ZERO,
    Dependents,
    Substitution,
    accesses,
    assign_together,
    counter,
    integer,
    nested,
    operands,
    read,
    variant_in,
)
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import INT64, Expr, literal, select
from fusedflow._ir.spec import DType
from fusedflow._ir.statements import Allocate, Assign, Block, For, Fork, If, Let, Local, Memory, Store, argument

#: A loop with less work than this would be over before a second thread could help.
LEAST_FORKED = 200_000
#: How many threads may take part in this run.
THREADS = argument("threads")
_CHUNK_WORK = 25_000
_MOST_CHUNKS = 128
# Iterations at least this far apart may be known to touch different elements, as in a stencil.
_NEAR = 16
# A chunk's own copy of an array pays only if it has this much work for each element.
_WORK_PER_COPIED, _MOST_COPIES = 16, 16


class SharedSums(NamedTuple):
    """How threads share the arrays that several iterations add to."""

    #: The arrays, with their sizes, of which each chunk adds to a copy of its own.
    private: Mapping[Memory, int] = {}
    #: If true, the even chunks run before the odd ones, since neighbouring iterations add to the same elements.
    alternates: bool = False
    most_chunks: int = _MOST_CHUNKS


def shared_sums(loop: For, sums: Collection[Memory], work: int) -> SharedSums | None:
    """Plans for these arrays, given a guess at the loop's work. None if the copies would cost more than they save."""
    far = conflicts(loop, _NEAR) if sums else {}
    layouts = {access.memory: access.subscript.payload for access in accesses(nested(loop.body))}
    private = {memory: layouts[memory].span for memory in sums if memory in far}
    if not private:
        return SharedSums(alternates=bool(sums))
    if any(
        min(layouts[memory].strides) < 0 or layouts[memory].span != math.prod(layouts[memory].shape)
        for memory in private
    ):
        return None
    copies = min(work // (_WORK_PER_COPIED * sum(private.values())), _MOST_COPIES)
    return SharedSums(private, len(private) < len(sums), 1 << (copies.bit_length() - 1)) if copies > 1 else None


class Tasks:
    def __init__(self, args: KernelArgs) -> None:
        self._args = args
        self._current = args.shared_scratch(INT64, 1)
        #: The statements that run a chunk of whichever task has been forked.
        self.statements: Block = []

    def fork(
        self,
        loop: For,
        folds: Sequence[Fold],
        scratch: Mapping[Memory, int],
        work: Expr,
        lanes: int,
        schedule: Callable[[For], Block],
        sums: SharedSums,
    ) -> Block:
        """The statements that run `loop` on all threads. `schedule` gives those for a range of its iterations."""
        wanted = select(work < LEAST_FORKED, integer(1), at_most(work / _CHUNK_WORK, sums.most_chunks))
        length = (loop.stop - 1) / wanted + 1
        length = (at_least(length, _NEAR) if sums.alternates else length) + (lanes - 1) & integer(-lanes)
        chunks = (loop.stop - 1) / length + 1
        caller: Block = [Store(self._current, ZERO, number := integer(len(self.statements)))]
        before = [tuple(read(variable, caller) for variable in fold.variables) for fold in folds]
        outer = {variable: read(variable, caller) for variable in _free_locals(loop)}

        task: Block = []
        passed, held = Substitution(), [*(x for state in before for x in state), *outer.values()]
        for value in dict.fromkeys([length, loop.stop, *held, *_free_values(loop)]):
            if value.op != "literal":
                caller.append(Store(slot := self.slots(value.dtype), ZERO, value))
                task.append(Let(passed.exprs.setdefault(value, slot[ZERO])))
        task += assign_together(list(outer), list(map(passed, outer.values())))
        # The index keeps its bounds, which are for analysis alone.
        own, parity = argument("chunk"), self.slots(INT64)
        if sums.alternates:
            task.append(Let(is_odd := parity[ZERO]))
            own = own * 2 + is_odd
        first, stop = own * passed(length), passed(loop.stop)
        part = replace(loop, start=first, stop=at_most(first + passed(length), stop))

        partials = [[self.slots(variable.dtype, _MOST_CHUNKS) for variable in fold.variables] for fold in folds]
        for fold, state in zip(folds, before, strict=True):
            task += assign_together(fold.variables, fold.start(tuple(map(passed, state))))
        copies = {memory: self.slots(memory.dtype, sums.most_chunks * size) for memory, size in sums.private.items()}
        work_of_chunk = _with_private_sums(passed.block(schedule(part)), sums.private, copies, own)
        task += _with_private_scratch(work_of_chunk, scratch, first + passed(length) >= stop)
        for fold, slots in zip(folds, partials, strict=True):
            results = [read(variable, task) for variable in fold.variables]
            task += [Store(slot, own, result) for slot, result in zip(slots, results, strict=True)]
        self.statements.append(If(self._current[ZERO].eq(number), task))

        chunk = counter(chunks)
        body: Block = []
        for fold, state, slots in zip(folds, before, partials, strict=True):
            old, new = tuple(read(variable, body) for variable in fold.variables), tuple(slot[chunk] for slot in slots)
            body += [*map(Let, new), *assign_together(fold.variables, fold.combine(old, new, state))]
        for memory, size in sums.private.items():
            index = counter(integer(size))
            item = copies[memory][chunk * size + index]
            body += _vector_loop(index, size, [Let(item), Store(memory, index, item, adds=True)])
        forks: Block = [Fork(chunks)]
        if sums.alternates:
            odd = If(chunks > 1, [Store(parity, ZERO, integer(1)), Fork(chunks >> 1)])
            forks = [Store(parity, ZERO, ZERO), Fork((chunks + 1) >> 1), odd]
        return [*caller, *forks, *([For(chunk, ZERO, chunks, body)] if body else [])]

    def slots(self, dtype: DType, count: int = 1) -> Memory:
        return self._args.shared_scratch(dtype, count)


def _free_locals(loop: For) -> list[Local]:
    """The locals that a loop only reads, such as one in which the loop round it keeps an element."""
    every = list(nested(loop.body))
    assigned = {s.variable for s in every if isinstance(s, Assign)}
    reads = (s.value.payload for s in every if isinstance(s, Let) and s.value.op == "variable")
    return [variable for variable in dict.fromkeys(reads) if variable not in assigned]


def _free_values(loop: For) -> list[Expr]:
    """The largest expressions in a loop that it does not compute itself, and that are not constant."""
    variant, has_leaves = variant_in(loop), Dependents(lambda _: True)

    def inner(expr: Expr) -> Sequence[Expr]:
        return expr.args if expr.op == "subscript" or (expr.op not in LEAVES and expr in variant) else ()

    exprs = postorder((operand for statement in nested(loop.body) for operand in operands(statement)), inner)
    return [expr for expr in exprs if expr.op != "subscript" and expr not in variant and expr in has_leaves]


def _with_private_scratch(block: Block, scratch: Mapping[Memory, int], is_last: Expr) -> Block:
    """Gives a chunk its own copy of each scratch array. What the last iteration leaves there is copied back."""
    private = {memory: Memory(memory.dtype, -1) for memory in scratch}
    copies: Block = []
    for memory, size in scratch.items():
        index = counter(integer(size))
        copies.append(
            For(index, ZERO, integer(size), [Let(item := private[memory][index]), Store(memory, index, item)])
        )
    allocations = [Allocate(private[memory], size) for memory, size in scratch.items()]
    return [*allocations, *Substitution(memories=private).block(block), If(is_last, copies)] if scratch else block


def _vector_loop(index: Expr, size: int, body: Block) -> Block:
    whole = integer(size - size % 8)
    return [For(index, ZERO, whole, body, lanes=8), For(index, whole, integer(size), body, lanes=8, is_masked=True)]


def _with_private_sums(
    block: Block, sizes: Mapping[Memory, int], copies: Mapping[Memory, Memory], chunk: Expr
) -> Block:
    """Makes a chunk add to its own part of each array's `copies`, which it clears first."""
    cleared: Block = []
    for memory, size in sizes.items():
        index = counter(integer(size))
        cleared += _vector_loop(index, size, [Store(copies[memory], chunk * size + index, literal(-0.0, memory.dtype))])

    def in_copy(memory: Memory, subscript: Expr) -> Expr:
        return chunk * sizes[memory] + flat_index(subscript)

    return [*cleared, *Substitution(memories=copies, relocate=in_copy).block(block)] if sizes else block
