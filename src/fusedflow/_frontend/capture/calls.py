"""Calls of functions, methods and callable objects: the user's are followed, and ours are traced."""

import functools
import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import is_ours
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.capture.arrays import (
    METHODS_OF_KNOWN,
    Method,
    call_numpy,
    is_numpy_function,
    is_tensor_typed,
    numpy_function,
    open_value,
    traced_results,
)
from fusedflow._frontend.capture.containers import dict_from_keys
from fusedflow._frontend.capture.core import Callback, Capture, Mode, follow, followed, handles, handles_instances
from fusedflow._frontend.capture.frame import Frame, bind, is_standard
from fusedflow._frontend.capture.heap import is_library_class
from fusedflow._frontend.capture.numbers import derive
from fusedflow._frontend.capture.objects import allocate, attribute_of_value, special_method
from fusedflow._frontend.capture.protocols import pure_call
from fusedflow._frontend.capture.values import (
    Computed,
    Flat,
    Number,
    describe,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.numpy import effects
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, Traced
from fusedflow._frontend.tracing.weak import WeakFloat

# Following is right for any Python code. These packages would only lead to something unknown, and slowly.
_OPAQUE = (sys.stdlib_module_names | {"numpy", "scipy", "pandas", "fusedflow"}) - {
    *"abc collections _collections_abc contextlib dataclasses functools numbers operator".split()
}
_ARRAY_FACTS = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
_UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")
_CONSTANT_TYPES = (str, bytes, int, float, complex, range, slice, np.generic, np.dtype)

#: Our classes whose attributes may be read during a capture. They do not change, or are variables.
_TRACEABLE_CLASSES: list[type] = []


def package_of(function: types.FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def is_followed(function: types.FunctionType) -> bool:
    package = package_of(function)
    # A module of the user's may have the name of a standard one.
    return package not in _OPAQUE or (package in sys.stdlib_module_names and not is_standard(function.__code__))


def is_users(function: types.FunctionType) -> bool:
    """Whether a function belongs to the program, or to a package that may be array code like it."""
    return is_followed(function) and not is_standard(function.__code__)


@handles_instances(types.FunctionType)
def _function(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(function) in capture.natives:
        return _library_call(capture, function, *args, **kwargs)
    if is_followed(function) and not is_numpy_function(function):
        code = capture.heap.field(function, "__code__")
        return Frame(capture, code, function, bind(capture, function, code, args, kwargs)).start()
    return (numpy_function if is_numpy_function(function) else Capture.unknown)(capture, function, *args, **kwargs)


@handles_instances(types.MethodType)
def _bound_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(method) in capture.natives:
        return _library_call(capture, method, *args, **kwargs)
    return capture.call(method.__func__, method.__self__, *args, **kwargs)


@handles(functools.partial)
def _make_partial(capture: Capture, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(function) is functools.partial:  # Python would look inside it.
        return _partial(capture, function, *args, _apply=functools.partial(_make_partial, capture, None), **kwargs)
    return capture.make(natively(functools.partial, function, *args, **kwargs))


@handles(functools.partial.__call__)
def _call_partial(capture: Capture, _: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _partial(capture, partial, *args, _apply=capture.call, **kwargs)


def _partial(capture: Capture, partial: Any, /, *args: Any, _apply: Any, **kwargs: Any) -> Any:
    function, first, named = (capture.heap.field(partial, name, is_fixed=True) for name in ("func", "args", "keywords"))
    return _apply(function, *first, *args, **{**capture.heap.contents(named), **kwargs})


@handles_instances(types.MethodDescriptorType, types.WrapperDescriptorType)
def _c_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(method.__objclass__, _CONSTANT_TYPES) and args and (is_constant(args[0]) or type(args[0]) is slice):
        return _pure_method(capture, method, *args, **kwargs)
    if issubclass(method.__objclass__, BaseException) and method.__name__ == "__init__" and id(args[0]) in capture.made:
        return natively(method, *args, **kwargs)
    if method.__objclass__ is np.ndarray and args and is_tensor(args[0]):
        return capture.call(capture.call(getattr, args[0], method.__name__), *args[1:], **kwargs)
    return capture.unknown(method, *args, **kwargs)


def _pure_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ in ("tofile", "dump"):
        return capture.unknown(method, *args, **kwargs)
    return traced_results(capture, pure_call(capture, method, *args, **kwargs), [])


@handles_instances(types.BuiltinFunctionType)
def _c_function(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "__new__":
        return allocate(capture, function, *args, **kwargs)
    if function == dict.fromkeys:
        return dict_from_keys(capture, *args)
    if getattr(function.__self__, "__name__", "") == "cmath":
        return derive(capture, function, *(arg if type(arg) is Number else capture.plain(arg) for arg in args))
    return capture.unknown(function, *args, **kwargs)


@handles_instances(object)
def _object(capture: Capture, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    method = special_method(capture, owner, "__call__")
    if type(getattr(method, "__func__", None)) is types.WrapperDescriptorType and not isinstance(
        owner, functools.partial
    ):
        return capture.unknown(owner, *args, **kwargs)
    return capture.call(method, *args, **kwargs)


@handles(typing.cast)
def _cast(_capture: Capture, _: Any, _kind: Any, value: Any) -> Any:
    return value


@handles(functools.update_wrapper)
def _update_wrapper(capture: Capture, _: Any, wrapper: Any, wrapped: Any, **_options: Any) -> Any:
    """It changes only how a local function looks, and such a function never leaves the capture."""
    if type(wrapper) is not types.FunctionType or id(wrapper) not in capture.made:
        unsupported("it calls update_wrapper")
    wrapper.__name__, wrapper.__wrapped__ = capture.call(getattr, wrapped, "__name__", wrapper.__name__), wrapped  # type: ignore[attr-defined]
    return wrapper


@handles(print)
def _print(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    if capture.policy.mode is not Mode.WHOLE or "file" in kwargs:
        return capture.unknown(function, *args, **kwargs)
    kwargs.pop("flush", None)
    return capture.call(effects.print, *args, **kwargs)


# Attributes of values.


@handles(attribute_of_value)
def _attribute(capture: Capture, _: Any, owner: Any, name: str) -> Any:
    kind = type(owner)
    if name == "__class__":
        return capture.type_of(owner)
    if kind is Number or (
        kind in (Computed, WeakFloat) and name in ("real", "imag") and capture.type_of(owner) is float
    ):
        if name in ("real", "imag"):
            return derive(capture, getattr, owner, name) if kind is Number else owner if name == "real" else 0.0
    if kind in (Number, Computed, WeakFloat):
        if kind is not Computed or len(owner.types) == 1:
            natively(getattr, capture.type_of(owner), name)
        return capture.call(getattr, capture.plain(owner), name)
    if kind is np.ufunc and name in _UFUNC_METHODS:
        return types.MethodType(Method(name), owner)
    if is_constant(owner) or kind is np.ufunc:
        value = natively(getattr, owner, name)
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType) and value.__self__ is owner:
            return types.MethodType(getattr(kind, name), owner)
        return value if is_constant(value) or type(value) is type else capture.unknown(getattr, owner, name)
    if is_tensor(owner) and (issubclass(kind, Traced) or hasattr(np.ndarray, name)) and name != "device":
        return _array_attribute(capture, owner, name)
    if kind is Flat:
        unsupported(f"it uses .flat.{name}")
    return _library_attribute(capture, owner, name)


def _array_attribute(capture: Capture, array: Any, name: str) -> Any:
    if not is_tensor_typed(capture, array):
        natively(getattr, capture.type_of(array), name)
    if name in _ARRAY_FACTS:
        return getattr(array, name)
    if name == "flat":
        return Flat(array)
    if name in ("T", "mT", "real", "imag"):
        return call_numpy(capture, operator.attrgetter(name), operator.attrgetter(name), (array,), {})
    if name.startswith("__") and name != "__call__" and callable(getattr(operator, name, None)):
        return types.MethodType(getattr(operator, name), array)
    is_method = callable(getattr(Tensor, name, None)) and (name[0] != "_" or name == "__array_namespace__")
    if is_method or name in METHODS_OF_KNOWN:
        return types.MethodType(Method(name), array)
    return unsupported(f"it uses .{name} of an array, which is not compiled")


# Our own functions and objects.


def traceable(*items: Any, gives_tensors: bool = False) -> None:
    """Declares functions and classes of ours that may be called on traced values, and have no effect beside the trace.

    A class brings its public methods. Unless they give Tensors always, they do so if they are given one.
    """
    handler = functools.partial(_library_call, _gives_tensors=gives_tensors)
    for item in items:
        handles(item)(handler)
        if isinstance(item, type):
            _TRACEABLE_CLASSES.append(item)
            for cls in filter(is_ours, item.__mro__):
                for name, member in vars(cls).items():
                    if name[0] != "_" or name in ("__call__", "__enter__", "__exit__"):
                        handles(member.fset if isinstance(member, property) and member.fset else member)(handler)


def same_as(ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
    """Declares a function of ours to be captured as another is."""
    handles(ours)(lambda capture, _, /, *args, **kwargs: capture.call(theirs, *args, **kwargs))


def transparent(*functions: Callable[..., Any]) -> None:
    """Declares functions of ours that take stand-ins as they are, and pass them on through `opened` and `followed`."""

    @handles(*functions)
    def call(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        # As when it is called from Python, a compiled function gives Tensors only if it is given some.
        if not active_tapes() and not any(is_tensor_typed(capture, arg) for arg in (*args[1:], *kwargs.values())):
            for leaf in result if type(result) is tuple else [result]:
                if not capture.heap.is_external(leaf):
                    capture.tensor_typed.pop(id(leaf), None)
        return result


@handles(np.errstate)
def _errstate(capture: Capture, function: Any, **settings: Any) -> Any:
    if not {"ignore", "warn", None}.issuperset(capture.plain(tuple(settings.values()))):
        unsupported("kernels cannot raise NumPy's floating-point errors")
    return _native(capture, function())


def _native(capture: Capture, value: Any) -> Any:
    capture.natives[id(value)] = value
    return value


def _library_attribute(capture: Capture, owner: Any, name: str) -> Any:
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


def _library_call(capture: Capture, function: Any, /, *args: Any, _gives_tensors: bool = False, **kwargs: Any) -> Any:
    def given(value: Any) -> Any:
        is_users = callable(value) and not isinstance(value, type) and not is_ours(type(value))
        return followed(value) if is_users else open_value(capture, None, value)

    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if name == "__exit__":
        capture.entered[:] = [manager for manager in capture.entered if manager is not owner]
        return function(*args[:-3], None, None, None) and None
    args, kwargs = tuple(map(given, args)), {key: given(value) for key, value in kwargs.items()}
    result = function(*args, **kwargs)
    if name == "__enter__":
        capture.entered.append(args[0] if args else owner)
    operands = leaves_of((args, kwargs))
    for leaf in leaves_of(result):
        is_new = not (
            is_constant(leaf) or type(leaf) in (Traced, Tensor, WeakFloat, Callback) or capture.heap.is_external(leaf)
        )
        if (
            is_new
            and id(leaf) not in capture.made
            and (is_library_class(type(leaf)) or leaf is result or type(leaf) is types.FunctionType)
        ):
            _native(capture, leaf)
    return (
        result
        if is_library_class(type(result)) and not is_tensor(result)
        else traced_results(capture, result, operands, _gives_tensors)
    )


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
        return _library_call(capture, cls, *args, **kwargs)
