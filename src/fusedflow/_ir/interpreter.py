"""The NumPy interpreter. It runs eager code, `jit=False`, constant folding and the ops that do not fuse."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._base.float_errors import ERROR_STATE, QUIET
from fusedflow._base.locations import Location, located, numpy_errors
from fusedflow._ir.graph import DataflowGraph, Value
from fusedflow._ir.op import Elementwise, Gather, Loop, Op, Overwrite, Rule, View
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import UNSET
from fusedflow.errors import NaNError

# Copying this many elements takes about as long as testing whether two arrays overlap.
_ELEMENTS_PER_TEST = 64


def _quietly(function: Rule, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Any:
    """Kernels give no floating-point warnings, so neither does this."""
    token = ERROR_STATE.set(QUIET)
    try:
        return function(*operands, **attrs)
    finally:
        ERROR_STATE.reset(token)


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
    results = list(map(np.asarray, returned)) if isinstance(returned, tuple) else [np.asarray(returned)]
    if (
        check_nans
        and operands
        and not _only_moves(op)
        and any(_has_new_nan(op, operands, result) for result in results)
    ):
        raise NaNError(located(f"{op.name} made a NaN", location))
    return results


def _only_moves(op: Op) -> bool:
    return isinstance(op.kind, View | Gather) or (isinstance(op.kind, Overwrite) and not op.kind.combine)


def _has_new_nan(op: Op, operands: Sequence[Array], result: Array) -> bool:
    new = np.isnan(result)
    for operand in operands:
        inherited = np.isnan(operand)
        new = new & ~(inherited if isinstance(op.kind, Elementwise) else inherited.any())
    return bool(new.any())


def interpret(graph: DataflowGraph, inputs: Sequence[Array], check_nans: bool = False) -> list[Array]:
    """Runs the graph, and returns its outputs as arrays that share no memory."""
    return [array.copy() for array in _run(graph, inputs, check_nans, [])]


def run_loop(*operands: Array, body: DataflowGraph, **_: Any) -> tuple[Array, ...]:
    """The evaluation of every loop op."""
    return tuple(_repeat(body, operands, current_options().check_nans, []))


def _repeat(body: DataflowGraph, operands: Sequence[Array], check_nans: bool, owned: list[Array]) -> list[Array]:
    carries, invariants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while carries[0]:
        owned[:] = [array for array in carries if _is_among(array, owned) and _is_alone(array, invariants, 0)]
        carries = _run(body, [*carries, *invariants], check_nans, owned)
    return carries


def _is_among(array: Array, arrays: Iterable[Array]) -> bool:
    return any(other is array for other in arrays)


def _is_alone(array: Array, arrays: Iterable[Array], itself: int) -> bool:
    return sum(np.may_share_memory(array, other) for other in arrays) <= itself


def _run(graph: DataflowGraph, inputs: Sequence[Array], check_nans: bool, owned: list[Array]) -> list[Array]:
    """Updates the arrays in `owned`, which no caller needs, in place, or each trip of a loop would copy its logs."""
    last_use = {value: node for node in graph.nodes for value in node.inputs}
    for value in graph.outputs:
        last_use.pop(value, None)
    arrays = {Value(node): array for node, array in zip(graph.inputs, inputs, strict=True)}
    fed = set(graph.inputs)
    for node in graph.nodes:
        if node in fed:
            continue
        operands, kind = [arrays[value] for value in node.inputs], node.op.kind
        for value in set(node.inputs):
            if last_use.get(value) is node:
                del arrays[value]
        written = operands[: len(node.specs)] if isinstance(kind, Overwrite | Loop) else []
        written = [x for x in written if x.size > _ELEMENTS_PER_TEST * len(arrays)]
        free = [x for x in written if _is_among(x, owned) and _is_alone(x, [*operands, *arrays.values()], 1)]
        if isinstance(kind, Loop):
            results = _repeat(node.attrs["body"], operands, check_nans, free)
            owned += [array for array in results if _is_among(array, free)]
        else:
            attrs = {**node.attrs, "in_place": True} if free else node.attrs
            results = evaluate(node.op, operands, attrs, node.location, check_nans)
            owned += results if node.op is UNSET or (isinstance(kind, Overwrite) and written and not free) else []
        arrays.update(zip(node.results, results, strict=True))
        owned[:] = [array for array in owned if _is_among(array, arrays.values())] if written else owned
    return [arrays[value] for value in graph.outputs]
