"""Gradients in a user's graph. They are one op, which runs the backward pass once a run has traced its ancestors."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.walks import postorder
from fusedflow._features.session.operation import GraphTensor, Operation
from fusedflow._features.session.probing import probe
from fusedflow._frontend.numpy.tensor_functions import identity
from fusedflow._frontend.tracing.recording import recording_graph, replay_scope
from fusedflow._frontend.tracing.tape import Recorder, TapeEntry, is_inexact, key_of
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.transforms.reverse import backward_pass, check_has_rule, on_path, upstream_entries
from fusedflow._ir.structural import IDENTITY
from fusedflow._jit.seeds import finished, seeded, source_contents, steepest, tensors_in, wants_zeros, weighted
from fusedflow.errors import FailedPreconditionError, InvalidArgumentError

Targets = Sequence[tuple[Tensor, Any]]


def _backward_pass(targets: Targets, sources: Sequence[Tensor], stops: Iterable[Tensor], zeros: bool) -> list[Any]:
    """Runs the backward pass over everything that the current trace has recorded."""
    seeds = [seeded(target, weight) for target, weight in targets if is_inexact(target)]
    wanted, ends = list(map(source_contents, sources)), {key_of(source_contents(stop)) for stop in stops}
    found = backward_pass(upstream_entries(contents for contents, _ in seeds), seeds, wanted, ends)
    return [finished(g, source, zeros) for g, source in zip(found, wanted, strict=True)]


class _GradientFunction:
    """The function that a gradient op calls when it is traced."""

    def __init__(self, stops: Collection[Tensor]) -> None:
        self._stops = stops

    def __call__(self, targets: Targets, sources: Sequence[Tensor]) -> list[Any]:
        scope = replay_scope()
        assert scope is not None
        stops = [scope.values[stop] for stop in self._stops if isinstance(scope.values.get(stop), Tensor)]
        return _backward_pass(targets, sources, stops, zeros=True)


def _tape_identity(tensor: Tensor) -> Any:
    """Returns the object by which a tape identifies this tensor."""
    return tensor._anchor if isinstance(tensor, Variable) else tensor


def _steps_of(op: Operation) -> list[TapeEntry]:
    """Returns tape steps that lead from an op's inputs to its outputs, found by tracing it with trial shapes."""

    def edge(operands: Sequence[Any], results: Sequence[Any]) -> TapeEntry:
        return TapeEntry(IDENTITY, operands, {}, results, op._location, list(map(is_inexact, operands)))

    if op._call is None:
        return []
    if isinstance(op._call.function, _GradientFunction):
        return [edge(list(map(_tape_identity, (*op._inputs, *op._reads))), op._outputs)]
    inferred = probe(op._graph, op._call, keeps_constant=False)
    outputs = [inferred.sample_results[index] for index in op._result_indices]
    return [
        *(edge([tensor], [value]) for tensor, value in inferred.sample_inputs),
        *upstream_entries(filter(None, outputs)),
        *(edge([value], [tensor]) for value, tensor in zip(outputs, op._outputs, strict=True) if value is not None),
    ]


