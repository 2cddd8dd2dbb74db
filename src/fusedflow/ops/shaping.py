"""Ops that move elements and compute nothing."""

from typing import TypeAlias

import numpy as np

from fusedflow.ir.op import Concatenation, Op, View
from fusedflow.ir.spec import Array, Shape, Spec, dense_strides

#: For each axis, the one position that is taken, or the range that is kept.
Region: TypeAlias = tuple[int | range, ...]


def region_shape(region: Region) -> Shape:
    return tuple(len(part) for part in region if isinstance(part, range))


def _index(region: Region) -> tuple[int | slice, ...]:
    def as_slice(part: range) -> slice:
        return slice(part.start, part.stop if part.stop >= 0 else None, part.step) if part else slice(0)

    return tuple(as_slice(part) if isinstance(part, range) else part for part in region)


def slice_map(operand: Shape, /, *, region: Region) -> tuple[int, Shape]:
    axes = list(zip(region, dense_strides(operand), strict=True))
    offset = sum((part.start if isinstance(part, range) else part) * stride for part, stride in axes)
    return offset, tuple(part.step * stride for part, stride in axes if isinstance(part, range))


def _transpose_map(operand: Shape, /, *, axes: Shape) -> tuple[int, Shape]:
    strides = dense_strides(operand)
    return 0, tuple(strides[axis] for axis in axes)


def _update(x: Array, new: Array, *, region: Region) -> Array:
    result = x.copy()
    result[_index(region)] = new
    return result


def _concatenated(*pieces: Spec, axis: int) -> Spec:
    shape, dtype = pieces[0]
    return Spec((*shape[:axis], sum(piece.shape[axis] for piece in pieces), *shape[axis + 1 :]), dtype)


SLICE = Op(
    "slice",
    lambda x, *, region: x[_index(region)],
    lambda x, *, region: Spec(region_shape(region), x.dtype),
    View(slice_map),
)
TRANSPOSE = Op(
    "transpose",
    np.transpose,
    lambda x, *, axes: Spec(tuple(x.shape[axis] for axis in axes), x.dtype),
    View(_transpose_map),
)
RESHAPE = Op(
    "reshape",
    lambda x, *, shape: x.reshape(shape),
    lambda x, *, shape: Spec(shape, x.dtype),
    View(lambda _, /, *, shape: (0, dense_strides(shape))),
)
CONCATENATE = Op("concatenate", lambda *pieces, axis: np.concatenate(pieces, axis), _concatenated, Concatenation())
UPDATE = Op("update", _update, lambda x, _new, *, region: x)

OPS = (SLICE, TRANSPOSE, RESHAPE, CONCATENATE, UPDATE)
