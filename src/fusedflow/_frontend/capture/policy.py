"""What a capture may assume, and what becomes of code that it does not understand."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fusedflow._frontend.capture.inputs import Window
from fusedflow._ir.graph import Node


class Mode(enum.Enum):
    #: What cannot be captured will run as Python.
    SPLIT = enum.auto()
    #: What cannot be captured is an error.
    STRICT = enum.auto()
    #: A transform needs one graph, so a loop that cannot be native unrolls, however long it is.
    WHOLE = enum.auto()


@dataclass(frozen=True)
class Policy:
    mode: Mode
    #: The names of the function's parameters. With None, every array counts as an argument.
    arguments: frozenset[str] | None = None
    #: The kinds of dtype of the inputs whose values Python may look at, if they are likely to be settings. It costs a
    #: guard on those values.
    reveals: str = ""
    #: If false, arrays are copied into the trace, which is then not run by a region.
    has_inputs: bool = True
    #: Whether unknown functions are really called. The capture then serves one call, and is never repeated.
    runs_unknown_calls: bool = False
    #: Whether Python may look at every input, so that only the path which this call takes is captured.
    is_by_value: bool = False
    #: Whether the code keeps being captured again, so that it may not depend on a number that changes.
    is_churning: bool = False
    #: Whether sizes may be symbolic, if formulas are being recorded.
    varies_sizes: bool = True
    windows: Mapping[int, Window] = field(default_factory=dict)
    #: Whether loops and branches may become native. If not, loops unroll, and a branch on data ends the capture.
    has_control_flow: bool = False
    #: Whether they will be fast, as they are only when compiled for this machine's CPU.
    has_native_loops: bool = False
    #: The labels of the numbers that are treated as data, in branches and in calls of NumPy, rather than guarded.
    open_numbers: frozenset[str] = frozenset()
    #: Whether the caller captures again and repeats the call after a `ListFullError`.
    grows_lists: bool = False
    #: Whether a loop node is expected to be faster than Python's own loop.
    is_worthwhile: Callable[[Node], bool] = lambda _: True
