"""Serialises a partition for a worker. Its ops may be closures, or hold code that was compiled in this process."""

import io
from typing import Any

import cloudpickle

from fusedflow._base.locations import located
from fusedflow._frontend import registry
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.op import Op
from fusedflow.errors import InvalidArgumentError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Variable):
            raise TypeError(f"the task would never see a change to the variable {item.name!r}. Pass it as an input")
        if isinstance(item, Op) and registry.OPS.get(item.name) is not item:
            # Differentiation and `vmap` have already been applied, so their rules are not sent.
            return (item.remake, ()) if item.remake else (Op, (item.name, item.evaluate, item.result, item.kind))
        return super().reducer_override(item)


def pickle_partition(graph: DataflowGraph, fastmath: bool, task: str) -> bytes:
    try:
        _Pickler(stream := io.BytesIO()).dump((graph, fastmath))
    except (TypeError, cloudpickle.pickle.PicklingError) as error:
        ops = ", ".join(dict.fromkeys(node.op.name for node in graph.nodes if node.op.remake))
        raise InvalidArgumentError(located(f"cannot send the ops {ops} to {task}: {error}")) from None
    return stream.getvalue()
