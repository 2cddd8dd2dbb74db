"""Reduction ops. The operand already has the accumulator's dtype, and the reduced axes are dropped."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.ops.elementwise import ADD, CAST, MAXIMUM, MINIMUM, MULTIPLY, OpList, body_of
from fusedflow._frontend.ops.rules import Axes, Cotangent, lower_to_function, shifted
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op, Reduction, Rule, State
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, select
from fusedflow._ir.spec import Array, DType, Shape, Spec
from fusedflow._ir.structural import BROADCAST

_FEW_FACTORS = 16


def lowest(dtype: DType) -> Any:
    return -highest(dtype) if dtype.kind in "fc" else False if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: DType) -> Any:
    if dtype.kind == "c":
        return complex(math.inf, math.inf)
    return math.inf if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max


def _kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _spread(folded: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """Broadcasts a reduction's result back along the reduced axes."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return apply(BROADCAST, folded.reshape(kept), shape=x.shape)


def _extremum_gradient(g: Tensor, y: Tensor, x: Tensor, *, axes: Shape) -> Cotangent:
    """The gradient of `max` and `min`. Tied elements share the cotangent equally."""
    is_extreme = (x == _spread(y, x, axes)) | np.isnan(x)
    count = is_extreme.sum(axes, np.result_type(x.dtype, np.float32))
    return Cotangent(_spread((g / count).astype(x.dtype), x, axes), is_extreme)


def _product_gradient(g: Tensor, _y: Tensor, x: Any, *, axes: Shape) -> Any:
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = moved.reshape(*g.shape, math.prod(x.shape[axis] for axis in axes))
    return np.moveaxis(_times_the_others(g[..., None], rows).reshape(moved.shape), range(-len(axes), 0), axes)


def _times_the_others(g: Any, x: Any) -> Any:
    """For each element of a row, `g` times the product of the other elements.

    It recurses on halves of the row rather than dividing, so it is correct for rows that contain zeros.
    """
    half, is_odd = divmod(x.shape[-1], 2)
    if not half:
        return np.broadcast_to(g, x.shape)
    first, second, last = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    rest = _times_the_others(g, np.concatenate([first * second, last], -1) if is_odd else first * second)
    return np.concatenate([rest[..., :half] * second, rest[..., :half] * first, rest[..., half:]], -1)


def _widened(node: Node) -> Value | None:
    """Reduces float16 in float32."""
    if node.inputs[0].spec.dtype != np.float16:
        return None
    wide = node.derive(node.op, node.derive(CAST, node.inputs[0], dtype=np.dtype(np.float32)), **node.attrs)
    return wide if wide.spec == node.specs[0] else node.derive(CAST, wide, dtype=node.specs[0].dtype)


def _multiplied_in_order(node: Node) -> Value | None:
    """A part of a product of floats may overflow where the whole does not, so it is never regrouped."""
    spec, axes = node.inputs[0].spec, node.attrs["axes"]
    if spec.dtype == np.float16 or spec.dtype.kind not in "fc" or not spec.size or not axes:
        return _widened(node)

    def product(x: Any) -> list[Any]:
        axis = axes[0] if len(axes) == 1 else 0
        if len(axes) > 1:
            x = np.moveaxis(x, axes, range(len(axes))).reshape(-1, *node.specs[0].shape)
        if x.shape[axis] <= _FEW_FACTORS:
            return [functools.reduce(np.multiply, np.moveaxis(x, axis, 0), x.dtype.type(1))]
        return [np.moveaxis(np.cumprod(x, axis), axis, 0)[-1]]

    return lower_to_function(node, product)[0]


def _reduction_op(name: str, step: Op, start: Callable[[DType], Any], gradient: Rule) -> Op:
    ufunc: Any = step.implements

    def combine(a: State, b: State) -> State:
        return (body_of(step)(a[0], b[0]),)

    op: Op = Op(
        name,
        lambda x, *, axes: ufunc.reduce(x, axes, x.dtype),
        lambda x, *, axes: Spec(_kept(x.shape, axes), x.dtype),
        Reduction(lambda dtype: (literal(start(dtype), dtype),), combine, additive=ufunc is np.add),
        simplify=_multiplied_in_order if ufunc is np.multiply else _widened,
        gradient=gradient,
        linear=ufunc is np.add,
        batch=lambda inputs, _, *, axes: (apply(op, *inputs, axes=shifted(axes)), 0),
    )
    return op


def _arg_reduction_op(
    find: Callable[..., Any], worst: Callable[[DType], Any], wins: Callable[[Expr, Expr], Expr]
) -> Op:
    """Defines `argmax` or `argmin`, over one axis or all. The first best element wins, and NaN beats any number."""

    def evaluate(x: Array, *, axes: Shape) -> Any:
        return find(x, axes[0] if len(axes) == 1 else None)

    def advance(a: State, b: State) -> State:
        take = wins(b[0], a[0])
        return select(take, b[0], a[0]), select(take, b[1], a[1])

    def combine(a: State, b: State) -> State:
        take = wins(b[0], a[0]) | ~wins(a[0], b[0]) & (b[1] < a[1])
        return select(take, b[0], a[0]), select(take, b[1], a[1])

    def batch(inputs: Sequence[Tensor], _: Axes, *, axes: Shape) -> tuple[Tensor, int]:
        (x,) = inputs
        if len(axes) != 1:
            x, axes = x.reshape(len(x), math.prod(x.shape[1:])), (0,)
        return apply(op, x, axes=shifted(axes)), 0

    op = Op(
        find.__name__,
        evaluate,
        lambda x, *, axes: Spec(_kept(x.shape, axes), INT64),
        Reduction(
            # The index starts at 0, which is the answer if every element equals the worst value.
            lambda dtype: (literal(worst(dtype), dtype), literal(0, INT64)),
            combine,
            lift=lambda element, position: (element, position),
            advance=advance,
        ),
        simplify=_widened,
        batch=batch,
    )
    return op


SUM = _reduction_op("sum", ADD, lambda _: 0, lambda g, y, x, *, axes: _spread(g, x, axes))
PROD = _reduction_op("prod", MULTIPLY, lambda _: 1, _product_gradient)
MAX = _reduction_op("max", MAXIMUM, lowest, _extremum_gradient)
MIN = _reduction_op("min", MINIMUM, highest, _extremum_gradient)

# One step of `argmax` or `argmin`: whether an element takes the place of the best so far.
_STEPS = OpList()
EXCEEDS = _STEPS.op("exceeds", lambda new, held: ~(new <= held) & (held == held), lambda *_: BOOL, arithmetic.exceeds)
UNDERCUTS = _STEPS.op(
    "undercuts", lambda new, held: ~(new >= held) & (held == held), lambda *_: BOOL, arithmetic.undercuts
)
ARGMAX = _arg_reduction_op(np.argmax, lowest, body_of(EXCEEDS))
ARGMIN = _arg_reduction_op(np.argmin, highest, body_of(UNDERCUTS))

OPS = (SUM, PROD, MAX, MIN, ARGMAX, ARGMIN, *_STEPS)
