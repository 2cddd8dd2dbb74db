"""Writes the statements of a native loop. It shares equal expressions, and folds the tests that ranges decide."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusedflow._base.locations import Location
from fusedflow._base.sizes import decided
from fusedflow._compiler.loops.arrays import Array, Position, Registers, Storage, Stored, positions
from fusedflow._compiler.loops.trees import (
    LEAVES,
    ZERO,
    Substitution,
    counter,
    has_loops,
    integer,
    known,
    nested,
    operands,
    pure_parts,
    read,
)
from fusedflow._ir.ranges import Ranges, is_nonnegative
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, literal_value, own_cost
from fusedflow._ir.spec import Shape, Spec, dense_strides
from fusedflow._ir.statements import Allocate, Assign, Block, Check, For, Let, Local, Memory, Store

#: An array of at most this many elements is kept in registers.
TINY = 16
# Inner axes are unrolled while they are at most this long.
_SHORT_AXIS = 4
# A costlier expression is evaluated where the program has it. A cheaper one is left to its first use.
_CHEAP = 16
# The widest margin of a row that gets code of its own.
_MARGIN = 16


def _has_exact_reciprocal(number: float) -> bool:
    return abs(math.frexp(number)[0]) == 0.5 and 2.0**-100 < abs(number) < 2.0**100


class Builder:
    def __init__(self) -> None:
        self.block: Block = []
        #: The line that new stores are attributed to.
        self.location: Location | None = None
        self._ranges = Ranges()
        #: Gives the one expression of a form, and turns its `require`s into statements.
        self.shared = Substitution(rule=self._simplified)
        #: What is known in the current block: those expressions, and the elements and checks that it has evaluated.
        self._known: dict[Any, Expr] = self.shared.exprs

    @contextmanager
    def scope(self) -> Iterator[Block]:
        """Collects new statements in a block of their own."""
        outer, self.block = self.block, []
        with self.shared.scope():
            yield self.block
        self.block = outer

    def _once(self, key: Hashable, make: Callable[[], Expr]) -> Expr:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _simplified(self, expr: Expr) -> Expr:
        op, args = expr.op, expr.args
        if op == "require":
            self.check(Check(args[0], expr.payload))
            # A failed check ends the kernel, so the value needs no safe stand-in.
            return args[1].args[1] if args[1].op == "select" and args[1].args[0] is args[0] else args[1]
        if op == "select" and args[0].op == "literal":
            return args[1] if known(args[0]) else args[2]
        divisor = literal_value(args[1]) if op == "div" and expr.is_float and args[1].op == "literal" else 0
        if divisor and decided(_has_exact_reciprocal, divisor):
            return self.shared(args[0] * (1 / divisor))
        if op in ("add", "sub") and expr.dtype == INT64 and known(args[1]) == 0:
            return args[0]
        if op == "add" and expr.dtype == INT64 and known(args[0]) == 0:
            return args[1]
        if op == "and" and expr.dtype == BOOL and known(args[1]) == 1:
            return args[0]
        return self._once((op, args, expr.dtype, expr.payload), functools.partial(self._new, expr))

    def _new(self, expr: Expr) -> Expr:
        if expr.op in ("lt", "le") and (outcome := self._ranges.decide(expr)) is not None:
            return self.shared(literal(outcome, BOOL))
        if expr.dtype == INT64 and expr.args and expr.op != "subscript" and not (form := self._ranges.form(expr)).terms:
            return self.shared(integer(form.offset))
        if expr.op == "select" and expr.dtype == INT64 and self._is_zero_otherwise(*expr.args):
            return expr.args[1]
        if own_cost(expr) > _CHEAP:
            self.block.append(Let(expr))
        self._known[expr] = expr
        return expr

    def _is_zero_otherwise(self, condition: Expr, count: Expr, otherwise: Expr) -> bool:
        """Recognizes `count if 0 < count else 0`, the trips that a loop has made, for a count that is not negative."""
        is_test = condition.op == "lt" and known(condition.args[0]) == 0 and condition.args[1] is count
        return is_test and known(otherwise) == 0 and is_nonnegative(self._ranges.form(count))

    def new_cost(self, roots: Sequence[Expr]) -> int:
        """The cost of evaluating these, beyond what the current block has evaluated."""
        return sum(own_cost(expr) for expr in pure_parts(roots, self._known) if expr.op not in LEAVES)

    def check(self, check: Check) -> None:
        if known(check.condition) != 1 and (Check, check.condition) not in self._known:
            self._known[Check, check.condition] = check.condition
            self.block.append(check)

    def read(self, local: Local) -> Expr:
        return read(local, self.block)

    def load(self, array: Stored, subscript: Expr) -> Expr:
        def new() -> Expr:
            self.block.append(Let(value := array.storage.memory[shared]))
            return value

        shared = self.shared(subscript)
        return self._once((array, shared), new)

    def element(self, array: Array, position: Position) -> Expr:
        if isinstance(array, Stored):
            return self.load(array, array.storage.subscript(position))
        position = tuple(map(self.shared, position))
        compute = array.at if isinstance(array, Registers) else array.element
        return self._once((array, position), lambda: self.shared(compute(position)))

    def store(self, memory: Memory, subscript: Expr, value: Expr) -> None:
        self.block.append(Store(memory, self.shared(subscript), value, location=self.location))

    def declare(self, values: Sequence[Expr]) -> list[Local]:
        """New locals that start with these values."""
        variables = [Local(value.dtype, location=self.location) for value in values]
        self.block += [Assign(*pair, declares=True) for pair in zip(variables, values, strict=True)]
        return variables

    def allocate(self, spec: Spec, count: int = 1) -> Storage:
        self.block.append(Allocate(memory := Memory(spec.dtype, -1), count * spec.size))
        return Storage(memory, spec.shape, dense_strides(spec.shape))

    def for_each(
        self, shape: Shape, body: Callable[[Position], None], outer: Position = (), splits: bool = True
    ) -> None:
        """Emits `body` for every position, in C order. Unless it `splits`, a row is one loop, margins and all."""
        if math.prod(shape) <= TINY and (not outer or max(shape, default=0) <= _SHORT_AXIS):
            for position in positions(shape):
                body((*outer, *position))
            return

        def loop(start: int, stop: int) -> For:
            index = counter(trips := self.shared(integer(stop - start)))
            with self.scope() as block:
                self.for_each(shape[1:], body, (*outer, self.shared(index + start)), splits)
            return For(index, ZERO, trips, block)

        whole = loop(0, shape[0]) if shape[0] > 1 else None
        cuts = self._interior(whole) if whole and splits else []
        for start, stop in itertools.pairwise([0, *cuts, shape[0]]):
            if stop == start + 1:  # A load that the two margins shared would tie the first row to the last.
                with self.scope() as block:
                    self.for_each(shape[1:], body, (*outer, integer(start)), splits)
                self.block += block
            else:
                self.block.append(whole if whole and not cuts else loop(start, stop))

    def _interior(self, loop: For) -> list[int]:
        """Index-set splitting: where to cut the margins off an innermost loop, so that its vectors need not choose."""
        if has_loops(loop.body):
            return []
        (atom, _), length, cuts = self._ranges.form(loop.index).terms[0], known(loop.stop) or 0, set[int]()
        for part in pure_parts(operand for statement in nested(loop.body) for operand in operands(statement)):
            if part.op == "select" and part.args[0].op in ("lt", "le"):
                for offset, terms in self._ranges.facts(part.args[0]):
                    cuts |= {-offset} if terms == ((atom, 1),) else {offset + 1} if terms == ((atom, -1),) else set()
        first = max((cut for cut in cuts if 0 < cut <= _MARGIN), default=0)
        last = min((cut for cut in cuts if 0 < length - cut <= _MARGIN), default=length)
        return [cut for cut in (first, last) if 0 < cut < length] if first < last else []

    def may_hold(self, condition: Expr) -> bool:
        return self._ranges.decide(condition) is not False

    def in_registers(self, array: Array) -> Registers:
        if isinstance(array, Registers):
            return array
        return Registers(array.spec, [self.element(array, position) for position in positions(array.spec.shape)])

    def in_storage(self, array: Array, storage: Storage | None = None) -> Stored:
        """Copies an array to `storage`, which it must not be read from, or to new storage."""
        target = storage or self.allocate(array.spec)
        self.for_each(
            array.spec.shape, lambda at: self.store(target.memory, target.subscript(at), self.element(array, at))
        )
        return Stored(array.spec, target)

    def saved(self, array: Array) -> Array:
        """A copy that later writes do not change."""
        return self.in_registers(array) if array.spec.size <= TINY else self.in_storage(array)

    def address(self, view: Array, position: Position) -> Expr:
        """The load that would read an element of a view of storage. It is not emitted."""
        with self.scope():
            return self.element(view, position)
