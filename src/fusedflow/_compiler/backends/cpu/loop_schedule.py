"""Schedules a native loop for the CPU: which of its loops are threaded, and which are vectorized.

The kernel's `BEFORE` part is the program. Each threaded loop is outlined as a task, whose chunks that part forks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fusedflow._base.locations import Location
from fusedflow._base.sizes import as_int
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.forking import LEAST_FORKED, THREADS, SharedSums, Tasks, shared_sums
from fusedflow._compiler.backends.cpu.loop_costs import MOST_WORK, Costs, inner_loops, own_work, register_lanes
from fusedflow._compiler.backends.cpu.simd import Divergence, allocations, vectorized
from fusedflow._compiler.loops.accumulations import with_overlaps_apart
from fusedflow._compiler.loops.folds import Fold
from fusedflow._compiler.loops.independence import independence
from fusedflow._compiler.loops.inspection import inspected
from fusedflow._compiler.loops.ownership import PLANE_WORDS, among_owners, as_scatter, in_runs, is_sorted, jumps_about
from fusedflow._compiler.loops.recurrences import with_a_loop_for_each_mode, with_forwarded_stores
from fusedflow._compiler.loops.stamps import as_folds
from fusedflow._compiler.loops.time_skewing import skewed_in_time
from fusedflow._compiler.loops.time_tiling import tiled_in_time
from fusedflow._compiler.loops.transforms import ascending, interchanged
from fusedflow._compiler.loops.trees import (
    Dependents,
    accesses,
    has_loops,
    integer,
    known,
    nested,
    variant_in,
)
from fusedflow._compiler.loops.wavefronts import ROWS, as_wavefront
from fusedflow._ir.properties import LARGE_SCATTER
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.statements import Assign, Block, For, If, Invoke, Let, Poll, Statement, Store, While

# An innermost loop of at most this many trips is over too soon to need a check for Ctrl-C inside it.
_MOST_UNPOLLED = 1 << 27
# A loop of at most this many trips is counted as a part of the statements round it.
_FEW_TRIPS = 64
# An innermost loop of at most this many trips is likely to find its arrays in the core's own cache.
_MOST_CACHED = 1 << 14
# The most code in a vector loop's body, in registers times instructions.
_MOST_UNROLLED = 400
# The most elements in the arrays that each lane has to itself.
_MOST_PRIVATE = 1 << 18
# The instructions that an owner spends on each index, and those that it saves by sharing the misses of a cache.
_PICKING, _MISS = 8, 30
# Owners do two to four times one thread's work on a target of up to this many bytes, so this many must share it.
_NEAR_TARGET, _MANY_THREADS = 1 << 23, 4
_RUNS_PER_THREAD = 4
# A scatter that only checks its indices is no faster in vectors, and as scalar code it has more ways to be threaded.
_LEAST_SCATTER_GAIN = 1.5

_UNPROFITABLE = "its iterations are independent, but vectors and threads would not pay"


def _most_steps(loop: While) -> int:
    """Bounds the trips of an innermost loop that steps through an array, as a linear search does. Otherwise 0."""
    # Only an access that every trip makes counts, and `accesses` does not look into branches.
    ranges, assigned = Ranges(ignores_overflow=True), [s for s in nested(loop.body) if isinstance(s, Assign)]
    for access in accesses(() if has_loops(loop.body) else loop.body):
        for index, size in zip(access.subscript.args, access.subscript.payload.shape, strict=True):
            steps = [s for s in assigned if index.op == "variable" and s.variable is index.payload]
            if len(steps) == 1 and any(s is steps[0] for s in loop.body):
                step = ranges.form(steps[0].value).minus(ranges.form(index))
                if step.offset and not step.terms:
                    return as_int(size)
    return 0


def _in_series(loop: For) -> Block:
    *before, last = with_forwarded_stores(loop)
    assert isinstance(last, For)
    return [*before, *with_a_loop_for_each_mode(last)]


def _unnoted(statements: Sequence[Statement]) -> Block:
    return [replace(s, location=None) if isinstance(s, For) else s for s in statements]


@dataclass
class LoopScheduler:
    tasks: Tasks
    costs: Costs
    #: What each of the user's loops has become.
    notes: list[tuple[Location, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._independence = functools.cache(independence)
        self._interchanged = functools.cache(interchanged)
        self._arranged = functools.cache(self._in_best_order)
        self._time = functools.cache(self._best_time)

    def block(self, statements: Sequence[Statement], may_fork: bool = True) -> Block:
        block: Block = []
        for statement in statements:
            if isinstance(statement, For):
                block += self._for(statement, may_fork)
            elif isinstance(statement, If | While):
                if isinstance(statement, While):
                    self._note(statement, "serial: each iteration decides whether there is another")
                if isinstance(statement, While) and 0 < (most := _most_steps(statement)) <= _MOST_UNPOLLED:
                    block += [Poll(integer(min(most, _FEW_TRIPS**2))), statement]
                    continue
                block.append(replace(statement, body=[*self._polls(statement), *self.block(statement.body, may_fork)]))
            else:
                block.append(statement)
        return block

    def _note(self, loop: For | While, text: str) -> None:
        if loop.location:
            self.notes.append((loop.location, text))

    def _polls(self, statement: If | For | While) -> Block:
        """The check for Ctrl-C in each trip of a loop that could run for long."""
        if isinstance(statement, If) or self._is_brief(statement):
            return []
        brief = [inner for inner in inner_loops(statement.body) if isinstance(inner, For) and self._is_brief(inner)]
        work = sum(self.costs.most_trips(inner) * own_work(inner.body) for inner in brief)
        return [Poll(integer(1 + own_work(statement.body) + min(work, 1 << 20)))]

    def _is_brief(self, loop: For | While) -> bool:
        return isinstance(loop, For) and not has_loops(loop.body) and self.costs.most_trips(loop) <= _MOST_UNPOLLED

    def _for(self, original: For, may_fork: bool) -> Block:
        if original.is_independent is not None:
            return self._as_settled(original, may_fork)
        loop = self._arranged(original)
        how = ["interchanged with the loop round it"] if self._interchanged(original) else []
        dependence, folds, scratch, sums = self._independence(loop)
        if dependence and (folded := as_folds(loop)) and not self._independence(folded[1]).dependence:
            return self.block([*folded[0], folded[1], *folded[2]], may_fork)
        is_vector = self._time(loop)[1]
        if is_vector and sums and (parts := with_overlaps_apart(loop, self.costs.most_trips(loop))):
            return self.block(parts, may_fork)
        work = self._work(loop)
        each = known(self.costs.work_of_trip(loop, variant_in(loop)))
        most = known(work) or (LEAST_FORKED if each is None else each * self.costs.most_trips(loop))
        is_large = most >= LEAST_FORKED
        if dependence and may_fork and is_large and (tiled := tiled_in_time(loop)):
            self._note(
                loop, "tiled: each block of its arrays' rows takes all of the steps, and threads share the blocks"
            )
            return self.block([replace(s, body=_unnoted(s.body)) if isinstance(s, For) else s for s in tiled])
        if dependence and may_fork and is_large and (tiled := skewed_in_time(loop, host.cache_bytes())):
            self._note(loop, "skewed: bands of its arrays' rows take several steps at a time, and threads share them")
            return self.block(tiled)
        is_wanted = may_fork and not dependence and is_large and self._has_enough_trips(loop)
        shared = shared_sums(loop, sums, as_int(self._time(loop)[0])) if is_wanted else None
        is_forked = shared is not None
        if may_fork and is_large and not is_forked and (owned := self._by_owner(loop, work)):
            self._note(loop, "threaded by owner, when that pays: each thread makes the writes to its own elements")
            return owned
        if may_fork and is_large and not is_forked and (forked := self._after_inspection(loop, work)):
            self._note(loop, "threaded, if a first pass finds that the slices which it writes come in order")
            return forked
        widths = self._widths(loop, folds) if is_vector else []
        if dependence and (wavefront := as_wavefront(loop)):
            self._note(loop, f"a wavefront of {ROWS} rows, since {dependence}")
            return self._in_order(wavefront)

        def schedule(part: For) -> Block:
            if is_vector:
                return vectorized(replace(part, body=[*self._in_lanes(part.body), *self._polls(part)]), folds, widths)
            part = replace(part, body=[*self.block(part.body, may_fork and not is_forked), *self._polls(part)])
            return _in_series(part) if dependence else [part]

        how += ["threaded" if known(work) else "threaded when it has enough work"] if is_forked else []
        how += [f"vectorized in {widths[0]} lanes"] if is_vector else []
        if not is_forked and not is_vector:
            how.append(f"serial: {dependence or _UNPROFITABLE}")
        self._note(loop, ", ".join(how))
        if shared is None:
            before = [Poll(work)] if self._is_brief(loop) and is_large and may_fork else []
            return [*before, *schedule(loop)]
        forked = self.tasks.fork(loop, folds, scratch, work, widths[0] if widths else 1, schedule, shared)
        if not (folds or scratch or sums or is_vector) and (in_turn := self._scatters_in_turn(loop)):
            self._note(loop, f"or, with {_MANY_THREADS} threads for each trip, its scatters are threaded by owner")
            has_spare_threads = loop.stop * _MANY_THREADS <= THREADS
            forked = [If(has_spare_threads, in_turn), If(~has_spare_threads, forked)]
        return [Poll(work), *forked]

    def _scatters_in_turn(self, loop: For) -> Block | None:
        """A few long scatters, such as those into private copies, would leave most of a large machine idle."""
        head, inner = loop.body[:-1], next(reversed(loop.body), None)
        if not isinstance(inner, For) or has_loops(head) or self.costs.most_trips(loop) > _FEW_TRIPS:
            return None
        inner = self._arranged(inner)
        if not self._is_long(inner) or self._time(inner)[1] or (scatter := as_scatter(inner)) is None:
            return None
        owners = among_owners(scatter, THREADS, self.tasks.slots(INT64, PLANE_WORDS))
        return self.block([replace(loop, body=[*head, If(inner.stop > 0, [owners])], is_independent=False)])

    def _by_owner(self, loop: For, work: Expr) -> Block | None:
        """Vector code may round differently, so where that is the other way, the choice assumes two threads."""
        if (scatter := as_scatter(loop)) is None:
            return None
        picking = own_work([*scatter.head.needed_for([scatter.key]), Let(scatter.key)]) + _PICKING
        gain = (self._time(loop)[0] - self._time_by_trips(loop) / 2) / self.costs.trips(loop) - picking
        is_scalar, is_long, block = not self._time(loop)[1], loop.stop >= LARGE_SCATTER, Block()
        may_miss = gain + _MISS > 0 and scatter.nbytes > _NEAR_TARGET * (1 if is_scalar else 2)
        if gain <= 0 and not (self.costs.most_trips(loop) >= LARGE_SCATTER and (is_scalar or may_miss)):
            return None
        otherwise = replace(loop, location=None)
        if gain > 0:
            pays = work >= LEAST_FORKED
        elif is_scalar:
            sorts = is_sorted(scatter, is_long & (THREADS > 1), block)
            least = select(jumps_about(scatter, block), integer(2), _MANY_THREADS) if may_miss else _MANY_THREADS
            pays = is_long & ~sorts & (least <= THREADS)
            otherwise = in_runs(scatter._replace(loop=otherwise), select(sorts, THREADS * _RUNS_PER_THREAD, 1))
        else:
            pays = is_long & jumps_about(scatter, block)
        shared = self.block([among_owners(scatter, THREADS, self.tasks.slots(INT64, PLANE_WORDS))])
        rest = self.block([otherwise], may_fork=bool(otherwise.is_independent))
        return [*self.block(block), If(pays, shared), If(~pays, rest)]

    def _after_inspection(self, loop: For, work: Expr) -> Block | None:
        """If the inspector finds an overlap, the whole loop is one chunk."""
        if not self._has_enough_trips(loop) or (inspection := inspected(loop)) is None:
            return None
        dependence, folds, scratch, sums = independence(loop, inspection.memories)
        if dependence or (shared := shared_sums(loop, sums, as_int(self._time(loop)[0]))) is None:
            return None
        shared_work = select(inspection.are_apart, work, 0)
        forked = self.tasks.fork(loop, folds, scratch, shared_work, 1, self._in_one_thread, shared)
        return [Poll(work), *inspection.statements, *forked]

    def _in_one_thread(self, loop: For) -> Block:
        return [replace(loop, body=[*self.block(loop.body, may_fork=False), *self._polls(loop)])]

    def _as_settled(self, loop: For, may_fork: bool) -> Block:
        if loop.is_independent:
            return self.tasks.fork(loop, [], {}, integer(MOST_WORK), 1, self._in_one_thread, SharedSums())
        return [replace(loop, body=[*self.block(loop.body, may_fork), *self._polls(loop)])]

    def _in_best_order(self, loop: For) -> For:
        loop = self._interchanged(loop) or loop
        dependence, folds, scratch, _ = self._independence(loop)
        return loop if dependence or scratch or any(fold.needs_order for fold in folds) else ascending(loop)

    def _in_order(self, statements: Sequence[Statement]) -> Block:
        """Schedules loops that are known to be serial."""
        block: Block = []
        for statement in statements:
            if isinstance(statement, If | For):
                new = replace(statement, body=[*self._in_order(statement.body), *self._polls(statement)])
                block += with_forwarded_stores(new) if isinstance(new, For) else [new]
            else:
                block.append(statement)
        return block

    def _work(self, loop: For) -> Expr:
        """A loop's work, less what vectors save. Memory keeps them from saving as much, but for a short loop."""
        work, gain = self.costs.work(loop, variant_in(loop)), self._serial_time(loop) / self._time(loop)[0]
        is_cached = not has_loops(loop.body) and self.costs.most_trips(loop) <= _MOST_CACHED
        shift = min(max(as_int(gain).bit_length() - 2, 0), 2) + (is_cached and gain > 2)
        return work >> shift if (fixed := known(work)) is None else integer(fixed >> shift)

    def _serial_time(self, loop: For | While) -> float:
        return self.costs.scalar_time(loop, sum(map(self._serial_time, inner_loops(loop.body))))

    def _has_enough_trips(self, loop: For) -> bool:
        """With few trips, the threads are better used by an inner loop, if there is one that can."""
        inner = (s for s in nested(loop.body) if isinstance(s, For))
        trips = self.costs.most_trips(loop)
        return trips > _FEW_TRIPS // 8 or (trips > 1 and not any(map(self._forks_cheaply, inner)))

    def _forks_cheaply(self, loop: For) -> bool:
        dependence, _, _, sums = self._independence(loop)
        shared = None if dependence else shared_sums(loop, sums, as_int(self._time(loop)[0]))
        return shared is not None and not shared.private

    def _in_lanes(self, statements: Sequence[Statement]) -> Block:
        block: Block = []
        for statement in statements:
            if isinstance(statement, For | While):
                self._note(statement, "serial, within each lane of the loop round it")
            if isinstance(statement, If | For | While):
                block.append(replace(statement, body=[*self._in_lanes(statement.body), *self._polls(statement)]))
            else:
                block.append(statement)
        return block

    def _time_by_trips(self, loop: For | While) -> float:
        """The time of a loop that takes one trip after another, and runs its inner loops in the best way."""
        best_orders = (self._arranged(s) if isinstance(s, For) else s for s in inner_loops(loop.body))
        return self.costs.scalar_time(loop, sum(self._time(each)[0] for each in best_orders))

    def _best_time(self, loop: For | While) -> tuple[float, bool]:
        """The least time that a loop can take on one thread, and whether it is vectorized for that."""
        scalar = self._time_by_trips(loop)
        if not isinstance(loop, For) or not self._can_vectorize(loop):
            return scalar, False
        vector = self.costs.vector_time(loop, len(self._independence(loop).folds))
        is_marginal = vector < scalar < _LEAST_SCATTER_GAIN * vector
        if is_marginal and self._is_long(loop) and as_scatter(loop):
            return scalar, False
        return min(scalar, vector), vector < scalar

    def _is_long(self, loop: For) -> bool:
        """Whether it may be a large scatter, or one of the two parts of one."""
        return self.costs.most_trips(loop) >= LARGE_SCATTER // 2

    def _can_vectorize(self, loop: For) -> bool:
        dependence, _, scratch, _ = self._independence(loop)
        every = list(nested(loop.body))
        if dependence or scratch or any(isinstance(statement, Invoke) for statement in every):
            return False
        return sum(allocations(loop).values()) <= _MOST_PRIVATE

    def _widths(self, loop: For, folds: Sequence[Fold]) -> list[int]:
        """Several registers side by side hide the latency of a recurrence, or of a long chain of operations."""
        lanes, trips = register_lanes(loop), self.costs.trips(loop)
        size = sum(own_work(s.body) for s in nested([loop]) if isinstance(s, For | While))
        divergence = Divergence(loop)
        is_divergent = any(isinstance(s, For | While) and divergence.diverges(s) for s in nested(loop.body))
        # Each lane makes a scattered addition by itself, so many lanes are mostly more code.
        loaded = Dependents(lambda leaf: leaf.op == "load")
        scatters = any(isinstance(s, Store) and s.adds and s.index in loaded for s in nested(loop.body))
        most = min(4, host.vector_registers() // 4, 2 if is_divergent or scatters else 4)
        registers = max(
            count
            for count in (1, 2, 4)
            if count == 1 or (count <= most and count * size <= _MOST_UNROLLED and 2 * count * lanes <= trips)
        )
        if size > _MOST_UNROLLED // (8 if has_loops(loop.body) else 2):
            return [lanes * registers]
        return [lanes * registers, lanes]
