"""Checkpointing, for a loop whose logs may not fit the budget. It needs no bound on the number of trips.

The forward sweep saves its carries at the start of each segment. The latest few segments have a slot each. Beyond
those there is one slot for each power of two, which holds the latest segment whose number is an odd multiple of it.
Going back, a segment's logs are made again from the nearest checkpoint, which fills the slots in between. So memory and
repeated work both grow with the logarithm of the number of segments. The first sweep writes no logs, unless they cost
little, or the loop is likely to end within one segment.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._frontend.control.bodies import Carries, repeat, unset
from fusedflow._frontend.control.reversal.forward_sweep import MORE, TRIPS, sweep_segment
from fusedflow._frontend.control.reversal.logs import LogLayout, checked_row, logs_are_cheap
from fusedflow._frontend.control.reversal.plan import Plan
from fusedflow._frontend.ops.indexing import GATHER, UPDATE
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow._ir.induction import fixed_trips
from fusedflow._ir.spec import Spec

_SEGMENTS, _IS_LAST = "segments", "is last"
# A loop whose number of trips is unknown is expected to end within this many.
_LIKELY_TRIPS = 256
_MOST_RECENT, _MOST_POWERS = 1024, 24


class Checkpoints:
    def __init__(self, plan: Plan, layout: LogLayout, operands: Sequence[Tensor]) -> None:
        self._plan, self._layout, self._operands = plan, layout, operands
        affordable = current_options().gradient_memory // 2 // max(layout.checkpoint_bytes, 1)
        #: A power of two.
        self._recent = 1 << (max(min(affordable, 2 * layout.most_segments - 1, _MOST_RECENT), 1).bit_length() - 1)
        self._slots = self._recent + min(((layout.most_segments - 1) // self._recent).bit_length(), _MOST_POWERS)
        is_long = layout.rows[plan] >= _LIKELY_TRIPS and not fixed_trips(plan.loop)
        self._logs_at_first = is_long or logs_are_cheap(plan)
        self._counters = [place for place, step in plan.steps.items() if step]
        self._saved = sorted({*self._counters, *(place for place in layout.saved if place not in plan.steps)})

    def forward(self, used: Container[int] | None, **attrs: Any) -> Carries:
        """Runs the whole loop. Gives its results by their places, and all that `backward` starts from."""
        plan, specs = self._plan, self._plan.loop.specs
        slots = {("slots", at): unset(Spec((self._slots, *specs[at].shape), specs[at].dtype)) for at in self._saved}
        own: Carries = {TRIPS: 0, _SEGMENTS: 0} | slots
        own |= self._layout.empty_logs(plan) if self._logs_at_first else dict.fromkeys(self._layout.running, 0)
        kept = (
            None
            if used is None
            else {*own, *self._counters, *plan.restored, *filter(used.__contains__, range(plan.count))}
        )
        return repeat(plan.loop.op, self._segment, dict(enumerate(self._operands[: plan.count])) | own, kept, **attrs)

    def backward(self, last: Carries, cotangents: Carries, sweep: Callable[[Carries], Carries], enters: Any) -> Carries:
        """Calls `sweep` for each segment, from the last to the first. It is given what that segment ended with."""
        plan = self._plan
        live = {*self._saved, *self._counters}
        own = {key: x for key, x in last.items() if key in live or not isinstance(key, int)}
        own |= {} if self._logs_at_first else self._layout.empty_logs(plan)

        def replayed(state: Carries, stop: Any, is_recent: Any = False) -> Carries:
            """The carries and logs after that many segments."""
            lowest_bit = stop & -stop
            first = np.where((lowest_bit < self._recent) | is_recent, np.maximum(stop - 1, 0), stop - lowest_bit)[()]
            start = {MORE: stop > 0} | dict(enumerate(self._operands[: plan.count]))
            start |= {key: state[key] for key in own if key in state}
            loaded = {at: apply(GATHER, state["slots", at], self._slot(first)) for at in self._saved}

            def again(carries: Carries) -> Carries:
                new = self._segment(carries)
                return new | {MORE: new[_SEGMENTS] < stop}

            return repeat(plan.loop.op, again, start | loaded | {_SEGMENTS: first}, own)

        def sweep_first(state: Carries) -> Carries:
            return sweep(state) | replayed(state, stop := state[_SEGMENTS] - 1) | {MORE: stop > 0}

        def replay_first(state: Carries) -> Carries:
            new, stop = state | replayed(state, state[_SEGMENTS], state[_IS_LAST]), state[_SEGMENTS] - 1
            return new | sweep(new) | {MORE: stop > 0, _SEGMENTS: stop, _IS_LAST: False}

        start = {MORE: enters & (last[_SEGMENTS] > 0)} | own | cotangents
        if self._logs_at_first:
            return repeat(plan.loop.op, sweep_first, start)
        return repeat(plan.loop.op, replay_first, {k: x for k, x in start.items() if k not in live} | {_IS_LAST: True})

    def _slot(self, segment: Any) -> Tensor:
        place, power = segment & (self._recent - 1), np.bitwise_count((segment & -segment) - 1).astype(np.int64)
        slot = np.where((place > 0) | (segment == 0), place, self._recent + power - (self._recent.bit_length() - 1))
        return checked_row(slot[()], self._slots)

    def _segment(self, state: Carries) -> Carries:
        plan, slot = self._plan, self._slot(state[_SEGMENTS])
        slots = {("slots", at): apply(UPDATE, state["slots", at], state[at], slot, path=()) for at in self._saved}
        operands = [as_tensor(True), *(state[place] for place in range(1, plan.count)), *self._operands[plan.count :]]
        return sweep_segment(plan, self._layout, operands, state) | slots | {_SEGMENTS: state[_SEGMENTS] + 1}
