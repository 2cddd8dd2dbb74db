"""Tapes for automatic differentiation. A tape records the ops, eager or traced, that use the values it watches."""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from fusedflow._base.contexts import change, setting
from fusedflow._base.devices import requested_name
from fusedflow._base.locations import Location, located, user_location
from fusedflow._frontend.tracing.predicates import Predicate
from fusedflow._frontend.tracing.trace import Trace, current_predicate, current_trace
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op
from fusedflow._ir.structural import CONSTANT
from fusedflow.errors import NoGradientError, TraceError

if TYPE_CHECKING:
    from fusedflow._frontend.tracing.cells import Contents

TAPES: ContextVar[tuple[Any, ...]] = ContextVar("fusedflow_tapes", default=())
active_tapes = TAPES.get


def key_of(contents: Any) -> Hashable:
    """The key by which tapes identify a value.

    Values are immutable, so an array is keyed by its identity. A constant node has the key of the array that it holds.
    """
    if type(contents) is not Value:
        return id(contents)
    return id(contents.node.attrs["value"]) if contents.node.op is CONSTANT else contents


def is_inexact(contents: Any) -> bool:
    """Whether the value is floating-point or complex, and so can have a derivative."""
    return (contents.spec if type(contents) is Value else contents).dtype.kind in "fc"


class TapeEntry(NamedTuple):
    """One application of an op, as recorded on a tape."""

    op: Op
    operands: Sequence[Contents]
    attrs: Mapping[str, Any]
    results: Sequence[Contents]
    location: Location
    #: For each operand, whether a derivative flows through it.
    active: Sequence[bool]
    #: The device that was requested for the op. The ops of its derivative request the same one.
    device: str = ""
    predicate: Predicate | None = None

    @staticmethod
    def of(node: Node) -> TapeEntry:
        active = _differentiable_operands(node.op, node.inputs)
        return TapeEntry(node.op, node.inputs, node.attrs, node.results, node.location, active, node.device)

    def within(self, keys: Container[Hashable]) -> TapeEntry:
        """Returns a copy in which only the operands in `keys` remain active."""
        pairs = zip(self.active, self.operands, strict=True)
        return self._replace(active=[is_active and key_of(operand) in keys for is_active, operand in pairs])


def _differentiable_operands(op: Op, operands: Sequence[Contents]) -> list[bool]:
    return [place not in op.blocked and is_inexact(operand) for place, operand in enumerate(operands)]


class Recorder:
    """The base class of tapes, including those that record a user's graph."""

    def __init__(self, home: Any, watches_variables: bool) -> None:
        #: The context whose ops it records: an outermost trace, a user's graph, or None for eager code.
        self.home = home
        self.watches_variables = watches_variables
        self.variables: dict[Any, None] = {}
        #: The watched values and everything computed from them, by key. Holding an array stops its id from being
        #: reused.
        self.tracked: dict[Hashable, Any] = {}

    def __enter__(self) -> Any:
        change(TAPES, (*active_tapes(), self))
        return self

    def __exit__(self, *_: object) -> None:
        change(TAPES, tuple(tape for tape in active_tapes() if tape is not self))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with setting(TAPES, tuple(tape for tape in active_tapes() if tape is not self)):
            yield

    def track(self, contents: Any) -> None:
        if is_inexact(contents):
            self.tracked[key_of(contents)] = contents

    def watch_variable(self, variable: Any) -> None:
        self.variables[variable] = None
        self.track(variable._anchor)

    def notice(self, variable: Any) -> None:
        if self.watches_variables and variable.trainable:
            self.watch_variable(variable)

    def tracks(self, contents: Any) -> bool:
        return key_of(contents) in self.tracked


class Tape(Recorder):
    def __init__(self, watches_variables: bool = False) -> None:
        self.trace = current_trace()
        super().__init__(self.trace and self.trace.root, watches_variables)
        self.steps: list[TapeEntry] = []

    def record(self, op: Op, operands: Sequence[Contents], attrs: Mapping[str, Any], results: Sequence[Any]) -> None:
        active = [
            passes and self.tracks(item)
            for passes, item in zip(_differentiable_operands(op, operands), operands, strict=True)
        ]
        if any(active) and any(map(is_inexact, results)):
            location = ((trace := current_trace()) and trace.location) or user_location()
            entry = TapeEntry(op, operands, attrs, results, location, active, requested_name(), current_predicate())
            self.steps.append(entry)
            for result in results:
                self.track(result)


class FullTape(Tape):
    """Tracks every value, to record the body of a function that has a custom gradient.

    Such a function supplies its own derivative, so it may convert tensors to plain arrays or numbers.
    """

    def tracks(self, contents: Any) -> bool:
        return True


def tapes_of(trace: Trace | None) -> list[Tape]:
    """The tapes that record in `trace`."""
    home = trace and trace.root
    return [tape for tape in active_tapes() if tape.home is home]


def is_tracked(contents: Contents) -> bool:
    """Whether a derivative is being recorded for a value, and no custom gradient will take its place."""
    tapes = itertools.takewhile(lambda tape: not isinstance(tape, FullTape), reversed(active_tapes()))
    return any(tape.tracks(contents) for tape in tapes)


def check_untracked(contents: Contents, use: str, advice: str) -> None:
    """Raises `NoGradientError` if a tape tracks `contents`, since `use` would silently drop its derivative."""
    if is_tracked(contents):
        raise NoGradientError(located(f"{use} would lose the derivative that is being recorded. {advice}"))


def check_same_loop(home: Trace | None) -> None:
    """Refuses to go on within a native loop that began after `home`. Its arrays are cut off from their history."""
    trace = current_trace()
    while trace is not None and trace is not home:
        if trace.borrowed is not None:
            raise TraceError(located("a native loop cannot use a tape from outside itself"))
        trace = trace.parent
