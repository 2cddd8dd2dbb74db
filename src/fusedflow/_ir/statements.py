"""The loop IR: a tree of statements over scalar expressions. Each back end schedules a kernel into one.

An expression is evaluated where a statement first uses it, and keeps that value until the enclosing block ends.
Besides the scalar primitives, it may contain:

- `argument` (a name) and `parameter` (a slot of the parameter block), which are fixed for a call;
- `index`, the counter of a `For`, and `lane`, the number of each lane of a vector;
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
    """A typed pointer, at a byte offset into one of the caller's arrays. Scratch memory is such an array too.

    If `length` is set, it is instead a local array, which may be kept in registers. Its `array` is then negative.
    """

    dtype: DType
    array: int
    offset: Expr | None = None
    length: int = 0

    def __getitem__(self, index: Expr) -> Expr:
        return Expr("load", (index,), self.dtype, self)


@dataclass(slots=True, eq=False)
class Local:
    """A mutable local variable, which holds a scalar or a vector."""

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
    """Assigns to a local, such as a carry or an accumulator. The first assignment declares it in the current block."""

    variable: Local
    value: Expr


@dataclass(slots=True)
class Store:
    memory: Memory
    index: Expr
    value: Expr
    #: If this is true at run time, use a non-temporal store, which bypasses the cache.
    streams: Expr | None = None


@dataclass(slots=True)
class InterleavedStore:
    """Stores its values at `index`, `index + 1` and so on. In a vector loop, that interleaves their lanes."""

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
    """Synchronizes the threads of a GPU block, as `__syncthreads` does."""


@dataclass(slots=True)
class Prefetch:
    """Hints that these elements will soon be read. The address need not be valid."""

    memory: Memory
    index: Expr


@dataclass(slots=True)
class PrefetchAhead:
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
    """A counted loop. With several `lanes` it is vectorized, and whatever depends on `index` is a vector.

    The trip count must be a multiple of `lanes`, unless the loop `is_masked`.
    """

    index: Expr
    start: Expr
    stop: Expr
    body: Sequence[Statement]
    step: int | Expr = 1
    lanes: int = 1
    is_masked: bool = False
    #: If true, less than one whole vector is left, so the body runs at most once.
    is_remainder: bool = False


@dataclass(slots=True)
class While:
    """Runs `body` until `condition` is false or a `require` has failed.

    `work` estimates the cost of one iteration, which determines how often the loop checks for interrupts.
    """

    condition: Expr
    body: Sequence[Statement]
    work: Expr


Statement: TypeAlias = (
    Let | Assign | Store | InterleavedStore | AtomicAdd | Barrier | Prefetch | PrefetchAhead | If | For | While
)
Block = list[Statement]


LANE = Expr("lane", (), INT64)


def new_index() -> Expr:
    return Expr("index", (), INT64, object())  # The payload keeps `Rewriter` from merging two indices.


def argument(name: str) -> Expr:
    return Expr("argument", (), INT64, name)


def operands_of(expr: Expr) -> Sequence[Expr]:
    """Returns the expressions that must be evaluated before `expr`, which for a load include its memory's offset."""
    return (*expr.args, expr.payload.offset) if expr.op == "load" and expr.payload.offset is not None else expr.args


def lower_gather(expr: Expr) -> Expr:
    """Turns a nest's `gather` into a single load. Its `read` operand must already have been rewritten to a load."""
    if expr.op != "gather":
        return expr
    base, distance = expr.args
    memory: Memory = base.payload
    return memory[base.args[0] + distance]
