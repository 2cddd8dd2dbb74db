"""Batching: each op of a graph is replaced by its batch rule.

The batch axis is always the leading one. A lane is one index along that axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located, user_location
from fusedflow._frontend.numpy.common import broadcasted
from fusedflow._frontend.ops.rules import Cotangent, all_batched, batch_size
from fusedflow._frontend.tracing.tape import TapeEntry
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor, contents_of, exact_snapshot
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.forward import apply_jvp_rule
from fusedflow._frontend.transforms.reverse import apply_vjp_rule, instantiate_zeros, one_or_tuple, zeros_like
from fusedflow._ir.graph import Node
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Elementwise, Op
from fusedflow._ir.spec import Array, Spec
from fusedflow.errors import DTypeError, ShapeError


class BatchedTensor(NamedTuple):
    """A tensor and its batch axis: 0, or None if the tensor is unbatched and so the same in every lane."""

    tensor: Tensor
    axis: int | None

    @property
    def spec(self) -> Spec:
        return Spec(self.tensor.shape if self.axis is None else self.tensor.shape[1:], self.tensor.dtype)

    def with_batch_axis(self, size: int) -> Tensor:
        return broadcasted(self.tensor, (size, *self.spec.shape))


def vmap_flat(
    function: Callable[..., Sequence[Any]], operands: Sequence[BatchedTensor], subject: str
) -> list[BatchedTensor]:
    """Vectorizes a function from tensors to a flat list of tensors, and applies it to `operands`."""
    graph, captured = trace_body(function, [operand.spec for operand in operands], subject)
    return inline(graph, [*operands, *(BatchedTensor(tensor, None) for tensor in captured)], batched_node)


def _with_leading_axis(y: Tensor, axis: int | None) -> BatchedTensor:
    if axis is None or axis == 0:
        return BatchedTensor(y, axis)
    return BatchedTensor(np.moveaxis(y, axis, 0), 0)  # type: ignore[type-var]


def batched_node(node: Node, operands: Sequence[BatchedTensor]) -> list[BatchedTensor]:
    """Applies the node's batch rule and validates its results. An op without a rule is broadcast or looped."""
    op, inputs, axes = node.op, [exact_snapshot(x.tensor) for x in operands], [x.axis for x in operands]
    if all(axis is None for axis in axes):
        return [BatchedTensor(result, None) for result in apply_multiple(op, *inputs, **node.attrs)]
    if op.batch is None:
        if isinstance(op.kind, Elementwise):
            return [BatchedTensor(result, 0) for result in apply_multiple(op, *all_batched(inputs, axes), **node.attrs)]
        return [
            BatchedTensor(result, 0) for result in apply_multiple(looped_op(op, tuple(axes)), *inputs, **node.attrs)
        ]

    size = batch_size(inputs, axes)
    returned = op.batch(tuple(inputs), tuple(axes), **node.attrs)
    if type(returned) not in (tuple, list) or len(returned) != 2:
        raise DTypeError(located(f"the batch rule of {op.name} must return a pair: (result, axis)", node.location))
    given, where = returned
    results = given if type(given) in (tuple, list) else [given]
    places = where if type(where) in (tuple, list) else [where] * len(results)
    found = [_with_leading_axis(as_tensor(y), axis) for y, axis in zip(results, places, strict=True)]
    if [y.spec for y in found] != list(node.specs) or any(y.axis == 0 and y.tensor.shape[:1] != (size,) for y in found):
        gave, due = (", ".join(map(str, specs)) for specs in ([y.tensor._spec for y in found], node.specs))
        message = f"the batch rule of {op.name} gave {gave}, with the batch axis first, for a batch of {size} of {due}"
        raise ShapeError(located(message, node.location))
    return found


@functools.lru_cache(maxsize=256)
def looped_op(op: Op, axes: tuple[int | None, ...]) -> Op:
    """The fallback batch rule: an op that runs `op` once for each lane. Its derivatives are those of `op`, batched."""

    def lane_of(items: Sequence[Any], lane: Callable[[Any], Any]) -> list[Any]:
        return [item if axis is None else lane(item) for item, axis in zip(items, axes, strict=True)]

    def result(*specs: Spec, **attrs: Any) -> tuple[Spec, ...]:
        found = op.result(*lane_of(specs, lambda spec: Spec(spec.shape[1:], spec.dtype)), **attrs)
        size = specs[axes.index(0)].shape[0]
        return tuple(Spec((size, *spec.shape), spec.dtype) for spec in ([found] if isinstance(found, Spec) else found))

    def run(*arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        outputs = tuple(np.empty(*spec) for spec in result(*(Spec(a.shape, a.dtype) for a in arrays), **attrs))
        for lane in range(len(arrays[axes.index(0)])):
            operands = lane_of(arrays, lambda array, lane=lane: array[lane, ...])  # type: ignore[misc]
            for output, values in zip(outputs, evaluate(op, operands, attrs), strict=True):
                output[lane] = values
        return outputs

    def batch_rule(
        rule: Any, seeds: Sequence[BatchedTensor], results: Any, operands: Any, active: Any, attrs: Any
    ) -> Any:
        def one_lane(*tensors: Tensor) -> Any:
            known = list(map(contents_of, tensors[len(seeds) :]))
            step = TapeEntry(op, known[len(results) :], attrs, known[: len(results)], user_location(), active)
            return rule(step, tensors[: len(seeds)], tensors[len(seeds) :])

        lanes = [*seeds, *(BatchedTensor(y, 0) for y in results), *map(BatchedTensor, operands, axes)]
        return [y.with_batch_axis(len(results[0])) for y in vmap_flat(one_lane, lanes, f"the gradient of {op.name}")]

    def pullback(incoming: Any, results: Any, operands: Any, active: Any, /, **attrs: Any) -> Any:
        def rule(step: TapeEntry, seeds: Any, known: Any) -> Any:
            pairs = zip(apply_vjp_rule(step, list(map(Cotangent, seeds))), known[len(results) :], strict=True)
            return [instantiate_zeros(g, x) for g, x in pairs]

        seeds = [BatchedTensor(instantiate_zeros(g, y), 0) for g, y in zip(incoming, results, strict=True)]
        return batch_rule(rule, seeds, results, operands, active, attrs)

    def jvp(tangents: Any, y: Any, /, *operands: Tensor, **attrs: Any) -> Any:
        results = y if isinstance(y, tuple) else (y,)

        def rule(step: TapeEntry, seeds: Any, known: Any) -> Any:
            found = apply_jvp_rule(step, [t if t.dtype.kind in "fc" else None for t in seeds])
            return [zeros_like(y) if t is None else t for t, y in zip(found, known, strict=False)]

        return one_or_tuple(batch_rule(rule, list(map(BatchedTensor, tangents, axes)), results, operands, (), attrs))

    has_gradient = op.gradient or op.pullback
    rules: dict[str, Any] = {"pullback": pullback if has_gradient else None, "jvp": jvp}
    return Op(op.name, run, result, effectful=op.effectful, needs_caller=op.needs_caller, **rules)
