"""Python's object model: attributes, descriptors, special methods and the making of instances."""

import abc
import enum
import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import is_ours
from fusedflow._frontend.capture.core import Callback, Capture
from fusedflow._frontend.capture.handlers import handles, handles_instances
from fusedflow._frontend.capture.heap import CLASS_ATTRIBUTES, ITEMS, SLOTS
from fusedflow._frontend.capture.sources import is_library_class
from fusedflow._frontend.capture.values import (
    MISSING,
    Computed,
    Deferred,
    RaisedError,
    StandIn,
    describe,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)

#: The classes written in C whose instances hold only what we can read and make again.
SIMPLE_BASES = (object, tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict, types.SimpleNamespace)
# These look attributes up in the usual way too.
_USUAL_LOOKUP = (*SIMPLE_BASES, BaseException, types.FunctionType, types.ModuleType, functools.partial, str, int, float)
# Attributes that C code computes from fields, with no effect.
_FIELDS = {"__dict__", "__name__", "__qualname__", "__doc__", "__module__", "args", "maxlen"}
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CYTHON_FUNCTION = type(np.random.Generator.random)
_TUPLE_FIELD = type(namedtuple("_", "field").field)  # type: ignore[attr-defined]
_IS_IMMUTABLE, _IS_HEAP_TYPE = 1 << 8, 1 << 9
_LAZY_PACKAGES = ("numpy", "scipy", "fusedflow")


def attribute_of_value(value: Any, name: str) -> Any:
    """Names the operation `getattr` on an array, a number or an object of ours. `attributes` has its handler."""
    raise NotImplementedError


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_IS_IMMUTABLE | _IS_HEAP_TYPE) == _IS_HEAP_TYPE


def lookup(capture: Capture, classes: type | Sequence[type], name: str) -> Any:
    """What a class or its bases define under a name, or `MISSING`."""
    if isinstance(classes, type) and is_mutable_class(classes) and not is_ours(classes) and capture.prologue.is_live:
        capture.prologue.guard_identity(capture.prologue.let(f"{capture.prologue.constant(classes)}.__mro__"))
    for cls in classes.__mro__ if isinstance(classes, type) else classes:
        if is_mutable_class(cls) and not is_ours(cls):
            owner = capture.heap.fixed(cls, cls.__name__)
            found = capture.heap.get(CLASS_ATTRIBUTES, owner, name, f"{cls.__name__}.{name}")
        else:
            found = vars(cls).get(name, MISSING)
        if found is not MISSING:
            return found
    return MISSING


def special_method(capture: Capture, owner: Any, name: str, default: Any = None) -> Any:
    """A bound method as Python's syntax finds it: on the class alone."""
    if type(owner) is Deferred:
        return capture.call(getattr, owner, name)
    kind = capture.type_of(owner)
    if id(owner) in capture.natives:
        return capture.call(attribute_of_value, owner, name)
    if (found := lookup(capture, kind, name)) is MISSING or found is None:
        if default is None:
            raise RaisedError(TypeError(f"{kind.__name__!r} object has no {name}"))
        return default
    return _bind(capture, found, owner, kind, name)


def _bind(capture: Capture, found: Any, owner: Any, cls: type, name: str) -> Any:
    """Applies the descriptor protocol. `owner` is `MISSING` for an attribute of the class itself."""
    kind, heap = type(found), capture.heap
    if kind is staticmethod or kind is classmethod:
        function = heap.field(found, "__func__", is_fixed=True)
        return function if kind is staticmethod else capture.make(types.MethodType(function, cls))
    if kind is types.ClassMethodDescriptorType:
        return found.__get__(None, cls)
    if issubclass(kind, StandIn) or is_tensor(found) or (getter := lookup(capture, kind, "__get__")) is MISSING:
        return found
    if is_ours(kind) or kind is types.FunctionType or kind in (*_C_METHODS, _CYTHON_FUNCTION):
        is_static = owner is MISSING or (is_ours(kind) and found.__get__(owner, cls) is found)
        return found if is_static else capture.make(types.MethodType(found, owner))
    if kind is functools.cached_property and owner is not MISSING:
        value = capture.call(capture.call(getattr, found, "func"), owner)
        heap.set(ITEMS, heap.field(owner, "__dict__"), name, value)
        return value
    if type(getter) is types.FunctionType:
        return capture.call(getter, found, None if owner is MISSING else owner, cls)
    if owner is MISSING:
        return found
    if kind is property:
        return capture.call(heap.field(found, "fget", is_fixed=True), owner)
    if kind is _TUPLE_FIELD:
        return found.__get__(owner)
    if kind is types.MemberDescriptorType and (value := _slot(capture, found, owner)) is not MISSING:
        return value
    if kind is types.MemberDescriptorType:
        raise _no_attribute(cls, name)
    if kind is types.GetSetDescriptorType and name in (*_FIELDS, "__class__"):
        return cls if name == "__class__" else heap.field(owner, name)
    return capture.unknown(getattr, owner, name)


