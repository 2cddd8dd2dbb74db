"""Sessions with TensorFlow's signatures, which also give summaries and run `py_func` ops."""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.structure import leaves_of, with_leaves
from fusedflow._frontend.tracing.state import Slot
from fusedflow.v1 import summary
from fusedflow.v1._graph import Graph, get_default_graph
from fusedflow.v1._python import ShapesLearntError, ShapesUnknownError


class GPUOptions(SimpleNamespace):
    """It takes any of TensorFlow's settings, which have no effect."""


class ConfigProto(SimpleNamespace):
    """It takes any of TensorFlow's settings. Only those for placement have an effect."""

    allow_soft_placement = log_device_placement = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"gpu_options": GPUOptions()} | settings)


class Session(ff.Session):
    """An `ff.Session` whose graph is the default one, unless it is given another."""

    _graph: Graph

    def __init__(self, target: Any = "", graph: Graph | None = None, config: ConfigProto | None = None) -> None:
        config = config or ConfigProto()
        placement = {name: getattr(config, name) for name in ("allow_soft_placement", "log_device_placement")}
        super().__init__(target, graph or get_default_graph(), **placement)

    graph_def = property(lambda self: self._graph)

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        run = self._run_with_python if self._graph._python_functions else super().run
        if not self._graph._has_summaries:
            return run(fetches, feed_dict)
        leaves = [self._graph._member(x) if isinstance(x, str) else x for x in leaves_of(fetches)]
        entries = [getattr(leaf, "__dict__", {}).get("_entries") for leaf in leaves]
        if not any(entries):
            return run(fetches, feed_dict)
        wanted = [[entry.values for entry in own] if own else leaf for leaf, own in zip(leaves, entries, strict=True)]
        found = zip(entries, run(wanted, feed_dict), strict=True)
        return with_leaves(fetches, [summary.serialized(own, value) if own else value for own, value in found])

    def _run_with_python(self, fetches: Any, feed_dict: Any) -> Any:
        functions = self._graph._python_functions
        with self._graph._python_lock:
            try:
                for function in functions:
                    function.is_running = True
                return self._run_until_planned(fetches, feed_dict)
            finally:
                for function in functions:
                    function.is_running, function.is_learning, function.results = False, False, None

    def _run_until_planned(self, fetches: Any, feed_dict: Any, is_learning: bool = False) -> Any:
        while True:
            try:
                return super().run(fetches, feed_dict)
            except ShapesUnknownError as unknown:
                unknown.function.is_learning = True
                self._run_until_planned(unknown.function.operation, feed_dict, is_learning=True)
                unknown.function.is_learning = False
            except ShapesLearntError:
                self._forget_plans()
                if is_learning and not any(f.is_learning and f.results is None for f in self._graph._python_functions):
                    return None

    def _slot(self, variable: ff.Variable) -> Slot:
        if variable in self._graph._seeded and variable not in self._slots:
            (slot := Slot(variable._name)).value = np.zeros((), variable.dtype)
            self._slots.setdefault(variable, slot)
        return self._slots[variable] if variable in self._graph._seeded else super()._slot(variable)


class InteractiveSession(Session):
    """A session that is the default one until it is closed."""

    def __init__(self, target: Any = "", graph: Graph | None = None, config: ConfigProto | None = None) -> None:
        super().__init__(target, graph, config)
        self._defaults = ExitStack()
        self._defaults.enter_context(self.as_default())
        if graph is not None:
            self._defaults.enter_context(graph.as_default())

    def close(self) -> None:
        super().close()
        self._defaults.close()
