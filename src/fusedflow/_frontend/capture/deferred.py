"""Python that a transform cannot compile, and that only looks on: printing, logging, progress bars and clocks.

A transform needs one graph, so such a call becomes an op, which makes it at run time with real values. Its result is
*deferred*. That may go into text and into further such calls, but not back into the program. If the program does need
one, the capture starts again and makes the calls itself.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, next_depth
from fusedflow._frontend.capture.core import Capture, opened
from fusedflow._frontend.capture.iterators import Counted
from fusedflow._frontend.capture.mutation import call_watching_containers
from fusedflow._frontend.capture.numbers import tag_of
from fusedflow._frontend.capture.type_tags import TYPES
from fusedflow._frontend.capture.values import (
    Computed,
    Deferred,
    Number,
    Range,
    RetryError,
    describe,
    is_constant,
    is_tensor,
    unsupported,
)
from fusedflow._frontend.ops.effects import CALLBACK
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.tape import is_tracked
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, contents_of, exact_snapshot, traced_value
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.spec import Array
from fusedflow.errors import NoGradientError, TraceError

_PROGRESS = re.compile("tqdm|progress")
_OBSERVERS = re.compile(rf"^(logging|warnings|_warnings|time|io|_io|rich)\b|{_PROGRESS.pattern}")
_CHANGES = "a call that is not compiled changes a list or a dict that it is given, which a transform cannot follow"
_TEXT = (format, str, repr, ascii, str.format, str.join)
_READERS = (float, complex, np.float64, np.float32)
_ARITHMETIC = (round, float, abs, *(getattr(operator, name) for name in "add iadd sub mul truediv mod neg".split()))

#: Gives a value at run time, from the run and the op's operands.
Builder = Callable[["Run", Sequence[Array]], Any]


class Run:
    """The Python objects of one call. Ops find it by a number, which is an input of the graph.

    `np.asarray` of it is that number, and keeps it alive for as long as an op may be given that.
    """

    live: ClassVar[WeakValueDictionary[int, Run]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._number, self.values = np.array(id(self)), dict[object, Any]()
        self.__array_interface__ = self._number.__array_interface__
        Run.live[id(self)] = self


@functools.cache
def _observes(module: str) -> bool:
    """A module of the user's own may have an observer's name too."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return bool(_OBSERVERS.search(module)) and (package in sys.stdlib_module_names or "-packages" in file)


def _is_observer(value: Any) -> bool:
    kind = type(value)
    is_function = kind in (types.FunctionType, types.BuiltinFunctionType)
    owners = [value] if is_function else (value if issubclass(kind, type) else kind).__mro__
    return any(_observes(str(owner.__module__)) for owner in owners)


def _is_one_of(function: Any, *others: Any) -> bool:
    return any(function is other for other in others)


def _changes(value: Any) -> bool:
    """Whether text that is made from a value would differ from call to call."""
    if type(value) in (tuple, list):
        return any(map(_changes, value))
    return (
        type(value) in (Computed, Deferred)
        or is_tensor(value)
        or (type(value) is Number and type(value.value) is float)
    )


def _is_differentiated(value: Any) -> bool:
    tensor = value.tensor if type(value) is Computed else value
    return is_tensor(tensor) and is_tracked(contents_of(tensor._read()))


