"""One capture: its state, and the dispatch of every call to the handler that understands it.

Attribute access, operators and iteration are calls too, of `getattr`, `operator.add`, `iter` and so on. What has no
handler is unknown, and stays Python.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import re
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import Location, located
from fusedflow._base.sizes import Size, pinned
from fusedflow._base.structure import leaves_of, map_leaves, next_depth
from fusedflow._frontend.capture.handlers import BY_IDENTITY, BY_TYPE, INTERCEPTORS
from fusedflow._frontend.capture.heap import Heap
from fusedflow._frontend.capture.inputs import Input, Inputs
from fusedflow._frontend.capture.policy import Mode, Policy
from fusedflow._frontend.capture.prologue import Prologue
from fusedflow._frontend.capture.real_calls import call_for_real
from fusedflow._frontend.capture.sources import Hints, History
from fusedflow._frontend.capture.type_tags import TYPES
from fusedflow._frontend.capture.values import (
    Choice,
    Complex,
    Computed,
    Deferred,
    Flat,
    Number,
    Range,
    StandIn,
    UnknownValueError,
    describe,
    is_constant,
    is_tensor,
    unsupported,
)
from fusedflow._frontend.numpy.selections import SelectionError
from fusedflow._frontend.tracing.cells import Cell
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, Traced, check_no_derivative, known_values
from fusedflow._frontend.tracing.trace import Trace, current_trace
from fusedflow._frontend.tracing.weak import WeakFloat, WeakInt
from fusedflow._ir.op import Overwrite, Reduction
from fusedflow._ir.spec import Array

# A guard on the values of a larger array would take too long.
_LARGEST_SETTING = 1 << 16

_NODES_PER_NEST = 20

ACTIVE: ContextVar[Capture | None] = ContextVar("fusedflow_capture", default=None)


def merged_store(new: Any, old: Any) -> Any:
    """Names the value that a store under a predicate leaves. `merging` has its handler."""
    raise NotImplementedError


def convert_lists() -> None:
    """Names the step that precedes a loop or a branch for the lists that it may change. `lists` has its handler."""
    raise NotImplementedError


class Recipe(NamedTuple):
    """How an array was made. A view is made again from the real array in this way."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Its place, if the function gave several.
    place: int | None
    is_view: bool


@dataclass
class _IteratorUse:
    iterator: Any
    #: Where it was made, or None once its state may depend on the data.
    scope: tuple[object, ...] | None
    count: int = 0


