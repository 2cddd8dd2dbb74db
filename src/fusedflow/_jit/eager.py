"""Running one op at once, when a device scope or an operand may take it away from this machine's CPU."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from fusedflow._base.config import current_options, options
from fusedflow._base.devices import CLUSTER, LOCAL_CPU_NAME, nearest_device, on_device, requested_device
from fusedflow._base.locations import user_location
from fusedflow._compiler.passes.common_subexpressions import attribute_key
from fusedflow._frontend.tracing.trace import tracing
from fusedflow._ir.graph import Value
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Op, View
from fusedflow._ir.resident import Resident, home_of, on_host
from fusedflow._ir.spec import Shape, Spec, element_strides
from fusedflow._ir.structural import BROADCAST, IDENTITY
from fusedflow._jit.executable import Executable, graph_of


@dataclass(frozen=True)
class _Call:
    op: Op
    #: For each operand: its shape, and the spec and strides of the compact array that is passed for it.
    operands: tuple[tuple[Shape, Spec, Shape], ...]
    #: Identifies the attributes, and the line that errors are to name.
    key: Hashable
    attrs: Mapping[str, Any] = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _executable(call: _Call) -> Executable:
    with tracing() as trace:
        given = [(trace.parameter(spec), shape) for shape, spec, _ in call.operands]
        operands = [x if x.spec.shape == to else Value(trace.record(BROADCAST, [x], {"shape": to})) for x, to in given]
        outputs = trace.record(call.op, operands, call.attrs).results
    graph, inputs = graph_of(trace, [x for x, _ in given], outputs), [("operand", x[-1]) for x in call.operands]
    return Executable(trace, graph, inputs, ["result"] * len(outputs), fetched=())


def _compact(operand: Any) -> Any:
    """Drops an array's broadcast axes, so that only its distinct elements are sent."""
    if isinstance(operand, Resident):
        return operand
    return operand[(*(slice(None if stride else 1) for stride in operand.strides), ...)]


def run_op(op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
    away = next((operand for operand in operands if isinstance(operand, Resident)), None)
    device = nearest_device(requested_device(), home_of(away))
    is_there = away is not None and away.device == device and CLUSTER.get() in (None, away.cluster)
    if op.marker and (op is not IDENTITY or is_there):
        count = (
            len(specs) if type(specs := op.result(*(Spec(x.shape, x.dtype) for x in operands), **attrs)) is tuple else 1
        )
        return [operand.view() for operand in operands[:count]]
    if device == LOCAL_CPU_NAME or op.needs_caller or not operands or (away is None and isinstance(op.kind, View)):
        results = evaluate(op, list(map(on_host, operands)), attrs, check_nans=current_options().check_nans)
        return [result.view() for result in results]
    sent = list(map(_compact, operands))
    described = tuple(
        (x.shape, Spec(y.shape, y.dtype), element_strides(y)) for x, y in zip(operands, sent, strict=True)
    )
    call = _Call(op, described, (attribute_key(tuple(attrs.items())), user_location()), attrs)
    # The interpreter cannot move a value between devices, so an identity is always compiled.
    with on_device(device), options(jit=True, check_nans=False) if op is IDENTITY else nullcontext():
        return list(_executable(call).run(sent))
