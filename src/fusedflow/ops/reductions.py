"""Reductions. The operand already has the dtype to accumulate in, and the folded axes are dropped."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow.ir.op import Op, Reduction, State
from fusedflow.ir.spec import Array, DType, Shape, Spec
from fusedflow.scalar import arithmetic
from fusedflow.scalar.arithmetic import isnan
from fusedflow.scalar.expr import INT64, Expr, literal, select


def lowest(dtype: DType) -> Any:
    return -math.inf if dtype.kind in "fc" else False if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: DType) -> Any:
    return math.inf if dtype.kind in "fc" else True if dtype.kind == "b" else np.iinfo(dtype).max


def _kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _fold(name: str, ufunc: np.ufunc, start: Callable[[DType], Any], combine: Callable[[Expr, Expr], Expr]) -> Op:
    return Op(
        name,
        lambda x, *, axes: ufunc.reduce(x, axes, x.dtype),
        lambda x, *, axes: Spec(_kept(x.shape, axes), x.dtype),
        Reduction(
            lambda dtype: (literal(start(dtype), dtype),),
            lambda a, b: (combine(a[0], b[0]),),
            additive=ufunc is np.add,
        ),
    )


def _search(find: Callable[..., Any], worst: Callable[[DType], Any], no_better: Callable[[Expr, Expr], Expr]) -> Op:
    """The first position of the best element, over one axis or all. NaN is better than any number."""

    def evaluate(x: Array, *, axes: Shape) -> Any:
        return find(x, axes[0] if len(axes) == 1 else None)

    def wins(new: Expr, held: Expr) -> Expr:
        return ~no_better(new, held) & ~isnan(held)

    def advance(a: State, b: State) -> State:
        take = wins(b[0], a[0])
        return select(take, b[0], a[0]), select(take, b[1], a[1])

    def combine(a: State, b: State) -> State:
        take = wins(b[0], a[0]) | ~wins(a[0], b[0]) & (b[1] < a[1])
        return select(take, b[0], a[0]), select(take, b[1], a[1])

    return Op(
        find.__name__,
        evaluate,
        lambda x, *, axes: Spec(_kept(x.shape, axes), INT64),
        Reduction(
            # If nothing is better than the worst, the first element is the answer.
            lambda dtype: (literal(worst(dtype), dtype), literal(0, INT64)),
            combine,
            lift=lambda element, position: (element, position),
            advance=advance,
        ),
    )


SUM = _fold("sum", np.add, lambda _: 0, arithmetic.add)
PROD = _fold("prod", np.multiply, lambda _: 1, arithmetic.multiply)
MAX = _fold("max", np.maximum, lowest, arithmetic.maximum)
MIN = _fold("min", np.minimum, highest, arithmetic.minimum)
ARGMAX = _search(np.argmax, lowest, lambda new, held: new <= held)
ARGMIN = _search(np.argmin, highest, lambda new, held: new >= held)

OPS = (SUM, PROD, MAX, MIN, ARGMAX, ARGMIN)
