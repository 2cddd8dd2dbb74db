"""Loop nests: the unit of fusion. A nest evaluates scalar expressions at every point of a box.

Besides the scalar primitives, its expressions may contain:

- the leaves `read` (an `BufferAccess`), `position` (an `Affine`), `constant` (a `Constant`) and `address`
  (of a function);
- `gather(read, distance)`, the element that lies `distance` elements beyond the address of an indirect read;
- `within(index, length, inside, anywhere)`, which equals `anywhere`. `inside` is a faster way to compute it, which is
  valid only if `0 <= index < length`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fusedflow._base.spans import length
from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Reduction, State
from fusedflow._ir.scalar.expr import Expr, Rewriter, is_fusible_product, own_cost, walk
from fusedflow._ir.spec import Array, Shape

#: An axis of at most this length may be unrolled, and a stride of at most this size is part of the kernel's code.
SHORT = 8
# A matrix product does about this many multiply-adds in the time that a cheap nest takes for one point.
_PRODUCTS_PER_POINT = 16


@dataclass(eq=False)
class Buffer:
    """Storage for a value. Whether it becomes an array, scratch memory or only a register is decided last."""

    value: Value
    #: The strides, in elements.
    strides: Shape
    #: If true, it is updated in place, and so holds several values in turn.
    is_mutable: bool = False
    #: If it is a NumPy view, the buffer that owns the memory.
    base: Buffer | None = None
    #: The nodes that make such a view, in order.
    views: tuple[Node, ...] = ()


class BufferAccess(NamedTuple):
    buffer: Buffer
    address: Affine
    #: If true, a data-dependent distance is added to the address, as in a gather or a scatter.
    is_indirect: bool = False
    #: The least and the greatest such distance, if they are known.
    reach: tuple[int, int] | None = None


@dataclass(eq=False)
class Constant:
    """A number in the user's program. It is passed to the kernel as a parameter, so a new value needs no compiling."""

    value: Array


class Sink(NamedTuple):
    """An output of a nest. It stores `terms[0]` at `target`, plus the distance `terms[1]` if `target` is indirect.

    With a `reduction`, `terms` is instead a state, which is reduced over the axes on which `target` has stride 0.
    """

    target: BufferAccess
    terms: State
    reduction: Reduction | None = None


