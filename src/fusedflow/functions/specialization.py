"""One trace of a function: how it is made, when it still holds, and how it is called."""

import functools
import operator
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from fusedflow.compiler.pipeline import compile_graph, explain_graph
from fusedflow.compiler.report import Report
from fusedflow.config import current_options
from fusedflow.counters import COUNTS
from fusedflow.errors import InvalidArgumentError, TraceError
from fusedflow.functions.arguments import identity_of, is_run_time, value_key
from fusedflow.functions.guards import Surroundings, random_state
from fusedflow.functions.structure import Builder, as_container, builder, map_leaves
from fusedflow.ir.graph import Value
from fusedflow.ir.interpreter import interpret
from fusedflow.ir.spec import Array, Shape, TensorSpec, supported_dtype
from fusedflow.locations import located
from fusedflow.runtime.plan import Plan
from fusedflow.tracing.cells import Layout
from fusedflow.tracing.tensor import Tensor, as_tensor, assign, contents_of, snapshot, wrap
from fusedflow.tracing.trace import Trace, tracing
from fusedflow.tracing.weak import float_parameter


def _regular_copy(array: Array) -> Array:
    return np.array(array, supported_dtype(array.dtype))


def _eager(array: Array) -> Tensor:
    return wrap(array, None, Layout.of(array), is_scalar=not array.ndim)


def _objects_in(value: Any) -> list[Any]:
    """The fixed leaves of an argument, and the classes of its containers, whose methods the function may call."""
    if container := as_container(value):
        return [type(value), *(found for child in container.children for found in _objects_in(child))]
    return [] if is_run_time(value) or value_key(value) else [value]


