"""Tiles a time loop over stencils, in which each row needs a few of its neighbours from the sweep before.

Each sweep *lags* behind the one before it, by as many rows as it reaches. A *wave* can then take a few rows through
several steps while they are in cache. For threads, the rows are cut into *bands* (split tiling). A band shrinks at both
ends by each sweep's lag, and so needs no other. A second phase fills the gaps that this leaves round the seams.
The rows form a ring, whose last is next to its first, so a periodic boundary is one more seam.

Every element is computed once, from the same values as before.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.folds import carried_locals
from fusedflow._compiler.loops.step_totals import StepTotals, Total
from fusedflow._compiler.loops.transforms import interchanged
from fusedflow._compiler.loops.trees import (
    ZERO,
    Dependents,
    Layout,
    Substitution,
    accesses,
    counter,
    integer,
    leaves_in,
    nested,
    operands,
    passed_to_calls,
    read,
)
from fusedflow._ir.ranges import Linear, Ranges, highest, intervals, lowest
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.statements import Allocate, Assign, Block, Check, For, If, Let, Local, Memory, Statement, Store

# A wave advances by at least this many bytes of all arrays together, which dwarfs the cost of finding its bounds.
_WAVE_BYTES = 16 << 10
# With 16 steps at a time, memory is no longer the limit. A band has to be wider for more.
_FEWEST_STEPS, _MOST_STEPS = 3, 16
_FEWEST_BANDS, _MOST_BANDS = 6, 32
# The rows that one access may reach from one row of a sweep differ by no more than this, in each of so many cases.
_FARTHEST, _MOST_CASES = 64, 64


@dataclass(eq=False)
class _Unit:
    """A part of a step that is placed as a whole: a sweep over rows, or statements that stay near one row."""

    statements: Block
    sweep: For | None
    #: Its row. For a sweep, that of the first iteration.
    row: Expr
    #: Each array that it touches, how many rows away, and whether it writes there.
    touched: set[tuple[Memory, int, bool]]
    #: Whether each of its rows is known to exist. One that does not has no place in a ring.
    is_inside: bool
    totals: Sequence[Total]
    lag: int = 0

    def lags_after(self, other: "_Unit") -> Iterator[int]:
        """The lag that each dependence on an earlier unit calls for."""
        for memory, offset, writes in self.touched:
            clashing = (at for theirs, at, is_store in other.touched if theirs is memory and (writes or is_store))
            yield from (other.lag + abs(offset - at) for at in clashing)


@dataclass
class _Waiting:
    """A statement that needs a total over all rows."""

    statement: Statement


#: A step's body: its scalar statements as they were, and units in place of the rest.
_Step = list["Statement | _Unit | _Waiting | tuple[Expr, _Step]"]


class _NotSkewedError(Exception):
    pass


def _row_axis(layout: Layout) -> int:
    long = [axis for axis, size in enumerate(layout.shape) if size > SHORT]
    if not long:
        raise _NotSkewedError
    return max(long, key=lambda axis: abs(layout.strides[axis]))


def _private(step: Sequence[Statement]) -> set[Memory]:
    """The arrays that are allocated within a step's loops."""
    loops = (statement for statement in nested(step) if isinstance(statement, For))
    return {statement.memory for loop in loops for statement in nested(loop.body) if isinstance(statement, Allocate)}