class GraphTape(Recorder):
    """A gradient tape over the ops that are added to a graph. If `ops` is None, every op counts as recorded."""

    def __init__(self, graph: Any, watches_variables: bool = False) -> None:
        super().__init__(graph, watches_variables)
        self.ops: set[Operation] | None = set()
        self.stops: Collection[Tensor] = ()
        self.name = "gradients"

    def record(self, op: Operation) -> None:
        for variable in op._reads:
            self.notice(variable)
        if self.ops is not None and any(self.tracks(_tape_identity(x)) for x in (*op._inputs, *op._reads)):
            self.ops.add(op)
            for output in op._outputs:
                self.track(output)

    def watch(self, tensor: Tensor) -> None:
        if isinstance(self._checked(tensor), Variable):
            self.watch_variable(tensor)
        else:
            self.track(tensor)

    def stand_in(self, value: Any) -> Tensor:
        with self.home.as_default():
            self.watch(tensor := identity(value))
        return tensor

    def _checked(self, tensor: Tensor) -> Tensor:
        """Returns `tensor`, after checking that it belongs to this graph or is an eager variable."""
        if tensor._graph is not self.home and not (isinstance(tensor, Variable) and tensor._graph is None):
            raise InvalidArgumentError(located("a gradient in a graph can involve only its tensors, and variables"))
        return tensor

    def gradients(self, targets: Targets, sources: Sequence[Tensor], zeros: bool) -> list[Any]:
        ends = [self._checked(target) for target, _ in targets]
        is_watched = {
            x: self.ops is None or self.tracks(_tape_identity(self._checked(x))) for x in map(self._checked, sources)
        }
        ops, stops = self._ancestors(ends)
        reached = {x for x in sources if is_watched[x]}
        steps: list[TapeEntry] = []
        for op in ops:
            if any(tensor in reached for tensor in (*op._inputs, *op._reads)):
                reached.update(op._outputs)
                steps += _steps_of(op)

        starts, finishes = [_tape_identity(x) for x in sources if is_watched[x]], list(map(_tape_identity, ends))
        path = on_path(steps, starts, finishes, set(map(key_of, stops)))
        used = set(map(key_of, filter(is_inexact, finishes)))
        for step in path:
            check_has_rule(step)
            used.update(key_of(x) for x, active in zip(step.operands, step.active, strict=True) if active)
        connected = list(dict.fromkeys(x for x in sources if key_of(_tape_identity(x)) in used))
        with self.home.as_default():
            results = (
                self.home._record(self.name, _GradientFunction(stops), (targets, connected), {}, None)
                if connected
                else []
            )
            found = dict(zip(connected, results, strict=True))
            return [found[x] if x in found else np.zeros_like(identity(x)) if zeros else None for x in sources]

    def _ancestors(self, targets: Sequence[Tensor]) -> tuple[list[Operation], set[Tensor]]:
        """Returns the recorded ops that the targets depend on, and the tensors at which the backward pass stops."""
        stops: set[Tensor] = {stop for stop in self.stops if isinstance(stop, GraphTensor)}

        def producers(tensors: Iterable[Tensor]) -> list[Operation]:
            made = [tensor for tensor in tensors if isinstance(tensor, GraphTensor)]
            stops.update(tensor for tensor in made if self.ops is not None and tensor.op not in self.ops)
            return [tensor.op for tensor in made if tensor not in stops]

        return list(postorder(producers(targets), lambda op: producers(op._inputs))), stops


class _TraceTape:
    """Gives the current trace the `gradients` method of a tape."""

    def __init__(self, stops: Sequence[Tensor]) -> None:
        self._stops = stops

    def gradients(self, targets: Targets, sources: Sequence[Tensor], zeros: bool) -> list[Any]:
        return _backward_pass(targets, sources, self._stops, zeros)


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    *,
    stop_gradients: Any = None,
    unconnected_gradients: str = "none",
) -> list[Any]:
    """Returns a list with the gradient of the sum of `ys`, weighted by `grad_ys`, with respect to each of `xs`.

    It works in a graph or a compiled function. No gradient passes back through the tensors in `stop_gradients`. An item
    of `xs` that `ys` do not depend on gets None, or zeros with `unconnected_gradients="zero"`.
    """
    graph = recording_graph((ys, xs))
    if graph is None and current_trace() is None:
        raise FailedPreconditionError(
            located("ff.gradients needs a graph or a function. Use ff.GradientTape or ff.grad")
        )
    stops = [] if stop_gradients is None else tensors_in(stop_gradients, "stop")
    recorder: _TraceTape | GraphTape = _TraceTape(stops)
    if graph is not None:
        recorder = GraphTape(graph)
        recorder.ops, recorder.stops, recorder.name = None, stops, name
    return steepest(recorder, weighted(ys, grad_ys), tensors_in(xs, "source"), wants_zeros(unconnected_gradients))


def upstream_variables(tensor: Any) -> list[Variable]:
    """Returns the variables that a graph tensor depends on, in the order of first use."""
    ops = postorder([tensor.op], lambda op: [source.op for source in op._inputs])
    return list(dict.fromkeys(variable for op in sorted(ops, key=lambda op: op._number) for variable in op._reads))
