"""Batching a graph: each op is replaced by its batch rule. The batch axis is always kept in front."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located, user_location
from fusedflow._frontend.numpy.common import stretched
from fusedflow._frontend.ops.rules import Cotangent, all_batched, batch_size
from fusedflow._frontend.tracing.tape import Step
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor, contents_of, own_cell
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.forward import push
from fusedflow._frontend.transforms.reverse import in_full, one_or_tuple, pull, zeros_like
from fusedflow._ir.graph import Node
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Elementwise, Op
from fusedflow._ir.spec import Array, Spec
from fusedflow.errors import DTypeError, ShapeError


class Lanes(NamedTuple):
    """A tensor with a batch axis in front, or with `axis` None one that is the same in every lane."""

    tensor: Tensor
    axis: int | None

    @property
    def spec(self) -> Spec:
        return Spec(self.tensor.shape if self.axis is None else self.tensor.shape[1:], self.tensor.dtype)

    def in_full(self, size: int) -> Tensor:
        return stretched(self.tensor, (size, *self.spec.shape))


def map_lanes(function: Callable[..., Sequence[Any]], operands: Sequence[Lanes], subject: str) -> list[Lanes]:
    """Applies a function from tensors to a flat list of them in every lane."""
    graph, captured = trace_body(function, [operand.spec for operand in operands], subject)
    return inline(graph, [*operands, *(Lanes(tensor, None) for tensor in captured)], batched_node)


def batched_node(node: Node, operands: Sequence[Lanes]) -> list[Lanes]:
    op, inputs, axes = node.op, [own_cell(x.tensor) for x in operands], [x.axis for x in operands]
    if all(axis is None for axis in axes):
        return [Lanes(result, None) for result in apply_multiple(op, *inputs, **node.attrs)]
    if op.batch is None:
        if isinstance(op.kind, Elementwise):
            return [Lanes(result, 0) for result in apply_multiple(op, *all_batched(inputs, axes), **node.attrs)]
        return [Lanes(result, 0) for result in apply_multiple(looped(op, tuple(axes)), *inputs, **node.attrs)]

    size = batch_size(inputs, axes)
    returned = op.batch(tuple(inputs), tuple(axes), **node.attrs)
    if type(returned) not in (tuple, list) or len(returned) != 2:
        raise DTypeError(located(f"the batch rule of {op.name} must return a pair: (result, axis)", node.location))
    given, where = returned
    results = given if type(given) in (tuple, list) else [given]
    places = where if type(where) in (tuple, list) else [where] * len(results)
    pairs = zip(map(as_tensor, results), places, strict=True)
    found = [Lanes(y, axis) if axis in (0, None) else Lanes(np.moveaxis(y, axis, 0), 0) for y, axis in pairs]  # type: ignore[type-var]
    if [y.spec for y in found] != list(node.specs) or any(y.axis == 0 and y.tensor.shape[:1] != (size,) for y in found):
        gave, due = (", ".join(map(str, specs)) for specs in ([y.tensor._spec for y in found], node.specs))
        message = f"the batch rule of {op.name} gave {gave}, with the batch axis first, for a batch of {size} of {due}"
        raise ShapeError(located(message, node.location))
    return found


@functools.lru_cache(maxsize=256)
def looped(op: Op, axes: tuple[int | None, ...]) -> Op:
    """`op` once for each lane, as one node. Its derivatives are those of `op`, batched."""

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

    def in_lanes(rule: Any, seeds: Sequence[Lanes], results: Any, operands: Any, active: Any, attrs: Any) -> Any:
        def one_lane(*tensors: Tensor) -> Any:
            known = list(map(contents_of, tensors[len(seeds) :]))
            step = Step(op, known[len(results) :], attrs, known[: len(results)], user_location(), active)
            return rule(step, tensors[: len(seeds)], tensors[len(seeds) :])

        lanes = [*seeds, *(Lanes(y, 0) for y in results), *map(Lanes, operands, axes)]
        return [y.in_full(len(results[0])) for y in map_lanes(one_lane, lanes, f"the gradient of {op.name}")]

    def pullback(incoming: Any, results: Any, operands: Any, active: Any, /, **attrs: Any) -> Any:
        def rule(step: Step, seeds: Any, known: Any) -> Any:
            pairs = zip(pull(step, list(map(Cotangent, seeds))), known[len(results) :], strict=True)
            return [in_full(g, x) for g, x in pairs]

        seeds = [Lanes(in_full(g, y), 0) for g, y in zip(incoming, results, strict=True)]
        return in_lanes(rule, seeds, results, operands, active, attrs)

    def jvp(tangents: Any, y: Any, /, *operands: Tensor, **attrs: Any) -> Any:
        results = y if isinstance(y, tuple) else (y,)

        def rule(step: Step, seeds: Any, known: Any) -> Any:
            found = push(step, [t if t.dtype.kind in "fc" else None for t in seeds])
            return [zeros_like(y) if t is None else t for t, y in zip(found, known, strict=False)]

        return one_or_tuple(in_lanes(rule, list(map(Lanes, tangents, axes)), results, operands, (), attrs))

    has_gradient = op.gradient or op.pullback
    rules: dict[str, Any] = {"pullback": pullback if has_gradient else None, "jvp": jvp}
    return Op(op.name, run, result, effectful=op.effectful, needs_caller=op.needs_caller, **rules)