class Specialization:
    def __init__(
        self,
        function: Callable[..., Any],
        call: Callable[[Sequence[Any]], Any],
        arguments: Sequence[tuple[str, Any]],
        static: Container[str],
        leaves: Sequence[Any],
        fastmath: bool,
    ) -> None:
        """Traces `call`, which passes its values to `function`. `leaves` are the run-time values in `arguments`."""
        self._fastmath = fastmath
        self._plan: Plan | None = None
        self._names: list[str] = []
        self._strides: list[Shape] = []
        self._conversions: list[tuple[int, Callable[[Any], Any]]] = []
        self._gives_tensors = any(isinstance(leaf, Tensor) for leaf in leaves)
        self._kept_alive: list[Any] = []

        objects = [(name, found) for name, value in arguments for found in _objects_in(value)]
        surroundings = Surroundings(function, objects)
        random_states = {label: random_state(generator) for label, generator in surroundings.generators.items()}
        parameters: list[tuple[Any, Tensor]] = []

        def traced(name: str, value: Any) -> Any:
            if not is_run_time(value):
                return value
            self._names.append(name)
            parameters.append((value, self._parameter(trace, len(parameters), value, leaves[len(parameters)])))
            return parameters[-1][1]

        COUNTS["traces"] += 1
        with tracing() as trace:
            values = [v if name in static else map_leaves(functools.partial(traced, name), v) for name, v in arguments]
            outputs: list[Value] = []
            self._build = builder(call(values), lambda leaf: self._result(leaf, outputs))
            #: Which arguments the function writes to. Their new contents follow its results.
            self._written = [place for place, (_, tensor) in enumerate(parameters) if tensor._cell.version]
            for place in self._written:
                if not isinstance(parameters[place][0], np.ndarray | Tensor):
                    raise TraceError(located(f"the function writes to {self._names[place]!r}, which is not an array"))
                outputs.append(contents_of(parameters[place][1]))  # type: ignore[arg-type]
            self._graph = trace.graph(outputs)

        for label, state in random_states.items():
            if random_state(surroundings.generators[label]) != state:
                message = (
                    f"a draw from {label} would be frozen into the function. Draw outside it, and pass the numbers in"
                )
                raise TraceError(located(message, surroundings.line_that_draws(label)))
        self.bindings = surroundings.bindings
        #: The bindings that the function itself changed. Being side effects, they do not count as rebinding.
        self.side_effects = {b.place: (b.expected, b.read()) for b in self.bindings if not b.holds()}
        self.forgive(self.side_effects)
        self._fixed = [
            (place, value_key(leaves[place])) for place, node in enumerate(trace.parameters) if node in trace.fixed
        ]
        self._objects = [owner for _, found in objects for owner in identity_of(found)]

    def _parameter(self, trace: Trace, place: int, value: Any, leaf: Any) -> Tensor:
        if type(leaf) is float:
            self._conversions.append((place, np.asarray))
            self._strides.append(())
            return float_parameter(trace, leaf)
        if isinstance(leaf, Tensor):
            self._conversions.append((place, contents_of))
            array, layout, is_scalar = np.asarray(contents_of(leaf)), leaf._layout, leaf._is_scalar
        else:
            array, layout, is_scalar = leaf, Layout.of(leaf), isinstance(value, np.generic)
        dtype = supported_dtype(array.dtype)
        if array.dtype != dtype or any(stride % dtype.itemsize for stride in array.strides):
            self._conversions.append((place, _regular_copy))
            array = _regular_copy(array)
        self._strides.append(tuple(stride // dtype.itemsize for stride in array.strides))
        return wrap(trace.parameter(TensorSpec(array.shape, dtype)), trace, layout, is_scalar)

    def _result(self, leaf: Any, outputs: list[Value]) -> Builder:
        if not isinstance(leaf, Tensor | np.ndarray):
            return lambda _: leaf
        tensor, place = snapshot(as_tensor(leaf)), len(outputs)
        outputs.append(contents_of(tensor))  # type: ignore[arg-type]
        if self._gives_tensors:
            return lambda arrays: _eager(arrays[place])
        return operator.itemgetter(place) if tensor.ndim else lambda arrays: arrays[place][()]

    def watch_objects(self, forget: Callable[[Any], Any]) -> None:
        """The key holds the identities of the fixed objects. `forget` is called before one can be reused."""
        for owner in self._objects:
            try:
                self._kept_alive.append(weakref.ref(owner, forget))
            except TypeError:
                self._kept_alive.append(owner)
        self._objects = []

    def forgive(self, side_effects: dict[Any, tuple[Any, Any]]) -> None:
        for binding in self.bindings:
            if binding.place in side_effects and binding.expected is side_effects[binding.place][0]:
                binding.expected = side_effects[binding.place][1]

    def objection(self, leaves: Sequence[Any]) -> str | None:
        """The name of what has changed, if the trace does not hold for this call."""
        for binding in self.bindings:
            if binding.read() is not binding.expected and not binding.holds():
                return binding.label
        for place, key in self._fixed:
            if value_key(leaves[place]) != key:
                return self._names[place]
        return None

    def explain(self, title: str) -> Report:
        return explain_graph(self._graph, self._strides, title)

    def run(self, leaves: list[Any]) -> Any:
        inputs = leaves
        if self._conversions:
            inputs = leaves.copy()
            for place, convert in self._conversions:
                inputs[place] = convert(inputs[place])
        if self._written:
            self._check_writable(leaves)
        options = current_options()
        if options.check_nans or not options.jit:
            outputs: Sequence[Array] = interpret(self._graph, inputs, options.check_nans)
        else:
            if self._plan is None:
                self._plan = compile_graph(self._graph, self._strides, self._fastmath)
            outputs = self._plan(options.threads, *inputs)
        if self._written:
            for place, new in zip(self._written, outputs[-len(self._written) :], strict=True):
                (
                    assign(leaves[place], _eager(new))
                    if isinstance(leaves[place], Tensor)
                    else np.copyto(leaves[place], new)
                )
        return self._build(outputs)

    def _check_writable(self, leaves: list[Any]) -> None:
        for place in self._written:
            name, target = self._names[place], leaves[place]
            if isinstance(target, np.ndarray) and not target.flags.writeable:
                raise InvalidArgumentError(located(f"the function writes to {name!r}, which is read-only"))
            for other, leaf in enumerate(leaves):
                if other != place and _overlap(target, leaf):
                    message = f"the function writes to {name!r}, which shares memory with {self._names[other]!r}"
                    raise TraceError(located(f"{message}. Pass a copy of one"))


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a._cell is b._cell
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