@dataclass(frozen=True, eq=False)
class Nest:
    #: The trip count of each loop, outermost first. Each is above 1.
    extents: Shape
    sinks: tuple[Sink, ...]
    #: The graph nodes that it computes.
    nodes: tuple[Node, ...] = ()
    #: The axis of this nest that corresponds to each row axis of its kernel.
    rows: Shape = ()
    #: How many trips of its last row axis make one row of its kernel. It has then been joined with the axes after it.
    trips_per_row: int = 1
    #: If true, each tile also computes the first rows of the next, since a stencil in the same kernel reads them.
    overlaps: bool = False
    #: The axis along which each iteration reads what the one before it has stored, if there is one.
    carried: int | None = None
    #: If true, it only copies a table's rows to columns in scratch, or back.
    transposes: bool = False

    @property
    def points(self) -> int:
        return math.prod(self.extents)

    @property
    def is_product(self) -> bool:
        return len(self.extents) > 2 and bool(self.reduced) and any(map(is_fusible_product, self.terms))

    def scale(self, axis: int) -> int:
        """How many trips of a row axis make one row of its kernel."""
        return self.trips_per_row if axis == self.rows[-1] else 1

    @cached_property
    def effort(self) -> int:
        """Its points, less the share that a matrix product saves by keeping its operands in registers."""
        is_reused = self.is_product and all(SHORT * read.buffer.value.spec.size < self.points for read in self.reads)
        return self.points // (_PRODUCTS_PER_POINT if is_reused else 1)

    @property
    def terms(self) -> list[Expr]:
        return [term for sink in self.sinks for term in sink.terms]

    @cached_property
    def exprs(self) -> list[Expr]:
        return list(walk(self.terms))

    @cached_property
    def leaves(self) -> list[Expr]:
        return [expr for expr in self.exprs if not expr.args]

    @cached_property
    def interior_exprs(self) -> list[Expr]:
        """The expressions that are evaluated in the interior, where each `within` takes its fast path."""
        if all(expr.op != "within" for expr in self.exprs):
            return self.exprs
        return list(postorder(self.terms, lambda expr: expr.args[2:3] if expr.op == "within" else expr.args))

    @cached_property
    def interior_reads(self) -> list[BufferAccess]:
        return [expr.payload for expr in self.interior_exprs if expr.op == "read"]

    @cached_property
    def widest_item(self) -> int:
        """The size in bytes of the widest element, or part of a complex one, that is computed in the interior."""
        return max([1, *(expr.real.dtype.itemsize for expr in self.interior_exprs if expr.op != "position")])

    @cached_property
    def reads(self) -> list[BufferAccess]:
        return [leaf.payload for leaf in self.leaves if leaf.op == "read"]

    @cached_property
    def bounded_reads(self) -> list[BufferAccess]:
        """The reads that cover all that it touches. The fast path of a `within` would seem to leave its array."""
        exprs = postorder(self.terms, lambda expr: expr.args[3:] if expr.op == "within" else expr.args)
        return [expr.payload for expr in exprs if expr.op == "read"]

    @cached_property
    def accesses(self) -> list[BufferAccess]:
        return [*self.reads, *(sink.target for sink in self.sinks)]

    @property
    def affines(self) -> list[Affine]:
        positions = [leaf.payload for leaf in self.leaves if leaf.op == "position"]
        return [*(access.address for access in self.accesses), *positions]

    @cached_property
    def cost(self) -> int:
        """The estimated cost of one iteration."""
        return sum(map(own_cost, self.interior_exprs)) + 2 * len(self.sinks)

    @cached_property
    def reduced(self) -> Shape:
        """The axes that it reduces over, which are the same for all of its reductions."""
        fold = next((sink for sink in self.sinks if sink.reduction), None)
        return tuple(axis for axis, step in enumerate(fold.target.address.strides) if not step) if fold else ()

    @property
    def is_ordered(self) -> bool:
        """Whether two iterations may store to the same address, so that their order matters."""
        return any(sink.target.is_indirect and not all(sink.target.address.strides) for sink in self.sinks)

    def moved_sinks(self, move: Callable[[Affine], Affine], rewriter: Rewriter) -> list[Sink]:
        """Returns the sinks, with `move` applied to every address and position."""

        def leaf(expr: Expr) -> Expr:
            if expr.op == "read":
                return read_expr(expr.payload._replace(address=move(expr.payload.address)))
            return Expr("position", (), expr.dtype, move(expr.payload)) if expr.op == "position" else expr

        new = rewriter(self.terms, leaf)
        return [
            Sink(target._replace(address=move(target.address)), tuple([new[term] for term in terms]), reduction)
            for target, terms, reduction in self.sinks
        ]

    def reordered(self, axes: Iterable[int], extents: Shape) -> Nest:
        """Returns the nest with only these axes, in this order, and with new extents for them."""
        order = list(axes)

        def move(affine: Affine) -> Affine:
            return Affine(affine.offset, tuple([affine.strides[axis] for axis in order]))

        rows = tuple(order.index(axis) for axis in self.rows if axis in order)
        carried = None if self.carried is None else order.index(self.carried)
        sinks = tuple(self.moved_sinks(move, Rewriter()))
        return replace(self, extents=extents, sinks=sinks, rows=rows, carried=carried)

    def can_coalesce(self, axis: int) -> bool:
        """Whether `axis` and the next one address every array as one longer axis would."""
        is_flat = all(a.strides[axis] == a.strides[axis + 1] * self.extents[axis + 1] for a in self.affines)
        return is_flat and self.carried not in (axis, axis + 1)

    def coalesced(self, axis: int) -> Nest:
        extents = (*self.extents[:axis], self.extents[axis] * self.extents[axis + 1], *self.extents[axis + 2 :])
        return self.reordered((other for other in range(len(self.extents)) if other != axis), extents)

    def split(self, axis: int, outer: int) -> Nest:
        """Makes two axes of one, of which the first has the extent `outer`. It undoes `coalesced`."""
        inner = self.extents[axis] // outer

        def move(affine: Affine) -> Affine:
            strides = affine.strides
            return Affine(affine.offset, (*strides[:axis], strides[axis] * inner, *strides[axis:]))

        extents = (*self.extents[:axis], outer, inner, *self.extents[axis + 1 :])
        carried = self.carried and self.carried + (self.carried > axis)
        return replace(self, extents=extents, sinks=tuple(self.moved_sinks(move, Rewriter())), carried=carried)

    def restricted(self, box: Sequence[range]) -> Nest:
        """Returns the part of the nest that lies in a box, which has a range for each axis."""
        axes = [axis for axis, part in enumerate(box) if length(part) > 1]

        def move(affine: Affine) -> Affine:
            first = sum(part.start * stride for part, stride in zip(box, affine.strides, strict=True))
            return Affine(affine.offset + first, tuple([affine.strides[axis] for axis in axes]))

        extents = tuple(length(box[axis]) for axis in axes)
        return replace(self, extents=extents, sinks=tuple(self.moved_sinks(move, Rewriter())))


@dataclass(frozen=True, eq=False)
class NumpyStep:
    """A node that NumPy runs between kernels."""

    node: Node
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class LoopStep:
    """A loop node, before it becomes a kernel or a loop in Python."""

    node: Node
    #: The inputs are its invariants. The outputs are its carries, which it both reads and overwrites.
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    #: Why Python must run it, or "" if it need not.
    reason: str


class NotFused(NamedTuple):
    """The result of an attempt to fuse that was refused. `explain` shows the reason."""

    reason: str


def read_expr(access: BufferAccess) -> Expr:
    return Expr("read", (), access.buffer.value.spec.dtype, access)


def store_if_no_reduced_axes(sink: Sink) -> Sink:
    """Turns a reduction into a plain store of its result, if its reduced axes were all unrolled or of length 1."""
    if sink.reduction is None or not all(sink.target.address.strides):
        return sink
    result = sink.terms[-1]
    # Like NumPy's, a sum starts from +0.0, so it is never -0.0.
    return Sink(sink.target, (result + 0.0 if sink.reduction.additive and result.dtype.kind in "fc" else result,))
