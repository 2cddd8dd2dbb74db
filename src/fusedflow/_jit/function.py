"""A compiled function. It finds or captures the region for a call, and splits the function where there is none."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import sys
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from fusedflow._base.contexts import setting
from fusedflow._base.devices import DeviceSpec, Placer, requesting
from fusedflow._base.locations import located, user_location
from fusedflow._base.structure import map_leaves
from fusedflow._compiler.explain.profile import Profile
from fusedflow._compiler.explain.report import Report, combined_report
from fusedflow._frontend.capture.core import Capture, follow, opened
from fusedflow._frontend.capture.library import Native, transparent
from fusedflow._frontend.capture.lists import ListFullError
from fusedflow._frontend.capture.policy import Mode, Policy
from fusedflow._frontend.capture.prologue import Memo
from fusedflow._frontend.capture.ragged import LengthError
from fusedflow._frontend.capture.sources import History
from fusedflow._frontend.capture.values import MISSING, RaisedError, UnprofitableError
from fusedflow._frontend.tracing.recording import DEFAULT_GRAPH, default_graph, recording_graph
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import Tensor, identity_copy, traced_value
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._jit.arguments import belong_to_graph, coarse_key, hold_tensors, static_key
from fusedflow._jit.attempt import Attempt, Outcome, attempt, attempt_by_value, call_within_trace, plain_error
from fusedflow._jit.context import (
    allows_native_loops,
    current_error_state,
    is_debugged,
    is_watched,
    raises_float_errors,
    summary,
    usual_threads,
)
from fusedflow._jit.costs import why_slower_than_python
from fusedflow._jit.fallback import Fallback
from fusedflow._jit.families import Families
from fusedflow._jit.methods import BoundFunction
from fusedflow._jit.profiling import profile
from fusedflow._jit.region import KEEPS_CHANGING, PYTHON, Region, RegionCache, compile_region, explain
from fusedflow._jit.signature import TensorSpec, conform, example_of
from fusedflow._jit.survey import python_function, survey, uniform_listing
from fusedflow.errors import DTypeError, InvalidArgumentError, PerformanceWarning, TraceError

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# After this many captures in a row that have not paid for themselves, a function tries less and less often.
_PATIENCE = 32
_RECAPTURES_BEFORE_WARNING = 5

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Settings(NamedTuple):
    static: tuple[str, ...] = ()
    device: DeviceSpec | None = None
    fastmath: bool = False
    input_signature: tuple[Any, ...] | None = None
    mode: Mode = Mode.SPLIT


_FOR_TRANSFORMS = Settings(mode=Mode.WHOLE)


class Function(Generic[P, R]):
    """A function that is captured and compiled for each kind of arguments that it meets."""

    __slots__ = ("__dict__", "__weakref__", "_cache")
    __name__: str
    __wrapped__: Callable[P, R]
    #: Whether constants that keep changing are the user's to hear of.
    _warns_of_recaptures = True

    def __init__(self, fn: Callable[P, R], settings: Settings) -> None:
        if not callable(fn):
            raise DTypeError(located(f"ff.function needs a function, not {type(fn).__name__}"))
        functools.update_wrapper(self, fn, updated=())
        if inspect.isfunction(fn):  # A decorator under this one may have given it attributes.
            vars(self).update({name: value for name, value in vars(fn).items() if not name.startswith("_")})
            # With these, `inspect` can tell a generator function or a coroutine function.
            vars(self).update({name: getattr(fn, name) for name in ("__code__", "__defaults__", "__kwdefaults__")})
        self._fn: Callable[..., R] = fn.__func__ if isinstance(fn, staticmethod) else fn
        self._settings, self._title = settings, title_of(fn)
        self._is_static, self._is_transform = isinstance(fn, staticmethod), settings.mode is Mode.WHOLE
        try:
            self._signature = inspect.signature(fn, follow_wrapped=bool(settings.static) or isinstance(fn, Native))
        except ValueError:  # Some built-ins do not tell.
            self._signature = _ANY_ARGUMENTS
        parameters = self._signature.parameters
        for name in settings.static:
            if name not in parameters:
                raise InvalidArgumentError(located(f"static names {name!r}, but {self._title} has no such parameter"))
        self._positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        # A method's signature leaves out the object.
        described = [name for name in parameters if name not in ("self", "cls", *settings.static)]
        if len(settings.input_signature or ()) > len(described):
            raise DTypeError(located(f"input_signature has more entries than {self._title} has parameters"))
        self._declared = dict(zip(described, settings.input_signature or (), strict=False))
        self._cache, self._fallback = RegionCache(_PATIENCE), Fallback(self._fn, self._title, settings.fastmath)
        self._families = Families(self._cache.misses, settings.fastmath)
        self._recaptures: Counter[str] = Counter()
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # Each line here costs a few per cent of a warm call, so the common case of `usual_threads` is written out.
        cache = self._cache
        try:
            if (region := cache.latest) is None:
                return self._dispatch(usual_threads(self._is_transform), args, kwargs)  # type: ignore[no-any-return]
            shortcut, enter = region.shortcut, region.enter
            result: R = MISSING if shortcut is None else shortcut(args, kwargs)
            if result is MISSING:
                threads, error_state = summary()
                if error_state is not current_error_state() or is_watched():
                    threads = usual_threads(self._is_transform)
                if not threads or (result := enter(threads, args, kwargs)) is MISSING:
                    return self._dispatch(threads, args, kwargs)  # type: ignore[no-any-return]
        except LengthError:  # Only a transform raises it, since it cannot run the plain code instead.
            if cache.history.stretches_lengths or not self._is_transform:
                raise
            self._start_again(replace(cache.history, stretches_lengths=True))
            return self(*args, **kwargs)
        except ListFullError:
            self._start_again(replace(cache.history, list_overflows=cache.history.list_overflows + 1))
            return self(*args, **kwargs)
        cache.misses.failures = 0
        return result if result is not PYTHON else self._run_as_python(args, kwargs, region)

    def _start_again(self, history: History) -> None:
        """Drops every region, after a run has shown that captures assumed too much."""
        self._cache = RegionCache(_PATIENCE)
        self._cache.history, self._families = history, Families(self._cache.misses, self._settings.fastmath)

    def _dispatch(self, threads: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_trace() is not None:
            return self._placed_call(functools.partial(follow, self._fn), *self._normalized(args, kwargs))
        if default_graph() is not None or (self._declared and belong_to_graph(args, kwargs)):
            return self._record(args, kwargs)
        args, kwargs = self._normalized(args, kwargs)
        cache, mode, is_taped = self._cache, self._settings.mode, bool(tapes_of(None))
        if raises_float_errors() and mode is not Mode.WHOLE:
            reason = located("kernels cannot raise the floating-point errors that np.errstate asks for")
            if mode is Mode.STRICT:
                raise TraceError(reason)
            return self._run_as_python(args, kwargs, reason=reason)
        if mode is not Mode.WHOLE and is_debugged():
            return self._run_as_python(args, kwargs)

        key = self._key(args, is_taped)
        result, region = cache.run(key, threads, args, kwargs)
        if region:
            cache.misses.failures = 0
        elif belong_to_graph(args, kwargs):
            return self._record(args, kwargs)
        elif cache.misses.is_due() or mode is not Mode.SPLIT:
            result, region = self._capture_and_run(key, threads, args, kwargs)
            cache.misses.earn(region.gain)
        else:
            return self._run_as_python(args, kwargs, reason=located(KEEPS_CHANGING))
        if region.is_reusable and not (is_taped or self._declared):
            cache.latest = region
        return self._run_as_python(args, kwargs, region) if result is PYTHON or result is MISSING else result

    def _key(self, args: Any, is_taped: bool) -> tuple[Any, ...]:
        return is_taped, allows_native_loops(args, self._settings.device), *map(coarse_key, args)

    def _capture_and_run(self, key: Any, threads: int, args: Any, kwargs: Any) -> tuple[Any, Region]:
        cache, newest, is_taped = self._cache, self._cache.newest(key), key[0]
        # There is a lock for each process, since at a fork another thread may hold it.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if cache.newest(key) is not newest:  # Another thread was first.
                result, region = cache.run(key, threads, args, kwargs)
                if region:
                    return result, region
            causes: set[str] = set()

            def capture() -> Attempt:
                found = self._attempt(args, kwargs, cache.history, is_taped)
                causes.update(found.capture.heap.changed & found.capture.heap.pinned)
                return found

            # A family's plan is for the usual circumstances alone.
            found = self._families.find(key[:2], capture, args, kwargs) if threads and not is_taped else capture()
            if isinstance(found, Region):
                cache.add(key, region := found)
            else:
                region = self._region_of(found, key)
            self._count_recapture(causes)
        del found  # It holds each array that it has folded.
        return region.enter(threads, args, kwargs), region

    def _region_of(self, found: Attempt, key: Any) -> Region:
        if found.error and not _may_run_as_python(found, self._settings.mode):
            raise plain_error(found.error)
        if found.refusal:
            self._fallback.warn_once(found.refusal, "is traced again for each call's values, which is slow")
        pullback = functools.partial(own_function, settings=settings_of(self)) if key[0] else None
        region = compile_region(found, self._settings.fastmath, compile_pullback=pullback)
        if region.is_reusable:
            self._cache.add(key, region)
        return region

    def _attempt(
        self, args: Any, kwargs: Any, history: History, is_taped: bool = False, by_value: bool = False
    ) -> Attempt:
        static, mode = self._settings.static, self._settings.mode
        names = [*self._positional[: len(args)], *(f"argument {at}" for at in range(len(self._positional), len(args)))]
        for name, value in (*zip(names, args, strict=True), *kwargs.items()):
            if name in static:
                static_key(value, name)  # It refuses arrays.

        def body(capture: Capture) -> Outcome:
            prologue = capture.prologue

            def argument(symbol: str, name: str) -> Any:
                return capture.heap.adopt(symbol, name, is_argument=True, is_static=name in static)

            given = list(map(argument, prologue.take_arguments(len(args), [*kwargs]), names))
            named = {name: argument(prologue.let(f"second[{prologue.constant(name)}]"), name) for name in kwargs}
            result = self._placed_call(functools.partial(follow, self._fn), given, named)
            if mode is Mode.SPLIT and (reason := why_slower_than_python(capture)):
                raise UnprofitableError(located(reason))
            return Outcome(result, as_tensors=is_taped or hold_tensors(args, kwargs))

        is_churning = self._cache.misses.is_exhausted and mode is Mode.SPLIT
        arguments, is_native = (
            frozenset([*names, *kwargs]) - {"self", "cls"},
            allows_native_loops(args, self._settings.device),
        )
        policy = Policy(mode, arguments, is_churning=is_churning, has_control_flow=is_native, grows_lists=True)
        return (attempt_by_value if by_value else attempt)(body, args, kwargs, history, policy)

    def _run_as_python(self, args: Any, kwargs: Any, region: Region | None = None, reason: str = "") -> R:
        """Splits the function if capture has failed. After a failed check, it runs as it is, to fail as Python does."""
        reason, settings = region.reason if region else reason, self._settings
        splitting = region.splitting if region and reason and settings.mode is Mode.SPLIT else None
        reason = region.executable.failure if region and region.executable else reason
        if self._is_transform and reason:
            return self._run_by_value(args, kwargs, reason)  # type: ignore[no-any-return]
        if settings.device is None:
            return self._fallback.run(args, kwargs, reason, splitting)
        Placer(is_soft=False).place(settings.device, f"the function {self._title}")
        with self._on_device():
            return self._fallback.run(args, kwargs, reason, splitting)

    def _run_by_value(self, args: Any, kwargs: Any, reason: str) -> Any:
        key = self._key(args, is_taped=bool(tapes_of(None)))
        found = self._attempt(args, kwargs, self._cache.history, key[0], by_value=True)
        if isinstance(found.error, TraceError):
            raise TraceError(reason)
        found.refusal = reason
        return self._region_of(found, key).enter(0, args, kwargs)

    def _count_recapture(self, labels: Iterable[str]) -> None:
        for label in labels if self._warns_of_recaptures else ():
            self._recaptures[label] += 1
            if self._recaptures[label] == _RECAPTURES_BEFORE_WARNING:
                cause = f"it depends on the value of {label!r}, which keeps changing"
                message = f"{self._title} keeps being compiled again, because {cause}"
                warnings.warn_explicit(message, PerformanceWarning, *user_location())

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Report:
        """Reports the plan for these arguments, and which lines run as Python and why. Nothing is compiled or run."""
        return self._explain(args, kwargs)

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Captures and compiles for these arguments, and runs nothing. A `TensorSpec` may stand for an array.

        With no arguments, it takes those of `input_signature`.
        """
        given = (args, kwargs) if args or kwargs else ((), self._declared)
        args, kwargs = self._normalized(*map_leaves(example_of, given, TensorSpec))
        found = self._attempt(args, kwargs, self._cache.history)
        if found.error:
            advice = "Call it instead, so that the parts which do compile are found"
            raise TraceError(f"{self._title} does not compile whole, because {found.error}\n{advice}")
        region = compile_region(found, self._settings.fastmath)
        assert region.executable is not None
        region.executable.compile()
        if region.is_reusable:
            self._cache.add(self._key(args, is_taped=False), region)

    def profile(self, /, *args: P.args, **kwargs: P.kwargs) -> Profile:
        """Calls the function once, and reports its time by step and by line, against the machine's peaks."""
        function = inspect.unwrap(python_function(self._fn, (), {})[0])
        file = function.__code__.co_filename if inspect.isfunction(function) else ""
        return profile(self._title, file, lambda: self(*args, **kwargs))

    def _explain(self, args: Any, kwargs: Any) -> Report:
        with setting(DEFAULT_GRAPH, None):
            if belong_to_graph(args, kwargs):
                raise DTypeError(located("explain takes arrays. For a graph's tensors, use Session.explain"))
            args, kwargs = self._normalized(args, kwargs)
            found = self._attempt(args, kwargs, copy.deepcopy(self._cache.history))
            if found.error is None:
                return combined_report(
                    self._title, [explain(found, self._title, self._settings.fastmath)], uniform_listing(self._fn, "")
                )
            if self._settings.mode is not Mode.SPLIT:
                raise plain_error(found.error)
            with self._on_device():
                return survey(self._fallback.splitter, self._title, self._fn, args, kwargs, str(found.error))

    def _record(self, args: Any, kwargs: Any) -> Any:
        """Adds the call to a graph, as one op."""
        with self._on_device():
            return recording_graph((args, kwargs))._record(
                self._title, RecordedCall(self), args, {"kwargs": kwargs}, None
            )

    def _on_device(self) -> AbstractContextManager[object]:
        return nullcontext() if self._settings.device is None else requesting(self._settings.device)

    def _placed_call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        trace, device = current_trace(), self._settings.device
        if trace is None or device is None:
            return fn(*args, **kwargs)
        trace.root.required.setdefault(device, f"the function {self._title}")

        def placed(leaf: Any) -> Any:
            """An argument that is only handed back has met no op yet."""
            if type(leaf) is tuple:
                return tuple(map(placed, leaf))
            if not isinstance(leaf, Tensor) or not follow(isinstance, leaf, Tensor):
                return leaf
            return tensor if traced_value(tensor := leaf._read()).node.device else identity_copy(tensor)

        with requesting(device):
            return placed(fn(*args, **kwargs))

    def _normalized(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Applies `input_signature`. A transform also gets by position whatever can be passed so."""
        if not self._declared and not (kwargs and self._settings.mode is Mode.WHOLE):
            return args, kwargs
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(located(f"{self._title}(): {error}")) from None
        # Some functions, NumPy's among them, refuse to be handed their own defaults, so only gaps are filled.
        needed = [at for at, name in enumerate(self._positional) if name in bound.arguments or name in self._declared]
        for name in (*self._positional[: max(needed, default=0)], *self._declared):
            bound.arguments.setdefault(name, self._signature.parameters[name].default)
        for name, declared in self._declared.items():
            bound.arguments[name] = conform(declared, opened(bound.arguments[name]), name)
        return bound.args, bound.kwargs

    @overload
    def __get__(self, instance: None, _owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Function[Concatenate[Any, Q], R], instance: object, _owner: type | None = None
    ) -> BoundFunction[Q, R]: ...
    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None or self._is_static else BoundFunction(self, instance)

    def __reduce__(self) -> Any:
        module, name = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        if not is_found_by_name(self):
            return Function, (self._fn, self._settings)
        if module != "__main__" or not inspect.isfunction(self._fn):
            return name
        # cloudpickle sends a script's functions whole, and pickle by name. Ours has taken the function's name, so
        # point pickle at where the function now is.
        self._fn.__qualname__ = f"{name}.__wrapped__"
        return Function, (self._fn, self._settings)

    def __repr__(self) -> str:
        return f"<ff.function {self._title}>"


class QuietFunction(Function[P, R]):
    """A function of our own, which gives no warning when its constants keep changing."""

    _warns_of_recaptures = False


transparent(Function.__call__)


def own_function(fn: Callable[..., Any], settings: Settings = _FOR_TRANSFORMS) -> Function[Any, Any]:
    """Compiles a function of our own as one graph."""
    return QuietFunction(Native(fn), settings)


def shared_function(own: Callable[..., Any], fn: Any) -> Function[Any, Any]:
    """Compiles a function of our own that is passed the user's `fn`. All functions with the same code share it."""
    if not callable(fn):
        raise DTypeError(located(f"{own.__name__.lstrip('_')} needs a function, not {type(fn).__name__}"))
    inner = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
    code: Any = getattr(inner, "__code__", type(inner))
    return _shared_function(own, settings_of(fn), code)


@functools.lru_cache(maxsize=256)
def _shared_function(own: Callable[..., Any], settings: Settings, _code: object) -> Function[Any, Any]:
    return QuietFunction(own, settings)


def _may_run_as_python(failed: Attempt, mode: Mode) -> bool:
    if mode is not Mode.STRICT or isinstance(failed.error, TraceError):
        return mode is Mode.SPLIT
    # The plain function fails too, and what it has written by then must stay written.
    return isinstance(failed.error, RaisedError) or failed.capture.has_written


class RecordedCall:
    """A function as a graph's op. It is traced for each new shape, and always sees the state that it first saw."""

    def __init__(self, function: Function[Any, Any]) -> None:
        self._function = function
        self._memo: Memo = {}

    def __call__(self, *args: Any, kwargs: Any) -> Any:
        function = self._function

        def call(*args: Any, **kwargs: Any) -> Any:
            return call_within_trace(function._fn, args, kwargs, self._memo)

        return function._placed_call(call, *function._normalized(args, kwargs))


def is_found_by_name(item: Any) -> bool:
    found: Any = sys.modules.get(getattr(item, "__module__", ""))
    for part in getattr(item, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is item


def title_of(fn: Any) -> str:
    return title_of(fn.func) if isinstance(fn, functools.partial) else str(getattr(fn, "__name__", type(fn).__name__))


def settings_of(fn: Any) -> Settings:
    """Gives the settings for a transform of `fn`, which has other parameters and needs one graph."""
    owner = fn.__func__ if isinstance(fn, BoundFunction | types.MethodType) else fn
    given = owner._settings if isinstance(owner, Function) else Settings()
    return given._replace(static=(), input_signature=None, mode=Mode.WHOLE)
