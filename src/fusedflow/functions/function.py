"""`ff.function`: binds arguments, and finds or makes the trace that holds for them."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, overload

from fusedflow.compiler.report import Report
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError
from fusedflow.functions.arguments import is_run_time, key_of, static_key
from fusedflow.functions.specialization import Specialization
from fusedflow.functions.structure import map_leaves
from fusedflow.locations import located, user_location
from fusedflow.tracing.tensor import Tensor, snapshot
from fusedflow.tracing.trace import current_trace

# Traces that one function keeps, in all and for one set of shapes. Beyond that the oldest go; kernels stay.
_MOST_KEYS, _MOST_PER_KEY = 512, 32
_RETRACES_BEFORE_WARNING = 5

_Parameter = inspect.Parameter
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Function:
    """A function that is traced and compiled for each kind of arguments that it meets."""

    def __init__(self, fn: Callable[..., Any], static: Iterable[str], fastmath: bool) -> None:
        if not callable(fn):
            raise DTypeError(located(f"ff.function needs a function, not {type(fn).__name__}"))
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._static, self._fastmath = fn, tuple(static), fastmath
        self._title = str(getattr(fn, "__name__", type(fn).__name__))
        try:
            self._signature = inspect.signature(fn, follow_wrapped=False)
        except ValueError:  # Some built-ins do not tell.
            self._signature = _ANY_ARGUMENTS
        if self._static and not self._signature.parameters.keys() >= set(self._static):
            self._signature = inspect.signature(fn)  # A decorator may hide the names.
        self._names = tuple(self._signature.parameters)
        for name in self._static:
            if name not in self._names:
                raise InvalidArgumentError(located(f"static names {name!r}, but {self._title} has no such parameter"))
        is_plain = all(p.kind <= _Parameter.POSITIONAL_OR_KEYWORD for p in self._signature.parameters.values())
        #: A call with this many positional arguments and no others needs no binding.
        self._plain_count = len(self._names) if is_plain else -1
        self._traces: dict[Hashable, list[Specialization]] = {}
        self._retraces: Counter[str] = Counter()
        self._last_fixed: list[Hashable] = []
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is not None:
            return map_leaves(_fresh, self._fn(*args, **kwargs))
        leaves: list[Any] = []
        return self._specialization(args, kwargs, leaves).run(leaves)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The plan for these arguments. Nothing is compiled or run."""
        return self._specialization(args, kwargs, []).explain(self._title)

    def _specialization(self, values: Sequence[Any], kwargs: dict[str, Any], leaves: list[Any]) -> Specialization:
        if kwargs or len(values) != self._plain_count:
            values = self._bind(values, kwargs)
        if self._static:
            pairs = zip(self._names, values, strict=True)
            key = tuple([static_key(v, name) if name in self._static else key_of(v, leaves) for name, v in pairs])
        else:
            key = tuple([key_of(value, leaves) for value in values])
        for known in self._traces.get(key, ()):
            if known.objection(leaves) is None:
                return known
        with self._lock:
            return self._trace(key, values, leaves)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(located(f"{self._title}(): {error}")) from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _call(self, values: Sequence[Any]) -> Any:
        # Some functions, NumPy's among them, refuse to be handed their own defaults.
        parameters = self._signature.parameters.values()
        has_varargs = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        omissible = _Parameter.KEYWORD_ONLY if has_varargs else _Parameter.POSITIONAL_OR_KEYWORD
        given = {p.name: v for p, v in zip(parameters, values, strict=True) if v is not p.default or p.kind < omissible}
        bound = inspect.BoundArguments(self._signature, given)
        try:
            return self._fn(*bound.args, **bound.kwargs)
        except ValueError as error:
            if isinstance(error.__cause__, TraceError):  # `array[0] = traced` hides our error behind NumPy's.
                raise error.__cause__ from None
            raise

    def _trace(self, key: tuple[Hashable, ...], values: Sequence[Any], leaves: list[Any]) -> Specialization:
        siblings = self._traces.get(key, [])
        objections = [known.objection(leaves) for known in siblings]
        if None in objections:  # Another thread was first.
            return siblings[objections.index(None)]
        arguments = list(zip(self._names, values, strict=True))
        self._count_retrace(arguments, objections[0] if objections else None)
        new = Specialization(self._fn, self._call, arguments, self._static, leaves, self._fastmath)
        traces = self._traces
        new.watch_objects(lambda _: traces.pop(key, None))
        if new.side_effects:
            for known in (known for group in list(traces.values()) for known in group):
                known.forgive(new.side_effects)
        # A trace whose variables have been rebound would keep their old values alive.
        current = [known for known in siblings if all(binding.holds() for binding in known.bindings)]
        traces[key] = [new, *current][:_MOST_PER_KEY]
        if len(traces) > _MOST_KEYS:
            traces.pop(next(iter(traces.copy())), None)
        return new

    def _count_retrace(self, arguments: list[tuple[str, Any]], objection: str | None) -> None:
        fixed = [static_key(v, n) if n in self._static else _fixed_part(v) for n, v in arguments]
        changed = [name for name, new, old in zip(self._names, fixed, self._last_fixed, strict=False) if new != old]
        self._last_fixed = fixed
        for name in [objection] if objection else changed:
            self._retraces[name] += 1
            if self._retraces[name] == _RETRACES_BEFORE_WARNING:
                message = (
                    f"{self._title} keeps being traced again, because {name!r} keeps changing. If the function needs "
                    "only arithmetic on it, pass it as an array or a NumPy scalar"
                )
                warnings.warn_explicit(message, RuntimeWarning, *user_location())

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        # Used as a decorator, it has taken its function's name.
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        return self.__qualname__ if found is self else (Function, (self._fn, self._static, self._fastmath))

    def __repr__(self) -> str:
        return f"<ff.function {self._title}>"


class _Method:
    def __init__(self, function: Function, instance: Any) -> None:
        self.__wrapped__, self.__self__, self.__doc__ = function, instance, function.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self.__wrapped__.explain(self.__self__, *args, **kwargs)


def _fresh(result: Any) -> Any:
    """An inlined function's results share no memory with its arguments either."""
    return snapshot(result) if isinstance(result, Tensor) and not result._is_scalar else result


def _fixed_part(value: Any) -> Hashable:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return tuple(key_of(leaf, []) for leaf in leaves if not is_run_time(leaf))


@overload
def function(fn: Callable[..., Any], *, static: str | Iterable[str] = (), fastmath: bool = False) -> Function: ...
@overload
def function(
    fn: None = None, *, static: str | Iterable[str] = (), fastmath: bool = False
) -> Callable[[Callable[..., Any]], Function]: ...
def function(fn: Callable[..., Any] | None = None, *, static: str | Iterable[str] = (), fastmath: bool = False) -> Any:
    """Compiles NumPy code into fused kernels. Use it as `@ff.function` or `@ff.function(...)`.

    Args:
        fn: the function. It runs once for each new combination of shapes, dtypes, layouts and fixed values.
        static: names of parameters that are fixed for a trace, as ints and strings always are.
        fastmath: allows fused multiply-adds and multiplying by reciprocals, which change the last bits.
    """
    names = (static,) if isinstance(static, str) else tuple(static)
    return functools.partial(function, static=names, fastmath=fastmath) if fn is None else Function(fn, names, fastmath)
