"""Walks and substitutions over the statements of a native loop.

In these trees every load and every read of a local has a `Let` of its own, where it happens. With the counters they are
the *leaves*. All other expressions are pure and total, so they may be evaluated anywhere that their leaves are known.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedflow._base.sizes import as_int
from fusedflow._base.walks import postorder
from fusedflow._ir.ranges import Bounds
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, literal_value
from fusedflow._ir.spec import Shape
from fusedflow._ir.statements import (
    Allocate,
    Assign,
    Block,
    Check,
    For,
    Fork,
    If,
    Invoke,
    Let,
    Local,
    Memory,
    Poll,
    Prefetch,
    Statement,
    Store,
    While,
    map_passed,
)

LEAVES = ("load", "variable", "index")


def integer(value: int) -> Expr:
    return literal(value, INT64)


ZERO = integer(0)


def known(expr: Expr) -> int | None:
    """The value of a literal, or None for any other expression."""
    return as_int(literal_value(expr)) if expr.op == "literal" else None


def counter(trips: Expr) -> Expr:
    """A new loop index. Every loop counts from zero, and has at least one trip."""
    return Expr("index", (), INT64, Bounds(ZERO, trips))


@dataclass(frozen=True)
class Layout:
    """The payload of a `subscript`, the index of every access. Its operands are the positions along these axes."""

    shape: Shape
    strides: Shape

    @property
    def span(self) -> int:
        """The number of elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def linear_combination(offset: int, terms: Iterable[tuple[Expr, int]]) -> Expr:
    parts = []
    for expr, weight in terms:
        if (value := known(expr)) is not None:
            offset += value * weight
        elif weight:
            parts.append(expr if weight == 1 else expr * weight)
    total = sum(parts[1:], parts[0]) if parts else None
    return integer(offset) if total is None else total + offset if offset else total


def body_of(statement: Statement) -> Sequence[Statement]:
    return statement.body if isinstance(statement, (If, For, While)) else ()


def nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth, in order."""
    for statement in statements:
        yield statement
        if body := body_of(statement):
            yield from nested(body)


def without_allocations(statements: Sequence[Statement]) -> Block:
    return [
        replace(s, body=without_allocations(s.body)) if isinstance(s, If | For | While) else s
        for s in statements
        if not isinstance(s, Allocate)
    ]


def with_extras(statements: Sequence[Statement], extras: Callable[[Statement], Block]) -> Block:
    """Puts some statements after each one."""
    block: Block = []
    for s in statements:
        block += [replace(s, body=with_extras(s.body, extras))] if isinstance(s, If | For | While) else [s, *extras(s)]
    return block


def has_loops(statements: Sequence[Statement]) -> bool:
    """A `Fork` and an `Invoke` count, since they stand for loops that are out of sight."""
    return any(isinstance(statement, For | While | Fork | Invoke) for statement in nested(statements))


def passed_to_calls(statements: Sequence[Statement]) -> dict[Memory, Invoke]:
    calls = (statement for statement in nested(statements) if isinstance(statement, Invoke))
    return {item: call for call in calls for item in call.passed() if isinstance(item, Memory)}


def written_in(statements: Sequence[Statement]) -> set[Memory]:
    return {s.memory for s in nested(statements) if isinstance(s, Store)} | passed_to_calls(statements).keys()


def operands(statement: Statement) -> Sequence[Expr]:
    """The expressions that a statement uses. Those of the `Let` of a leaf are that leaf's own operands."""
    match statement:
        case Let(value):
            return value.args if value.op in LEAVES else [value]
        case Assign(_, value) | Check(value) | If(value) | Poll(value) | Fork(value) | Prefetch(_, value):
            return [value]
        case Store(_, index, value):
            return [index, value]
        case For(_, start, stop):
            return [start, stop]
        case Invoke():
            return [item for item in statement.passed() if isinstance(item, Expr)]
    return []


def pure_parts(roots: Iterable[Expr], done: Mapping[Expr, object] | None = None) -> Iterator[Expr]:
    """Walks expressions as far as their leaves, operands first."""
    return postorder(roots, lambda expr: () if expr.op in LEAVES else expr.args, () if done is None else done)


class Dependents:
    """Tells which expressions are computed from some leaves."""

    def __init__(self, is_source: Callable[[Expr], bool]) -> None:
        self._is_source = is_source
        self._answers: dict[Expr, bool] = {}

    def __contains__(self, root: Expr) -> bool:
        answers = self._answers
        for expr in () if root in answers else pure_parts([root], answers):
            answers[expr] = self._is_source(expr) if expr.op in LEAVES else any(answers[arg] for arg in expr.args)
        return answers[root]


def leaves_in(statements: Sequence[Statement]) -> set[Expr]:
    """The leaves that these statements define."""
    every = list(nested(statements))
    lets = {s.value for s in every if isinstance(s, Let) and s.value.op in LEAVES}
    return lets | {s.index for s in every if isinstance(s, For)}


