"""The sizes of inputs that may change between calls. They are symbolic, so that one capture serves other shapes."""

import operator
from dataclasses import dataclass, field
from typing import Any

from fusedflow._base.sizes import FORMULAS, Size, example, is_guessing, need_fixed_sizes
from fusedflow._ir.spec import Array, Layout, Shape, element_strides

# A kernel's code may depend on the length of a shorter axis.
_LEAST_VARYING = 9


@dataclass
class ShapeHistory:
    """By label: the latest shape of each input, and the axes whose sizes have changed."""

    latest: dict[str, Shape] = field(default_factory=dict)
    changed: set[tuple[str, int]] = field(default_factory=set)

    @property
    def has_long_axes(self) -> bool:
        return any(size >= _LEAST_VARYING for shape in self.latest.values() for size in shape)

    def note(self, label: str, shape: Shape) -> list[int]:
        """Gives the axes that are worth making symbolic."""
        old, self.latest[label] = self.latest.get(label, shape), shape
        if len(old) == len(shape):
            self.changed.update((label, axis) for axis, is_new in enumerate(map(operator.ne, old, shape)) if is_new)
        long_axes = (axis for axis, size in enumerate(shape) if size >= _LEAST_VARYING)
        return [axis for axis in long_axes if (label, axis) in self.changed or is_guessing()]


def symbolic_layout(symbol: str, array: Array, axes: list[int]) -> tuple[Layout, Shape]:
    """The array's layout with symbolic sizes along these axes, and its strides in elements."""
    formulas = FORMULAS.get()
    assert formulas is not None
    formulas.parameters[symbol] = None
    shape: list[Any] = list(array.shape)
    for axis in axes:
        # Sizes that are equal are taken to be one.
        size = formulas.define(Size, f"{symbol}[0][{axis}]", shape[axis])
        shape[axis] = formulas.sizes.setdefault(shape[axis], size)
        formulas.guard(f"{size.name} >= {_LEAST_VARYING}", True)
    strides: list[Any] = list(element_strides(array))
    extent = 1
    for axis in sorted(range(array.ndim), key=lambda axis: (strides[axis], array.shape[axis])):
        if strides[axis] == example(extent):
            strides[axis] = extent
        elif shape[axis] != 1 and strides[axis] <= extent:  # Whether its elements overlap might depend on the sizes.
            need_fixed_sizes()
        extent = extent if shape[axis] == 1 else strides[axis] * shape[axis]
    layout = tuple(shape), tuple(stride * array.itemsize for stride in strides), array.dtype
    formulas.guard(f"{symbol} == {formulas.text(layout)}", True)
    return layout, tuple(strides)
