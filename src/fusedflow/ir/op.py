"""An op is one frozen record. The compiler looks at its kind, never at its name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from fusedflow.ir.spec import DType, Shape, Spec
from fusedflow.scalar.expr import Expr

if TYPE_CHECKING:
    from fusedflow.ir.graph import Node, Value

State: TypeAlias = tuple[Expr, ...]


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
    """The result is the operands side by side along the attribute `axis`."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    #: `evaluate(*arrays, **attrs)` on NumPy: the meaning of the op. It must not write to its operands.
    evaluate: Callable[..., Any]
    #: `result(*specs, **attrs)`. Like `evaluate`, it gives a plain tuple for none or several results.
    result: Callable[..., Spec | tuple[Spec, ...]]
    #: How the op fuses. Without a kind it is opaque: a NumPy step between kernels.
    kind: Elementwise | View | Reduction | Concatenation | None = None
    #: A cheaper way to get a node's result, where its shapes or constants allow one.
    simplify: Callable[[Node], Value | None] | None = None
    #: The NumPy ufunc that dispatches to this op.
    implements: Callable[..., Any] | None = None
    #: An effect is never folded or merged with another.
    effectful: bool = False

    def __repr__(self) -> str:
        return f"<op {self.name}>"
