"""One trace of a function: how it is made, when it still holds, and how it is called."""

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from fusedflow._base.counters import COUNTS
from fusedflow._base.locations import located
from fusedflow._base.structure import Builder, as_container, builder, deeper, leaves_of, map_leaves
from fusedflow._compiler.explain.report import Report
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.recording import default_graph
from fusedflow._frontend.tracing.tape import Tape, active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, Traced, assign, contents_of, traced_value, wrap
from fusedflow._frontend.tracing.trace import Trace, current_trace, tracing
from fusedflow._frontend.tracing.weak import WeakFloat, float_parameter
from fusedflow._ir.graph import Value
from fusedflow._ir.resident import Resident
from fusedflow._ir.spec import Array, Shape, Spec, element_strides, supported_dtype
from fusedflow._jit.arguments import identity_of, is_run_time, value_key
from fusedflow._jit.containers import Containers
from fusedflow._jit.executable import (
    Executable,
    array_or_scalar,
    is_regular,
    regular_copy,
)
from fusedflow._jit.guards import Surroundings
from fusedflow._jit.overlap import OverlapError, Window, overlaps
from fusedflow._jit.shortcut import Shortcut, is_plain_argument, make_shortcut
from fusedflow._jit.taped import TapedCall
from fusedflow.errors import InvalidArgumentError, NoGradientError, TraceError

_NOT_RECORDING: dict[Callable[[], Any], Any] = {current_trace: None, default_graph: None, active_tapes: ()}


def refuse_new_variables() -> NoReturn:
    message = "the function makes a new Variable each time that it runs. Make it outside, or only if there is none yet"
    raise InvalidArgumentError(located(message))


def _eager(array: Array) -> Tensor:
    return wrap(array, None, Layout.of(array), is_scalar=not array.ndim)


def _float_result(place: int) -> Builder:
    """As a NumPy scalar it would widen float32 arrays in the next call."""
    return lambda arrays: float(arrays[place])


def _tensor_result(leaf: Any, places: Iterator[int]) -> Builder:
    if not isinstance(leaf, Tensor | np.ndarray):
        return lambda _: leaf
    place = next(places)
    return _float_result(place) if type(leaf) is WeakFloat else lambda arrays: _eager(arrays[place])


