"""A trace records the nodes that one run of a Python function makes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from fusedflow.config import current_options
from fusedflow.errors import TraceError
from fusedflow.ir.graph import Graph, Node, Value, make_node
from fusedflow.ir.interpreter import interpret
from fusedflow.ir.op import Op
from fusedflow.ir.spec import Array, DType, TensorSpec
from fusedflow.ir.structural import CONSTANT, PARAMETER
from fusedflow.locations import located, user_location
from fusedflow.walks import postorder

_CURRENT: ContextVar[Trace | None] = ContextVar("fusedflow_trace", default=None)
current_trace = _CURRENT.get


class Trace:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.parameters: list[Node] = []
        #: The parameters that stand for Python floats, with this call's values.
        self.floats: dict[Node, float] = {}
        #: Those of them whose value Python has seen. The trace holds for that value alone.
        self.fixed: set[Node] = set()
        self.is_open = True
        self._max_nodes = current_options().max_nodes
        self._constants: dict[int, Value] = {}
        self._snapshots: dict[Hashable, Array] = {}

    def record(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Node:
        if len(self.nodes) >= self._max_nodes:
            raise TraceError(
                located(
                    f"the function has more than max_nodes = {self._max_nodes} ops. Python loops unroll: "
                    "call the function from the loop, or raise the limit with ff.options(max_nodes=...)"
                )
            )
        self.nodes.append(make_node(op, inputs, attrs, user_location()))
        return self.nodes[-1]

    def parameter(self, spec: TensorSpec) -> Value:
        self.parameters.append(self.record(PARAMETER, (), {"spec": spec}))
        return Value(self.parameters[-1])

    def constant(self, array: Array) -> Value:
        """The node for an array that nobody will write to."""
        if id(array) not in self._constants:
            self._constants[id(array)] = Value(self.record(CONSTANT, (), {"value": array}))
        return self._constants[id(array)]

    def snapshot(self, array: Array, dtype: DType) -> Array:
        """A private copy. A loop that uses one unchanged array many times gets one copy."""
        key = (array.__array_interface__["data"], array.shape, array.strides, array.dtype)
        bits = np.dtype((np.void, array.itemsize))
        known = self._snapshots.get(key)
        if known is None or not np.array_equal(known.view(bits), array.view(bits)):
            known = self._snapshots[key] = np.array(array, dtype)
        return known

    def known_value(self, value: Value) -> Array | None:
        """What `value` holds, if it depends on no array argument. The floats it depends on become fixed."""
        nodes = tuple(postorder([value.node], Node.dependencies))
        inputs = tuple(node for node in nodes if node.op is PARAMETER)
        if not all(node in self.floats for node in inputs):
            return None
        self.fixed.update(inputs)
        return interpret(Graph(nodes, inputs, (value,)), [np.asarray(self.floats[node]) for node in inputs])[0]

    def graph(self, outputs: Sequence[Value]) -> Graph:
        effects = tuple(node for node in self.nodes if node.op.effectful)
        return Graph(tuple(self.nodes), tuple(self.parameters), tuple(outputs), effects)


@contextmanager
def running(trace: Trace | None) -> Iterator[None]:
    """Within this, ops are recorded in `trace`, or run at once if it is None."""
    token = _CURRENT.set(trace)
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace()
    try:
        with running(trace):
            yield trace
    finally:
        trace.is_open = False
