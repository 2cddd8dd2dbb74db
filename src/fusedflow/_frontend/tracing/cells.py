"""What a Tensor stands on: a cell holding an immutable value, seen through a chain of views.

A write never changes a value. It builds a new one and rebinds the cell, which every view then sees.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakSet

from fusedflow._base.locations import Location, located, user_location
from fusedflow._frontend.tracing.trace import Trace, current_trace
from fusedflow._ir.graph import Value
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array
from fusedflow.errors import TraceError

if TYPE_CHECKING:
    from fusedflow._frontend.tracing.tensor import Tensor

Contents: TypeAlias = Array | Value
#: A chain of views: each one's op, and the items of its attributes.
Path: TypeAlias = tuple[tuple[Op, tuple[tuple[str, Any], ...]], ...]


class Layout(IntEnum):
    """What is known of the memory that NumPy would have used. It decides whether `reshape` gives a view."""

    UNKNOWN = 0
    ORDERED = 1  # Strides fall from the first axis to the last.
    DENSE = 2  # C-contiguous.

    @staticmethod
    def of(array: Array) -> Layout:
        if array.flags.c_contiguous:
            return Layout.DENSE
        strides = [abs(stride) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1 and stride]
        return Layout.ORDERED if strides == sorted(strides, reverse=True) else Layout.UNKNOWN


@dataclass(eq=False, slots=True, weakref_slot=True)
class Cell:
    contents: Contents
    #: The trace that `contents` belongs to; None for an eager tensor.
    trace: Trace | None
    version: int = 0
    #: Cells that may or may not share memory with this one in NumPy. Either reading is right until one is written.
    may_alias: WeakSet[Cell] | None = None
    #: Where a twin was written. From then on this cell's contents are in doubt.
    invalidated_at: Location | None = None

    def entangle(self, twin: Cell) -> None:
        self.may_alias = twin.may_alias = WeakSet([self]) if self.may_alias is None else self.may_alias
        self.may_alias.add(twin)

    def rebind(self, contents: Contents) -> None:
        for twin in self.may_alias or ():
            if twin is not self:
                if twin.trace is None:  # An eager tensor outlives the mistake, so it must not be spoilt.
                    raise _doubt(user_location())
                twin.invalidated_at = user_location()
        self.contents = contents
        self.version += 1

    def check_readable(self) -> None:
        if self.invalidated_at:
            raise _doubt(self.invalidated_at)
        trace = self.trace
        if trace is None or (trace.is_open and (current_trace() or trace).root is trace.root):
            return
        # A constant, such as a cached table, may outlive the trace that it was made in.
        constant = trace.known_value(self.contents) if isinstance(self.contents, Value) and not trace.is_open else None
        if constant is None:
            way_out = "Return it from the function rather than storing it"
            raise TraceError(located(f"a traced value was used outside its function. {way_out}"))
        self.contents, self.trace = constant, None
        self.version += 1


def _doubt(write: Location) -> TraceError:
    message = (
        "this write may or may not reach another array that is still in use: whether a reshaped array, or the like, "
        "shares memory with its source depends on NumPy's layout. Take a .copy() first"
    )
    return TraceError(located(message, write))


class Patch(NamedTuple):
    """A write to a tensor: `op(tensor, new, *indices, path=path)`. With no op, `new` replaces it whole."""

    new: Tensor
    op: Op | None = None
    path: Path = ()
    indices: tuple[Tensor, ...] = ()


@dataclass(eq=False, slots=True)
class Link:
    """How a view is made from its parent."""

    parent: Tensor
    read: Callable[[Tensor], Tensor]
    #: `write(parent, patch)` turns a write to the view into one to the parent. None for a read-only view.
    write: Callable[[Tensor, Patch], Patch] | None
    #: The view's elements as of the cell's `version`.
    contents: Contents
    version: int
