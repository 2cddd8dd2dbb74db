"""Capturing under predicates. Both sides of a branch on data are followed, and their nodes run only if it is taken."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from fusedflow._base.locations import located
from fusedflow._frontend.capture.core import Capture, current_capture
from fusedflow._frontend.capture.step_numbers import opened_test
from fusedflow._frontend.capture.values import (
    Choice,
    Computed,
    Number,
    RaisedError,
    UnknownValueError,
    is_constant,
)
from fusedflow._frontend.control.predication import without_predicates
from fusedflow._frontend.numpy.common import with_check
from fusedflow._frontend.tracing.bounds import decided, open_trace
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.predicates import Predicate, lineage, simplest_union
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, known_values, traced_value
from fusedflow._frontend.transforms.reverse import tensor_of


def condition_of(capture: Capture, value: Any) -> Tensor | bool:
    """The truth of a value. It is a tensor if it depends on the data, and the capture can branch on that."""
    truth = value if type(value) is bool else capture.call(bool, value)
    if type(truth) is Number and (condition := opened_test(capture, truth)) is not None:
        return condition if (outcome := decided(condition)) is None else outcome
    if type(truth) is Computed and capture.may_branch and known_values(truth.tensor) is None:
        return truth.tensor if (outcome := decided(truth.tensor)) is None else outcome
    return bool(capture.plain(truth))


def split(capture: Capture, condition: Tensor) -> tuple[Predicate, Predicate]:
    """The predicates of the two sides of a branch here."""
    if not capture.may_branch:
        raise UnknownValueError(
            located("Python needs a value that depends on the data. Use np.where or ff.cond to choose")
        )
    trace = open_trace()
    capture.before_branching()
    trace.structure, capture.has_branched = without_predicates, True
    test = trace.intervals.expr(traced_value(condition))
    yes, no = (
        Predicate(trace.predicate, traced_value(side), [*trace.facts, *trace.intervals.ranges.facts(test, outcome)])
        for side, outcome in ((condition, True), (~condition, False))
    )
    yes.opposite, no.opposite = no, yes
    return yes, no


def union(predicates: Sequence[Predicate | None]) -> Predicate | None:
    members = simplest_union(predicates)
    if len(members) == 1:
        return members[0]
    paths = list(map(lineage, members))
    common = [shared for shared, *others in zip(*paths, strict=False) if all(other is shared for other in others)]
    with under(common[-1] if common else None):
        conjunctions = ([tensor_of(step.condition) for step in path[len(common) :]] for path in paths)
        condition = functools.reduce(operator.or_, (functools.reduce(operator.and_, terms) for terms in conjunctions))
        trace = open_trace()
        return Predicate(trace.predicate, traced_value(condition), trace.facts, members=[path[-1] for path in paths])


def sides(capture: Capture, choice: Choice) -> Iterator[Any]:
    """Yields each option that a choice may have here, under the predicate that it has it."""
    if not capture.may_branch and (which := known_values(choice.which)) is not None:
        yield choice.options[int(which)]
        return
    for place, option in enumerate(choice.options):
        if (outcome := decided(is_chosen := choice.which == place)) is not False:
            with under(open_trace().predicate if outcome else split(capture, is_chosen)[0]):
                yield option


def require(holds: Any, error: BaseException) -> None:
    """Checks a condition when the region runs. Where Python cannot take over, the kernel raises `error` itself."""
    message = (
        str(error) if all(map(is_constant, error.args)) else "the plain function raises this, with its own message"
    )
    if (capture := current_capture()) and capture.arithmetic:
        message = capture.arithmetic.message_of(error)
    always_check(holds, type(error), message)


def always_check(holds: Any, error: type[Any], message: str) -> None:
    """Records a check that no value depends on."""
    open_trace().effects.append(traced_value(with_check(as_tensor(True), holds, error, message)).node)


def fail_here(raised: RaisedError) -> None:
    """Records that the current path raises an exception, so that it need not be followed further."""
    require(False, raised.error)