class _Analysis:
    """Divides a time loop's body into units, and finds their lags."""

    def __init__(self, loop: For) -> None:
        self._loop, self._ranges = loop, Ranges(ignores_overflow=True)
        every = list(accesses(nested(loop.body)))
        self.layouts: dict[Memory, Layout] = {access.memory: access.subscript.payload for access in every}
        if any(access.subscript.payload != self.layouts[access.memory] for access in every):
            raise _NotSkewedError
        stored = {access.memory for access in every if isinstance(access.statement, Store)}
        # A record of the steps may be filled in any order, if each writes a part of its own and none reads it.
        records = {memory for memory in stored if sum(access.memory is memory for access in every) == 1}
        self._updated = stored - (records - conflicts(loop).keys() if records else records)
        self.totals = StepTotals(loop, Layout((2 * _MOST_BANDS, _MOST_STEPS), (_MOST_STEPS, 1)))
        if not self.totals.can_wait:
            raise _NotSkewedError
        self._updated -= self.totals.arrays()
        moves = Dependents(lambda leaf: leaf is loop.index or leaf.op == "variable")
        #: The arrays that every step comes back to. A record, or a table with a row for each step, gains nothing.
        self.revisited = self._updated | {access.memory for access in every if access.subscript not in moves}
        self._loads = {a.statement.value for a in every if isinstance(a.statement, Let) and a.memory in self._updated}
        self._is_loaded = Dependents(self._loads.__contains__)
        updated = [self.layouts[memory] for memory in self._updated - _private(loop.body)]
        self.rows = max((layout.shape[_row_axis(layout)] for layout in updated), default=0)
        self.wraps = False
        self.units: list[_Unit] = []
        self.allocations: Block = [total.allocation() for total in self.totals.all]
        self.step = self._divided(loop.body)
        for at, unit in enumerate(self.units):
            unit.lag = max((lag for earlier in self.units[:at] for lag in unit.lags_after(earlier)), default=0)
        #: How far each step lags behind the one before.
        self.skew = max([1, *(lag - b.lag for a in self.units for b in self.units for lag in b.lags_after(a))])
        # Every wave repeats the rest of each step, which only a sweep over many of the rows can pay for.
        lengths = (self._ranges.form(unit.sweep.stop) for unit in self.units if unit.sweep)
        has_long_sweep = any(not length.terms and SHORT * length.offset >= self.rows for length in lengths)
        if not self.rows or not has_long_sweep or passed_to_calls(loop.body):
            raise _NotSkewedError
        if self.wraps and not all(unit.is_inside for unit in self.units):
            raise _NotSkewedError

    def _divided(self, statements: Sequence[Statement]) -> _Step:
        step: _Step = []
        loads: Block = []
        for statement in statements:
            if isinstance(statement, Allocate):
                self.allocations.append(statement)
            elif self.totals.waits(statement):
                if any(operand in self._is_loaded for each in nested([statement]) for operand in operands(each)):
                    raise _NotSkewedError
                step.append(_Waiting(statement))
            elif isinstance(statement, Let) and statement.value in self._is_loaded:
                loads.append(statement)
            elif isinstance(statement, Store | For) or (loads and isinstance(statement, If)):
                self.units.append(unit := self._unit([*loads, statement]))
                step.append(unit)
                loads = []
            elif any(operand in self._is_loaded for operand in operands(statement)):
                raise _NotSkewedError
            elif isinstance(statement, If):
                step.append((statement.condition, self._divided(statement.body)))
            elif isinstance(statement, Let | Assign | Check):
                step.append(statement)
            else:
                raise _NotSkewedError
        return step

    def _unit(self, statements: Block) -> _Unit:
        totals = self.totals.of(last := statements[-1])
        if isinstance(last, For):
            statements[-1] = last = interchanged(last) or last
        every, own = list(nested(statements)), leaves_in(statements)
        is_own, is_foreign = Dependents(own.__contains__), Dependents((self._loads - own).__contains__)
        if (not totals and carried_locals(replace(self._loop, body=statements))) or any(
            operand in is_foreign for statement in every for operand in operands(statement)
        ):
            raise _NotSkewedError
        shared = self._updated - {statement.memory for statement in every if isinstance(statement, Allocate)}
        found = sorted((a for a in accesses(every) if a.memory in shared), key=lambda a: isinstance(a.statement, Let))
        rows = [access.subscript.args[_row_axis(access.subscript.payload)] for access in found]
        row, sweep = rows[0] if rows else ZERO, None
        centre = self._ranges.form(row)
        if isinstance(last, For) and row in is_own and len(statements) > 1:
            # It needs the loads before it, so it cannot be cut into parts. Such is a margin that repeats an edge.
            centre = self._ranges.form(row := Substitution({last.index: ZERO})(row))
        elif isinstance(last, For) and row in is_own:
            row, sweep = Substitution({last.index: ZERO})(row), last
            is_serial = conflicts(last) or (carried_locals(last) and not totals)
            if is_serial or centre != self._ranges.form(row + last.index):
                raise _NotSkewedError
        if row in is_own:
            raise _NotSkewedError
        touched = {
            (access.memory, offset, isinstance(access.statement, Store))
            for access, each in zip(found, rows, strict=True)
            for offset in self._offsets(self._ranges.form(each).minus(centre))
        }
        always = [*statements, *(sweep.body if sweep else ())]
        is_inside = not found or any(found[0].statement is statement for statement in always)
        is_inside |= lowest(centre) >= 0 and highest(centre) < self.rows
        return _Unit(statements, sweep, row, touched, is_inside, totals)

    def _offsets(self, distance: Linear) -> Iterator[int]:
        """The extremes of a distance in rows, by the shorter way round the ring."""
        for count, (low, high) in enumerate(intervals(distance)):
            if high - low > _FARTHEST or count > _MOST_CASES:
                raise _NotSkewedError
            turns = round(low / self.rows)
            self.wraps |= turns != 0
            yield from (low - turns * self.rows, high - turns * self.rows)


def _rebuilt(step: _Step, replacement: Callable[[_Unit], Block], has_totals: bool) -> Block:
    block: Block = []
    for part in step:
        if isinstance(part, tuple):
            block.append(If(part[0], _rebuilt(part[1], replacement, has_totals)))
        elif isinstance(part, _Waiting):
            block += [part.statement] if has_totals else []
        else:
            block += replacement(part) if isinstance(part, _Unit) else [part]
    return block


