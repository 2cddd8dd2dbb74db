"""The NumPy functions, operators and methods that take ragged arrays. Any other ends the capture."""

import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusedflow._base.locations import located
from fusedflow._frontend.capture.arrays import Method, open_value, ragged_creator
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles, intercepts
from fusedflow._frontend.capture.integers import checked
from fusedflow._frontend.capture.numbers import is_scalar
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import (
    Index,
    Position,
    Ragged,
    Read,
    as_ragged,
    assign,
    broadcast_lengths,
    check_equal,
    computed,
    fixed_if_known,
    settled,
)
from fusedflow._frontend.capture.ragged_indexing import as_integer, get_item
from fusedflow._frontend.capture.ragged_layouts import made_by, shared_base
from fusedflow._frontend.capture.values import (
    Computed,
    RaisedError,
    UnknownValueError,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.control.imperative import LoopBody, for_each
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.ops.reductions import EXCEEDS, UNDERCUTS, highest, lowest
from fusedflow._frontend.tracing.bounds import declare, interval, is_at_most
from fusedflow._frontend.tracing.tensor import apply, as_tensor
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import may_fail, node_cost

# An element that costs more than this is stored, in case it is used twice.
_COSTLY = 24
# BLAS is much faster for a product of matrices with more terms than this.
_LARGEST_PRODUCT = 1 << 18
LARGEST_CAPACITY = 1 << 27

_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
_OPERATORS = {getattr(operator, f"__{name}__") for name in (*_BINARY, *"lt le eq ne gt ge neg pos invert abs".split())}
_IN_PLACE = {getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _BINARY}
_AS_FUNCTIONS = ("nonzero", "repeat", "cumsum", "cumprod", "argsort", "searchsorted", "take")
_ELEMENTWISE = {*_OPERATORS, abs, np.where, np.clip, np.round, np.angle, np.isclose, np.nan_to_num}


def implements(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@intercepts(Ragged)
def _call_on_ragged(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return made_by(capture, _dispatch(capture, function, *args, **kwargs), function, *args, **kwargs)


def _dispatch(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(function) is Method:
        if function.name in _AS_FUNCTIONS:
            return capture.call(getattr(np, function.name), *args, **kwargs)
        function = function.name if function.name in _FUNCTIONS else getattr(np, function.name, function.name)
    try:
        handler = _FUNCTIONS.get(function)
    except TypeError:  # It is a user's object that cannot be hashed.
        return NotImplemented
    if handler:
        try:
            inspect.signature(handler).bind(capture, *args, **kwargs)
        except TypeError:
            return NotImplemented
        return handler(capture, *args, **kwargs)
    if function in _IN_PLACE:
        return _in_place(capture, _IN_PLACE[function], *args)
    if function is np.where and len(args) == 1:
        return NotImplemented
    if function in _ELEMENTWISE or (type(function) is np.ufunc and function.signature is None and function.nout == 1):
        return (
            NotImplemented if "out" in kwargs or "where" in kwargs else elementwise(capture, function, *args, **kwargs)
        )
    return NotImplemented


def _operand(capture: Capture, value: Any) -> Any:
    """An array as a ragged one, and a number as it is."""
    if type(value) is Ragged or value is None or is_scalar(value):
        return value
    array = value if is_tensor(value) else capture.call(np.asarray, value)
    if id(array) in capture.tensor_typed or not array.size:
        unsupported("it mixes a slice of changing length with a Tensor or an empty array")
    return as_ragged(array) if array.ndim else array[()]


def deferred(lengths: Sequence[Any], capacity: Any, element: Callable[[Position], Any], reads: Sequence[Read]) -> Any:
    """An array of these elements. One trial tells their dtype, and whether they had better be computed at once."""
    trial = LoopBody()
    with trial.tracing():
        dtype = as_tensor(element([trial.counter(length) for length in lengths])).dtype
    nodes = [node for node in trial.trace.nodes if node.inputs]
    array = computed(lengths, capacity, element, dtype, reads)
    if (
        any(map(may_fail, nodes))
        or sum(node_cost(n) if isinstance(n.op.kind, Elementwise) else _COSTLY * ("body" in n.attrs) for n in nodes)
        >= _COSTLY
    ):
        array.before_write(None)
    return settled(array)


def elementwise(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    operands = [_operand(capture, arg) for arg in args]
    arrays = [operand for operand in operands if type(operand) is Ragged]
    readers = [x.reader() if type(x) is Ragged else functools.partial(lambda x, _: x, x) for x in operands]

    def element(position: Position) -> Any:
        return open_value(capture, capture.call(function, *(read(position) for read in readers), **kwargs))

    return deferred(*broadcast_lengths(arrays), element, [read for array in arrays for read in array.reads])


def _in_place(capture: Capture, function: Any, target: Any, other: Any) -> Any:
    result = elementwise(capture, function, target, other)
    if is_scalar(target):
        return result
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise RaisedError(TypeError(f"cannot cast {result.dtype} to {target.dtype}"))
    assign(as_ragged(target), result)
    return target


def _as_python_int(length: Any) -> Any:
    return length if isinstance(length, int) else Computed(length, (int,))


@implements(getattr)
def _attribute(capture: Capture, array: Any, name: str, *default: Any) -> Any:
    if type(array) is not Ragged:
        return NotImplemented
    if name in ("dtype", "ndim"):
        return getattr(array, name)
    if name in ("shape", "size", "T", "real", "imag"):
        return capture.call(np.transpose if name == "T" else getattr(np, name), array)
    if (
        callable(getattr(np.ndarray, name, None))
        and not name.startswith("_")
        and name not in ("sort", "partition", "resize", "put")
    ):
        return types.MethodType(Method(name), array)
    return unsupported(f"it uses .{name} of a slice whose length changes")


implements(np.shape)(lambda _, array: tuple(map(_as_python_int, array.lengths)))
implements(np.size)(lambda capture, array: capture.call(math.prod, tuple(map(_as_python_int, array.lengths))))
implements(len)(lambda _, array: _as_python_int(array.lengths[0]))
implements(np.asarray)(lambda capture, array, dtype=None: _astype(capture, array, dtype, copy=False))
implements(np.flip, np.flipud)(
    lambda capture, array: get_item(capture, array, slice(None, None, -1)) if array.ndim == 1 else NotImplemented
)
implements("conj", "conjugate")(
    lambda capture, array: elementwise(capture, np.conjugate, array) if array.dtype.kind == "c" else array
)
implements("fill")(lambda capture, array, value: capture.call(operator.setitem, array, ..., value))


@implements(np.array, np.copy, np.astype)
def _astype(capture: Capture, array: Any, dtype: Any = None, *, copy: Any = True) -> Any:
    if type(array) is not Ragged:
        return NotImplemented
    target = array.dtype if dtype is None else np.dtype(capture.plain(dtype))
    if target == array.dtype and not capture.truth(copy):
        return array
    read = array.reader()
    return deferred(array.lengths, array.capacity, lambda position: converted(read(position), target), array.reads)


implements("flatten")(lambda capture, array: _astype(capture, array) if array.ndim == 1 else NotImplemented)


def _instead_of_view(capture: Capture, array: Ragged, copy: Any) -> Any:
    """Marks a copy where NumPy may give a view, so that it is not used once anyone could tell."""
    capture.copied_views.add(cell := (copy.materialize() if type(copy) is Ragged else copy)._cell)
    array.materialize()._cell.mark_may_alias(cell)
    return copy


@implements(np.ascontiguousarray)
def _contiguous(capture: Capture, array: Any, dtype: Any = None) -> Any:
    found = _astype(capture, array, dtype, copy=False)
    return (
        found
        if found is not array or _is_dense_vector(array)
        else _instead_of_view(capture, array, _astype(capture, array))
    )


@implements(np.ravel)
def _ravel(capture: Capture, array: Ragged) -> Any:
    return get_item(capture, _contiguous(capture, array), slice(None)) if array.ndim == 1 else NotImplemented


def _is_dense_vector(array: Ragged) -> bool:
    """One that a loop or a branch has given may stand for a view."""
    return array.ndim == 1 and not array.is_view and (array.base is None or not array.base._cell.origins)


def _part(function: Any, capture: Capture, array: Ragged) -> Any:
    if array.dtype.kind != "c":
        return array if function is np.real else NotImplemented
    return _instead_of_view(capture, array, elementwise(capture, function, array))


implements(np.real)(functools.partial(_part, np.real))
implements(np.imag)(functools.partial(_part, np.imag))


@implements(np.full_like)
def _full_like(capture: Capture, array: Any, fill_value: Any, dtype: Any = None) -> Any:
    dtype = array.dtype if dtype is None else np.dtype(capture.plain(dtype))
    if type(fill_value) is Computed:
        fill_value = capture.call(np.full, (), fill_value, dtype)
    item = converted(open_value(capture, fill_value), dtype)
    return deferred(array.lengths, array.capacity, lambda _: item, []) if not item.ndim else NotImplemented


implements(np.zeros_like, np.empty_like)(lambda capture, array, dtype=None: _full_like(capture, array, 0, dtype))
implements(np.ones_like)(lambda capture, array, dtype=None: _full_like(capture, array, 1, dtype))


@handles(ragged_creator)
def _create(capture: Capture, _: Any, function: Any, /, *args: Any, dtype: Any = None) -> Any:
    if function is np.arange:
        if len(args) > 2 or dtype is not None or not all(issubclass(capture.type_of(x), int | np.int64) for x in args):
            unsupported("it calls np.arange with a computed length, and with a step or a dtype")
        start, stop = (as_integer(capture, bound) for bound in (0, *args)[-2:])
        lengths, item = [fixed_if_known(np.maximum(stop - start, 0))], None
    else:
        shape, *rest = args
        lengths = [as_integer(capture, size) for size in (shape if type(shape) is tuple else [shape])]
        item = capture.call(function, (), *rest, **({} if dtype is None else {"dtype": dtype}))[()]
    capacity = tuple(max(interval(length)[1], 1) for length in lengths)
    if math.prod(capacity) > LARGEST_CAPACITY:
        raise UnknownValueError(located("the size of a new array depends on the data, and has no known bound"))
    for length in lengths:
        if not is_at_most(0, length):
            always_check(as_tensor(length) >= 0, ValueError, "negative dimensions are not allowed")
    return deferred(lengths, capacity, lambda position: as_tensor(start + position[0]) if item is None else item, [])


@implements(np.transpose)
def _transpose(capture: Capture, array: Ragged) -> Ragged:
    base = shared_base(capture, array)
    indices = [
        Index(index.start, index.step, -1 - array.ndim - index.axis) if index.step else index for index in array.indices
    ]
    result = Ragged(array.lengths[::-1], array.capacity[::-1], array.dtype).attach(base, indices)
    result.is_view = True
    return result


# Reductions

#: `fold(lengths, element)` reduces the elements at all positions within these lengths to one.
Fold = Callable[[Sequence[Any], Callable[[Position], Any]], Any]


def _reduce(capture: Capture, fold: Fold, array: Any, axis: Any, keepdims: Any = False) -> Any:
    array, axis = as_ragged(array), capture.plain(axis)
    axes = sorted(natively(normalize_axis_tuple, range(array.ndim) if axis is None else axis, array.ndim))
    kept, read = [other for other in range(array.ndim) if other not in axes], array.reader()

    def element(outer: Position) -> Any:
        def inner(position: Position) -> Any:
            places = dict(zip(kept, outer, strict=True)) | dict(zip(axes, position, strict=True))
            return read([places[each] for each in range(array.ndim)])

        return fold([array.lengths[each] for each in axes], inner)

    reads = [Read(each.base, None) for each in array.reads]
    result = (
        deferred([array.lengths[k] for k in kept], tuple(array.capacity[k] for k in kept), element, reads)
        if kept
        else element(())
    )
    if not capture.truth(keepdims):
        return result
    return capture.call(
        operator.getitem, result, tuple(None if each in axes else slice(None) for each in range(array.ndim))
    )


def _count(lengths: Sequence[Any]) -> Any:
    return as_tensor(functools.reduce(operator.mul, lengths))


def _not_empty(value: Any, lengths: Sequence[Any], least: int = 1) -> Any:
    return checked(value, _count(lengths) >= least, ValueError, "a reduction has too few values")


def _folding(ufunc: np.ufunc, start: Any) -> Fold:
    wide = np.dtype(np.float32) if start.dtype == np.float16 else start.dtype

    def fold(lengths: Sequence[Any], element: Callable[[Position], Any]) -> Any:
        first = as_tensor(start.astype(wide))
        (total,) = for_each(lengths, lambda at, total: [ufunc(total, converted(element(at), wide))], first)
        return converted(total, start.dtype)

    return fold


def _register_reduction(function: Any, ufunc: np.ufunc, identity: Callable[[Any], Any]) -> None:
    @implements(function)
    def reduce(capture: Capture, a: Any, axis: Any = None, *, keepdims: Any = False, **options: Any) -> Any:
        if options.keys() - {"dtype"}:
            return NotImplemented
        dtype = natively(function, np.zeros(1, a.dtype), **capture.plain(options)).dtype
        fold = _folding(ufunc, dtype.type(identity(dtype)))
        if ufunc.identity is not None:
            return _reduce(capture, fold, a, axis, keepdims)
        return _reduce(capture, lambda lengths, element: _not_empty(fold(lengths, element), lengths), a, axis, keepdims)


_register_reduction(np.sum, np.add, lambda _: 0)
_register_reduction(np.prod, np.multiply, lambda _: 1)
_register_reduction(np.any, np.logical_or, lambda _: False)
_register_reduction(np.all, np.logical_and, lambda _: True)
for _function, _ufunc, _identity in ((np.max, np.maximum, lowest), (np.min, np.minimum, highest)):
    _register_reduction(_function, _ufunc, _identity)
    _FUNCTIONS[getattr(np, f"a{_function.__name__}")] = _FUNCTIONS[_function]


def _position_of_best(beats: Any, worst: Callable[[Any], Any], capture: Capture, a: Any, axis: Any = None) -> Any:
    def fold(lengths: Sequence[Any], element: Callable[[Position], Any]) -> Any:
        def step(at: Position, best: Any, place: Any) -> list[Any]:
            wins = apply(beats, item := element(at), best)
            return [np.where(wins, item, best)[()], np.where(wins, as_tensor(at[0]), place)[()]]

        place = for_each(lengths, step, as_tensor(a.dtype.type(worst(a.dtype))), as_tensor(0))[1]
        declare(place, 0, as_tensor(np.maximum(as_tensor(lengths[0]), 1)))
        return _not_empty(place, lengths)

    return _reduce(capture, fold, a, axis) if axis is not None or a.ndim == 1 else NotImplemented


implements(np.argmax)(functools.partial(_position_of_best, EXCEEDS, lowest))
implements(np.argmin)(functools.partial(_position_of_best, UNDERCUTS, highest))


def _mean(lengths: Sequence[Any], element: Callable[[Position], Any], dtype: Any, ddof: int = 0) -> Any:
    total = _not_empty(_folding(np.add, dtype.type(0))(lengths, element), lengths, ddof + 1)
    return total / converted(_count(lengths) - ddof, dtype)


def _squared_size(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _moment(
    order: int, finish: Any, capture: Capture, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False
) -> Any:
    own: Any = a.dtype if a.dtype.kind in "fc" else np.dtype(float)
    dtype: Any = np.result_type(own, np.float32)

    def fold(lengths: Sequence[Any], element: Callable[[Position], Any]) -> Any:
        mean = _mean(lengths, element, dtype)
        if order == 1:
            return converted(mean, own)
        real, lost = np.finfo(dtype).dtype, capture.plain(ddof)
        spread = _mean(lengths, lambda at: _squared_size(converted(element(at), dtype) - mean), real, lost)
        return converted(finish(spread), np.finfo(own).dtype)

    return _reduce(capture, fold, a, axis, keepdims)


implements(np.mean)(functools.partial(_moment, 1, None))
implements(np.var)(functools.partial(_moment, 2, np.positive))
implements(np.std)(functools.partial(_moment, 2, np.sqrt))


@implements(np.count_nonzero)
def _count_nonzero(capture: Capture, a: Any) -> Any:
    total = capture.call(np.sum, elementwise(capture, operator.ne, a, 0))
    return total if isinstance(np.count_nonzero([0]), np.generic) else capture.call(int, total)


@implements(np.linalg.norm)
def _norm(capture: Capture, x: Any, *, axis: Any = None) -> Any:
    floats = x if x.dtype.kind in "fc" else _astype(capture, x, float)
    floats = elementwise(capture, abs, floats) if x.dtype.kind == "c" else floats
    return capture.call(np.sqrt, capture.call(np.sum, elementwise(capture, np.square, floats), axis))


@implements(np.outer)
def _outer(capture: Capture, a: Any, b: Any) -> Any:
    a, b = _operand(capture, a), _operand(capture, b)
    if any(type(x) is not Ragged or x.ndim != 1 for x in (a, b)):
        return NotImplemented
    column, row = a.reader(), b.reader()
    reads = [
        Read(read.base, read.indices and [i._replace(axis=-2) if i.step else i for i in read.indices])
        for read in a.reads
    ]
    return deferred(
        (*a.lengths, *b.lengths),
        (*a.capacity, *b.capacity),
        lambda at: column(at[:1]) * row(at[1:]),
        [*reads, *b.reads],
    )


@implements(operator.matmul, np.matmul, np.dot)
def _matmul(capture: Capture, a: Any, b: Any) -> Any:
    a, b = _operand(capture, a), _operand(capture, b)
    if any(type(x) is not Ragged or x.ndim > 2 for x in (a, b)):
        return NotImplemented
    if a.ndim == b.ndim == 2 and math.prod(a.capacity) * b.capacity[1] > _LARGEST_PRODUCT:
        unsupported("it multiplies large matrices whose shapes change, which NumPy does faster")
    ends = sorted([a.lengths[-1], b.lengths[0]], key=lambda end: not isinstance(end, int))
    if isinstance(ends[1], int) and ends[0] != ends[1]:
        raise RaisedError(ValueError("the shapes of a product are not aligned"))
    check_equal(inner := ends[:1], ends[1:])
    left, right = a.reader(), b.reader()
    fold = _folding(np.add, np.result_type(a.dtype, b.dtype).type(0))

    def element(outer: Position) -> Any:
        return fold(inner, lambda at: left((*outer[: a.ndim - 1], *at)) * right((*at, *outer[a.ndim - 1 :])))

    lengths, reads = (*a.lengths[:-1], *b.lengths[1:]), [Read(read.base, None) for read in (*a.reads, *b.reads)]
    return deferred(lengths, (*a.capacity[:-1], *b.capacity[1:]), element, reads) if lengths else element(())


@implements(np.inner)
def _inner(capture: Capture, a: Any, b: Any) -> Any:
    return _matmul(capture, a, b) if all(getattr(x, "ndim", 0) == 1 for x in (a, b)) else NotImplemented


implements(np.vdot)(lambda capture, a, b: _inner(capture, capture.call(np.conjugate, a), b))
