"""The loop ops. They differ only in name: every loop and branch runs its body while its first carry is true."""

from collections.abc import Sequence
from typing import Any

from fusedflow._frontend.control.batching import batch_loop
from fusedflow._frontend.control.bodies import Carries, FlatFunction, repeat, unset
from fusedflow._frontend.control.reversal.pullback import loop_pullback
from fusedflow._frontend.control.tangents import loop_jvp
from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._frontend.transforms.bodies import ClosedGraph, inline, trace_body
from fusedflow._ir.interpreter import run_loop
from fusedflow._ir.op import Loop, Op
from fusedflow._ir.properties import alias_chain
from fusedflow._ir.structural import PARAMETER


def _loop_op(name: str) -> Op:
    op: Op = Op(
        name,
        run_loop,
        lambda *specs, body, **_: specs[: len(body.outputs)],
        Loop(),
        pullback=lambda *args, **attrs: loop_pullback(op, *args, **attrs),
        jvp=lambda *args, **attrs: loop_jvp(op, *args, **attrs),
        batch=lambda *args, **attrs: batch_loop(op, *args, **attrs),
    )
    return op


#: A loop that was written in Python's own syntax, or that an operation on a slice of changing length makes.
PYTHON_LOOP = _loop_op("loop")
WHILE, SCAN, AT_MOST_ONCE = map(_loop_op, ("while_loop", "scan", "cond"))


def record_branches(predicate: Tensor, *sides: ClosedGraph) -> list[Tensor]:
    """Records two traced branches as loops that run at most once.

    If a result is a captured value or an update of one, its carry starts as that value, so the update can be in place.
    """
    starts: dict[int, Tensor] = {}
    for graph, captured in sides:
        for place, output in enumerate(graph.outputs):
            *_, origin = alias_chain(output)
            start = captured[graph.inputs.index(origin.node)] if origin.node.op is PARAMETER else None
            if start is not None and traced_value(start) not in map(traced_value, starts.values()):
                starts.setdefault(place, start)
    places = {traced_value(start): place for place, start in starts.items()}
    results: Carries = {
        at: starts[at] if at in starts else unset(y.spec) for at, y in enumerate(sides[0].graph.outputs)
    }
    for side, is_taken in zip(sides, (predicate, ~predicate), strict=True):

        def once(carries: Carries, side: ClosedGraph = side) -> Carries:
            operands = [carries.get(places.get(traced_value(x), -1), x) for x in side.captured]
            return {"runs": False, **dict(enumerate(inline(side.graph, operands)))}

        results = repeat(AT_MOST_ONCE, once, {"runs": is_taken, **results}, repeats=False)
        del results["runs"]
    return list(results.values())


def branch(predicate: Tensor, if_true: FlatFunction, if_false: FlatFunction) -> Sequence[Any]:
    """Traces and records a choice. The branches take no arguments, and return tensors of matching specs."""
    return record_branches(predicate, *(trace_body(function, [], "a branch") for function in (if_true, if_false)))
