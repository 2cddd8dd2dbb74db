"""A finished trace, ready to run: compiled for its devices or on NumPy, and atomic for its variables."""

import copy
import functools
import operator
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._base.contexts import setting
from fusedflow._base.devices import ANYWHERE, ASSUME_GPU, CLUSTER, LOCAL_CPU_NAME, Placer, is_local, requested_device
from fusedflow._base.locations import located
from fusedflow._base.structure import Builder
from fusedflow._compiler.explain.report import Report, ReportLabels
from fusedflow._compiler.explain.reporting import report_of_partitions, report_of_program
from fusedflow._compiler.parts import local_plan
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.placement import all_on, is_tied_to_devices, place, with_host_constants
from fusedflow._compiler.pipeline import compile_graph, program_of
from fusedflow._compiler.placed import STAYS, STAYS_IF_LOCAL, PartitionedGraph, optimize_and_partition
from fusedflow._compiler.reuse import reused
from fusedflow._compiler.runtime.memory import backup
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._frontend.tracing import state
from fusedflow._frontend.tracing.trace import Trace
from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.interpreter import interpret
from fusedflow._ir.resident import home_of, on_host
from fusedflow._ir.spec import Array, Shape, dense_strides
from fusedflow._jit.context import PROFILER
from fusedflow.errors import InvalidArgumentError

_PLAIN = frozenset([np.ndarray])


def array_or_scalar(place: int, ndim: int) -> Builder:
    return operator.itemgetter(place) if ndim else lambda arrays: arrays[place][()]


def graph_of(trace: Trace, inputs: Sequence[Value], outputs: Sequence[Value]) -> DataflowGraph:
    """Makes a trace's graph. Its variables follow the given inputs and outputs. Other parameters must be unused."""
    parameters = tuple(value.node for value in (*inputs, *trace.variables_read.values()))
    updates, unused = list(trace.variables_written.values()), set(trace.parameters) - set(parameters)
    nodes = tuple(node for node in trace.nodes if node not in unused)
    return DataflowGraph(nodes, parameters, (*outputs, *updates), (*trace.effects, *(value.node for value in updates)))