def _slot(capture: Capture, slot: Any, owner: Any) -> Any:
    heap = capture.heap
    return heap.get(SLOTS, owner, slot, f"{heap.label(owner)}.{slot.__name__}" if heap.is_external(owner) else None)


def _no_attribute(cls: type, name: str) -> RaisedError:
    return RaisedError(AttributeError(f"{cls.__name__!r} object has no attribute {name!r}"))


def _is_data_descriptor(capture: Capture, found: Any) -> bool:
    return found is not MISSING and not is_constant(found) and lookup(capture, type(found), "__set__") is not MISSING


def _namespace(capture: Capture, owner: Any) -> Any:
    if not type(owner).__dictoffset__:
        return None
    return capture.heap.field(owner, "__dict__", is_fixed=type(owner) is types.ModuleType)


def _own_attribute(capture: Capture, owner: Any, name: str) -> Any:
    heap, namespace = capture.heap, _namespace(capture, owner)
    if namespace is None:
        return MISSING
    return heap.get(ITEMS, namespace, name, f"{heap.label(owner)}.{name}" if heap.is_external(owner) else name)


@handles(*(vars(cls)["__getattribute__"] for cls in _USUAL_LOOKUP if "__getattribute__" in vars(cls)))
def _usual_attribute(capture: Capture, _: Any, owner: Any, name: str) -> Any:
    found = lookup(capture, type(owner), name)
    if not _is_data_descriptor(capture, found) and (own := _own_attribute(capture, owner, name)) is not MISSING:
        return own
    if found is MISSING:
        raise _no_attribute(type(owner), name)
    return _bind(capture, found, owner, type(owner), name)


def _class_attribute(capture: Capture, cls: type, name: str) -> Any:
    if name in ("__name__", "__qualname__", "__module__", "__doc__", "__mro__", "__bases__"):
        return getattr(cls, name)
    if (found := lookup(capture, cls, name)) is not MISSING:
        return _bind(capture, found, MISSING, cls, name)
    if (found := lookup(capture, type(cls), name)) is not MISSING:
        return _bind(capture, found, cls, type(cls), name)
    if (fallback := lookup(capture, type(cls), "__getattr__")) is not MISSING:
        return capture.call(fallback, cls, name)
    raise _no_attribute(type(cls), name)


def _module_attribute(capture: Capture, module: types.ModuleType, name: str) -> Any:
    if module.__name__.partition(".")[0] in _LAZY_PACKAGES:
        value = natively(getattr, module, name)  # This may import a submodule, as it would in the plain function.
        if name not in vars(module):
            return capture.heap.fixed(value, name)
    if (value := _own_attribute(capture, module, name)) is not MISSING:
        return value
    return capture.unknown(getattr, module, name)


def _is_users_attribute(owner: Any, name: str) -> bool:
    """Whether the user has put this attribute on a compiled function, as on any other."""
    kind = type(owner)
    is_wrapper = is_library_class(kind) and "__wrapped__" in getattr(owner, "__dict__", ())
    return is_wrapper and not name.startswith("_") and not hasattr(kind, name)


