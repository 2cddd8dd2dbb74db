"""Loop nests: the unit of fusion. A nest evaluates scalar expressions at every point of a box.

Beside the scalar primitives, its expressions have four leaves: `read_expr` (an `Access`), `position` (an `Affine`),
`constant` (a `Constant`) and `address` (of a function). `gather(read, distance)` is the element that far beyond the one
that an indirect read names. `within(index, length, inside, anywhere)` is `anywhere`, to which `inside` is a quicker
way that may be taken only if `0 <= index < length`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Reduction, State
from fusedflow._ir.scalar.expr import Expr, Rewriter, own_cost, walk
from fusedflow._ir.spec import Array, Shape

#: An axis of at most this length may be unrolled, and a stride of at most this size is part of the kernel's code.
SHORT = 8


@dataclass(eq=False)
class Buffer:
    """Room for a value. Whether it is an array, scratch or only a register is decided last."""

    value: Value
    #: In elements.
    strides: Shape
    #: Several values live in it, one after another.
    is_mutable: bool = False
    #: What it is a NumPy view of.
    base: Buffer | None = None


class Access(NamedTuple):
    buffer: Buffer
    address: Affine
    #: A distance that depends on the data is added to the address.
    is_indirect: bool = False


@dataclass(eq=False)
class Constant:
    """A number in the user's program. It reaches the kernel as a parameter, so changing it compiles nothing."""

    value: Array


class Sink(NamedTuple):
    """Stores `terms[0]` at `target`, or folds the state `terms` over the axes along which `target` stands still.

    For an indirect target, `terms[1]` is the distance.
    """

    target: Access
    terms: State
    reduction: Reduction | None = None


@dataclass(frozen=True, eq=False)
class Nest:
    #: Outermost in memory first. Each is above 1.
    extents: Shape
    sinks: tuple[Sink, ...]
    #: The graph nodes that it computes.
    nodes: tuple[Node, ...] = ()
    #: For each row axis of its kernel, which of its own axes that is.
    rows: Shape = ()

    @property
    def points(self) -> int:
        return math.prod(self.extents)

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
    def usual_exprs(self) -> list[Expr]:
        """Those that are evaluated away from the margins."""
        if all(expr.op != "within" for expr in self.exprs):
            return self.exprs
        return list(postorder(self.terms, lambda expr: expr.args[2:3] if expr.op == "within" else expr.args))

    @cached_property
    def usual_reads(self) -> list[Access]:
        return [expr.payload for expr in self.usual_exprs if expr.op == "read"]

    @cached_property
    def widest_item(self) -> int:
        return max([1, *(expr.dtype.itemsize for expr in self.usual_exprs if expr.op != "position")])

    @cached_property
    def reads(self) -> list[Access]:
        return [leaf.payload for leaf in self.leaves if leaf.op == "read"]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.reads, *(sink.target for sink in self.sinks)]

    @property
    def affines(self) -> list[Affine]:
        positions = [leaf.payload for leaf in self.leaves if leaf.op == "position"]
        return [*(access.address for access in self.accesses), *positions]

    @cached_property
    def cost(self) -> int:
        """Of one point."""
        return sum(map(own_cost, self.usual_exprs)) + 2 * len(self.sinks)

    @cached_property
    def reduced(self) -> Shape:
        """The axes that its reductions fold, which are the same for all of them."""
        fold = next((sink for sink in self.sinks if sink.reduction), None)
        return tuple(axis for axis, step in enumerate(fold.target.address.strides) if not step) if fold else ()

    @property
    def is_ordered(self) -> bool:
        """Whether two of its points may store to one place, so that their order matters."""
        return any(sink.target.is_indirect and not all(sink.target.address.strides) for sink in self.sinks)

    def moved_sinks(self, move: Callable[[Affine], Affine], rewriter: Rewriter) -> list[Sink]:
        """Its sinks, with `move` applied to every address and position."""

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
        """The nest with only these axes, in this order, and with new extents for them."""
        order = list(axes)

        def move(affine: Affine) -> Affine:
            return Affine(affine.offset, tuple([affine.strides[axis] for axis in order]))

        rows = tuple(order.index(axis) for axis in self.rows if axis in order)
        return replace(self, extents=extents, sinks=tuple(self.moved_sinks(move, Rewriter())), rows=rows)


@dataclass(frozen=True, eq=False)
class NumpyStep:
    """A node that NumPy runs between kernels."""

    node: Node
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class LoopStep:
    node: Node
    #: Its invariants, and its carries, which it both reads and overwrites.
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


class NotFused(NamedTuple):
    """The result of an attempt to fuse that was refused. `explain` shows the reason."""

    reason: str


def read_expr(access: Access) -> Expr:
    return Expr("read", (), access.buffer.value.spec.dtype, access)


def store_if_no_reduced_axes(sink: Sink) -> Sink:
    """A fold that has no axis left to run over, as a plain store."""
    if sink.reduction is None or not all(sink.target.address.strides):
        return sink
    result = sink.terms[-1]
    # Like NumPy's, a sum starts from +0.0, so it is never -0.0.
    return Sink(sink.target, (result + 0.0 if sink.reduction.additive and result.is_float else result,))
