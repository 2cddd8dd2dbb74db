"""A trace records the graph nodes that one run of a Python function produces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from fusedflow._base.config import current_options
from fusedflow._base.contexts import setting
from fusedflow._base.devices import DeviceSpec, on_device, requested_name, requesting
from fusedflow._base.locations import Location, located, user_location
from fusedflow._base.walks import postorder
from fusedflow._frontend.tracing.intervals import Intervals
from fusedflow._frontend.tracing.predicates import MOVE, Predicate
from fusedflow._ir.dataflow import is_loop
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.interpreter import evaluate, interpret
from fusedflow._ir.op import Op
from fusedflow._ir.ranges import Facts
from fusedflow._ir.spec import Array, Spec
from fusedflow._ir.structural import CONSTANT, PARAMETER
from fusedflow.errors import TraceError

# The fixed overhead of evaluating one op on NumPy, as an equivalent number of elements.
_ELEMENTS_PER_OP = 10_000
_MOST_KEPT_BYTES = 1 << 30

_CURRENT: ContextVar[Trace | None] = ContextVar("fusedflow_trace", default=None)
current_trace = _CURRENT.get


Structure = Callable[[DataflowGraph, Mapping[Node, Predicate]], DataflowGraph]


def current_predicate() -> Predicate | None:
    return trace.predicate if (trace := current_trace()) else None


class Loan(NamedTuple):
    """An array from outside a native loop, while that is traced: its parameter, and the state of its cell before."""

    parameter: Value
    contents: Value
    trace: Trace
    is_written: bool
    predicate: Predicate | None


class Trace:
    def __init__(self, parent: Trace | None = None) -> None:
        #: A nested trace, such as a loop body, may use its parent's values. The outermost holds the constants.
        self.parent, self._root = parent, parent and parent.root
        self.nodes: list[Node] = []
        self.parameters: list[Node] = []
        #: Nodes that must run, whether or not a result needs them.
        self.effects: list[Node] = []
        #: Nodes that are left out if nothing uses them, even if they may fail.
        self.optional: set[Node] = parent.optional if parent else set()
        #: The control dependencies of new nodes.
        self.control: tuple[Node, ...] = ()
        #: If set, new nodes are attributed to this line rather than to the one that is running.
        self.location: Location | None = parent.location if parent else None
        #: The parameters whose concrete values in this call are available during tracing.
        self.known: dict[Node, Array] = parent.known if parent else {}
        #: The nodes that depend on any other parameter.
        self.unknown: set[Node] = parent.unknown if parent else set()
        #: The known parameters whose values were used. The trace is specialized to those values.
        self.pinned: set[Node] = parent.pinned if parent else set()
        #: Each variable's value on entry, its value on exit, and the value that a read would see at this point.
        self.variables_read: dict[Any, Value] = {}
        self.variables_written: dict[Any, Value] = {}
        self.visible: dict[Any, Value] = {}
        #: Every variable that is read, including those that are read only after being written.
        self.variables_used: dict[Any, None] = parent.variables_used if parent else {}
        self.has_made_variables = False
        #: Of the outermost: whether a loop over elements will be fast, and whether one may have effects.
        self.has_native_loops = self.allows_effects = False
        #: Whether a length that is 1 only at run time is broadcast, which makes every such array slower to read.
        self.stretches_lengths = False
        #: The devices that must be present, each with a description of what requested it.
        self.required: dict[DeviceSpec, str] = {}
        #: In the body of a `vmap`, the traced index along the batch axis.
        self.lane: Any = None
        #: The cost so far, in elements, of evaluating known values.
        self.evaluated = 0
        #: The predicate of new nodes, that of each node that has one, and what makes branches of them in the end.
        self.predicate: Predicate | None = None
        self.predicates: dict[Node, Predicate] = {}
        self.structure: Structure | None = parent.structure if parent else None
        self.intervals: Intervals = parent.intervals if parent else Intervals()
        self._facts: Facts = parent.facts if parent else ()
        #: In the body of a native loop, the cells from outside that it has used.
        self.borrowed: dict[Any, Loan] | None = None
        #: By identity, the arrays that are yet to be computed from others. They must hear of a write before it is made.
        self.deferred: WeakValueDictionary[int, Any] = WeakValueDictionary()
        #: The nodes of this trace and of all those in it.
        self.all_nodes: list[Node] = parent.all_nodes if parent else []
        #: Of the outermost, if it is traced by value: the results of the nodes that have been evaluated.
        self.results: dict[Node, list[Array]] | None = None
        self._kept_bytes = 0
        self.is_open = True
        self._max_nodes = current_options().max_nodes
        self._constants: dict[int, Value] = {}

    @property
    def root(self) -> Trace:
        return self._root or self

    @property
    def facts(self) -> Facts:
        return self.predicate.facts if self.predicate else self._facts

    def before_write(self, cell: object) -> None:
        """Announces a write to a cell or, with None, to any."""
        for array in list(self.deferred.values()):
            array.before_write(cell)

    def graph(self, inputs: Sequence[Node], outputs: Sequence[Value]) -> DataflowGraph:
        """All of its nodes, with a branch for those under each predicate."""
        nodes = self.nodes
        if self.optional:
            roots = [*(node for node in nodes if node not in self.optional), *(value.node for value in outputs)]
            nodes = list(filter(set(postorder(roots, Node.dependencies)).__contains__, nodes))
        graph = DataflowGraph(tuple(nodes), tuple(inputs), tuple(outputs), tuple(self.effects))
        return self.structure(graph, self.predicates) if self.structure else graph

    def record(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Node:
        if len(self.nodes) >= self._max_nodes:
            raise TraceError(
                located(
                    f"the function has more than max_nodes = {self._max_nodes} ops. "
                    "Write long loops with ff.scan or ff.fori_loop, or raise the limit with ff.options(max_nodes=...)"
                )
            )
        control = () if op is CONSTANT or op is PARAMETER else self.control
        if op.effectful:  # Effects keep their order.
            latest = next(([effect] for effect in reversed(self.effects) if effect.op.effectful), [])
            control = tuple(dict.fromkeys([*control, *latest, *self.effects[-1:]]))
        device = "" if op is PARAMETER else requested_name()
        node = make_node(op, inputs, attrs, self.location or user_location(), control, device)
        self.nodes.append(node)
        self.all_nodes.append(node)
        if self.predicate and op is not CONSTANT and op is not PARAMETER:
            if op.effectful and not self.root.allows_effects:
                raise TraceError(located("it prints or asserts in a branch on data, which is not compiled"))
            self.predicates[node] = self.predicate
        if op is PARAMETER or op is MOVE or any(value.node in self.unknown for value in inputs):
            self.unknown.add(node)
        if op.effectful:
            self.effects.append(node)
        return node

    def parameter(self, spec: Spec) -> Value:
        self.parameters.append(self.record(PARAMETER, (), {"spec": spec}))
        return Value(self.parameters[-1])

    def constant(self, array: Array) -> Value:
        """The constant node for `array`, which must never be modified afterwards."""
        # A body keeps its own numbers. A tape may be watching a float, but not one that Python's loop has made.
        is_own = not array.ndim and (array.dtype.kind in "biu" or (self.borrowed is not None and array.base is None))
        if self.parent and not is_own:
            return self.parent.constant(array)
        if id(array) not in self._constants:
            self._constants[id(array)] = Value(self.record(CONSTANT, (), {"value": array}))
        return self._constants[id(array)]

    def read(self, variable: Any, spec: Spec) -> Value:
        if variable in self.visible:
            return self.visible[variable]
        if self.parent:
            return self.parent.read(variable, spec)
        if variable not in self.variables_read:
            self.variables_read[variable] = self.parameter(spec)
        return self.variables_read[variable]

    def write(self, variable: Any, value: Value) -> None:
        if self.predicate:
            raise TraceError(located("it assigns to a Variable in a branch on data, which is not compiled"))
        self.visible[variable] = value
        if variable._home is not self:
            self.variables_written[variable] = value

    @contextmanager
    def knowing(self, values: Mapping[Node, Array]) -> Iterator[None]:
        """Within a `with` block, these parameters are known too, and so is whatever follows from them on every path."""
        known, unknown = dict(self.known), set(self.unknown)
        self.known.update(values)
        for node in () if values.keys() <= known.keys() else self.nodes:
            is_follower = node.inputs and node not in self.predicates and not node.op.effectful and not is_loop(node)
            if node in values or (
                is_follower and not node.op.needs_caller and self.unknown.isdisjoint(x.node for x in node.inputs)
            ):
                self.unknown.discard(node)
        try:
            yield
        finally:
            self.unknown.update(unknown)
            for node in values.keys() - known.keys():
                del self.known[node]

    def known_value(self, value: Value) -> Array | None:
        """Evaluates `value` and pins the parameters that it uses. Returns None if any of them is not known."""
        if value.node in self.unknown:
            return None
        if self.is_open and self.root.results is not None:
            return self.root._evaluated_once(value, self.root.results)
        nodes = tuple(postorder([value.node], _sources))
        inputs = tuple(node for node in nodes if node.op is PARAMETER)
        if not all(self.is_open and node in self.known for node in inputs):
            return None
        self.pinned.update(inputs)
        self.root.evaluated += sum(_ELEMENTS_PER_OP + spec.size for node in nodes for spec in node.specs)
        return interpret(DataflowGraph(nodes, inputs, (value,)), [self.known[node] for node in inputs])[0]

    def _evaluated_once(self, value: Value, results: dict[Node, list[Array]]) -> Array:
        """Every branch asks for a value, so working each out from the start would take quadratic time."""
        for node in postorder([value.node], _sources, results):
            operands = [results[source.node][source.position] for source in node.inputs]
            is_given = node.op is PARAMETER
            results[node] = [self.known[node]] if is_given else evaluate(node.op, operands, node.attrs, node.location)
            self._kept_bytes += sum(array.nbytes for array in results[node] if array.base is None and not is_given)
            if self._kept_bytes > _MOST_KEPT_BYTES:
                raise TraceError(located("the values that decide its branches take too much memory"))
        return results[value.node][value.position].copy()


def _sources(node: Node) -> list[Node]:
    return [source.node for source in node.inputs]


def set_current_trace(trace: Trace | None) -> AbstractContextManager[object]:
    """Within a `with` block, records ops in `trace`, or runs them eagerly if it is None."""
    return setting(_CURRENT, trace)


@contextmanager
def attributed_to(location: Location, device: str) -> Iterator[None]:
    """Within a `with` block, attributes new ops to a line of the user's code, and requests `device` for them."""
    with on_device(device):
        trace = current_trace()
        if trace is None:
            yield
            return
        outer, trace.location = trace.location, location
        try:
            yield
        finally:
            trace.location = outer


@contextmanager
def tracing(parent: Trace | None = None) -> Iterator[Trace]:
    """Opens a new trace and makes it current for a `with` block."""
    trace = Trace(parent)
    try:
        # The caller's device scope is applied when the trace is run, so one trace serves every scope.
        with set_current_trace(trace), nullcontext() if parent else requesting(None):
            yield trace
    finally:
        trace.is_open = False
