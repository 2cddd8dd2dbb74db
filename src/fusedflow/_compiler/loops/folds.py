"""Recognizes the locals that a loop carries only to reduce into, so that its iterations can run in any grouping.

A local's *family* is itself and the inner locals that its value passes through. It is a fold if the family is used for
nothing but its own updates, and these are all of one associative kind.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusedflow._compiler.loops.trees import LEAVES, Dependents, body_of, known, nested, operands, variant_in
from fusedflow._ir.op import State
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import INT64, Expr, literal, literal_value, require, select
from fusedflow._ir.statements import Assign, Check, For, Let, Local, Statement

Order = Callable[[Expr, Expr], Expr]
_COMBINE: dict[str, Order] = {
    "add": operator.add,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
}
_NEUTRAL = {"add": -0.0, "mul": 1, "xor": 0}
_RANGE_CHECKS = (arithmetic.fits_python_int, arithmetic.is_held_exactly)
_ORDERS: dict[str, Order] = {
    "greater": operator.gt,
    "less": operator.lt,
    "exceeds": arithmetic.exceeds,
    "undercuts": arithmetic.undercuts,
}
# With these a tie replaces the best so far. Each stands with the order in which it does not.
_WEAK_ORDERS: dict[str, Order] = {"at_least": operator.gt, "at_most": operator.lt}
#: A comparison of floats that replaces the best so far where it does not hold, and so for a NaN too.
TAKES_NAN = "unordered"
_PLAIN = {"set", "replace"}
_NARROW_SUM = "add as float32"


class Stamp(Local):
    """The iteration that a fold's state comes from, or -1. See `stamps.py`."""


@dataclass(frozen=True)
class Fold:
    """A reduction. The iterations may be cut into runs, whose results are then combined in order."""

    variables: tuple[Local, ...]
    #: The state that a run starts with, given the state before the loop.
    start: Callable[[State], State]
    #: Combines the state after some iterations with that of a later run, given the state before the loop too.
    combine: Callable[[State, State, State], State]
    #: If the order of the runs matters: whether an iteration has replaced the first variable, from new and old.
    replaces: Order | None = None
    #: If true, the last iteration to replace the state wins. Otherwise the first of the best does.
    is_last: bool = False

    @property
    def needs_order(self) -> bool:
        return self.replaces is not None or any(isinstance(variable, Stamp) for variable in self.variables)


@dataclass(frozen=True)
class _Update:
    """One way in which a family is updated."""

    kind: str
    #: For a replacement: the condition, and the new value.
    test: Expr | None = None
    value: Expr | None = None


def carried_locals(loop: For) -> list[Local]:
    """The locals that a loop assigns to, and that are declared outside it."""
    assigned, inner = dict.fromkeys(s.variable for s in nested(loop.body) if isinstance(s, Assign)), _declared_in(loop)
    return [variable for variable in assigned if variable not in inner]


def _declared_in(loop: For) -> set[Local]:
    return {s.variable for s in nested(loop.body) if isinstance(s, Assign) and s.declares}


def find_folds(loop: For) -> list[Fold] | Local:
    """The folds that account for all of a loop's carried locals, or else a local that is a true dependence."""
    families = {variable: Family(loop, variable) for variable in carried_locals(loop)}
    folds: list[Fold] = []
    pending = dict(families)
    # Extremes come first, since what rides on one looks like a local whose last update wins.
    for variable, family in sorted(families.items(), key=lambda pair: pair[1].kinds <= _PLAIN):
        if variable in pending and (fold := _with_riders(family, pending.values(), loop)):
            folds.append(fold)
            pending = {key: other for key, other in pending.items() if key not in fold.variables}
    simple: dict[Local, Fold] = {}
    for variable, family in pending.items():
        if (fold := family.simple_fold()) is None:
            return variable
        simple[variable] = fold
    for variable, family in families.items():
        if tags := [check.args[1] for check in family.checks if arithmetic.is_held_exactly.is_called_by(check)]:
            holders = [other for other in simple if families[other].is_used_by(tags)]
            if variable not in simple or len(holders) != 1 or holders[0] is variable or simple[holders[0]].replaces:
                return variable
            simple[variable] = _with_tag(simple[variable], simple.pop(holders[0]))
    return [*folds, *simple.values()]


