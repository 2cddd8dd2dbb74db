"""`ff.function`: binds arguments, and finds or makes the trace that holds for them."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypedDict, Unpack, overload

from fusedflow._base.contexts import setting
from fusedflow._base.devices import DeviceSpec, as_device_spec, requesting
from fusedflow._base.locations import located, user_location
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._compiler.explain.report import Report
from fusedflow._frontend.tracing.recording import DEFAULT_GRAPH, default_graph, recording_graph
from fusedflow._frontend.tracing.tape import active_tapes, tapes_of
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, distinct, traced_value
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._jit.arguments import InGraphError, is_run_time, key_of, static_key
from fusedflow._jit.freezing import FrozenCall
from fusedflow._jit.overlap import OverlapError, Window, add_bases
from fusedflow._jit.shortcut import MISSED, Shortcut, no_shortcut
from fusedflow._jit.signature import TensorSpec, conform
from fusedflow._jit.specialization import Specialization, objects_in, refuse_new_variables
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

# Traces that one function keeps, in all and for one set of shapes. Beyond that the oldest go; kernels stay.
_MOST_KEYS, _MOST_PER_KEY = 512, 32
_RETRACES_BEFORE_WARNING = 5

_Parameter = inspect.Parameter
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Settings(NamedTuple):
    static: tuple[str, ...]
    device: DeviceSpec | None
    fastmath: bool
    input_signature: tuple[Any, ...] | None


class Function:
    """A function that is traced and compiled for each kind of arguments that it meets."""

    def __init__(self, fn: Callable[..., Any], settings: Settings) -> None:
        if not callable(fn):
            raise DTypeError(located(f"ff.function needs a function, not {type(fn).__name__}"))
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings, self._static = fn, settings, settings.static
        self._title = title_of(fn)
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
        self._plain_count = len(self._names) if is_plain and settings.input_signature is None else -1
        kinds = [p.kind for p in self._signature.parameters.values()]
        self._takes_anything = (
            kinds == [_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD] and not settings.input_signature
        )
        # A method's signature leaves out the object.
        described = [name for name in self._names if name not in ("self", "cls", *self._static)]
        if len(settings.input_signature or ()) > len(described):
            raise DTypeError(located(f"input_signature has more entries than {self._title} has parameters"))
        self._declared = dict(zip(described, settings.input_signature or (), strict=False))
        self._traces: dict[Hashable, list[Specialization]] = {}
        self._shortcut: Shortcut = no_shortcut
        self._retraces: Counter[str] = Counter()
        self._last_fixed: list[Hashable] = []
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._shortcut(args)) is not MISSED:
            return result
        values = self._bind(args, kwargs) if kwargs or len(args) != self._plain_count else args
        if current_trace() is not None:
            return map_leaves(_fresh, self._placed_call(self._fn, values))
        if default_graph() is None:
            leaves: list[Any] = []
            try:
                specialization = self._specialization(values, leaves)
            except InGraphError:
                pass
            else:
                if active_tapes() and (tapes := tapes_of(None)):
                    return specialization.run_on_tapes(
                        leaves, tapes, functools.partial(Function, settings=settings_of(self))
                    )
                if not kwargs and (values is args or self._takes_anything):
                    self._shortcut = specialization.shortcut(args) or self._shortcut
                try:
                    return specialization.run(leaves)
                except OverlapError:
                    leaves.clear()
                return self._specialization(values, leaves, overlap=True).run(leaves)
        return self._record(values)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """The plan for these arguments. Nothing is compiled or run."""
        try:
            with setting(DEFAULT_GRAPH, None):
                leaves: list[Any] = []
                return self._specialization(self._bind(args, kwargs), leaves).explain(self._title, leaves)
        except InGraphError:
            raise DTypeError(located("explain takes arrays. For a graph's tensors, use Session.explain")) from None

    def _record(self, values: Sequence[Any]) -> Any:
        """Adds the call to a graph, as one op."""
        objects = objects_in(zip(self._names, values, strict=True))
        call = FrozenCall(self._fn, lambda fn, values: self._call(fn, self._conformed(values)), objects)
        with nullcontext() if self._settings.device is None else requesting(self._settings.device):
            result = recording_graph(values)._record(self._title, call, values, {}, None)
        call.freeze()
        return result

    def _placed_call(self, fn: Callable[..., Any], values: Sequence[Any]) -> Any:
        trace, device = current_trace(), self._settings.device
        if trace is None or device is None:
            return self._call(fn, values)
        trace.root.required.setdefault(device, f"the function {self._title}")

        def placed(leaf: Any) -> Any:
            """An argument that is only handed back has met no op yet."""
            if not isinstance(leaf, Tensor):
                return leaf
            return tensor if traced_value(tensor := leaf._read()).node.device else _fresh(tensor)

        with requesting(device):
            return map_leaves(placed, self._call(fn, values))

    def _specialization(self, values: Sequence[Any], leaves: list[Any], overlap: bool = False) -> Specialization:
        try:
            if self._static:
                pairs = zip(self._names, values, strict=True)
                key = tuple([static_key(v, name) if name in self._static else key_of(v, leaves) for name, v in pairs])
            else:
                key = tuple([key_of(value, leaves) for value in values])
        except RecursionError:
            raise TraceError(located("an argument contains itself, or is nested too deeply")) from None
        windows: tuple[Window, ...] = ()
        if overlap:
            windows = add_bases(leaves)
            key = (*key, windows)
        for known in self._traces.get(key, ()):
            if known.objection(leaves) is None:
                return known
        with self._lock:
            return self._trace(key, values, leaves, windows)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if self._takes_anything:
            return [args, kwargs]
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(located(f"{self._title}(): {error}")) from None
        bound.apply_defaults()
        return self._conformed(bound.arguments.values())

    def _conformed(self, values: Iterable[Any]) -> list[Any]:
        given = zip(self._names, values, strict=True)
        return [conform(self._declared[name], v, name) if name in self._declared else v for name, v in given]

    def _call(self, fn: Callable[..., Any], values: Sequence[Any]) -> Any:
        # Some functions, NumPy's among them, refuse to be handed their own defaults.
        pairs = list(zip(self._signature.parameters.values(), values, strict=True))
        needed = max(
            (at for at, (p, v) in enumerate(pairs) if p.kind < p.KEYWORD_ONLY and v is not p.default), default=-1
        )
        given = {p.name: v for at, (p, v) in enumerate(pairs) if at < needed or v is not p.default}
        bound = inspect.BoundArguments(self._signature, given)
        try:
            return fn(*bound.args, **bound.kwargs)
        except ValueError as error:
            if isinstance(error.__cause__, TraceError):  # `array[0] = traced` hides our error behind NumPy's.
                raise error.__cause__ from None
            raise

    def _trace(
        self, key: Hashable, values: Sequence[Any], leaves: list[Any], windows: Sequence[Window]
    ) -> Specialization:
        siblings = self._traces.get(key, [])
        objections = [known.objection(leaves) for known in siblings]
        if None in objections:  # Another thread was first.
            return siblings[objections.index(None)]
        arguments = list(zip(self._names, values, strict=True))
        self._shortcut = no_shortcut  # It could keep a trace alive that is about to be dropped.
        self._count_retrace(arguments, objections[0] if objections else None)
        # A function that makes its variables on first use is traced again, as it will run from then on.
        for _ in range(2):
            new = Specialization(
                self._fn, self._placed_call, arguments, self._static, leaves, windows, self._settings.fastmath
            )
            if not new.has_made_variables:
                break
        else:
            refuse_new_variables()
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
        fixed = [static_key(v, n) if n in self._static else n == "self" or _fixed_part(v) for n, v in arguments]
        changed = [name for name, new, old in zip(self._names, fixed, self._last_fixed, strict=False) if new != old]
        self._last_fixed = fixed
        for name in [objection] if objection else changed:
            self._retraces[name] += 1
            if self._retraces[name] == _RETRACES_BEFORE_WARNING:
                message = (
                    f"{self._title} keeps being traced again, because {name!r} keeps changing. "
                    "A number that only enters arithmetic can be passed as a NumPy scalar, and state kept in a Variable"
                )
                warnings.warn_explicit(message, RuntimeWarning, *user_location())

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None or isinstance(self._fn, staticmethod) else _Method(self, instance)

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


class QuietFunction(Function):
    """For our own use, where fixed arguments that keep changing are no mistake of the user's."""

    def _count_retrace(self, *_: Any) -> None:
        pass


