"""The batch rule of loops, which runs all lanes in step. See `lanes.py` for the other way to map a loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusedflow._frontend.control.bodies import Carries, is_speculatable, repeat, unset
from fusedflow._frontend.ops.indexing import GATHER
from fusedflow._frontend.ops.rules import Axes, batch_size
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, traced_value
from fusedflow._frontend.transforms.batching import BatchedTensor, batched_node, looped_op
from fusedflow._frontend.transforms.bodies import inline
from fusedflow._ir.dataflow import Flow, reached_inputs
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.op import Op
from fusedflow._ir.properties import has_side_effects
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import UNSET


def _where(mask: Any, if_true: Tensor, if_false: Tensor) -> Any:
    if traced_value(if_false).node.op is UNSET:
        return if_true
    return np.where(mask.reshape(len(mask), *[1] * (if_true.ndim - 1)), if_true, if_false)


def batch_loop(op: Op, inputs: Sequence[Tensor], axes: Axes, *, body: DataflowGraph, **attrs: Any) -> Any:
    count, size, attrs = len(body.outputs), batch_size(inputs, axes), attrs | {"supersedes": False}
    is_batched = reached_inputs(body, [axis == 0 for axis in axes], Flow.VALUES)
    if is_batched[0] and has_side_effects(body):  # Each lane's effects must happen only on that lane's own trips.
        return apply_multiple(looped_op(replace(op, effectful=True), tuple(axes)), *inputs, body=body, **attrs), 0

    def widened(x: BatchedTensor) -> Tensor:
        is_unset = x.axis is None and traced_value(x.tensor).node.op is UNSET
        return unset(Spec((size, *x.spec.shape), x.spec.dtype)) if is_unset else x.with_batch_axis(size)

    def as_carries(lanes: Sequence[BatchedTensor]) -> Carries:
        return {at: widened(lanes[at]) if is_batched[at] else lanes[at].tensor for at in range(count)}

    def operands_of(carries: Carries) -> list[Tensor]:
        return [*(carries[place] for place in range(count)), *inputs[count:]]

    def trip(operands: Sequence[Tensor]) -> Carries:
        lanes = [BatchedTensor(x, 0 if on else None) for x, on in zip(operands, is_batched, strict=True)]
        return as_carries(inline(body, lanes, batched_node))

    def masked_trip(carries: Carries) -> Carries:
        operands, mask = operands_of(carries), carries[0]
        if size and not is_speculatable(body):  # Idle lanes repeat the first busy one, so they fail only if it does.
            first, pairs = mask.argmax(), zip(operands, is_batched, strict=True)
            operands = [_where(mask, x, apply(GATHER, x, first)) if on else x for x, on in pairs]
        new = {place: _where(mask, y, carries[place]) for place, y in trip(operands).items()}
        new[0] = new[0] & mask
        return new | {"any": new[0].any()}

    start = as_carries(list(map(BatchedTensor, inputs, axes)))
    if not is_batched[0]:
        last = repeat(op, lambda carries: trip(operands_of(carries)), start, **attrs)
    elif not attrs["repeats"] and is_speculatable(body):
        last = masked_trip(start)
    else:
        last = repeat(op, masked_trip, {"any": start[0].any(), **start}, **attrs)
    return [last[place] for place in range(count)], [0 if on else None for on in is_batched[:count]]
