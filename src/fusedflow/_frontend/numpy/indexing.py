"""`x[index]`, to read and to write: basic indices give views, integer arrays gather, and masks select."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import (
    broadcast_together,
    converted,
    deliver,
    implements,
    path_view,
    required,
    reshaped,
    shaped_like,
    step,
    stretched,
)
from fusedflow._frontend.numpy.fallback import unsupported
from fusedflow._frontend.numpy.offsets import known_difference
from fusedflow._frontend.numpy.selections import Selection, assign_selected, select
from fusedflow._frontend.ops.indexing import CHECKED_INDEX, GATHER, UPDATE, positions
from fusedflow._frontend.ops.regions import region_shape, slice_map
from fusedflow._frontend.ops.rules import SliceBox, filled
from fusedflow._frontend.ops.shaping import RESHAPE, SLICE, TRANSPOSE
from fusedflow._frontend.tracing.cells import Layout, Patch
from fusedflow._frontend.tracing.recording import replay_scope
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, known_values, patched, snapshot, view_of, write
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Shape, is_dense
from fusedflow.errors import DTypeError, OutOfRangeError, TraceError


def _region(shape: Shape, parts: Sequence[Any]) -> tuple[SliceBox, Shape]:
    """What a basic index selects on each axis, and the shape that it gives."""
    with numpy_errors():
        result_shape = shaped_like(shape)[tuple(parts)].shape
    if scope := replay_scope():
        numbers = [n for part in parts if isinstance(part, slice) for n in (part.start, part.stop, part.step) if n]
        scope.largest_slice_bound = max([scope.largest_slice_bound, *(abs(int(number)) for number in numbers)])
    given = [part for part in parts if part is not None]
    given += [slice(None)] * (len(shape) - len(given))
    return tuple(range(size)[part] for size, part in zip(shape, given, strict=True)), result_shape


def _basic_view(x: Tensor, parts: Sequence[Any]) -> Tensor:
    region, shape = _region(x.shape, parts)
    path = [step(SLICE, region=region)] * (region != tuple(map(range, x.shape)))
    path += [step(RESHAPE, shape=shape)] * (shape != region_shape(region))
    has_no_gaps = is_dense(region_shape(region), slice_map(x.shape, region=region)[1])
    return path_view(x, tuple(path), x._layout if has_no_gaps else min(x._layout, Layout.ORDERED))


def checked_index(index: Tensor, size: int) -> Tensor:
    if index.dtype.kind not in "iu" and index.size:
        raise OutOfRangeError(located(f"an array that is used as an index must hold integers, not {index.dtype}"))
    if index.size and not size:
        raise OutOfRangeError(located("an index is out of bounds for an axis of size 0"))
    return apply(CHECKED_INDEX, converted(index, INT64), filled(index.shape, size, INT64), size=size)


def _computed_view(x: Any, axis: int, index: Tensor) -> Tensor:
    """A view at a place that is known only at run time: one position along `axis`, or a run of them."""

    def read(parent: Any) -> Any:
        found: Any = apply(GATHER, np.moveaxis(parent, axis, 0), index)
        return snapshot(np.moveaxis(found, 0, axis) if index.ndim else found)

    def write_back(parent: Any, patch: Patch) -> Patch:
        new: Any = patched(read(parent), patch)
        order = (axis, *(other for other in range(parent.ndim) if other != axis))
        path = (step(TRANSPOSE, axes=order),) * bool(axis)
        return Patch(np.moveaxis(new, axis, 0) if index.ndim else new, UPDATE, path, (index,))

    return view_of(x, read, write_back, Layout.UNKNOWN)


def _is_unknown(value: Any) -> bool:
    return isinstance(value, Selection) or (isinstance(value, Tensor) and known_values(value) is None)


def _window(part: slice, size: int) -> Tensor:
    """The positions in a slice whose start is known only at run time."""
    length = known_difference(part.stop, part.start) if _is_unknown(part.start) and _is_unknown(part.stop) else None
    if length is None or part.step not in (None, 1):
        way_out = "Write it as x[start : start + length], with a fixed length, or use a mask"
        raise TraceError(located(f"the length of this slice depends on the data. {way_out}"))
    start = converted(part.start, INT64)
    is_inside = (start >= 0) & (start <= size - length) | (start >= -size) & (start < -length)
    message = f"a slice of length {length} with a traced start does not fit an axis of size {size}"
    return checked_index(required(start, is_inside, OutOfRangeError, message) + positions((max(length, 0),), 0), size)


def _part(part: Any) -> Any:
    """An int, a slice, None, an ellipsis, or a tensor of ints or bools."""
    if isinstance(part, Selection) or not isinstance(
        part, Tensor | np.ndarray | list | tuple | range | bool | np.bool_
    ):
        return part
    tensor = as_tensor(part)
    return (
        operator.index(tensor) if not tensor.ndim and tensor.dtype.kind in "iu" and not _is_unknown(tensor) else tensor
    )


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == bool


class _Place(NamedTuple):
    """What an index stands for."""

    view: Tensor
    #: Arrays of one shape for the view's first axes. Or one mask that is not known yet, or the integers that it keeps.
    indices: Sequence[Tensor] = ()
    #: Where the axes of the indices stand in the result.
    axis: int = 0
    #: Where the mask's axes start in the view, if there is such a mask.
    masked_axis: int | None = None

    def arranged(self, gathered: Any, inverse: bool = False) -> Any:
        count = self.indices[0].ndim
        moves = range(count), range(self.axis, self.axis + count)
        return np.moveaxis(gathered, *moves[:: -1 if inverse else 1]) if self.axis else gathered


def _locate(x: Tensor, index: Any) -> _Place:
    parts = [_part(part) for part in (index if isinstance(index, tuple) else (index,))]
    widths = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    if sum(widths) > x.ndim or sum(part is ... for part in parts) > 1:
        raise OutOfRangeError(located(f"too many indices, or ellipses, for an array of shape {x.shape}"))
    # NumPy puts the indexed axes first if anything stands between two advanced indices, which integers then are too.
    advanced = [at for at, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))]
    is_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)

    basic: list[Any] = []
    computed: dict[int, Tensor] = {}
    arrays: list[tuple[int, Tensor]] = []
    axis = kept = first = 0  # In `x`, in its basic view, and where the first advanced index is in the result.
    for at, (part, width) in enumerate(zip(parts, widths, strict=True)):
        first = kept if advanced[:1] == [at] else first
        span = x.ndim - sum(widths) if part is ... else width
        entry = [slice(None)] * span if part is ... or isinstance(part, Tensor) else [part]
        if _is_mask(part) and not width:  # It selects from a new axis of length 1.
            part, entry = reshaped(part, (1,)), [None]  # noqa: PLW2901
        elif _is_mask(part) and not isinstance(part, Selection) and part.shape != x.shape[axis : axis + span]:
            raise OutOfRangeError(located(f"a mask of shape {part.shape} does not fit {x.shape} at axis {axis}"))
        if isinstance(part, slice) and any(map(_is_unknown, (part.start, part.stop, part.step))):
            computed[kept], entry = _window(part, x.shape[axis]), [slice(None)]
        elif _is_mask(part) and not _is_unknown(part):
            arrays += enumerate(map(as_tensor, known_values(part).nonzero()), kept)  # type: ignore[union-attr]
        elif isinstance(part, Tensor):
            arrays.append((kept, part))
        basic += entry
        axis, kept = axis + span, kept + sum(item is None or isinstance(item, slice) for item in entry)

    view = _basic_view(x, basic)
    for axis, run in computed.items():
        view = _computed_view(view, axis, run)
    if not any(part.ndim for _, part in arrays):
        for axis, part in reversed(arrays):
            view = _computed_view(view, axis, checked_index(part, view.shape[axis]))
        return _Place(view)
    if any(_is_mask(part) or isinstance(part, Selection) for _, part in arrays):
        if len(arrays) > 1:
            raise TraceError(located(unsupported("a mask together with another array index")))
        return _Place(view, [arrays[0][1]], first * is_adjacent, arrays[0][0])
    axes = [axis for axis, _ in arrays]
    try:
        indices = broadcast_together([checked_index(part, view.shape[axis]) for axis, part in arrays])
    except ValueError as error:
        raise OutOfRangeError(f"the indices' {error}") from None
    return _Place(np.moveaxis(view, axes, range(len(axes))), indices, first * is_adjacent)  # type: ignore[type-var]


@implements(operator.getitem)
def getitem(x: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if isinstance(x, Selection):
        return x._indexed(parts)
    place = _locate(as_tensor(x), index)
    view = place.view
    if place.masked_axis is not None:
        return select(view, place.indices[0], place.masked_axis, place.axis)
    if place.indices:
        return snapshot(place.arranged(apply(GATHER, view, *place.indices)), Layout.UNKNOWN if view.ndim > 1 else None)
    if any(isinstance(part, Tensor | np.ndarray) and not getattr(part, "_is_scalar", False) for part in parts):
        view = snapshot(view)  # Unlike an integer, a 0-d array is an advanced index.
    if view.ndim or any(part is ... for part in parts):
        view._is_scalar = False
        return view
    element = snapshot(view)
    element._is_scalar = True
    return element


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    extra = value.ndim - len(shape)
    if extra > 0 and set(value.shape[:extra]) == {1}:
        value = reshaped(value, value.shape[extra:])
    return stretched(value, shape)


def modify(x: Any, edit: Callable[[Tensor], None]) -> None:
    """Applies `edit`, which writes to a tensor, to an array or a variable of the user's."""
    if not isinstance(x, Tensor):
        if not isinstance(x, np.ndarray):
            raise DTypeError(located(f"only an array can be written to, not {type(x).__name__}"))
        edit(edited := snapshot(as_tensor(x)))
        deliver(edited, x)
    elif (read := as_tensor(x)) is x:
        edit(x)
    else:
        edit(edited := snapshot(read))
        x._write(edited)


def write_at(x: Tensor, index: Any, value: Any, op: Op = UPDATE) -> None:
    if x._is_scalar:
        raise DTypeError(located("a scalar cannot be written to"))
    place = _locate(x, index)
    view, indices = place.view, place.indices
    if place.masked_axis is not None:
        if op is not UPDATE:
            raise TraceError(located("ufunc.at does not take a mask that depends on the data. Use x[mask] += values"))
        assign_selected(view, indices[0], place.masked_axis, place.axis, value)
    elif indices:
        shape = place.arranged(shaped_like(indices[0].shape + view.shape[len(indices) :])).shape
        new = place.arranged(_fitted(converted(value, x.dtype), shape), inverse=True)
        write(view, Patch(new, op, (), tuple(indices)))
    else:
        write(view, Patch(_fitted(converted(value, x.dtype), view.shape), None if op is UPDATE else op))


@implements(operator.setitem)
def setitem(x: Any, index: Any, value: Any) -> None:
    modify(x, lambda target: write_at(target, index, value))
