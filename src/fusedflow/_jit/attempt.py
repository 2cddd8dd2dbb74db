"""One try at capturing a piece of code. It has no effects, so it can be dropped, or repeated in another way."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.contexts import collecting_no_garbage, setting
from fusedflow._base.counters import COUNTS
from fusedflow._base.locations import located
from fusedflow._base.sizes import is_guessing, need_fixed_sizes
from fusedflow._base.structure import map_leaves
from fusedflow._frontend.capture.core import ACTIVE, Capture, opened
from fusedflow._frontend.capture.deferred import Deferral
from fusedflow._frontend.capture.epilogue import Epilogue
from fusedflow._frontend.capture.inputs import Input
from fusedflow._frontend.capture.policy import Mode, Policy
from fusedflow._frontend.capture.prologue import Memo, Prologue
from fusedflow._frontend.capture.sources import Hints, History
from fusedflow._frontend.capture.values import (
    RaisedError,
    RetryError,
    UnknownValueError,
    UnprofitableError,
    UnsupportedError,
    is_tensor,
    unsupported,
)
from fusedflow._frontend.control.bodies import split
from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._frontend.tracing.trace import Trace, current_trace, tracing
from fusedflow._ir import debug
from fusedflow._ir.graph import Value
from fusedflow._ir.properties import alias_chain
from fusedflow._jit.costs import MOST_WAYS, ColdWays, capture_time, checks_follow_writes, is_worthwhile, saving
from fusedflow._jit.overlap import are_apart, offsets, overlaps_itself, spanning, windows_for
from fusedflow.errors import InvalidArgumentError, NoGradientError, TraceError

# Sets of kinds of dtype, in NumPy's letters.
_INTEGER_KINDS, _ALL_KINDS = "biu", "biufc"
_MOST_RETRIES = 60
# Each place where a number cannot be opened costs a capture to find.
_MOST_GUARDED = 4
# Code of this size takes so little to compile that a second version can be made just in case.
_SMALL_CAPTURE = 150


class Outcome(NamedTuple):
    value: Any
    #: Whether its arrays become Tensors or NumPy's. With None, each has the type that the plain code gives it.
    as_tensors: bool | None = None


#: Interprets the code. The prologue's parameters, `first` and `second`, are a call's positional and keyword arguments,
#: or the variables and cells of a split function.
Body = Callable[[Capture], Outcome]


@dataclass
class Attempt:
    capture: Capture
    #: Why the code cannot be compiled, if it cannot.
    error: Exception | None = None
    #: If it was captured by value: why that was needed.
    refusal: str = ""
    #: If a written array shares memory with another input: the written arrays, and the others.
    overlap: tuple[list[Any], list[Any]] | None = None
    #: An estimate of the microseconds that compiling saves.
    saving: float = 0
    #: The inputs that the graph uses. Those that are written come first, and have their new contents beside them.
    inputs: list[Input] = field(default_factory=list)
    new_contents: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    tensor_outputs: set[int] = field(default_factory=set)
    #: The epilogue: the lines that make objects, those that store them, and the expression of the result.
    lines: list[str] = field(default_factory=list)
    stores: list[tuple[Any, str]] = field(default_factory=list)
    result: str = ""
    #: Slower code for other step numbers.
    standby: Attempt | None = None

    @property
    def is_reusable(self) -> bool:
        """Whether it can serve other calls than this one."""
        return self.capture.is_reusable and not self.capture.trace.has_made_variables

    def __del__(self) -> None:
        # The capture has cycles, and must not keep the user's arrays alive until the next garbage collection.
        for part in (self.capture.prologue, self.capture.heap, self.capture.inputs, self.capture):
            vars(part).clear()


@contextlib.contextmanager
def _capturing(capture: Capture) -> Iterator[Capture]:
    try:
        with setting(ACTIVE, capture), np.errstate(all="ignore"), collecting_no_garbage():
            try:
                yield capture
            finally:
                for manager in reversed(capture.entered):
                    manager.__exit__(None, None, None)
        if capture.suspended or capture.entered:
            unsupported("it leaves a generator or a context manager unfinished")
    finally:
        capture.suspended.clear()


def attempt(body: Body, first: Any, second: Any, history: History, policy: Policy) -> Attempt:
    """Captures the code, so that if possible a new step number needs no other capture."""
    COUNTS["traces"] += not is_guessing()  # A guess is one more try at the capture before it.
    found = _assuming_little(body, first, second, history, policy)
    capture, is_promoted, history.is_promoting = found.capture, history.is_promoting, False
    if found.error or not found.is_reusable:
        return found
    way = hash(tuple((position, test.value) for position, test in capture.decisions))
    if len(history.ways) < MOST_WAYS:
        history.ways.add(way)
    numbers = _steps_of(capture) | (history.changing - capture.heap.pinned if way not in history.ways else set())
    if is_promoted or (general := _opening(body, first, second, found, numbers)) is None:
        return found
    prologue, inputs = general.capture.prologue, general.capture.inputs
    opened = {number.symbol: number.value for _, number in inputs.opened}
    is_as_fast = len(opened) == len(inputs.tests) and not any(x.parameter in inputs.tests for x in general.inputs)
    if is_as_fast or way not in history.ways:
        return general
    is_cold = ColdWays(capture, found.saving, own_way=tuple(opened.values()))
    prologue.guard(f"{prologue.constant(is_cold)}({', '.join(opened)})")
    found.standby = general
    return found


def _steps_of(capture: Capture) -> set[str]:
    """The ints that may count steps. One that is pinned is more often a setting, so a large program waits to see."""
    heap = capture.heap
    return heap.counters - (heap.pinned - heap.history.changing if capture.size > _SMALL_CAPTURE else set())


def _opening(body: Body, first: Any, second: Any, special: Attempt, numbers: set[str]) -> Attempt | None:
    """Captures the code again, with these numbers opened in as many places as can do without their values."""
    old = special.capture
    history, hints, failures = old.heap.history, _fresh(old.hints), 0
    for _ in range(_MOST_RETRIES):
        places = (labels for at, labels in old.inputs.choices.items() if at not in history.guarded)
        if not (wanted := frozenset().union(*places) & numbers) or failures == _MOST_GUARDED:
            break
        found = _try(body, first, second, history, replace(old.policy, open_numbers=wanted), hints)
        new, error = found.capture, found.error
        history.effort += capture_time(new)
        if isinstance(error, RetryError):
            continue
        if not new.inputs.opened:
            break
        freed = frozenset().union(*(number.labels for _, number in new.inputs.opened)) & wanted - new.heap.pinned
        keeps_types = len(found.tensor_outputs) >= len(special.tensor_outputs)  # A ragged array is never a Tensor.
        is_alike = keeps_types and new.has_computed_lengths <= old.has_computed_lengths
        if freed and not error and found.is_reusable and is_alike:
            return found
        history.guarded.add(new.inputs.opened[-1][0])  # The latest is the likeliest cause.
        hints, failures = _fresh(old.hints), failures + 1
    return None


def _fresh(hints: Hints) -> Hints:
    """Keeps only how masks, trips and windows were treated."""
    return Hints(compacts=hints.compacts, guards_trips=hints.guards_trips, fixes_windows=hints.fixes_windows)


def _assuming_little(body: Body, first: Any, second: Any, history: History, policy: Policy) -> Attempt:
    """Tries the code in one way after another, and assumes as little as will do."""
    hints, failure = Hints(), None
    policy = replace(policy, is_worthwhile=is_worthwhile, has_native_loops=policy.has_control_flow)
    may_turn_to_loops = policy.mode is Mode.WHOLE and not policy.has_control_flow
    for count in itertools.count():
        found = _try(body, first, second, history, policy, hints)
        error = found.error
        history.effort += capture_time(found.capture)
        is_retried = isinstance(error, RetryError) or (
            isinstance(error, TraceError) and found.capture.tries_other_lengths(error)
        )
        if error and not is_retried:
            # Symbolic sizes may be the cause, and another try may make calls that must not be repeated.
            need_fixed_sizes()
            policy = replace(policy, varies_sizes=False)
        if is_retried:
            policy = policy if count < _MOST_RETRIES else replace(policy, has_control_flow=False)
        elif (
            found.overlap
            and not (policy.windows or policy.runs_unknown_calls)
            and (windows := windows_for(*found.overlap))
        ):
            policy = replace(policy, windows=windows)
        elif (
            isinstance(error, TraceError) and policy.has_control_flow and _may_do_better_unrolled(found.capture, error)
        ):
            policy, failure = replace(policy, has_control_flow=False), error
            hints = Hints(refusals=hints.refusals, results=hints.results)
        elif found.capture.setting_kinds & set(kinds := _kinds_to_reveal(found.capture, error)) - set(policy.reveals):
            policy = replace(policy, reveals=kinds)
        elif isinstance(error, UnsupportedError) and policy.mode is Mode.WHOLE and not policy.runs_unknown_calls:
            policy = replace(
                policy, reveals=_ALL_KINDS, runs_unknown_calls=True, has_control_flow=policy.has_native_loops
            )
        elif isinstance(error, TraceError) and may_turn_to_loops:  # They would be slow here, but there is no other way.
            policy, may_turn_to_loops = replace(policy, has_control_flow=True), False
        else:
            break
    if failure and isinstance(found.error, UnknownValueError | UnprofitableError):
        found.error = failure
    is_refused = isinstance(found.error, TraceError) and not isinstance(found.error, NoGradientError)
    if not is_refused or policy.mode is not Mode.WHOLE:
        return found
    by_value = attempt_by_value(body, first, second, history, policy, Hints(results=hints.results))
    by_value.refusal = str(found.error)
    return found if isinstance(by_value.error, TraceError) else by_value


def attempt_by_value(
    body: Body, first: Any, second: Any, history: History, policy: Policy, hints: Hints | None = None
) -> Attempt:
    """The last resort of a transform, which cannot run as Python: to capture only the path that this call takes."""
    policy = replace(policy, is_by_value=True, runs_unknown_calls=True, has_control_flow=False, varies_sizes=False)
    hints = hints or Hints()
    while isinstance((found := _try(body, first, second, history, policy, hints)).error, RetryError):
        pass
    return found


def _may_do_better_unrolled(capture: Capture, error: TraceError) -> bool:
    """Whether what has failed might be known, or be differentiable, if no loop or branch were native."""
    if isinstance(error, NoGradientError):
        return capture.draw_token is not None
    return capture.could_unroll or (capture.has_branched and not capture.setting_kinds.isdisjoint(_INTEGER_KINDS))


def _kinds_to_reveal(capture: Capture, error: Exception | None) -> str:
    """A branch on floats is on data, which will change. Anything else may be on a table or a mask."""
    if isinstance(error, TraceError) and capture.has_computed_lengths:  # Fixed lengths suit more functions.
        return _ALL_KINDS
    if not isinstance(error, TraceError) or isinstance(error, UnsupportedError | NoGradientError):
        return ""
    return _INTEGER_KINDS if isinstance(error, UnknownValueError) and capture.can_rerun else _ALL_KINDS


def _try(body: Body, first: Any, second: Any, history: History, policy: Policy, hints: Hints) -> Attempt:
    with tracing() as trace:
        found = Attempt(Capture(Prologue({"first": first, "second": second}), trace, history, policy, hints))
        trace.has_native_loops, trace.allows_effects = policy.has_native_loops, policy.mode is Mode.WHOLE
        trace.stretches_lengths = history.stretches_lengths
        if policy.is_by_value:
            trace.results, found.capture.is_reusable = {}, False
        found.capture.deferral = Deferral(found.capture) if policy.mode is Mode.WHOLE else None
        try:
            with _capturing(found.capture):
                _finish(found, body(found.capture))
        except RecursionError:
            found.error = UnsupportedError(located("its calls or its data are nested too deeply"))
        except Exception as error:
            if debug.VERIFY and type(error) in (AssertionError, AttributeError, NameError, KeyError):
                raise  # It is a bug of ours, which running as Python would hide from the tests.
            # A traceback would tie the arguments into a cycle, so it is dropped if the call may yet succeed.
            may_succeed = policy.mode is Mode.SPLIT or isinstance(error, TraceError)
            found.error = error.with_traceback(None) if may_succeed else error
            error.__context__ = None
        _guard_known_values(found.capture)
    return found


def _guard_known_values(capture: Capture) -> None:
    prologue = capture.prologue
    for input in capture.inputs.all:
        if input.parameter.node in capture.trace.pinned:
            capture.heap.pinned.add(input.label)
            if input.tensor._is_scalar and not is_tensor(prologue[input.symbol]):
                prologue.guard_value(input.symbol)
            else:
                capture.heap.note(input.label, hash(prologue[input.operand].tobytes()))
                prologue.guard(f"{input.operand}.tobytes() == {prologue.constant(prologue[input.operand].tobytes())}")


def _finish(found: Attempt, outcome: Outcome) -> None:
    """Works out what leaves the code: its result, its stores, and the arrays that it has written to."""
    capture = found.capture
    if capture.is_reusable and not (changing := capture.heap.history.changing) >= capture.heap.advanced:
        changing |= capture.heap.advanced  # Code for this step alone would never run again.
        raise RetryError
    epilogue, constant, journal = Epilogue(capture), capture.prologue.constant, capture.heap.journal
    for store in journal:
        arguments = ", ".join(map(epilogue.build, (store.owner, *store.arguments)))
        found.stores.append((store.owner, f"{constant(store.function)}({arguments})"))
    found.result = epilogue.build(outcome.value, outcome.as_tensors)
    if capture.draw_token is not None:
        epilogue.outputs.append(traced_value(capture.draw_token))
    found.lines, found.outputs, found.tensor_outputs = epilogue.finish(), epilogue.outputs, epilogue.tensors
    capture.heap.guard_no_aliases()
    if capture.hints.has_short_lists and any(node.op.effectful for node in capture.trace.all_nodes):
        capture.hints.has_short_lists, capture.hints.needs_long_lists = False, True
        raise RetryError

    for input in capture.inputs.all:
        input.tensor._cell.check_readable()
    written = [input for input in capture.inputs.all if input.tensor._cell.is_written]
    found.new_contents = [traced_value(input.tensor) for input in written]
    trace = capture.trace
    _structure(found)
    found.saving = saving(capture, found.new_contents)
    used = {value.node for node in trace.nodes for value in node.inputs} | trace.pinned
    used |= {value.node for value in (*found.outputs, *found.new_contents, *trace.variables_written.values())}
    found.inputs = [*written, *(x for x in capture.inputs.all if x.parameter.node in used and x not in written)]
    _guard_writes(found, len(written))
    if capture.policy.mode is Mode.SPLIT and any(
        map(functools.partial(_is_partial_copy, found), written, found.new_contents)
    ):
        unsupported("it could not update a part of an array in place")


def _structure(found: Attempt) -> None:
    """Turns the trace's predicates into branches."""
    trace, values = (
        found.capture.trace,
        [found.outputs, found.new_contents, list(found.capture.trace.variables_written.values())],
    )
    graph = trace.graph(trace.parameters, list(itertools.chain(*values)))
    found.outputs, found.new_contents, variables = split(graph.outputs, *map(len, values[:2]))
    trace.nodes, trace.effects, trace.structure = list(graph.nodes), list(graph.effects), None
    trace.variables_written = dict(zip(trace.variables_written, variables, strict=True))


