"""Follows how much of a vector a block has written, from one end, to show that it reads nothing older."""

from collections.abc import Collection, Sequence

from fusedflow._compiler.loops.trees import nested
from fusedflow._ir.ranges import Atom, Facts, Linear, Ranges, is_nonnegative
from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.statements import Assign, For, If, Let, Local, Memory, Statement, Store, While

#: Lower bounds on the length that has been written: for the terms of each form, the greatest offset that is known.
_Lengths = dict[tuple[tuple[Atom, int], ...], int]


class _ExposedError(Exception):
    """An element may be read before the block has written it."""


def _with(lengths: _Lengths, length: Linear) -> _Lengths:
    return lengths | {length.terms: max(length.offset, lengths.get(length.terms, length.offset))}


def _reach(lengths: _Lengths, length: Linear, facts: Facts) -> bool:
    return any(is_nonnegative(Linear(offset, terms).minus(length), facts) for terms, offset in lengths.items())


class _Walk:
    """It assumes that no counter ever exceeds the length that is written, and notes each one that may."""

    def __init__(self, memory: Memory, size: int, is_backward: bool, counters: Collection[Local]) -> None:
        self._memory, self._size, self._is_backward, self._counters = memory, size, is_backward, counters
        self._ranges = Ranges(ignores_overflow=True)
        self.refuted: set[Local] = set()

    def _place(self, subscript: Expr) -> Linear:
        form = self._ranges.form(subscript.args[0])
        return Linear(self._size - 1).minus(form) if self._is_backward else form

    def after(self, statements: Sequence[Statement], lengths: _Lengths, facts: Facts) -> _Lengths:
        ranges = self._ranges
        for statement in statements:
            match statement:
                case Let(value) if value.op == "variable" and value.payload in self._counters:
                    lengths = _with(lengths, ranges.assume(value, 0, self._size))
                case Let(value) if value.op == "load" and value.payload is self._memory:
                    self._read(value.args[0], lengths, facts)
                case Store(memory, index) if memory is self._memory and statement.adds:
                    self._read(index, lengths, facts)
                case Store(memory, index) if memory is self._memory and _reach(lengths, self._place(index), facts):
                    lengths = _with(lengths, self._place(index).plus(1))
                case Assign(variable, value) if variable in self._counters:
                    if not (is_nonnegative(form := ranges.form(value), facts) and _reach(lengths, form, facts)):
                        self.refuted.add(variable)
                case If():
                    lengths = self._branch(statement, lengths, facts)
                case For():
                    lengths = self._sweep(statement, lengths, facts)
                case While():
                    self.after(statement.body, lengths, facts)
        return lengths

    def _read(self, subscript: Expr, lengths: _Lengths, facts: Facts) -> None:
        if lengths[()] < self._size and not _reach(lengths, self._place(subscript).plus(1), facts):
            raise _ExposedError

    def _branch(self, branch: If, lengths: _Lengths, facts: Facts) -> _Lengths:
        """What the body writes still counts if it is nothing new otherwise, as for a loop that has no trips."""
        taken, skipped = ([*facts, *self._ranges.facts(branch.condition, outcome)] for outcome in (True, False))
        reached = self.after(branch.body, lengths, taken)
        new = {terms: offset for terms, offset in reached.items() if lengths.get(terms) != offset}
        return lengths | {terms: at for terms, at in new.items() if _reach(lengths, Linear(at, terms), skipped)}

    def _sweep(self, loop: For, lengths: _Lengths, facts: Facts) -> _Lengths:
        """A loop extends what is written if each trip stores the next element."""
        index, older = self._ranges.form(loop.index), {atom for terms in lengths for atom, _ in terms}
        stores = (s for s in loop.body if isinstance(s, Store) and s.memory is self._memory and not s.adds)
        inside, after = lengths, lengths
        for start in (self._place(store.index).minus(index) for store in stores):
            if older.issuperset(atom for atom, _ in start.terms) and _reach(lengths, start, facts):
                inside, after = _with(inside, start.plus(index)), _with(after, start.plus(self._ranges.form(loop.stop)))
        self.after(loop.body, inside, facts)
        return after


def written_prefix(body: Sequence[Statement], memory: Memory, size: int, is_backward: bool) -> int | None:
    """Returns how many elements a block is sure to write, or None if it may read one that it has not written."""
    declared = (s.variable for s in nested(body) if isinstance(s, Assign) and s.declares and not is_backward)
    counters = {variable for variable in declared if variable.dtype == INT64}
    while True:
        walk = _Walk(memory, size, is_backward, counters)
        try:
            lengths = walk.after(body, {(): 0}, [])
        except _ExposedError:
            return None
        if not walk.refuted:
            return lengths[()]
        counters = counters - walk.refuted
