"""A large scatter as a loop, which checks each index as it comes to it.

If the array is small, the loop is in parts that threads can run side by side, each on a copy of the array.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusedflow._frontend.control.imperative import for_range
from fusedflow._frontend.numpy.indexing import checked_index
from fusedflow._frontend.ops.elementwise import CAST
from fusedflow._frontend.ops.indexing import CHECKED_INDEX, GATHER, UPDATE, read_at
from fusedflow._frontend.ops.reductions import highest, lowest
from fusedflow._frontend.ops.rules import filled, lower_to_function
from fusedflow._frontend.ops.scatters import AT
from fusedflow._frontend.ops.shaping import RESHAPE
from fusedflow._frontend.tracing.cells import Path
from fusedflow._frontend.tracing.tensor import Patch, Tensor, apply, snapshot, write_patch
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise, Op, Rule
from fusedflow._ir.properties import private_copies
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import DType
from fusedflow._ir.structural import view_base

# The ufunc that joins the copies. Each copy of a difference holds a negated sum.
_OF_PARTS = {op: np.add if ufunc is np.subtract else ufunc for ufunc, op in AT.items()}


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


class _Scatter(NamedTuple):
    op: Op
    x: Tensor
    new: Tensor
    path: Path
    #: The indices of the value at a position.
    place: Callable[[Any], tuple[Tensor, ...]]

    def in_order(self) -> Any:
        target = snapshot(self.x)

        def step(at: Any) -> None:
            write_patch(target, Patch(apply(GATHER, self.new, at), self.op, self.path, self.place(at)))

        for_range(self.new.shape[0], step)
        return target

    def _total(self, op: Op, empty: Tensor, count: int, value_at: Rule) -> Any:
        """What a scatter leaves in an array of identities."""
        copies, length = snapshot(np.broadcast_to(empty, (count, *empty.shape))), self.new.shape[0]  # type: ignore[arg-type]
        share = -(-length // count)

        def run(part: Any) -> None:
            def step(done: Any) -> None:
                at = part * share + done
                write_patch(copies, Patch(value_at(at), op, (), (part, *self.place(at))))

            for_range(np.minimum(length - part * share, share), step)

        for_range(count, run)
        while count := count // 2:  # A reduction would start from 0.0, and lose the sign of a -0.0.
            copies = _OF_PARTS[op](copies[:count], copies[count:])
        return copies[0]

    def combined(self, count: int) -> Any:
        ufunc, view = _OF_PARTS[self.op], read_at(self.x, self.path, ())
        empty = filled(view.shape, _identity(ufunc, view.dtype), view.dtype)
        total = self._total(self.op, empty, count, lambda at: apply(GATHER, self.new, at))
        return apply(AT[ufunc], self.x, total, path=self.path)

    def assigned(self, count: int) -> Any:
        """Only the last write to each element counts, so it finds which that is, and reads no other value."""
        view, in_row = read_at(self.x, self.path, ()), self.new.ndim - 1
        none = filled(view.shape[: view.ndim - in_row], -1, np.int32 if self.new.shape[0] < 2**31 else INT64)
        last = self._total(AT[np.maximum], none, count, lambda at: at.astype(none.dtype)).astype(INT64)
        is_written = (last >= 0).reshape(last.shape + (1,) * in_row)
        contents: Any = np.where(is_written, apply(GATHER, self.new, np.maximum(last, 0)), view)
        return apply(UPDATE, self.x, contents, path=self.path)


def _before_check(index: Value) -> tuple[Value, int | None]:
    """An index as it lies in memory, and the size to check it against. A computed one is checked where it is made."""
    check = (index.node.inputs[0] if index.node.op is RESHAPE else index).node
    if check.op is not CHECKED_INDEX or check.control or check.attrs["size"] is None:
        return index, None
    given = check.inputs[0]
    if given.node.op is CAST and given.node.inputs[0].spec.dtype.kind in "iu":
        given = given.node.inputs[0]
    return (index, None) if isinstance(view_base(given).node.op.kind, Elementwise) else (given, check.attrs["size"])


def _copies(node: Node) -> int:
    dtype = node.specs[0].dtype
    if node.inputs[1].spec.dtype != dtype:
        return 0
    return private_copies(node) if node.op is UPDATE or _identity(_OF_PARTS[node.op], dtype) is not None else 0


def scatter_as_loop(node: Node) -> Value | None:
    """A pass of its own for the checks would store the indices again, which takes a third as long as the scatter."""
    count, (given, sizes) = _copies(node), zip(*map(_before_check, node.inputs[2:]), strict=True)
    if not count and (len(node.inputs[1].spec.shape) > 1 or not any(sizes)):
        return None

    def loop(x: Tensor, new: Tensor, *indices: Tensor) -> list[Tensor]:
        vectors = [index.reshape(-1) for index in indices]

        def place(at: Any) -> tuple[Tensor, ...]:
            found = zip((apply(GATHER, vector, at) for vector in vectors), sizes, strict=True)
            return tuple(index if size is None else checked_index(index, size) for index, size in found)

        scatter = _Scatter(node.op, x, new, node.attrs["path"], place)
        if not count:
            return [scatter.in_order()]
        return [scatter.assigned(count) if node.op is UPDATE else scatter.combined(count)]

    return lower_to_function(replace(node, inputs=(*node.inputs[:2], *given)), loop)[0]
