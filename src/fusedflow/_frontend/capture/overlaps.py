"""Assignments such as `m[i] = m[:, j]`, between two lines of one array that have different strides.

NumPy copies those with no temporary, so it may read an element that it has just overwritten. If the assignment leaves
its source as it was, that cannot matter. Otherwise a check fails, and NumPy gives its own result.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusedflow._base.sizes import computed
from fusedflow._base.spans import span
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import Ragged
from fusedflow._frontend.capture.shadows import shadow_of
from fusedflow._frontend.capture.sources import is_in_traced_body
from fusedflow._frontend.numpy.common import path_step
from fusedflow._frontend.ops import regions
from fusedflow._frontend.ops.shaping import RESHAPE, SLICE
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.cells import Cell, Contiguity, Path
from fusedflow._frontend.tracing.tensor import Tensor, Traced, traced_value
from fusedflow._ir.op import Gather
from fusedflow._ir.properties import alias_chain
from fusedflow._ir.spec import Array, Shape
from fusedflow._ir.structural import view_base


class SourceOverwrittenError(RuntimeError):
    """Only NumPy can tell what such an assignment leaves."""


def _cell_of(array: Any) -> Cell | None:
    tensor = array.base if type(array) is Ragged else array
    return tensor._cell if type(tensor) is Traced else None


def _path_to(view: Tensor, is_by_value: bool = False) -> tuple[Shape, Path]:
    """Its base's shape, and the views that lead from that. A computed index starts at zero, unless it is known."""
    value = traced_value(view)
    path: Path = ()
    while value != view._cell.contents:
        node, value = value.node, value.node.inputs[0]
        if isinstance(node.op.kind, Gather):
            starts: Any = (open_trace().known_value(x) if is_by_value else 0 for x in node.inputs[1:])
            lengths = (view_base(x).spec.size for x in node.inputs[1:])
            window = [span(start, start + length) for start, length in zip(map(int, starts), lengths, strict=True)]
            region = *window, *regions.whole(value.spec.shape[len(window) :])
            path = path_step(SLICE, region=region), path_step(RESHAPE, shape=node.specs[0].shape), *path
        else:
            path = path_step(node.op, **node.attrs), *path
    return value.spec.shape, path


def _viewed(base: Array, path: Path) -> Array:
    for op, attrs in path:
        base = np.asarray(op.evaluate(base, **dict(attrs)))
    return base


def _as_numpy_copies(capture: Capture, target: Tensor, source: Tensor) -> Any:
    """What NumPy leaves in the target. It makes the assignment on an array of positions that is laid out alike."""
    whole = target
    while whole._link:
        whole = whole._link.parent
    # An argument that is differentiated is a copy in the graph, which knows nothing of its layout.
    *_, oldest = alias_chain(traced_value(whole))
    given = (capture.prologue[x.operand] for x in capture.inputs.all if x.operand and x.parameter == oldest)
    layout = next(x for x in (*given, shadow_of(capture, whole), np.empty(whole.shape)) if x is not None)
    positions = np.flip(np.empty_like(layout, np.int64), tuple(np.flatnonzero(np.less(layout.strides, 0))))
    positions[...] = np.arange(whole.size).reshape(whole.shape)
    line, values = (_viewed(positions, _path_to(view, is_by_value=True)[1]) for view in (target, source))
    line[...] = values
    return whole.flatten()[line.copy()]


def _stride_in_c_order(shape: Shape, path: Path, axis: int) -> int:
    return _viewed(np.empty(shape, np.int8), path).strides[axis]


def _stride(line: Any) -> int:
    view = line.materialize() if type(line) is Ragged else line
    stride: Callable[[int], int] = functools.partial(computed, _stride_in_c_order, *_path_to(view))
    if type(line) is not Ragged:
        return stride(-1)
    return sum(index.step * stride(axis) for axis, index in enumerate(line.indices) if index.axis == -1)


def _is_compaction(owner: Any, index: Any) -> bool:
    """Whether the target is the start of a dense vector, so that NumPy reads each element before it is overwritten."""
    is_prefix = type(index) is slice and index.start is index.step is None
    return is_prefix and type(owner) is Traced and owner._link is None and owner._layout is Contiguity.DENSE


@contextlib.contextmanager
def checking_overlap(capture: Capture, owner: Any, index: Any, value: Any) -> Iterator[Any]:
    """Goes round `owner[index] = value`, and yields what to assign."""
    call, cell, before = capture.call, _cell_of(owner), None
    is_numpys = capture.can_rerun or (capture.policy.has_inputs and not is_in_traced_body())
    if is_numpys and cell and cell is _cell_of(value) and value.ndim and not _is_compaction(owner, index):
        target = call(operator.getitem, owner, index)
        if _cell_of(target) is cell and target.ndim == 1 and abs(_stride(target)) != abs(_stride(value)):
            if capture.policy.is_by_value:
                value = _as_numpy_copies(capture, target, value)
            else:
                before = call(np.copy, value)
    yield value
    if before is not None:
        were_nan = call(np.logical_and, call(np.isnan, before), call(np.isnan, value))
        is_intact = call(np.all, call(np.logical_or, call(np.equal, before, value), were_nan))
        always_check(is_intact, SourceOverwrittenError, "an assignment overwrites its own source")
