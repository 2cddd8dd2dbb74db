"""Calls of our own functions. They run on traced tensors, and hand the user's functions back to capture."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import is_ours
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.capture.arrays import (
    Method,
    is_tensor_typed,
    open_value,
    traced_results,
)
from fusedflow._frontend.capture.core import Callback, Capture, follow, followed
from fusedflow._frontend.capture.handlers import BY_IDENTITY, handles, handles_instances
from fusedflow._frontend.capture.numbers import promoted
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.sources import is_library_class
from fusedflow._frontend.capture.values import (
    describe,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.capture.weak_numbers import is_changing_int
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, Traced
from fusedflow._frontend.tracing.weak import WeakFloat, WeakInt

#: Our classes whose attributes may be read during a capture. They do not change, or are variables.
_TRACEABLE_CLASSES: list[type] = []


def traceable(*items: Any, gives_tensors: bool = False, numbers: str = "") -> None:
    """Declares functions and classes of ours that may be called on traced values, and have no effect beside the trace.

    A class brings its public methods. Unless they give Tensors always, they do so if they are given one. Ints within
    the parameters that `numbers` lists are passed as `WeakInt`s. Others may decide shapes, and are pinned.
    """

    def handler(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return library_call(capture, function, *args, _gives_tensors=gives_tensors, _numbers=numbers, **kwargs)

    for item in items:
        handles(item)(handler)
        if isinstance(item, type):
            _TRACEABLE_CLASSES.append(item)
            for cls in filter(is_ours, item.__mro__):
                for name, member in vars(cls).items():
                    if name[0] != "_" or name in ("__call__", "__enter__", "__exit__"):
                        handles(member.fset if isinstance(member, property) and member.fset else member)(handler)


def assigns(*methods: Callable[..., Any]) -> None:
    """Declares methods of Variable that take a value. An int that changes gets the variable's dtype at run time."""

    @handles(*methods)
    def assign(capture: Capture, method: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and is_changing_int(capture, args[0]) and variable.dtype not in (np.bool_, np.float16):
            args = promoted(capture, args[0], [variable]), *args[1:]
        return library_call(capture, method, variable, *args, **kwargs)


def same_as(ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
    """Declares a function of ours to be captured as another is."""
    handles(ours)(lambda capture, _, /, *args, **kwargs: capture.call(theirs, *args, **kwargs))


def transparent(*functions: Callable[..., Any]) -> None:
    """Declares functions of ours that take stand-ins as they are, and pass them on through `opened` and `followed`."""
    handles(*functions)(_call_transparently)


def is_transparent(function: Any) -> bool:
    return id(function) in BY_IDENTITY and BY_IDENTITY[id(function)][1] is _call_transparently


def _call_transparently(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    # As when it is called from Python, a compiled function gives Tensors only if it is given some.
    if not active_tapes() and not any(is_tensor_typed(capture, arg) for arg in (*args[1:], *kwargs.values())):
        for leaf in result if type(result) is tuple else [result]:
            if not capture.heap.is_external(leaf):
                capture.tensor_typed.pop(id(leaf), None)
    return result


@handles(np.errstate)
def _errstate(capture: Capture, function: Any, **settings: Any) -> Any:
    if capture.can_rerun and not {"ignore", "warn", None}.issuperset(capture.plain(tuple(settings.values()))):
        unsupported("kernels cannot raise NumPy's floating-point errors")
    return _native(capture, function())


def _native(capture: Capture, value: Any) -> Any:
    capture.natives[id(value)] = value
    return value


def library_attribute(capture: Capture, owner: Any, name: str) -> Any:
    if type(member := getattr(type(owner), name, None)) is types.FunctionType and id(owner) not in capture.natives:
        return types.MethodType(member, owner)
    if not isinstance(owner, tuple(_TRACEABLE_CLASSES)) and id(owner) not in capture.natives:
        return capture.unknown(getattr, owner, name)
    value = natively(getattr, owner, name)
    if type(value) is types.MethodType:
        return _native(capture, value)
    if getattr(value, "__self__", None) is owner and is_ours(type(value)):
        return capture.make(types.MethodType(value.__func__, owner))
    return value if is_constant(value) or id(owner) in capture.natives else capture.heap.fixed(value, name)


def _with_weak_ints(capture: Capture, call: inspect.BoundArguments, names: list[str]) -> inspect.BoundArguments:
    for name, value in call.arguments.items():
        if name in names:
            call.arguments[name] = open_value(capture, value, has_weak_ints=True)
        elif callable(value) and is_ours(type(value)):  # Only a body that is followed gets them back as ints.
            call.arguments[name] = followed(value)
    return call


def library_call(
    capture: Capture, function: Any, /, *args: Any, _gives_tensors: bool = False, _numbers: str = "", **kwargs: Any
) -> Any:
    def given(value: Any) -> Any:
        is_users = callable(value) and not isinstance(value, type) and not is_ours(type(value))
        return followed(value) if is_users else open_value(capture, value)

    name = getattr(function, "__name__", "")
    capture.uses_transforms |= name in ("gradients", "vmap", "jvp", "vjp", "minimize", "apply_gradients")
    if name in ("__enter__", "__exit__"):
        manager = getattr(function, "__self__", None) or args[0]
        if name == "__exit__":  # None of ours takes any notice of an exception.
            capture.entered.remove(manager)
            manager.__exit__(None, None, None)
            return None
    if _numbers:
        call = _with_weak_ints(capture, natively(inspect.signature(function).bind, *args, **kwargs), _numbers.split())
        args, kwargs = call.args, call.kwargs
    args, kwargs = tuple(map(given, args)), {key: given(value) for key, value in kwargs.items()}
    result = function(*args, **kwargs)
    if name == "__enter__":
        capture.entered.append(manager)
    for leaf in leaves_of(result):
        if _is_made_by_us(capture, leaf, is_whole_result=leaf is result):
            _native(capture, leaf)
    if is_library_class(type(result)) and not is_tensor(result):
        return result
    return traced_results(capture, result, leaves_of((args, kwargs)), _gives_tensors)


def _is_made_by_us(capture: Capture, value: Any, is_whole_result: bool) -> bool:
    """Whether a part of a call's result is a new object whose methods are ours, as a tape or a scope is."""
    if is_constant(value) or type(value) in (Traced, Tensor, WeakFloat, WeakInt, Callback):
        return False
    is_users = capture.heap.is_external(value) or id(value) in capture.made
    return not is_users and (is_whole_result or is_library_class(type(value)))


class Native:
    """One of our own functions, which is to be traced rather than interpreted when it is compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self.__name__ = getattr(getattr(function, "func", function), "__name__", "function")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


traceable(Native.__call__)


@handles(follow)
def _follow(capture: Capture, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_method = type(function) is types.MethodType and type(function.__func__) in (Method, types.MethodDescriptorType)
    is_known = capture.heap.is_external(function) or id(function) in capture.made or id(function) in capture.natives
    if not (is_known or is_method):
        function = capture.heap.fixed(function, describe(function))

    def stand_in(value: Any) -> Any:
        is_plain = type(value) is np.ndarray and not capture.heap.is_external(value)
        return traced_results(capture, value, []) if is_plain else value

    return capture.call(function, *map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()})


@handles_instances(Callback)
def _call_back(capture: Capture, callback: Callback, /, *args: Any, **kwargs: Any) -> Any:
    return _follow(capture, None, callback.__wrapped__, *args, **kwargs)


def makes_state(*classes: type) -> None:
    """Declares traceable classes whose instances hold variables. Making one is an effect, so it is left to Python."""

    @handles(*classes)
    def make(capture: Capture, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if capture.policy.mode is Mode.SPLIT:
            unsupported(f"it makes a new {cls.__name__}")
        return library_call(capture, cls, *args, **kwargs)
