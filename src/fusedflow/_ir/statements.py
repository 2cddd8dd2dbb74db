"""The loop IR: a tree of statements over scalar expressions. Each back end schedules a kernel into one.

An expression is evaluated where a statement first uses it, and keeps that value until the enclosing block ends.
Beside the scalar primitives it may hold:

- `argument` (a name) and `parameter` (a slot of the parameter block), which are fixed for a call;
- `index`, the counter of a `For`, and `lane`, which counts the lanes of a vector;
- `load` (from a `Memory`, at any computed index) and `variable` (the present value of a `Local`);
- `half` (0 or 1), the lower or upper lanes of a vector.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusedflow._ir.scalar.expr import INT64, Expr
from fusedflow._ir.spec import DType


@dataclass(slots=True, eq=False)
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


@dataclass(slots=True, eq=False)
class Local:
    dtype: DType
    lanes: int = 1

    @property
    def value(self) -> Expr:
        return Expr("variable", (), self.dtype, self)


@dataclass(slots=True)
class Let:
    """Evaluates an expression here, rather than in the loop that uses it."""

    value: Expr


@dataclass(slots=True)
class Assign:
    """The first assignment declares the variable. Carries and accumulators are variables."""

    variable: Local
    value: Expr


@dataclass(slots=True)
class Store:
    memory: Memory
    index: Expr
    value: Expr
    #: Where this is true, the value goes round the cache.
    streams: Expr | None = None


@dataclass(slots=True)
class Interleave:
    """Stores its values at `index` and the places that follow."""

    memory: Memory
    index: Expr
    values: Sequence[Expr]
    streams: Expr | None = None


@dataclass(slots=True)
class AtomicAdd:
    memory: Memory
    index: Expr
    value: Expr


@dataclass(slots=True)
class Barrier:
    """The threads of a GPU's block wait for one another."""


@dataclass(slots=True)
class Prefetch:
    """A hint that these elements will be wanted. They need not exist."""

    memory: Memory
    index: Expr


@dataclass(slots=True)
class Sweep:
    """Prefetches `share` elements for each lane, starting at `cursor`, and moves the cursor past them."""

    memory: Memory
    cursor: Local
    share: float


@dataclass(slots=True)
class If:
    condition: Expr
    body: Sequence[Statement]


@dataclass(slots=True)
class For:
    """With several `lanes`, that many iterations run side by side, and what depends on `index` is a vector.

    Only a loop that `is_masked` may end with a part of a vector.
    """

    index: Expr
    start: Expr
    stop: Expr
    body: Sequence[Statement]
    step: int | Expr = 1
    lanes: int = 1
    is_masked: bool = False
    #: Less than one vector is left for it.
    is_remainder: bool = False


@dataclass(slots=True)
class While:
    """It also ends once a requirement has failed. It can be interrupted, after every so much `work`."""

    condition: Expr
    body: Sequence[Statement]
    work: Expr


Statement: TypeAlias = Let | Assign | Store | Interleave | AtomicAdd | Barrier | Prefetch | Sweep | If | For | While
Block = list[Statement]


LANE = Expr("lane", (), INT64)


def new_index() -> Expr:
    return Expr("index", (), INT64, object())  # The payload keeps a rewrite from taking two for one.


def argument(name: str) -> Expr:
    return Expr("argument", (), INT64, name)


def operands_of(expr: Expr) -> Sequence[Expr]:
    """Returns the expressions that must be evaluated before `expr`, which for a load include its memory's offset."""
    return (*expr.args, expr.payload.offset) if expr.op == "load" and expr.payload.offset is not None else expr.args


def gathered(expr: Expr) -> Expr:
    """For a rewrite in which reads have become loads: a nest's `gather` as one load."""
    if expr.op != "gather":
        return expr
    base, distance = expr.args
    memory: Memory = base.payload
    return memory[base.args[0] + distance]
