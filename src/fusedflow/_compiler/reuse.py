"""Reuses the plan of an equal graph, as a second model of one class has. Fusing a large graph again takes a second."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fusedflow._base.sizes import FORMULAS
from fusedflow._compiler.passes.common_subexpressions import COMPARED_BYTES, attribute_key
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.rewrites import REWRITES

_MOST_PLANS, _LEAST_NODES = 32, 64
_plans: dict[Hashable, Plan] = {}


def _attribute(value: Any) -> Hashable:
    if isinstance(value, DataflowGraph):
        return _structure(value)
    if isinstance(value, np.ndarray):
        distinct = value[(*(slice(None if stride else 1) for stride in value.strides), ...)]
        if distinct.nbytes > COMPARED_BYTES:
            raise TypeError  # The plan would keep it alive.
        return value.shape, value.strides, attribute_key(distinct)
    return attribute_key(value)


def _structure(graph: DataflowGraph) -> Hashable:
    """A key that is equal for equal graphs. Raises TypeError if the plan may hold the user's objects."""
    number = {node: at for at, node in enumerate(graph.nodes)}
    if any(node.op.needs_caller or node.op.remake for node in graph.nodes):
        raise TypeError
    nodes = (
        (
            (node.op, node.specs, node.location, node.device),
            tuple([(number[value.node], value.position) for value in node.inputs]),
            tuple([number[first] for first in node.control]),
            tuple([(name, _attribute(value)) for name, value in node.attrs.items()]),
        )
        for node in graph.nodes
    )
    ends = [tuple(map(number.get, listed)) for listed in (graph.inputs, graph.effects)]
    return tuple(nodes), *ends, tuple((number[value.node], value.position) for value in graph.outputs)


def reused(graph: DataflowGraph, settings: Hashable, make: Callable[[], Plan]) -> Plan:
    """Returns `make()`, or what that gave lately for an equal graph and equal settings."""
    if len(graph.nodes) < _LEAST_NODES or FORMULAS.get():
        return make()
    try:
        plan = _plans.pop(key := (_structure(graph), settings, *REWRITES.by_root.values()), None)
    except TypeError:
        key, plan = None, None
    plan = plan or make()
    if key is not None:
        _plans[key] = plan
        if len(_plans) > _MOST_PLANS:
            _plans.pop(next(iter(_plans.copy())), None)
    return plan
