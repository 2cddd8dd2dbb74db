"""Loops whose bodies write to arrays from outside, as Python's do. Each array that is written to becomes a carry."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusedflow._base.locations import located
from fusedflow._frontend.control.bodies import record, unset
from fusedflow._frontend.control.loop_ops import PYTHON_LOOP
from fusedflow._frontend.control.replay import draws_in, record_with_replay
from fusedflow._frontend.ops.indexing import REQUIRE
from fusedflow._frontend.tracing.bounds import Integer, declare, interval, is_at_most, open_trace
from fusedflow._frontend.tracing.cells import Cell, Contiguity
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    as_tensor,
    refuse_closed_over,
    traced_value,
    wrap,
)
from fusedflow._frontend.tracing.trace import tracing
from fusedflow._frontend.transforms.bodies import closed
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import Spec
from fusedflow.errors import TraceError


class LoopBody:
    """One tracing of a loop's body. Until `record` is called, it has changed nothing outside itself."""

    def __init__(self) -> None:
        self._outer = open_trace()
        #: The parameter, the first value and the next value of each carry.
        self._carries: dict[Value, tuple[Tensor | None, Value]] = {}
        #: The parameter and the last contents of each array from outside.
        self.borrowed: dict[Cell, tuple[Value, Value]] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with tracing(self._outer) as self.trace:
            self.trace.borrowed = {}
            self.flag = self.carry(Spec((), BOOL), None)
            try:
                yield
            finally:
                for cell, loan in self.trace.borrowed.items():
                    self.borrowed[cell] = loan.parameter, cell.take_back(loan)

    def carry(self, spec: Spec, start: Tensor | None) -> Tensor:
        """A new carry's value in the body. It keeps that value unless `advance` is called."""
        parameter = self.trace.parameter(spec)
        self._carries[parameter] = start, parameter
        return wrap(parameter, self.trace, Contiguity.DENSE, is_scalar=not spec.shape)

    def advance(self, parameter: Value, following: Value) -> None:
        self._carries[parameter] = self._carries[parameter][0], following

    def counter(self, count: Integer) -> Tensor:
        counter = self.carry(Spec((), INT64), as_tensor(0))
        declare(counter, 0, count)
        return counter

    def record(self, enters: Tensor | bool, **attrs: Any) -> tuple[Node, dict[Value, Tensor]]:
        """Records the loop, and updates the arrays that it writes to. Gives its node, and each carry's last value."""
        written = {cell: pair for cell, pair in self.borrowed.items() if pair[0] != pair[1]}
        for cell in self.borrowed:
            cell.lend_to(self._outer)
        if any(cell.trace is not self._outer for cell in written):
            refuse_closed_over()
        has_effects = any(node.op.effectful for node in self.trace.effects)
        if self.trace.variables_written or (has_effects and not self.trace.root.allows_effects):
            raise TraceError(located("it assigns to a Variable or prints, which a native loop does not"))
        starts = [unset(key.spec) if start is None else start for key, (start, _) in self._carries.items()]
        read = [cell for cell in self.borrowed if cell not in written]
        parameters = [*self._carries, *(self.borrowed[cell][0] for cell in (*written, *read))]
        outputs = [*(following for _, following in self._carries.values()), *(last for _, last in written.values())]
        graph, captured = closed(self.trace, outputs, [parameter.node for parameter in parameters])
        operands = [
            as_tensor(enters),
            *starts[1:],
            *(tensor_of(cell.contents) for cell in (*written, *read)),
            *captured,
        ]
        # The loop may rely on the checks before it, to stay within its arrays or to end.
        outer, control = self._outer, self._outer.control
        outer.control = (*control, *(check for check in outer.effects if check.op is REQUIRE))
        is_replayed = any(tape.trace is outer for tape in tapes_of(outer)) and any(draws_in(graph))
        results = (record_with_replay if is_replayed else record)(PYTHON_LOOP, operands, graph, **attrs)
        outer.control = control
        values = list(map(traced_value, results))
        for cell, value in zip(written, values[len(starts) :], strict=True):
            cell.rebind(value)
        if graph.effects and not has_effects and not is_replayed:
            outer.effects.append(values[0].node)
        return values[0].node, dict(zip(self._carries, results, strict=False))


def for_range(count: Integer, step: Callable[..., Sequence[Any] | None], *starts: Tensor) -> list[Tensor]:
    """Records a loop of `carries = step(index, *carries)`, for each index below `count`. Gives the last carries."""
    body = LoopBody()
    with body.tracing():
        index, carries = body.counter(count), [body.carry(start._spec, start) for start in starts]
        keys = list(map(traced_value, (index, body.flag, *carries)))
        following: Any = index + 1
        results = step(index, *carries) or ()
        for key, value in zip(keys, (following, following < count, *results), strict=True):
            body.advance(key, traced_value(value))
    enters = is_at_most(1, count) or as_tensor(count) > 0
    lasts = body.record(enters, **counted(count))[1]
    return [lasts[key] for key in keys[2:]]


def for_each(
    lengths: Sequence[Integer], step: Callable[..., Sequence[Any] | None], *starts: Tensor, outer: Sequence[Any] = ()
) -> Sequence[Any]:
    """Records nested loops of `carries = step(position, *carries)`."""
    if not lengths:
        return step(outer, *starts) or ()
    if isinstance(lengths[0], int) and lengths[0] == 1:
        return for_each(lengths[1:], step, *starts, outer=(*outer, 0))
    return for_range(
        lengths[0], lambda at, *carries: for_each(lengths[1:], step, *carries, outer=(*outer, at)), *starts
    )


def counted(count: Integer) -> dict[str, Any]:
    """The attributes of a loop that a counter ends."""
    return {
        "is_counted": True,
        "steps": count if isinstance(count, int) else None,
        "most_steps": max(interval(count)[1], 0),
    }
