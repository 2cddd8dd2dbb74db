"""An op is one frozen record. The compiler looks at its kind, never at its name."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusedflow._ir.scalar.expr import Expr
from fusedflow._ir.spec import DType, Shape, Spec

State: TypeAlias = tuple[Expr, ...]
Rule: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Elementwise:
    """Each element of the result is `body(*elements, **attrs)`. Operands have the result's shape."""

    body: Callable[..., Expr]


@dataclass(frozen=True)
class View:
    """The result is the operand, read in another way.

    `index_map(shape, /, **attrs)` gives `(offset, strides)`: result element `i` is element `offset + i @ strides`
    of the operand in C order.
    """

    index_map: Callable[..., tuple[int, Shape]]


@dataclass(frozen=True)
class Reduction:
    """Folds away the attribute `axes`, in any order. The result is the last member of the state."""

    start: Callable[[DType], State]
    combine: Callable[[State, State], State]
    #: The state for one element, given its position among those that are folded with it.
    lift: Callable[[Expr, Expr], State] = lambda element, _position: (element,)
    #: A cheaper `combine`, for when the second state is one element that comes after all those in the first.
    advance: Callable[[State, State], State] | None = None
    #: A sum, whose rounding errors the back end must keep from piling up.
    additive: bool = False


@dataclass(frozen=True)
class Concatenation:
    """The operands fill the result between them, with no overlap.

    `index_maps(**attrs)` gives an `(offset, strides)` for each: its element `i` is element `offset + i @ strides`
    of the result in C order.
    """

    index_maps: Callable[..., list[tuple[int, Shape]]]


@dataclass(frozen=True)
class Gather:
    """The operands are `(x, *indices)`, and the result is `x[indices]`. Indices are int64, in range, of one shape."""


@dataclass(frozen=True)
class Overwrite:
    """The operands are `(x, new, *indices)`. The result is `x` after `view[indices] = new`, element by element.

    The attribute `path` lists the `(op, attribute items)` of the views that lead from `x` to `view`.
    """

    #: The op that gives `view[indices]`.
    read: Op
    #: What is written, given the element that is there and the new one.
    combine: Callable[[Expr, Expr], Expr] | None = None


@dataclass(frozen=True)
class Loop:
    """The operands are carries, then invariants. While the first carry is true, the graph `body` gives new carries.

    All control flow is compiled as this. Unless the attribute `repeats` is true, the body runs at most once. The
    attribute `steps`, if there is one, tells beforehand how often it will run.
    """


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    #: `evaluate(*arrays, **attrs)` on NumPy: the meaning of the op. It must not write to its operands.
    evaluate: Callable[..., Any]
    #: `result(*specs, **attrs)`. Like `evaluate`, it gives a plain tuple for none or several results.
    result: Callable[..., Spec | tuple[Spec, ...]]
    #: How the op fuses. Without a kind it is opaque: a NumPy step between kernels.
    kind: Elementwise | View | Reduction | Concatenation | Gather | Overwrite | Loop | None = None
    #: A cheaper way to get a node's results, where its shapes or constants allow one.
    simplify: Rule | None = None
    #: The NumPy ufunc that dispatches to this op.
    implements: Callable[..., Any] | None = None
    #: An effect is never folded or merged with another.
    effectful: bool = False
    #: If true, this opaque op raises an error for some operands.
    may_fail: bool = False
    #: Its results are its first operands. It only marks them, and the optimizer removes it.
    marker: bool = False
    #: It uses things of the calling process, so it runs on no other device.
    needs_caller: bool = False
    #: `library(xp, *arrays, **attrs)` is `evaluate` for the arrays of another library with NumPy's functions.
    library: Callable[..., Any] | None = None
    #: Makes a user's op again in another process.
    remake: Callable[[], Op] | None = None

    #: `gradient(g, y, *operands, **attrs)` gives a cotangent for each operand, or None for zero. `g` and `y` are
    #: tuples for several results. A tuple holds one rule for each operand, so that only those needed are run.
    gradient: Rule | tuple[Rule | None, ...] | None = None
    #: In place of `gradient`: `pullback(cotangents, results, operands, active, **attrs)`, all lists. It is told which
    #: operands need a cotangent, and gets the results' as `Cotangent`s, or None.
    pullback: Rule | None = None
    #: The gradient only moves and adds elements, so it can do the same to a mask.
    linear: bool = False
    #: The operands that derivatives treat as constants.
    blocked: Container[int] = ()
    #: `jvp(tangents, y, *operands, **attrs)`. Without it, forward mode is derived from the gradient.
    jvp: Rule | None = None
    #: `batch(operands, axes, **attrs)` gives `(result, axis)`. Without it, an op that is not elementwise is looped.
    batch: Rule | None = None

    def __repr__(self) -> str:
        return f"<op {self.name}>"
