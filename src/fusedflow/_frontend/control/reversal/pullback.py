"""The backward sweep: a loop from the last trip to the first, which runs the nodes' gradient rules in reverse order."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NoReturn

from fusedflow._base.locations import user_location
from fusedflow._base.walks import postorder
from fusedflow._frontend.control.bodies import Carries, record, repeat, unset
from fusedflow._frontend.control.replay import refuse_draws
from fusedflow._frontend.control.reversal.checkpoints import Checkpoints
from fusedflow._frontend.control.reversal.forward_sweep import MORE, TRIPS, first_row, forward_sweep, trips_of
from fusedflow._frontend.control.reversal.logs import LogLayout
from fusedflow._frontend.control.reversal.plan import Plan, extent_of, hands_on
from fusedflow._frontend.ops.indexing import GATHER, UPDATE
from fusedflow._frontend.ops.rules import Cotangent, filled
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.tracing.trace import attributed_to
from fusedflow._frontend.transforms.accumulation import FEW_ELEMENTS, Accumulator
from fusedflow._frontend.transforms.bodies import applied
from fusedflow._frontend.transforms.reverse import apply_vjp_rule
from fusedflow._ir.dataflow import Flow, is_loop, pure_slice, with_live_carries
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.op import Op
from fusedflow._ir.properties import has_side_effects
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import AFTER, CONSTANT, IDENTITY, PARAMETER

#: For each active input of a body, by its place: a carry's cotangent, or an invariant's total so far.
Cotangents = dict[int, Cotangent | None]


def _never_run(*, spec: Spec) -> NoReturn:
    raise AssertionError(f"a gradient rule used a {spec} value that was not kept for it")


_ABSENT = Op("absent", _never_run, lambda *, spec: spec)


def loop_pullback(
    op: Op,
    incoming: Sequence[Cotangent | None],
    results: Sequence[Tensor],
    operands: Sequence[Tensor],
    active: Sequence[bool],
    *,
    body: DataflowGraph,
    **attrs: Any,
) -> list[Cotangent | None]:
    refuse_draws(body)
    is_pure = not has_side_effects(body)
    attrs["body"] = body if is_pure else pure_slice(body)
    loop = make_node(op, list(map(traced_value, operands)), attrs, open_trace().location or user_location())
    plan = Plan(loop, tuple(active), tuple(g is not None for g in incoming))
    reversal = _Reversal(plan, operands)
    if plan.runs_forward:
        reversal.run_forward(None, apply(AFTER, operands[0], results[0]), supersedes=is_pure)
    # The sweep relies on the loop's checks, and on those before it.
    is_checked = body.effects or traced_value(results[0]).node.control
    found = reversal.run_backward(dict(enumerate(incoming)), ~results[0] if is_checked else True)
    return [found.get(place) for place in range(len(operands))]


class _Reversal:
    """Both sweeps of a loop that is not nested, and so has logs of its own."""

    def __init__(self, plan: Plan, operands: Sequence[Tensor], is_inner: bool = False) -> None:
        self._plan, self._operands, self._layout = plan, operands, LogLayout(plan, is_inner)
        self._checkpoints = Checkpoints(plan, self._layout, operands) if self._layout.has_segments else None
        #: What the forward sweep has ended with.
        self.last: Carries = {}

    def run_forward(self, used: Container[int] | None, flag: Tensor | None = None, **attrs: Any) -> None:
        plan, layout = self._plan, self._layout
        operands = [self._operands[0] if flag is None else flag, *self._operands[1:]]
        if self._checkpoints:
            self.last = Checkpoints(plan, layout, operands).forward(used, **attrs)
            return
        logs = layout.empty_logs(plan)
        kept = None if used is None else {TRIPS, *logs, *plan.restored, *filter(used.__contains__, range(plan.count))}
        self.last = forward_sweep(plan, layout, operands, logs, used=kept, **attrs)

    def run_backward(self, incoming: Cotangents, enters: Any = True) -> Cotangents:
        plan, layout, operands = self._plan, self._layout, self._operands
        if not self._checkpoints:
            trips = trips_of(plan, operands) if plan.knows_trips else self.last[TRIPS]
            return _sweep(plan, layout, operands, dict(self.last), trips, 0, incoming, enters)

        def segment(last: Carries) -> Carries:
            starts = [last[at] - last[TRIPS] * by if (by := plan.steps.get(at)) else x for at, x in enumerate(operands)]
            given = {place: Cotangent(last["cotangent", place]) for place in plan.active_places}
            return _as_carries(plan, _sweep(plan, layout, starts, dict(last), last[TRIPS], 0, given))  # type: ignore[arg-type]

        found = self._checkpoints.backward(self.last, _as_carries(plan, incoming), segment, enters)
        return {place: Cotangent(found["cotangent", place]) for place in plan.active_places}


def _is_masked(plan: Plan, place: int) -> bool:
    """A number's mask goes through a branch, so that what was computed for an untaken one adds no NaN."""
    return not plan.repeats and plan.body.inputs[place].specs[0].size <= FEW_ELEMENTS


