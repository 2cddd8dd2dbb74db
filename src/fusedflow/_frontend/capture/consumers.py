"""The built-in functions that consume an iterable. Over a long or unknown number of items, they are native loops."""

import functools
import math
import operator
from typing import Any

from fusedflow._frontend.capture import idioms
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.iterators import Counted
from fusedflow._frontend.capture.merging import chosen
from fusedflow._frontend.capture.numbers import as_computed, derive, is_scalar
from fusedflow._frontend.capture.rolling import FEW_TRIPS
from fusedflow._frontend.capture.step_numbers import opened_test
from fusedflow._frontend.capture.values import (
    MISSING,
    Computed,
    Number,
    is_constant,
    is_python_number,
    is_tensor,
    natively,
)


def _needs_loop(capture: Capture, iterator: Any) -> bool:
    if not capture.may_branch:
        return False
    if type(iterator) is Counted:
        counts = list(map(capture.settled, iterator.counts))
        return iterator.is_fresh and any(
            not isinstance(n, int) or (iterator.is_costly and n > FEW_TRIPS) for n in counts
        )
    frame = capture.generators.get(id(iterator))
    if frame is None or frame.has_started or frame.code.co_name != "<genexpr>":
        return False
    frame.consumed_at = capture.position  # If it turns out to need a loop, the capture starts again.
    return capture.position in capture.hints.drained


def _visit(items: Any, step: Any) -> None:
    """Names the operation that `idioms` calls `visit`."""
    raise NotImplementedError


@handles(_visit)
def _visit_items(capture: Capture, _: Any, items: Any, step: Any) -> None:
    if frame := capture.generators.get(id(items)):
        frame.consumer = step
        next(items, None)
    else:
        capture.call(capture.heap.fixed(idioms.visit_each, "a loop"), items, step)


def _looped(capture: Capture, idiom: Any, iterator: Any, *args: Any) -> Any:
    capture.forget_use(iterator)
    return capture.call(capture.heap.fixed(idiom, "a loop"), _visit, iterator, *args)


@handles(sum, math.prod)
def _total(capture: Capture, function: Any, iterable: Any, start: Any = MISSING) -> Any:
    combine, neutral = (operator.add, 0) if function is sum else (operator.mul, 1)
    start = neutral if start is MISSING else start
    items = iterable if is_constant(iterable) else capture.iterate(iterable)
    if items is not iterable or not is_constant(items):
        if _needs_loop(capture, items):
            return _looped(capture, idioms.fold, items, combine, start)
        items = tuple(items)
    if is_constant(start) and is_constant(items):
        return natively(function, items, start=start)
    if function is sum and all(map(is_python_number, (start, *items))):  # Python adds floats with compensation.
        return derive(capture, _sum_of, start, *items)
    return capture.call(functools.reduce, combine, items, start)


def _sum_of(start: Any, *items: Any) -> Any:
    return sum(items, start)


@handles(any, all)
def _quantifier(capture: Capture, function: Any, iterable: Any) -> Any:
    items = capture.iterate(iterable)
    if _needs_loop(capture, items):
        return _looped(capture, idioms.search, items, function is any)
    frame = capture.generators.get(id(items))
    for item in items:
        truth = capture.call(bool, item)
        if type(truth) is Number and (test := opened_test(capture, truth)) is not None:
            truth = Computed(test, (bool,))
        if type(truth) is Computed and capture.may_branch and frame and frame.consumed_at:
            frame.ask_for_consumer()
        if type(truth) is Computed and capture.may_branch and not frame:
            return (
                truth
                if (rest := _quantifier(capture, function, items)) is (function is all)
                else capture.call(operator.or_ if function is any else operator.and_, truth, rest)
            )
        if capture.truth(truth) == (function is any):
            return function is any
    return function is all


@handles(min, max)
def _extreme(capture: Capture, function: Any, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    iterator = capture.iterate(args[0]) if len(args) == 1 else iter(args)
    if key is None and len(args) == 1 and _needs_loop(capture, iterator):
        if_empty = functools.partial(function, (), **({} if default is MISSING else {"default": default}))
        return _looped(capture, idioms.best, iterator, function, capture.make(if_empty))
    items = list(iterator)
    if not items:
        return natively(function, items) if default is MISSING else default
    if key is None and all(map(is_python_number, items)) and len(items) > 1:
        return derive(capture, function, *items)
    best, *rest = items
    score = best if key is None else capture.call(key, best)
    for item in rest:
        rival = item if key is None else capture.call(key, item)
        is_better = capture.call(operator.lt if function is min else operator.gt, rival, score)
        if (is_tensor(is_better) or type(is_better) is Computed) and all(map(is_scalar, (item, best, rival, score))):
            condition = as_computed(capture, is_better).tensor
            best = chosen(capture, condition, item, best)
            score = best if key is None else chosen(capture, condition, rival, score)
        elif capture.truth(is_better):
            best, score = item, rival
    return best


@handles(list.extend, list.__iadd__, list.__init__)
def _extend(capture: Capture, method: Any, owner: Any, iterable: Any = ()) -> Any:
    if method is list.__init__ and (capture.heap.is_external(owner) or list.__len__(owner)):
        iterable = list(capture.iterate(iterable))
        capture.heap.change(list.clear, owner)
    items = iter(list(capture.iterate(iterable))) if iterable is owner else capture.iterate(iterable)
    is_pinned = type(items) is Counted and not any(type(count) is Computed for count in items.counts)
    if not is_pinned and _needs_loop(capture, items):
        capture.forget_use(items)
        capture.call(_visit, items, capture.make(functools.partial(list.append, owner)))
    else:
        for item in items:
            capture.call(list.append, owner, item)
    return owner if method is list.__iadd__ else None
