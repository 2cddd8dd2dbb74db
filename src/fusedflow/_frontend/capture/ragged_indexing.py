"""Indexing with slices whose bounds are computed, and indexing of the ragged arrays that those give."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.sizes import as_int
from fusedflow._frontend.capture.core import Capture, Recipe
from fusedflow._frontend.capture.iterators import as_index
from fusedflow._frontend.capture.numbers import as_computed, is_computed
from fusedflow._frontend.capture.ragged import Index, Ragged, as_ragged, fixed_if_known, real_view
from fusedflow._frontend.capture.ragged_layouts import shared_base
from fusedflow._frontend.capture.sources import is_seen_by_value
from fusedflow._frontend.capture.values import Computed, Number, RaisedError, is_tensor, unsupported
from fusedflow._frontend.numpy.indexing import checked_index, dynamic_view, is_whole_axis
from fusedflow._frontend.numpy.offsets import known_difference
from fusedflow._frontend.ops.indexing import positions
from fusedflow._frontend.tracing.bounds import Integer, interval, is_at_most
from fusedflow._frontend.tracing.tensor import Tensor, Traced, as_tensor


def is_ragged_index(capture: Capture, array: Any, index: Any) -> bool:
    if type(array) is not Traced or not capture.may_branch:
        return type(array) is Ragged
    parts = index if type(index) is tuple else [index]
    slices = [part for part in parts if type(part) is slice and any(map(is_computed, (part.start, part.stop)))]
    if slices and all(_is_window(capture, part) for part in slices) and Ragged not in map(type, parts):
        capture.has_windows = True
        capture.has_visible_windows |= capture.hints.fixes_windows and is_seen_by_value()
        return not capture.hints.fixes_windows
    return bool(slices) or Ragged in map(type, parts)


def _is_window(capture: Capture, part: slice) -> bool:
    """Whether a slice has a fixed length unless it meets an end of the array, as `x[i : i + 3]` has."""
    bounds = [as_computed(capture, bound).tensor for bound in (part.stop, part.start) if is_computed(bound)]
    return part.step is None and len(bounds) == 2 and known_difference(*bounds) is not None


def as_integer(capture: Capture, value: Any) -> Any:
    index = as_index(capture, value)
    return fixed_if_known(as_computed(capture, index).tensor) if type(index) in (Number, Computed) else index


def _greater(a: Any, b: Any) -> Any:
    return a if is_at_most(b, a) else b if is_at_most(a, b) else np.maximum(a, b)


def _lesser(a: Any, b: Any) -> Any:
    return a if is_at_most(a, b) else b if is_at_most(b, a) else np.minimum(a, b)


def _clamped(bound: Any, length: Any, low: int) -> Any:
    """A slice's bound as a position. `low` is -1 if the slice goes backwards, and otherwise 0."""
    if is_at_most(0, bound):
        return _lesser(bound, length + low)
    from_end = _greater(bound + length, low)
    return from_end if is_at_most(bound, -1) else np.where(bound < 0, from_end, _lesser(bound, length + low))[()]


def slice_of(capture: Capture, part: slice, length: Any) -> tuple[Integer, int, Integer]:
    """The start, the step and the length of a slice of an axis."""
    step = 1 if part.step is None else capture.plain(as_index(capture, part.step))
    if not step:
        raise RaisedError(ValueError("slice step cannot be zero"))
    low = -1 if step < 0 else 0
    defaults = (0, length) if step > 0 else (length - 1, -1)
    start, stop = (
        default if bound is None else _clamped(as_integer(capture, bound), length, low)
        for bound, default in zip((part.start, part.stop), defaults, strict=True)
    )
    span = _greater(stop - start if step > 0 else start - stop, 0)
    return start, step, fixed_if_known(span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step))


def spelled_out(index: Any, ndim: int, width: Callable[[Any], int] = lambda _: 1) -> list[Any]:
    """The parts of an index, with slices for the axes that it leaves out. `width` tells how many a part takes."""
    parts = list(index) if type(index) is tuple else [index]
    missing = ndim - sum(width(part) for part in parts if part is not None and part is not ...)
    ellipses = [at for at, part in enumerate(parts) if part is ...]
    if missing < 0 or len(ellipses) > 1:
        raise RaisedError(IndexError("too many indices for the array"))
    at = ellipses[0] if ellipses else len(parts)
    return [*parts[:at], *[slice(None)] * missing, *parts[at + 1 :]]


