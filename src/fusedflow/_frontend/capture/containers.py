"""The methods of the built-in containers, on local and external ones alike."""

import copy
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.heap import ITEMS, MEMBERS, ORDERED_ITEMS, SLOTS, Accessors
from fusedflow._frontend.capture.numbers import derive
from fusedflow._frontend.capture.objects import can_instantiate, lookup, native_base, special_method
from fusedflow._frontend.capture.slots import slots_of
from fusedflow._frontend.capture.sources import base_of
from fusedflow._frontend.capture.values import (
    MISSING,
    Number,
    RaisedError,
    is_constant,
    is_python_number,
    is_tensor,
    natively,
    unsupported,
)

_DICT_VIEWS = tuple(type(view) for d in ({}, OrderedDict()) for view in (d.keys(), d.values(), d.items()))  # type: ignore[var-annotated]


def _methods(names: str, *classes: type) -> list[Any]:
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


def _contents(capture: Capture, method: Any, owner: Any) -> Any:
    if not issubclass(type(owner), method.__objclass__):
        raise RaisedError(TypeError(f"{method.__name__} needs a {method.__objclass__.__name__}"))
    if type(owner) in _DICT_VIEWS and capture.heap.is_external(owner):
        unsupported(f"it uses {capture.heap.label(owner)}, which is a view of a dict")
    return owner if type(owner) in _DICT_VIEWS else capture.heap.contents(owner)


def _are_equal(capture: Capture, a: Any, b: Any) -> bool:
    """Equality as containers test it: identity first."""
    if a is b:
        return True
    if capture.heap.is_external(a) and capture.heap.is_external(b):
        capture.call(operator.is_, a, b)  # This guards that they stay distinct.
    return capture.truth(capture.call(operator.eq, a, b))


# Any container.


@handles(*_methods("__len__", list, tuple, deque, dict, set, frozenset, *_DICT_VIEWS))
def _length(capture: Capture, method: Any, owner: Any) -> Any:
    if capture.heap.is_external(owner) and method is list.__len__:
        return capture.heap.length(owner)
    contents = _contents(capture, method, owner)
    return method(contents) if contents is owner else len(contents)


@handles(*_methods("__iter__ __reversed__ keys values items", list, tuple, deque, dict, OrderedDict, *_DICT_VIEWS))
@handles(*_methods("__iter__", set, frozenset))
def _view(capture: Capture, method: Any, owner: Any) -> Any:
    contents = _contents(capture, method, owner)
    return method(contents) if contents is owner else getattr(contents, method.__name__)()


@handles(*_methods("__contains__", list, tuple, deque, *_DICT_VIEWS))
def _contains(capture: Capture, method: Any, owner: Any, item: Any) -> bool:
    return any(_are_equal(capture, other, item) for other in _contents(capture, method, owner))


@handles(*_methods("__eq__ __ne__", list, tuple, deque, dict))
def _equal(capture: Capture, method: Any, a: Any, b: Any) -> Any:
    if not issubclass(type(b), base := method.__objclass__):
        return NotImplemented
    a, b = _contents(capture, method, a), _contents(capture, method, b)
    is_alike = dict.keys(a) == dict.keys(b) if base is dict else base.__len__(a) == base.__len__(b)
    pairs = (
        ((v, dict.get(b, k)) for k, v in dict.items(a))
        if base is dict
        else zip(base.__iter__(a), base.__iter__(b), strict=True)
    )
    return (is_alike and all(_are_equal(capture, *pair) for pair in pairs)) == (method.__name__ == "__eq__")


# Lists, tuples and deques.


@handles(list.append, deque.append, deque.appendleft)
def _append(capture: Capture, method: Any, owner: Any, item: Any) -> None:
    capture.heap.change(method, owner, item)


@handles(deque.extend, deque.__iadd__)
def _extend(capture: Capture, method: Any, owner: Any, items: Any) -> Any:
    for item in list(capture.iterate(items)) if items is owner else capture.iterate(items):
        _append(capture, method.__objclass__.append, owner, item)
    return None if method.__name__ == "extend" else owner


