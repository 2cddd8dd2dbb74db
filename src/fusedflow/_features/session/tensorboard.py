"""Writes a graph, or the plan in a report, for TensorBoard to draw."""

import contextlib
import importlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fusedflow._base.locations import located
from fusedflow._compiler.explain.drawing import boxes_of
from fusedflow._compiler.explain.report import Report
from fusedflow._features.session.graph import Graph
from fusedflow._features.session.names import NameCounter, as_name
from fusedflow.errors import DTypeError, MissingExtraError


class _Entry(NamedTuple):
    name: str
    op: str
    inputs: Sequence[str]
    #: Objects with `shape` and `dtype` attributes.
    results: Sequence[Any]
    device: str = ""


def _graph_entries(graph: Graph) -> Iterator[_Entry]:
    for op in graph.get_operations():
        inputs = [tensor.name.removesuffix(":0") for tensor in op.inputs]
        yield _Entry(
            op.name, op.type, [*inputs, *(f"^{other.name}" for other in op.control_inputs)], op.outputs, op.device
        )


def _report_entries(report: Report) -> Iterator[_Entry]:
    counter, names = NameCounter(), {}
    for box in boxes_of(report):
        # TensorBoard draws a box around each name scope, so each kernel gets a scope.
        scope = f"{box.kernel.replace(' ', '_')}/" if box.kernel else ""
        names[box] = counter.unique(scope + as_name(box.label.replace(" ", "_").removesuffix(":0").replace("/", ".")))
        yield _Entry(names[box], box.role, [names[source] for source in box.sources], box.specs)


def _entries(source: Graph | Report) -> Iterator[_Entry]:
    return _graph_entries(source) if isinstance(source, Graph) else _report_entries(source)


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(f"tensorboard.{module}")
    except ImportError as error:
        raise MissingExtraError('this needs TensorBoard. In a clone of fusedflow: pip install ".[viz]"') from error


def messages(kind: str) -> Any:
    """The module of TensorBoard's protocol buffers for "graph", "event" or "summary"."""
    return _imported(f"compat.proto.{kind}_pb2")


def event_writer(logdir: str | os.PathLike[str], *settings: Any) -> Any:
    return _imported("summary.writer.event_file_writer").EventFileWriter(os.path.abspath(logdir), *settings)


def serialized_graph(graph_or_report: Graph | Report) -> bytes:
    if not isinstance(graph_or_report, Graph | Report):
        raise DTypeError(located(f"TensorBoard draws a Graph or a report, not {type(graph_or_report).__name__}"))
    definition = messages("graph").GraphDef()
    for entry in _entries(graph_or_report):
        node = definition.node.add(name=entry.name, op=entry.op, input=entry.inputs, device=entry.device)
        for result in entry.results:
            shape = node.attr["_output_shapes"].list.shape.add(unknown_rank=result.shape is None)
            for size in result.shape or ():
                shape.dim.add(size=-1 if size is None else size)
            node.attr["dtypes"].list.s.append(str(result.dtype).encode())
    return bytes(definition.SerializeToString())


def write_graph(graph_or_report: Graph | Report, logdir: str | os.PathLike[str]) -> None:
    """Writes a graph or a report as an event file in `logdir`. View it with `tensorboard --logdir LOGDIR`."""
    definition = serialized_graph(graph_or_report)
    with contextlib.closing(event_writer(logdir)) as writer:
        writer.add_event(messages("event").Event(wall_time=time.time(), graph_def=definition))
