"""Running a function that cannot be captured whole: Python, with compiled regions between its statements."""

from __future__ import annotations

import functools
import time
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fusedflow._base.locations import PACKAGE_FOLDER, Location, is_ours
from fusedflow._frontend.capture.calls import is_users
from fusedflow._frontend.tracing.recording import default_graph
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._jit.context import is_debugged, raises_float_errors, usual_threads
from fusedflow._jit.costs import Backoff, Budget
from fusedflow._jit.region import PYTHON
from fusedflow._jit.rewriting import ACTIVATION, FunctionSyntax, analyze
from fusedflow._jit.sites import TOO_SMALL, Site
from fusedflow._jit.source import definition_of

# After this many trips in a row with no region, a loop goes on with its original body.
_IDLE_TRIPS = 12
_NOTHING_DONE = 0, ()


class SplitCode:
    """The rewritten form of one function's code, and its sites."""

    def __init__(self, function: types.FunctionType, syntax: FunctionSyntax, fastmath: bool, budget: Budget) -> None:
        self.original, self.syntax, self.code = function.__code__, syntax, syntax.rewritten()
        scope = types.FunctionType((lambda: None).__code__, function.__globals__)
        self.sites = [Site(syntax, statement, scope, fastmath, budget) for statement in syntax.statements]
        #: Whether splitting it has lately been of use, when it is called as a helper.
        self.splitting = Backoff(_IDLE_TRIPS)

    def instance(self, function: types.FunctionType, activation: Activation) -> types.FunctionType:
        cells = dict(zip(self.original.co_freevars, function.__closure__ or (), strict=True))
        cells[ACTIVATION] = types.CellType(activation)
        closure = tuple([cells[name] for name in self.code.co_freevars])
        split = types.FunctionType(self.code, function.__globals__, function.__name__, function.__defaults__, closure)
        split.__kwdefaults__ = function.__kwdefaults__
        return split

    def blame(self, site: Site) -> tuple[Location, str]:
        """The line and the reason to give for time in Python. For a trivial statement it is the loop round it."""
        while site.reason in ("", TOO_SMALL) and site.statement.parent:
            site = self.sites[site.statement.parent.number]
        return Location(self.original.co_filename, site.statement.node.lineno), site.reason or TOO_SMALL


class Splitter:
    """The split forms of a function and of its helpers."""

    def __init__(self, fastmath: bool) -> None:
        self._fastmath, self.budget = fastmath, Budget()
        #: By the identities of code and globals, which are kept beside it.
        self.known: dict[tuple[int, int], tuple[SplitCode | None, Any]] = {}

    def split(self, function: types.FunctionType) -> SplitCode | None:
        key = id(function.__code__), id(function.__globals__)
        if key not in self.known:
            definition = definition_of(function) if is_users(function) else None
            syntax = analyze(function.__code__, definition) if definition else None
            split = (
                SplitCode(function, syntax, self._fastmath, self.budget) if syntax and syntax.can_be_rewritten else None
            )
            self.known.setdefault(key, (split, (function.__code__, function.__globals__)))
        return self.known[key][0]


class Ledger:
    """Where the time of one call goes. Capturing and compiling count as neither Python nor kernels."""

    def __init__(self) -> None:
        self.in_kernels = 0.0
        self.in_python: defaultdict[tuple[SplitCode, Site] | None, float] = defaultdict(float)
        self.current: tuple[SplitCode, Site] | None = None
        self._since = time.perf_counter()

    def lap(self) -> float:
        before, self._since = self._since, time.perf_counter()
        return self._since - before

    def leave_python(self) -> None:
        self.in_python[self.current] += self.lap()

    def timed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls another compiled function, which answers for its own time."""
        self.leave_python()
        try:
            return function(*args, **kwargs)
        finally:
            self.in_kernels += self.lap()


class Activation:
    """One call of a split function. The rewritten code calls its methods."""

    __slots__ = ("_backoff", "_caller", "_ledger", "_split", "_splitter", "regions_run")
    locals = locals

    def __init__(
        self,
        splitter: Splitter,
        ledger: Ledger,
        split: Any = None,
        backoff: Any = None,
        caller: Activation | None = None,
    ) -> None:
        self._splitter, self._ledger, self._caller = splitter, ledger, caller
        self._split, self._backoff = split, backoff
        self.regions_run = 0

    def visit(self, number: int, variables: dict[str, Any], cells: Any) -> tuple[int, Any]:
        """Runs the region that starts at a statement. Gives the number of statements done, and their results."""
        ledger, site = self._ledger, self._split.sites[number]
        ledger.leave_python()
        ledger.current = self._split, site
        try:
            if not (threads := usual_threads()) and _must_be_python():
                site.reason = site.reason or "a tape, a debugger or np.errstate needs each operation to run by itself"
                return _NOTHING_DONE
            result, was_cached = site.run(threads, variables, cells)
        finally:
            variables.clear()  # Python keeps this dict, which would keep old arrays alive.
        elapsed = ledger.lap()
        if result is PYTHON:
            return _NOTHING_DONE
        ledger.in_kernels += elapsed if was_cached else 0
        activation: Activation | None = self
        while activation and (was_cached or not site.cache.misses.is_exhausted):
            activation.regions_run += 1
            activation._backoff.failures = 0
            activation = activation._caller
        return result  # type: ignore[no-any-return]

    def enter(self, callee: Any) -> Any:
        """What to call in place of `callee`."""
        kind = type(callee)
        if kind is types.FunctionType:
            if callee.__code__.co_filename.startswith(PACKAGE_FOLDER):
                return functools.partial(self._ledger.timed, callee)
            if (split := self._splitter.split(callee)) is None or (self._split and not split.splitting.is_due()):
                return callee
            backoff = split.splitting if self._split else self._backoff
            return split.instance(callee, Activation(self._splitter, self._ledger, split, backoff, self))
        if kind is types.MethodType:
            entered = self.enter(callee.__func__)
            return callee if entered is callee.__func__ else types.MethodType(entered, callee.__self__)
        if kind is functools.partial:
            return kind(self.enter(callee.func), *callee.args, **callee.keywords)
        if is_ours(kind):
            return functools.partial(self._ledger.timed, callee)
        call = next((vars(cls)["__call__"] for cls in kind.__mro__ if "__call__" in vars(cls)), None)
        if type(call) is types.FunctionType:
            return self.enter(types.MethodType(call, callee))
        return callee

    def loop(self, number: int) -> _Loop:
        return _Loop(self, self._ledger, (self._split, self._split.sites[number]))


class _Loop:
    __slots__ = ("_activation", "_idle", "_ledger", "_place", "_regions_run")

    def __init__(self, activation: Activation, ledger: Ledger, place: tuple[SplitCode, Site]) -> None:
        self._activation, self._ledger, self._place = activation, ledger, place
        self._idle, self._regions_run = 0, activation.regions_run

    def next_trip(self) -> _Loop | None:
        """Counts a trip. Gives None once the loop's regions have been of no use for a while, and otherwise itself."""
        count = self._activation.regions_run
        self._idle, self._regions_run = self._idle + 1 if count == self._regions_run else 0, count
        if self._idle <= _IDLE_TRIPS:
            return self
        self._ledger.leave_python()
        self._ledger.current = self._place
        return None


def _must_be_python() -> bool:
    is_recording = current_trace() is not None or default_graph() is not None or bool(active_tapes())
    return is_recording or raises_float_errors() or is_debugged()
