"""Gather and scatter ops. Their indices are int64 arrays of one shape, and have already been bounds-checked."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.sizes import computed
from fusedflow._frontend.ops.elementwise import ADD, OpList, body_of
from fusedflow._frontend.ops.rules import Axes, Cotangent, Place, all_batched, batch_size, filled
from fusedflow._frontend.ops.shaping import BATCH_ATTRS, RESHAPE, data_movement_op
from fusedflow._frontend.tracing.cells import Path
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Gather, Op, Overwrite, Rule, View
from fusedflow._ir.scalar.arithmetic import FLOAT_TAG, INT_OVERFLOW, PYTHON_INT_LIMIT, fits_python_int, is_held_exactly
from fusedflow._ir.scalar.expr import BOOL, Expr, Failure, literal_value, require, select
from fusedflow._ir.spec import Array, Shape, Spec, dense_strides
from fusedflow._ir.structural import BROADCAST, IOTA, view_base
from fusedflow.errors import OutOfRangeError

_ELEMENTWISE = OpList()


def positions(shape: Shape, axis: int) -> Tensor:
    """Each element's index along `axis`, as a broadcast iota that takes no memory."""
    column = apply(RESHAPE, apply(IOTA, size=shape[axis]), shape=(shape[axis], *[1] * len(shape[axis:][1:])))
    return apply(BROADCAST, column, shape=shape)


def _checked_index(index: Array, length: Array, *, failure: Failure | None = None, **_: Any) -> Array:
    if (is_outside := (index < -length) | (index >= length)).any():
        if failure:
            raise failure.exception()
        raise IndexError(f"index {index[is_outside].flat[0]} is out of bounds for an axis of size {length.flat[0]}")
    return np.where(index < 0, index + length, index)


def _out_of_bounds(size: int | None) -> str:
    return "an index is out of bounds" + ("" if size is None else f" for an axis of size {size}")


def _checked_index_body(
    index: Expr, length: Expr, *, size: int | None, wraps: bool, failure: Failure | None = None
) -> Expr:
    wrapped = select(index < 0, index + length, index) if wraps else index
    is_inside = wrapped.bits < length.bits
    failure = failure or Failure(OutOfRangeError, computed(_out_of_bounds, size))
    # A kernel may keep running after a failure, so the index must still be in bounds.
    return require(is_inside, select(is_inside, wrapped, 0), failure)


def _checked_int(x: Array, estimate: Array | None = None) -> Array:
    size = x if estimate is None else np.where(abs(estimate) < 1.5 * PYTHON_INT_LIMIT, x, PYTHON_INT_LIMIT)
    if ((size < -PYTHON_INT_LIMIT) | (size >= PYTHON_INT_LIMIT)).any():
        raise INT_OVERFLOW.exception()
    return x


def _checked_product_body(a: Expr, b: Expr) -> Expr:
    x, factor = (b, a) if a.op == "literal" else (a, b)
    if factor.op == "literal" and (size := abs(int(literal_value(factor)))):
        most = PYTHON_INT_LIMIT // size  # Most processors have no vector instruction that converts an int64.
        has_wrapped = (x > most) | (x < -most)
    else:
        has_wrapped = abs(a.astype(float) * b.astype(float)) >= 1.5 * PYTHON_INT_LIMIT
    return require(fits_python_int(select(has_wrapped, PYTHON_INT_LIMIT, product := a * b)), product, INT_OVERFLOW)


def _required(x: Array, holds: Array, *, failure: Failure) -> Array:
    if not holds.all():
        raise failure.exception()
    return x


# The size is also an operand, so that it is not compiled into the kernel's code.
CHECKED_INDEX = _ELEMENTWISE.op("check_index", _checked_index, lambda dtype, *_, **__: dtype, _checked_index_body)
CHECKED_INT = _ELEMENTWISE.op(
    "check_int", _checked_int, lambda dtype: dtype, lambda x: require(fits_python_int(x), x, INT_OVERFLOW)
)
CHECKED_PRODUCT = _ELEMENTWISE.op(
    "checked_product", lambda a, b: _checked_int(a * b, a.astype(float) * b), lambda a, _: a, _checked_product_body
)
IS_HELD_EXACTLY = _ELEMENTWISE.op(
    "is_held_exactly", lambda x, tag: (tag & FLOAT_TAG != 0) | (abs(x) < 2.0**53), lambda *_: BOOL, is_held_exactly
)
REQUIRE = _ELEMENTWISE.op(
    "require",
    _required,
    lambda dtype, _, *, failure: dtype,
    lambda x, holds, *, failure: require(holds, x, failure),
    lambda g, *_, failure: g,
    None,
)


def _batched_gather(inputs: Sequence[Tensor], axes: Axes) -> tuple[Any, int]:
    x, *indices = inputs
    if 0 not in axes[1:]:
        return apply(GATHER, np.moveaxis(x, 0, len(indices)), *indices), indices[0].ndim  # type: ignore[type-var]
    indices = all_batched(indices, axes[1:])
    return apply(GATHER, x, *([] if axes[0] is None else [positions(indices[0].shape, 0)]), *indices), 0


def _gather_gradient(g: Tensor, _y: Tensor, _x: Tensor, *indices: Tensor) -> tuple[Any, ...]:
    return Cotangent(g, place=Place((), indices)), *[None] * len(indices)


GATHER: Op = Op(
    "gather",
    lambda x, *indices: x[indices],
    lambda x, *indices: Spec(indices[0].shape + x.shape[len(indices) :], x.dtype),
    Gather(),
    gradient=_gather_gradient,
    linear=True,
    batch=_batched_gather,
)