def objects_in(arguments: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """The arguments' fixed leaves, and the classes of their containers, whose methods the function may call."""

    def within(value: Any, depth: int = 0) -> list[Any]:
        if container := as_container(value):
            members = (*container.children, *container.labels)
            return [type(value), *(found for child in members for found in within(child, deeper(depth)))]
        return [] if is_run_time(value) or value_key(value) else [value]

    return [(name, found) for name, value in arguments for found in within(value)]


class Specialization:
    def __init__(
        self,
        function: Callable[..., Any],
        call: Callable[[Callable[..., Any], Sequence[Any]], Any],
        arguments: Sequence[tuple[str, Any]],
        static: Container[str],
        leaves: Sequence[Any],
        windows: Sequence[Window],
        fastmath: bool,
    ) -> None:
        """Traces `call(function, values)`. `leaves` are the run-time values in `arguments`, then the windows' bases."""
        self._has_windows = bool(windows)
        #: For each leaf: its argument's name, and its strides.
        self._inputs: list[tuple[str, Shape]] = []
        #: The outputs that are returned as Python floats.
        self._floats: list[int] = []
        self._conversions: list[tuple[int, Callable[[Any], Any]]] = []
        objects = objects_in(arguments)
        self._objects = [owner for _, found in objects for owner in identity_of(found)]
        self._kept_alive: list[Any] = []
        self._gives_tensors = any(isinstance(item, Tensor | Resident) for item in (*leaves, *self._objects))
        surroundings = Surroundings(function, objects)
        outputs: list[tuple[str, Value]] = []
        COUNTS["traces"] += 1
        with surroundings.watching(), tracing() as trace:
            named = [(name, v) for name, whole in arguments if name not in static for v in leaves_of(whole)]
            named = [(name, value) for name, value in named if is_run_time(value)]
            bases = {window.base: named[window.place] for window in windows}
            named += bases.values()
            parameters = [(v, self._parameter(trace, name, v, x)) for (name, v), x in zip(named, leaves, strict=True)]
            stand_ins = {place: tensor for place, (_, tensor) in enumerate(parameters)}
            stand_ins |= {window.place: window.on(stand_ins[window.base]) for window in windows}
            rest = iter(stand_ins.values())
            given = {
                name: v if name in static else map_leaves(lambda x: next(rest) if is_run_time(x) else x, v)
                for name, v in arguments
            }
            containers = Containers({name: value for name, value in given.items() if name not in static})
            result = call(function, list(given.values()))
            containers.check_nothing_is_lost(given.items(), stand_ins.values(), result)
            self._build_arrays = builder(result, lambda leaf: self._result(leaf, outputs))
            places = itertools.count()
            self._build_tensors = builder(result, lambda leaf: _tensor_result(leaf, places))
            self._build = self._build_tensors if self._gives_tensors else self._build_arrays
            #: Which arguments the function writes to. Their new contents follow its results.
            self._written = []
            for place, ((value, tensor), (name, _)) in enumerate(zip(parameters, self._inputs, strict=True)):
                contents = traced_value(tensor)
                if tensor._cell.version:
                    if not (isinstance(value, np.ndarray | Tensor) or isinstance(leaves[place], Resident)):
                        raise TraceError(located(f"the function writes to {name!r}, which is not an array"))
                    self._written.append(place)
                    outputs.append((f"new {name}", contents))

        homes = list(enumerate(self._written, len(outputs) - len(self._written)))
        in_place = {place: output for output, place in homes if _has_own_elements(leaves[place])}
        fetched = {*self._floats, *(output for output, place in homes if isinstance(leaves[place], np.ndarray))}
        self.executable = Executable(
            trace,
            self._inputs,
            outputs,
            fastmath=fastmath,
            in_place=in_place,
            fetched=fetched if self._gives_tensors else None,
        )
        self._variables, self._outputs = list(trace.variables_used), len(outputs)
        self._taped: TapedCall | None = None
        self.has_made_variables = trace.has_made_variables
        self.bindings, self.side_effects = surroundings.settle()
        self._fixed = [(at, value_key(leaves[at])) for at, node in enumerate(trace.parameters) if node in trace.fixed]
        self._is_plain = not (self._fixed or self._written or static)
        self._shortcut: Shortcut | None = None

    def _parameter(self, trace: Trace, name: str, value: Any, leaf: Any) -> Tensor:
        place = len(self._inputs)
        if type(leaf) is float:
            self._conversions.append((place, np.asarray))
            self._inputs.append((name, ()))
            return float_parameter(trace, leaf)
        array: Any
        if isinstance(leaf, Tensor):
            self._conversions.append((place, contents_of))
            array, layout, is_scalar = contents_of(leaf), leaf._layout, leaf._is_scalar
        else:
            array, layout, is_scalar = leaf, Layout.of(leaf), isinstance(value, np.generic)
        dtype = supported_dtype(array.dtype)
        if not is_regular(array):
            self._conversions.append((place, regular_copy))
            array = regular_copy(array)
        self._inputs.append((name, element_strides(array)))
        return wrap(trace.parameter(Spec(array.shape, dtype)), trace, layout, is_scalar)

    def _result(self, leaf: Any, outputs: list[tuple[str, Value]]) -> Builder:
        if not isinstance(leaf, Tensor | np.ndarray):
            if any(isinstance(part, Traced) for part in leaves_of(dict(getattr(leaf, "__dict__", {})))):
                way_out = "Return arrays in a tuple, list, dict, namedtuple or dataclass"
                raise TraceError(
                    located(f"the function returns traced values inside a {type(leaf).__name__}. {way_out}")
                )
            return lambda _: leaf
        place = len(outputs)
        outputs.append((f"result {place}", traced_value(leaf)))
        self._floats += [place] * (type(leaf) is WeakFloat)
        return _float_result(place) if type(leaf) is WeakFloat else array_or_scalar(place, leaf.ndim)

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
                return self._inputs[place][0]
        return None

    def shortcut(self, args: Sequence[Any]) -> Shortcut | None:
        """For later calls like the one with these positional arguments. It is made once the trace is used again."""
        if self._shortcut is None and self._is_plain and self.executable.plan:
            self._is_plain = all(map(is_plain_argument, args))
            if self._is_plain:
                self._shortcut = make_shortcut(args, _NOT_RECORDING, self.bindings, self.executable, self._build)
        return self._shortcut

    def run(self, leaves: list[Any]) -> Any:
        inputs = self._converted(leaves) if self._conversions else leaves
        if not self._written:
            return self._build(self.executable.run(inputs))
        self._check_writable(leaves)
        outputs = self.executable.run(inputs)
        self._write_back(leaves, outputs)
        return self._build(outputs)

    def explain(self, title: str, leaves: list[Any]) -> Report:
        return self.executable.explain(title, self._converted(leaves))

    def run_on_tapes(self, leaves: list[Any], tapes: Sequence[Tape], compiled: Callable[[Any], Any]) -> Any:
        """`compiled` makes a function like this one's, for the pullback."""
        self._check_writable(leaves)
        self._taped = self._taped or TapedCall(self.executable.graph, self._outputs, compiled)
        for tape, variable in itertools.product(tapes, self._variables):
            tape.notice(variable)
        inputs = self._converted(leaves)
        # The caller, or this very call, may change a plain array before the gradient is taken.
        kept = [
            x.copy("K") if isinstance(leaf, np.ndarray | Resident) else x
            for leaf, x in zip(leaves, inputs, strict=True)
        ]
        outputs, values = self.executable.run_reading(inputs)
        outputs = [output.copy() if any(output is x for x in inputs) else output for output in outputs]
        self._taped.record(tapes, [*kept, *values], outputs)
        for place, new in zip(reversed(self._written), reversed(outputs), strict=False):
            if not isinstance(leaves[place], Tensor) and any(tape.tracks(new) for tape in tapes):
                message = (
                    f"the function writes to {self._inputs[place][0]!r}, a plain array, which a tape cannot follow"
                )
                raise NoGradientError(located(f"{message}. Make it an ff.constant or a Variable"))
        self._write_back(leaves, outputs)
        return self._build_tensors(outputs)

    def _converted(self, leaves: list[Any]) -> list[Array]:
        inputs = leaves.copy()
        for place, convert in self._conversions:
            inputs[place] = convert(inputs[place])
        return inputs

    def _write_back(self, leaves: list[Any], outputs: Sequence[Array]) -> None:
        for place, new in zip(reversed(self._written), reversed(outputs), strict=False):
            if isinstance(leaves[place], Tensor):
                assign(leaves[place], _eager(new))
            elif isinstance(leaves[place], Resident):
                leaves[place].overwrite(new)
            elif new is not leaves[place]:
                np.copyto(leaves[place], new)

    def _check_writable(self, leaves: list[Any]) -> None:
        for place in self._written:
            name, target = self._inputs[place][0], leaves[place]
            if isinstance(target, np.ndarray) and not target.flags.writeable:
                raise InvalidArgumentError(located(f"the function writes to {name!r}, which is read-only"))
            for other, leaf in enumerate(leaves) if not self._has_windows else ():
                if other != place and overlaps(target, leaf):
                    message = f"the function writes to {name!r}, which shares memory with {self._inputs[other][0]!r}"
                    raise OverlapError(located(f"{message}. Under a tape, pass a copy of one"))


def _has_own_elements(leaf: Any) -> bool:
    """Whether a plan may write into it. A Tensor's contents never change."""
    return not isinstance(leaf, Tensor | Resident) and all(
        step or n <= 1 for step, n in zip(leaf.strides, leaf.shape, strict=True)
    )
