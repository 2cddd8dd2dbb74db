"""The `scan` op. Its operands are carries, sequences and loop invariants, and its results are carries and sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusedflow._frontend.control.bodies import (
    as_pure_function,
    batch_graph,
    compress,
    dense_cotangents,
    dependence_fixpoint,
    flat_jvp,
    flat_vjp,
    nonzero_tangents,
    or_zeros,
    record,
    run,
    split,
    uncompress,
)
from fusedflow._frontend.control.cond_op import branch
from fusedflow._frontend.control.while_op import WHILE, repeat
from fusedflow._frontend.numpy import common
from fusedflow._frontend.ops.elementwise import ADD
from fusedflow._frontend.ops.indexing import ADD_AT, GATHER, UPDATE
from fusedflow._frontend.ops.rules import Axes, Cotangent, batch_size, lower_to_function
from fusedflow._frontend.ops.shaping import EMBED, RESHAPE, SLICE, TRANSPOSE
from fusedflow._frontend.tracing.cells import Path
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.transforms.batching import BatchedTensor
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.reverse import tensor_of, zeros_like
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array, Spec
from fusedflow._ir.structural import IDENTITY, UNSET, uniform_constant

# A gradient accumulator of up to this size is updated densely.
_FEW_ELEMENTS = 16
_COUNTED = replace(WHILE, name="scan")


@dataclass(frozen=True)
class ScanParams:
    """The static parameters of a scan: its numbers of carries and sequences, its length and its direction."""

    carries: int
    sequences: int
    length: int
    reverse: bool

    def parts(self, operands: Sequence[Any]) -> list[list[Any]]:
        """Splits operands into carries, sequences and loop invariants."""
        return split(operands, self.carries, self.sequences)


def element_spec(sequence: Tensor) -> Spec:
    return Spec(sequence.shape[1:], sequence.dtype)


def scan_over(
    step: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]],
    carries: Sequence[Tensor],
    xs: Sequence[Tensor],
    length: int,
    reverse: bool,
) -> list[Tensor]:
    """Records a scan. `step(carries, elements)` returns the new carries, followed by one element of each result."""
    specs = [*(carry._spec for carry in carries), *map(element_spec, xs)]
    body, captured = trace_body(lambda *given: step(*split(given, len(carries))), specs, "a loop")
    return record(
        SCAN, [*carries, *xs, *captured], body=body, params=ScanParams(len(carries), len(xs), length, reverse)
    )


def _result(*specs: Spec, body: DataflowGraph, params: ScanParams) -> tuple[Spec, ...]:
    elements = (value.spec for value in body.outputs[params.carries :])
    return *specs[: params.carries], *(Spec((params.length, *spec.shape), spec.dtype) for spec in elements)


def _evaluate(*arrays: Array, body: DataflowGraph, params: ScanParams) -> tuple[Array, ...]:
    carries, xs, invariants = params.parts(arrays)
    ys = [np.empty((params.length, *value.spec.shape), value.spec.dtype) for value in body.outputs[params.carries :]]
    for at in range(params.length)[:: -1 if params.reverse else 1]:
        carries, elements = split(run(body, *carries, *(x[at, ...] for x in xs), *invariants), params.carries)
        for y, element in zip(ys, elements, strict=True):
            y[at] = element
    return *carries, *ys


def _as_loop(node: Node) -> list[Value]:
    """Lowers `scan` to a counted loop that gathers its inputs and updates its results."""
    body, params = node.attrs["body"], node.attrs["params"]

    def loop(*operands: Tensor) -> list[Tensor]:
        start, xs, invariants = params.parts(operands)

        def step(_flag: Tensor, at: Tensor, *state: Tensor) -> list[Tensor]:
            carries, ys = split(state, params.carries)
            results = inline(body, [*carries, *(apply(GATHER, x, at) for x in xs), *invariants])
            carries, elements = split(results, params.carries)
            ys = [apply(UPDATE, y, element, at, path=()) for y, element in zip(ys, elements, strict=True)]
            at = at - 1 if params.reverse else at + 1
            return [at >= 0 if params.reverse else at < params.length, at, *carries, *ys]

        counting = map(as_tensor, (True, params.length - 1 if params.reverse else 0))
        ys = [apply(UNSET, spec=spec) for spec in node.specs[params.carries :]]
        return repeat(step, [*counting, *start, *ys], _COUNTED, steps=params.length, is_counted=True)[2:]

    return lower_to_function(node, loop)


def _accumulate(total: Tensor, term: Tensor | None) -> Tensor:
    """Adds `term` to a gradient accumulator, as sparse updates where possible.

    Otherwise the gradient of a single element would cost a pass over the whole array on every iteration.
    """
    if term is None:
        return total
    if total.size <= _FEW_ELEMENTS:
        return total + term
    #: Each pending term, with the view of `total` that it is added to.
    pending: list[tuple[Tensor, Path]] = [(term, ())]
    while pending:
        term, path = pending.pop()
        node = traced_value(term).node
        op, parts = node.op, list(map(tensor_of, node.inputs))
        if op is ADD_AT and not node.attrs["path"] and uniform_constant(node.inputs[0]) == 0:
            total = apply(ADD_AT, total, *parts[1:], path=path)
        elif op is ADD or op is IDENTITY or (op is RESHAPE and parts[0].shape == term.shape):
            pending += [(part, path) for part in reversed(parts)]
        elif op is TRANSPOSE:
            axes = tuple(map(node.attrs["axes"].index, range(term.ndim)))
            pending.append((parts[0], (*path, common.path_step(TRANSPOSE, axes=axes))))
        elif op is EMBED:
            pairs = zip(parts, node.attrs["regions"], strict=True)
            pending += [(part, (*path, common.path_step(SLICE, region=region))) for part, region in pairs][::-1]
        else:
            total = apply(ADD_AT, total, term, path=path) if path else total + term
    return total


def _pullback(
    incoming: Sequence[Cotangent | None],
    _results: Sequence[Tensor],
    operands: Sequence[Tensor],
    active: Sequence[bool],
    *,
    body: DataflowGraph,
    params: ScanParams,
) -> list[Any]:
    """Recomputes the scan to save each iteration's carries, and then scans over them in the opposite direction."""
    function, count = as_pure_function(body), params.carries
    start, xs, invariants = params.parts(operands)
    history = scan_over(
        lambda carries, elements: [*function(*carries, *elements, *invariants)[:count], *carries],
        start,
        xs,
        params.length,
        params.reverse,
    )[count:]
    active, reached = dependence_fixpoint(body, active, count, by_derivatives=True)
    in_carries, in_xs, in_invariants = params.parts(active)
    of_carries, of_ys = split(
        dense_cotangents([g if on else None for g, on in zip(incoming, reached, strict=True)]), count
    )
    has_seed = [g is not None for g in of_ys]

    def step(state: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        cotangents, totals = split(state, sum(in_carries))
        carries, x, seeds = params.parts(elements)
        given = [*uncompress(cotangents, in_carries), *uncompress(seeds, has_seed)]
        found = flat_vjp(function, [*carries, *x, *invariants], active, given)
        earlier, of_x, terms = split(found, sum(in_carries), sum(in_xs))
        return [*or_zeros(earlier, cotangents), *map(_accumulate, totals, terms), *or_zeros(of_x, compress(x, in_xs))]

    last = [*compress(or_zeros(of_carries, start), in_carries), *map(zeros_like, compress(invariants, in_invariants))]
    found = scan_over(step, last, [*history, *xs, *compress(of_ys, has_seed)], params.length, not params.reverse)  # type: ignore[list-item]
    of_start, of_invariants, of_xs = split(found, sum(in_carries), sum(in_invariants))
    return uncompress([*of_start, *of_xs, *of_invariants], active)


def _jvp(tangents: Sequence[Tensor], _y: Any, *operands: Tensor, body: DataflowGraph, params: ScanParams) -> list[Any]:
    function, count = as_pure_function(body), params.carries
    active, reached = dependence_fixpoint(body, nonzero_tangents(tangents), count, by_derivatives=True)
    (start, xs, invariants), flags = params.parts(operands), params.parts(active)
    of_start, of_xs, of_invariants = map(compress, params.parts(tangents), flags)

    def step(state: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        (carries, of_carries), (x, of_x) = split(state, count), split(elements, len(xs))
        given = uncompress([*of_carries, *of_x, *of_invariants], active)
        results, found = flat_jvp(function, [*carries, *x, *invariants], given)
        return [*results[:count], *compress(found, reached)]

    return uncompress(
        scan_over(step, [*start, *of_start], [*xs, *of_xs], params.length, params.reverse)[count:], reached
    )


def _batch(
    inputs: Sequence[Tensor], axes: Axes, *, body: DataflowGraph, params: ScanParams
) -> tuple[list[Tensor], list[Any]]:
    count, size = params.carries, batch_size(inputs, axes)
    is_batched, reached = dependence_fixpoint(body, [axis == 0 for axis in axes], count, by_derivatives=False)
    start, xs, invariants = params.parts(list(map(BatchedTensor, inputs, axes)))

    def widened(lanes: Sequence[BatchedTensor]) -> list[Tensor]:
        return [x.with_batch_axis(size) if on else x.tensor for x, on in zip(lanes, reached, strict=False)]

    def step(carries: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        return widened(batch_graph(body, [*carries, *elements, *(x.tensor for x in invariants)], is_batched))

    by_step = [x.tensor if x.axis is None else x.tensor.swapaxes(0, 1) for x in xs]
    results = scan_over(step, widened(start), by_step, params.length, params.reverse)
    return results, [int(place >= count) if on else None for place, on in enumerate(reached)]


SCAN: Op = Op("scan", _evaluate, _result, simplify=_as_loop, pullback=_pullback, jvp=_jvp, batch=_batch)


@dataclass(frozen=True)
class BoundedPullback:
    """Reverse mode for `while_loop`, as a scan of `max_steps` iterations that do nothing once the loop has ended."""

    max_steps: int

    def __call__(
        self,
        incoming: Sequence[Cotangent | None],
        _results: Sequence[Tensor],
        operands: Sequence[Tensor],
        active: Sequence[bool],
        *,
        body: DataflowGraph,
        **_: Any,
    ) -> list[Any]:
        function = as_pure_function(body)

        def as_scan(*given: Tensor) -> list[Tensor]:
            start, invariants = split(given, len(body.outputs))

            def step(carries: list[Tensor], _elements: list[Tensor]) -> list[Tensor]:
                return branch(carries[0], lambda: function(*carries, *invariants), lambda: carries)

            return scan_over(step, start, [], self.max_steps, reverse=False)

        return uncompress(flat_vjp(as_scan, operands, active, dense_cotangents(incoming)), active)
