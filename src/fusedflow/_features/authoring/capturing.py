"""Captures a function by itself, apart from whatever is being traced, as an op's body is."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fusedflow._base.config import current_options, using_options
from fusedflow._base.locations import located
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.ieee import Arithmetic
from fusedflow._frontend.capture.numbers import is_scalar
from fusedflow._frontend.capture.policy import Mode, Policy
from fusedflow._frontend.capture.sources import History
from fusedflow._frontend.capture.values import RaisedError, is_tensor, unsupported
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, identity_copy, wrap
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.spec import DType, Spec
from fusedflow._jit.attempt import Outcome, attempt
from fusedflow._jit.executable import graph_of
from fusedflow.errors import DTypeError


def captured_alone(
    body: Callable[[Capture, list[Tensor]], Sequence[Tensor]], specs: Sequence[Spec], mode: Mode
) -> DataflowGraph | None:
    """The graph of `body(capture, parameters)`, or None if it does not compile, or has effects."""
    parameters: list[Any] = []

    def outcome(capture: Capture) -> Outcome:
        trace = capture.trace
        parameters[:] = map(trace.parameter, specs)
        given = [wrap(x, trace, Contiguity.DENSE, is_scalar=not x.spec.shape) for x in parameters]
        return Outcome(tuple(map(identity_copy, body(capture, given))))

    def run(options: Any) -> DataflowGraph | None:
        with using_options(options):
            found = attempt(outcome, (), {}, History(), Policy(mode, has_inputs=False, has_control_flow=True))
        trace = found.capture.trace
        if found.error or found.stores or trace.variables_used or any(node.op.effectful for node in trace.effects):
            return None
        return graph_of(trace, parameters, found.outputs)

    return contextvars.Context().run(run, current_options())


def captured_scalar_body(
    name: str, body: Any, dtypes: Sequence[DType], attrs: dict[str, Any], floats: DType, results: Sequence[DType]
) -> tuple[DataflowGraph, bool] | None:
    """The graph of an elementwise op's body, and whether it returns a tuple."""
    is_tuple = False

    def run(capture: Capture, parameters: list[Tensor]) -> list[Tensor]:
        nonlocal is_tuple
        capture.arithmetic = arithmetic = Arithmetic(capture, name, floats, any(d.kind in "iu" for d in results))
        given = {key: capture.heap.fixed(value, key) for key, value in attrs.items()}
        returned = capture.call(_numbers, capture.call(capture.heap.fixed(body, name), *parameters, **given))
        is_tuple = type(returned) is tuple
        numbers = [capture.call(_numbers, x) for x in returned] if is_tuple else [returned]
        if not numbers or not all(map(is_scalar, numbers)):
            unsupported("it returns something other than numbers")
        return list(map(arithmetic.converted, numbers, itertools.cycle(results)))

    graph = captured_alone(run, [Spec((), dtype) for dtype in dtypes], Mode.WHOLE)
    return None if graph is None else (graph, is_tuple)


def check_count(name: str, dtypes: Sequence[DType], count: int) -> None:
    if len(dtypes) not in (1, count):
        raise DTypeError(located(f"the op {name} has {count} results, but dtype= lists {len(dtypes)}"))


def _numbers(value: Any) -> Any:
    """Names the check of a body's result. As a call, it is made on each path that gives another kind of value."""
    raise NotImplementedError


@handles(_numbers)
def _checked(capture: Capture, _: Any, value: Any) -> Any:
    if is_scalar(value) or type(value) is tuple:
        return value
    if is_tensor(value) and not value.ndim:
        return value[()]
    raise RaisedError(capture.make(TypeError(f"it returned {capture.type_of(value).__name__}, not a number")))
