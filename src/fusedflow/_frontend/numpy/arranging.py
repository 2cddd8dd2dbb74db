"""Functions that move, repeat, split and join elements."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.numpy.common import (
    as_axes,
    as_operand,
    as_shape,
    broadcasted,
    converted,
    dummy_array,
    implements,
    reshaped,
    result_dtype,
)
from fusedflow._frontend.numpy.indexing import checked_index
from fusedflow._frontend.numpy.taking import along, flattened
from fusedflow._frontend.ops.indexing import GATHER, WINDOW, positions
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    apply,
    as_tensor,
    check_no_derivative,
    known_values,
    snapshot,
    view_of,
)
from fusedflow._ir.structural import IOTA
from fusedflow.errors import DTypeError, InvalidArgumentError, NotSupportedError, ShapeError


def fixed(value: Any, subject: str) -> Any:
    """Returns the concrete value of an argument that determines a shape."""
    if not isinstance(value, Tensor):
        return value
    check_no_derivative(value, subject)
    return value._values(subject, "Pass it as a Python int, or close over it")


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    m = as_tensor(m)
    axes = range(m.ndim) if axis is None else as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_tensor(a)
    if axis is None:
        return roll(reshaped(a, (a.size,)), shift, 0).reshape(a.shape)
    shifts, axes = ([*item] if np.ndim(item) else [item] for item in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(located(f"{len(shifts)} shifts do not fit {len(axes)} axes"))
    for by, given in zip(shifts * len(axes) if len(shifts) == 1 else shifts, itertools.cycle(axes)):
        (at,) = as_axes(given, a.ndim)
        size = max(a.shape[at], 1)
        if isinstance(by, Tensor):
            a = along(a, at, (apply(IOTA, size=a.shape[at]) - by.astype(np.int64) % size) % size)
        elif cut := -int(by) % size:
            a = np.concatenate([along(a, at, np.s_[cut:]), along(a, at, np.s_[:cut])], at)
    return a.copy("K")


def _repeated(a: Tensor, single: Sequence[int], many: Sequence[int], shape: Sequence[int]) -> Any:
    """Repeats elements by reshaping to `single`, broadcasting to `many` and reshaping to `shape`."""
    with numpy_errors():
        as_shape(tuple(many))
    return snapshot(reshaped(broadcasted(reshaped(a, tuple(single)), tuple(many)), tuple(shape)), Contiguity.DENSE)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:  # noqa: N803
    a, counts = as_tensor(A), np.atleast_1d(fixed(reps, "the count of a tile")).tolist()
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, (1,) * (len(counts) - a.ndim) + a.shape, strict=True))
    single = [size for _, length in pairs for size in (1, length)]
    return _repeated(a, single, list(itertools.chain(*pairs)), list(itertools.starmap(operator.mul, pairs)))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (a, axis), repeats = flattened(a, axis), fixed(repeats, "the length of a repeat")
    with numpy_errors():
        np.repeat([], repeats if np.size(repeats) == 1 else 0)
        if np.size(repeats) != 1:
            return along(a, axis, np.repeat(np.arange(a.shape[axis]), repeats))
    count, (*before, length), after = int(np.ravel(repeats)[0]), a.shape[: axis + 1], a.shape[axis + 1 :]
    return _repeated(
        a, (*before, length, 1, *after), (*before, length, count, *after), (*before, length * count, *after)
    )


def _splitting(numpy_function: Any) -> Any:
    @implements(numpy_function)
    def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        a = as_tensor(ary)
        (axis,) = as_axes(axis, a.ndim)
        with numpy_errors():
            runs = numpy_function(np.arange(a.shape[axis]), fixed(indices_or_sections, "the sizes of a split"))
        return [along(a, axis, slice(run[0], run[-1] + 1) if run.size else slice(0)) for run in runs]

    return split


split, _ = map(_splitting, (np.split, np.array_split))
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(np.ndim(ary) > 1)))
implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, -max(np.ndim(ary), 2)))


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Any:
    pieces = [np.atleast_1d(as_tensor(item)) for item in tup]
    return np.concatenate(pieces, int(pieces[0].ndim > 1), **options)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> Any:
    return np.concatenate([np.atleast_2d(as_tensor(item)) for item in tup], **options)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_3d(as_tensor(item)) for item in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return np.concatenate([x if x.ndim > 1 else reshaped(x, (x.size, 1)) for x in map(as_tensor, tup)], 1)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        if type(item) is tuple:
            raise DTypeError(located("block takes nested lists, not tuples"))
        if len(depths := set(map(depth, item)) if type(item) is list else {-1}) != 1:
            raise ShapeError(located("the lists of a block must be nested to one depth, and none may be empty"))
        return depths.pop() + 1

    levels = depth(arrays)
    ndim = max(levels, *(as_tensor(leaf).ndim for leaf in leaves_of(arrays)))

    def joined(item: Any, axis: int) -> Any:
        if axis:
            return np.concatenate([joined(part, axis + 1) for part in item], axis)
        return (leaf := as_tensor(item)).reshape((1,) * (ndim - leaf.ndim) + leaf.shape)

    return joined(arrays, -levels).copy()


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    a, axis = flattened(arr, axis)
    length, places = a.shape[axis], obj if isinstance(obj, slice) else as_tensor(obj)
    if isinstance(places, slice) or (known := known_values(places)) is not None:
        with numpy_errors():
            given: Any = places if isinstance(places, slice) else known if places.size else []
            kept = np.delete(np.arange(length), given)
        return np.take(a, kept, axis)
    if places.dtype == bool and places.shape != (length,):
        raise ShapeError(located(f"a mask of shape {places.shape} does not fit an axis of size {length}"))
    if places.size == 1 and places.dtype != bool:
        gone = checked_index(places.reshape(()), length)
        is_before = (apply(IOTA, size=length - 1) < gone).reshape(-1, *[1] * (a.ndim - 1 - axis))
        return np.where(is_before, along(a, axis, np.s_[:-1]), along(a, axis, np.s_[1:]))
    (keeps := snapshot(filled((length,), True, bool)))[places] = False
    return along(a, axis, keeps)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Any:
    x, window_shape = as_tensor(x), fixed(window_shape, "the shape of a window")
    if writeable:
        raise NotSupportedError(located("windows that can be written to are not supported on traced arrays"))
    with numpy_errors():
        enough = int(np.abs(window_shape).sum()) + 1  # The size of a longer axis need not be pinned.
        model = dummy_array(tuple(min(size, enough) for size in x.shape))
        np.lib.stride_tricks.sliding_window_view(model, window_shape, axis)
    axes = range(x.ndim) if axis is None else [each % x.ndim for each in np.ravel(axis).tolist()]

    def read(found: Any) -> Any:
        for each, width in zip(axes, np.ravel(window_shape).tolist(), strict=True):
            shape = (found.shape[each] - width + 1, width)
            found = np.moveaxis(
                apply(WINDOW, np.moveaxis(found, each, -1), offset=0, shape=shape, strides=(1, 1)), -2, each
            )  # type: ignore[type-var]
        return snapshot(found)

    return view_of(x, read, None, Contiguity.UNKNOWN)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([as_tensor(arr), as_tensor(values)], axis)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(located(f"indexing is 'xy' or 'ij', not {indexing!r}"))
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = zip(map(as_tensor, xi), axes, strict=True)
    grids = [x.reshape([x.size if other == axis else 1 for other in range(len(xi))]) for x, axis in lines]
    return tuple(grid.copy() if copy else grid for grid in (grids if sparse else np.broadcast_arrays(*grids)))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if (count := operator.index(num)) < 0:
        raise InvalidArgumentError(located("the number of samples cannot be negative"))
    working = result_dtype([as_operand(start), as_operand(stop), 1.0])
    first, last = np.broadcast_arrays(converted(start, working), converted(stop, working))
    steps, places = count - endpoint, apply(IOTA, size=count).reshape(count, *[1] * first.ndim)
    spacing = (last - first) / max(steps, 1)
    samples = places.astype(working) * spacing + first
    samples = np.moveaxis(np.where(places == steps, last, samples) if endpoint and count > 1 else samples, 0, axis)
    if dtype is not None:
        samples = (np.floor(samples) if np.issubdtype(dtype, np.integer) else samples).astype(dtype)
    return (samples, spacing if steps > 0 else np.nan) if retstep else samples


def _beyond_diagonal(shape: tuple[int, ...]) -> Any:
    """Each element's column index minus its row index."""
    square = (shape * 2)[-2:]
    return positions(square, 1) - positions(square, 0)


