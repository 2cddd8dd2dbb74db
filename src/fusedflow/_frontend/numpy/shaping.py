"""Transposes, reshapes, broadcasts and joins."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.sizes import Size, example
from fusedflow._frontend.numpy.common import (
    as_axes,
    as_dtype,
    as_operand,
    as_shape,
    broadcasted,
    check_cast,
    common_shape,
    converted,
    dummy_array,
    implements,
    path_step,
    path_view,
    rearranged,
    reshaped,
    result_dtype,
    weak_type,
    write_out,
)
from fusedflow._frontend.ops.shaping import RESHAPE, TRANSPOSE, concatenated
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, possible_view_of, snapshot, view_of
from fusedflow._ir.spec import Shape
from fusedflow.errors import InvalidArgumentError, ShapeError


@implements(np.shape)
def shape(a: Any) -> Shape:
    return as_tensor(a).shape


@implements(np.ndim)
def ndim(a: Any) -> int:
    return as_tensor(a).ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> int:
    with numpy_errors():
        return np.size(dummy_array(shape(a)), axis)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> Any:
    def stand_in(item: Any) -> Any:
        return item if not isinstance(item, Tensor) else 0.0 if weak_type(item) else item.dtype

    return np.result_type(*map(stand_in, arrays_and_dtypes))


@implements(np.can_cast)
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return bool(np.can_cast(result_type(from_), to, casting))


@implements(np.iscomplexobj)
def iscomplexobj(x: Any) -> bool:
    return as_tensor(x).dtype.kind == "c"


@implements(np.isrealobj)
def isrealobj(x: Any) -> bool:
    return not iscomplexobj(x)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tensor:
    a = as_tensor(a)
    order = tuple(reversed(range(a.ndim))) if axes is None else as_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ShapeError(located(f"axes {axes} do not match an array of shape {a.shape}"))
    moved = [axis for axis in order if a.shape[axis] != 1]
    path = (path_step(TRANSPOSE, axes=order),) if list(order) != sorted(order) else ()
    return path_view(a, path, a._layout if moved == sorted(moved) else Contiguity.UNKNOWN)


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    order = list(range(ndim(a)))
    (first,), (second,) = as_axes(axis1, len(order)), as_axes(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Tensor:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    with numpy_errors():
        # Axis i of the empty array has length i, so its shape after the move is the permutation.
        return transpose(a, np.moveaxis(np.empty(range(ndim(a))), source, destination).shape)


def _reshape_view(a: Tensor, new_shape: Shape) -> Tensor:
    only_ones_change = [size for size in a.shape if size != 1] == [size for size in new_shape if size != 1]
    if not only_ones_change and a._layout is not Contiguity.DENSE:
        return _reshape_possible_view(a, new_shape)
    return path_view(a, (path_step(RESHAPE, shape=new_shape),) if new_shape != a.shape else (), a._layout)


def _reshape_possible_view(a: Tensor, new_shape: Shape) -> Tensor:
    return possible_view_of(a, snapshot(reshaped(a, new_shape), a._layout))


def _is_fortran(order: str | None) -> bool:
    if order not in ("C", "F", None):
        raise InvalidArgumentError(located(f"order={order!r} depends on the memory layout. Use 'C' or 'F'"))
    return order == "F"


def _resolved(shape: Any, old: Shape) -> Shape:
    """Checks the shape for a reshape, and fills in its -1. Symbolic sizes stay so."""
    sizes = tuple(shape) if type(shape) in (tuple, list) else (shape,)
    if Size in map(type, (*sizes, *old)) and all(type(example(n)) is int and (n > 0 or n == -1) for n in sizes):
        new = tuple(math.prod(old) // -math.prod(sizes) if size == -1 else size for size in sizes)
        if sizes.count(-1) <= 1 and math.prod(new) == math.prod(old):
            return new
    return dummy_array(old).reshape(shape).shape  # type: ignore[no-any-return]


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Tensor:
    a = as_tensor(a)
    try:
        new_shape = _resolved(shape, a.shape)
    except ValueError:
        raise ShapeError(located(f"an array of shape {a.shape} cannot be reshaped to {shape}")) from None
    if _is_fortran(order):
        return transpose(reshape(transpose(a), new_shape[::-1], copy=copy))
    return _reshape_view(snapshot(a, Contiguity.DENSE) if copy else a, new_shape)


@implements(np.ravel)
def ravel(a: Any, order: str | None = "C") -> Tensor:
    a = transpose(a) if _is_fortran(order) else as_tensor(a)
    # Unlike reshape, ravel copies even a vector if it is not contiguous.
    return (_reshape_view if a._layout is Contiguity.DENSE else _reshape_possible_view)(a, (a.size,))


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tensor:
    a = as_tensor(a)
    with numpy_errors():
        return _reshape_view(a, rearranged(lambda x: np.squeeze(x, axis), a.shape))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tensor:
    a = as_tensor(a)
    with numpy_errors():
        return _reshape_view(a, rearranged(lambda x: np.expand_dims(x, axis), a.shape))


def _at_least(numpy_function: Any) -> None:
    @implements(numpy_function)
    def function(*arys: Any) -> Any:
        results = [_reshape_view(a, rearranged(numpy_function, a.shape)) for a in map(as_tensor, arys)]
        return results[0] if len(results) == 1 else tuple(results)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    array = as_tensor(array)
    with numpy_errors():
        target = as_shape(shape)
    layout = array._layout if target == array.shape else min(array._layout, Contiguity.ORDERED)
    return view_of(array, lambda parent: snapshot(broadcasted(parent, target)), None, layout)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    tensors = [as_tensor(item) for item in args]
    target = common_shape([tensor.shape for tensor in tensors])
    return tuple(tensor if tensor.shape == target else broadcast_to(tensor, target) for tensor in tensors)


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Any], /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    operands = [as_operand(item) for item in arrays]
    if not operands:
        raise InvalidArgumentError(located("need at least one array to concatenate"))
    dtype = result_dtype(operands) if dtype is None else as_dtype(dtype)
    for operand in operands:
        check_cast(result_dtype([operand]), dtype, casting)
    pieces = [converted(operand, dtype) for operand in operands]
    if axis is None:
        pieces, axis = [reshaped(piece, (piece.size,)) for piece in pieces], 0
    if not all(piece.ndim for piece in pieces):
        raise ShapeError(located("0-d arrays cannot be concatenated. Use np.stack"))
    (axis,) = as_axes(operator.index(axis), pieces[0].ndim)
    for piece in pieces:
        if piece.ndim != pieces[0].ndim or _without(piece.shape, axis) != _without(pieces[0].shape, axis):
            raise ShapeError(located(f"shapes {pieces[0].shape} and {piece.shape} do not join along axis {axis}"))
    return write_out(concatenated(pieces, axis), out, casting)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


@implements(np.stack)
def stack(
    arrays: Sequence[Any], axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    pieces = [as_tensor(item) for item in arrays]
    if len(shapes := dict.fromkeys(piece.shape for piece in pieces)) > 1:
        raise ShapeError(located(f"shapes {' and '.join(map(str, shapes))} differ, so they cannot be stacked"))
    return concatenate([expand_dims(piece, axis) for piece in pieces], axis, out, dtype=dtype, casting=casting)


@implements(np.unstack)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0))
