"""Operators, iteration and the built-in functions. Each picks by its operands among numbers, arrays and objects."""

import functools
import itertools
import operator
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusedflow._base.contexts import setting
from fusedflow._frontend.capture import ragged_indexing
from fusedflow._frontend.capture.array_indexing import get_item, set_item, with_open_slices
from fusedflow._frontend.capture.arrays import array_operation, converts_to_array, iterate_flat
from fusedflow._frontend.capture.compaction import gather, scatter
from fusedflow._frontend.capture.complexes import complex_operation, is_python_complex
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.iterators import Counted, backwards, over_items, over_range
from fusedflow._frontend.capture.numbers import as_computed, convert_object, derive, is_scalar, scalar_operation
from fusedflow._frontend.capture.objects import is_mutable_class, lookup, special_method
from fusedflow._frontend.capture.overlaps import checking_overlap
from fusedflow._frontend.capture.ragged import Ragged, assign
from fusedflow._frontend.capture.ragged_indexing import has_array_index, is_ragged_index
from fusedflow._frontend.capture.ragged_layouts import made_by
from fusedflow._frontend.capture.values import (
    MISSING,
    Complex,
    Computed,
    Flat,
    Number,
    RaisedError,
    Range,
    StandIn,
    is_constant,
    is_python_number,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.capture.weak_numbers import storable
from fusedflow._frontend.tracing.tape import TAPES
from fusedflow._frontend.tracing.tensor import Traced
from fusedflow._frontend.tracing.weak import WeakFloat

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
#: For each binary operator: the names of its method and of the reflected one.
_METHODS: dict[Any, tuple[str, str]] = {
    **{getattr(operator, f"__{name}__"): (f"__{name}__", f"__r{name}__") for name in _ARITHMETIC},
    **{getattr(operator, name): (f"__{name}__", f"__{mirror}__") for name, mirror in _MIRRORED.items()},
    divmod: ("__divmod__", "__rdivmod__"),
}
_ARRAY_MARKS = ("__array__", "__array_ufunc__", "__array_priority__", "__len__", "__getitem__")
_IN_PLACE = {getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _ARITHMETIC}
_FEW_MEMBERS = 64


def _is_numpys(value: Any) -> bool:
    return (is_tensor(value) and type(value) is not WeakFloat) or (is_constant(value) and isinstance(value, np.generic))


def _is_number(value: Any) -> bool:
    return is_python_number(value) or type(value) in (Computed, WeakFloat)


def _numeric(capture: Capture, function: Any, *operands: Any) -> Any:
    """An operator on numbers and arrays, or `MISSING` if an operand is something else."""
    operands = tuple(map(capture.settled, operands))
    if all(map(is_constant, operands)) or all(map(is_python_number, operands)):
        return derive(capture, function, *operands)
    if all(map(is_scalar, operands)) and any(type(x) is Computed and x.tag is not None for x in operands):
        return scalar_operation(capture, function, *operands)
    if any(map(is_python_complex, operands)) and all(is_python_complex(x) or is_scalar(x) for x in operands):
        # Python's complex takes a float64 as a float, and so gives its own type.
        takes_float = type(operands[-1]) is Traced and capture.type_of(operands[-1]) is np.float64
        is_pythons = all(map(_is_number, operands)) or takes_float
        if (
            capture.may_branch
            and (is_pythons or capture.heap.scope())
            and (result := complex_operation(capture, function, *operands)) is not NotImplemented
        ):
            return result
    if Complex in map(type, operands) and not any(
        is_tensor(x) and (not x._is_scalar or x.dtype.kind == "c") for x in operands
    ):
        return natively(function, *capture.plain(operands))
    if all(map(_is_number, operands)):
        if all(map(is_scalar, operands)):
            return scalar_operation(capture, function, *operands)
        # NumPy would put complex numbers in order, where Python refuses to.
        is_ordering = function in (operator.lt, operator.le, operator.gt, operator.ge)
        if (capture.needs_one_graph or capture.heap.scope()) and not is_ordering:
            return array_operation(capture, function, *operands)
        return natively(function, *capture.plain(operands))
    if all(_is_number(x) or _is_numpys(x) or type(x) in (Flat, Complex) for x in operands):
        return array_operation(capture, function, *operands)
    is_array = any(is_tensor(x) and not x._is_scalar for x in operands)
    if is_array and any(type(x) in (list, tuple, range) for x in operands):
        return array_operation(capture, function, *operands)
    return MISSING


@handles(operator.neg, operator.pos, operator.invert, operator.abs, abs)
def _unary(capture: Capture, function: Any, value: Any) -> Any:
    if (result := _numeric(capture, operator.abs if function is abs else function, value)) is not MISSING:
        return result
    return capture.call(special_method(capture, value, f"__{function.__name__}__"))


def _try_method(capture: Capture, owner: Any, name: str, other: Any) -> Any:
    if _is_number(owner) or (method := special_method(capture, owner, name, MISSING)) is MISSING:
        return NotImplemented
    if getattr(getattr(method, "__func__", None), "__objclass__", None) is object:
        if name == "__ne__" and (equal := _try_method(capture, owner, "__eq__", other)) is not NotImplemented:
            return not capture.truth(equal)
        return NotImplemented
    return capture.call(method, other)


@handles(*_METHODS)
def _binary(capture: Capture, function: Any, a: Any, b: Any) -> Any:
    if (result := _numeric(capture, function, a, b)) is not MISSING:
        return result
    if function is operator.or_ and all(isinstance(x, type | types.UnionType | None) for x in (a, b)):
        return natively(function, a, b)
    name, reflected = _METHODS[function]
    attempts = [(a, name, b), (b, reflected, a)]
    first, second = (MISSING if _is_number(x) else capture.type_of(x) for x in (a, b))
    is_comparison = name.strip("_") in _MIRRORED
    if first is second and not is_comparison:
        attempts.pop()
    is_subclass = MISSING not in (first, second) and first is not second and issubclass(second, first)
    if is_subclass and (is_comparison or lookup(capture, second, reflected) is not lookup(capture, first, reflected)):
        attempts.reverse()
    for owner, method, other in attempts:
        if _is_numpys(owner):
            if lookup(capture, type(other), "__array_ufunc__") is None:  # NumPy's way for a class to claim operators.
                continue
            if (
                is_scalar(owner)
                and is_mutable_class(type(other))
                and not any(hasattr(type(other), n) for n in _ARRAY_MARKS)
            ):
                number = capture.call(capture.call(getattr, owner, "item"))  # As for an array of objects.
                return capture.call(function, *((number, b) if owner is a else (a, number)))
            if is_constant(other) or not converts_to_array(capture, other):
                return capture.unknown(function, a, b)
            return array_operation(capture, function, a, b)
        if (result := _try_method(capture, owner, method, other)) is not NotImplemented:
            return result
    if function in (operator.eq, operator.ne):
        is_same = not (_is_number(a) or _is_number(b)) and capture.call(operator.is_, a, b)
        return is_same == (function is operator.eq)
    return capture.unknown(function, a, b)


@handles(*_IN_PLACE)
def _in_place(capture: Capture, function: Any, a: Any, b: Any) -> Any:
    if is_tensor(a) and not a._is_scalar:
        return array_operation(capture, function, a, b)
    if _is_numpys(b) and issubclass(type(a), list | deque) and function is operator.imul:
        return capture.unknown(function, a, b)
    # Python tries NumPy's reflected operator before it would extend a list.
    is_immutable = is_tensor(a) or is_constant(a) or (_is_numpys(b) and type(a) in (list, deque))
    result = NotImplemented if is_immutable else _try_method(capture, a, f"__{function.__name__}__", b)
    return _binary(capture, _IN_PLACE[function], a, b) if result is NotImplemented else result


@handles(pow)
def _power(capture: Capture, _: Any, *args: Any) -> Any:
    return _binary(capture, operator.pow, *args) if len(args) == 2 else natively(pow, *capture.plain(args))


@handles(operator.getitem)
def _getitem(capture: Capture, _: Any, owner: Any, index: Any) -> Any:
    index = with_open_slices(capture, owner, index)
    if is_ragged_index(capture, owner, index):
        found = (gather if has_array_index(index) else ragged_indexing.get_item)(capture, owner, index)
        return made_by(capture, found, operator.getitem, owner, index)
    if is_tensor(owner) or type(owner) is Flat:
        return made_by(capture, get_item(capture, owner, index), operator.getitem, owner, index)
    if is_constant(owner) and type(owner) is not tuple:
        return natively(operator.getitem, owner, capture.plain(index))
    if isinstance(owner, type):
        return capture.unknown(operator.getitem, owner, index)
    return capture.call(special_method(capture, owner, "__getitem__"), index)


@handles(operator.setitem)
def _setitem(capture: Capture, _: Any, owner: Any, index: Any, value: Any) -> None:
    index = with_open_slices(capture, owner, index)
    with checking_overlap(capture, owner, index, value) as new:
        if is_ragged_index(capture, owner, index) or (type(new) is Ragged and type(owner) is Traced):
            _assign_ragged(capture, owner, index, new)
        elif is_tensor(owner) or type(owner) is Flat:
            set_item(capture, owner, index, new)
        else:
            capture.call(special_method(capture, owner, "__setitem__"), index, new)


def _assign_ragged(capture: Capture, owner: Any, index: Any, value: Any) -> None:
    if is_scalar(value):
        value = storable(as_computed(capture, value).tensor, owner.dtype)
    elif type(value) is not Ragged:
        value = capture.call(np.asarray, value) if not is_tensor(value) else value
    if value.dtype.kind == "c" and owner.dtype.kind != "c":
        unsupported("NumPy warns that it discards an imaginary part")
    if has_array_index(index):
        scatter(capture, owner, index, value)
        return
    target = ragged_indexing.view(capture, owner, index)
    if type(value) is not Ragged and all(isinstance(length, int) for length in target.lengths):
        set_item(capture, ragged_indexing.as_tensor_view(target), ..., value)
    else:
        assign(target, value)


@handles(operator.delitem)
def _delitem(capture: Capture, _: Any, owner: Any, index: Any) -> None:
    capture.call(special_method(capture, owner, "__delitem__"), index)


def _is_int(number: Any) -> bool:
    return bool(number.types == (int,) if type(number) is Computed else number.dtype.kind in "iu")


def _is_in_range(capture: Capture, number: Any, members: range) -> Any:
    call, (low, high) = capture.call, sorted((members[0], members[-1]))
    is_between = call(operator.and_, call(operator.le, low, number), call(operator.le, number, high))
    is_on_step = call(operator.eq, call(operator.mod, number, members.step), low % members.step)
    return call(operator.and_, is_between, is_on_step)


@handles(operator.contains)
def _contains(capture: Capture, _: Any, owner: Any, item: Any) -> Any:
    if is_tensor(owner) and not owner._is_scalar:
        return capture.call(np.any, capture.call(operator.eq, owner, item))
    is_listed = type(owner) in (tuple, list, set, frozenset)
    is_computed = type(item) is Computed or (is_tensor(item) and item._is_scalar)
    if is_listed and (is_computed or (type(item) is Number and type(owner) is not set and len(owner) <= _FEW_MEMBERS)):
        members = list(capture.heap.contents(owner))
        values = (x.value if type(x) is Number and type(x.value) is int else x for x in members)
        if all(is_constant(x) and is_scalar(x) and x == x for x in values):
            tests = (capture.call(bool, capture.call(operator.eq, item, x)) for x in members)
            return functools.reduce(functools.partial(capture.call, operator.or_), tests, False)
    if type(owner) is range and is_computed and _is_int(item):
        return bool(owner) and _is_in_range(capture, capture.call(int, item), owner)
    if is_constant(owner) and type(owner) not in (tuple, frozenset):
        return derive(capture, operator.contains, owner, item if type(item) is Number else capture.plain(item))
    if (method := special_method(capture, owner, "__contains__", MISSING)) is not MISSING:
        return capture.call(method, item)
    return any(x is item or capture.truth(capture.call(operator.eq, x, item)) for x in capture.iterate(owner))


@handles(len)
def _len(capture: Capture, _: Any, value: Any) -> Any:
    if is_constant(value):
        return natively(len, value)
    if type(value) is Range:
        return capture.call(max, over_range(capture, value).counts[0], 0)
    if is_tensor(value) and not value._is_scalar:
        return value.__len__()  # Unlike `len`, it leaves a size symbolic.
    return capture.call(special_method(capture, value, "__len__"))


@handles(convert_object)
def _convert_object(capture: Capture, _: Any, function: Any, value: Any, *args: Any) -> Any:
    if function is not bool:
        method = special_method(capture, value, f"__{function.__name__}__", MISSING)
        return capture.unknown(function, value, *args) if method is MISSING else capture.call(method, *args)
    for name in ("__bool__", "__len__"):
        if lookup(capture, capture.type_of(value), name) is not MISSING:
            return capture.call(bool, capture.call(special_method(capture, value, name)))
    return True


@handles(operator.not_, operator.truth)
def _truth(capture: Capture, function: Any, value: Any) -> Any:
    truth = capture.call(bool, value)
    if type(truth) is Number:
        return derive(capture, function, truth)
    if type(truth) is not Computed:
        return function(capture.truth(truth))
    return truth if function is operator.truth else Computed(~truth.tensor, (bool,))


# Iteration. Each iterator that capture holds is a real, local one, whose items are stand-ins.


def is_local_iterator(capture: Capture, value: Any) -> bool:
    if type(value) is Counted:
        return True
    return hasattr(type(value), "__next__") and not (is_mutable_class(type(value)) or capture.heap.is_external(value))


def _stepping(capture: Capture, function: Any, arguments: Iterator[Any], end: type[Exception]) -> Iterator[Any]:
    """Calls a function until it raises `end`."""
    for args in arguments:
        try:
            item = capture.call(function, *args)
        except RaisedError as raised:
            if isinstance(raised.error, end):
                return
            raise
        yield item


@handles(iter)
def _iter(capture: Capture, _: Any, value: Any) -> Any:
    capture.use_iterator(iterator := _iterator_of(capture, value))
    return iterator


def _iterator_of(capture: Capture, value: Any) -> Any:
    if is_local_iterator(capture, value):
        return value
    if type(value) in (range, Range):
        return over_range(capture, value)
    if type(value) is Ragged or (is_tensor(value) and not value._is_scalar and value.ndim):
        return over_items(capture, value, capture.call(len, value))
    if is_constant(value) and type(value) is not tuple:
        return natively(iter, value)
    if type(value) is Flat:
        return iterate_flat(capture, value)
    if isinstance(value, type):
        iterator = capture.unknown(iter, value)
    elif (method := special_method(capture, value, "__iter__", MISSING)) is not MISSING:
        iterator = capture.call(method)
    elif lookup(capture, capture.type_of(value), "__getitem__") is not MISSING and not is_tensor(value):
        return _stepping(capture, special_method(capture, value, "__getitem__"), zip(itertools.count()), IndexError)
    else:
        raise RaisedError(TypeError(f"{capture.type_of(value).__name__!r} object is not iterable"))
    if is_local_iterator(capture, iterator):
        return iterator
    return _stepping(capture, next, itertools.repeat((iterator,)), StopIteration)


@handles(next)
def _next(capture: Capture, _: Any, iterator: Any, default: Any = MISSING) -> Any:
    try:
        iterator = iterate_flat(capture, iterator) if type(iterator) is Flat else iterator
        if not is_local_iterator(capture, iterator):
            return capture.call(special_method(capture, iterator, "__next__"))
        capture.use_iterator(iterator)
        if (item := next(iterator, MISSING)) is MISSING:
            raise RaisedError(StopIteration())
    except RaisedError as raised:
        if default is MISSING or not isinstance(raised.error, StopIteration):
            raise
        return default
    return item


@handles(reversed)
def _reversed(capture: Capture, _: Any, value: Any) -> Any:
    if type(value) in (range, Range, Ragged) or (is_tensor(value) and not value._is_scalar and value.ndim):
        return backwards(capture, _iterator_of(capture, value))
    if is_constant(value) or type(value) is tuple:
        return natively(reversed, value)
    if is_tensor(value) or lookup(capture, type(value), "__reversed__") is MISSING:
        places = reversed(range(capture.plain(capture.call(len, value))))
        return (capture.call(operator.getitem, value, place) for place in places)
    return capture.call(special_method(capture, value, "__reversed__"))


@handles(itertools.chain, itertools.pairwise, itertools.cycle)
def _over_iterables(capture: Capture, function: Any, *iterables: Any, **options: Any) -> Any:
    return function(*map(capture.iterate, iterables), **capture.plain(options))


@handles(itertools.islice, itertools.combinations, itertools.combinations_with_replacement)
@handles(itertools.permutations)
def _over_one_iterable(capture: Capture, function: Any, iterable: Any, *args: Any, **options: Any) -> Any:
    return function(capture.iterate(iterable), *capture.plain(args), **capture.plain(options))


@handles(itertools.repeat)
def _repeat(capture: Capture, function: Any, value: Any, *count: Any) -> Any:
    return function(value, *capture.plain(count))


@handles(map)
def _map(capture: Capture, _: Any, function: Any, *iterables: Any) -> Any:
    return map(functools.partial(capture.call, function), *map(capture.iterate, iterables))


@handles(itertools.starmap)
def _starmap(capture: Capture, _: Any, function: Any, iterable: Any) -> Any:
    return (capture.call(function, *capture.iterate(args)) for args in capture.iterate(iterable))


@handles(filter)
def _filter(capture: Capture, _: Any, test: Any, iterable: Any) -> Any:
    return filter(lambda x: capture.truth(x if test is None else capture.call(test, x)), capture.iterate(iterable))


@handles(itertools.accumulate)
def _accumulate(capture: Capture, function: Any, iterable: Any, func: Any = operator.add, **initial: Any) -> Any:
    return function(capture.iterate(iterable), functools.partial(capture.call, func), **initial)


@handles(functools.reduce)
def _reduce(capture: Capture, _: Any, function: Any, iterable: Any, *initial: Any) -> Any:
    return functools.reduce(functools.partial(capture.call, function), capture.iterate(iterable), *initial)


# Functions of plain values.


@handles(chr, ord, bin, hex, oct, itertools.count)
def pure_call(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(list(arg) if is_local_iterator(capture, arg) else arg for arg in args)
    return natively(function, *capture.plain(args), **capture.plain(kwargs))


@handles(slice)
def _slice(_capture: Capture, _: Any, *args: Any) -> Any:
    return natively(slice, *args)


@handles(str, repr, ascii, format)
def _text(capture: Capture, function: Any, *args: Any) -> Any:
    is_object = args and is_mutable_class(type(args[0])) and not (is_tensor(args[0]) or isinstance(args[0], StandIn))
    if args and (is_object or _shows_an_array(args[0])):
        name = {str: "__str__", format: "__format__"}.get(function, "__repr__")
        if type(method := lookup(capture, type(args[0]), name)) is types.FunctionType and not is_tensor(args[0]):
            return capture.call(method, *args, *([""] if function is format and len(args) == 1 else []))
        return capture.unknown(function, *args)
    with setting(TAPES, ()):  # Text has no derivative to lose.
        return pure_call(capture, function, *args)


def _shows_an_array(value: Any) -> bool:
    """The text of an array depends on NumPy's print options."""
    return is_tensor(value) and not value._is_scalar


@handles(operator.itemgetter, operator.attrgetter)
def _getter(capture: Capture, function: Any, key: Any) -> Any:
    if function is operator.attrgetter:
        return capture.make(functools.partial(_attribute_path, key.split(".")))
    return capture.make(functools.partial(_item_at, key))


def _attribute_path(names: list[str], owner: Any) -> Any:
    return functools.reduce(getattr, names, owner)


def _item_at(key: Any, owner: Any) -> Any:
    return owner[key]


handles(_attribute_path)(lambda capture, _, names, owner: _reduce(capture, None, getattr, names, owner))
handles(_item_at)(lambda capture, _, key, owner: _getitem(capture, None, owner, key))
