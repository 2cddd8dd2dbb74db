"""The forward sweep: a loop that does what the original does, and writes the logs that its plan asks for."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.control.bodies import Carries, repeat
from fusedflow._frontend.control.reversal.logs import LogLayout, checked_row
from fusedflow._frontend.control.reversal.plan import Plan
from fusedflow._frontend.ops.indexing import UPDATE, read_at
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.transforms.bodies import applied, inline
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.induction import fixed_trips
from fusedflow._ir.structural import uniform_constant

#: The names of the carries that count a loop's trips, and that say whether there is another.
TRIPS, MORE = "trips", "more"
_ATTRS = ("repeats", "steps", "most_steps", "is_counted")


def trips_of(plan: Plan, operands: Sequence[Any]) -> Any:
    """The number of trips of a loop that `knows_trips`. It is an int if it is fixed."""
    trips: Any = fixed_trips(plan.loop)
    if trips is None:
        assert plan.trip_count is not None
        trips = plan.trip_count.of(operands.__getitem__)
        trips = trips if plan.loop.attrs.get("is_counted") else np.maximum(trips, 1)
    return trips if uniform_constant(traced_value(operands[0])) else np.where(operands[0], trips, 0)[()]


def first_row(plan: Plan, layout: LogLayout, outer_row: Any, logs: Carries) -> Any:
    return logs[plan] if plan in layout.running else outer_row * (fixed_trips(plan.loop) or 0)


def forward_sweep(
    plan: Plan,
    layout: LogLayout,
    operands: Sequence[Tensor],
    logs: Carries,
    start: Any = 0,
    used: Container[Any] | None = None,
    **attrs: Any,
) -> Carries:
    """Runs all of a loop, logging from row `start`. Gives its results by their places, its logs and its `TRIPS`.

    Only the logs that it is given are written.
    """
    carries = (
        dict(enumerate(operands[: plan.count]))
        | {TRIPS: 0}
        | {key: logs[key] for key in layout.keys(plan) if key in logs}
    )
    attrs = {name: value for name, value in plan.loop.attrs.items() if name in _ATTRS} | attrs
    return repeat(plan.loop.op, lambda state: _trip(plan, layout, operands, state, start), carries, used, **attrs)


def sweep_segment(plan: Plan, layout: LogLayout, operands: Sequence[Tensor], logs: Carries) -> Carries:
    """Like `forward_sweep`, for a loop that has been entered, but it stops when the logs are full."""
    length: Any = layout.rows[plan]
    is_counted = plan.trip_count is not None and not layout.limits
    if is_counted:
        assert plan.trip_count is not None
        left = plan.trip_count.of(operands.__getitem__)
        length = np.clip(left, 1, length)

    def step(state: Carries) -> Carries:
        new = _trip(plan, layout, operands, state, 0)
        more = new[TRIPS] < length
        for condition in [] if is_counted else [new[0], *(new[level] <= most for level, most in layout.limits.items())]:
            more = more & condition
        return new | {MORE: more}

    carries: Carries = {MORE: True} | dict(enumerate(operands[: plan.count])) | {TRIPS: 0}
    carries |= {key: logs[key] for key in layout.keys(plan) if key in logs} | dict.fromkeys(layout.running, 0)
    return repeat(plan.loop.op, step, carries, is_counted=is_counted, most_steps=layout.rows[plan])


def _trip(plan: Plan, layout: LogLayout, starts: Sequence[Tensor], state: Carries, start: Any) -> Carries:
    row = as_tensor(start + state[TRIPS] if plan.repeats else start)
    own = {key for key in plan.logged if (plan, key) in state}
    row = checked_row(row, layout.rows[plan]) if own and plan in layout.limits else row

    def log(key: Value | Node, value: Tensor) -> None:
        if key in own:
            state[plan, key] = apply(UPDATE, state[plan, key], value, row, path=())

    def logging(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if (inner := plan.inner.get(node)) and inner in plan.nested:
            last = forward_sweep(inner, layout, operands, state, first_row(inner, layout, row, state))
            state.update({key: last[key] for key in layout.keys(inner) if key in last})
            state.update({inner: state[inner] + last[TRIPS]} if inner in layout.running else {})
            log(node, last[TRIPS])
            results: Sequence[Tensor] = [last[place] for place in range(inner.count)]
        else:
            if node in own:
                log(node, read_at(operands[0], node.attrs["path"], operands[2:]))
            results = applied(node, operands)
        for value, result in zip(node.results, results, strict=True):
            log(value, result)
        return results

    operands = [*(state[place] for place in range(plan.count)), *starts[plan.count :]]
    for parameter, operand in zip(plan.body.inputs, operands, strict=True):
        log(Value(parameter), operand)
    results = inline(plan.body, operands, logging)
    return state | dict(enumerate(results)) | {TRIPS: state[TRIPS] + 1}
