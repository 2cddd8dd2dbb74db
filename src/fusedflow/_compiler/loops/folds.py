"""Recognizes the locals that a loop carries only to reduce into, so that its iterations can run in any grouping.

A local's *family* is itself and the inner locals that its value passes through. It is a fold if the family is used for
nothing but its own updates, and these are all of one associative kind.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusedflow._compiler.loops.trees import LEAVES, Dependents, body_of, nested, operands, variant_in
from fusedflow._ir.op import State
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import Expr, literal, require, select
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
_ORDERS: dict[str, Order] = {
    "greater": operator.gt,
    "less": operator.lt,
    "exceeds": arithmetic.exceeds,
    "undercuts": arithmetic.undercuts,
}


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


@dataclass(frozen=True)
class _Update:
    """One way in which a family is updated."""

    kind: str
    #: For a replacement: the condition, the new value, and all else that decides whether it happens.
    test: Expr | None = None
    value: Expr | None = None
    guards: tuple[object, ...] = ()


def carried_locals(loop: For) -> list[Local]:
    """The locals that a loop assigns to, and that are declared outside it."""
    assigned, inner = dict.fromkeys(s.variable for s in nested(loop.body) if isinstance(s, Assign)), _declared_in(loop)
    return [variable for variable in assigned if variable not in inner]


def _declared_in(loop: For) -> set[Local]:
    return {s.variable for s in nested(loop.body) if isinstance(s, Assign) and s.declares}


def find_folds(loop: For) -> list[Fold] | Local:
    """The folds that account for all of a loop's carried locals, or else a local that is a true dependence."""
    inner = _declared_in(loop)
    families = {variable: _Family(loop, variable, inner) for variable in carried_locals(loop)}
    folds: list[Fold] = []
    pending = dict(families)
    for variable, family in families.items():
        best = [update for update in family.updates if update.kind in _ORDERS]
        if best and {update.kind for update in family.updates} == {best[0].kind}:
            # What is replaced whenever the best value is, such as its position, is a part of the same state.
            same = {_Update("replace", best[0].test, None, best[0].guards)} if len(best) == 1 else None
            riders = [other for other in pending.values() if {replace(u, value=None) for u in other.updates} == same]
            # A rider may not take its value from the state, as the runner-up does from the best so far.
            values = [update.value for rider in riders for update in rider.updates]
            if all(member.is_closed(riders) and not member.is_used_by(values) for member in (family, *riders)):
                folds.append(_best_of((variable, *(rider.variable for rider in riders)), _ORDERS[best[0].kind]))
                pending = {key: other for key, other in pending.items() if key not in folds[-1].variables}
    for variable, family in pending.items():
        if (fold := family.simple_fold()) is None:
            return variable
        folds.append(fold)
    return folds


def _best_of(variables: tuple[Local, ...], is_better: Order) -> Fold:
    def combine(a: State, b: State, _: State) -> State:
        wins = is_better(b[0], a[0])
        return tuple(select(wins, new, old) for old, new in zip(a, b, strict=True))

    return Fold(variables, lambda before: before, combine, is_better if variables[1:] else None)


def _with_blocks(statements: Sequence[Statement]) -> Iterator[tuple[Statement, int]]:
    for statement in statements:
        yield statement, id(statements)
        yield from _with_blocks(body_of(statement))


class _Family:
    def __init__(self, loop: For, variable: Local, inner: set[Local]) -> None:
        self.variable, self._loop, self._statements = variable, loop, list(_with_blocks(loop.body))
        self.members = {variable}
        self.updates: set[_Update] = set()
        self.is_checked = False
        self._guards: dict[Expr, set[tuple[object, ...]]] = defaultdict(set)
        self._grow(inner)
        for statement, block in self._statements:
            if isinstance(statement, Assign) and statement.variable in self.members:
                self.updates.update(self._classify(statement.value, (block,)))

    def _grow(self, inner: set[Local]) -> None:
        count = 0
        while count < len(self.members):
            count = len(self.members)
            self._uses = Dependents(lambda leaf: leaf.op == "variable" and leaf.payload in self.members)
            self._flows_into = functools.cache(self._find_flow)
            assignments = (s for s, _ in self._statements if isinstance(s, Assign) and s.variable in inner)
            self.members |= {s.variable for s in assignments if self._flows_into(s.value)}

    def _find_flow(self, value: Expr) -> bool:
        """Whether the value is computed from the family's, other than by a choice that depends on it."""
        if value.op == "select" and value in self._uses:
            return self._flows_into(value.args[1]) or self._flows_into(value.args[2])
        return value in self._uses

    def _classify(self, value: Expr, guards: tuple[object, ...]) -> Iterator[_Update]:
        """The updates that lead from one of the family's values to this one."""
        uses = self._uses
        while value.op != "select" and value in uses and value.op not in LEAVES:
            name = value.payload.__name__ if value.op == "call" else value.op
            inside = [place for place, arg in enumerate(value.args) if arg in uses]
            name = "add" if (name, inside) in (("sub", [0]), ("fma", [2])) else name
            yield _Update(name if name in _COMBINE and len(inside) == 1 else "other")
            value = value.args[inside[0]]
        if value.op == "select" and value in uses:
            # Choices in a row share their operands. Two paths to one tell as much as all, which may be millions.
            if guards in (seen := self._guards[value]) or len(seen) > 1:
                return
            seen.add(guards)
            test, new, old = value.args
            if self._flows_into(new) and self._flows_into(old):
                yield from [_Update("other")] if test in uses else []
                yield from self._classify(new, (*guards, test, True))
                yield from self._classify(old, (*guards, test, False))
            elif self._flows_into(old) and new not in uses:
                yield _Update(self._order_of(test, new, old) if test in uses else "replace", test, new, guards)
                yield from self._classify(old, guards)
            else:
                yield _Update("other")
        elif value not in uses and value.op != "undefined":
            yield _Update("set", None, value, guards)

    @staticmethod
    def _order_of(test: Expr, new: Expr, old: Expr) -> str:
        if test.op == "call" and test.args == (new, old) and test.payload.__name__ in _ORDERS:
            return str(test.payload.__name__)
        orders: dict[tuple[object, ...], str] = {("lt", old, new): "greater", ("lt", new, old): "less"}
        return orders.get((test.op, *test.args), "other")

    def is_used_by(self, values: Sequence[Expr | None]) -> bool:
        return any(value is not None and value in self._uses for value in values)

    def is_closed(self, riders: Sequence[_Family] = ()) -> bool:
        """Whether nothing but the family's own updates, and those of its `riders`, use it."""
        allowed = self.members.union(*(rider.members for rider in riders))
        for statement, _ in self._statements:
            if isinstance(statement, Assign) and statement.variable in allowed:
                continue
            if isinstance(statement, Check) and arithmetic.fits_python_int.is_called_by(statement.condition):
                self.is_checked |= statement.condition in self._uses
            elif not (isinstance(statement, Let) and statement.value.op not in LEAVES):
                if any(operand in self._uses for operand in operands(statement)):
                    return False
                if getattr(getattr(statement, "condition", None), "payload", None) in self.members:
                    return False
        return True

    def simple_fold(self) -> Fold | None:
        kinds, variables = {update.kind for update in self.updates}, (self.variable,)
        if not self.is_closed() or (self.is_checked and kinds != {"add"}):
            return None
        if len(kinds) == 1 and (kind := min(kinds)) in _COMBINE:
            return Fold(variables, _starter(kind), _combiner(_COMBINE[kind], self.is_checked))
        if not kinds <= {"set", "replace"}:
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
