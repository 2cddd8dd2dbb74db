"""Summaries for TensorBoard. A run gives one as the bytes of a `Summary` message, as in TensorFlow."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import fusedflow as ff
from fusedflow._base.locations import located
from fusedflow._features.session import tensorboard
from fusedflow.errors import InvalidArgumentError, ShapeError
from fusedflow.v1 import _arrays
from fusedflow.v1._graph import get_default_graph, in_graph, op

__all__ = ["FileWriter", "histogram", "merge", "merge_all", "scalar"]

_BUCKETS = 30


class Entry(NamedTuple):
    tag: str
    is_histogram: bool
    values: Any


def _summary(op_type: str, name: str | None, entries: Sequence[Entry], collections: Any) -> Any:
    """The op only names the summary. A session fetches the entries' tensors in its place."""
    result = op(op_type)(lambda values, name=None: ff.constant(0))([entry.values for entry in entries], name=name)
    result._graph._has_summaries, result._entries = True, entries
    ff.add_to_collections(collections, result)
    return result


def _single(op_type: str, name: str, values: Any, collections: Any) -> Any:
    clean = "".join(c if c.isalnum() or c in "-_./" else "_" for c in name).lstrip("/")
    with ff.name_scope(clean) as scope:
        entry = Entry(scope[:-1], op_type == "HistogramSummary", _arrays.identity(values, name="values"))
        return _summary(op_type, scope, [entry], [ff.GraphKeys.SUMMARIES] if collections is None else collections)


@in_graph
def scalar(name: str, tensor: Any, collections: Any = None) -> Any:
    if getattr(tensor, "shape", None):
        raise ShapeError(located(f"the summary {name!r} takes a scalar, not a tensor of shape {tensor.shape}"))
    return _single("ScalarSummary", name, tensor, collections)


@in_graph
def histogram(name: str, values: Any, collections: Any = None) -> Any:
    return _single("HistogramSummary", name, values, collections)


@in_graph
def merge(inputs: Any, collections: Any = None, name: str | None = None) -> Any:
    return _summary("MergeSummary", name, [entry for part in inputs for entry in part._entries], collections or [])


def merge_all(key: str = ff.GraphKeys.SUMMARIES, scope: str | None = None, name: str | None = None) -> Any:
    """Merges the summaries of a collection. Returns None if there are none."""
    summaries = get_default_graph().get_collection(key, scope)
    return merge(summaries, name=name) if summaries else None


def serialized(entries: Sequence[Entry], arrays: Sequence[Any]) -> bytes:
    message = tensorboard.messages("summary").Summary()
    for entry, array in zip(entries, arrays, strict=True):
        x = np.asarray(array, float)
        if not entry.is_histogram:
            message.value.add(tag=entry.tag, simple_value=x.item())
        elif not np.isfinite(x).all():
            raise InvalidArgumentError(located(f"the histogram {entry.tag!r} has a value that is not finite"))
        else:
            counts, edges = np.histogram(x, _BUCKETS)
            totals = {"num": x.size, "sum": x.sum(), "sum_squares": np.sum(x * x), "min": edges[0], "max": edges[-1]}
            totals |= {"min": x.min(), "max": x.max()} if x.size else {}
            message.value.add(tag=entry.tag, histo={**totals, "bucket_limit": edges[1:], "bucket": counts})
    return bytes(message.SerializeToString())


class FileWriter:
    """Writes summaries, and a graph, to an event file in `logdir`."""

    def __init__(self, logdir: Any, graph: Any = None, max_queue: int = 10, flush_secs: float = 120) -> None:
        self._logdir, self._writer = os.fspath(logdir), tensorboard.event_writer(logdir, max_queue, flush_secs)
        if graph is not None:
            self.add_graph(graph)

    def get_logdir(self) -> str:
        return str(self._logdir)

    def add_graph(self, graph: Any, global_step: Any = None) -> None:
        self._add(global_step, graph_def=tensorboard.serialized_graph(graph))

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        """Takes what a run gave for a summary, or a `tf.Summary`."""
        parse = tensorboard.messages("summary").Summary.FromString
        self._add(global_step, summary=parse(summary) if isinstance(summary, bytes) else summary)

    def _add(self, step: Any, **fields: Any) -> None:
        self._writer.add_event(
            tensorboard.messages("event").Event(wall_time=time.time(), step=int(step or 0), **fields)
        )
        self._writer.flush()  # Scripts seldom close their writers, and TensorBoard's thread would be cut off at exit.

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