@implements(np.triu)
def triu(m: Any, k: int = 0) -> Any:
    m = as_tensor(m)
    return np.where(_beyond_diagonal(m.shape) >= k, m, m.dtype.type(0))


@implements(np.tril)
def tril(m: Any, k: int = 0) -> Any:
    m = as_tensor(m)
    return np.where(_beyond_diagonal(m.shape) <= k, m, m.dtype.type(0))


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = as_tensor(a)
    axes, row, column = as_axes((axis1, axis2), a.ndim), max(-offset, 0), max(offset, 0)
    length = max(min(a.shape[axes[0]] - row, a.shape[axes[1]] - column), 0)

    def read(x: Any) -> Any:
        places = apply(IOTA, size=length)
        found: Any = apply(GATHER, np.moveaxis(x, axes, (0, 1)), places + row, places + column)
        return snapshot(np.moveaxis(found, 0, -1))

    return view_of(a, read, None, Contiguity.UNKNOWN)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


implements(np.linalg.diagonal)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    v = as_tensor(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(located(f"diag takes a vector or a matrix, not shape {v.shape}"))
    by_column = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(_beyond_diagonal(by_column.shape) == k, by_column, v.dtype.type(0))


def _from_shape_alone(function: Any) -> None:
    implements(function)(lambda arr, *args, **options: function(dummy_array(np.shape(arr)), *args, **options))


for _function in (np.triu_indices_from, np.tril_indices_from, np.diag_indices_from):
    _from_shape_alone(_function)