def _as_carries(plan: Plan, cotangents: Cotangents) -> Carries:
    carries = {}
    for place in plan.active_places:
        (shape, dtype), g = plan.body.inputs[place].specs[0], cotangents.get(place)
        carries["cotangent", place] = (
            (g.values if _is_masked(plan, place) else g.materialized()) if g else filled(shape, 0, dtype)
        )
        if _is_masked(plan, place):
            carries["mask", place] = g.mask if g and g.mask is not None else filled(shape, bool(g), bool)
    return carries


def _sweep(
    plan: Plan,
    layout: LogLayout,
    operands: Sequence[Any],
    state: Carries,
    trips: Any,
    start: Any,
    incoming: Cotangents,
    enters: Any = True,
) -> Cotangents:
    """Goes back over `trips` trips, whose logs begin at row `start`.

    `state` has the logs, their totals, and by their places the arrays to restore. It is updated to before those trips.
    """
    changing = [*sorted(plan.restored), *layout.totals(plan)]
    #: The places whose masks are true both before and after a branch.
    unmasked = {place for place, g in incoming.items() if g and g.mask is None}

    def step(carries: Carries) -> Carries:
        trip = trips - 1 - carries[TRIPS] if plan.repeats else 0
        masks = {place: None if place in unmasked else carries.get(("mask", place)) for place in plan.active_places}
        given = {place: Cotangent(carries["cotangent", place], mask) for place, mask in masks.items()}
        # Within a branch, a cotangent that starts as zero is still known to be.
        given = {place: g for place, g in given.items() if incoming.get(place) or not _is_masked(plan, place)}
        backward = _Trip(plan, layout, operands, state | {key: carries[key] for key in changing}, trip, start + trip)
        found = backward.run(given)
        unmasked.difference_update(place for place, g in found.items() if not g or g.mask is not None)
        done = carries[TRIPS] + 1
        return backward.state | _as_carries(plan, found) | {MORE: plan.repeats and done < trips, TRIPS: done}

    steps = trips if isinstance(trips, int) else None
    counted = {"is_counted": True, "steps": steps, "most_steps": steps or layout.most_trips(plan)}
    enters = enters if isinstance(trips, int) else (trips > 0 if plan.repeats else operands[0]) & enters
    carries = {MORE: enters, TRIPS: 0} | {key: state[key] for key in changing} | _as_carries(plan, incoming)
    last = repeat(plan.loop.op, step, carries, **(counted if plan.repeats else {"repeats": False}))
    state.update({key: last[key] for key in changing})
    return {
        at: Cotangent(last["cotangent", at], None if at in unmasked else last.get(("mask", at)))
        for at in plan.active_places
    }


def _unwrapped(value: Value) -> Value:
    while value.node.op is IDENTITY:
        value = value.node.inputs[0]
    return value


