"""Range analysis of integer expressions: linear forms, and bounds on them by Fourier-Motzkin elimination.

Capture uses it to leave out checks that cannot fail, and the loop optimizer to tell that two accesses never meet.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedflow._base.sizes import as_int, computed
from fusedflow._base.walks import postorder
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import INT64, Expr, literal_value

# Elimination is exponential at worst. After this many steps a query makes do with intervals.
_MOST_STEPS = 400
_ORDER = itertools.count()


@dataclass(eq=False)
class Atom:
    """An integer that is not a linear function of others. What is known of it refers only to older atoms."""

    low: int
    high: int
    #: Forms that are never negative.
    facts: Sequence[Linear] = ()
    #: If not empty, it equals one of these forms, and then the facts beside that form hold.
    cases: Sequence[tuple[Linear, Sequence[Linear]]] = ()
    order: int = field(default_factory=_ORDER.__next__)


class Linear(NamedTuple):
    """`offset` plus a multiple of each atom. The terms are ordered from the oldest atom to the newest."""

    offset: int
    terms: tuple[tuple[Atom, int], ...] = ()

    def plus(self, other: Linear | int, times: int = 1) -> Linear:
        if isinstance(other, int):
            return Linear(self.offset + other * times, self.terms)
        if not other.terms:
            return Linear(self.offset + other.offset * times, self.terms)
        terms = dict(self.terms)
        for atom, weight in other.terms:
            terms[atom] = terms.get(atom, 0) + weight * times
        ordered = sorted((term for term in terms.items() if term[1]), key=lambda term: term[0].order)
        return Linear(self.offset + other.offset * times, tuple(ordered))

    def minus(self, other: Linear | int) -> Linear:
        return self.plus(other, -1)

    def times(self, factor: int) -> Linear:
        terms = [(atom, weight * factor) for atom, weight in self.terms] if factor else []
        return Linear(self.offset * factor, tuple(terms))

    def weight(self, atom: Atom) -> int:
        return dict(self.terms).get(atom, 0)


Facts = Sequence[Linear]


def _of(atom: Atom) -> Linear:
    return Linear(0, ((atom, 1),))


def lowest(form: Linear, facts: Facts = (), goal: float = math.inf) -> int:
    """A lower bound on `form`, given that no fact is negative. The search stops once the bound reaches `goal`."""
    steps = itertools.count()

    def search(form: Linear, facts: Facts, goal: float) -> int:
        best = form.offset + sum(weight * (atom.low if weight > 0 else atom.high) for atom, weight in form.terms)
        if best >= goal or not form.terms or next(steps) > _MOST_STEPS:
            return best
        (atom, weight), rest = form.terms[-1], Linear(form.offset, form.terms[:-1])
        for fact in (*facts, *atom.facts):
            if fact.terms and fact.terms[-1][0] is atom and fact.terms[-1][1] * weight > 0 and best < goal:
                scale = abs(fact.terms[-1][1])
                scaled = search(form.times(scale).plus(fact, -abs(weight)), facts, (goal - 1) * scale + 1)
                best = max(best, -(-scaled // scale))
        if atom.cases and best < goal:
            cases = (search(rest.plus(case, weight), (*facts, *known), goal) for case, known in atom.cases)
            best = max(best, min(cases))
        if rest.terms and best < goal:
            best = max(best, search(rest.plus(atom.low if weight > 0 else atom.high, weight), facts, goal))
        return best

    return search(form, facts, goal)


def highest(form: Linear, facts: Facts = ()) -> int:
    return -lowest(form.times(-1), facts)


def is_nonnegative(form: Linear, facts: Facts = ()) -> bool:
    return lowest(form, facts, 0) >= 0


def intervals(form: Linear, facts: Facts = ()) -> Iterator[tuple[int, int]]:
    """Bounds on `form` in each case of the choices within it. Those of a wrapped index lie far apart."""
    choices = [atom for each in (form, *facts) for atom, _ in each.terms if atom.cases]
    if any(not fact.terms and fact.offset < 0 for fact in facts):
        return
    if not choices:
        low, high = lowest(form, facts), highest(form, facts)
        yield from [(low, high)] if low <= high else []
        return
    atom = max(choices, key=lambda atom: atom.order)
    for case, known in atom.cases:
        chosen, *given = (each.plus(case.minus(_of(atom)), each.weight(atom)) for each in (form, *facts, *known))
        yield from intervals(chosen, given)


def is_nonzero(form: Linear) -> bool:
    divisor = computed(math.gcd, *(weight for _, weight in form.terms))
    if divisor and form.offset % divisor:
        return True
    return is_nonnegative(form.minus(1)) or is_nonnegative(form.times(-1).minus(1))


@dataclass(eq=False)
class Bounds:
    """The payload of a leaf whose value lies from `start` up to, but not including, `stop`."""

    start: Expr
    stop: Expr


def _is_integer(expr: Expr) -> bool:
    return expr.dtype.kind in "biu"


def _limits(expr: Expr) -> tuple[int, int]:
    count = 2 if expr.dtype.kind == "b" else 256**expr.dtype.itemsize
    return (-count // 2, count // 2 - 1) if expr.dtype.kind == "i" else (0, count - 1)


class Ranges:
    """The forms of expressions. If `ignores_overflow`, they are equal to the values only modulo 2 ** 64."""

    def __init__(self, ignores_overflow: bool = False) -> None:
        self._forms: dict[Expr, Linear] = {}
        self._ignores_overflow = ignores_overflow

    def form(self, root: Expr) -> Linear:
        if root in self._forms:
            return self._forms[root]

        def operands(expr: Expr) -> Iterable[Expr]:
            if isinstance(expr.payload, Bounds):
                return expr.payload.start, expr.payload.stop
            return [] if expr.op == "load" else list(filter(_is_integer, expr.args))

        for expr in postorder([root], operands, self._forms):
            self._forms[expr] = self._derive(expr) or _of(Atom(*_limits(expr)))
        return self._forms[root]

    def assume(self, leaf: Expr, low: int, high: int) -> Linear:
        """Returns the form of a leaf, which is taken to lie within these limits unless it has been met before."""
        return self._forms.setdefault(leaf, _of(Atom(low, high)))

    def interval(self, expr: Expr, facts: Facts = ()) -> tuple[int, int]:
        return lowest(self.form(expr), facts), highest(self.form(expr), facts)

    def decide(self, condition: Expr, facts: Facts = ()) -> bool | None:
        """The value that a condition always has, or None if that is not known."""
        if condition.op == "literal":
            return bool(literal_value(condition))
        if condition.op in ("and", "or"):
            sides, is_or = [self.decide(side, facts) for side in condition.args], condition.op == "or"
            return is_or if is_or in sides else None if None in sides else not is_or
        for outcome in (True, False):
            if any(is_nonnegative(fact.times(-1).minus(1), facts) for fact in self.facts(condition, not outcome)):
                return outcome
            if self._is_conjunction(condition, outcome) and all(
                is_nonnegative(fact, facts) for fact in self.facts(condition, outcome)
            ):
                return outcome
        return None

    def _is_conjunction(self, condition: Expr, outcome: bool) -> bool:
        """Whether the facts of an outcome say all that it does."""
        is_pair = condition.op == ("eq" if outcome else "ne") or (outcome and self._is_index_test(condition))
        return is_pair and bool(self.facts(condition, outcome))

    def _is_index_test(self, condition: Expr) -> bool:
        """Whether it is `0 <= x < n`, written as one unsigned comparison."""
        args = condition.args
        is_unsigned = condition.op == "lt" and all(arg.op == "bitcast" and arg.args[0].dtype == INT64 for arg in args)
        return is_unsigned and is_nonnegative(self.form(args[1].args[0]))

    def facts(self, condition: Expr, outcome: bool = True) -> list[Linear]:
        """Forms that are not negative if the condition has that outcome."""
        op, args = condition.op, condition.args
        if op == "xor" and args[1].op == "literal":
            return self.facts(args[0], outcome != literal_value(args[1]))
        if op == ("and" if outcome else "or"):
            return [*self.facts(args[0], outcome), *self.facts(args[1], outcome)]
        if self._is_index_test(condition):
            index, size = (self.form(arg.args[0]) for arg in args)
            return [index, size.minus(index).minus(1)] if outcome else []
        if op not in ("lt", "le", "eq", "ne") or args[0].dtype.kind not in "iu":
            return []
        gap = self.form(args[1]).minus(self.form(args[0]))
        if op in ("lt", "le"):
            return [gap.minus(op == "lt") if outcome else gap.times(-1).minus(op == "le")]
        if outcome == (op == "eq"):
            return [gap, gap.times(-1)]
        return [side.minus(1) for side in (gap, gap.times(-1)) if is_nonnegative(side)]

    def _derive(self, expr: Expr) -> Linear | None:
        if expr.op == "literal":
            return Linear(as_int(literal_value(expr)))
        if isinstance(expr.payload, Bounds):
            start, stop = self._forms[expr.payload.start], self._forms[expr.payload.stop]
            atom = Atom(lowest(start), highest(stop) - 1)
            atom.facts = _of(atom).minus(start), stop.minus(_of(atom)).minus(1)
            return _of(atom)
        if expr.op == "load" or expr.dtype.kind == "b" or not all(map(_is_integer, expr.args)):
            return None
        found = self._arithmetic(expr, *(self._forms[arg] for arg in expr.args))
        if found is None or (self._ignores_overflow and expr.dtype == INT64):
            return found
        low, high = _limits(expr)
        return found if is_nonnegative(found.minus(low)) and is_nonnegative(Linear(high).minus(found)) else None

    def _arithmetic(self, expr: Expr, *forms: Linear) -> Linear | None:
        """The result in unbounded integers."""
        match expr.op, forms:
            case "add" | "sub", (a, b):
                return a.plus(b, 1 if expr.op == "add" else -1)
            case "mul", (a, b) if not a.terms or not b.terms:
                return b.times(a.offset) if not a.terms else a.times(b.offset)
            case "mul", (a, b):
                corners = [x * y for x in (lowest(a), highest(a)) for y in (lowest(b), highest(b))]
                return _of(Atom(min(corners), max(corners)))
            case "cast", (a,):
                return a
            case "and", _ if limits := [highest(form) for form in forms if is_nonnegative(form)]:
                return _of(Atom(0, min(limits)))
            case "or" | "xor", _ if all(map(is_nonnegative, forms)):
                return _of(Atom(0, 2 ** max(map(highest, forms)).bit_length() - 1))
            case "shl", (a, b) if not b.terms and 0 <= b.offset < 64:
                return a.times(2**b.offset)
            case "shr", (a, b) if not b.terms and 0 <= b.offset < 64:
                return _quotient(a, 2**b.offset)
            case "select", (_, a, b):
                return self._choice(expr.args[0], a, b)
            case "require", (_, a) if arithmetic.fits_python_int.is_called_by(expr.args[0]):
                limit = arithmetic.PYTHON_INT_LIMIT
                low, high = max(lowest(a), -limit), min(highest(a), limit)
                return a if self._ignores_overflow else _of(Atom(low, high, cases=[(a, ())]))
            case "require", (_, a):
                return a
            case "call", (a, b) if expr.payload.__name__ in ("maximum", "minimum"):
                is_first = (
                    expr.args[0] >= expr.args[1] if expr.payload.__name__ == "maximum" else expr.args[0] <= expr.args[1]
                )
                return self._choice(is_first, a, b)
            case "call", (a, b) if is_nonnegative(b.minus(1)):
                return _division(expr.payload.__name__, a, b)
        return None

    def _choice(self, condition: Expr, if_true: Linear, if_false: Linear) -> Linear:
        if (outcome := self.decide(condition)) is not None:
            return if_true if outcome else if_false
        cases = [(if_true, self.facts(condition)), (if_false, self.facts(condition, False))]
        return _of(Atom(min(lowest(*case) for case in cases), max(highest(*case) for case in cases), cases=cases))


def _quotient(dividend: Linear, divisor: int) -> Linear:
    atom = Atom(lowest(dividend) // divisor, highest(dividend) // divisor)
    rest = dividend.plus(_of(atom), -divisor)
    atom.facts = rest, Linear(divisor - 1).minus(rest)
    return _of(atom)


def _division(name: str, dividend: Linear, divisor: Linear) -> Linear | None:
    """The form of a floored quotient or a remainder, by a positive divisor."""
    if name == "remainder":
        atom = Atom(0, highest(divisor) - 1)
        atom.facts = [last := divisor.minus(_of(atom)).minus(1)]
        if is_nonnegative(dividend.plus(divisor)) and is_nonnegative(divisor.times(2).minus(dividend).minus(1)):
            wrapped = (dividend.plus(divisor, turns) for turns in (1, 0, -1))
            atom.cases = [(each, (each, last.plus(_of(atom)).minus(each))) for each in wrapped]
        return _of(atom)
    if name != "floor_divide":
        return None
    if divisor.terms:
        return _of(Atom(min(lowest(dividend), 0), max(highest(dividend), 0)))
    return _quotient(dividend, divisor.offset)