def _restricted(unit: _Unit, start: Expr, stop: Expr, rows: int) -> Block:
    """The part of a unit in these rows. What lies before the first row or after the last counts as in that row."""
    if (sweep := unit.sweep) is None:
        row = at_most(at_least(unit.row, 0), rows - 1)
        return [If((start <= row) & (row < stop), unit.statements)]

    def iterations_before(edge: Expr) -> Expr:
        within = at_most(at_least(edge - unit.row, 0), sweep.stop)
        return select(edge <= 0, ZERO, select(edge >= rows, sweep.stop, within))

    first = iterations_before(start)
    index = counter(trips := iterations_before(stop) - first)
    body = Substitution({sweep.index: first + index}).block(sweep.body)
    return [If(trips > 0, [replace(sweep, index=index, stop=trips, body=body)])]


class _Tiles(NamedTuple):
    steps: int
    bands: int
    #: The rows by which a wave advances.
    wave: int


def _choose_tiles(found: _Analysis, cache_bytes: int) -> _Tiles | None:
    """As many steps as leave enough bands, and let the waves of several threads stay in the cache."""
    total = sum(memory.dtype.itemsize * abs(found.layouts[memory].span) for memory in found.revisited)
    row_bytes, lag = max(total // found.rows, 1), max(unit.lag for unit in found.units)
    wave = -(-_WAVE_BYTES // row_bytes)
    deepest = min(cache_bytes // (4 * row_bytes) - wave, found.rows // (2 * _FEWEST_BANDS))
    steps = min((deepest - lag) // found.skew + 1, _MOST_STEPS)
    if steps < _FEWEST_STEPS or 2 * total < cache_bytes:
        return None
    return _Tiles(steps, min(found.rows // (2 * ((steps - 1) * found.skew + lag)), _MOST_BANDS), wave)


def _loop(trips: Expr, body: Callable[[Expr], Block], is_independent: bool = False) -> For:
    index = counter(trips)
    return For(index, ZERO, trips, body(index), is_independent=is_independent)


def _round_the_ring(unit: _Unit, start: Expr, stop: Expr, rows: int) -> Block:
    """The part of a unit in these rows, of which the negative ones count from the end."""
    turns = 1 + (start < 0).astype(INT64)
    return [_loop(turns, lambda turn: _restricted(unit, start + turn * rows, stop + turn * rows, rows))]


def skewed_in_time(loop: For, cache_bytes: int) -> Block | None:
    """Statements that do what `loop` does, in tiles. None if its rows need distant ones, or if tiles would not pay."""
    try:
        found = _Analysis(loop)
    except _NotSkewedError:
        return None
    if not (tiles := _choose_tiles(found, cache_bytes)):
        return None

    def steps(block: Expr, part: Callable[[Expr, _Unit], Block], copies: Mapping[Local, Local] | None) -> For:
        """Without `copies` of the carried locals, it is the pass that follows all of the bands."""

        def step(number: Expr) -> Block:
            body = _rebuilt(found.step, lambda unit: part(number, unit), has_totals=copies is None)
            return Substitution({loop.index: done + number}, copies, copies_leaves=True).block(body)

        done = block * tiles.steps
        return _loop(at_most(loop.stop - done, tiles.steps), step)

    def band(block: Expr, starts: Mapping[Local, Expr], phase: Expr, place: Expr) -> Block:
        low, high = (edge * found.rows / tiles.bands for edge in (place, place + 1 - phase))
        inwards, own = 1 - 2 * phase, phase * tiles.bands + place

        def wave(number: Expr) -> Block:
            def part(step: Expr, unit: _Unit) -> Block:
                lag = step * found.skew + unit.lag
                start = low + number * tiles.wave - lag
                stop = at_most(start + tiles.wave, high - inwards * lag)
                statements = _round_the_ring(unit, at_least(start, low + inwards * lag), stop, found.rows)
                for total in unit.totals:
                    statements = total.round_part(statements, own, step)
                return statements

            # Each wave counts the steps in locals of its own.
            copies = {variable: Local(variable.dtype, location=variable.location) for variable in starts}
            return [*(Assign(copies[v], x, declares=True) for v, x in starts.items()), steps(block, part, copies)]

        waves = _loop(integer(-(-found.rows // (tiles.bands * tiles.wave))), wave)
        return [*(total.reset(own) for total in found.totals.all), waves]

    def combined(step: Expr, unit: _Unit) -> Block:
        return [total.combined(integer(2 * tiles.bands), step) for total in unit.totals]

    def block_of_steps(block: Expr) -> Block:
        before: Block = []
        starts = {variable: read(variable, before) for variable in carried_locals(loop)}
        bands = integer(tiles.bands)
        phases = _loop(integer(2), lambda phase: [_loop(bands, lambda at: band(block, starts, phase, at), True)])
        return [*before, phases, steps(block, combined, None)]

    return [*found.allocations, _loop((loop.stop - 1) / tiles.steps + 1, block_of_steps)]
