"""A finished trace, ready to run: compiled or on NumPy, and atomic for its variables."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow.compiler.pipeline import compile_graph, explain_graph
from fusedflow.compiler.report import Names, Report
from fusedflow.config import current_options
from fusedflow.ir.graph import Graph, Value
from fusedflow.ir.interpreter import interpret
from fusedflow.ir.spec import Array, Shape, dense_strides, supported_dtype
from fusedflow.passes.dead_code import remove_dead_code
from fusedflow.runtime.scheduler import Plan
from fusedflow.structure import Builder
from fusedflow.tracing import state
from fusedflow.tracing.trace import Trace


def is_regular(array: Array) -> bool:
    """Whether a kernel can read the array where it lies."""
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


def regular_copy(array: Array) -> Array:
    return np.array(array, supported_dtype(array.dtype))


def element_strides(array: Array) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


def array_or_scalar(place: int, ndim: int) -> Builder:
    return operator.itemgetter(place) if ndim else lambda arrays: arrays[place][()]


class Executable:
    def __init__(
        self,
        trace: Trace,
        inputs: Sequence[tuple[str, Shape]],
        outputs: Sequence[tuple[str, Value]],
        slot_of: Callable[[Any], state.Slot],
        fastmath: bool = False,
        in_place: Mapping[int, int] | None = None,
    ) -> None:
        """`inputs` names the trace's first parameters and gives their strides. The others are its variables.

        `in_place` gives the output that belongs in an input, for each input that a run may write to.
        """
        self._reads = [slot_of(variable) for variable in trace.variables_read]
        self._writes = [slot_of(variable) for variable in trace.variables_written]
        updates = list(trace.variables_written.values())
        effects = (*trace.effects, *(value.node for value in updates))
        self.graph = Graph(tuple(trace.nodes), tuple(trace.parameters), (*(v for _, v in outputs), *updates), effects)
        self._strides = [strides for _, strides in inputs]
        self._strides += [dense_strides(value.spec.shape) for value in trace.variables_read.values()]
        self._input_names = [*(name for name, _ in inputs), *(slot.name for slot in self._reads)]
        self._output_names = [*(name for name, _ in outputs), *(f"new {slot.name}" for slot in self._writes)]
        self._fastmath, self._in_place = fastmath, in_place or {}
        self.plan: Plan | None = None

    @property
    def has_variables(self) -> bool:
        return bool(self._reads or self._writes)

    def run_reading(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], list[Array]]:
        """Also gives the values that the run found in its variables."""
        with state.taking_turns(self._writes):
            values = state.read_all(self._reads)
            return self.run(inputs, values), values

    def explain(self, title: str) -> Report:
        names = Names(title, self._input_names, self._output_names)
        return explain_graph(self.graph, self._strides, self._in_place, names)

    def run(self, inputs: Sequence[Array], values: Sequence[Array] = ()) -> Sequence[Array]:
        options = current_options()
        plan = self.plan
        if options.check_nans or not options.jit:
            plan = self._interpret
        elif plan is None:
            plan = self.plan = compile_graph(self.graph, self._strides, self._fastmath, self._in_place)
        if self._writes:
            with state.taking_turns(self._writes):
                outputs = plan(options.threads, *inputs, *(values or state.read_all(self._reads)))
                state.commit(self._writes, outputs[-len(self._writes) :])
            return outputs[: -len(self._writes)]
        if self._reads:
            return plan(options.threads, *inputs, *(values or state.read_all(self._reads)))
        return plan(options.threads, *inputs)

    def _interpret(self, _threads: int, *inputs: Array) -> Sequence[Array]:
        return interpret(remove_dead_code(self.graph), inputs, current_options().check_nans)