def _with_riders(family: Family, others: Iterable[Family], loop: For) -> Fold | None:
    """What is replaced whenever the best value is, such as its position, is a part of the same state."""
    kind = min(family.kinds, default="")
    if not (family.keeps_last or (family.kinds == {kind} and kind in _ORDERS)):
        return None
    riders = [other for other in others if other is not family and other.rides_on(family)]
    # A rider may not take its value from the state, as the runner-up does from the best so far.
    values = [update.value for rider in riders for update in rider.updates]
    if not all(member.is_closed(riders) and not member.is_used_by(values) for member in (family, *riders)):
        return None
    variables = tuple(member.variable for member in (family, *riders))
    if not family.keeps_last:
        return _best_of(variables, _ORDERS[kind])
    stamps = (place for place, member in enumerate((family, *riders)) if member.is_stamp_of(loop))
    return None if (place := next(stamps, None)) is None else _latest_of(variables, place, _WEAK_ORDERS.get(kind))


def _latest_of(variables: tuple[Local, ...], stamp: int, is_better: Order | None) -> Fold:
    def combine(a: State, b: State, _: State) -> State:
        wins = b[stamp] > a[stamp]
        wins = wins if is_better is None else is_better(b[0], a[0]) | wins & ~is_better(a[0], b[0])
        return tuple(select(wins, new, old) for old, new in zip(a, b, strict=True))

    return Fold(variables, lambda before: before, combine)


def _best_of(variables: tuple[Local, ...], is_better: Order) -> Fold:
    def combine(a: State, b: State, _: State) -> State:
        wins = is_better(b[0], a[0])
        return tuple(select(wins, new, old) for old, new in zip(a, b, strict=True))

    return Fold(variables, lambda before: before, combine, is_better if variables[1:] else None)


def _with_blocks(statements: Sequence[Statement]) -> Iterator[tuple[Statement, int]]:
    for statement in statements:
        yield statement, id(statements)
        yield from _with_blocks(body_of(statement))


