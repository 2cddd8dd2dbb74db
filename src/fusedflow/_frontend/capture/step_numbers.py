"""Branches and arguments that a step number decides. A capture may *open* them, so that it serves any step.

The prologue knows which side of such a branch is taken. So it chooses between the sides' numbers itself, and a branch
that only does that leaves nothing in the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.values import PYTHON_NUMBERS, Number
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.predicates import Predicate, lineage
from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._ir.graph import Value
from fusedflow._ir.scalar.expr import BOOL

_CONNECTIVES: dict[Any, str] = {np.invert: "not {}", np.bitwise_and: "{} and {}", np.bitwise_or: "{} or {}"}


def is_opened(capture: Capture, number: Number) -> bool:
    """Whether a kernel is to take a number here, where otherwise a guard would fix its value."""
    inputs, position = capture.inputs, capture.position
    if not capture.may_branch or capture.settled(number) is not number or position in capture.heap.history.guarded:
        return False
    inputs.choices[position] = inputs.choices.get(position, frozenset()) | number.labels
    if is_open := bool(number.labels & capture.policy.open_numbers):
        inputs.opened.append((position, number))
    return is_open


def opened_test(capture: Capture, truth: Number) -> Tensor | None:
    """The condition of a branch here, if it is to be followed both ways."""
    if not is_opened(capture, truth):
        return None
    condition = capture.inputs.number(truth, BOOL)
    capture.inputs.tests[traced_value(condition)] = truth
    return condition


def fixed_length(capture: Capture, start: Any, stop: Any) -> int | None:
    """If `start` is opened here, guards only its distance from `stop`, as suits `step * 8 : step * 8 + 8`."""
    are_ints = all(type(end) is Number and type(end.value) is int and abs(end.value) < 2**62 for end in (start, stop))
    if not (are_ints and is_opened(capture, start)):
        return None
    length: int = stop.value - start.value
    capture.prologue.guard(f"{stop.symbol} - {start.symbol} == {length}")
    return length


def _derived(capture: Capture, template: str, operands: Sequence[Any]) -> Number:
    prologue, numbers = capture.prologue, [x for x in operands if type(x) is Number]
    symbol = prologue.let(template.format(*(x.symbol if type(x) is Number else prologue.constant(x) for x in operands)))
    return Number(symbol, prologue[symbol], frozenset().union(*(number.labels for number in numbers)))


def _are_known(tests: Sequence[Number | None]) -> bool:
    return bool(tests) and all(test is not None for test in tests)


def _as_number(capture: Capture, condition: Value) -> Number | None:
    if condition in capture.inputs.tests:
        return capture.inputs.tests[condition]
    if (template := _CONNECTIVES.get(condition.node.op.implements)) is None:
        return None
    operands = [_as_number(capture, value) for value in condition.node.inputs]
    return _derived(capture, template, operands) if _are_known(operands) else None


def _conjunction(capture: Capture, tests: Sequence[Number | None]) -> Number:
    return _derived(capture, " and ".join(["{}"] * len(tests)), tests)


def chosen_number(capture: Capture, new: Any, old: Any, old_predicate: Predicate | None) -> Number | None:
    """`new` where the current predicate holds, and else `old`, if the prologue can work that out."""
    kinds = {type(x.value if type(x) is Number else x) for x in (new, old)}
    if not capture.inputs.tests or len(kinds) > 1 or kinds.pop() not in PYTHON_NUMBERS:
        return None
    shared = lineage(old_predicate)
    tests = [_as_number(capture, step.condition) for step in lineage(open_trace().predicate) if step not in shared]
    if not _are_known(tests):
        return None
    return _derived(capture, "{} if {} else {}", [new, _conjunction(capture, tests), old])


def computed_if_reached(capture: Capture, function: Callable[..., Any], operands: Sequence[Any]) -> Number | None:
    """Within such a branch, calls a function only if this side is taken: `1 / step if step else 0` must not raise."""
    steps = lineage(open_trace().predicate) if capture.inputs.tests else []
    if not (tests := [test for step in steps if (test := _as_number(capture, step.condition)) is not None]):
        return None
    try:
        placeholder = type(function(*(type(x.value)(1) if type(x) is Number else x for x in operands)))
        if placeholder not in PYTHON_NUMBERS:
            return None
        template = f"{{}}({', '.join(['{}'] * len(operands))}) if {{}} else {{}}"
        number = _derived(capture, template, [function, *operands, _conjunction(capture, tests), placeholder(1)])
    except (ArithmeticError, LookupError, ValueError, TypeError):
        return None
    capture.prologue.guard_type(number.symbol)
    return number