def read_at(x: Tensor, path: Path, indices: Sequence[Tensor]) -> Tensor:
    """Applies the views in `path` to `x`, and then gathers at `indices`, if there are any."""
    for op, attrs in path:
        x = apply(op, x, **dict(attrs))
    return apply(GATHER, x, *indices) if indices else x


def _for_threads(node: Node) -> Value | None:
    """Readies a large scatter for threads, which need one loop to go through all of its indices."""
    x, new, *indices = node.inputs
    if len(shape := indices[0].spec.shape) < 2:
        return LATE.scatter_as_loop(node)
    if any(view_base(index).spec.size < index.spec.size for index in indices):  # Those would have to be copied.
        return None
    flat = (node.derive(RESHAPE, y, shape=(math.prod(shape), *y.spec.shape[len(shape) :])) for y in (new, *indices))
    return node.derive(node.op, x, *flat, **node.attrs)


def scatter_op(name: str, write: Rule, combine: Rule | None, gradient: Rule, **rules: Any) -> Op:
    """Defines a scatter op. `write` updates a NumPy array in place, and `combine` is its scalar form for kernels."""

    def evaluate(x: Array, new: Array, *indices: Array, path: Path, in_place: bool = False) -> Array:
        view = result = x if in_place else x.copy()
        for step, attrs in path:
            view = np.asarray(step.evaluate(view, **dict(attrs)))
        write(view, indices or ..., new)
        return result

    def batch(inputs: Sequence[Tensor], axes: Axes, *, path: Path) -> tuple[Tensor, int]:
        (x, new, *indices), size = all_batched(inputs, axes), batch_size(inputs, axes)
        batched_path = tuple((step, tuple(BATCH_ATTRS[step](size, **dict(attrs)).items())) for step, attrs in path)
        return apply(op, x, new, *([positions(indices[0].shape, 0)] if indices else []), *indices, path=batched_path), 0

    def rule(g: Tensor, y: Tensor, x: Tensor, new: Tensor, *indices: Tensor, path: Path) -> tuple[Any, ...]:
        return *gradient(g, y, x, new, indices, path), *[None] * len(indices)

    rules = {"gradient": rule, "batch": batch} | rules
    op = Op(name, evaluate, lambda x, *_, path: x, Overwrite(GATHER, combine, _for_threads), **rules)
    return op


def _update_gradient(g: Tensor, _y: Any, _x: Any, new: Tensor, indices: Sequence[Tensor], path: Path) -> Any:
    of_new: Any = read_at(g, path, indices)
    of_old = Cotangent(g, hole=(Place(path, tuple(indices)), of_new))
    if indices and indices[0].size > 1:  # If an index repeats, only the last write to it has an effect.
        order = apply(IOTA, size=indices[0].size).reshape(indices[0].shape)
        places = filled(read_at(g, path, ()).shape[: len(indices)], 0, order.dtype)
        is_last = apply(GATHER, apply(UPDATE, places, order, *indices, path=()), *indices) == order
        of_new = np.where(is_last.reshape(order.shape + (1,) * (new.ndim - order.ndim)), of_new, g.dtype.type(0))
    return of_old, of_new


UPDATE: Op = scatter_op("update", operator.setitem, None, _update_gradient, linear=True)


ADD_AT: Op = scatter_op(
    "add_at",
    np.add.at,
    body_of(ADD),
    lambda g, y, x, new, indices, path: (g, read_at(g, path, indices)),
    linear=True,
)


def _window(x: Array, *, offset: int, shape: Shape, strides: Shape) -> Array:
    in_bytes = (*x.strides[:-1], *(stride * x.strides[-1] for stride in strides))
    return np.lib.stride_tricks.as_strided(x[..., offset:], (*x.shape[:-1], *shape), in_bytes)


def _window_gradient(g: Any, _y: Tensor, x: Tensor, *, offset: int, shape: Shape, strides: Shape) -> Any:
    places = sum((positions(shape, axis) * stride for axis, stride in enumerate(strides)), filled(shape, offset, int))
    terms = np.moveaxis(g, range(x.ndim - 1), range(1 - x.ndim, 0))
    return np.moveaxis(apply(ADD_AT, filled((x.shape[-1], *x.shape[:-1]), 0, g.dtype), terms, places, path=()), 0, -1)  # type: ignore[type-var]


# An arbitrary strided view of the last axis, as by `as_strided`.
WINDOW = data_movement_op(
    "window",
    _window,
    lambda x, *, offset, shape, strides: Spec((*x.shape[:-1], *shape), x.dtype),
    View(lambda whole, /, *, offset, shape, strides: (offset, (*dense_strides(whole)[:-1], *strides))),
    _window_gradient,
    lambda _, **attrs: attrs,
)

# `extent(x, *lengths)` is `x`, of which only that many elements along each axis will be used, however it is updated.
EXTENT: Op = Op(
    "extent",
    lambda x, *_: x,
    lambda x, *_: x,
    marker=True,
    gradient=lambda g, _y, _x, *lengths: (g, *[None] * len(lengths)),
    jvp=lambda tangents, _y, _x, *lengths: apply(EXTENT, tangents[0], *lengths),
    batch=lambda inputs, axes: (inputs[0], axes[0]),
)

OPS = (*_ELEMENTWISE, EXTENT, GATHER, UPDATE, ADD_AT, WINDOW)
