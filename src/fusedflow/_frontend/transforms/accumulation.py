"""Summing the cotangents of one value. Sparse ones stay sparse, so that a gradient costs only the elements touched."""

from collections.abc import Sequence
from typing import Any

from fusedflow._frontend.numpy.common import broadcast_together, path_step
from fusedflow._frontend.numpy.offsets import are_equal
from fusedflow._frontend.ops.indexing import ADD_AT, GATHER, UPDATE
from fusedflow._frontend.ops.regions import whole
from fusedflow._frontend.ops.rules import Cotangent, Place, filled
from fusedflow._frontend.ops.shaping import BATCH_ATTRS, EMBED, RESHAPE, SLICE, TRANSPOSE
from fusedflow._frontend.tracing.tensor import Tensor, apply, traced_value
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import IDENTITY

#: An array of at most this many elements lives in registers, where an update in place gains nothing.
FEW_ELEMENTS = 16
# In a loop, one pass over several slices is worth its code only for an array this large.
_MANY_ELEMENTS = 1 << 14


def _is_slice(place: Place) -> bool:
    return not place.indices and len(place.path) == 1 and place.path[0][0] is SLICE


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(are_equal, map(traced_value, first), map(traced_value, second)))


class Accumulator:
    """The cotangent of one value: a dense part, and patches that are added when the sum is needed.

    Args:
        in_loop: if true, patches are added to the dense part where it lies, and are not joined with it in a new array.
        is_total: if true, so are further dense parts, since the first is an array that a loop carries.
    """

    def __init__(self, spec: Spec, in_loop: bool = False, is_total: bool = False) -> None:
        self._spec, self._in_loop, self._is_total = spec, in_loop, is_total and spec.size > FEW_ELEMENTS
        self._dense: Cotangent | None = None
        self._patches: list[Cotangent] = []

    def add(self, new: Cotangent) -> None:
        if new.place is not None:
            self._patches.append(new)
        elif self._dense is None:
            self._dense = new
        elif self._is_total:
            self._patches.append(self._cleared(new)._replace(place=Place(())))
        else:
            old, new = self._cleared(self._dense), self._cleared(new)
            if old.mask is new.mask:
                self._dense = Cotangent(old.values + new.values, new.mask)
            else:
                mask = None if old.mask is None or new.mask is None else old.mask | new.mask
                self._dense = Cotangent(old.materialized() + new.materialized(), mask)

    def through(self, op: Op, operands: Sequence[Any], attrs: Any) -> list[Cotangent] | None:
        """If the value is a view, its parts as those of the array that it views. None if they must be summed first."""
        if op is IDENTITY and self._in_loop:
            return [*([self._dense] if self._dense else []), *self._patches]
        places = [patch.place for patch in self._patches if patch.place]
        if self._dense or not (self._in_loop or any(place.indices for place in places)):
            return None
        if op is RESHAPE and self._in_loop and all(map(_is_slice, places)) and self._is_one_pass(self._patches):
            return None
        if op is GATHER and not operands[1].ndim:
            places = [_within_row(place, operands[0].shape, operands[1:]) for place in places]
        # A reshape that follows another view may be a copy, which a write would not reach through.
        elif op is RESHAPE or (op in (SLICE, TRANSPOSE) and all(RESHAPE not in dict(p.path) for p in places)):
            places = [Place((path_step(op, **attrs), *place.path), place.indices) for place in places]
        else:
            return None
        return [patch._replace(place=place) for patch, place in zip(self._patches, places, strict=True)]

    def sum(self) -> Cotangent | None:
        dense, patches = self._dense, self._patches
        if dense and dense.hole:
            dense, patches = self._refilled(dense, patches)
        if not patches:
            return dense
        mask = None
        if any(part.mask is not None for part in (dense, *patches) if part) and not (dense and dense.mask is None):
            masks = [
                p._replace(values=filled(p.values.shape, True, bool) if p.mask is None else p.mask) for p in patches
            ]
            mask = None if self._in_loop else self._assembled(dense and dense.mask, masks)
        values = [patch._replace(values=patch.materialized()) for patch in patches]
        total = self._assembled(dense and dense.materialized(), values)
        return Cotangent(total, mask, zeroed=(total, mask))

    def _is_one_pass(self, slices: Sequence[Cotangent]) -> bool:
        """Whether slices are better joined in a new array than added one by one. Each axis multiplies the code."""
        size, covered = self._spec.size, sum(patch.values.size for patch in slices)
        is_small = len(self._spec.shape) > 1 and size < _MANY_ELEMENTS
        return not self._in_loop or (not is_small and covered > (size if self._is_total else size // 2))

    def _assembled(self, total: Any, patches: Sequence[Any]) -> Tensor:
        shape, slices = self._spec.shape, [patch for patch in patches if _is_slice(patch.place)]
        slices = slices if self._is_one_pass(slices) else []
        if slices:
            pieces = [(patch.values, patch.place.path[0][1][0][1]) for patch in slices]
            pieces += [] if total is None or self._is_total else [(total, whole(shape))]
            joined = apply(EMBED, *(piece for piece, _ in pieces), shape=shape, regions=tuple(r for _, r in pieces))
            total = apply(ADD_AT, total, joined, path=()) if total is not None and self._is_total else joined
        total = filled(shape, 0, patches[0].values.dtype) if total is None else total
        for patch in patches:
            if not (slices and _is_slice(patch.place)):
                total = apply(ADD_AT, total, patch.values, *patch.place.indices, path=patch.place.path)
        return total  # type: ignore[no-any-return]

    @staticmethod
    def _cleared(part: Cotangent) -> Cotangent:
        """Writes the zeros that a hole stands for."""
        if part.hole is None:
            return part
        (path, indices), shape = part.hole[0], part.hole[1].shape
        values, mask = (
            x if x is None else apply(UPDATE, x, filled(shape, 0, x.dtype), *indices, path=path) for x in part[:2]
        )
        return Cotangent(values, mask)

    def _refilled(self, dense: Cotangent, patches: list[Cotangent]) -> tuple[Cotangent, list[Cotangent]]:
        """Writes a patch that fits the hole straight into it. After `x[i] += y`, it is what was there before."""
        assert dense.hole is not None
        (path, indices), taken = dense.hole
        is_simple = current_trace() is not None and dense.mask is None and all(index.size == 1 for index in indices)
        fitting = [
            p
            for p in patches
            if is_simple and p.place and p.place.path == path and _are_equal(p.place.indices, indices)
        ]
        if not fitting:
            return self._cleared(dense), patches
        same = next((p for p in fitting if p.mask is None and _are_equal([p.values], [taken])), None)
        values = dense.values if same else apply(UPDATE, dense.values, fitting[0].materialized(), *indices, path=path)
        used = next(at for at, patch in enumerate(patches) if patch is (same or fitting[0]))
        return Cotangent(values), [*patches[:used], *patches[used + 1 :]]


def _within_row(place: Place, shape: Sequence[int], row: Sequence[Tensor]) -> Place:
    """Turns a place in `x[row]` into one in `x`."""
    path = place.path
    for size in reversed(shape[: len(row)]):
        path = tuple(path_step(op, **BATCH_ATTRS[op](size, **dict(attrs))) for op, attrs in path)
    return Place(path, tuple(broadcast_together([*row, *place.indices])))