class Capture:
    def __init__(self, prologue: Prologue, trace: Trace, history: History, policy: Policy, hints: Hints) -> None:
        self.prologue, self.trace, self.policy, self.hints = prologue, trace, policy, hints
        self.inputs = Inputs(
            prologue, trace, policy.windows, not policy.has_inputs, history.shapes if policy.varies_sizes else None
        )
        self.heap = Heap(prologue, self.inputs, history, may_split=policy.mode is Mode.SPLIT)
        self.heap.on_array, self.heap.merge = self._adopted, functools.partial(self.call, merged_store)
        #: By identity: the callables and objects that the user's code made, and those that our own functions gave it.
        self.made: dict[int, Any] = {}
        self.natives: dict[int, Any] = {}
        #: By identity: the stand-ins that would be Tensors in the plain function.
        self.tensor_typed: dict[int, Any] = {}
        #: By identity: each array that NumPy's functions have given, and how.
        self.recipes: dict[int, tuple[Tensor, Recipe]] = {}
        self.copied_views: set[Cell] = set()
        #: By the identity of its base: each ragged array that has been viewed, or that leaves the region.
        self.owners: dict[int, Any] = {}
        #: Context managers of our own or NumPy's that have really been entered.
        self.entered: list[Any] = []
        #: The frames of generators that wait within a `try` or a `with`.
        self.suspended: set[object] = set()
        #: By identity: the frame of each generator, and each iterator with its scope and its number of users.
        self.generators: dict[int, Any] = {}
        self._iterators: dict[int, _IteratorUse] = {}
        #: The kinds that each native loop's numbers had when it was last traced.
        self.loop_kinds: dict[Hashable, dict[Any, Any]] = {}
        #: The number of each array whose identity matters, and the number that a copy has when the region runs.
        self.serials: dict[Cell, int] = {}
        self.identities: dict[Cell, Tensor] = {}
        #: The origin of the arrays that may be one and the same, and were made in a loop.
        self.shared_origin = Cell(np.empty(0), None)
        #: Whether it has followed both sides of a branch, and whether it has rolled a loop that could be unrolled.
        self.has_branched = self.could_unroll = False
        #: The first lines of the loops that have been unrolled.
        self.unrolled: set[Location] = set()
        #: Whether it has met a slice that `Hints.fixes_windows` bears on, and a loop that `Hints.guards_trips` does.
        self.has_windows = self.has_skippable_loops = False
        #: Whether it has fixed the length of a window which a capture by value could clip.
        self.has_visible_windows = False
        #: Whether it has lost track of which memory an array shares.
        self.has_aliases = False
        #: Whether the data has decided the length of a result.
        self.has_computed_lengths = False
        #: The position and the test of each branch that a guard has decided.
        self.decisions: list[tuple[Hashable, Number]] = []
        #: The kinds of dtype of the inputs that could have been revealed.
        self.setting_kinds: set[str] = set()
        self.instructions = self.recursive_calls = self._counted = self._nests = 0
        #: The frames that are running, from the outermost in.
        self.frames: list[Any] = []
        #: Whether it takes derivatives or maps, which Python would do far more slowly.
        self.uses_transforms = False
        self.is_reusable = True
        #: In a transform, what makes some calls at run time. See `deferred.py`.
        self.deferral: Any = None
        #: In an op's scalar body, what takes the place of Python's arithmetic. See `ieee.py`.
        self.arithmetic: Any = None
        self.calls_made = Counter[Hashable]()
        #: The symbols of the random generators that it draws from, the inputs made of them, and what orders the draws.
        self.generators_used: dict[str, None] = {}
        self.generator_inputs: dict[str, Tensor] = {}
        self.draw_token: Tensor | None = None

    def _adopted(self, tensor: Tensor, symbol: str) -> None:
        if not isinstance(self.prologue[symbol], np.ndarray | np.generic):
            self.tensor_typed[id(tensor)] = tensor
        if self.inputs.all and (latest := self.inputs.all[-1]).tensor is tensor and self._is_setting(latest):
            self.setting_kinds.add(tensor.dtype.kind)
            if tensor.dtype.kind in self.policy.reveals:
                self.inputs.reveal(latest)

    def _is_setting(self, input: Input) -> bool:
        """Whether an input is likely to be the same on the next call, as a size, a table or a mask is."""
        tensor, policy = input.tensor, self.policy
        is_argument = policy.arguments is None or re.split(r"[.\[]", input.label)[0] in policy.arguments
        if tensor._is_scalar and tensor.dtype.kind in "biu" and id(tensor) not in self.tensor_typed:
            return not policy.is_churning
        is_steady = tensor.size <= _LARGEST_SETTING and input.label not in self.heap.history.changing
        return not is_argument and (is_steady or policy.mode is not Mode.SPLIT)

    @property
    def has_written(self) -> bool:
        return bool(self.heap.journal) or any(input.tensor._cell.is_written for input in self.inputs.all)

    @property
    def is_in_plain_code(self) -> bool:
        """Whether it is in the function itself or its native loops, and not in a body that a transform traces."""
        trace = current_trace()
        while trace and trace.borrowed is not None:
            trace = trace.parent
        return trace is self.trace

    @property
    def needs_one_graph(self) -> bool:
        return self.policy.mode is Mode.WHOLE or not self.is_in_plain_code or bool(active_tapes())

    @property
    def size(self) -> int:
        """A measure of how long compiling would take, in nodes. A node that needs loops of its own counts for many."""
        for node in self.trace.all_nodes[self._counted :]:
            self._nests += isinstance(node.op.kind, Overwrite | Reduction) or (
                node.op.kind is None and bool(node.inputs) and not node.op.marker
            )
        self._counted = len(self.trace.all_nodes)
        return self._counted + _NODES_PER_NEST * self._nests + len(self.prologue.lines) // 4

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[Callable[[], None]]:
        """Leaves what is traced within it out of `size`, unless the function that it yields is called."""
        _, before, kept = self.size, (self._counted, self._nests), list[None]()
        yield lambda: kept.append(None)
        if not kept:
            self._counted, self._nests = before
            del self.trace.all_nodes[self._counted :]

    @property
    def may_branch(self) -> bool:
        """Whether a loop or a branch on data may be captured here."""
        return self.policy.has_control_flow

    @property
    def can_rerun(self) -> bool:
        """Whether the plain code is run after a failed check, which then need not raise the right error itself."""
        return self.policy.mode is not Mode.WHOLE

    @property
    def position(self) -> Hashable:
        """The instruction that each frame is at."""
        return tuple([frame.position for frame in self.frames])

    def tries_other_lengths(self, error: Exception) -> bool:
        """After a failure: hints to treat masks, trips or windows the other way, and gives true, if that may help."""
        if isinstance(error, SelectionError) and self.policy.has_control_flow and not self.hints.compacts:
            self.hints.compacts = True
        elif self.has_skippable_loops and not self.hints.guards_trips:
            self.hints.guards_trips = True
        elif self.has_windows and not self.hints.fixes_windows:
            self.hints.fixes_windows = True
        else:
            return False
        return True

    def before_branching(self) -> None:
        if self.hints.lists:
            self.call(convert_lists)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.uses_transforms |= bool(active_tapes())
        result = self.deferral.call(function, args, kwargs) if self.deferral else NotImplemented
        if self.arithmetic and result is NotImplemented:
            result = self.arithmetic.call(function, args, kwargs)
        for kind in dict.fromkeys(map(type, (function, *args))):
            if result is NotImplemented and kind in INTERCEPTORS:
                result = INTERCEPTORS[kind](self, function, *args, **kwargs)
        if result is NotImplemented:
            result = self._dispatch(function, args, kwargs)
        if hasattr(type(result), "__next__") and id(result) not in self._iterators:
            self._iterators[id(result)] = _IteratorUse(result, self.heap.scope())
        return result

    def is_interpreted(self, function: Any) -> bool:
        """Whether a call only hands its arguments on, to code that is followed."""
        return type(function) in (types.FunctionType, types.MethodType) and (
            id(function) not in BY_IDENTITY or function in (merged_store, follow, opened)
        )

    def use_iterator(self, iterator: Any) -> None:
        """Notes that something will take items from an iterator. How many it has left must not depend on the data."""
        use = self._iterators.setdefault(id(iterator), _IteratorUse(iterator, self.heap.scope()))
        if use.scope != self.heap.scope():
            unsupported("it takes items from an iterator in a native loop or branch, or after one")
        use.count += 1

    def forget_use(self, iterator: Any) -> None:
        self._iterators[id(iterator)].count -= 1

    def uses_of(self, iterator: Any) -> int:
        return self._iterators[id(iterator)].count

    def advance_conditionally(self) -> None:
        """Notes that an unrolled loop goes on after a `break` on data, so that its iterator has gone too far."""
        for use in self._iterators.values():
            if use.count > 1:
                unsupported("the data decides how many items are taken from an iterator that is used elsewhere")
            use.scope = None

    def _dispatch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if found := BY_IDENTITY.get(id(function)):
            if type(function) is types.FunctionType:
                self.guard_identity(function)
            return found[1](self, function, *args, **kwargs)
        handler = next(BY_TYPE[kind] for kind in type(function).__mro__ if kind in BY_TYPE)
        return handler(self, function, *args, **kwargs)

    def guard_identity(self, function: types.FunctionType) -> None:
        """A Python function is usually known by its code. One that is not interpreted must be this very one."""
        if self.heap.is_external(function):
            self.prologue.guard_identity(self.heap.symbol(function))

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else bool(self.plain(self.call(bool, value)))

    def iterate(self, value: Any) -> Iterator[Any]:
        """A real iterator over the stand-ins of a value's items."""
        iterator: Iterator[Any] = self.call(iter, value)
        return iterator

    def make(self, value: Any) -> Any:
        self.made[id(value)] = value
        self.heap.note_birth(value, self.position if type(value) is list else None)
        if type(value).__dictoffset__ and not isinstance(value, type):
            self.heap.note_birth(object.__getattribute__(value, "__dict__"), None)
        return value

    def settled(self, value: Any) -> Any:
        """A `Number` as a constant, if the region already depends on its value. Anything else stays as it is."""
        is_fixed = type(value) is Number and (value.origin[0] if value.origin else value).symbol in self.prologue.fixed
        return value.value if is_fixed else value

    def type_of(self, value: Any) -> Any:
        """The type that the value has in the plain function."""
        kind: type = type(value)
        if kind is Number or kind is Size:
            return type(value.value)
        if kind is Computed:
            return value.types[0] if len(value.types) == 1 else unsupported("this value's type depends on the data")
        if kind is Complex:
            return complex if self.type_of(value.real) is float else np.complex128
        if kind is Deferred:
            self.deferral.refuse()
        if kind is Choice:
            unsupported("this value's type depends on the data")
        if issubclass(kind, StandIn):
            return {Flat: np.flatiter, Range: range}.get(kind, np.ndarray)
        if kind is Callback:
            return self.type_of(value.__wrapped__)
        if kind is WeakFloat:
            return float
        if kind is Tensor or issubclass(kind, Traced):
            if self.heap.is_external(value):
                return type(self.prologue[self.heap.symbol(value)])
            return Tensor if id(value) in self.tensor_typed else value.dtype.type if value._is_scalar else np.ndarray
        return kind

    def pin(self, number: Number) -> Any:
        if type(number.value) is bool:
            self.decisions.append((self.position, number))
        elif self.policy.is_churning and number.labels & self.heap.history.changing:
            unsupported(f"it depends on the value of {', '.join(sorted(number.labels))}, which keeps changing")
        return self.heap.pin(number)

    def plain(self, value: Any, depth: int = 0) -> Any:
        """The real value, for a pure built-in function. Containers are copies, and the numbers in them are pinned."""
        kind: Any = type(value)
        if is_constant(value) or kind is type:
            return value
        if kind is Number or kind is Size:
            return self.pin(value) if kind is Number else pinned(value)
        if issubclass(kind, enum.Enum) and issubclass(kind, int | float | str):
            return value._value_
        if kind is Computed:
            return (value.types[0] if value.tag is None else TYPES[int(_known(value.tag))])(_known(value.tensor)[()])
        if is_tensor(value) and id(value) not in self.tensor_typed:
            values = _known(value)
            return float(values) if kind is WeakFloat else values[()] if value._is_scalar else values.copy()
        if kind is slice or kind is Range:
            return (slice if kind is slice else range)(*self.plain((value.start, value.stop, value.step)))
        if kind is Complex:
            return self.type_of(value)(complex(*self.plain((value.real, value.imag))))
        if kind is Deferred:
            self.deferral.refuse()
        if kind is Choice:
            return self.plain(value.options[int(_known(value.which))])
        if kind is dict:
            return {self.plain(k): self.plain(v, next_depth(depth)) for k, v in self.heap.contents(value).items()}
        if kind in (tuple, list) or (kind in (set, frozenset) and not self.heap.is_external(value)):
            return kind(self.plain(item, next_depth(depth)) for item in self.heap.contents(value))
        return unsupported(f"it needs the value of {describe(value)}")

    def unknown(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Handles what capture does not understand. Only a transform, which cannot split, really makes the call."""
        if function is getattr:
            subject = f"reads .{args[1]} of {describe(args[0])}"
        elif getattr(function, "__module__", "") in ("_operator", "builtins") and args and function is not print:
            subject = f"applies {describe(function)} to {', '.join(describe(self.real(arg)) for arg in args[:2])}"
        else:
            subject = f"calls {describe(function)}"
        if self.deferral and (deferred := self.deferral.unknown(function, args, kwargs)) is not NotImplemented:
            return deferred
        if not self.policy.runs_unknown_calls:
            unsupported(f"it {subject}, which is not compiled")
        return call_for_real(self, subject, function, args, kwargs)

    def real(self, value: Any) -> Any:
        return self.prologue[self.heap.symbol(value)] if self.heap.is_external(value) else value


def _known(tensor: Tensor) -> Array:
    if (values := known_values(tensor)) is None:
        way_out = "Use np.where or ff.cond to choose, and NumPy's functions to compute"
        raise UnknownValueError(located(f"Python needs a value that depends on the data. {way_out}"))
    if tensor.dtype.kind in "fc":
        check_no_derivative(tensor, "taking a number's value")
    return values


class Callback:
    """One of the user's functions, as our own code is handed it. Calls of it are captured too."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function
        self.__name__ = getattr(
            function.func if type(function) is functools.partial else function, "__name__", "function"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if WeakInt in map(type, leaves_of(args)):
            args = map_leaves(lambda x: Computed(x._read(), (int,)) if type(x) is WeakInt else x, args)
        return opened(follow(self.__wrapped__, *args, **kwargs))


def current_capture() -> Capture | None:
    capture, trace = ACTIVE.get(), current_trace()
    return capture if capture and trace and trace.root is capture.trace.root else None


def follow(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of the user's functions. During a capture it is interpreted, and gives stand-ins."""
    capture = current_capture()
    return function(*args, **kwargs) if capture is None else capture.call(follow, function, *args, **kwargs)


def followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that our own code may call during a capture, without missing what it reads and writes."""
    return function if type(function) is Callback else Callback(function)


def opened(value: Any) -> Any:
    """A value as our own code needs it: with tensors for numbers that change, and local copies of containers."""
    capture = current_capture()
    return value if capture is None else capture.call(opened, value)


def guard(holds: Callable[[], bool]) -> None:
    """Lets what is being captured serve later calls only while a condition holds."""
    if capture := current_capture():
        capture.prologue.guard(f"{capture.prologue.constant(holds)}()")


def constant_object(value: Any) -> Any:
    """Lets what is being captured return an object of ours, the same one on every call."""
    capture = current_capture()
    return value if capture is None else capture.heap.fixed(value, describe(value))
