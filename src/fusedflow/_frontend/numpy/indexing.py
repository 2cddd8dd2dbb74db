"""`x[index]` and `x[index] = value`. Basic indices give views, integer arrays gather, and masks give selections."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.sizes import example
from fusedflow._base.spans import selected
from fusedflow._frontend.numpy.common import (
    broadcast_together,
    broadcasted,
    converted,
    dummy_array,
    implements,
    path_step,
    path_view,
    rearranged,
    reshaped,
    with_check,
    write_out,
)
from fusedflow._frontend.numpy.fallback import unsupported
from fusedflow._frontend.numpy.offsets import known_difference
from fusedflow._frontend.numpy.selections import Selection, SelectionError, assign_selected, select
from fusedflow._frontend.ops.indexing import CHECKED_INDEX, GATHER, UPDATE, positions, read_at
from fusedflow._frontend.ops.regions import region_shape, slice_map, whole
from fusedflow._frontend.ops.rules import SliceBox, filled
from fusedflow._frontend.ops.shaping import BATCH_ATTRS, RESHAPE, SLICE, TRANSPOSE
from fusedflow._frontend.tracing.bounds import is_at_most
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.recording import replay_scope
from fusedflow._frontend.tracing.tensor import (
    Patch,
    Tensor,
    apply,
    as_tensor,
    known_values,
    patched,
    snapshot,
    view_of,
    write_patch,
)
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Shape, is_dense
from fusedflow.errors import DTypeError, OutOfRangeError, TraceError


def _region(shape: Shape, parts: Sequence[Any]) -> tuple[SliceBox, Shape]:
    """Returns the region that a basic index selects, and the shape of the result."""
    with numpy_errors():
        dummy_array(tuple(map(example, shape)))[tuple(map(_example_of, parts))]
    if scope := replay_scope():
        numbers = [n for part in parts if isinstance(part, slice) for n in (part.start, part.stop, part.step) if n]
        scope.largest_slice_bound = max([scope.largest_slice_bound, *(abs(int(number)) for number in numbers)])
    given = [part for part in parts if part is not None]
    given += [slice(None)] * (len(shape) - len(given))
    region = tuple(selected(size, part) for size, part in zip(shape, given, strict=True))
    kept = iter(region_shape(region))
    return region, (
        *(1 if part is None else next(kept) for part in parts if part is None or type(part) is slice),
        *kept,
    )


def _example_of(part: Any) -> Any:
    return slice(*map(example, (part.start, part.stop, part.step))) if type(part) is slice else example(part)


def _basic_view(x: Tensor, parts: Sequence[Any]) -> Tensor:
    region, shape = _region(x.shape, parts)
    path = []
    if region != whole(x.shape):
        path.append(path_step(SLICE, region=region))
    if shape != region_shape(region):
        path.append(path_step(RESHAPE, shape=shape))
    has_no_gaps = is_dense(region_shape(region), slice_map(x.shape, region=region)[1])
    return path_view(x, tuple(path), x._layout if has_no_gaps else min(x._layout, Contiguity.ORDERED))


def checked_index(index: Any, size: Any) -> Tensor:
    """An index that counts from the start. It is checked against `size`, unless it is known to be in range."""
    if index.dtype.kind not in "iu" and index.size:
        raise OutOfRangeError(located(f"an array that is used as an index must hold integers, not {index.dtype}"))
    if index.size and isinstance(size, int) and not size:
        raise OutOfRangeError(located("an index is out of bounds for an axis of size 0"))
    index, is_analyzed = converted(index, INT64), not index.ndim and current_trace() is not None
    wraps = not (is_analyzed and is_at_most(0, index))
    if is_analyzed and is_at_most(index, size, 1) and (not wraps or is_at_most(-size, index)):
        return np.where(index < 0, index + size, index)[()] if wraps else index  # type: ignore[no-any-return]
    length = filled(index.shape, size, INT64) if isinstance(size, int) else broadcasted(size, index.shape)
    return apply(CHECKED_INDEX, index, length, size=size if isinstance(size, int) else None, wraps=wraps)


def dynamic_view(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """A writable view with a run-time position, or a vector of them, on some axes. They must be in range."""
    axes = sorted(indices)
    order = (*axes, *(axis for axis in range(x.ndim) if axis not in indices))
    path = (path_step(TRANSPOSE, axes=order),) if order != tuple(range(x.ndim)) else ()
    vectors = [axis for axis in axes if indices[axis].ndim]
    outer = [
        indices[a][(slice(None), *[None] * (len(vectors) - 1 - vectors.index(a)))] if a in vectors[:-1] else indices[a]
        for a in axes
    ]
    places = tuple(broadcast_together(outer))
    moves = (
        range(len(vectors)),
        [axis - sum(other < axis and other not in vectors for other in axes) for axis in vectors],
    )

    def read(parent: Any) -> Any:
        found: Any = read_at(parent, path, places)
        return snapshot(np.moveaxis(found, *moves) if vectors else found)

    def write_back(parent: Any, patch: Patch) -> Patch:
        is_scalar = not vectors and not any(index.ndim for index in patch.indices)
        if patch.op and is_scalar and not (path and any(op is RESHAPE for op, _ in patch.path)):
            # A write to a part of the view is one update of just those elements.
            steps = patch.path
            for axis in reversed(axes):
                steps = tuple(path_step(op, **BATCH_ATTRS[op](x.shape[axis], **dict(attrs))) for op, attrs in steps)
            return Patch(patch.new, patch.op, path + steps, places + patch.indices)
        new: Any = patched(read(parent), patch)
        return Patch(np.moveaxis(new, *moves[::-1]) if vectors else new, UPDATE, path, places)

    is_row = not vectors and not path
    return view_of(x, read, write_back, x._layout if is_row else min(x._layout, Contiguity.ORDERED))


def is_whole_axis(part: Any) -> bool:
    return type(part) is slice and part.start is part.stop is part.step is None


def _is_unknown(value: Any) -> bool:
    return isinstance(value, Selection) or (isinstance(value, Tensor) and known_values(value) is None)


def _window(part: slice, size: int) -> Tensor:
    """The bounds-checked positions of a slice that has a run-time start and a static length."""
    length = known_difference(part.stop, part.start) if _is_unknown(part.start) and _is_unknown(part.stop) else None
    if length is None or part.step not in (None, 1):
        advice = "Write it as x[start : start + length], with a fixed length, or use a mask"
        raise TraceError(located(f"the length of this slice depends on the data. {advice}"))
    start = converted(part.start, INT64)
    is_inside = (start >= 0) & (start <= size - length) | (start >= -size) & (start < -length)
    message = f"a slice of length {length} with a traced start does not fit an axis of size {size}"
    return checked_index(with_check(start, is_inside, OutOfRangeError, message) + positions((max(length, 0),), 0), size)


def _part(part: Any) -> Any:
    """Normalizes one component of an index to an int, a slice, None, an ellipsis, or a tensor of ints or bools."""
    if isinstance(part, Selection) or not isinstance(
        part, Tensor | np.ndarray | list | tuple | range | bool | np.bool_
    ):
        return part
    tensor = as_tensor(part)
    return (
        operator.index(tensor) if not tensor.ndim and tensor.dtype.kind in "iu" and not _is_unknown(tensor) else tensor
    )


def _is_position(part: Tensor) -> bool:
    return not isinstance(part, Selection) and not part.ndim


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == bool


class _ResolvedIndex(NamedTuple):
    """A resolved index: the view that its basic components select, and the advanced indices into that view."""

    view: Tensor
    #: Index arrays of one shape for the view's leading axes, or else a single traced mask or integer `Selection`.
    indices: Sequence[Tensor] = ()
    #: The position of the index arrays' axes in the result.
    axis: int = 0
    #: The first axis of the view that the traced mask or `Selection` covers, if there is one.
    masked_axis: int | None = None

    def arranged(self, gathered: Any, inverse: bool = False) -> Any:
        """Moves the index arrays' axes from the front to their position in the result, or back again."""
        count = self.indices[0].ndim
        moves = range(count), range(self.axis, self.axis + count)
        return np.moveaxis(gathered, *moves[:: -1 if inverse else 1]) if self.axis else gathered


