"""Recording under predicates, whose nodes run only if a branch on data is taken."""

from collections.abc import Iterator
from contextlib import contextmanager

from fusedflow._frontend.tracing.predicates import MOVE, Predicate
from fusedflow._frontend.tracing.tensor import Tensor, apply, traced_value
from fusedflow._frontend.tracing.trace import current_predicate, current_trace


@contextmanager
def under(predicate: Predicate | None) -> Iterator[None]:
    """Within a `with` block, records under `predicate`. Eager code has none."""
    if (trace := current_trace()) is None:
        yield
        return
    outer, trace.predicate = trace.predicate, predicate
    try:
        yield
    finally:
        trace.predicate = outer


def moved(new: Tensor | None, old: Tensor | None) -> Tensor | None:
    """`new` where the current predicate holds, and elsewhere `old`."""
    if new is None or old is None or traced_value(new) == traced_value(old):
        return old if new is None else new
    return apply(MOVE, new, old) if current_predicate() else new