def _is_partial_copy(found: Attempt, input: Input, new: Value) -> bool:
    """Whether a write to a part of an array would cost a copy of all of it, which the rest does not pay for."""
    *updates, oldest = alias_chain(new)
    if not updates or oldest != input.parameter or not isinstance(found.capture.prologue[input.symbol], np.ndarray):
        return False
    return found.saving < 0 and checks_follow_writes(found.capture, found.new_contents)


def _guard_writes(found: Attempt, written: int) -> None:
    capture, prologue, inputs = found.capture, found.capture.prologue, found.inputs
    for input, members in capture.inputs.spans.values():
        input.symbol = input.operand = span = prologue.call(spanning, *members)
        places = prologue.call(offsets, span, *members)
        prologue.guard(f"{places} == {prologue.constant(prologue[places])}")
    for input in inputs[:written]:
        if isinstance(target := prologue[input.symbol], np.ndarray):
            prologue.guard(f"{input.symbol}.flags.writeable is {target.flags.writeable}")
            if not target.flags.writeable:
                raise InvalidArgumentError(located(f"the function writes to {input.label!r}, which is read-only"))
            if overlaps_itself(target):
                unsupported(f"it writes to {input.label}, whose elements share memory with one another")
    symbols = [input.symbol for input in inputs if not input.tensor._is_scalar]
    if written and len(symbols) > 1:
        arrays = [prologue[symbol] for symbol in symbols]
        condition = f"{prologue.constant(are_apart)}({written}, {', '.join(symbols)})"
        prologue.guard(condition if (is_apart := are_apart(written, *arrays)) else f"not {condition}")
        if not is_apart:
            found.overlap = arrays[:written], arrays[written:]
            what = "views of one Tensor, on a GPU, or of different dtypes"
            unsupported(f"it writes to arrays that overlap, and are {what}. Pass a copy of one")