def _resolve_index(x: Tensor, index: Any) -> _ResolvedIndex:
    parts = [_part(part) for part in (index if isinstance(index, tuple) else (index,))]
    widths = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    if sum(widths) > x.ndim or sum(part is ... for part in parts) > 1:
        raise OutOfRangeError(located(f"too many indices, or ellipses, for an array of shape {x.shape}"))
    # NumPy puts the indexed axes first unless the advanced indices are adjacent. Integers count as advanced here.
    advanced = [at for at, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))]
    is_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)

    basic: list[Any] = []
    computed: dict[int, Tensor] = {}
    arrays: list[tuple[int, Tensor]] = []
    # The current axis of `x`, the current axis of its basic view, and the result axis of the first advanced index.
    axis = kept = first = 0
    for at, (part, width) in enumerate(zip(parts, widths, strict=True)):
        first = kept if advanced[:1] == [at] else first
        span = x.ndim - sum(widths) if part is ... else width
        entry = [slice(None)] * span if part is ... or isinstance(part, Tensor) else [part]
        if _is_mask(part) and not width:  # A 0-d mask selects from a new axis of length 1.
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

    view = _basic_view(x, basic) if not all(map(is_whole_axis, basic)) or not (arrays or computed) else x
    if not any(part.ndim for _, part in arrays):
        computed |= {axis: checked_index(part, view.shape[axis]) for axis, part in arrays}
        return _ResolvedIndex(dynamic_view(view, computed) if computed else view)
    if any(_is_mask(part) or isinstance(part, Selection) for _, part in arrays):
        scalars = {axis: checked_index(part, view.shape[axis]) for axis, part in arrays if _is_position(part)}
        (axis, mask), *others = (pair for pair in arrays if pair[0] not in scalars)
        if others:
            raise SelectionError(located(unsupported("a mask together with another array index")))
        view = dynamic_view(view, computed | scalars) if computed or scalars else view
        return _ResolvedIndex(view, [mask], first if is_adjacent else 0, axis - sum(at < axis for at in scalars))
    view = dynamic_view(view, computed) if computed else view
    axes = [axis for axis, _ in arrays]
    try:
        indices = broadcast_together([checked_index(part, view.shape[axis]) for axis, part in arrays])
    except ValueError as error:
        raise OutOfRangeError(f"the indices' {error}") from None
    return _ResolvedIndex(np.moveaxis(view, axes, range(len(axes))), indices, first if is_adjacent else 0)  # type: ignore[type-var]


