"""Arrays during the lowering of a native loop. Each gives the scalar expression for its element at any position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusedflow._compiler.fusion.affine import Affine, restride
from fusedflow._compiler.loops.trees import Layout, integer, known, linear_combination
from fusedflow._ir.graph import Node
from fusedflow._ir.op import View
from fusedflow._ir.scalar.expr import INT64, Expr, select
from fusedflow._ir.spec import Shape, Spec, dense_strides, is_dense
from fusedflow._ir.statements import Memory

Position = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Storage:
    """Memory for one array. With `half`, it is one of the two halves of a double buffer."""

    memory: Memory
    shape: Shape
    strides: Shape
    half: Expr | None = None

    def subscript(self, position: Position, layout: Layout | None = None) -> Expr:
        layout = layout or Layout(self.shape, self.strides)
        if self.half is not None:
            position = (self.half, *position)
            layout = Layout((2, *layout.shape), (math.prod(self.shape), *layout.strides))
        return Expr("subscript", position, INT64, layout)


@dataclass(frozen=True, eq=False)
class Stored:
    """The contents of a storage, until that is next written to."""

    spec: Spec
    storage: Storage

    @property
    def sources(self) -> frozenset[Storage]:
        return frozenset([self.storage])


@dataclass(frozen=True, eq=False)
class Registers:
    """A scalar or a tiny array, as an expression for each element in C order."""

    spec: Spec
    items: Sequence[Expr]
    sources: frozenset[Storage] = frozenset()

    def at(self, position: Position) -> Expr:
        flat = flattened(position, self.spec.shape)
        if (place := known(flat)) is not None:
            return self.items[place % len(self.items)]  # An index that is out of range is in code that never runs.
        found = self.items[0]
        for place, item in enumerate(self.items[1:], 1):
            found = select(flat.eq(place), item, found)
        return found


@dataclass(frozen=True, eq=False)
class Deferred:
    """An array that is computed where it is used."""

    spec: Spec
    element: Callable[[Position], Expr]
    #: The storage that its elements are read from.
    sources: frozenset[Storage]
    #: How many deferred arrays lie between it and storage.
    depth: int
    #: If true, it computes nothing but places, so an element costs no more than a load.
    only_moves: bool = False
    #: For a view, the array that it looks at, and where each of its own positions lies in that.
    origin: tuple[Array, Callable[[Position], Position]] | None = None


Array = Stored | Registers | Deferred


def deferred(spec: Spec, element: Callable[[Position], Expr], operands: Sequence[Array]) -> Deferred:
    depth = 1 + max((operand.depth for operand in operands if isinstance(operand, Deferred)), default=0)
    return Deferred(spec, element, frozenset[Storage]().union(*(operand.sources for operand in operands)), depth)


def positions(shape: Shape) -> Iterator[Position]:
    """Every position, in C order."""
    return itertools.product(*([integer(at) for at in range(size)] for size in shape))


def flattened(position: Position, shape: Shape, offset: int = 0, strides: Shape | None = None) -> Expr:
    terms = zip(position, dense_strides(shape) if strides is None else strides, shape, strict=True)
    return linear_combination(offset, ((index, stride) for index, stride, size in terms if size > 1))


def unravelled(flat: Expr, shape: Shape) -> Position:
    position = []
    for size in reversed(shape):
        place = known(flat)
        rest = flat / size if place is None else integer(place // size)
        position.append(linear_combination(0, [(flat, 1), (rest, -size)]))
        flat = rest
    return tuple(reversed(position))


def position_map(shape: Shape, offset: int, strides: Shape, whole: Shape) -> Callable[[Position], Position] | None:
    """Maps a position in a view of `shape` to one in the C-ordered array `whole`. None if no such map is affine."""
    flat = Affine(offset, tuple(stride if size > 1 else 0 for stride, size in zip(strides, shape, strict=True)))
    units = [tuple(int(axis == other) for other in range(len(whole))) for axis in range(len(whole))]
    found = [restride(flat, shape, whole, 0, unit) for unit in units]
    affines = [affine for affine in found if isinstance(affine, Affine)]
    if len(affines) < len(whole):
        return None
    return lambda position: tuple(flattened(position, shape, *affine) for affine in affines)


def viewed(
    node: Node, operand: Array, element: Callable[[Array, Position], Expr], load: Callable[[Stored, Expr], Expr]
) -> Deferred:
    """The result of a view node. `element` and `load` read its operand."""
    assert isinstance(node.op.kind, View)
    spec, whole = node.specs[0], operand.spec.shape
    offset, strides = node.op.kind.index_map(whole, **node.attrs)
    move = position_map(spec.shape, offset, strides, whole)

    def at(position: Position) -> Expr:
        if move:
            return element(operand, move(position))
        flat = flattened(position, spec.shape, offset, strides)
        if isinstance(operand, Stored) and is_dense(whole, operand.storage.strides):
            return load(operand, operand.storage.subscript((flat,), Layout((operand.spec.size,), (1,))))
        return element(operand, unravelled(flat, whole))

    base, further = origin_of(operand)
    origin = None if move is None else (base, lambda position: further(move(position)))
    return replace(deferred(spec, at, [operand]), only_moves=only_moves(operand), origin=origin)


def origin_of(array: Array) -> tuple[Array, Callable[[Position], Position]]:
    return (array.origin if isinstance(array, Deferred) else None) or (array, lambda position: position)


def only_moves(array: Array) -> bool:
    return not isinstance(array, Deferred) or array.only_moves
