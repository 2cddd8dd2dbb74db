"""A large scatter into a small array, as parts that threads can run side by side, each on a copy of the array."""

import functools
from typing import Any

import numpy as np

from fusedflow._frontend.control.imperative import for_range
from fusedflow._frontend.ops.indexing import GATHER, UPDATE, read_at
from fusedflow._frontend.ops.reductions import highest, lowest
from fusedflow._frontend.ops.rules import filled, lower_to_function
from fusedflow._frontend.ops.scatters import AT
from fusedflow._frontend.tracing.tensor import Patch, Tensor, apply, snapshot, write_patch
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.properties import private_copies
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import DType

_UFUNCS = {op: ufunc for ufunc, op in AT.items()}


def _identity(ufunc: np.ufunc, dtype: DType) -> Any:
    """The value that leaves any other alone, or None if the order of the ufunc's steps matters beyond rounding."""
    if dtype.kind == "c":
        return complex(-0.0, -0.0) if ufunc is np.add else None
    identities: dict[Any, Any] = {np.add: -0.0, np.maximum: lowest(dtype), np.minimum: highest(dtype)}
    if dtype.kind == "f":  # A part of a product may overflow where the whole does not.
        return None if dtype == np.float16 else (identities | {np.fmax: np.nan, np.fmin: np.nan}).get(ufunc)
    identities |= {np.fmax: lowest(dtype), np.fmin: highest(dtype), np.multiply: 1}
    identities |= {np.bitwise_and: ~dtype.type(0), np.bitwise_or: 0, np.bitwise_xor: 0}
    if dtype.kind == "b":
        identities |= {np.logical_and: True, np.logical_or: False, np.logical_xor: False}
    return identities.get(ufunc)


def _total(ufunc: np.ufunc, empty: Tensor, count: int, value_at: Rule, indices: tuple[Tensor, ...]) -> Any:
    """What a scatter leaves in an array of identities."""
    copies, length = snapshot(np.broadcast_to(empty, (count, *empty.shape))), len(indices[0])  # type: ignore[arg-type]
    share = -(-length // count)

    def run(part: Any) -> None:
        def step(done: Any) -> None:
            at = part * share + done
            place = (part, *(apply(GATHER, index, at) for index in indices))
            write_patch(copies, Patch(value_at(at), AT[ufunc], (), place))

        for_range(np.minimum(length - part * share, share), step)

    for_range(count, run)
    return ufunc.reduce(copies, 0, copies.dtype)


def _combined(op: Op, count: int, x: Tensor, new: Tensor, *indices: Tensor, path: Any) -> list[Tensor]:
    ufunc, view = _UFUNCS[op], read_at(x, path, ())
    empty = filled(view.shape, _identity(ufunc, x.dtype), x.dtype)
    return [apply(op, x, _total(ufunc, empty, count, lambda at: apply(GATHER, new, at), indices), path=path)]


def _assigned(_: Op, count: int, x: Tensor, new: Tensor, *indices: Tensor, path: Any) -> list[Tensor]:
    """Only the last write to each element counts, so it finds which that is, and reads no other value."""
    view = read_at(x, path, ())
    last = _total(np.maximum, filled(view.shape[: len(indices)], -1, INT64), count, lambda at: at, indices)
    is_written = (last >= 0).reshape(last.shape + (1,) * (new.ndim - 1))
    return [apply(UPDATE, x, np.where(is_written, apply(GATHER, new, np.maximum(last, 0)), view), path=path)]  # type: ignore[arg-type]


def in_private_copies(node: Node) -> Value | None:
    is_assignment, count = node.op is UPDATE, private_copies(node)
    dtype = node.specs[0].dtype
    if not count or node.inputs[1].spec.dtype != dtype:
        return None
    if not is_assignment and _identity(_UFUNCS[node.op], dtype) is None:
        return None
    function = functools.partial(_assigned if is_assignment else _combined, node.op, count, **node.attrs)
    return lower_to_function(node, function)[0]