@handles(deque.__init__)
def _fill(capture: Capture, method: Any, owner: Any, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    items = list(capture.iterate(iterable))
    capture.heap.change(method, owner, items, *capture.plain((*args, *kwargs.values())))


def _are_alike_numbers(items: list[Any]) -> bool:
    """Whether the prologue can pick any of these, and have a number of one type."""
    return all(map(is_python_number, items)) and len({type(x.value if type(x) is Number else x) for x in items}) == 1


def _nth(index: int, *items: Any) -> Any:
    return items[index]


@handles(*_methods("__getitem__", list, tuple, deque))
def _item(capture: Capture, method: Any, owner: Any, index: Any) -> Any:
    if capture.heap.is_external(owner) and method is list.__getitem__ and capture.type_of(index) is int:
        place = index if type(index) is Number else capture.plain(index)
        if (item := capture.heap.item(owner, place)) is not MISSING:
            return item
    items = _contents(capture, method, owner)
    if type(index) is Number and _are_alike_numbers(numbers := list(method.__objclass__.__iter__(items))):
        return derive(capture, _nth, index, *numbers)
    found = natively(method, items, capture.plain(index))
    return capture.make(found) if type(index) is slice and type(found) is list else found


@handles(*_methods("__setitem__ insert", list, deque))
def _put(capture: Capture, method: Any, owner: Any, index: Any, value: Any) -> None:
    value = list(capture.iterate(value)) if type(index) is slice else value
    may_vary = type(index) is Number and method is list.__setitem__
    capture.heap.change(method, owner, index if may_vary else capture.plain(index), value)


@handles(*_methods("pop popleft clear reverse rotate __delitem__ __imul__", list, deque))
def _rearrange(capture: Capture, method: Any, owner: Any, *args: Any) -> Any:
    result = capture.heap.change(method, owner, *capture.plain(args))
    return owner if method is list.__imul__ else result


@handles(*_methods("copy __mul__ __rmul__", list, tuple))
def _repeat(capture: Capture, method: Any, owner: Any, *count: Any) -> Any:
    return capture.make(natively(method, _contents(capture, method, owner), *capture.plain(count)))


@handles(list.__add__, tuple.__add__)
def _join(capture: Capture, method: Any, a: Any, b: Any) -> Any:
    if not issubclass(type(b), method.__objclass__):
        return NotImplemented
    return capture.make(method(_contents(capture, method, a), _contents(capture, method, b)))


@handles(*_methods("index count remove", list, tuple, deque))
def _search(capture: Capture, method: Any, owner: Any, item: Any) -> Any:
    contents = _contents(capture, method, owner)
    places = (at for at, other in enumerate(method.__objclass__.__iter__(contents)) if _are_equal(capture, other, item))
    if method.__name__ == "count":
        return len(list(places))
    if (place := next(places, None)) is None:
        raise RaisedError(ValueError("the item is not in the sequence"))
    return place if method.__name__ == "index" else capture.heap.change(method.__objclass__.__delitem__, owner, place)


@handles(sorted)
def _sorted(capture: Capture, _: Any, iterable: Any, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(capture.iterate(iterable))
    keys = items if key is None else [capture.call(key, item) for item in items]
    # Only the outcomes of the comparisons are guarded, rather than the numbers themselves.
    order = sorted(
        zip(keys, items, strict=True), key=lambda pair: _Ordered(capture, pair[0]), reverse=capture.truth(reverse)
    )
    return [item for _, item in order]


class _Ordered:
    def __init__(self, capture: Capture, value: Any) -> None:
        self._capture, self._value = capture, value

    def __lt__(self, other: "_Ordered") -> bool:
        return self._capture.truth(self._capture.call(operator.lt, self._value, other._value))


@handles(list.sort)
def _sort(capture: Capture, _: Any, owner: Any, **options: Any) -> None:
    _put(capture, list.__setitem__, owner, slice(None), _sorted(capture, None, owner, **options))


@handles(*_methods("__lt__ __le__ __gt__ __ge__", list, tuple))
def _compare(capture: Capture, method: Any, a: Any, b: Any) -> Any:
    if not issubclass(type(b), base := method.__objclass__):
        return NotImplemented
    a, b = (list(base.__iter__(_contents(capture, method, side))) for side in (a, b))
    first = next((pair for pair in zip(a, b, strict=False) if not _are_equal(capture, *pair)), (len(a), len(b)))
    return capture.call(getattr(operator, method.__name__), *first)


# Dicts.


def _access(owner: Any) -> Accessors:
    if not issubclass(type(owner), dict):
        raise RaisedError(TypeError("the method needs a dict"))
    return ORDERED_ITEMS if issubclass(type(owner), OrderedDict) else ITEMS


def _found(capture: Capture, access: Accessors, owner: Any, key: Any) -> Any:
    """The value under a key, or `MISSING`. A step number is pinned only if it is among a local container's keys."""
    heap = capture.heap
    if type(key := capture.settled(key)) is Number and type(key.value) is int and not heap.scope():
        if heap.is_unchanged(access, owner):
            return heap.get_by_number(access, owner, key)
        keys = None if heap.is_external(owner) else tuple(base_of(type(owner)).__iter__(owner))
        if is_constant(keys) and keys is not None and not capture.truth(derive(capture, operator.contains, keys, key)):
            return MISSING
    return heap.get(access, owner, heap.key(key))


@handles(dict.get)
def _get(capture: Capture, _: Any, owner: Any, key: Any, default: Any = None) -> Any:
    found = _found(capture, _access(owner), owner, key)
    return default if found is MISSING else found


@handles(dict.__contains__)
def _has_key(capture: Capture, _: Any, owner: Any, key: Any) -> bool:
    return _get(capture, None, owner, key, MISSING) is not MISSING


@handles(dict.__getitem__)
def _value(capture: Capture, _: Any, owner: Any, key: Any) -> Any:
    if (found := _get(capture, None, owner, key, MISSING)) is not MISSING:
        return found
    if lookup(capture, type(owner), "__missing__") is MISSING:
        raise RaisedError(KeyError(key))
    return capture.call(special_method(capture, owner, "__missing__"), key)


@handles(defaultdict.__missing__)
def _default(capture: Capture, _: Any, owner: Any, key: Any) -> Any:
    if (factory := capture.call(getattr, owner, "default_factory")) is None:
        raise RaisedError(KeyError(key))
    capture.call(operator.setitem, owner, key, value := capture.call(factory))
    return value


@handles(dict.__setitem__, OrderedDict.__setitem__)
def _store(capture: Capture, _: Any, owner: Any, key: Any, value: Any) -> None:
    is_step = type(key := capture.settled(key)) is Number and type(key.value) is int
    if is_step and value is not MISSING and capture.heap.is_external(owner) and not capture.heap.scope():
        capture.heap.set_by_number(_access(owner), owner, key, value)
    else:
        capture.heap.set(_access(owner), owner, capture.heap.key(key), value)


@handles(*_methods("pop __delitem__", dict, OrderedDict))
def _pop(capture: Capture, _: Any, owner: Any, key: Any, default: Any = MISSING) -> Any:
    if (found := _get(capture, None, owner, key, MISSING)) is not MISSING:
        _store(capture, None, owner, key, MISSING)
    elif default is MISSING:
        raise RaisedError(KeyError(key))
    return default if found is MISSING else found


@handles(*_methods("popitem", dict, OrderedDict))
def _popitem(capture: Capture, method: Any, owner: Any, last: Any = True) -> tuple[Any, Any]:
    if not (keys := list(method.__objclass__.keys(_contents(capture, method, owner)))):
        raise RaisedError(KeyError("the dictionary is empty"))
    key = keys[-1 if capture.truth(last) else 0]
    return key, _pop(capture, None, owner, key)


@handles(OrderedDict.move_to_end)
def _move_to_end(capture: Capture, method: Any, owner: Any, key: Any, last: Any = True) -> None:
    if not capture.truth(last):
        return capture.unknown(method, owner, key, last)  # type: ignore[no-any-return]
    return _store(capture, None, owner, key, _pop(capture, None, owner, key))


@handles(*_methods("setdefault", dict, OrderedDict))
def _setdefault(capture: Capture, _: Any, owner: Any, key: Any, default: Any = None) -> Any:
    if not _has_key(capture, None, owner, key):
        _store(capture, None, owner, key, default)
    return _get(capture, None, owner, key)


@handles(*_methods("clear", dict, OrderedDict))
def _clear(capture: Capture, method: Any, owner: Any) -> None:
    for key in list(dict.keys(_contents(capture, method, owner))):
        _store(capture, None, owner, key, MISSING)


def _pairs(capture: Capture, source: Any) -> Iterator[Any]:
    is_builtin = type(source) in _DICT_VIEWS or (
        hasattr(type(source), "__next__") and not hasattr(type(source), "keys")
    )
    if not is_builtin and capture.call(hasattr, source, "keys"):
        for key in list(capture.iterate(capture.call(capture.call(getattr, source, "keys")))):
            yield key, capture.call(operator.getitem, source, key)
    else:
        yield from map(capture.iterate, capture.iterate(source))


@handles(*_methods("update __init__ __ior__", dict, OrderedDict))
def _update(capture: Capture, method: Any, owner: Any, source: Any = (), /, **more: Any) -> Any:
    if method.__objclass__ is OrderedDict and type(owner) is not OrderedDict:
        unsupported("it fills a subclass of OrderedDict")  # That would call the subclass's own methods.
    for key, value in (*_pairs(capture, source), *more.items()):
        _store(capture, None, owner, key, value)
    return owner if method is dict.__ior__ or method is OrderedDict.__ior__ else None


@handles(defaultdict.__init__)
def _defaultdict_init(capture: Capture, _: Any, owner: Any, factory: Any = None, /, *args: Any, **more: Any) -> None:
    capture.heap.set(SLOTS, owner, vars(defaultdict)["default_factory"], factory)
    _update(capture, dict.update, owner, *args, **more)


@handles(dict.copy, dict.__or__)
def _merged(capture: Capture, method: Any, owner: Any, other: Any = MISSING) -> Any:
    if other is not MISSING and type(other) is not dict:
        return NotImplemented
    merged = dict(dict.items(_contents(capture, method, owner)))
    return merged if other is MISSING else merged | capture.heap.contents(other)


def dict_from_keys(capture: Capture, keys: Any, value: Any = None) -> dict[Any, Any]:
    return dict.fromkeys(map(capture.heap.key, capture.iterate(keys)), value)


# Sets.


@handles(*_methods("__contains__", set, frozenset))
def _is_member(capture: Capture, method: Any, owner: Any, item: Any) -> Any:
    return _found(capture, MEMBERS, owner, item) is not MISSING


@handles(set.add, set.discard, set.remove)
def _set_member(capture: Capture, method: Any, owner: Any, item: Any) -> None:
    if method is set.remove and not _is_member(capture, None, owner, item):
        raise RaisedError(KeyError(item))
    capture.heap.set(MEMBERS, owner, capture.heap.key(item), True if method is set.add else MISSING)


_SET_ALGEBRA = """__init__ update union intersection difference issubset issuperset isdisjoint copy clear __or__ __and__
__sub__ __xor__ __ior__ __eq__ __ne__ __le__ __lt__ __ge__ __gt__"""


@handles(*_methods(_SET_ALGEBRA, set, frozenset))
def _set_method(capture: Capture, method: Any, owner: Any, *args: Any) -> Any:
    if capture.heap.is_external(owner):
        return capture.unknown(method, owner, *args)
    if method.__name__ in ("__init__", "update", "clear", "__ior__") and not capture.heap.is_young(owner):
        unsupported("it changes a set in a native loop or branch")
    if method.__name__.startswith("__") and method is not set.__init__ and not isinstance(args[0], set | frozenset):
        return NotImplemented

    def members(other: Any) -> Any:
        is_local_set = type(other) in (set, frozenset) and not capture.heap.is_external(other)
        return other if is_local_set else list(map(capture.heap.key, capture.iterate(other)))

    return natively(method, owner, *map(members, args))


@handles(*_methods("__and__ __or__ __sub__ __xor__ __eq__ __ne__ __le__ __ge__", _DICT_VIEWS[0]))
def _key_algebra(capture: Capture, method: Any, keys: Any, other: Any) -> Any:
    if type(other) not in (set, _DICT_VIEWS[0]) or capture.heap.is_external(other):
        return capture.unknown(method, keys, other)
    return method(_contents(capture, method, keys), other)


# Copies.


def items_of(container: Any, base: Any) -> list[Any]:
    """What `base` would be given to make a container like this one. No method of a subclass runs."""
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def shallow_copy(capture: Capture, value: Any) -> Any:
    """A local object with the same items and attributes. None of its class's code runs."""
    cls: Any = type(value)
    heap, base = capture.heap, base_of(cls)
    items = items_of(heap.contents(value), base) if base else []
    duplicate = base.__new__(cls, items) if base in (tuple, frozenset) else native_base(cls).__new__(cls)
    if base not in (None, tuple, frozenset):
        base.__init__(duplicate, items, *([heap.field(value, "maxlen")] if base is deque else []))
    for slot in slots_of(cls):
        if (item := heap.get(SLOTS, value, slot)) is not MISSING:
            slot.__set__(duplicate, item)
    if cls.__dictoffset__:
        if (namespace := heap.field(value, "__dict__")) is value:
            object.__setattr__(duplicate, "__dict__", duplicate)
        else:
            object.__getattribute__(duplicate, "__dict__").update(heap.contents(namespace))
    return capture.make(duplicate)


@handles(copy.copy, copy.deepcopy)
def _copy(capture: Capture, function: Any, value: Any) -> Any:
    copies: dict[int, Any] = {}

    def copied(item: Any) -> Any:
        kind = type(item)
        if is_constant(item) or kind in (Number, types.FunctionType, type) or (is_tensor(item) and item._is_scalar):
            return item
        if id(item) not in copies:
            if capture.heap.is_external(item) and function is copy.deepcopy:
                originals.append(capture.heap.symbol(item))
            copies[id(item)] = duplicate(item)
        return copies[id(item)]

    def duplicate(item: Any) -> Any:
        kind = type(item)
        if is_tensor(item) and not hasattr(item, "_slot"):
            return capture.call(capture.call(getattr, item, "copy"), "K")
        if function is copy.deepcopy and kind in (list, tuple, dict):
            contents = capture.heap.contents(item)
            return {k: copied(v) for k, v in contents.items()} if kind is dict else kind(map(copied, contents))
        hooks = ("__copy__", "__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
        is_usual = kind is types.SimpleNamespace or all(
            getattr(kind, hook, None) is getattr(object, hook, None) for hook in hooks
        )
        if not (can_instantiate(kind) and is_usual and (kind in (list, dict) or not base_of(kind))):
            return capture.unknown(function, item)
        copies[id(item)] = new = shallow_copy(capture, item)
        if function is copy.deepcopy:
            if slots_of(kind):
                return capture.unknown(function, item)
            vars(new).update({name: copied(part) for name, part in vars(new).items()})
        return new

    originals: list[str] = []
    result = copied(value)
    if len(originals) > 1:  # A deep copy keeps what was shared shared.
        capture.prologue.guard_distinct(originals)
    return result
