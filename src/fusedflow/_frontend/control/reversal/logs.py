"""Sizes a loop's logs. Each is an array with a row for each trip, of which only the rows that are used take memory.

A nested loop has a row for each of its trips, in all trips of the loops round it. If their number varies, it keeps a
running total of its rows. If the logs might outgrow the budget, the loop runs in *segments* that each fill them once.
"""

import math
from collections.abc import Iterator
from typing import Any

from fusedflow._base.config import current_options
from fusedflow._base.sizes import as_int
from fusedflow._frontend.control.bodies import Carries, unset
from fusedflow._frontend.control.reversal.plan import Plan
from fusedflow._frontend.ops.indexing import CHECKED_INDEX
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor
from fusedflow._ir.induction import fixed_trips
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import node_cost
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Spec
from fusedflow.errors import ResourceExhaustedError

# Logs of this size stay in the cache. To refill them costs less than to fetch larger ones from memory, provided that a
# segment still has several trips for each checkpoint.
_CACHED_BYTES, _LEAST_TRIPS = 1 << 23, 8
# Each thread, and each lane of a vector, has its own logs for an inner loop.
_CACHED_INNER_BYTES = 1 << 18
# A trip that begins within the budget has at least this much room to end in.
_LEAST_MARGIN = 1 << 28
_MOST_TRIPS = 1 << 40
# A byte of a log costs little beside this many operations. The second is a guess for each element of a library call.
_CHEAP_OPERATIONS, _LIBRARY_OPERATIONS = 8, 200

_FULL = Failure(ResourceExhaustedError, "one trip of this loop logs too much for its gradient. Raise gradient_memory")


def checked_row(row: Tensor, rows: int) -> Tensor:
    return apply(CHECKED_INDEX, row, as_tensor(rows), size=rows, wraps=False, failure=_FULL)


def _row_bytes(plan: Plan) -> int:
    """What one trip logs, but for the nested loops whose trips vary."""
    nested = sum((fixed_trips(inner.loop) or 0) * _row_bytes(inner) for inner in plan.nested)
    return nested + sum(spec.nbytes for spec in plan.logged.values())


def _most_bytes(plan: Plan) -> float:
    each = sum(map(_most_bytes, plan.nested)) + sum(spec.nbytes for spec in plan.logged.values())
    return each and each * plan.most_trips


def logs_are_cheap(plan: Plan) -> bool:
    """Whether a trip does far more than it takes to log it."""
    steps = (node for node in plan.body.nodes if node.inputs and node.specs and not node.op.marker)
    costs = ((node, node_cost(node) if isinstance(node.op.kind, Elementwise) else 0) for node in steps)
    operations = sum(node.specs[0].size * (cost if node.op.kind else _LIBRARY_OPERATIONS) for node, cost in costs)
    return not plan.nested and operations > _CHEAP_OPERATIONS * _row_bytes(plan)


class LogLayout:
    def __init__(self, plan: Plan, is_inner: bool) -> None:
        budget = current_options().gradient_memory
        #: The carries that a checkpoint holds, and its size.
        self.saved = [
            place for place, is_needed in enumerate(plan.inputs_of_logs()[: plan.count]) if is_needed and place
        ]
        self.checkpoint_bytes = sum(plan.loop.specs[place].nbytes for place in self.saved)
        cached = _CACHED_INNER_BYTES if is_inner else _CACHED_BYTES
        fits_cache = _LEAST_TRIPS * max(self.checkpoint_bytes, _row_bytes(plan)) <= cached
        room = min(budget // 2, cached) if fits_cache else budget // 2
        self.has_segments = _most_bytes(plan) > min(budget, 4 * room)
        most = as_int(min(plan.most_trips, _MOST_TRIPS))
        #: The number of rows in each loop's logs. That of the outermost is the length of a segment.
        self.rows = {plan: min(most, max(room // max(_row_bytes(plan), 1), 1)) if self.has_segments else most}
        #: The nested loops that keep a total of their rows. For some, the total beyond which no further trip starts.
        self.running = [
            level for level in plan.levels() if level is not plan and not fixed_trips(level.loop) and _row_bytes(level)
        ]
        self.limits: dict[Plan, int] = {}
        for outer in plan.levels():
            for inner in outer.nested:
                needed, size = self.rows[outer] * inner.most_trips, _row_bytes(inner) * len(self.running)
                if inner in self.running and self.has_segments and needed * size > room:
                    self.limits[inner] = room // size
                    needed = min(needed, self.limits[inner] + max(budget, _LEAST_MARGIN) // size)
                self.rows[inner] = as_int(min(needed, _MOST_TRIPS))
        self.most_segments = _MOST_TRIPS if self.limits else math.ceil(most / self.rows[plan])

    def most_trips(self, plan: Plan) -> int | None:
        """A bound on the trips that one backward sweep of a loop makes."""
        return self.rows[plan] if self.has_segments and not plan.is_nested else plan.loop.attrs.get("most_steps")

    def keys(self, plan: Plan) -> Iterator[Any]:
        """The names of the logs that a loop writes to, and of the totals that its nested loops keep."""
        for level in plan.levels():
            yield from ((level, key) for key in level.logged)
        yield from self.totals(plan)

    def totals(self, plan: Plan) -> list[Plan]:
        return [level for level in plan.levels() if level is not plan and level in self.running]

    def empty_logs(self, plan: Plan) -> Carries:
        return dict.fromkeys(self.running, 0) | {
            (level, key): unset(Spec((self.rows[level], *spec.shape), spec.dtype))
            for level in plan.levels()
            for key, spec in level.logged.items()
        }
