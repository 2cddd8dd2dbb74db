"""Outlines a loop with independent iterations as a task, whose chunks all threads share.

The number of chunks follows from the loop's work alone, and their folds are combined in order. So no result depends on
the number of threads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusedflow._base.walks import postorder
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.loops.folds import Fold
from fusedflow._compiler.loops.trees import (
    LEAVES,
    ZERO,
    Dependents,
    Substitution,
    assign_together,
    counter,
    integer,
    nested,
    operands,
    read,
    variant_in,
)
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.spec import DType
from fusedflow._ir.statements import Allocate, Block, For, Fork, If, Let, Memory, Store, argument

#: A loop with less work than this would be over before a second thread could help.
LEAST_FORKED = 200_000
_CHUNK_WORK = 25_000
_MOST_CHUNKS = 128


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
    ) -> Block:
        """The statements that run `loop` on all threads. `schedule` gives those for a range of its iterations."""
        wanted = select(work < LEAST_FORKED, integer(1), at_most(work / _CHUNK_WORK, _MOST_CHUNKS))
        length = (loop.stop - 1) / wanted + 1 + (lanes - 1) & integer(-lanes)
        chunks = (loop.stop - 1) / length + 1
        caller: Block = [Store(self._current, ZERO, number := integer(len(self.statements)))]
        before = [tuple(read(variable, caller) for variable in fold.variables) for fold in folds]

        task: Block = []
        passed = Substitution()
        for value in dict.fromkeys([length, loop.stop, *(x for state in before for x in state), *_free_values(loop)]):
            if value.op != "literal":
                caller.append(Store(slot := self._slots(value.dtype), ZERO, value))
                task.append(Let(passed.exprs.setdefault(value, slot[ZERO])))
        # The index keeps its bounds, which are for analysis alone.
        first, stop = argument("chunk") * passed(length), passed(loop.stop)
        part = replace(loop, start=first, stop=at_most(first + passed(length), stop))

        partials = [[self._slots(variable.dtype, _MOST_CHUNKS) for variable in fold.variables] for fold in folds]
        for fold, state in zip(folds, before, strict=True):
            task += assign_together(fold.variables, fold.start(tuple(map(passed, state))))
        task += _with_private_scratch(passed.block(schedule(part)), scratch, first + passed(length) >= stop)
        for fold, slots in zip(folds, partials, strict=True):
            results = [read(variable, task) for variable in fold.variables]
            task += [Store(slot, argument("chunk"), result) for slot, result in zip(slots, results, strict=True)]
        self.statements.append(If(self._current[ZERO].eq(number), task))

        chunk = counter(chunks)
        body: Block = []
        for fold, state, slots in zip(folds, before, partials, strict=True):
            held, new = tuple(read(variable, body) for variable in fold.variables), tuple(slot[chunk] for slot in slots)
            body += [*map(Let, new), *assign_together(fold.variables, fold.combine(held, new, state))]
        return [*caller, Fork(chunks), *([For(chunk, ZERO, chunks, body)] if folds else [])]

    def _slots(self, dtype: DType, count: int = 1) -> Memory:
        return self._args.shared_scratch(dtype, count)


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
