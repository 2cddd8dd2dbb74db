"""The loop IR: a tree of statements over scalar expressions. Each back end schedules a kernel into one.

An expression is evaluated where a statement first uses it, and keeps that value until the enclosing block ends.
Beside the scalar primitives it may hold:

- `argument` (a name) and `parameter` (a slot of the parameter block), which are fixed for a call;
- `index`, the counter of a `For`, and `lane`, which counts the lanes of a vector;
- `load` (from a `Memory`, at any computed index) and `variable` (the present value of a `Variable`);
- `half` (0 or 1), the lower or upper lanes of a vector.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusedflow.ir.spec import DType
from fusedflow.scalar.expr import INT64, Expr, Failure, literal_value
from fusedflow.walks import postorder


@dataclass(frozen=True, eq=False)
class Memory:
    """Elements at a byte offset from one of the caller's arrays. Scratch is such an array too.

    With a `length`, it is an array of the kernel's own, which may be kept in registers. Its number is then negative.
    """

    dtype: DType
    array: int
    offset: Expr | None = None
    length: int = 0

    def __getitem__(self, index: Expr) -> Expr:
        return Expr("load", (index,), self.dtype, self)


@dataclass(frozen=True, eq=False)
class Variable:
    dtype: DType
    lanes: int = 1

    @property
    def value(self) -> Expr:
        return Expr("variable", (), self.dtype, self)


@dataclass(frozen=True)
class Let:
    """Evaluates an expression here, rather than in the loop that uses it."""

    value: Expr


@dataclass(frozen=True)
class Assign:
    """The first assignment declares the variable. Carries and accumulators are variables."""

    variable: Variable
    value: Expr


@dataclass(frozen=True)
class Store:
    memory: Memory
    index: Expr
    value: Expr
    #: Where this is true, the value goes round the cache.
    streams: Expr | None = None


@dataclass(frozen=True)
class Prefetch:
    """A hint that these elements will be wanted. They need not exist."""

    memory: Memory
    index: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Sequence[Statement]


@dataclass(frozen=True)
class For:
    """With several `lanes`, that many iterations run side by side, and what depends on `index` is a vector.

    Only a loop that `is_masked` may end with a part of a vector.
    """

    index: Expr
    start: Expr
    stop: Expr
    body: Sequence[Statement]
    step: int = 1
    lanes: int = 1
    is_masked: bool = False


@dataclass(frozen=True)
class While:
    """It also ends once a requirement has failed. It can be interrupted, after every so much `work`."""

    condition: Expr
    body: Sequence[Statement]
    work: Expr


Statement: TypeAlias = Let | Assign | Store | Prefetch | If | For | While


LANE = Expr("lane", (), INT64)


def gathered(expr: Expr) -> Expr:
    """For a rewrite in which reads have become loads: a nest's `gather` as one load."""
    if expr.op != "gather":
        return expr
    base, distance = expr.args
    memory: Memory = base.payload
    return memory[base.args[0] + distance]


def new_index() -> Expr:
    return Expr("index", (), INT64, object())  # The payload keeps a rewrite from taking two for one.


def argument(name: str) -> Expr:
    return Expr("argument", (), INT64, name)


class Listing:
    """A tree as text that determines its machine code. It is both what people read and the cache's key."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        #: In the order of their codes in the error word, which start at 1.
        self.failures: dict[Failure, int] = {}
        self._names: dict[object, str] = {}
        self._numbers = itertools.count()
        self._last_body: Sequence[Statement] = ()
        self.text = "\n".join(self._block(statements, ""))

    def _block(self, statements: Sequence[Statement], indent: str) -> Iterator[str]:
        outer = len(self._names)
        for statement in statements:
            yield from self._statement(statement, indent)
        while len(self._names) > outer:
            self._names.popitem()

    def _statement(self, statement: Statement, indent: str) -> Iterator[str]:
        names = self._names
        match statement:
            case Let(value):
                yield from self._define(indent, value)
            case Assign(variable, value):
                yield from self._define(indent, value)
                declaration = "" if variable in names else f": {variable.dtype} x {variable.lanes}"
                names.setdefault(variable, f"v{next(self._numbers)}")
                yield f"{indent}{names[variable]}{declaration} = {names[value]}"
            case Store(memory, index, value, streams):
                yield from self._define(indent, index, value, *_present(memory.offset), *_present(streams))
                manner = "" if streams is None else f", streaming if {names[streams]}"
                yield f"{indent}{self._place(memory, index)} = {names[value]}{manner}"
            case Prefetch(memory, index):
                yield from self._define(indent, index, *_present(memory.offset))
                yield f"{indent}prefetch {self._place(memory, index)}"
            case If(condition, body):
                yield from self._define(indent, condition)
                yield f"{indent}if {names[condition]}:"
                yield from self._block(body, indent + "  ")
            case While(condition, body, work):
                yield from self._define(indent, work)
                yield f"{indent}repeat, at {names[work]} a step:"
                yield from self._block([If(condition, body)], indent + "  ")
            case For(index, start, stop, body, step, lanes, is_masked):
                yield from self._define(indent, start, stop)
                names.setdefault(index, f"i{next(self._numbers)}")
                pace = f" by {step}" * (step > 1) + f" in {lanes} lanes" * (lanes > 1) + ", masked" * is_masked
                yield f"{indent}for {names[index]} from {names[start]} to {names[stop]}{pace}:"
                yield from [f"{indent}  as above"] if body is self._last_body else self._block(body, indent + "  ")
                self._last_body = body

    def _place(self, memory: Memory, index: Expr) -> str:
        offset = "" if memory.offset is None else f" + {self._names[memory.offset]}"
        array = f"local{-memory.array} of {memory.length}" if memory.length else f"array{memory.array}"
        return f"{memory.dtype}({array}{offset})[{self._names[index]}]"

    def _define(self, indent: str, *roots: Expr) -> Iterator[str]:
        names = self._names
        for expr in postorder(
            roots, lambda e: (*e.args, *_present(e.payload.offset)) if e.op == "load" else e.args, names
        ):
            if expr.op == "literal":
                names[expr] = f"{expr.dtype}({literal_value(expr)!r})"
            elif expr.op == "parameter":
                names[expr] = f"{expr.dtype}(p{expr.payload})"
            elif expr.op == "argument":
                names[expr] = expr.payload
            else:
                names[expr] = f"t{next(self._numbers)}"
                yield f"{indent}{names[expr]}: {expr.dtype} = {self._operation(expr)}"

    def _operation(self, expr: Expr) -> str:
        if expr.op == "load":
            return self._place(expr.payload, expr.args[0])
        if expr.op == "variable":
            return self._names[expr.payload]
        operands = [self._names[arg] for arg in expr.args]
        if expr.op == "call":
            return f"{expr.payload.__name__}({', '.join(operands)})"
        if isinstance(expr.payload, Failure):
            operands.append(str(self.failures.setdefault(expr.payload, len(self.failures) + 1)))
        elif expr.payload is not None:
            operands.append(str(expr.payload))
        return f"{expr.op} {', '.join(operands)}"


def _present(expr: Expr | None) -> tuple[Expr, ...]:
    return () if expr is None else (expr,)
