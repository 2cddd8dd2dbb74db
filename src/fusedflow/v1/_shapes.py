"""Static shapes, with TensorFlow's methods."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from fusedflow._base.locations import located
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._jit.signature import PartialShape
from fusedflow.errors import ShapeError


class Dimension(int):
    """A known size."""

    value = property(int)


class _UnknownDimension:
    value = None

    def __eq__(self, other: object) -> bool:
        return other is None or other is self

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"


UNKNOWN = _UnknownDimension()


class TensorShape(tuple[Any, ...]):
    """A tuple of sizes, of which any may be None. Indexing it gives a size that has a `value`."""

    def __new__(cls, dims: Iterable[Any]) -> TensorShape:
        return super().__new__(cls, (getattr(size, "value", size) for size in dims))

    ndims = rank = property(len)
    dims = property(lambda self: [self[axis] for axis in range(len(self))])

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return TensorShape(found) if isinstance(index, slice) else UNKNOWN if found is None else Dimension(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def as_list(self) -> list[int | None]:
        return list(self)

    def is_fully_defined(self) -> bool:
        return None not in self

    def is_compatible_with(self, other: Iterable[Any]) -> bool:
        sizes = TensorShape(other).as_list()
        pairs = zip(self.as_list(), sizes, strict=False)
        return len(self) == len(sizes) and all(a == b or None in (a, b) for a, b in pairs)

    def concatenate(self, other: Iterable[Any]) -> TensorShape:
        return TensorShape([*self, *other])

    def num_elements(self) -> int | None:
        return None if None in self else math.prod(self)


class _IteratedShape(TensorShape):
    """What `get_shape` gives. Unlike `shape`, which NumPy's functions read, it iterates over `Dimension`s."""

    def __iter__(self) -> Iterator[Any]:
        return (self[axis] for axis in range(len(self)))

    def as_list(self) -> list[int | None]:
        return [size.value for size in self]


class _UnknownShape:
    ndims = rank = dims = None

    def is_fully_defined(self) -> bool:
        return False

    def as_list(self) -> list[int | None]:
        raise ShapeError(located("the number of axes is unknown. Declare it with set_shape"))


def indexable_shape(tensor: Any) -> Any:
    """Within a trace it is the plain tuple, since shapes there go into the graph."""
    shape = tensor._spec.shape
    return shape if shape is None or current_trace() else TensorShape(shape)


def static_shape(tensor: Any) -> Any:
    """Returns the sizes that are known before a run."""
    return _UnknownShape() if tensor._spec.shape is None else _IteratedShape(tensor._spec.shape)


def merged(known: PartialShape, declared: Iterable[Any] | None) -> PartialShape:
    if declared is None or known is None:
        return known if declared is None else tuple(TensorShape(declared))
    sizes = tuple(TensorShape(declared))
    if not TensorShape(known).is_compatible_with(sizes):
        raise ShapeError(located(f"the shapes {known} and {sizes} do not agree"))
    return tuple(a if b is None else b for a, b in zip(known, sizes, strict=True))