def _read_only(array: Array) -> Array:
    """A copy, since the plan reuses its memory. A write to it could not reach the program, so it must fail."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _tick(ticks: Iterator[Any], is_last: bool) -> None:
    for _ in range(1 + is_last):
        next(ticks, None)


def _call_that_looks_on(function: Callable[..., Any], refusal: str, /, *args: Any, **kwargs: Any) -> None:
    if call_watching_containers(function, *args, **kwargs)[1]:
        raise TraceError(refusal)


class Deferral:
    """The deferred calls of one capture."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._refusals = capture, capture.hints.refusals
        #: The identities of the objects that a deferred call may change. What capture read of them would be stale.
        self._touched: set[int] = set()
        #: Whether text has really been made from a number that is being differentiated.
        self._has_spelled_out = False

    @functools.cached_property
    def _run(self) -> tuple[str, Tensor]:
        """The symbol of the call's `Run`, and its number."""
        prologue = self._capture.prologue
        symbol = prologue.call(Run)
        return symbol, self._capture.inputs.array(prologue.call(np.asarray, symbol), "the calls that Python makes")

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Goes before every call. It gives `NotImplemented` for one that is to be captured as usual."""
        capture, values, first = self._capture, (*args, *kwargs.values()), args[0] if args else None
        is_text = _is_one_of(function, *_TEXT) or (function is operator.mod and type(first) is str)
        if is_text and self._refusals < 2 and any(map(_changes, values)):
            return self._lazy(function, args, kwargs)
        self._has_spelled_out |= is_text and any(map(_is_differentiated, leaves_of(values)))
        if self._has_spelled_out and type(first) is str and _is_one_of(function, *_READERS):
            raise NoGradientError(located("it turns a number into text and back, which would lose its derivative"))
        if function is getattr and id(first) in self._touched and not callable(getattr(type(first), args[1], None)):
            unsupported(f"it reads .{args[1]} of {describe(first)}, which a call that is not compiled may have changed")
        if function is print:
            self._record(function, args, kwargs)
            return None
        owner = first if _is_one_of(function, getattr, setattr) else function
        if type(owner) is Deferred or (not self._refusals and capture.heap.is_external(owner) and _is_observer(owner)):
            return self._with_items(self._record(function, args, kwargs), function, args)
        if Deferred not in map(type, values) or (capture.is_interpreted(function) and function is not opened):
            return NotImplemented
        if function is iter and first.items is not None:  # type: ignore[union-attr]
            return self._over_progress(first)
        if _is_one_of(function, *_ARITHMETIC) and not any(is_tensor(x) and not x._is_scalar for x in values):
            return self._lazy(function, args, kwargs)
        # It may be put in an object, or be the message of an exception that a kernel will raise without it.
        is_kept = _is_one_of(function, setattr, object.__setattr__, list.append, operator.setitem, dict.__setitem__)
        is_raised = any(issubclass(x if isinstance(x, type) else type(x), BaseException) for x in (function, first))
        is_harmless = (is_kept and not is_tensor(first)) or (is_raised and capture.heap.scope())
        return NotImplemented if is_harmless else self.refuse()

    def unknown(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Any other call is deferred if its result is dropped and only the run has its arguments, as in `np.save`."""
        tensors = (x.tensor if type(x) is Computed else x for x in (*args, *kwargs.values()))
        needs_run = any(is_tensor(x) and traced_value(x).node in open_trace().unknown for x in tensors)
        frames = self._capture.frames
        if not (needs_run and frames and frames[-1].drops_result):
            if self._touched:
                unsupported(f"it calls {describe(function)} after another call that only a run can make")
            return NotImplemented
        given = (getattr(function, "__self__", function), *args, *kwargs.values())
        self._touched |= {id(x) for x in given if self._may_change(x)}
        return self._record(_call_that_looks_on, [function, located(_CHANGES), *args], kwargs)

    def _may_change(self, value: Any) -> bool:
        is_fixed = is_constant(value) or is_tensor(value) or callable(value) or type(value) is types.ModuleType
        return not is_fixed and type(value) not in (tuple, list, dict) and self._capture.heap.is_external(value)

    def refuse(self) -> NoReturn:
        """The program needs a deferred value. First observers, and then text too, are left to the capture itself."""
        if self._refusals == 2:
            unsupported("it uses the result of a call that is not compiled")
        self._capture.hints.refusals += 1
        raise RetryError

    def escape(self, value: Deferred) -> str:
        """The epilogue's expression for a value that outlives the call."""
        kept = self._record(operator.getitem, [(value,), 0], {})
        return f"{self._capture.prologue.constant(kept.build)}({self._run[0]}, ())"

    def _builder(self, value: Any, tensors: list[Tensor], depth: int = 0) -> Builder:
        def part(item: Any) -> Builder:
            return self._builder(item, tensors, next_depth(depth))

        kind, heap, prologue, place = type(value), self._capture.heap, self._capture.prologue, len(tensors)
        if kind is Deferred:
            tensors += value.tensors
            build, stop = value.build, len(tensors)
            return lambda run, arrays: build(run, arrays[place:stop])
        if kind is Computed:
            number, tag = part(value.tensor), part(tag_of(value))
            return lambda *given: TYPES[tag(*given)](number(*given))
        if is_tensor(value):
            tensors.append(tensor := exact_snapshot(value._read()))
            convert: Any = float if kind is WeakFloat else operator.itemgetter(()) if tensor._is_scalar else _read_only
            return lambda _, arrays: convert(arrays[place])
        if kind is dict or kind is Range:
            pairs = part(list(heap.contents(value).items()) if kind is dict else [value.start, value.stop, value.step])
            return lambda *given: dict(pairs(*given)) if kind is dict else range(*pairs(*given))
        if kind is tuple or kind is list:
            parts = list(map(part, heap.contents(value)))
            return lambda *given: kind([each(*given) for each in parts])
        if kind is Number or heap.is_external(value):
            symbol = value.symbol if kind is Number else heap.symbol(value)
            prologue.let(f"{self._run[0]}.values.setdefault({symbol!r}, {symbol})")
            return lambda run, _: run.values[symbol]
        if not (
            is_constant(value)
            or kind in (type, types.BuiltinFunctionType, types.MethodDescriptorType)
            or _is_one_of(value, _tick, _call_that_looks_on)
        ):
            unsupported(f"it passes {describe(value)} to a call that is not compiled")
        return lambda *_: value

    def _lazy(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred:
        """A call with no effect, which is made by whatever uses its result."""
        tensors: list[Tensor] = []
        callee, positional, named = (self._builder(part, tensors) for part in (function, tuple(args), kwargs))
        return Deferred(lambda *given: callee(*given)(*positional(*given), **named(*given)), tensors)

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred:
        call, slot = self._lazy(function, args, kwargs), object()
        build = call.build

        def callback(number: Array, *arrays: Array) -> None:
            run = Run.live[int(number)]
            run.values[slot] = build(run, arrays)

        apply_multiple(CALLBACK, self._run[1], *call.tensors, function=callback)
        return Deferred(lambda run, _: run.values.get(slot), [])

    def _with_items(self, result: Deferred, function: Any, args: Sequence[Any]) -> Deferred:
        """Notes what a progress bar goes through. `with` gives the bar itself."""
        if function is getattr:
            result.items = args[0].items if type(args[0]) is Deferred and args[1] == "__enter__" else None
        elif type(function) is Deferred:
            result.items = function.items
        elif args and _PROGRESS.search(str(getattr(function, "__module__", ""))):
            is_range = getattr(function, "__name__", "").endswith("range")
            result.items = self._capture.call(range, *args) if is_range else args[0]
        return result

    def _over_progress(self, bar: Any) -> Counted:
        """A loop goes over what the bar was given, and moves the bar on as it takes each item."""
        capture, items = self._capture, self._capture.iterate(bar.items)
        if type(items) is not Counted or len(items.counts) > 1:
            self.refuse()
        ticks, last = self._record(iter, [bar], {}), capture.call(operator.sub, items.counts[0], 1)

        def item(trip: Any) -> Any:
            self._record(_tick, [ticks, capture.call(operator.eq, trip, last)], {})
            return items.item(trip)

        return Counted(capture, items.counts, item, [items])
