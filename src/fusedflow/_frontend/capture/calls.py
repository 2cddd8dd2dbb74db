"""Calls of functions, methods and callable objects: the user's are followed, and the rest have handlers."""

import enum
import functools
import sys
import types
import typing
from typing import Any

import numpy as np

from fusedflow._frontend.capture import idioms
from fusedflow._frontend.capture.arrays import (
    is_numpy_function,
    numpy_function,
    traced_results,
)
from fusedflow._frontend.capture.containers import dict_from_keys
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.frame import Frame, bind, is_standard
from fusedflow._frontend.capture.frozen import Frozen, is_family, method_of_frozen
from fusedflow._frontend.capture.handlers import handles, handles_instances
from fusedflow._frontend.capture.library import is_transparent, library_call
from fusedflow._frontend.capture.numbers import derive
from fusedflow._frontend.capture.objects import allocate, special_method
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.protocols import pure_call
from fusedflow._frontend.capture.values import (
    Computed,
    Number,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.capture.weak_numbers import unpinned
from fusedflow._frontend.numpy import effects
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.trace import current_trace

# Following is right for any Python code. These packages would only lead to something unknown, and slowly.
_OPAQUE = (sys.stdlib_module_names | {"numpy", "scipy", "pandas", "fusedflow"}) - {
    *"abc collections _collections_abc contextlib dataclasses functools numbers operator".split()
}
# Our own modules that are written as a user's code is.
_FOLLOWED_MODULES = (idioms.__name__, "fusedflow._self_check")
_CONSTANT_TYPES = (str, bytes, int, float, complex, range, slice, np.generic, np.dtype)


def package_of(function: types.FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def is_opaque_package(package: str) -> bool:
    return package in _OPAQUE


def is_followed(function: types.FunctionType) -> bool:
    package = package_of(function)
    if function.__globals__.get("__name__") in _FOLLOWED_MODULES:
        return True
    # A module of the user's may have the name of a standard one.
    return package not in _OPAQUE or (package in sys.stdlib_module_names and not is_standard(function.__code__))


def is_users(function: types.FunctionType) -> bool:
    """Whether a function belongs to the program, or to a package that may be array code like it."""
    return is_followed(function) and package_of(function) != "fusedflow" and not is_standard(function.__code__)


@handles_instances(types.FunctionType)
def _function(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(function) in capture.natives:
        return library_call(capture, function, *args, **kwargs)
    if is_followed(function) and not is_numpy_function(function):
        code = capture.heap.field(function, "__code__")
        return Frame(capture, code, function, bind(capture, function, code, args, kwargs)).start()
    capture.guard_identity(function)
    return (numpy_function if is_numpy_function(function) else Capture.unknown)(capture, function, *args, **kwargs)


@handles_instances(types.MethodType)
def _bound_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(method) in capture.natives and not is_transparent(method.__func__):
        return library_call(capture, method, *args, **kwargs)
    function, owner = method.__func__, method.__self__
    if (
        type(function) is types.FunctionType
        and package_of(function) == "scipy"
        and capture.heap.is_external(owner)
        and LATE.has_op(method)
    ):
        capture.prologue.guard_identity(capture.heap.symbol(owner))
        return numpy_function(capture, method, *args, **kwargs)
    if type(function) is types.FunctionType and (found := method_of_frozen(capture, owner, function.__name__)):
        return capture.call(found, *args, **kwargs)
    return capture.call(function, owner, *args, **kwargs)


@handles(functools.partial)
def _make_partial(capture: Capture, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(function) is functools.partial:  # Python would look inside it.
        function, args, kwargs = _merged(capture, function, args, kwargs)
    return capture.make(natively(functools.partial, function, *args, **kwargs))


@handles(functools.partial.__call__)
def _call_partial(capture: Capture, _: Any, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, args, kwargs = _merged(capture, partial, args, kwargs)
    return capture.call(function, *args, **kwargs)


def _merged(capture: Capture, partial: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    function, first, named = (capture.heap.field(partial, name, is_fixed=True) for name in ("func", "args", "keywords"))
    return function, (*first, *args), {**capture.heap.contents(named), **kwargs}


@handles_instances(types.MethodDescriptorType, types.WrapperDescriptorType)
def _c_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        issubclass(method.__objclass__, _CONSTANT_TYPES)
        and args
        and (is_constant(args[0]) or isinstance(args[0], slice | enum.Enum))
    ):
        return _pure_method(capture, method, *args, **kwargs)
    if issubclass(method.__objclass__, BaseException) and method.__name__ == "__init__" and id(args[0]) in capture.made:
        return natively(method, *args, **kwargs)
    if method.__objclass__ is np.ndarray and args and is_tensor(args[0]):
        return capture.call(capture.call(getattr, args[0], method.__name__), *args[1:], **kwargs)
    return capture.unknown(method, *args, **kwargs)


def _pure_method(capture: Capture, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ in ("tofile", "dump"):
        return capture.unknown(method, *args, **kwargs)
    if method.__objclass__ is range and len(args) == 2 and type(args[1]) is Number and not kwargs:
        return derive(capture, method, *args)
    return traced_results(capture, pure_call(capture, method, *args, **kwargs), [])


@handles_instances(types.BuiltinFunctionType)
def _c_function(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "__new__":
        return allocate(capture, function, *args, **kwargs)
    if function == dict.fromkeys:
        return dict_from_keys(capture, *args)
    return capture.unknown(function, *args, **kwargs)


@handles_instances(object)
def _object(capture: Capture, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(owner).__name__ == "CPUDispatcher" and type(owner).__module__.startswith("numba."):
        found = LATE.call_numba_helper(capture, owner, args, kwargs)
        return capture.unknown(owner, *args, **kwargs) if found is NotImplemented else found
    if is_family(capture, owner):
        return Frozen(owner, args, kwargs)
    method = special_method(capture, owner, "__call__")
    is_in_c = type(getattr(method, "__func__", None)) is types.WrapperDescriptorType
    if is_in_c and not isinstance(owner, functools.partial):
        return capture.unknown(owner, *args, **kwargs)
    return capture.call(method, *args, **kwargs)


@handles(np.linalg.matrix_power)
def _matrix_power(capture: Capture, function: Any, a: Any, n: Any) -> Any:
    if is_tensor(a) and type(count := unpinned(capture, n)) is Computed and count.types == (int,):
        return capture.call(capture.heap.fixed(idioms.power_by_squaring, "a loop"), function, a, count)
    return numpy_function(capture, function, a, n)


@handles(typing.cast)
def _cast(_capture: Capture, _: Any, _kind: Any, value: Any) -> Any:
    return value


@handles(functools.update_wrapper)
def _update_wrapper(capture: Capture, _: Any, wrapper: Any, wrapped: Any, **_options: Any) -> Any:
    """Copies only the name, since a local function never leaves the capture."""
    if type(wrapper) is not types.FunctionType or id(wrapper) not in capture.made:
        unsupported("it calls update_wrapper")
    wrapper.__name__, wrapper.__wrapped__ = capture.call(getattr, wrapped, "__name__", wrapper.__name__), wrapped  # type: ignore[attr-defined]
    return wrapper


@handles(print)
def _print(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    if (capture.policy.mode is not Mode.WHOLE and current_trace() is capture.trace) or "file" in kwargs:
        return capture.unknown(function, *args, **kwargs)
    kwargs.pop("flush", None)
    return capture.call(effects.print, *args, **kwargs)
