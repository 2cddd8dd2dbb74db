"""The op of `scan`. Its operands are carries, sequences and invariants; its results carries and sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusedflow._frontend.control.bodies import (
    as_pure_function,
    chosen,
    dense_cotangents,
    dependence_fixpoint,
    expansion,
    in_lanes,
    nonzero_tangents,
    or_zeros,
    pulled_back,
    pushed_forward,
    record,
    run,
    scattered,
    split,
)
from fusedflow._frontend.control.branching import branch
from fusedflow._frontend.control.repeating import WHILE, repeat
from fusedflow._frontend.numpy.common import step as view_step
from fusedflow._frontend.ops.elementwise import ADD
from fusedflow._frontend.ops.indexing import ADD_AT, GATHER, UPDATE
from fusedflow._frontend.ops.rules import Axes, batch_size
from fusedflow._frontend.ops.shaping import EMBED, RESHAPE, SLICE, TRANSPOSE
from fusedflow._frontend.tracing.cells import Path
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.transforms.batching import Lanes
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.reverse import tensor_of, zeros_like
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array, Spec
from fusedflow._ir.structural import IDENTITY, UNSET, uniform_constant

_FEW_ELEMENTS = 16
_COUNTED = replace(WHILE, name="scan")


@dataclass(frozen=True)
class ScanParams:
    """How many of the operands are carries and sequences, and the way along those."""

    carries: int
    sequences: int
    length: int
    reverse: bool

    def parts(self, operands: Sequence[Any]) -> list[list[Any]]:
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
    """`step(carries, elements)` gives the new carries and then the elements of the results."""
    specs = [*(carry._spec for carry in carries), *map(element_spec, xs)]
    body, captured = trace_body(lambda *given: step(*split(given, len(carries))), specs, "a loop")
    return record(
        SCAN, [*carries, *xs, *captured], body=body, course=ScanParams(len(carries), len(xs), length, reverse)
    )


def _result(*specs: Spec, body: DataflowGraph, course: ScanParams) -> tuple[Spec, ...]:
    elements = (value.spec for value in body.outputs[course.carries :])
    return *specs[: course.carries], *(Spec((course.length, *spec.shape), spec.dtype) for spec in elements)


def _evaluate(*arrays: Array, body: DataflowGraph, course: ScanParams) -> tuple[Array, ...]:
    carries, xs, invariants = course.parts(arrays)
    ys = [np.empty((course.length, *value.spec.shape), value.spec.dtype) for value in body.outputs[course.carries :]]
    for at in range(course.length)[:: -1 if course.reverse else 1]:
        carries, elements = split(run(body, *carries, *(x[at, ...] for x in xs), *invariants), course.carries)
        for y, element in zip(ys, elements, strict=True):
            y[at] = element
    return *carries, *ys


def _as_loop(node: Node) -> list[Value]:
    body, course = node.attrs["body"], node.attrs["course"]

    def loop(*operands: Tensor) -> list[Tensor]:
        start, xs, invariants = course.parts(operands)

        def step(_flag: Tensor, at: Tensor, *state: Tensor) -> list[Tensor]:
            carries, ys = split(state, course.carries)
            results = inline(body, [*carries, *(apply(GATHER, x, at) for x in xs), *invariants])
            carries, elements = split(results, course.carries)
            ys = [apply(UPDATE, y, element, at, path=()) for y, element in zip(ys, elements, strict=True)]
            at = at - 1 if course.reverse else at + 1
            return [at >= 0 if course.reverse else at < course.length, at, *carries, *ys]

        counting = map(as_tensor, (True, course.length - 1 if course.reverse else 0))
        ys = [apply(UNSET, spec=spec) for spec in node.specs[course.carries :]]
        return repeat(step, [*counting, *start, *ys], _COUNTED, steps=course.length)[2:]

    return expansion(node, loop)


def _plus(total: Tensor, term: Tensor | None) -> Tensor:
    """The gradient of one element must not cost each step a whole pass, so `term` is taken apart into its updates."""
    if term is None:
        return total
    if total.size <= _FEW_ELEMENTS:
        return total + term
    #: Each term, with the view of `total` that it is added to.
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
            pending.append((parts[0], (*path, view_step(TRANSPOSE, axes=axes))))
        elif op is EMBED:
            pairs = zip(parts, node.attrs["regions"], strict=True)
            pending += [(part, (*path, view_step(SLICE, region=region))) for part, region in pairs][::-1]
        else:
            total = apply(ADD_AT, total, term, path=path) if path else total + term
    return total


def _pullback(
    incoming: Any, _results: Any, operands: Any, active: Any, *, body: DataflowGraph, course: ScanParams
) -> list[Any]:
    """Runs forwards again, keeping each step's carries, and then backwards over them."""
    function, count = as_pure_function(body), course.carries
    start, xs, invariants = course.parts(operands)
    history = scan_over(
        lambda carries, elements: [*function(*carries, *elements, *invariants)[:count], *carries],
        start,
        xs,
        course.length,
        course.reverse,
    )[count:]
    active, reached = dependence_fixpoint(body, active, count, by_derivatives=True)
    in_carries, in_xs, in_invariants = course.parts(active)
    of_carries, of_ys = split(
        dense_cotangents([g if on else None for g, on in zip(incoming, reached, strict=True)]), count
    )
    has_seed = [g is not None for g in of_ys]

    def step(state: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        cotangents, totals = split(state, sum(in_carries))
        carries, x, seeds = course.parts(elements)
        given = [*scattered(cotangents, in_carries), *scattered(seeds, has_seed)]
        found = pulled_back(function, [*carries, *x, *invariants], active, given)
        earlier, of_x, terms = split(found, sum(in_carries), sum(in_xs))
        return [*or_zeros(earlier, cotangents), *map(_plus, totals, terms), *or_zeros(of_x, chosen(x, in_xs))]

    last = [*chosen(or_zeros(of_carries, start), in_carries), *map(zeros_like, chosen(invariants, in_invariants))]
    found = scan_over(step, last, [*history, *xs, *chosen(of_ys, has_seed)], course.length, not course.reverse)  # type: ignore[list-item]
    of_start, of_invariants, of_xs = split(found, sum(in_carries), sum(in_invariants))
    return scattered([*of_start, *of_xs, *of_invariants], active)


def _jvp(tangents: Sequence[Tensor], _y: Any, *operands: Tensor, body: DataflowGraph, course: ScanParams) -> list[Any]:
    function, count = as_pure_function(body), course.carries
    active, reached = dependence_fixpoint(body, nonzero_tangents(tangents), count, by_derivatives=True)
    (start, xs, invariants), flags = course.parts(operands), course.parts(active)
    of_start, of_xs, of_invariants = map(chosen, course.parts(tangents), flags)

    def step(state: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        (carries, of_carries), (x, of_x) = split(state, count), split(elements, len(xs))
        given = scattered([*of_carries, *of_x, *of_invariants], active)
        results, found = pushed_forward(function, [*carries, *x, *invariants], given)
        return [*results[:count], *chosen(found, reached)]

    return scattered(
        scan_over(step, [*start, *of_start], [*xs, *of_xs], course.length, course.reverse)[count:], reached
    )


def _batch(
    inputs: Sequence[Tensor], axes: Axes, *, body: DataflowGraph, course: ScanParams
) -> tuple[list[Tensor], list[Any]]:
    count, size = course.carries, batch_size(inputs, axes)
    is_batched, reached = dependence_fixpoint(body, [axis == 0 for axis in axes], count, by_derivatives=False)
    start, xs, invariants = course.parts(list(map(Lanes, inputs, axes)))

    def widened(lanes: Sequence[Lanes]) -> list[Tensor]:
        return [x.in_full(size) if on else x.tensor for x, on in zip(lanes, reached, strict=False)]

    def step(carries: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        return widened(in_lanes(body, [*carries, *elements, *(x.tensor for x in invariants)], is_batched))

    by_step = [x.tensor if x.axis is None else x.tensor.swapaxes(0, 1) for x in xs]
    results = scan_over(step, widened(start), by_step, course.length, course.reverse)
    return results, [int(place >= count) if on else None for place, on in enumerate(reached)]


SCAN: Op = Op("scan", _evaluate, _result, simplify=_as_loop, pullback=_pullback, jvp=_jvp, batch=_batch)


@dataclass(frozen=True)
class BoundedPullback:
    """The reverse mode of a `while_loop`: that of a scan, whose steps do nothing once the loop has ended."""

    max_steps: int

    def __call__(
        self, incoming: Any, _results: Any, operands: Any, active: Any, *, body: DataflowGraph, **_: Any
    ) -> list[Any]:
        function = as_pure_function(body)

        def as_scan(*given: Tensor) -> list[Tensor]:
            start, invariants = split(given, len(body.outputs))

            def step(carries: list[Tensor], _elements: list[Tensor]) -> list[Tensor]:
                return branch(carries[0], lambda: function(*carries, *invariants), lambda: carries)

            return scan_over(step, start, [], self.max_steps, reverse=False)

        return scattered(pulled_back(as_scan, operands, active, dense_cotangents(incoming)), active)
