"""Arguments that share memory. If one is written to, all are traced as windows on one array that spans them."""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import path_view, step
from fusedflow._frontend.ops.indexing import WINDOW
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._ir.spec import Array, Shape, element_strides
from fusedflow._jit.executable import is_regular
from fusedflow.errors import TraceError


class OverlapError(TraceError):
    """A written argument shares memory with another."""


class Window(NamedTuple):
    #: The places of the argument, and of the array that spans it, among the call's run-time values.
    place: int
    base: int
    #: In elements. None if it is that very array.
    offset: int | None = None
    shape: Shape = ()
    strides: Shape = ()
    layout: Layout = Layout.UNKNOWN
    is_writable: bool = True

    def on(self, base: Tensor) -> Tensor:
        if self.offset is None:
            return base
        path = (step(WINDOW, offset=self.offset, shape=self.shape, strides=self.strides),)
        return path_view(base, path, self.layout, self.is_writable)


def overlaps(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a._cell is b._cell
    if hasattr(a, "bounds") and hasattr(b, "bounds"):  # Arrays on a GPU.
        (start, stop), (other_start, other_stop) = a.bounds(), b.bounds()
        return bool(a.size and b.size and start < other_stop and other_start < stop)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def _groups(leaves: Sequence[Any]) -> list[list[int]]:
    def may_overlap(a: Any, b: Any) -> bool:
        return np.may_share_memory(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else overlaps(a, b)

    groups: list[list[int]] = []
    for place, leaf in enumerate(leaves):
        joined = [group for group in groups if any(may_overlap(leaf, leaves[other]) for other in group)]
        groups = [*(group for group in groups if group not in joined), [*(at for g in joined for at in g), place]]
    return [group for group in groups if len(group) > 1]


def add_bases(leaves: list[Any]) -> tuple[Window, ...]:
    """Appends an array for each group of leaves that may overlap."""
    windows: list[Window] = []
    for group in _groups(leaves):
        members = [leaves[place] for place in group]
        if all(member is members[0] for member in members):
            windows += [Window(place, len(leaves)) for place in group]
            leaves.append(members[0])
            continue
        base = _spanning(members)
        for place, member in zip(group, members, strict=True):
            offset = (member.ctypes.data - base.ctypes.data) // base.itemsize
            geometry = offset, member.shape, element_strides(member), Layout.of(member), member.flags.writeable
            windows.append(Window(place, len(leaves), *geometry))
        leaves.append(base)
    return tuple(windows)


def _spanning(members: Sequence[Any]) -> Array:
    first = members[0]
    if not all(
        isinstance(x, np.ndarray)
        and is_regular(x)
        and x.dtype == first.dtype
        and not (x.ctypes.data - first.ctypes.data) % x.itemsize
        for x in members
    ):
        what = "views of one Tensor, on a GPU, or of different dtypes"
        raise TraceError(located(f"the function writes to arguments that overlap, and are {what}. Pass a copy of one"))
    lows, highs = zip(*map(byte_bounds, members), strict=True)
    interface = {
        "version": 3,
        "shape": ((max(highs) - min(lows)) // first.itemsize,),
        "typestr": first.dtype.str,
        "data": (min(lows), not any(member.flags.writeable for member in members)),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, members=members))