class Family:
    def __init__(self, loop: For, variable: Local) -> None:
        self.variable, self._loop, self._statements = variable, loop, list(_with_blocks(loop.body))
        self.members = {variable}
        self.updates: set[_Update] = set()
        #: The checks that it stays within what a kernel holds exactly.
        self.checks: list[Expr] = []
        self._grow(_declared_in(loop))
        self._seen: set[Expr] = set()
        self._assignments: list[tuple[Assign, int]] = []
        #: For each read of a member: its block, and how many assignments come before it.
        self._reads: dict[Expr, tuple[int, int]] = {}
        for statement, block in self._statements:
            if isinstance(statement, Let) and statement.value.op == "variable" and statement.value in self._uses:
                self._reads[statement.value] = block, len(self._assignments)
            elif isinstance(statement, Assign) and statement.variable in self.members:
                self._assignments.append((statement, block))
                self.updates.update(self._classify(statement.value))

    def _grow(self, inner: set[Local]) -> None:
        count = 0
        while count < len(self.members):
            count = len(self.members)
            self._uses = Dependents(lambda leaf: leaf.op == "variable" and leaf.payload in self.members)
            self.flows_into = functools.cache(self._find_flow)
            assignments = (s for s, _ in self._statements if isinstance(s, Assign) and s.variable in inner)
            self.members |= {s.variable for s in assignments if self.flows_into(s.value)}

    def _find_flow(self, value: Expr) -> bool:
        """Whether the value is computed from the family's, other than by a choice that depends on it."""
        if value.op == "select" and value in self._uses:
            return self.flows_into(value.args[1]) or self.flows_into(value.args[2])
        return value in self._uses

    def _classify(self, value: Expr) -> Iterator[_Update]:
        """The updates that lead from one of the family's values to this one."""
        uses = self._uses
        while value.op != "select" and value in uses and value.op not in LEAVES:
            if (earlier := self._before_narrow_sum(value)) is not None:
                yield _Update(_NARROW_SUM)
                value = earlier
                continue
            name = value.payload.__name__ if value.op == "call" else value.op
            inside = [place for place, arg in enumerate(value.args) if arg in uses]
            name = "add" if (name, inside) in (("sub", [0]), ("fma", [2])) else name
            # A part of a product of floats may overflow where the whole does not.
            name = "other" if name == "mul" and value.dtype.kind in "fc" else name
            yield _Update(name if name in _COMBINE and len(inside) == 1 else "other")
            value = value.args[inside[0]]
        if value.op == "select" and value in uses:
            if value in self._seen:
                return
            self._seen.add(value)
            test, new, old = value.args
            if self.flows_into(new) and self.flows_into(old):
                yield from [_Update("other")] if test in uses else []
                yield from self._classify(new)
                yield from self._classify(old)
                return
            holds, new, old = (False, old, new) if self.flows_into(new) else (True, new, old)
            while test.op == "xor" and test.args[1].op == "literal":
                holds, test = holds != literal_value(test.args[1]), test.args[0]
            if self.flows_into(old) and new not in uses:
                kind = self._order_of(test, holds, new, old) if test in uses else "replace"
                yield _Update(kind, test, new)
                yield from self._classify(old)
            else:
                yield _Update("other")
        elif value not in uses and value.op != "undefined":
            yield _Update("set", None, value)

    def _before_narrow_sum(self, value: Expr) -> Expr | None:
        """Finds `t` in `float64(float32(t) + x)`. A sum of float32s is held so if it may still be a Python number."""
        if value.op != "cast" or value.dtype != np.float64 or (total := value.args[0]).dtype != np.float32:
            return None
        while total.op in ("add", "sub"):
            inside = [arg for arg in total.args if arg in self._uses]
            if len(inside) != 1 or (total.op == "sub" and inside[0] is not total.args[0]):
                return None
            total = inside[0]
        return total.args[0] if total.op == "cast" and total.args[0].dtype == np.float64 else None

    @staticmethod
    def _order_of(test: Expr, holds: bool, new: Expr, old: Expr) -> str:
        if test.op == "call" and holds and test.args == (new, old) and test.payload.__name__ in _ORDERS:
            return str(test.payload.__name__)
        comparisons = [("lt", old, new), ("lt", new, old), ("le", old, new), ("le", new, old)]
        if holds:
            kinds = ["greater", "less", "at_least", "at_most"]
        else:
            kinds = [TAKES_NAN] * 4 if new.is_float else ["at_most", "at_least", "less", "greater"]
        return dict(zip(comparisons, kinds, strict=True)).get((test.op, *test.args), "other")  # type: ignore[arg-type]

    @property
    def kinds(self) -> set[str]:
        return {update.kind for update in self.updates}

    @property
    def keeps_last(self) -> bool:
        """Whether its last update wins, or the last of the best."""
        return self.kinds <= _PLAIN or any(self.kinds == {kind} for kind in _WEAK_ORDERS)

    def is_stamp_of(self, loop: For) -> bool:
        return isinstance(self.variable, Stamp) and all(update.value is loop.index for update in self.updates)

    def rides_on(self, other: Family) -> bool:
        """Whether its statements are the other's, but for the new values. Then the two are always replaced together."""
        if not self.kinds <= _PLAIN or len(self._assignments) != len(other._assignments):
            return False
        pairs = [
            (a, b) for (a, here), (b, there) in zip(self._assignments, other._assignments, strict=True) if here == there
        ]
        twins = {(a.variable, b.variable) for a, b in pairs} | {(self.variable, other.variable)}

        @functools.cache
        def are_alike(a: Expr, b: Expr) -> bool:
            if not (self.flows_into(a) and other.flows_into(b)):
                return self.flows_into(a) == other.flows_into(b) and (a.op == "undefined") == (b.op == "undefined")
            if a.op == b.op == "select":
                return a.args[0] is b.args[0] and all(map(are_alike, a.args[1:], b.args[1:]))
            return (a.payload, b.payload) in twins and self._reads.get(a, 0) == other._reads.get(b, 1)

        is_paired = len(pairs) == len(self._assignments) and len(twins) == len(self.members) == len(other.members)
        return is_paired and all(are_alike(a.value, b.value) for a, b in pairs)

    def is_used_by(self, values: Sequence[Expr | None]) -> bool:
        return any(value is not None and value in self._uses for value in values)

    def is_closed(self, riders: Sequence[Family] = ()) -> bool:
        """Whether nothing but the family's own updates, and those of its `riders`, use it."""
        allowed = self.members.union(*(rider.members for rider in riders))
        for statement, _ in self._statements:
            if isinstance(statement, Assign) and statement.variable in allowed:
                continue
            if isinstance(statement, Check) and any(test.is_called_by(statement.condition) for test in _RANGE_CHECKS):
                self.checks += [statement.condition] if statement.condition.args[0] in self._uses else []
            elif not (isinstance(statement, Let) and statement.value.op not in LEAVES):
                if any(operand in self._uses for operand in operands(statement)):
                    return False
                if getattr(getattr(statement, "condition", None), "payload", None) in self.members:
                    return False
        return True

    def simple_fold(self) -> Fold | None:
        kinds, variables = self.kinds, (self.variable,)
        if "or" in kinds:  # To set all of the bits is to OR them in.
            kinds = {"or" if _sets_all_bits(update) else update.kind for update in self.updates}
        if not self.is_closed() or (self.checks and kinds != {"add"}):
            return None
        if len(kinds) == 1 and (kind := min(kinds)) in _COMBINE:
            is_checked = any(map(arithmetic.fits_python_int.is_called_by, self.checks))
            return Fold(variables, _starter(kind), _combiner(_COMBINE[kind], is_checked))
        if kinds == {_NARROW_SUM}:
            return Fold(variables, _starter("add"), _combiner(_narrow_sum, is_checked=False))
        if not kinds <= _PLAIN:
            return None
        values = {update.value for update in self.updates}
        if len(values) <= 1 and not any(value in variant_in(self._loop) for value in values if value is not None):
            # A flag: it either keeps its value, or gets one other.
            return Fold(
                variables, lambda before: before, lambda a, b, before: (select(_differs(b[0], before[0]), b[0], a[0]),)
            )
        last = [s for s in self._loop.body if isinstance(s, Assign) and s.variable is self.variable][-1:]
        if last and last[0].value not in self._uses:
            return Fold(
                variables, lambda before: before, lambda _, b, __: b, lambda *_: literal(True, bool), is_last=True
            )
        return None