@implements(operator.getitem)
def getitem(x: Any, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if isinstance(x, Selection):
        return x._indexed(parts)
    place = _resolve_index(as_tensor(x), index)
    view = place.view
    if place.masked_axis is not None:
        return select(view, place.indices[0], place.masked_axis, place.axis)
    if place.indices:
        return snapshot(
            place.arranged(apply(GATHER, view, *place.indices)), Contiguity.UNKNOWN if view.ndim > 1 else None
        )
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
    return broadcasted(value, shape)


def modify(x: Any, edit: Callable[[Tensor], None]) -> None:
    """Applies `edit`, which writes to a tensor in place, to a tensor, a variable or a plain array."""
    if not isinstance(x, Tensor):
        if not isinstance(x, np.ndarray):
            raise DTypeError(located(f"only an array can be written to, not {type(x).__name__}"))
        edit(edited := snapshot(as_tensor(x)))
        write_out(edited, x)
    elif (read := as_tensor(x)) is x:
        edit(x)
    else:
        edit(edited := snapshot(read))
        x._write(edited)


def to_store(value: Any, target: Tensor, op: Op) -> Tensor:
    """A value as an operand of a scatter. One of `ufunc.at` has been given its dtype already."""
    return converted(value, target.dtype) if op is UPDATE else as_tensor(value)


def write_at(x: Tensor, index: Any, value: Any, op: Op = UPDATE) -> None:
    if x._is_scalar:
        raise DTypeError(located("a scalar cannot be written to"))
    place = _resolve_index(x, index)
    view, indices = place.view, place.indices
    if place.masked_axis is not None:
        if op is not UPDATE:
            raise SelectionError(located("the data decides how many places ufunc.at has. Use x[mask] += values"))
        assign_selected(view, indices[0], place.masked_axis, place.axis, value)
    elif indices:
        shape = rearranged(place.arranged, indices[0].shape + view.shape[len(indices) :])
        new = place.arranged(_fitted(to_store(value, x, op), shape), inverse=True)
        write_patch(view, Patch(new, op, (), tuple(indices)))
    else:
        write_patch(view, Patch(_fitted(to_store(value, x, op), view.shape), None if op is UPDATE else op))


@implements(operator.setitem)
def setitem(x: Any, index: Any, value: Any) -> None:
    modify(x, lambda target: write_at(target, index, value))