class Executable:
    def __init__(
        self,
        trace: Trace,
        graph: DataflowGraph,
        inputs: Sequence[tuple[str, Shape]],
        outputs: Sequence[str],
        slot_of: Callable[[Any], state.Slot] = operator.attrgetter("_slot"),
        fastmath: bool = False,
        in_place: Mapping[int, int] | None = None,
        fetched: Container[int] | None = None,
        backed_up: Sequence[int] = (),
    ) -> None:
        """Prepares a graph to be run. Nothing is compiled yet.

        Args:
            inputs: the name and strides of each input, but for the trace's variables.
            outputs: the name of each output, but for the variables' new values.
            in_place: for each input that a run may write to, the output that belongs in it.
            fetched: the outputs that become NumPy arrays. The others stay on their devices. By default all do.
            backed_up: the inputs that a run may write to before it fails, and that are then put back as they were.
        """
        self.graph, self._backed_up = graph, backed_up
        self._reads = [slot_of(variable) for variable in trace.variables_read]
        self._writes = [slot_of(variable) for variable in trace.variables_written]
        read = (dense_strides(value.spec.shape) for value in trace.variables_read.values())
        self.strides: Sequence[Shape] = (*(strides for _, strides in inputs), *read)
        self._input_names = [*(name for name, _ in inputs), *(slot.name for slot in self._reads)]
        self._output_names = [*outputs, *(f"new {slot.name}" for slot in self._writes)]
        self._fastmath, self.in_place = fastmath, in_place or {}
        self._wishes = [
            LOCAL_CPU_NAME if fetched is None or place in fetched else STAYS for place in range(len(outputs))
        ]
        self._wishes += [slot.home or STAYS_IF_LOCAL for slot in self._writes]
        self._required = trace.required
        # A trace by value serves one call, and would take far longer to compile than to interpret.
        self._is_interpreted = trace.results is not None
        self.is_tied = any(slot.home for slot in self._writes) or is_tied_to_devices(self.graph)
        #: Why its latest run to fail did so.
        self.failure = ""
        #: The plan to use when nothing asks for a device, and every operand is a NumPy array.
        self.plan: Plan | None = None
        self._placed_plans: dict[Hashable, Plan] = {}

    def resized(self, graph: Callable[[], DataflowGraph], strides: Sequence[Shape], plan: Plan) -> "Executable":
        """The same for other sizes. Few runs need the graph, so it is made on demand."""
        new = copy.copy(self)
        del new.graph
        new._make_graph, new.strides, new.plan, new._placed_plans = graph, strides, plan, {}
        return new

    _make_graph: Callable[[], DataflowGraph]
    graph = functools.cached_property(lambda self: self._make_graph())

    @property
    def is_direct(self) -> bool:
        """Whether running its plan is all that a run does."""
        return not (self._reads or self._writes or self._backed_up)

    def run_reading(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], list[Array]]:
        """Runs the graph. Returns its outputs, and the values that it read from its variables."""
        with state.write_locks(self._writes):
            values = state.read_all(self._reads)
            return self.run(inputs, values), values

    def run(self, inputs: Sequence[Array], values: Sequence[Array] = ()) -> Sequence[Array]:
        if not self._writes:
            return self._launch([*inputs, *(values or state.read_all(self._reads))] if self._reads else inputs)
        with state.write_locks(self._writes):
            outputs = self._launch([*inputs, *(values or state.read_all(self._reads))])
            state.commit(self._writes, outputs[-len(self._writes) :])
        return outputs[: -len(self._writes)]

    @functools.cached_property
    def _profiled(self) -> "Executable":
        """The same graph with plans of its own, so that other calls never meet a profile's clocks."""
        new = copy.copy(self)
        new.plan, new._placed_plans = None, {}
        return new

    def _launch(self, operands: Sequence[Any]) -> Sequence[Array]:
        backups = [(operands[place], backup(operands[place])) for place in self._backed_up]
        try:
            return (self._profiled if PROFILER.get() else self)._launch_once(operands)
        except Exception:
            for array, old in backups:
                np.copyto(array, old)
            raise

    def _launch_once(self, operands: Sequence[Any]) -> Sequence[Array]:
        options = current_options()
        if options.check_nans or not options.jit or self._is_interpreted:
            self._check_required()
            return interpret(remove_dead_code(self.graph), list(map(on_host, operands)), options.check_nans)
        if self.is_on_this_cpu(operands):
            return (self.plan or self.compile())(options.threads, *operands)
        if (cluster := self._cluster_for(operands)) is not None:
            operands = [x.host() if getattr(x, "cluster", None) not in (None, cluster) else x for x in operands]
        return self._placed_plan(cluster, operands)(options.threads, *operands)

    def is_on_this_cpu(self, operands: Sequence[Any]) -> bool:
        return not self.is_tied and requested_device() is ANYWHERE and _PLAIN.issuperset(map(type, operands))

    def prepare(self, inputs: Sequence[Any]) -> None:
        """Makes the plan that a run with these inputs would."""
        if self.is_on_this_cpu(operands := [*inputs, *state.read_all(self._reads)]):
            self.compile()
        else:
            self._placed_plan(self._cluster_for(operands), operands)

    def compile(self) -> Plan:
        """Makes the plan for this machine's CPU."""
        self._check_required()
        settings = self.strides, self._fastmath, tuple(self.in_place.items()), PROFILER.get() is None
        make = functools.partial(compile_graph, self.graph, self.strides, self._fastmath, self.in_place)
        self.plan = reused(self.graph, settings, make)
        return self.plan

    def _placed_plan(self, cluster: Any, operands: Sequence[Any]) -> Plan:
        key = requested_device(), cluster, *map(home_of, operands)
        if (plan := self._placed_plans.get(key)) is None:
            with setting(CLUSTER, cluster):
                placed = self._placed(key[2:])
            if isinstance(placed, DataflowGraph):
                plan = compile_graph(placed, self.strides, self._fastmath, self.in_place)
            elif all(map(is_local, placed.devices)):
                plan = local_plan(placed, self._fastmath)
            else:
                plan = cluster._plan(placed, self._fastmath)
            self._placed_plans[key] = plan
        return plan

    def _cluster_for(self, operands: Sequence[Any]) -> Any:
        """Chooses the cluster of a run. Operands on any other cluster are fetched through this process."""
        written = {slot.cluster for slot in self._writes} - {None} if self._writes else ()
        if len(written) > 1:
            raise InvalidArgumentError(located("one run cannot assign to variables on two clusters"))
        return next(filter(None, (*written, CLUSTER.get(), *[getattr(x, "cluster", None) for x in operands])), None)

    def _check_required(self) -> None:
        for request, subject in self._required.items():
            Placer(is_soft=False).place(request, subject)

    def _placed(self, homes: Sequence[Any]) -> DataflowGraph | PartitionedGraph:
        """Places the graph. It is partitioned, unless all of it runs on this machine's CPU."""
        self._check_required()
        graph = place(self.graph, dict(zip(self.graph.inputs, homes, strict=True)), requested_device())
        live = remove_dead_code(graph)
        if {*homes, *self._wishes, *(node.device for node in live.nodes)} <= {LOCAL_CPU_NAME, STAYS, STAYS_IF_LOCAL}:
            return with_host_constants(all_on(graph, ""))
        return optimize_and_partition(with_host_constants(graph), homes, self._wishes)

    def explain(self, title: str, inputs: Sequence[Any] | None = None) -> Report:
        """Reports the plan. If `inputs` are not given, they are taken to be on this machine's CPU."""
        inputs = [None] * (len(self.strides) - len(self._reads)) if inputs is None else inputs
        names = ReportLabels(title, self._input_names, self._output_names)
        homes = [*map(home_of, inputs), *(slot.home or home_of(slot.value) for slot in self._reads)]
        with setting(ASSUME_GPU, True), setting(CLUSTER, self._cluster_for([*inputs, *self._reads])):
            placed = self._placed(homes)
        if isinstance(placed, DataflowGraph):
            return report_of_program(names, *program_of(placed, self.strides, self.in_place))
        return report_of_partitions(names, placed, self.strides, self._fastmath)
