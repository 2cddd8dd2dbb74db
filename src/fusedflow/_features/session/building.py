"""The functions that build on the default graph, and what they mean when there is none."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from fusedflow._base.devices import DeviceSpec, Placer, requesting
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._features.session.graph import DEFAULT_SESSION, Graph
from fusedflow._features.session.operation import Operation, Outline
from fusedflow._frontend.tracing.recording import default_graph, recording_graph
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import FailedPreconditionError, InvalidArgumentError, TraceError

_EAGER_PLACER = Placer(is_soft=True)


def get_default_graph() -> Graph | None:
    """The graph that this thread is building, if any."""
    graph: Graph | None = default_graph()
    return graph


def get_default_session() -> Any:
    """The Session that `eval` uses in this thread, if any."""
    return DEFAULT_SESSION.get()


def placeholder(dtype: Any, shape: Iterable[int | None] | None = None, name: str | None = None) -> Tensor:
    """A tensor whose value is fed to each run. A size of None takes any size, and a shape of None any shape."""
    graph: Graph | None = recording_graph(())
    if graph is None:
        raise FailedPreconditionError(
            located("a placeholder needs a graph. Make it within `with ff.Graph().as_default():`")
        )
    return graph._add("Placeholder", name, outlines=[Outline(TensorSpec(shape, dtype))])._outputs[0]


def _graph_ordering(items: Any) -> Graph | None:
    """The graph in which `items` need ordering. Eager and traced code runs in program order already."""
    if current_trace() is not None and any(isinstance(item, Operation) for item in leaves_of(items)):
        raise TraceError(located("a function cannot depend on a graph's op. Call it within ff.control_dependencies"))
    graph: Graph | None = recording_graph(items)
    return graph


def group(*inputs: Any, name: str | None = None) -> Operation | None:
    """One op that runs all of `inputs`: ops and tensors, which may be nested. Outside a graph it is None."""
    graph = _graph_ordering(inputs)
    if graph is None:
        return None
    return graph._add(
        "NoOp", "group_deps" if name is None else name, control=list(map(graph._op_of, leaves_of(inputs)))
    )


def no_op(name: str | None = None) -> Operation | None:
    """An op that does nothing, but may have control dependencies."""
    return group(name="NoOp" if name is None else name)


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[Any]:
    """Ops made within this run after `control_inputs`. None clears the enclosing scopes.

    Outside a graph there is nothing to order, and any function among them is called.
    """
    if isinstance(control_inputs, Iterable) and not isinstance(control_inputs, Tensor | str):
        control_inputs = list(control_inputs)
    if graph := _graph_ordering(control_inputs):
        return graph.control_dependencies(control_inputs)
    for item in filter(callable, leaves_of(control_inputs)):
        item()
    return nullcontext()


def name_scope(name: str) -> AbstractContextManager[str]:
    """Prefixes the names of ops made within it. Yields the prefix, which can be given here to enter it again."""
    if not isinstance(name, str):
        raise InvalidArgumentError(located(f"name_scope takes a string, not {name!r}. The root scope is ''"))
    graph: Graph | None = recording_graph(())
    return graph.name_scope(name) if graph else nullcontext(name and name.rstrip("/") + "/")


@contextmanager
def device(device_name: str | DeviceSpec | None) -> Iterator[None]:
    """Asks for a device for the ops made within it. Scopes merge field by field, and None discards the outer ones."""
    with requesting(device_name) as request:
        if recording_graph(()) is None:
            _EAGER_PLACER.place(request, "this scope")
        yield
