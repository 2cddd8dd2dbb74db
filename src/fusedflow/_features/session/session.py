"""`ff.Session`: the values of a graph's variables, and a cached plan for each combination of fetches and feeds."""

from __future__ import annotations

import copy
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.contexts import setting
from fusedflow._base.counters import COUNTS
from fusedflow._base.devices import (
    ANYWHERE,
    ASSUME_GPU,
    CLUSTER,
    LOCAL_CPU_NAME,
    Placer,
    as_device_spec,
    list_devices,
    nearest_device,
    requested_device,
    requesting,
)
from fusedflow._base.locations import located
from fusedflow._base.structure import Builder, as_container, builder, leaves_of, map_leaves, next_depth
from fusedflow._compiler.explain.report import Report
from fusedflow._compiler.parts import borrow
from fusedflow._features.session.fast_path import MISSED, FastPath, make_fast_path, no_fast_path
from fusedflow._features.session.graph import DEFAULT_SESSION, Graph
from fusedflow._features.session.operation import Operation
from fusedflow._features.session.replay import Replay, needed_ops
from fusedflow._frontend.capture.inputs import is_regular, regular_copy
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.conversion import convert_losslessly
from fusedflow._frontend.tracing.recording import GraphMember, default_graph, replaying
from fusedflow._frontend.tracing.state import Slot
from fusedflow._frontend.tracing.tensor import Tensor, contents_of, traced_value, wrap
from fusedflow._frontend.tracing.trace import tracing
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.graph import Value
from fusedflow._ir.spec import Array, Spec, element_strides
from fusedflow._jit.executable import Executable, array_or_scalar, graph_of
from fusedflow._jit.signature import check_shape
from fusedflow.errors import DTypeError, FailedPreconditionError, FusedFlowError, InvalidArgumentError, NotFoundError

_MAX_CACHED_RUNS = 512


@dataclass
class _CompiledRun:
    """A compiled run, for one combination of fetches and feed layouts."""

    executable: Executable
    build: Builder
    #: The indices of the feeds that must be copied before a kernel can read them.
    irregular: list[int]
    #: Keeps the fetches alive, since the cache key holds their ids.
    fetches: list[Any]
    fast_path: FastPath | None = None


def _fetch_key(fetches: Any, depth: int = 0) -> Hashable:
    if isinstance(fetches, GraphMember):
        return id(fetches)
    if container := as_container(fetches):
        return container.key, *[_fetch_key(child, next_depth(depth)) for child in container.children]
    if not isinstance(fetches, str):
        raise DTypeError(located(f"cannot fetch {fetches!r}: a fetch is a tensor, an op, a name, or a nest of those"))
    return fetches