def has_array_index(index: Any) -> bool:
    return any(map(is_array_index, index if type(index) is tuple else [index]))


def is_array_index(part: Any) -> bool:
    return type(part) is Ragged or (is_tensor(part) and not part._is_scalar)


def _position(capture: Capture, part: Any, length: Integer) -> Integer:
    if capture.type_of(part) in (bool, np.bool_):
        unsupported("it indexes a slice of changing length with a bool")
    index = as_integer(capture, part)
    return (
        index % length
        if isinstance(index, int) and isinstance(length, int) and -length <= index < length
        else checked_index(as_tensor(index), length)
    )


def view(capture: Capture, array: Ragged | Tensor, index: Any) -> Ragged:
    """The view that a basic index selects. It may have no axes."""
    source = as_ragged(array)
    base, parts = shared_base(capture, source), spelled_out(index, source.ndim)
    ndim = sum(part is None or type(part) is slice for part in parts)
    lengths, capacity, moves = list[Integer](), list[int](), dict[int, Index]()
    for part in parts:
        axis = len(moves) - source.ndim
        if part is None:
            lengths, capacity = [*lengths, 1], [*capacity, 1]
        elif type(part) is slice:
            start, step, length = slice_of(capture, part, source.lengths[axis])
            moves[axis] = Index(start, step, len(lengths) - ndim)
            lengths.append(length)
            capacity.append(max(min(interval(length)[1], -(-source.capacity[axis] // abs(step))), 1))
        else:
            moves[axis] = Index(_position(capture, part, source.lengths[axis]))

    def composed(old: Index, size: int) -> Index:
        if not old.step:
            return old
        new = moves[old.axis]
        is_plain = old.step == 1 and isinstance(old.start, int) and not old.start
        start = new.start if is_plain else old.start + new.start * old.step
        if not new.step and not isinstance(source.lengths[old.axis], int):
            # A kernel may go on after a failed check, and an empty slice has no place that is safe.
            start = _greater(_lesser(start, size - 1), 0)
        return Index(start, old.step * new.step, new.axis)

    if not base.size:
        unsupported("it takes a slice of changing length of an empty array")
    result = Ragged(lengths, tuple(capacity), source.dtype).attach(
        base, list(map(composed, source.indices, base.shape))
    )
    result.is_view = True
    return result


def as_tensor_view(array: Ragged) -> Tensor:
    """A view of fixed lengths as an ordinary one, which all of NumPy's functions take."""
    base, moving = array.materialize(), [index for index in array.indices if index.step]
    fixed: list[Any] = []
    indices: dict[int, Tensor] = {}
    for axis, index in enumerate(array.indices):
        count = as_int(array.lengths[index.axis]) if index.step else 0
        if isinstance(index.start, int) and index.step:
            stop = index.start + index.step * count
            fixed.append(slice(index.start, stop if stop >= 0 else None, index.step) if count else slice(0))
        else:
            fixed.append(slice(None))
            indices[axis] = index.at([positions((count,), 0)] * array.ndim) if index.step else as_tensor(index.start)
    found: Any = base[tuple(fixed)] if not all(map(is_whole_axis, fixed)) else base
    found = dynamic_view(found, indices) if indices else found[...]
    if (order := np.argsort([index.axis for index in moving]).tolist()) != sorted(order):
        found = found.transpose(order)
    axes = {index.axis for index in moving}
    new_axes = tuple(slice(None) if axis in axes else None for axis in range(-array.ndim, 0))
    found = found[new_axes] if len(axes) < array.ndim else found
    # A slice may have emptied a new axis.
    return as_tensor(found if found.shape == array.lengths else found[tuple(map(slice, array.lengths))])


def get_item(capture: Capture, array: Ragged | Tensor, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    found = view(capture, array, index)
    if not found.ndim and not any(part is ... for part in parts):
        return found.reader()(())
    if any(not isinstance(length, int) for length in found.lengths):
        return found
    window, starts, moves = as_tensor_view(found), [x.start for x in found.indices], [x[1:] for x in found.indices]
    operands = found.materialize(), tuple(starts), tuple(moves), tuple(found.lengths)
    capture.recipes[id(window)] = window, Recipe(real_view, operands, {}, None, is_view=True)
    if id(array) in capture.tensor_typed:
        capture.tensor_typed[id(window)] = window
    return window
