"""Traces the subgraph that one run needs, with the shapes that it is fed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusedflow._base.devices import on_device
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._base.walks import postorder
from fusedflow._features.session.operation import GraphTensor, Operation, refuse_new_variables
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.tracing.trace import Trace
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.structural import IDENTITY
from fusedflow._jit.function import RecordedCall
from fusedflow._jit.signature import check_shape
from fusedflow.errors import InvalidArgumentError


class _Version(NamedTuple):
    """A variable's value after the op whose `_number` is `number`."""

    number: int
    value: Value


def _producers(op: Operation, fed: Mapping[Any, Any]) -> list[Operation]:
    return [*(tensor.op for tensor in op._inputs if tensor not in fed), *op._control_inputs]


def needed_ops(fetches: Iterable[Any], fed: Mapping[Any, Any]) -> list[Operation]:
    """Returns the ancestors of the fetches, stopping at fed tensors, in the order of their creation."""
    roots = [
        fetch if isinstance(fetch, Operation) else fetch.op for fetch in fetches if fetch._graph and fetch not in fed
    ]
    return sorted(postorder(roots, lambda op: _producers(op, fed)), key=lambda op: op._number)


class Replay:
    """Makes each op's call again in one trace, with its control edges and the variable values that it should see.

    An op reads the value left by the last assignment among its ancestors. Assignments to one variable are chained, in
    the order of their creation.
    """

    def __init__(self, trace: Trace, fed: Mapping[Any, Tensor]) -> None:
        self._trace, self._fed = trace, fed
        self.values: dict[Any, Any] = dict(fed)
        self._fed_variables = {key: traced_value(tensor) for key, tensor in fed.items() if isinstance(key, Variable)}
        self._latest: dict[Variable, _Version] = {}
        #: For each op, the variable versions that its descendants see.
        self._visible_after: dict[Operation, dict[Variable, _Version]] = {}
        #: For each op, the nodes that a control edge from it must wait for.
        self._completion_nodes: dict[Operation, tuple[Node, ...]] = {}
        #: For each op that assigns nothing, its result nodes. They would be dead code if only the op is requested.
        self._pure_nodes: dict[Operation, tuple[Node, ...]] = {}

    def value_of(self, tensor: GraphTensor) -> Any:
        return self.values[tensor]

    def run(self, ops: Sequence[Operation], fetches: Sequence[Any]) -> None:
        # An initial value may depend on other variables, which this same run may be initialising.
        initializers = {op for op in ops if any(variable.initializer is op for variable in op._writes)}
        initial = set(postorder(initializers, lambda op: _producers(op, self._fed)))
        for op in ops:
            inherited = self._merged([self._visible_after[other] for other in _producers(op, self._fed)])
            if op in initial:
                read = (tensor for tensor in op._inputs if isinstance(tensor, Variable))
                initialized = (self._visible_after.get(variable.initializer, {}) for variable in read)
                inherited = self._merged([inherited, *initialized])
            try:
                with on_device(op.device):
                    self._replay(op, inherited)
            except Exception as error:
                error.add_note(located(f"  in the op {op.name!r}, made", op._location).replace("\n  at", " at", 1))
                raise
        requested = [
            *(fetch for fetch in fetches if isinstance(fetch, Operation)),
            *(c for op in ops for c in op._control_inputs),
        ]
        self._trace.effects += [node for op in dict.fromkeys(requested) for node in self._pure_nodes.get(op, ())]
        self._trace.visible, self._trace.control, self._trace.location = dict(self._fed_variables), (), None
        self._trace.variables_written = {variable: version.value for variable, version in self._latest.items()}

    def _merged(self, views: list[dict[Variable, _Version]]) -> dict[Variable, _Version]:
        """Merges sets of variable versions, keeping the latest version of each variable."""
        distinct = list({id(view): view for view in views if view}.values())
        if len(distinct) == 1:
            return distinct[0]
        return dict(sorted((item for view in distinct for item in view.items()), key=lambda item: item[1].number))

    def _replay(self, op: Operation, inherited: dict[Variable, _Version]) -> None:
        trace = self._trace
        control = tuple(dict.fromkeys(node for other in op._control_inputs for node in self._completion_nodes[other]))
        self._visible_after[op], self._completion_nodes[op] = inherited, control
        if op._block is not None:
            raise InvalidArgumentError(located(f"{op.name!r} was made in a branch or a loop, and runs only there"))
        if op.type == "Placeholder" and op._outputs[0] not in self._fed:
            placeholder = op._outputs[0]
            message = (
                f"this run needs the placeholder {placeholder.name!r} ({placeholder.dtype}, shape {placeholder.shape})"
            )
            raise InvalidArgumentError(located(f"{message}. Give it a value in feed_dict"))
        if op._call is None:
            return

        versions = inherited | {variable: self._latest[variable] for variable in op._writes if variable in self._latest}
        trace.visible = self._fed_variables | {variable: version.value for variable, version in versions.items()}
        trace.variables_written, trace.control = {}, control
        # Nodes from a compiled function keep its own source lines, which are more precise than the call site.
        trace.location = None if isinstance(op._call.function, RecordedCall) else op._location
        first_effect, first_node = len(trace.effects), len(trace.nodes)
        leaves = leaves_of(op._call.run(self.value_of))
        if trace.has_made_variables:
            refuse_new_variables()

        results, made = [], {node for node in trace.nodes[first_node:] if node.inputs}
        for output, index in zip(op._outputs, op._result_indices, strict=True):
            assert isinstance(output, GraphTensor)
            if output._info.is_size:
                self.values.setdefault(output, int(leaves[index]))
                continue
            # An existing node would lack this op's control inputs, and a gradient could not tell the two tensors apart.
            # An identity gives the output a node of its own.
            result = as_tensor(leaves[index])
            check_shape(output.shape, result.shape, f"{output.name!r}, by the shape inferred when it was made,")
            if control or len(op._outputs) > 1 or traced_value(result).node not in made:
                result = apply(IDENTITY, result)
            self.values.setdefault(output, result)
            results.append(traced_value(result).node)
        written = {variable: _Version(op._number, value) for variable, value in trace.variables_written.items()}
        if written:
            self._latest |= written
            self._visible_after[op] = inherited | written
        else:
            self._pure_nodes[op] = tuple(results)
        assigned = (version.value.node for version in written.values())
        self._completion_nodes[op] = (*results, *trace.effects[first_effect:], *assigned) or control
