"""Reads and writes of an array's elements, at indices whose shapes are fixed."""

import enum
import operator
from collections.abc import Hashable
from typing import Any

from fusedflow._frontend.capture.arrays import Method, call_numpy
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.numbers import as_computed, is_scalar
from fusedflow._frontend.capture.step_numbers import fixed_length, is_opened
from fusedflow._frontend.capture.values import (
    Computed,
    Flat,
    Number,
    is_tensor,
    unsupported,
    value_key,
)
from fusedflow._frontend.capture.weak_numbers import storable
from fusedflow._frontend.tracing.bounds import declare
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    Traced,
    identity_copy,
    traced_value,
)
from fusedflow._ir.scalar.expr import INT64


def _index(capture: Capture, array: Tensor, index: Any) -> Any:
    """An index in which the numbers that change are scalars of the trace."""
    parts = [
        capture.plain(x) if isinstance(x, enum.IntEnum) else capture.settled(x)
        for x in (index if type(index) is tuple else [index])
    ]
    is_basic = (
        all(type(part) in (slice, int, Number) or (type(part) is Computed and bool not in part.types) for part in parts)
        and len(parts) <= array.ndim
    )
    for axis, part in enumerate(parts):
        if type(part) is Number and type(part.value) is int and is_basic:
            # Checked in the prologue, the index cannot fail in the kernel, so writes need not wait for it.
            size = array._spec.shape[axis]
            if -size <= part.value < size:
                low = -size if part.value < 0 else 0
                capture.prologue.guard(f"{low} <= {part.symbol} < {size}")
                parts[axis] = identity_copy(capture.inputs.number(part, INT64))
                declare(parts[axis], low, size)
    return tuple(parts) if type(index) is tuple else parts[0]


def with_open_slices(capture: Capture, array: Any, index: Any) -> Any:
    """An index in which the slices that a step number moves have run-time bounds, if this capture opens them."""
    old = index if type(index) is tuple else (index,)
    if type(array) is not Traced or len(old) > array.ndim or not {slice, int, Number}.issuperset(map(type, old)):
        return index
    new = [_opened(capture, x, size) if type(x) is slice else x for x, size in zip(old, array.shape, strict=False)]
    return index if all(map(operator.is_, new, old)) else tuple(new)


def _opened(capture: Capture, part: slice, size: int) -> slice:
    start, stop = bounds = part.start, part.stop
    numbers = [bound for bound in bounds if type(bound) is Number and type(bound.value) is int]
    if part.step is not None or not numbers or abs(numbers[0].value) > size:
        return part
    if len(numbers) == 1:
        # A length that varies makes slower code, and is most often a setting that never changes.
        is_open = numbers[0].labels & capture.heap.history.changing and not capture.tensor_typed
        is_open = is_open and is_opened(capture, numbers[0])
        return slice(*(as_computed(capture, x) if x is numbers[0] else x for x in bounds)) if is_open else part
    if not 0 <= start.value < stop.value <= size or (length := fixed_length(capture, start, stop)) is None:
        return part
    capture.prologue.guard(f"0 <= {start.symbol} <= {size - length}")
    first: Any = identity_copy(capture.inputs.number(start, INT64))
    declare(first, 0, size - length + 1)
    return slice(Computed(first, (int,)), Computed(first + length, (int,)))


def get_item(capture: Capture, array: Any, index: Any) -> Any:
    if type(array) is Flat:
        array = capture.call(Method("flatten"), array.array)
        found = get_item(capture, array, index)
        return found if found._is_scalar else capture.call(Method("copy"), found)
    return call_numpy(capture, operator.getitem, operator.getitem, (array, _index(capture, array, index)), {})


def _index_key(index: Any) -> Hashable | None:
    """A key that is equal only for indices that select the same elements."""
    if type(index) is tuple:
        return None if None in (keys := tuple(map(_index_key, index))) else keys
    tensor = index.tensor if type(index) is Computed else index
    return traced_value(tensor) if type(tensor) is Traced and tensor._is_scalar else value_key(index)


def _is_view_at(capture: Capture, view: Any, array: Any, index: Any) -> bool:
    if id(view) not in capture.recipes or (key := _index_key(index)) is None or view._cell is not array._cell:
        return False
    recipe = capture.recipes[id(view)][1]
    return (
        recipe.is_view
        and recipe.function is operator.getitem
        and recipe.args[0] is array
        and _index_key(recipe.args[1]) == key
    )


def set_item(capture: Capture, array: Any, index: Any, value: Any) -> None:
    if type(array) is Traced and _is_view_at(capture, value, array, index) and array._cell.is_written:
        return  # `x[1:] += y` ends by assigning the view to itself.
    if type(array) is Flat:
        flat = capture.call(Method("flatten"), array.array)
        set_item(capture, flat, index, value if is_scalar(value) else unsupported("it assigns a sequence to .flat"))
        array, index, value = array.array, ..., flat.reshape(array.array.shape)
    if (
        type(value) is Computed
        or (type(value) is Number and type(value.value) is not complex)
        or (is_tensor(value) and value._is_scalar and value.dtype.kind != "c")
    ):
        value = storable(as_computed(capture, value).tensor, array.dtype)
    call_numpy(capture, operator.setitem, operator.setitem, (array, _index(capture, array, index), value), {})
