"""What a Tensor stands on: a cell holding an immutable value, seen through a chain of views.

A write never changes a value. It builds a new one and rebinds the cell, which every view then sees.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, TypeAlias

from fusedflow.errors import TraceError
from fusedflow.ir.graph import Value
from fusedflow.ir.spec import Array
from fusedflow.locations import located
from fusedflow.tracing.trace import Trace

if TYPE_CHECKING:
    from fusedflow.tracing.tensor import Tensor

Contents: TypeAlias = Array | Value

RESHAPE_HAZARD = (
    "whether this reshaped array shares memory with its source depends on NumPy's memory layout, "
    "so a write to either cannot be followed. Reshape a .copy() instead"
)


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


@dataclass(eq=False, slots=True)
class Cell:
    contents: Contents
    #: The trace that `contents` belongs to; None for an eager tensor.
    trace: Trace | None
    version: int = 0


@dataclass(eq=False, slots=True)
class Link:
    """How a view is made from its parent."""

    parent: Tensor
    read: Callable[[Tensor], Tensor]
    #: `write(parent, new)` is the parent with the view's elements replaced. None for a read-only view.
    write: Callable[[Tensor, Tensor], Tensor] | None
    #: The view's elements as of the cell's `version`.
    contents: Contents
    version: int
    #: NumPy might have made a copy here. Either reading is right until something is written.
    doubtful: bool = False


def require_open(trace: Trace | None, running: Trace | None) -> None:
    if trace is not None and not (trace.is_open and running in (None, trace)):
        raise TraceError(
            located("a traced value was used outside its function. Return it from the function rather than storing it")
        )