class Session:
    """Runs a graph, and holds the values of its variables. Any thread may call `run`.

    `with session:` makes the session and its graph the defaults, and closes the session at the end.

    Args:
        target: a `Cluster`, or None for this machine.
        graph: the graph to run. If it is not given, the default graph is used, or else a new one.
        allow_soft_placement: if an op's requested device is absent, run it on one that is present.
        log_device_placement: print each op's device, the first time that a run needs the op.

    Example:
        >>> with ff.Session() as sess:
        ...     x = ff.placeholder(ff.float64, (None,))
        ...     sess.run(x * 2, {x: [1.0, 2.0]})
        array([2., 4.])
    """

    def __init__(
        self,
        target: Any = None,
        graph: Graph | None = None,
        *,
        allow_soft_placement: bool = False,
        log_device_placement: bool = False,
    ) -> None:
        if not (target in (None, "") or hasattr(target, "_look_for_tasks")):
            hint = ". Write Session(graph=graph)" if isinstance(target, Graph) else ""
            raise DTypeError(located(f"a session's target must be a Cluster, or None for this machine{hint}"))
        if not isinstance(graph, Graph | None):
            raise DTypeError(located(f"graph must be an ff.Graph, not {type(graph).__name__}"))
        self._graph: Graph = graph or default_graph() or Graph()
        self._cluster = target or None
        self._placer, self._logs_placement = Placer(allow_soft_placement), log_device_placement
        self._placed: dict[Operation, str] = {}
        self._slots: dict[Variable, Slot] = {}
        self._runs: dict[Hashable, _CompiledRun] = {}
        self._fast_path: FastPath = no_fast_path
        self._feed_targets: dict[Any, Tensor] = {}
        self._entered: list[ExitStack] = []
        self._is_closed = False

    @property
    def graph(self) -> Graph:
        """The Graph that the session runs."""
        return self._graph

    def list_devices(self) -> list[str]:
        """Returns the full names of the devices that the session can place ops on."""
        with setting(CLUSTER, self._cluster):
            return list_devices()

    def as_default(self) -> AbstractContextManager[Session]:
        """Returns a context in which this thread's `Tensor.eval` and `Operation.run` use this session.

        Unlike `with session:`, it neither sets the default graph nor closes the session.
        """
        return setting(DEFAULT_SESSION, self)

    def __enter__(self) -> Session:
        self._check_open()
        self._entered.append(stack := ExitStack())
        stack.callback(self.close)
        stack.enter_context(self.as_default())
        stack.enter_context(self._graph.as_default())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def close(self) -> None:
        """Releases the variables' values and the compiled plans. The session cannot be used afterwards."""
        self._is_closed = True
        self._slots = {}
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._runs, self._fast_path = {}, no_fast_path

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """Runs each op that `fetches` need once, and returns their values in the same structure. An op gives None.

        `feed_dict` gives values to placeholders or any other tensors, by object or by name. If the run raises, no
        variable changes.
        """
        flat_args = (len(fetches), *fetches) if type(fetches) is list else (None, fetches)
        if type(feed_dict) is dict:
            flat_args = (*flat_args, *feed_dict, *feed_dict.values())
        elif feed_dict is not None:
            flat_args = ()
        if (result := self._fast_path(flat_args)) is not MISSED:
            return result
        feeds: list[Array] = []
        run = self._find_or_trace(fetches, feed_dict, feeds)
        if flat_args and run.executable.plan and self._cluster is None:
            self._install_fast_path(run, flat_args, feeds)
        for index in run.irregular:
            feeds[index] = regular_copy(feeds[index])
        if self._cluster is CLUSTER.get() and requested_device() is ANYWHERE:
            return run.build(run.executable.run(feeds))
        with self._session_devices():
            return run.build(run.executable.run(feeds))

    def _install_fast_path(self, run: _CompiledRun, flat_args: Sequence[Any], feeds: Sequence[Array]) -> None:
        """Installs a fast path for repeats of this call, if its fetches are flat and its feeds need no conversion."""
        names, values = flat_args[1 : len(flat_args) - len(feeds)], flat_args[len(flat_args) - len(feeds) :]
        is_plain = all(isinstance(name, GraphMember | str) for name in names) and all(map(operator.is_, values, feeds))
        if is_plain and not run.irregular and all(type(value) is np.ndarray for value in values):
            run.fast_path = run.fast_path or make_fast_path(flat_args, run.executable, run.build)
            self._fast_path = run.fast_path

    @contextmanager
    def _session_devices(self) -> Iterator[None]:
        """Hides the caller's device scopes and cluster: a graph's ops got their devices when they were made."""
        with setting(CLUSTER, self._cluster), requesting(None):
            yield

    def explain(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Report:
        """Returns a report of the plan for these fetches and feeds. Nothing is compiled or run."""
        feeds: list[Array] = []
        with self._session_devices(), setting(ASSUME_GPU, True):
            # Planning may assume a GPU that is absent, so use a copy whose caches no real run will see.
            trial = copy.copy(self)
            trial._slots, trial._runs, trial._placed = dict(self._slots), {}, dict(self._placed)
            return trial._find_or_trace(fetches, feed_dict, feeds).executable.explain("run", feeds)

    def _check_open(self) -> None:
        if self._is_closed:
            raise FailedPreconditionError(located("the session is closed"))

    def _slot(self, variable: Variable) -> Slot:
        self._check_open()
        if variable._graph is None:
            return variable._slot
        with self._session_devices():
            return self._slots.setdefault(self._graph._member(variable), Slot(variable._name, variable.op._device))

    def _find_or_trace(self, fetches: Any, feed_dict: Mapping[Any, Any] | None, feeds: list[Array]) -> _CompiledRun:
        """Returns the cached run for these arguments, tracing it if needed. Appends the fed arrays to `feeds`."""
        key = [_fetch_key(fetches)]
        targets = []
        if feed_dict is not None:
            if type(feed_dict) is not dict and not isinstance(feed_dict, Mapping):
                raise DTypeError(located(f"feed_dict must be a dict, not {type(feed_dict).__name__}"))
            for name, value in feed_dict.items():
                target = self._feed_targets.get(name)
                if target is None:
                    target = self._feed_targets[name] = self._feed_target(name)
                is_ready = type(value) is np.ndarray and value.dtype == target._spec.dtype
                array = value if is_ready else self._convert_feed(value, target)
                key += id(target), array.shape, array.strides
                targets.append(target)
                feeds.append(array)
        found = self._runs.get(tuple(key))
        if found is None:
            found = self._runs[tuple(key)] = self._trace_run(fetches, targets, feeds)
            if len(self._runs) > _MAX_CACHED_RUNS:
                self._runs.pop(next(iter(self._runs.copy())), None)
        return found

    def _feed_target(self, key: Any) -> Tensor:
        try:
            target = self._graph._member(key)
        except FusedFlowError as error:
            raise DTypeError(f"cannot feed {key!r}: {error}") from None
        if not isinstance(target, Tensor):
            raise DTypeError(located(f"cannot feed the op {target.name!r}. Feed its result, {target.name + ':0'!r}"))
        return target

    def _convert_feed(self, value: Any, target: Any) -> Any:
        if isinstance(value, GraphMember) and value._graph is not None:
            raise DTypeError(located(f"the value fed to {target.name!r} belongs to a graph. Feed an array"))
        if gpus.is_gpu_array(value):
            value = contents_of(value._read()) if isinstance(value, Tensor) else borrow(value)
            if value.dtype == target.dtype:
                return value
        return convert_losslessly(value, target.dtype, repr(target.name))

    def _resolve_fetch(self, fetch: Any) -> Any:
        if isinstance(fetch, Tensor) and fetch._graph is None:
            return fetch
        try:
            return self._graph._member(fetch)
        except NotFoundError as error:
            raise InvalidArgumentError(f"cannot fetch {fetch!r}: {error}") from None

    def _trace_run(self, fetches: Any, targets: Sequence[Any], feeds: Sequence[Array]) -> _CompiledRun:
        self._check_open()
        if not self._graph._ops and not any(isinstance(leaf, GraphMember) for leaf in leaves_of(fetches)):
            raise FailedPreconditionError(located("the session's graph is empty. Add ops within graph.as_default()"))
        fetches = map_leaves(self._resolve_fetch, fetches)
        leaves = leaves_of(fetches)
        for target, array in zip(targets, feeds, strict=True):
            check_shape(target.shape, array.shape, repr(target.name))
        if len(set(targets)) < len(targets):
            raise InvalidArgumentError(located("feed_dict gives one tensor two values, by object and by name"))
        ops = needed_ops(leaves, dict.fromkeys(targets))
        with self._session_devices():
            self._place(ops)

        COUNTS["traces"] += 1
        outputs: list[tuple[str, Value]] = []

        def result(fetch: Any) -> Builder:
            if isinstance(fetch, Operation):
                return lambda _: None
            if fetch._graph is None and not isinstance(fetch, Variable):
                return lambda _: fetch.numpy()
            index = len(outputs)
            outputs.append((fetch.name, traced_value(fetch)))
            return array_or_scalar(index, len(outputs[-1][1].spec.shape))

        with tracing() as trace, replaying(self._graph, lambda tensor: replay.value_of(tensor)) as scope:
            fed = {
                target: wrap(
                    trace.parameter(Spec(array.shape, target.dtype)), trace, Contiguity.of(array), not array.ndim
                )
                for target, array in zip(targets, feeds, strict=True)
            }
            replay = Replay(trace, fed)
            scope.values = replay.values
            replay.run(ops, leaves)
            build = builder(fetches, result)
        regular = [array if is_regular(array) else regular_copy(array) for array in feeds]
        inputs = [(target.name, element_strides(array)) for target, array in zip(targets, regular, strict=True)]
        irregular = [index for index, array in enumerate(feeds) if not is_regular(array)]
        graph = graph_of(trace, list(map(Value, trace.parameters[: len(inputs)])), [value for _, value in outputs])
        return _CompiledRun(
            Executable(trace, graph, inputs, [name for name, _ in outputs], self._slot), build, irregular, leaves
        )

    def _place(self, ops: Sequence[Operation]) -> None:
        for op in ops:
            if op not in self._placed:
                self._placer.place(op._device, f"the op {op.name!r}", op._location)
                self._placed[op] = self._device_of(op)
                if self._logs_placement:
                    print(f"{op.name}: ({op.type}): {self._placed[op]}")

    def _device_of(self, op: Operation) -> str:
        """Returns an op's device: that of a variable it assigns, or else its request, completed from its inputs."""
        if op._writes and op._writes[0]._request:
            return nearest_device(as_device_spec(op._writes[0]._request))
        sources = (x._request and nearest_device(as_device_spec(x._request)) for x in op._reads)
        near = (*(self._placed.get(x.op) for x in op._inputs if x._graph), *sources)
        return nearest_device(
            op._device, next((device for device in near if device and device != LOCAL_CPU_NAME), LOCAL_CPU_NAME)
        )
