"""Values where paths meet, and calls on a value that depends on the path that was taken."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._frontend.capture.core import Capture, merged_store
from fusedflow._frontend.capture.handlers import handles, intercepts
from fusedflow._frontend.capture.kinds import Kind, Same, Scalar, expanded, is_array, join, leaves, rebuild
from fusedflow._frontend.capture.numbers import as_computed
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.predicates import fail_here, sides
from fusedflow._frontend.capture.ragged import Ragged
from fusedflow._frontend.capture.step_numbers import chosen_number
from fusedflow._frontend.capture.values import MISSING, Choice, Complex, Computed, RaisedError, UnsupportedError
from fusedflow._frontend.tracing.bounds import decided, open_trace
from fusedflow._frontend.tracing.branching import moved, under
from fusedflow._frontend.tracing.predicates import Predicate, lineage
from fusedflow._frontend.tracing.tensor import Tensor, Traced
from fusedflow.errors import InvalidArgumentError, OutOfRangeError

_SUMS = (operator.add, operator.iadd, operator.sub, operator.isub)


def is_older(array: Any, predicate: Predicate | None) -> bool:
    """Whether an array was there before the branch that a predicate is a side of."""
    if type(array) is Ragged or array._link is not None:
        return False
    return (
        predicate is None
        or array._cell.trace is not open_trace()
        or array._cell.predicate in (None, *lineage(predicate)[:-1])
    )


def narrowed(value: Any) -> Any:
    """A choice's option, if only one is possible here."""
    if type(value) is not Choice:
        return value
    possible = [option for place, option in enumerate(value.options) if decided(value.which == place) is not False]
    return possible[0] if len(possible) == 1 and possible[0] is not MISSING else value


def merged(capture: Capture, new: Any, old: Any, old_predicate: Predicate | None) -> Any:
    """`new` where the current predicate holds, and `old` where its own does.

    Of two arrays that were there before, the result is a choice, which can be written through. Others are copied.
    """
    if Same(new) == Same(old):
        return old
    if (number := chosen_number(capture, new, old, old_predicate)) is not None:
        return number
    with under(old_predicate):
        old = narrowed(old)
    new = narrowed(new)
    predicate = open_trace().predicate
    kind: Kind = join(capture, Same(old), Same(new), lambda x: is_older(x, predicate) and is_older(x, old_predicate))
    with under(old_predicate):
        before = leaves(capture, kind, old)
    is_cheap_in_python = capture.policy.mode is Mode.SPLIT and open_trace() is capture.trace
    return rebuild(capture, kind, map(moved, leaves(capture, kind, new), before), keeps_order=is_cheap_in_python)


def for_each_option(capture: Capture, choice: Choice, function: Callable[[Any], Any]) -> Any:
    """Applies a function to whichever option a choice has. An option for which it raises is checked not to be there."""
    result, last, error = MISSING, None, None
    for option in sides(capture, choice):
        try:
            found = function(option)
        except RaisedError as raised:
            fail_here(error := raised)
        except UnsupportedError:
            if option is not None or not capture.can_rerun:
                raise
            fail_here(error := RaisedError(TypeError()))
        except (InvalidArgumentError, OutOfRangeError) as ours:
            fail_here(error := RaisedError(type(ours)(str(ours).partition("\n")[0])))
        else:
            result = found if last is None else merged(capture, found, result, *last)
            last = (open_trace().predicate,)
    if last is None:
        raise error or RaisedError(RuntimeError("this code cannot be reached"))
    return result


def bound(capture: Capture, value: Any, name: str) -> Any:
    """The value of a variable here. If it may have none, there is a check that it has one."""
    if type(value := narrowed(value)) is not Choice or not any(option is MISSING for option in value.options):
        return value

    def present(option: Any) -> Any:
        if option is MISSING:
            raise RaisedError(UnboundLocalError(f"the variable {name!r} has no value"))
        return option

    return for_each_option(capture, value, present)


def _complex_type(capture: Capture, value: Any) -> Any:
    """The type of a complex number that a kernel computes, if that is fixed. Any other value gives no complex type."""
    is_fixed = type(value) is Complex and len(as_computed(capture, value.real).types) == 1
    return capture.type_of(value) if is_fixed or type(value) is Traced else None


@intercepts(Choice)
def _call_on_choice(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    parts = [function, *args]
    if type(function) is not Choice and capture.is_interpreted(function):
        return NotImplemented
    if function is list.append and type(args[0]) is list and capture.heap.is_young(args[0]):
        return NotImplemented
    if (function is operator.is_ or function is operator.is_not) and args[1] is None:
        # As a comparison of the number of the option, it tells later code which options are left.
        place = next((at for at, option in enumerate(args[0].options) if option is None), -1)
        return Computed(args[0].which == place if function is operator.is_ else args[0].which != place, (bool,))
    place = next(at for at, part in enumerate(parts) if type(part) is Choice)
    if place and len(args) == 2 and parts[place].holder is not None and any(function is each for each in _SUMS):
        # One sum serves every option, so a loop can regroup it.
        held, other = parts[place].options[parts[place].holder], args[2 - place]
        if _complex_type(capture, other) is capture.type_of(held):
            return capture.call(*parts[:place], held, *parts[place + 1 :])
    result = for_each_option(
        capture, parts[place], lambda option: capture.call(*parts[:place], option, *parts[place + 1 :], **kwargs)
    )
    if function is bool and type(result) is Computed:  # This tells later code that a true value is not None.
        return Computed(capture.call(operator.is_not, args[0], None).tensor & result.tensor, (bool,))
    return result


def merge_all(capture: Capture, old_predicate: Predicate | None) -> Callable[[Any, Any], Any]:
    """A `merged` that gives one array for each pair of arrays, so that two names for one object stay so."""
    arrays: dict[tuple[int, int], Any] = {}

    def merge(new: Any, old: Any) -> Any:
        if not (is_array(new) and is_array(old)):
            return merged(capture, new, old, old_predicate)
        if (key := (id(new), id(old))) not in arrays:
            arrays[key] = merged(capture, new, old, old_predicate)
        return arrays[key]

    return merge


handles(merged_store)(lambda capture, _, new, old: merged(capture, new, old, None))


def chosen(capture: Capture, condition: Tensor, if_true: Any, if_false: Any) -> Any:
    """One of two scalars, which have both been computed."""
    kind = join(capture, expanded(capture, Same(if_false)), expanded(capture, Same(if_true)))
    if not isinstance(kind, Scalar):
        return np.where(condition, *(as_computed(capture, value).tensor for value in (if_true, if_false)))[()]
    pairs: Any = zip(leaves(capture, kind, if_true), leaves(capture, kind, if_false), strict=True)
    return rebuild(capture, kind, (np.where(condition, x, y)[()] for x, y in pairs))
