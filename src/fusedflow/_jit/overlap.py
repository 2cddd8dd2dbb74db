"""Arrays that share memory. If one is written to, all are traced as windows on one array that spans them."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusedflow._frontend.capture.inputs import Window, is_regular
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._ir.spec import Array


def _may_overlap(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a._cell is b._cell
    if hasattr(a, "bounds") and hasattr(b, "bounds"):  # Arrays on a GPU.
        (start, stop), (other_start, other_stop) = a.bounds(), b.bounds()
        return bool(a.size and b.size and start < other_stop and other_start < stop)
    return False


def _overlaps(a: Any, b: Any) -> bool:
    return a is b or (_may_overlap(a, b) and (not isinstance(a, np.ndarray) or np.shares_memory(a, b)))


def are_apart(written: int, *arrays: Any) -> bool:
    """Whether each of the first few arrays shares memory with no other."""
    owners = set()
    for array in arrays:
        base: Any = array.base if type(array) is np.ndarray else False
        if base is not None and (type(base) is not np.ndarray or base.base is not None):
            break
        owners.add(id(array if base is None else base))
    if len(owners) == len(arrays):
        return True
    return not any(_overlaps(arrays[at], other) for at in range(written) for other in arrays[at + 1 :])


def overlaps_itself(array: Array) -> bool:
    """Whether two elements may lie in one place, as in a broadcast or a sliding window."""
    extent = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < extent and array.size:
            return True
        extent += stride * max(size - 1, 0)
    return False


def windows_for(written: Sequence[Any], others: Sequence[Any]) -> dict[int, Window]:
    """Gives a window, by identity, for each array that may overlap a written one. Gives none if that is impossible."""
    groups: list[list[Any]] = []
    for array in (*written, *others):
        is_joined = [any(_may_overlap(array, member) for member in group) for group in groups]
        joined = [member for group, flag in zip(groups, is_joined, strict=True) if flag for member in group]
        groups = [*(group for group, flag in zip(groups, is_joined, strict=True) if not flag), [*joined, array]]
    windows: dict[int, Window] = {}
    for group in groups:
        if len(group) > 1 and any(member is array for member in group for array in written):
            if not _can_be_spanned(group):
                return {}
            span = spanning(*group)
            windows |= {
                id(x): Window(span, at // span.itemsize) for x, at in zip(group, offsets(span, *group), strict=True)
            }
    return windows


def _can_be_spanned(members: Sequence[Any]) -> bool:
    first = members[0]
    return all(
        isinstance(x, np.ndarray)
        and is_regular(x)
        and x.dtype == first.dtype
        and not (x.ctypes.data - first.ctypes.data) % x.itemsize
        for x in members
    )


def offsets(span: Array, *members: Array) -> list[int]:
    """Gives the distance in bytes from the start of the span to each member."""
    return [member.ctypes.data - span.ctypes.data for member in members]


def spanning(*members: Array) -> Array:
    lows, highs = zip(*map(byte_bounds, members), strict=True)
    interface = {
        "version": 3,
        "shape": ((max(highs) - min(lows)) // members[0].itemsize,),
        "typestr": members[0].dtype.str,
        "data": (min(lows), not any(member.flags.writeable for member in members)),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, members=members))
