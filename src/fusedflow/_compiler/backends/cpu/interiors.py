"""Index-set splitting: finds the part of a row in which no roll or padding meets its margins."""

from dataclasses import replace
from typing import NamedTuple

from fusedflow._base.sizes import computed
from fusedflow._base.spans import span
from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.scalar.expr import Expr, Rewriter

# In a longer row the margins cost little, and a second pass would defeat non-temporal stores.
_LONGEST_SPLIT = 512


class Interior(NamedTuple):
    #: The nest without its tests along the axis, which is right for the indices from `start` to `stop`.
    nest: Nest
    start: int
    stop: int


def _tests_along(axis: int, expr: Expr) -> bool:
    strides = expr.args[0].payload.strides if expr.op == "within" else ()
    return bool(strides) and all(stride == (other == axis) for other, stride in enumerate(strides))


def has_wide_margins(nest: Nest, axis: int) -> bool:
    """Whether much of a row would be in vectors that touch a margin, whose lanes are computed one by one."""
    return any(_tests_along(axis, expr) for expr in nest.interior_exprs) and nest.extents[axis] <= _LONGEST_SPLIT


def interior_of(nest: Nest, axis: int) -> Interior | None:
    """Returns None if splitting would not pay, or if the nest's iterations cannot be run apart."""
    if nest.reduced or nest.is_ordered or nest.carried is not None or not has_wide_margins(nest, axis):
        return None
    spans: list[range] = []

    def untested(expr: Expr) -> Expr:
        if not _tests_along(axis, expr):
            return expr
        index, length, inside, _ = expr.args
        spans.append(span(-index.payload.offset, computed(int, length.payload.value) - index.payload.offset))
        return inside

    new = Rewriter()(nest.terms, lambda leaf: leaf, untested)
    sinks = tuple(sink._replace(terms=tuple(new[term] for term in sink.terms)) for sink in nest.sinks)
    start = max(0, *(each.start for each in spans))
    return Interior(replace(nest, sinks=sinks), start, max(start, min(each.stop for each in spans)))
