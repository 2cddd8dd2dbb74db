"""Questions about the range of an integer scalar, at the point that the current trace has reached."""

from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._frontend.tracing.trace import Trace, current_trace
from fusedflow._ir.ranges import Linear, highest, is_nonnegative, lowest

Integer = Tensor | int


def open_trace() -> Trace:
    trace = current_trace()
    assert trace is not None
    return trace


def form_of(value: Integer) -> Linear:
    return Linear(value) if isinstance(value, int) else open_trace().intervals.form(traced_value(value))


def interval(value: Integer) -> tuple[int, int]:
    form, facts = form_of(value), open_trace().facts
    return lowest(form, facts), highest(form, facts)


def is_at_most(a: Integer, b: Integer, gap: int = 0) -> bool:
    """Whether `a + gap <= b` for certain."""
    return is_nonnegative(form_of(b).minus(form_of(a)).minus(gap), open_trace().facts)


def is_within(value: Integer, low: int, high: int) -> bool:
    return is_at_most(low, value) and is_at_most(value, high)


def are_equal(a: Integer, b: Integer) -> bool:
    return is_at_most(a, b) and is_at_most(b, a)


def decided(condition: Tensor) -> bool | None:
    """The value that a condition always has here, or None."""
    trace = open_trace()
    return trace.intervals.ranges.decide(trace.intervals.expr(traced_value(condition)), trace.facts)


def declare(value: Tensor, start: Integer, stop: Integer) -> None:
    """Notes that an int64 is at least `start`, and less than `stop`."""
    ends = (end if isinstance(end, int) else traced_value(end) for end in (start, stop))
    open_trace().intervals.declare(traced_value(value), *ends)
