"""While a user's graph is being built, calls are recorded in it rather than run. The graph itself is in `session/`."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow.errors import InvalidArgumentError

DEFAULT_GRAPH: ContextVar[Any] = ContextVar("fusedflow_graph", default=None)
default_graph = DEFAULT_GRAPH.get


class GraphMember:
    """Something that may belong to a graph."""

    __slots__ = ()
    _graph: Any = None


def recording_graph(values: Any) -> Any:
    """The graph that a call on `values` joins: theirs, or else the default. None if it runs now or is traced."""
    if current_trace() is not None:
        return None
    graphs = {leaf._graph for leaf in leaves_of(values) if isinstance(leaf, GraphMember)} - {None}
    if len(graphs) > 1:
        raise InvalidArgumentError(located("these belong to different graphs, so no op can join them"))
    return graphs.pop() if graphs else default_graph()


def recordable(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function over Tensors usable in graphs, where `name=` names its op."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
            graph = recording_graph((args, kwargs))
            if graph is None:
                return function(*args, **kwargs)
            return graph._record(op_type, function, args, kwargs, name)

        return call

    return decorate
