"""The loop IR: a tree of statements over scalar expressions. Each back end schedules a kernel into one.

An expression is evaluated where a statement first uses it, and keeps that value until the enclosing block ends.
Besides the scalar primitives, it may contain:

- `argument` (a name) and `parameter` (a slot of the parameter block), which are fixed for a call;
- `index`, the counter of a `For`, and `lane`, the number of each lane of a vector;
- `load` (from a `Memory`, at any computed index) and `variable` (the present value of a `Local`);
- `half` (0 or 1), the lower or upper lanes of a vector;
- `undefined`, the value of a variable that is assigned to before it is used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusedflow._base.locations import Location
from fusedflow._ir.scalar.expr import INT64, Expr, Failure
from fusedflow._ir.spec import DType


@dataclass(slots=True, eq=False)
class Memory:
    """A typed pointer, at a byte offset into one of the caller's arrays. Scratch memory is such an array too."""

    dtype: DType
    array: int
    offset: Expr | None = None
    #: If it is not zero, a store here changes no memory of another class.
    alias_class: int = 0

    def __getitem__(self, index: Expr) -> Expr:
        return Expr("load", (index,), self.dtype, self)


@dataclass(slots=True, eq=False)
class Local:
    """A mutable local variable, which holds a scalar or a vector."""

    dtype: DType
    lanes: int = 1
    location: Location | None = None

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
    #: Marks the first assignment, for the analyses of native loops.
    declares: bool = False


@dataclass(slots=True)
class Store:
    memory: Memory
    index: Expr
    value: Expr
    #: If this is true at run time, use a non-temporal store, which bypasses the cache.
    streams: Expr | None = None
    location: Location | None = None
    #: If true, the value is added to the element. Several lanes of a vector may add to the same one.
    adds: bool = False


@dataclass(slots=True)
class InterleavedStore:
    """Stores its values at `index`, `index + 1` and so on. In a vector loop, that interleaves their lanes."""

    memory: Memory
    index: Expr
    values: Sequence[Expr]
    streams: Expr | None = None


@dataclass(slots=True)
class Transpose:
    """Copies a block from its rows to its columns, or back. Each starts at one of these indices, and is contiguous."""

    table: Memory
    rows: Sequence[Expr]
    scratch: Memory
    columns: Sequence[Expr]
    is_inward: bool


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
    """In a vector loop, the body runs for the lanes in which the condition holds. The same goes for an inner loop."""

    condition: Expr
    body: Sequence[Statement]


@dataclass(slots=True, eq=False)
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
    most_trips: int | None = None
    #: If true, it is a fallback that is not expected to run, and is left serial.
    is_cold: bool = False
    #: Whether its iterations can run in any order, if the pass that made it has settled that.
    is_independent: bool | None = None
    #: The line of the user's loop, if it is one.
    location: Location | None = None


@dataclass(slots=True, eq=False)
class While:
    condition: Expr
    body: Sequence[Statement]
    location: Location | None = None


@dataclass(slots=True)
class Check:
    """Ends the kernel at once with `failure`, unless the condition holds."""

    condition: Expr
    failure: Failure


@dataclass(slots=True)
class Allocate:
    """Declares memory for `size` elements, which lasts until the block ends. Scheduling finds it a place in scratch."""

    memory: Memory
    size: int


@dataclass(slots=True)
class Poll:
    """Counts work. After enough of it, ends the kernel if Ctrl-C has been pressed or another thread has failed."""

    work: Expr


@dataclass(slots=True)
class Fork:
    """Runs that many chunks of this same kernel on all threads, and waits for them."""

    chunks: Expr


@dataclass(slots=True)
class CallOutlined:
    """Runs an outlined nest on a tile. `address` is a parameter, and the function's own parameters follow it."""

    address: Expr
    tile: Expr


#: A memory is passed as its address, and a tuple as the address of that many 64-bit words.
Passed: TypeAlias = "Expr | Memory | tuple[Passed, ...]"


@dataclass(slots=True)
class Invoke:
    """Calls a C function, which may write to the memories that it is passed. See the op kind `Call`."""

    function: Expr
    arguments: tuple[Passed, ...]
    failure: Failure | None
    is_ordered: bool
    work: int
    location: Location | None = None

    def passed(self) -> list[Expr | Memory]:
        def flat(item: Passed) -> list[Expr | Memory]:
            return [leaf for part in item for leaf in flat(part)] if isinstance(item, tuple) else [item]

        return flat((self.function, self.arguments))


def map_passed(function: Callable[[Any], Any], item: Any) -> Any:
    return tuple(map_passed(function, part) for part in item) if isinstance(item, tuple) else function(item)


Statement: TypeAlias = (
    Let | Assign | Store | InterleavedStore | AtomicAdd | Barrier | Prefetch | PrefetchAhead | If | For | While
) | (Check | Allocate | Poll | Fork | Invoke | Transpose | CallOutlined)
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
