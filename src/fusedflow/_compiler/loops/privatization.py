"""Finds scratch: an array that carries nothing from one iteration to the next, so that each thread can have its own."""

from collections.abc import Sequence

from fusedflow._compiler.loops.dependence import are_same
from fusedflow._compiler.loops.trees import Access, Layout, accesses, body_of, known, nested, passed_to_calls
from fusedflow._ir.ranges import Linear, Ranges, is_nonnegative
from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.statements import Block, For, Memory, Statement, Store


def scratch_size(loop: For, memory: Memory) -> int:
    """The size of an array of which each iteration writes every element before it reads that one, and otherwise 0."""
    ranges, used = Ranges(ignores_overflow=True), [a for a in accesses(nested(loop.body)) if a.memory is memory]
    if memory in passed_to_calls(loop.body):
        return 0
    layout: Layout = used[0].subscript.payload
    is_vector = layout.strides == (1,) and all(access.subscript.payload == layout for access in used)
    sweeps = (_Sweep(ranges, memory, layout.span, is_backward) for is_backward in (False, True) if is_vector)
    return layout.span if _is_filled_first(loop, ranges, used) or any(sweep.fills(loop.body) for sweep in sweeps) else 0


class _Sweep:
    """Follows how much of a vector has been written, from one end, as in a recurrence."""

    def __init__(self, ranges: Ranges, memory: Memory, size: int, is_backward: bool) -> None:
        self._ranges, self._memory, self._size, self._is_backward = ranges, memory, size, is_backward

    def _place(self, subscript: Expr) -> Linear:
        form = self._ranges.form(subscript.args[0])
        return Linear(self._size - 1).minus(form) if self._is_backward else form

    def _extends(self, statement: Statement, filled: Linear) -> bool:
        is_write = isinstance(statement, Store) and statement.memory is self._memory and not statement.adds
        return is_write and self._place(statement.index) == filled  # type: ignore[union-attr]

    def fills(self, body: Sequence[Statement]) -> bool:
        return self._after(body, Linear(0)) == Linear(self._size)

    def _after(self, statements: Sequence[Statement], filled: Linear) -> Linear | None:
        """How many elements are written after some statements. None if they may use a later one."""
        for statement in statements:
            if filled == Linear(self._size):
                break
            if isinstance(statement, For) and not filled.terms:
                start = filled.plus(self._ranges.form(statement.index))
                if any(self._extends(inner, start) for inner in statement.body):
                    if self._after(statement.body, start) is None:
                        return None
                    filled = filled.plus(self._ranges.form(statement.stop))
                    continue
            if self._extends(statement, filled):
                filled = filled.plus(1)
                continue
            for access in accesses(nested([statement])):
                if access.memory is self._memory and not is_nonnegative(
                    filled.minus(self._place(access.subscript)).minus(1)
                ):
                    return None
        return filled


def _is_filled_first(loop: For, ranges: Ranges, used: Sequence[Access]) -> bool:
    """Whether the first use of an array is by a nest of loops that writes all of it."""
    first = used[0]
    path = _path_to(first.statement, loop.body)
    layout: Layout = first.subscript.payload
    is_filled = isinstance(first.statement, Store) and not first.statement.adds
    if not is_filled or not all(isinstance(outer, For) for outer in path):
        return False
    covered = {outer.index: known(outer.stop) for outer in path if isinstance(outer, For)}
    sizes = [(index, size) for index, size in zip(first.subscript.args, layout.shape, strict=True) if size > 1]
    if len(covered) != len(sizes) or dict(sizes) != covered:
        return False
    filling = [access for access in accesses(nested(path[:1])) if access.memory is first.memory]
    return all(are_same(ranges, access.subscript, first.subscript) for access in filling)


def _path_to(target: Statement, block: Sequence[Statement]) -> Block:
    """The statements round `target`, from the outermost in."""
    outer = next(s for s in block if any(inner is target for inner in nested([s])))
    return [] if outer is target else [outer, *_path_to(target, body_of(outer))]
