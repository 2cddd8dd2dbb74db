"""The storage behind a Tensor: a mutable cell that holds an immutable value.

Writes are functionalized: a write builds a new value and rebinds the cell. A view shares its base's cell, so it sees
the new value.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias
from weakref import WeakSet

from fusedflow._base.locations import Location, located, user_location
from fusedflow._frontend.tracing.predicates import MOVE, Predicate
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.trace import Loan, Trace, current_trace
from fusedflow._ir.graph import Value
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array
from fusedflow.errors import TraceError

#: A tensor's value: an array in eager code, or a graph value in a trace.
Contents: TypeAlias = Array | Value
#: A chain of view ops, each with the items of its attributes.
Path: TypeAlias = tuple[tuple[Op, tuple[tuple[str, Any], ...]], ...]


class Contiguity(IntEnum):
    """What is known about the strides that NumPy would have used. It decides whether `reshape` returns a view."""

    UNKNOWN = 0
    ORDERED = 1  # Strides decrease from the first axis to the last.
    DENSE = 2  # C-contiguous.

    @staticmethod
    def of(array: Array) -> Contiguity:
        if array.flags.c_contiguous:
            return Contiguity.DENSE
        strides = [abs(stride) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1 and stride]
        return Contiguity.ORDERED if strides == sorted(strides, reverse=True) else Contiguity.UNKNOWN


@dataclass(eq=False, slots=True, weakref_slot=True)
class Cell:
    """The storage that a tensor shares with its views."""

    contents: Contents
    #: The trace that `contents` belongs to; None for an eager tensor.
    trace: Trace | None
    #: Incremented whenever `contents` is replaced, so that views can tell when they are stale.
    version: int = 0
    #: The cells that NumPy might or might not have put in the same memory. That matters only once one is written to.
    may_alias: WeakSet[Cell] | None = None
    #: The line that wrote to a possible alias. After that write, reading this cell is an error.
    invalidated_at: Location | None = None
    is_written: bool = False
    #: The predicate that it was made under. A write under any other keeps the old contents where that does not hold.
    predicate: Predicate | None = None
    #: If it is a copy that stands for whichever of several arrays a variable holds: their cells. And the reverse.
    origins: frozenset[Cell] = frozenset()
    stand_ins: WeakSet[Cell] | None = None

    def family(self) -> frozenset[Cell]:
        """The cells whose memory this may be in the plain function, itself included."""
        aliases = frozenset(self.may_alias or [self])
        return aliases.union(*(alias.origins for alias in aliases))

    def stand_for(self, origins: frozenset[Cell]) -> None:
        self.origins |= origins
        for origin in origins:
            origin.stand_ins = origin.stand_ins or WeakSet()
            origin.stand_ins.add(self)

    def lend_to(self, trace: Trace | None) -> None:
        """Makes it a parameter of the innermost native loop between its own trace and `trace`, if there is one."""
        loop = None
        while trace is not None and trace is not self.trace:
            loop, trace = loop or (None if trace.borrowed is None else trace), trace.parent
        if trace is not None and loop is not None and loop.borrowed is not None and isinstance(self.contents, Value):
            parameter = loop.parameter(self.contents.spec)
            loop.borrowed[self] = Loan(parameter, self.contents, trace, self.is_written, self.predicate)
            self.contents, self.trace, self.predicate = parameter, loop, None
            self.version += 1

    def take_back(self, loan: Loan) -> Value:
        """Puts it back as it was before a loop's body was traced. Gives the contents that the body left in it."""
        last = self.contents
        _, self.contents, self.trace, self.is_written, self.predicate = loan
        self.version += 1
        assert isinstance(last, Value)
        return last

    def replace(self, contents: Contents) -> None:
        """Swaps its contents for an equal value. That is no write."""
        self.contents = contents
        self.version += 1

    def mark_may_alias(self, other: Cell) -> None:
        self.may_alias = other.may_alias = WeakSet([self]) if self.may_alias is None else self.may_alias
        self.may_alias.add(other)

    def rebind(self, contents: Contents) -> None:
        for alias in self.may_alias or ():
            if alias is not self:
                if alias.trace is None:  # An eager tensor outlives the error, so refuse the write and keep it valid.
                    raise _ambiguous_write(user_location())
                alias.invalidated_at = user_location()
        if self.origins or self.stand_ins or self.may_alias:
            related = (family := self.family()).union(*(cell.stand_ins or () for cell in family))
            for other in related.union(*(cell.may_alias or () for cell in related)) - {self}:
                other.invalidated_at = user_location()
        if self.trace and self.trace.predicate not in (None, self.predicate):
            operands: Any = contents, self.contents
            contents = Value(self.trace.record(MOVE, operands, {}))
            for tape in tapes_of(self.trace):
                tape.record(MOVE, operands, {}, [contents])
        self.contents, self.is_written = contents, True
        self.version += 1

    def check_valid(self) -> None:
        if self.invalidated_at:
            raise _ambiguous_write(self.invalidated_at)

    def check_readable(self) -> None:
        self.check_valid()
        trace = self.trace
        if trace is None or (trace.is_open and (current_trace() or trace).root is trace.root):
            return
        # A constant, such as a cached table, may outlive the trace that it was made in.
        constant = trace.known_value(self.contents) if isinstance(self.contents, Value) and not trace.is_open else None
        if constant is None:
            advice = "Return it from the function rather than storing it"
            raise TraceError(located(f"a traced value was used outside its function. {advice}"))
        self.contents, self.trace, self.is_written = constant, None, True
        self.version += 1


def _ambiguous_write(write: Location) -> TraceError:
    message = (
        "this write may or may not reach another array that is still in use: whether they share memory "
        "depends on NumPy's layout, or on the path that the data takes. Take a .copy() first"
    )
    return TraceError(located(message, write))
