"""What gradient and batch rules share. `Op` says how they are called."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Shape
from fusedflow._ir.structural import BROADCAST

#: For each axis, the one position that is taken, or the range that is kept.
SliceBox: TypeAlias = tuple[int | range, ...]
#: For each operand, 0 if it has a batch axis in front, and otherwise None.
Axes: TypeAlias = Sequence[int | None]


class Cotangent(NamedTuple):
    """A cotangent that is known to be zero in places. A rule may return one in place of a tensor."""

    values: Any
    #: Where this is false the cotangent is exactly zero, whatever `values` holds, and stays so through later rules.
    live: Any = None
    #: The part of the operand that `values` covers, if not all.
    region: SliceBox | None = None

    def materialized(self) -> Any:
        return self.values if self.live is None else np.where(self.live, self.values, self.values.dtype.type(0))


def filled(shape: Shape, value: Any, dtype: Any) -> Tensor:
    return apply(BROADCAST, as_tensor(value, dtype), shape=shape)


def batch_size(inputs: Sequence[Tensor], axes: Axes) -> int:
    return next(len(x) for x, axis in zip(inputs, axes, strict=True) if axis is not None)


def all_batched(inputs: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    """The operands, with those that have no batch axis repeated along one."""
    size = batch_size(inputs, axes)
    return [
        apply(BROADCAST, x, shape=(size, *x.shape)) if axis is None else x for x, axis in zip(inputs, axes, strict=True)
    ]


def shifted(axes: Shape) -> Shape:
    """Where axes are once there is a batch axis before them."""
    return tuple(axis + 1 for axis in axes)


def over_leading_axes(name: str, evaluate: Rule, result: Rule, **rules: Any) -> Op:
    """An op for NumPy to run on its operands' last axes, to which a batch is only one more axis in front."""

    def batch(inputs: Sequence[Tensor], axes: Axes, **attrs: Any) -> tuple[list[Tensor], int]:
        return apply_multiple(op, *all_batched(inputs, axes), **attrs), 0

    op = Op(name, evaluate, result, batch=batch, **rules)
    return op
