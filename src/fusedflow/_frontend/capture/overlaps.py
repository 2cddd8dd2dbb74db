"""Assignments such as `m[i] = m[:, j]`, between two lines of one array that have different strides.

NumPy copies those with no temporary, so it may read an element that it has just overwritten. If the assignment leaves
its source as it was, that cannot matter. Otherwise a check fails, and NumPy gives its own result.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import Ragged
from fusedflow._frontend.capture.shadows import shadow_of
from fusedflow._frontend.capture.sources import is_in_traced_body
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.cells import Cell, Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, Traced, traced_value
from fusedflow._ir.op import Gather
from fusedflow._ir.properties import alias_chain
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import view_base


class SourceOverwrittenError(RuntimeError):
    """Only NumPy can tell what such an assignment leaves."""


def _cell_of(array: Any) -> Cell | None:
    tensor = array.base if type(array) is Ragged else array
    return tensor._cell if type(tensor) is Traced else None


def _model(view: Tensor, base: Array | None = None) -> Array:
    """The same view of `base`. By default that is bytes in C order, and an index that is computed starts at zero."""
    value, chain = traced_value(view), []
    while value != view._cell.contents:
        chain.append(value.node)
        value = value.node.inputs[0]
    model = np.empty(value.spec.shape, np.int8) if base is None else base
    for node in reversed(chain):
        if isinstance(node.op.kind, Gather):
            starts: Any = (0 if base is None else open_trace().known_value(x) for x in node.inputs[1:])
            lengths = (view_base(x).spec.size for x in node.inputs[1:])
            window = (slice(start, start + length) for start, length in zip(map(int, starts), lengths, strict=True))
            index: tuple[Any, ...] = (*window, ...)
            model = model[index].reshape(node.specs[0].shape)
        else:
            model = np.asarray(node.op.evaluate(model, **node.attrs))
    return model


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
    (line := _model(target, positions))[...] = _model(source, positions)
    return whole.flatten()[line.copy()]


def _stride(line: Any) -> int:
    if type(line) is not Ragged:
        return _model(line).strides[-1]
    strides = _model(line.materialize()).strides
    return sum(index.step * stride for index, stride in zip(line.indices, strides, strict=True) if index.axis == -1)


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
