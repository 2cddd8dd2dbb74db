"""Forward mode for loops: each carry that a derivative reaches gets another for its tangent."""

from collections.abc import Sequence
from typing import Any

from fusedflow._frontend.control.bodies import Carries, repeat, unset
from fusedflow._frontend.control.replay import refuse_draws
from fusedflow._frontend.tracing.tape import TapeEntry, is_inexact
from fusedflow._frontend.tracing.tensor import Tensor, apply, traced_value
from fusedflow._frontend.transforms.bodies import applied, inline
from fusedflow._frontend.transforms.forward import apply_jvp_rule
from fusedflow._frontend.transforms.reverse import zeros_like
from fusedflow._ir.dataflow import Flow, is_loop, pure_slice, reached_inputs, upstream
from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.op import Op
from fusedflow._ir.properties import has_side_effects
from fusedflow._ir.structural import AFTER, UNSET, uniform_constant

#: A value, and its tangent unless that is zero.
Dual = tuple[Tensor, Tensor | None]


def loop_jvp(
    op: Op, tangents: Sequence[Tensor], results: Any, *operands: Tensor, body: DataflowGraph, **attrs: Any
) -> list[Tensor | None]:
    refuse_draws(body)
    flag = apply(AFTER, operands[0], results[0] if type(results) is tuple else results)
    given = [t if is_inexact(t) and uniform_constant(traced_value(t)) != 0 else None for t in tangents]
    is_pure = not has_side_effects(body)
    attrs |= {"body": body if is_pure else pure_slice(body), "supersedes": is_pure}
    return [tangent for _, tangent in _dual_loop(op, list(zip((flag, *operands[1:]), given, strict=True)), **attrs)]


def _dual_loop(op: Op, operands: Sequence[Dual], body: DataflowGraph, **attrs: Any) -> list[Dual]:
    count, useful = len(body.outputs), upstream(body, filter(is_inexact, body.outputs), Flow.DERIVATIVES)
    is_active = reached_inputs(body, [tangent is not None for _, tangent in operands], Flow.DERIVATIVES)

    def dual_node(node: Node, duals: Sequence[Dual]) -> Sequence[Dual]:
        primals, entry = [x for x, _ in duals], TapeEntry.of(node)
        tangents = [tangent if passes else None for (_, tangent), passes in zip(duals, entry.active, strict=True)]
        if useful.isdisjoint(node.results) or all(tangent is None for tangent in tangents):
            return [(y, None) for y in applied(node, primals)]
        if is_loop(node):
            return _dual_loop(node.op, duals, **{**node.attrs, "supersedes": False})
        results = applied(node, primals)
        entry = entry._replace(operands=list(map(traced_value, primals)), results=list(map(traced_value, results)))
        found = zip(results, apply_jvp_rule(entry, tangents), strict=True)
        return [(y, tangent if is_inexact(y) else None) for y, tangent in found]

    def as_carries(duals: Sequence[Dual]) -> Carries:
        active = (place for place in range(count) if is_active[place])
        return {at: duals[at][0] for at in range(count)} | {("tangent", at): _or_zeros(*duals[at]) for at in active}

    def as_duals(carries: Carries) -> list[Dual]:
        return [(carries[place], carries.get(("tangent", place))) for place in range(count)]

    def step(carries: Carries) -> Carries:
        return as_carries(inline(body, [*as_duals(carries), *operands[count:]], dual_node))

    return as_duals(repeat(op, step, as_carries(operands), **attrs))


def _or_zeros(primal: Tensor, tangent: Tensor | None) -> Tensor:
    if tangent is not None:
        return tangent
    return unset(primal._spec) if traced_value(primal).node.op is UNSET else zeros_like(primal)