class _Method:
    # A bound method that has `explain` too.

    def __init__(self, function: Function, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    __wrapped__ = property(lambda self: types.MethodType(self.__func__, self.__self__))
    __doc__ = property(lambda self: self.__func__.__doc__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__func__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Method) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self.__func__.explain(self.__self__, *args, **kwargs)


def is_found_by_name(item: Any) -> bool:
    found: Any = sys.modules.get(getattr(item, "__module__", ""))
    for part in getattr(item, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is item


def title_of(fn: Any) -> str:
    return title_of(fn.func) if isinstance(fn, functools.partial) else str(getattr(fn, "__name__", type(fn).__name__))


def settings_of(fn: Any) -> Settings:
    """For a function that is derived from `fn`, and has other parameters."""
    owner = getattr(fn, "__func__", fn)
    given = owner._settings if isinstance(owner, Function) else Settings((), None, False, None)
    return given._replace(static=(), input_signature=None)


def _fresh(result: Any) -> Any:
    """An inlined function's results share no memory with its arguments either."""
    return distinct(as_tensor(result)) if isinstance(result, Tensor) and not result._is_scalar else result


def _fixed_part(value: Any) -> Hashable:
    return tuple(
        key_of(leaf, []) for leaf in leaves_of(value) if not is_run_time(leaf) and not isinstance(leaf, Tensor)
    )


class _Keywords(TypedDict, total=False):
    static: str | Iterable[str]
    device: str | DeviceSpec | None
    fastmath: bool
    input_signature: Sequence[Any] | None


@overload
def function(fn: Callable[..., Any], **settings: Unpack[_Keywords]) -> Function: ...
@overload
def function(fn: None = None, **settings: Unpack[_Keywords]) -> Callable[[Callable[..., Any]], Function]: ...
def function(
    fn: Callable[..., Any] | None = None,
    *,
    static: str | Iterable[str] = (),
    device: str | DeviceSpec | None = None,
    fastmath: bool = False,
    input_signature: Sequence[Any] | None = None,
) -> Any:
    """Compiles NumPy code into fused kernels. Use it as `@ff.function` or `@ff.function(...)`.

    Args:
        fn: the function. It runs once for each new combination of shapes, dtypes, layouts and fixed values.
        static: names of parameters that are fixed for a trace, as ints and strings always are.
        device: where it must run. Unlike `ff.device`, a device that is absent is an error.
        fastmath: allows fused multiply-adds and multiplying by reciprocals, which change the last bits.
        input_signature: a `TensorSpec`, or a nest of them, for each of the first parameters that is not static.
    """
    if input_signature is not None and not (
        isinstance(input_signature, Sequence)
        and all(isinstance(s, TensorSpec) for s in leaves_of(input_signature, TensorSpec))
    ):
        raise DTypeError(located("input_signature must be a list of ff.TensorSpec, or of nests of them"))
    settings = Settings(
        (static,) if isinstance(static, str) else tuple(static),
        None if device is None else as_device_spec(device),
        fastmath,
        None if input_signature is None else tuple(input_signature),
    )
    return functools.partial(Function, settings=settings) if fn is None else Function(fn, settings)
