"""The `while_loop` op. It is the only kind of loop that the compiler knows, and `scan` and `cond` lower to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusedflow._base.locations import located
from fusedflow._frontend.control.bodies import (
    FlatFunction,
    as_pure_function,
    batch_graph,
    batch_graph_masked,
    batched_where,
    compress,
    dependence_fixpoint,
    flat_jvp,
    nonzero_tangents,
    record,
    run,
    split,
    uncompress,
)
from fusedflow._frontend.ops.rules import Axes, batch_size
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple
from fusedflow._frontend.transforms.batching import BatchedTensor, looped_op
from fusedflow._frontend.transforms.bodies import trace_body
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.op import Loop, Op
from fusedflow._ir.properties import has_side_effects
from fusedflow._ir.spec import Array
from fusedflow.errors import NoGradientError


def repeat(step: FlatFunction, carries: Sequence[Tensor], op: Op | None = None, **attrs: Any) -> list[Tensor]:
    """Records a loop that replaces the carries by `step(*carries)` while the first carry is true."""
    body, captured = trace_body(step, [carry._spec for carry in carries], "a loop")
    return record(op or WHILE, [*carries, *captured], body=body, **({"repeats": True} | attrs))


def _evaluate(*arrays: Array, body: DataflowGraph, **_: Any) -> tuple[Array, ...]:
    carries, invariants = split(arrays, len(body.outputs))
    while carries[0]:
        carries = run(body, *carries, *invariants)
    return tuple(carries)


def _no_gradient(*_: Any, **__: Any) -> Any:
    raise NoGradientError(located("reverse mode through while_loop needs max_steps. Give that, or use ff.scan"))


def _jvp(
    tangents: Sequence[Tensor], _y: Any, *operands: Tensor, body: DataflowGraph, **attrs: Any
) -> list[Tensor | None]:
    count, function = len(body.outputs), as_pure_function(body)
    active, carried = dependence_fixpoint(body, nonzero_tangents(tangents), count, by_derivatives=True)
    fixed = uncompress(compress(tangents[count:], active[count:]), active[count:])

    def step(*state: Tensor) -> list[Tensor]:
        given = [*uncompress(state[count:], carried), *fixed]
        new, new_tangents = flat_jvp(function, [*state[:count], *operands[count:]], given)
        return [*new, *compress(new_tangents, carried)]

    return uncompress(repeat(step, [*operands[:count], *compress(tangents[:count], carried)], **attrs)[count:], carried)


def _batch(inputs: Sequence[Tensor], axes: Axes, *, body: DataflowGraph, **attrs: Any) -> tuple[list[Tensor], Any]:
    count, size = len(body.outputs), batch_size(inputs, axes)
    is_batched, _ = dependence_fixpoint(body, [axis == 0 for axis in axes], count, by_derivatives=False)
    lanes_differ = is_batched[0]
    if lanes_differ and has_side_effects(body):  # Each lane's effects must happen only on that lane's own iterations.
        return apply_multiple(looped_op(replace(WHILE, effectful=True), tuple(axes)), *inputs, body=body, **attrs), 0
    is_batched[:count] = [on or lanes_differ for on in is_batched[:count]]

    def widened(lanes: Sequence[BatchedTensor]) -> list[Any]:
        return [x.with_batch_axis(size) if on else x.tensor for x, on in zip(lanes, is_batched, strict=False)]

    def uniform(*carries: Tensor) -> list[Tensor]:
        return widened(batch_graph(body, [*carries, *inputs[count:]], is_batched))

    def divergent(_any: Tensor, *carries: Tensor) -> list[Tensor]:
        found = batch_graph_masked(body, [*carries, *inputs[count:]], is_batched, carries[0])
        new = [batched_where(carries[0], *pair) for pair in zip(found, carries, strict=True)]
        return [new[0].any(), *new]

    start = widened(list(map(BatchedTensor, inputs[:count], axes)))
    if lanes_differ:
        return repeat(divergent, [start[0].any(), *start], **attrs)[1:], 0
    return repeat(uniform, start, **attrs), [0 if on else None for on in is_batched[:count]]


WHILE: Op = Op(
    "while_loop",
    _evaluate,
    lambda *specs, body, **_: specs[: len(body.outputs)],
    Loop(),
    pullback=lambda *args, reverse_mode=_no_gradient, **attrs: reverse_mode(*args, **attrs),
    jvp=_jvp,
    batch=_batch,
)
