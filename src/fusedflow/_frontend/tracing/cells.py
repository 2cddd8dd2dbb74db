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
from fusedflow._frontend.tracing.trace import Trace, current_trace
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

    def mark_may_alias(self, other: Cell) -> None:
        self.may_alias = other.may_alias = WeakSet([self]) if self.may_alias is None else self.may_alias
        self.may_alias.add(other)

    def rebind(self, contents: Contents) -> None:
        for alias in self.may_alias or ():
            if alias is not self:
                if alias.trace is None:  # An eager tensor outlives the error, so refuse the write and keep it valid.
                    raise _ambiguous_write(user_location())
                alias.invalidated_at = user_location()
        self.contents = contents
        self.version += 1

    def check_readable(self) -> None:
        if self.invalidated_at:
            raise _ambiguous_write(self.invalidated_at)
        trace = self.trace
        if trace is None or (trace.is_open and (current_trace() or trace).root is trace.root):
            return
        # A constant, such as a cached table, may outlive the trace that it was made in.
        constant = trace.known_value(self.contents) if isinstance(self.contents, Value) and not trace.is_open else None
        if constant is None:
            advice = "Return it from the function rather than storing it"
            raise TraceError(located(f"a traced value was used outside its function. {advice}"))
        self.contents, self.trace = constant, None
        self.version += 1


def _ambiguous_write(write: Location) -> TraceError:
    message = (
        "this write may or may not reach another array that is still in use: whether a reshaped array, or the like, "
        "shares memory with its source depends on NumPy's layout. Take a .copy() first"
    )
    return TraceError(located(message, write))