def _attribute(capture: Capture, owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is Callback:
        return _attribute(capture, owner.__wrapped__, name)
    if _is_users_attribute(owner, name):
        return _usual_attribute(capture, None, owner, name)
    if issubclass(kind, StandIn | np.ufunc) or is_tensor(owner) or is_constant(owner) or is_library_class(kind):
        return capture.call(attribute_of_value, owner, name)
    if id(owner) in capture.natives:
        return capture.call(attribute_of_value, owner, name)
    if kind is types.ModuleType:
        return _module_attribute(capture, owner, name)
    if issubclass(kind, type):
        return _class_attribute(capture, owner, name)
    if kind is super:
        classes = owner.__self_class__.__mro__
        if (found := lookup(capture, classes[classes.index(owner.__thisclass__) + 1 :], name)) is MISSING:
            raise _no_attribute(super, name)
        return _bind(capture, found, MISSING if owner.__self__ is classes[0] else owner.__self__, classes[0], name)
    if kind is slice or (kind is types.MethodType and name in ("__self__", "__func__", "__name__")):
        return natively(getattr, owner, name)
    if issubclass(kind, enum.Enum) and name in ("name", "value"):
        return capture.heap.fixed(getattr(owner, name), name)
    if issubclass(kind, BaseException) and name.startswith("__") and name not in ("__class__", "__init__"):
        return capture.unknown(getattr, owner, name)  # Capture keeps no tracebacks or causes.
    return _instance_attribute(capture, owner, name)


def _instance_attribute(capture: Capture, owner: Any, name: str) -> Any:
    kind, getter = type(owner), lookup(capture, type(owner), "__getattribute__")
    is_in_python = type(getter) is types.FunctionType
    is_usual = is_in_python or getter.__objclass__ in _USUAL_LOOKUP or issubclass(getter.__objclass__, BaseException)
    if not is_usual or issubclass(kind, np.ndarray):
        return capture.unknown(getattr, owner, name)
    try:
        return capture.call(getter, owner, name) if is_in_python else _usual_attribute(capture, None, owner, name)
    except RaisedError as raised:
        if (
            not isinstance(raised.error, AttributeError)
            or (fallback := lookup(capture, kind, "__getattr__")) is MISSING
        ):
            raise
    return capture.call(fallback, owner, name)


@handles(getattr)
def _getattr(capture: Capture, _: Any, owner: Any, name: str, default: Any = MISSING) -> Any:
    try:
        return _attribute(capture, owner, name)
    except RaisedError as raised:
        if default is MISSING or not isinstance(raised.error, AttributeError):
            raise
    return default


@handles(hasattr)
def _hasattr(capture: Capture, _: Any, owner: Any, name: str) -> bool:
    if (is_tensor(owner) or isinstance(owner, StandIn)) and not capture.type_of(owner).__dictoffset__:
        return hasattr(capture.type_of(owner), name)
    return _getattr(capture, None, owner, name, hasattr) is not hasattr


@handles(setattr, delattr)
def _setattr(capture: Capture, function: Any, owner: Any, name: str, *value: Any) -> None:
    if _is_users_attribute(owner, name):
        _usual_store(capture, None, owner, name, *value)
    elif is_ours(type(owner)) or is_tensor(owner) or isinstance(owner, StandIn) or is_constant(owner):
        if not isinstance(found := getattr(type(owner), name, None), property) or not found.fset or not value:
            unsupported(f"it sets .{name} of {describe(owner)}")
        capture.call(found.fset, owner, *value)
    else:
        capture.call(lookup(capture, type(owner), f"__{function.__name__}__"), owner, name, *value)


@handles(*(vars(cls)[name] for cls in _USUAL_LOOKUP for name in ("__setattr__", "__delattr__") if name in vars(cls)))
def _usual_store(capture: Capture, _: Any, owner: Any, name: str, value: Any = MISSING) -> None:
    heap, kind = capture.heap, type(owner)
    found = lookup(capture, kind, name)
    if value is MISSING and not _hasattr(capture, None, owner, name):
        raise _no_attribute(kind, name)
    if not _is_data_descriptor(capture, found):
        namespace = _namespace(capture, owner)
        if namespace is None or (value is MISSING and heap.get(ITEMS, namespace, name) is MISSING):
            raise _no_attribute(kind, name)
        heap.set(ITEMS, namespace, name, value)
    elif type(found) is types.MemberDescriptorType and is_mutable_class(found.__objclass__):
        heap.set(SLOTS, owner, found, value)
    elif value is MISSING and type(found) is property and (deleter := heap.field(found, "fdel", True)) is not None:
        capture.call(deleter, owner)
    elif value is not MISSING and type(found) is property and (setter := heap.field(found, "fset", True)) is not None:
        capture.call(setter, owner, value)
    elif value is not MISSING and type(setter := lookup(capture, type(found), "__set__")) is types.FunctionType:
        capture.call(setter, found, owner, value)
    elif id(owner) in capture.made and name in _FIELDS and (name == "__dict__" or is_constant(value)):
        if heap.is_external(value):
            unsupported("it shares an object's __dict__")
        natively(setattr, owner, name, value)
    else:
        unsupported(f"it sets .{name} of {describe(owner)}")


@handles(type.__setattr__)
def _store_on_class(capture: Capture, _: Any, cls: type, name: str, value: Any) -> None:
    if not is_mutable_class(cls) or name.startswith("__") or lookup(capture, type(cls), name) is not MISSING:
        unsupported(f"it sets .{name} of the class {cls.__name__}")
    capture.heap.set(CLASS_ATTRIBUTES, capture.heap.fixed(cls, cls.__name__), name, value)


@handles(vars)
def _vars(capture: Capture, _: Any, *owner: Any) -> Any:
    return capture.call(getattr, owner[0], "__dict__") if owner else unsupported("it calls vars()")


@handles(super)
def _super(_capture: Capture, _: Any, cls: type, owner: Any) -> Any:
    return natively(super, cls, owner)


@handles(operator.is_, operator.is_not)
def _identical(capture: Capture, function: Any, a: Any, b: Any) -> Any:
    heap = capture.heap
    a, b = (value.__wrapped__ if type(value) is Callback else value for value in (a, b))
    if a is None or b is None or a is b:
        return function(a, b)
    if capture.type_of(a) is not capture.type_of(b):
        return function is operator.is_not
    if capture.type_of(a) is bool and Computed in (type(a), type(b)):
        return capture.call(operator.eq if function is operator.is_ else operator.ne, a, b)
    if capture.type_of(a) is bool:
        return function(capture.plain(a), capture.plain(b))
    if any(isinstance(value, StandIn) or is_constant(value) for value in (a, b)):
        unsupported("it compares the identities of numbers or strings")
    if heap.is_external(a) and heap.is_external(b):
        capture.prologue.guard(f"{heap.symbol(a)} is not {heap.symbol(b)}")
    return function(a, b)


@handles(isinstance, issubclass)
def _isinstance(capture: Capture, function: Any, value: Any, classes: Any) -> Any:
    if isinstance(classes, tuple | types.UnionType):
        members = classes if isinstance(classes, tuple) else classes.__args__
        return any(_isinstance(capture, function, value, member) for member in members)
    checker = getattr(type(classes), "__instancecheck__", None)
    if not isinstance(classes, type) or checker.__qualname__.partition(".")[0] not in ("type", "ABCMeta"):  # type: ignore[union-attr]
        return capture.unknown(function, value, classes)
    kinds = [value] if function is issubclass else getattr(value, "types", None) if isinstance(value, StandIn) else None
    if type(classes) is not type:  # A class can be registered with an abstract one later.
        capture.prologue.guard_value(capture.prologue.call(abc.get_cache_token))
    answers = {natively(issubclass, kind, classes) for kind in kinds or [capture.type_of(value)]}
    return answers.pop() if len(answers) == 1 else unsupported("this value's type depends on the data")


@handles(type)
def _type(capture: Capture, _: Any, *args: Any) -> Any:
    return capture.type_of(args[0]) if len(args) == 1 else unsupported("it makes a class")


@handles(callable)
def _callable(capture: Capture, _: Any, value: Any) -> bool:
    return lookup(capture, capture.type_of(value), "__call__") is not MISSING


def native_base(cls: type) -> Any:
    """The nearest class written in C."""
    return next(base for base in cls.__mro__ if not is_mutable_class(base))


def can_instantiate(cls: type) -> bool:
    is_simple = native_base(cls) in SIMPLE_BASES or issubclass(cls, BaseException)
    return is_simple and not hasattr(cls, "__del__") and not is_library_class(cls)


@handles_instances(type)
def _instantiate(capture: Capture, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if type(cls).__call__ is not type.__call__ or not (can_instantiate(cls) or issubclass(cls, BaseException)):
        return capture.unknown(cls, *args, **kwargs)
    instance = capture.call(_class_attribute(capture, cls, "__new__"), cls, *args, **kwargs)
    if (
        issubclass(type(instance), cls)
        and (setup := lookup(capture, type(instance), "__init__")) is not object.__init__
    ):
        capture.call(setup, instance, *args, **kwargs)
    elif (args or kwargs) and lookup(capture, cls, "__new__") is object.__new__:
        unsupported(f"{cls.__name__}() takes no arguments")
    return instance


def allocate(capture: Capture, new: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Handles a `__new__` that is written in C."""
    if issubclass(cls, BaseException):
        return capture.make(natively(new, cls, *args))
    if not can_instantiate(cls):
        return capture.unknown(new, cls, *args, **kwargs)
    items = [list(capture.iterate(args[0]))] if args and issubclass(cls, tuple | frozenset) else []
    items = [map(capture.heap.key, items[0])] if items and issubclass(cls, frozenset) else items  # type: ignore[list-item]
    return capture.make(natively(new, cls, *items))


@handles(object.__init__)
def _empty_init(*_: Any) -> None:
    pass


@handles(types.SimpleNamespace.__init__)
def _namespace_init(_capture: Capture, _: Any, namespace: Any, /, **attributes: Any) -> None:
    vars(namespace).update(attributes)