class _Trip:
    """One trip of a backward sweep."""

    def __init__(
        self, plan: Plan, layout: LogLayout, operands: Sequence[Any], state: Carries, trip: Any, row: Any
    ) -> None:
        self._plan, self._layout, self._operands, self.state = plan, layout, operands, state
        self._trip, self._row = trip, as_tensor(row)
        self._values: dict[Value, Tensor] = {}
        self._reversals: dict[Node, _Reversal] = {}
        self._totals: dict[Value, Accumulator] = {}

    def run(self, incoming: dict[int, Cotangent]) -> Cotangents:
        plan, body = self._plan, self._plan.body
        for place, g in incoming.items():
            self._add(body.outputs[place] if place < plan.count else Value(body.inputs[place]), g)
        for node in reversed(body.nodes):
            with attributed_to(node.location, node.device):
                for value in plan.needs[node]:
                    self._primal(value)
                if is_loop(node):
                    self._loop(node)
                elif node.inputs and node.op is not IDENTITY:
                    self._node(node)
        return {place: self._take(Value(body.inputs[place])) for place in plan.active_places}

    def _add(self, value: Value, g: Cotangent | None) -> None:
        plan, value = self._plan, _unwrapped(value)
        if g and value in plan.active:
            if value not in self._totals:
                is_total = value in plan.versions or value.node in plan.body.inputs[plan.count :]
                self._totals[value] = Accumulator(value.spec, in_loop=True, is_total=is_total)
                if g.place and (zeros := self._ragged_zeros(value)):
                    self._totals[value].add(zeros)
            self._totals[value].add(g)

    def _ragged_zeros(self, value: Value) -> Cotangent | None:
        """Clears only the part in use of a ragged array's cotangent, since its capacity may be far greater."""
        if not (lengths := list(map(self._primal, extent_of(value)))):
            return None

        def cleared(array: Tensor, outer: Sequence[Tensor]) -> Tensor:
            if len(outer) == len(lengths):
                return apply(UPDATE, array, filled((), 0, array.dtype), *outer, path=())

            def step(state: Carries) -> Carries:
                new, done = cleared(state["array"], [*outer, state[TRIPS]]), state[TRIPS] + 1
                return {MORE: done < lengths[len(outer)], TRIPS: done, "array": new}

            start = {MORE: lengths[len(outer)] > 0, TRIPS: 0, "array": array}
            return repeat(self._plan.loop.op, step, start, is_counted=True, most_steps=array.shape[len(outer)])["array"]  # type: ignore[no-any-return]

        return Cotangent(cleared(unset(value.spec), []))

    def _take(self, value: Value) -> Cotangent | None:
        total = self._totals.pop(_unwrapped(value), None)
        return total.sum() if total else None

    def _node(self, node: Node) -> None:
        plan = self._plan
        operands, results = (list(map(self._if_kept, values)) for values in (node.inputs, node.results))
        total = self._totals.get(Value(node))
        if total and (parts := total.through(node.op, operands, node.attrs)) is not None:
            for part in parts:
                self._add(node.inputs[0], part)
        elif any(incoming := list(map(self._take, node.results))):
            entry = plan.entry(node)._replace(
                operands=list(map(traced_value, operands)), results=list(map(traced_value, results))
            )
            for value, g in zip(node.inputs, apply_vjp_rule(entry, incoming), strict=True):
                self._add(value, g)
        if node in plan.logged:
            place = plan.versions[Value(node)]
            self.state[place] = apply(UPDATE, self.state[place], self._logged(node), *operands[2:], **node.attrs)

    def _loop(self, node: Node) -> None:
        plan, inner = self._plan, self._plan.inner[node]
        if inner.is_idle:
            return
        # The total for a large invariant goes through the loop, so that each trip adds only what it touches.
        totals = [at for at in inner.active_places if at >= inner.count and node.inputs[at].spec.size > FEW_ELEMENTS]
        incoming = dict(enumerate(map(self._take, node.results))) | {at: self._take(node.inputs[at]) for at in totals}
        incoming |= {
            at: self._ragged_zeros(node.inputs[at])
            for at in totals
            if not incoming[at] and node.inputs[at] in plan.active
        }
        if not inner.is_nested:
            found = self._reversal(node).run_backward(incoming)
        else:
            operands = list(map(self._if_kept, node.inputs))
            trips = trips_of(inner, operands) if inner.knows_trips else self._logged(node)
            if inner in self._layout.running:
                self.state[inner] = self.state[inner] - trips
            state = {key: self.state[key] for key in self._layout.keys(inner)}
            state |= {place: self._primal(node.results[place]) for place in inner.restored}
            start = first_row(inner, self._layout, self._row, self.state)
            found = _sweep(inner, self._layout, operands, state, trips, start, incoming)
            self.state |= {key: state[key] for key in self._layout.totals(inner)}
            places = {at: plan.versions.get(node.results[at]) for at in inner.restored}
            self.state |= {place: state[at] for at, place in places.items() if place in plan.restored}
        for place, g in found.items():
            self._add(node.inputs[place], g)

    def _reversal(self, node: Node) -> _Reversal:
        """An inner loop that is not nested runs forward once, for its logs and for any results that are needed."""
        if node not in self._reversals:
            plan, inner = self._plan, self._plan.inner[node]
            used = [
                result.position for result in node.results if result in plan.recomputed and node not in plan.stateful
            ]
            needed = [*plan.needs[node], *(x for place in used for x in plan.recomputed[node.results[place]])]
            operands = [self._primal(x) if x in needed else unset(x.spec) for x in node.inputs]
            self._reversals[node] = _Reversal(inner, operands, is_inner=True)
            if used or (inner.runs_forward and not inner.is_idle):
                self._reversals[node].run_forward(used)
        return self._reversals[node]

    def _logged(self, key: Value | Node) -> Tensor:
        return apply(GATHER, self.state[self._plan, key], self._row)

    def _if_kept(self, value: Value) -> Tensor:
        if value.node.op is CONSTANT:
            return self._primal(value)
        return self._values[value] if value in self._values else apply(_ABSENT, spec=value.spec)

    def _primal(self, root: Value) -> Tensor:
        """What a value was on this trip of the original loop."""
        plan, values = self._plan, self._values
        for value in postorder([root], lambda x: plan.recomputed.get(x, ()), values):
            node = value.node
            if value in plan.logged:
                values[value] = self._logged(value)
            elif value in plan.versions:
                values[value] = self.state[plan.versions[value]]
            elif node.op is PARAMETER:
                place = plan.body.inputs.index(node)
                start, step = self._operands[place], plan.steps[place]
                values[value] = start + self._trip * step if step else start
            elif hands_on(node):
                values[value] = values[node.inputs[value.position]]
            elif is_loop(node) and node in plan.stateful:  # Its other operands may not be at hand yet.
                operands = [values[x] if x in plan.recomputed[value] else unset(x.spec) for x in node.inputs]
                body = pure_slice(
                    with_live_carries(node.attrs["body"], [y == value for y in node.results], Flow.VALUES)
                )
                values[value] = record(node.op, operands, **{**node.attrs, "body": body, "supersedes": False})[
                    value.position
                ]
            elif is_loop(node):
                values[value] = self._reversal(node).last[value.position]
            elif value not in values:
                with attributed_to(node.location, node.device):
                    values.update(zip(node.results, applied(node, [values[x] for x in node.inputs]), strict=True))
        return values[root]
