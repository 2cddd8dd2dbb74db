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
from fusedflow._frontend.tracing.cells import Cell, Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, Traced, traced_value
from fusedflow._ir.op import Gather
from fusedflow._ir.spec import Array


def _cell_of(array: Any) -> Cell | None:
    tensor = array.base if type(array) is Ragged else array
    return tensor._cell if type(tensor) is Traced else None


def _model(view: Tensor) -> Array:
    """The same view of an array of bytes in C order. An index that is computed is taken to start at zero."""
    value, chain = traced_value(view), []
    while value != view._cell.contents:
        chain.append(value.node)
        value = value.node.inputs[0]
    model = np.empty(value.spec.shape, np.int8)
    for node in reversed(chain):
        if isinstance(node.op.kind, Gather):
            model = model[(*[slice(None) if x.spec.shape else 0 for x in node.inputs[1:]], ...)]
        else:
            model = np.asarray(node.op.evaluate(model, **node.attrs))
    return model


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
def checking_overlap(capture: Capture, owner: Any, index: Any, value: Any) -> Iterator[None]:
    """Goes round `owner[index] = value`."""
    call, cell, before = capture.call, _cell_of(owner), None
    if capture.can_rerun and cell and cell is _cell_of(value) and value.ndim and not _is_compaction(owner, index):
        target = call(operator.getitem, owner, index)
        if _cell_of(target) is cell and target.ndim == 1 and abs(_stride(target)) != abs(_stride(value)):
            before = call(np.copy, value)
    yield
    if before is not None:
        were_nan = call(np.logical_and, call(np.isnan, before), call(np.isnan, value))
        is_intact = call(np.all, call(np.logical_or, call(np.equal, before, value), were_nan))
        always_check(is_intact, RuntimeError, "an assignment overwrites its own source")
