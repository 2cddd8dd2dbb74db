"""Tracing the part of a graph that one run needs, with the shapes that it is fed."""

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
    """A variable's value after the op with this number."""

    number: int
    value: Value


def _producers(op: Operation, fed: Mapping[Any, Any]) -> list[Operation]:
    return [*(tensor.op for tensor in op._inputs if tensor not in fed), *op._control_inputs]


def needed_ops(fetches: Iterable[Any], fed: Mapping[Any, Any]) -> list[Operation]:
    """The ancestors of the fetches, up to what is fed, in the order of their creation."""
    roots = [
        fetch if isinstance(fetch, Operation) else fetch.op for fetch in fetches if fetch._graph and fetch not in fed
    ]
    return sorted(postorder(roots, lambda op: _producers(op, fed)), key=lambda op: op._number)


class Replay:
    """An op reads a variable as the last assign among its ancestors left it. Assigns follow on from one another."""

    def __init__(self, trace: Trace, fed: Mapping[Any, Tensor]) -> None:
        self._trace, self._fed = trace, fed
        self.values: dict[Any, Any] = dict(fed)
        self._at_start = {key: traced_value(tensor) for key, tensor in fed.items() if isinstance(key, Variable)}
        self._latest: dict[Variable, _Version] = {}
        self._seen: dict[Operation, dict[Variable, _Version]] = {}
        #: The nodes that have run once an op has.
        self._done: dict[Operation, tuple[Node, ...]] = {}
        #: Of those, the ones whose values nothing else would ask for.
        self._pure: dict[Operation, tuple[Node, ...]] = {}

    def value_of(self, tensor: GraphTensor) -> Any:
        return self.values[tensor]

    def run(self, ops: Sequence[Operation], fetches: Sequence[Any]) -> None:
        # An initial value may be made from other variables, which this same run may be initialising.
        initializers = {op for op in ops if any(variable.initializer is op for variable in op._writes)}
        initial = set(postorder(initializers, lambda op: _producers(op, self._fed)))
        for op in ops:
            seen = self._merged([self._seen[other] for other in _producers(op, self._fed)])
            if op in initial:
                read = (tensor for tensor in op._inputs if isinstance(tensor, Variable))
                seen = self._merged([seen, *(self._seen.get(variable.initializer, {}) for variable in read)])
            try:
                with on_device(op.device):
                    self._replay(op, seen)
            except Exception as error:
                error.add_note(located(f"  in the op {op.name!r}, made", op._location).replace("\n  at", " at", 1))
                raise
        asked = [
            *(fetch for fetch in fetches if isinstance(fetch, Operation)),
            *(c for op in ops for c in op._control_inputs),
        ]
        self._trace.effects += [node for op in dict.fromkeys(asked) for node in self._pure.get(op, ())]
        self._trace.visible, self._trace.control, self._trace.location = dict(self._at_start), (), None
        self._trace.variables_written = {variable: version.value for variable, version in self._latest.items()}

    def _merged(self, views: list[dict[Variable, _Version]]) -> dict[Variable, _Version]:
        distinct = list({id(view): view for view in views if view}.values())
        if len(distinct) == 1:
            return distinct[0]
        return dict(sorted((item for view in distinct for item in view.items()), key=lambda item: item[1].number))

    def _replay(self, op: Operation, seen: dict[Variable, _Version]) -> None:
        trace = self._trace
        control = tuple(dict.fromkeys(node for other in op._control_inputs for node in self._done[other]))
        self._seen[op], self._done[op] = seen, control
        if op.type == "Placeholder" and op._outputs[0] not in self._fed:
            placeholder = op._outputs[0]
            message = (
                f"this run needs the placeholder {placeholder.name!r} ({placeholder.dtype}, shape {placeholder.shape})"
            )
            raise InvalidArgumentError(located(f"{message}. Give it a value in feed_dict"))
        if op._call is None:
            return

        versions = seen | {variable: self._latest[variable] for variable in op._writes if variable in self._latest}
        trace.visible = self._at_start | {variable: version.value for variable, version in versions.items()}
        trace.variables_written, trace.control = {}, control
        # Within a function, its own lines say more than the line that called it.
        trace.location = None if isinstance(op._call.function, RecordedCall) else op._location
        first_effect, first_node = len(trace.effects), len(trace.nodes)
        leaves = leaves_of(op._call.run(self.value_of))
        if trace.has_made_variables:
            refuse_new_variables()

        results, made = [], {node for node in trace.nodes[first_node:] if node.inputs}
        for output, place in zip(op._outputs, op._result_places, strict=True):
            assert isinstance(output, GraphTensor)
            if output._outline.is_size:
                self.values.setdefault(output, int(leaves[place]))
                continue
            # An old node would not carry this op's control inputs, and a gradient could not tell the two apart.
            result = as_tensor(leaves[place])
            check_shape(output.shape, result.shape, f"{output.name!r}, by what was known when it was made,")
            if control or len(op._outputs) > 1 or traced_value(result).node not in made:
                result = apply(IDENTITY, result)
            self.values.setdefault(output, result)
            results.append(traced_value(result).node)
        written = {variable: _Version(op._number, value) for variable, value in trace.variables_written.items()}
        if written:
            self._latest |= written
            self._seen[op] = seen | written
        else:
            self._pure[op] = tuple(results)
        self._done[op] = (*results, *trace.effects[first_effect:], *(v.value.node for v in written.values())) or control
