"""Functions that add ops and scopes to the default graph, and their eager behaviour when there is none."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from fusedflow._base.devices import DeviceSpec, Placer, requesting
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._features.session.graph import DEFAULT_SESSION, Graph
from fusedflow._features.session.operation import Operation, OutputInfo
from fusedflow._features.session.session import Session
from fusedflow._frontend.tracing.recording import default_graph, recording_graph
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import FailedPreconditionError, InvalidArgumentError, TraceError

_EAGER_PLACER = Placer(is_soft=True)


def get_default_graph() -> Graph | None:
    """Returns the graph that this thread is building, or None."""
    graph: Graph | None = default_graph()
    return graph


def get_default_session() -> Session | None:
    """Returns the Session that `Tensor.eval` and `Operation.run` use in this thread, or None."""
    session: Session | None = DEFAULT_SESSION.get()
    return session


def placeholder(dtype: Any, shape: Iterable[int | None] | None = None, name: str | None = None) -> Tensor:
    """Adds a tensor whose value is fed to each run. A size of None accepts any size, and a shape of None any shape."""
    graph: Graph | None = recording_graph(())
    if graph is None:
        raise FailedPreconditionError(
            located("a placeholder needs a graph. Make it within `with ff.Graph().as_default():`")
        )
    return graph._add("Placeholder", name, output_infos=[OutputInfo(TensorSpec(shape, dtype))])._outputs[0]


def _graph_for_control(items: Any) -> Graph | None:
    """Returns the graph that must order `items`, or None: eager and traced code already runs in program order."""
    if current_trace() is not None and any(isinstance(item, Operation) for item in leaves_of(items)):
        raise TraceError(located("a function cannot depend on a graph's op. Call it within ff.control_dependencies"))
    graph: Graph | None = recording_graph(items)
    return graph


def group(*inputs: Any, name: str | None = None) -> Operation | None:
    """Returns an op that runs all of `inputs`, a nest of ops and tensors. Outside a graph, returns None."""
    graph = _graph_for_control(inputs)
    if graph is None:
        return None
    return graph._add(
        "NoOp", "group_deps" if name is None else name, control=list(map(graph._op_of, leaves_of(inputs)))
    )


def no_op(name: str | None = None) -> Operation | None:
    """Returns an op that does nothing, but may have control dependencies. Outside a graph, returns None."""
    return group(name="NoOp" if name is None else name)


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[Any]:
    """Returns a context whose new ops run after `control_inputs`. None clears the enclosing dependencies.

    Outside a graph there is nothing to order, and any function among `control_inputs` is called.
    """
    if isinstance(control_inputs, Iterable) and not isinstance(control_inputs, Tensor | str):
        control_inputs = list(control_inputs)
    if graph := _graph_for_control(control_inputs):
        return graph.control_dependencies(control_inputs)
    for item in filter(callable, leaves_of(control_inputs)):
        item()
    return nullcontext()


def name_scope(name: str) -> AbstractContextManager[str]:
    """Returns a context that prefixes the names of new ops. It yields the prefix, which re-enters the same scope."""
    if not isinstance(name, str):
        raise InvalidArgumentError(located(f"name_scope takes a string, not {name!r}. The root scope is ''"))
    graph: Graph | None = recording_graph(())
    return graph.name_scope(name) if graph else nullcontext(name and name.rstrip("/") + "/")


@contextmanager
def device(device_name: str | DeviceSpec | None) -> Iterator[None]:
    """Requests a device for the ops made in this context. Scopes merge field by field; None discards outer ones."""
    with requesting(device_name) as request:
        if recording_graph(()) is None:
            _EAGER_PLACER.place(request, "this scope")
        yield
