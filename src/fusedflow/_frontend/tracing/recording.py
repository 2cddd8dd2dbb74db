"""While a user's graph is being built, calls are recorded in it rather than run. `_features/session/` has the graph."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fusedflow._base.contexts import setting
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.tracing.trace import Trace, current_trace
from fusedflow.errors import InvalidArgumentError

DEFAULT_GRAPH: ContextVar[Any] = ContextVar("fusedflow_graph", default=None)
default_graph = DEFAULT_GRAPH.get


class GraphMember:
    """A base class for objects that may belong to a user's graph."""

    __slots__ = ()
    _graph: Any = None


def recording_graph(values: Any) -> Any:
    """The graph that should record a call on `values`: the one they belong to, or else the default graph.

    Returns None if the call should run eagerly or be traced.
    """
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


@dataclass
class ReplayScope:
    """The state of a trace that replays a user's graph."""

    graph: Any
    #: Returns the traced value of one of the graph's tensors.
    value_of: Callable[[Any], Any]
    root: Trace
    #: The values that the run has computed so far.
    values: Mapping[Any, Any] = field(default_factory=dict)
    #: The largest bound or step in any slice. Slices clamp to a shorter axis, so shape inference must try longer ones.
    largest_slice_bound: int = 0


_REPLAY: ContextVar[ReplayScope | None] = ContextVar("fusedflow_replay", default=None)


@contextmanager
def replaying(graph: Any, value_of: Callable[[Any], Any] = lambda tensor: tensor) -> Iterator[ReplayScope]:
    """Lets the current trace use the tensors and variables of `graph` within a `with` block."""
    trace = current_trace()
    assert trace is not None
    with setting(_REPLAY, scope := ReplayScope(graph, value_of, trace.root)):
        yield scope


def replay_scope() -> ReplayScope | None:
    """The current trace's replay state, or None if it is not replaying a user's graph."""
    scope, trace = _REPLAY.get(), current_trace()
    return scope if scope and trace and trace.root is scope.root else None


def replayed_graph() -> Any:
    """The user's graph that the current trace replays, or None."""
    scope = replay_scope()
    return scope and scope.graph
