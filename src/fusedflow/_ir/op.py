"""Ops and their kinds. An op is one frozen record, and the compiler dispatches on its kind, not on its name."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusedflow._ir.scalar.expr import Expr, is_fusible_product, multiply_add
from fusedflow._ir.spec import DType, Shape, Spec

#: The accumulators of a reduction, such as the greatest value so far and its position.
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
    """Reduces over the attribute `axes`, in any order. The result is the last member of the state."""

    #: Returns the identity state for a dtype.
    start: Callable[[DType], State]
    combine: Callable[[State, State], State]
    #: Returns the state for one element, given the element and its position along the reduced axes.
    lift: Callable[[Expr, Expr], State] = lambda element, _position: (element,)
    #: A cheaper `combine`, for when the second state is one element that comes after all those in the first.
    advance: Callable[[State, State], State] | None = None
    #: If true, this is a sum, and the back end must keep its rounding errors from accumulating.
    additive: bool = False

    def with_terms(self, state: State, terms: State) -> State:
        """Combines two states. A matrix product's term joins its sum in a fused multiply-add."""
        if self.additive and is_fusible_product(terms[0]):
            return (multiply_add(terms[0].args[0], terms[0].args[1], state[0]),)
        return self.combine(state, terms)


@dataclass(frozen=True)
class RunningTotal:
    """Along the attribute `axis`, each element of the result combines the one before it with the operand's."""

    combine: Callable[[Expr, Expr], Expr]
    #: `in_blocks(node, length)` gives the node's results from totals in blocks of that length. It may give None.
    in_blocks: Rule


@dataclass(frozen=True)
class Concatenation:
    """The operands together fill the result, with no overlap.

    `index_maps(**attrs)` gives an `(offset, strides)` for each operand, whose element `i` is element `offset + i @
    strides` of the result in C order.
    """

    index_maps: Callable[..., list[tuple[int, Shape]]]


@dataclass(frozen=True)
class Gather:
    """The operands are `(x, *indices)`, and the result is `x[indices]`. Indices are int64, in range, of one shape."""


@dataclass(frozen=True)
class Overwrite:
    """The operands are `(x, new, *indices)`. The result is `x` after `view[indices] = new`, element by element.

    The attribute `path` lists the `(op, attribute items)` of the views that lead from `x` to `view`. With
    `in_place=True`, the op's evaluation overwrites `x`, which must be in C order.
    """

    #: The op that gives `view[indices]`.
    read: Op
    #: Computes the value to write from the old element and the new one. By default the new one is written.
    combine: Callable[[Expr, Expr], Expr] | None = None
    #: Maps the node of a large scatter to a value that threads can compute together, or to None.
    for_threads: Rule | None = None


@dataclass(frozen=True)
class Loop:
    """The operands are carries, then invariants. While the first carry is true, the graph `body` gives new carries.

    All control flow is compiled to this. Unless the attribute `repeats` is true, the body runs at most once. The
    attribute `steps` is a known count, which a `break` may cut short: see `fixed_trips`. With `is_counted`, a counter
    that alone ends the loop starts below its limit. For `supersedes`, see `AFTER`.
    """


@dataclass(frozen=True)
class Address:
    """The address of a call's operand, in C order. The places after those of the operands are its new outputs."""

    place: int


@dataclass(frozen=True)
class Word:
    """The value of a call's operand, which is an int64."""

    place: int


#: A tuple is passed as the address of that many 64-bit words.
Argument: TypeAlias = "int | Address | Word | tuple[Argument, ...]"


@dataclass(frozen=True)
class Call:
    """Calls the C function at the address `function` with `arguments`, at a cost of about `work` instructions.

    The results are the first `updates` operands, which it may overwrite, and then arrays of the specs in `outputs`. If
    there is a `failure`, the function reports it by the floating-point flag for an invalid operation. If `is_ordered`,
    such calls must be made one at a time, in order.
    """


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    #: `evaluate(*arrays, **attrs)` runs the op on NumPy, and defines its meaning. It must not write to its operands.
    evaluate: Callable[..., Any]
    #: `result(*specs, **attrs)` infers the results' specs. Like `evaluate`, it gives a tuple for none or several.
    result: Callable[..., Spec | tuple[Spec, ...]]
    #: How the op fuses. An op without a kind is opaque, and NumPy runs it between kernels.
    kind: Elementwise | View | Reduction | RunningTotal | Concatenation | Gather | Overwrite | Loop | Call | None = None
    #: `simplify(node)` gives a cheaper `Value`, or list of them, for a node's results. It gives None if there is none.
    simplify: Rule | None = None
    #: `expand(node)` is like `simplify`, but gives a form of an opaque op that a kernel on this CPU can run.
    expand: Rule | None = None
    #: For an opaque op that maps a graph over the elements of operands of one shape: that graph, for one element.
    each: Any = None
    #: If true, that form is no faster than NumPy, and serves only to keep a loop native.
    expands_in_loops_only: bool = False
    #: The kind that this opaque op has in a fused kernel.
    fuses_as: RunningTotal | None = None
    #: The NumPy ufunc that dispatches to this op.
    implements: Callable[..., Any] | None = None
    #: If true, the op has a side effect, so it is never constant-folded or merged with a duplicate.
    effectful: bool = False
    #: If true, this opaque op raises an error for some operands.
    may_fail: bool = False
    #: If true, the op only annotates its first operands, which are its results. The optimizer removes it.
    marker: bool = False
    #: If true, the op uses state of the calling process, so it cannot run on a remote device.
    needs_caller: bool = False
    #: `library(xp, *arrays, **attrs)` is `evaluate` for the arrays of another library with NumPy's functions.
    library: Callable[..., Any] | None = None
    #: Rebuilds a user-defined op in another process.
    remake: Callable[[], Op] | None = None

    #: `gradient(g, y, *operands, **attrs)` gives a cotangent for each operand, or None for zero. `g` and `y` are
    #: tuples for several results. A tuple holds one rule for each operand, so that only those needed are run.
    gradient: Rule | tuple[Rule | None, ...] | None = None
    #: `pullback(cotangents, results, operands, active, **attrs)` is an alternative to `gradient` that takes lists.
    #: `active` says which operands need a cotangent, and each of `cotangents` is a `Cotangent` or None.
    pullback: Rule | None = None
    #: If true, the gradient only moves and adds elements, so it can also be applied to a cotangent's mask.
    linear: bool = False
    #: The positions of the operands that derivatives treat as constants.
    blocked: Container[int] = ()
    #: `jvp(tangents, y, *operands, **attrs)` is the forward-mode rule. By default it is derived from the gradient.
    jvp: Rule | None = None
    #: `batch(operands, axes, **attrs)` gives `(result, axis)` for `vmap`. Without it, `vmap` runs an op that is not
    #: elementwise in a loop.
    batch: Rule | None = None

    def __repr__(self) -> str:
        return f"<op {self.name}>"