def variant_in(loop: For) -> Dependents:
    """The expressions that may differ from one iteration to another."""
    return Dependents(leaves_in([loop]).__contains__)


class Access(NamedTuple):
    memory: Memory
    subscript: Expr
    statement: Let | Store


def accesses(statements: Iterable[Statement]) -> Iterator[Access]:
    for statement in statements:
        if isinstance(statement, Store):
            yield Access(statement.memory, statement.index, statement)
        elif isinstance(statement, Let) and statement.value.op == "load":
            yield Access(statement.value.payload, statement.value.args[0], statement)


def read(local: Local, block: Block) -> Expr:
    """Reads a local at the end of `block`."""
    block.append(Let(value := local.value))
    return value


def repeated(test: Callable[[Block], Expr], body: Sequence[Statement]) -> Block:
    """A `while` loop. `test` finds its condition at the end of the block that it is given."""
    holds, before, after = Local(BOOL), Block(), Block()
    first, later = Assign(holds, test(before), declares=True), Assign(holds, test(after))
    return [*before, first, While(holds.value, [*body, *after, later])]


def assign_together(variables: Sequence[Local], values: Sequence[Expr]) -> Block:
    return [Assign(variable, value) for variable, value in zip(variables, values, strict=True)]


class Substitution:
    """Copies statements, with replacements for some expressions, locals and memories. The rest keep their identity.

    `rule` may replace any other pure expression, after its operands have been substituted. If it `copies_leaves`, the
    result can share a block with another copy. `relocate` gives the new subscript of an access to one of `memories`.
    """

    def __init__(
        self,
        exprs: Mapping[Expr, Expr] | None = None,
        variables: Mapping[Local, Local] | None = None,
        memories: Mapping[Memory, Memory] | None = None,
        rule: Callable[[Expr], Expr] = lambda expr: expr,
        copies_leaves: bool = False,
        relocate: Callable[[Memory, Expr], Expr] = lambda _, subscript: subscript,
    ) -> None:
        self.exprs, self._variables, self._memories = dict(exprs or {}), variables or {}, memories or {}
        self._rule, self._copies_leaves, self._relocate = rule, copies_leaves, relocate

    def __call__(self, root: Expr) -> Expr:
        for expr in () if root in self.exprs else pure_parts([root], self.exprs):
            self.exprs[expr] = expr if expr.op in LEAVES else self._rule(self._rebuilt(expr, expr.payload))
        return self.exprs[root]

    def _rebuilt(self, expr: Expr, payload: object) -> Expr:
        args = tuple(map(self, expr.args))
        return expr if args == expr.args and payload is expr.payload else Expr(expr.op, args, expr.dtype, payload)

    def _leaf(self, leaf: Expr) -> Expr:
        payload = self._variables.get(leaf.payload) or self._memories.get(leaf.payload, leaf.payload)
        new = self._rebuilt(leaf, payload)
        if leaf.payload in self._memories:
            new = self._memories[leaf.payload][self._relocate(leaf.payload, new.args[0])]
        self.exprs[leaf] = Expr(new.op, new.args, new.dtype, payload) if self._copies_leaves else new
        return self.exprs[leaf]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets what is substituted within it, since another block may define the same leaves."""
        count = len(self.exprs)
        yield
        while len(self.exprs) > count:
            self.exprs.popitem()

    def block(self, statements: Sequence[Statement]) -> Block:
        with self.scope():
            return list(map(self.statement, statements))

    def statement(self, statement: Statement) -> Statement:
        match statement:
            case Let(value):
                return Let(self._leaf(value) if value.op in LEAVES else self(value))
            case Assign(variable, value):
                return Assign(self._variables.get(variable, variable), self(value), statement.declares)
            case Store(memory, index, value):
                if memory not in self._memories:
                    return replace(statement, index=self(index), value=self(value))
                index = self._relocate(memory, self(index))
                return replace(statement, memory=self._memories[memory], index=index, value=self(value))
            case Check(condition, failure):
                return Check(self(condition), failure)
            case Poll(value) | Fork(value):
                return type(statement)(self(value))
            case Prefetch(memory, index):
                return Prefetch(memory, self(index))
            case Invoke(function, arguments):
                passed = map_passed(lambda x: self(x) if isinstance(x, Expr) else self._memories.get(x, x), arguments)
                return replace(statement, function=self(function), arguments=passed)
            case If(condition, body):
                return If(self(condition), self.block(body))
            case While(condition, body):
                return replace(statement, condition=self._leaf(condition), body=self.block(body))
            case For(index, start, stop, body):
                start, stop, trips = self(start), self(stop), self(index.payload.stop)
                with self.scope():
                    self.exprs[index] = new = index if trips is index.payload.stop else counter(trips)
                    return replace(statement, index=new, start=start, stop=stop, body=self.block(body))
        assert isinstance(statement, Allocate)
        return statement