def _narrow_sum(a: Expr, b: Expr) -> Expr:
    """A run that has added nothing leaves the total unrounded."""
    total = (a.astype(np.dtype(np.float32)) + b.astype(np.dtype(np.float32))).astype(a.dtype)
    return select(_differs(b, literal(_NEUTRAL["add"], b.dtype)), total, a)


def _sets_all_bits(update: _Update) -> bool:
    return (
        update.kind in _PLAIN and update.value is not None and update.value.dtype == INT64 and known(update.value) == -1
    )


def _with_tag(total: Fold, tag: Fold) -> Fold:
    """A sum that may be of ints, but is held as a float."""

    def combine(a: State, b: State, before: State) -> State:
        (value,), (bits,) = total.combine(a[:1], b[:1], before[:1]), tag.combine(a[1:], b[1:], before[1:])
        return require(arithmetic.is_held_exactly(value, bits), value, arithmetic.INEXACT_INT), bits

    return Fold(total.variables + tag.variables, lambda old: total.start(old[:1]) + tag.start(old[1:]), combine)


def _differs(a: Expr, b: Expr) -> Expr:
    if a.is_complex:
        return _differs(a.real, b.real) | _differs(a.imag, b.imag)
    return a.bits.ne(b.bits) if a.is_float else a.ne(b)


def _starter(kind: str) -> Callable[[State], State]:
    """The other kinds are idempotent, so each run can start from the state before the loop."""
    return lambda before: (literal(_NEUTRAL[kind], before[0].dtype),) if kind in _NEUTRAL else before


def _combiner(function: Order, is_checked: bool) -> Callable[[State, State, State], State]:
    def combine(a: State, b: State, _: State) -> State:
        total = function(a[0], b[0])
        return (require(arithmetic.fits_python_int(total), total, arithmetic.INT_OVERFLOW) if is_checked else total,)

    return combine
