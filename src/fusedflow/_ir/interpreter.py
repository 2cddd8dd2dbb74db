"""The NumPy interpreter. It runs eager code, `jit=False`, constant folding and the ops that do not fuse."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import Location, located, numpy_errors
from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.op import Elementwise, Op, Rule
from fusedflow._ir.spec import Array
from fusedflow.errors import NaNError


@np.errstate(all="ignore")
def _quietly(function: Rule, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Any:
    """Kernels give no floating-point warnings, so neither does this."""
    return function(*operands, **attrs)


def evaluate(
    op: Op,
    operands: Sequence[Array],
    attrs: Mapping[str, Any],
    location: Location | None = None,
    check_nans: bool = False,
) -> list[Array]:
    """Runs one op. With `check_nans`, raises `NaNError` if a result has a NaN that no operand accounts for."""
    try:
        returned = _quietly(op.evaluate, operands, attrs)
    except Exception:
        with numpy_errors(location):
            raise
    results = [np.asarray(result) for result in (returned if isinstance(returned, tuple) else (returned,))]
    if check_nans and operands and any(_has_new_nan(op, operands, result) for result in results):
        raise NaNError(located(f"{op.name} made a NaN", location))
    return results


def _has_new_nan(op: Op, operands: Sequence[Array], result: Array) -> bool:
    new = np.isnan(result)
    for operand in operands:
        inherited = np.isnan(operand)
        new = new & ~(inherited if isinstance(op.kind, Elementwise) else inherited.any())
    return bool(new.any())


def interpret(graph: DataflowGraph, inputs: Sequence[Array], check_nans: bool = False) -> list[Array]:
    """Runs the graph, and returns its outputs as arrays that share no memory."""
    last_use = {value: node for node in graph.nodes for value in node.inputs}
    for value in graph.outputs:
        last_use.pop(value, None)
    arrays = {Value(node): array for node, array in zip(graph.inputs, inputs, strict=True)}
    fed = set(graph.inputs)
    for node in graph.nodes:
        if node not in fed:
            operands = [arrays[value] for value in node.inputs]
            results = evaluate(node.op, operands, node.attrs, node.location, check_nans)
            arrays.update(zip(node.results, results, strict=True))
            for value in set(node.inputs):
                if last_use.get(value) is node:
                    del arrays[value]
    return [arrays[value].copy() for value in graph.outputs]
