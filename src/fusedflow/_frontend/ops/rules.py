"""Types and helpers for gradient and batch rules. `Op` documents the rules' signatures."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusedflow._frontend.tracing.cells import Contiguity, Path
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor, traced_value, wrap
from fusedflow._frontend.tracing.trace import attributed_to, tracing
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import Shape
from fusedflow._ir.structural import BROADCAST, PARAMETER

#: For each axis, an index that drops the axis, or a range of indices that keeps it.
SliceBox: TypeAlias = tuple[int | range, ...]
#: For each operand, 0 if it has a leading batch axis, and otherwise None.
Axes: TypeAlias = Sequence[int | None]


class Place(NamedTuple):
    """Some elements of an array: those at `indices` in the view that `path` leads to, or all of that view."""

    path: Path
    indices: tuple[Tensor, ...] = ()


class Cotangent(NamedTuple):
    """A cotangent with known zeros. A rule may return one for a tensor, and is given none with a place or hole."""

    values: Any
    #: Where this mask is false the cotangent is exactly zero, whatever `values` holds, and later rules keep it zero.
    mask: Any = None
    #: If it is sparse, the elements of the operand that `values` covers.
    place: Place | None = None
    #: Elements that are zero whatever `values` holds there, and what it holds.
    hole: tuple[Place, Tensor] | None = None
    #: Values and a mask outside which those are already zero. It says nothing once either has been replaced.
    zeroed: tuple[Any, Any] = (None, None)

    def materialized(self) -> Any:
        if self.mask is None or (self.zeroed[0] is self.values and self.zeroed[1] is self.mask):
            return self.values
        return np.where(self.mask, self.values, self.values.dtype.type(0))


def filled(shape: Shape, value: Any, dtype: Any) -> Tensor:
    return apply(BROADCAST, as_tensor(value, dtype), shape=shape)


def batch_size(inputs: Sequence[Tensor], axes: Axes) -> int:
    return next(x.shape[0] for x, axis in zip(inputs, axes, strict=True) if axis is not None)


def all_batched(inputs: Sequence[Tensor], axes: Axes) -> list[Tensor]:
    """Gives every operand a batch axis, by broadcasting those that have none."""
    size = batch_size(inputs, axes)
    return [
        apply(BROADCAST, x, shape=(size, *x.shape)) if axis is None else x for x, axis in zip(inputs, axes, strict=True)
    ]


def shifted(axes: Shape) -> Shape:
    """Renumbers axes to allow for a leading batch axis."""
    return tuple(axis + 1 for axis in axes)


def lower_to_function(node: Node, function: Callable[..., Sequence[Any]]) -> list[Value]:
    """Traces `function` on the inputs of `node`, and returns the values that replace the node's results."""
    with tracing() as trace, attributed_to(node.location, node.device):
        parameters = [wrap(trace.parameter(value.spec), trace, Contiguity.DENSE) for value in node.inputs]
        results = list(map(traced_value, function(*parameters)))
    values = dict(zip(map(Value, trace.parameters), node.inputs, strict=True))
    control = node.control
    for old in trace.nodes:
        if old.op is not PARAMETER:
            new = old.rewired(tuple(values[value] for value in old.inputs), control if old.inputs else ())
            if new.op.effectful:
                control += (new,)
            values.update(zip(old.results, new.results, strict=True))
    return [values[value] for value in results]


def expansion(node: Node) -> list[Value] | None:
    """The `expand` rule of the built-in ops. Their expansions use loops, so they are written in a higher layer."""
    return LATE.expand(node)


def product_of_zeros(count: Any, total: Any) -> Any:
    """The product of `count` zeros whose sum is `total`, in a form that has the right first derivative."""
    return np.where(count == 0, 1, np.where(count == 1, total, 0))


def over_leading_axes(name: str, evaluate: Rule, result: Rule, **rules: Any) -> Op:
    """Defines a NumPy op on trailing axes that maps over any leading ones, so its batch rule is the op itself."""

    def batch(inputs: Sequence[Tensor], axes: Axes, **attrs: Any) -> tuple[list[Tensor], int]:
        return apply_multiple(op, *all_batched(inputs, axes), **attrs), 0

    rules.setdefault("expand", expansion)
    op = Op(name, evaluate, result, batch=batch, **rules)
    return op
