"""The attributes of numbers, constants and arrays."""

import operator
import types
from typing import Any

import numpy as np

from fusedflow._frontend.capture.arrays import (
    METHODS_OF_KNOWN,
    Method,
    call_numpy,
    is_tensor_typed,
)
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.library import library_attribute
from fusedflow._frontend.capture.numbers import derive
from fusedflow._frontend.capture.objects import attribute_of_value
from fusedflow._frontend.capture.shadows import shadow_of
from fusedflow._frontend.capture.values import (
    Computed,
    Flat,
    Number,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.tracing.tensor import Tensor, Traced
from fusedflow._frontend.tracing.weak import WeakFloat

_ARRAY_FACTS = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
_UFUNC_METHODS = ("reduce", "accumulate", "reduceat", "outer", "at")


@handles(attribute_of_value)
def _attribute(capture: Capture, _: Any, owner: Any, name: str) -> Any:
    kind = type(owner)
    if name == "__class__":
        return capture.type_of(owner)
    if kind in (Number, Computed, WeakFloat):
        return _number_attribute(capture, owner, name)
    if kind is np.ufunc and name in _UFUNC_METHODS:
        return types.MethodType(Method(name), owner)
    if is_constant(owner) or kind is np.ufunc:
        return _constant_attribute(capture, owner, name)
    if is_tensor(owner) and (issubclass(kind, Traced) or hasattr(np.ndarray, name)) and name != "device":
        return _array_attribute(capture, owner, name)
    if kind is Flat:
        unsupported(f"it uses .flat.{name}")
    return library_attribute(capture, owner, name)


def _number_attribute(capture: Capture, number: Any, name: str) -> Any:
    if type(number) is Number and name in ("real", "imag"):
        return derive(capture, getattr, number, name)
    has_one_type = type(number) is not Computed or len(number.types) == 1
    if name in ("bit_length", "bit_count") and has_one_type and capture.type_of(number) is int:
        return types.MethodType(getattr(int, name), number)
    if has_one_type:
        natively(getattr, capture.type_of(number), name)
    if name == "imag" and capture.type_of(number) in (int, float):
        return capture.type_of(number)(0)
    return number if name == "real" else capture.call(getattr, capture.plain(number), name)


def _constant_attribute(capture: Capture, owner: Any, name: str) -> Any:
    value = natively(getattr, owner, name)
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType) and value.__self__ is owner:
        return types.MethodType(getattr(type(owner), name), owner)
    return value if is_constant(value) or type(value) is type else capture.unknown(getattr, owner, name)


def _array_attribute(capture: Capture, array: Any, name: str) -> Any:
    if not is_tensor_typed(capture, array):
        natively(getattr, capture.type_of(array), name)
    if name == "dtype" and capture.inputs.has_swapped and (shadow := shadow_of(capture, array)) is not None:
        return shadow.dtype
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