def plain_error(error: Exception) -> BaseException:
    """What to raise for a capture that cannot fall back on Python."""
    return error.with_frames() if isinstance(error, RaisedError) else error


def call_within_trace(
    function: Any, args: Any, kwargs: Any, memo: Memo | None = None, makes_stores: bool = True
) -> Any:
    """Calls the user's function in a trace that has no prologue, such as a graph's. What it reads becomes constants.

    Args:
        memo: what earlier calls have read. Only the first call's stores are made.
        makes_stores: if false, it is called only to see the shapes of its results.
    """
    trace: Trace | None = current_trace()
    assert trace is not None
    is_first = not memo
    policy = Policy(Mode.WHOLE, runs_unknown_calls=True, has_inputs=False)
    capture = Capture(Prologue({}, memo), trace, History(), policy, Hints())

    def stand_in(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Tensor) else capture.heap.fixed(leaf, "an argument")

    try:
        with _capturing(capture):
            args, kwargs = map_leaves(stand_in, (args, kwargs))
            result = opened(capture.call(capture.heap.fixed(function, "the function"), *args, **kwargs))
            epilogue, constant = Epilogue(capture), capture.prologue.constant
            stores = [
                f"{constant(s.function)}({', '.join(map(epilogue.build, (s.owner, *s.arguments)))})"
                for s in capture.heap.journal
            ]
            lines = epilogue.finish()
            if makes_stores and (epilogue.outputs or any(array._cell.is_written for array in capture.inputs.constants)):
                unsupported("a function in a graph cannot store arrays outside itself. Keep them in Variables")
    except RaisedError as raised:
        raise raised.with_frames() from None
    if is_first and makes_stores:
        exec("\n".join([*lines, *stores]), capture.prologue.snapshot())
        if memo and trace.root.has_made_variables:
            memo.clear()  # From now on it finds its variables.
    return result
