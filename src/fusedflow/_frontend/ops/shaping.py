"""Data movement ops: slice, transpose, reshape, concatenate and embed."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedflow._base.spans import span
from fusedflow._frontend.ops.elementwise import ADD
from fusedflow._frontend.ops.regions import as_index, cells, region_shape, relative, slice_map, whole
from fusedflow._frontend.ops.rules import Axes, Cotangent, Place, SliceBox, all_batched, shifted
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Concatenation, Op, Rule, View
from fusedflow._ir.spec import Array, Shape, Spec, dense_strides
from fusedflow._ir.structural import BROADCAST, CONSTANT

# Each term adds code to a kernel. This limit is enough for a nine-point stencil.
_MOST_TERMS = 128

#: For each data movement op, the function that adapts its attributes to a leading batch axis.
BATCH_ATTRS: dict[Op, Rule] = {}


def data_movement_op(
    name: str, evaluate: Rule, result: Rule, kind: Any, gradient: Rule, batch_attrs: Rule, **rules: Any
) -> Op:
    """Defines a linear op that only moves elements. `batch_attrs(size, **attrs)` gives its attributes when batched."""

    def batch(inputs: Sequence[Tensor], axes: Axes, /, **attrs: Any) -> tuple[Tensor, int]:
        operands = all_batched(inputs, axes)
        return apply(op, *operands, **batch_attrs(operands[0].shape[0], **attrs)), 0

    op = Op(name, evaluate, result, kind, gradient=gradient, linear=True, batch=batch, **rules)
    BATCH_ATTRS[op] = batch_attrs
    return op


def _transpose_map(operand: Shape, /, *, axes: Shape) -> tuple[int, Shape]:
    strides = dense_strides(operand)
    return 0, tuple(strides[axis] for axis in axes)


def _batched_region(size: int, *, region: SliceBox) -> dict[str, Any]:
    return {"region": (span(0, size), *region)}


def _concatenate(*pieces: Array, shape: Shape, regions: Sequence[SliceBox]) -> Array:
    result = np.empty(shape, pieces[0].dtype)
    for piece, region in zip(pieces, regions, strict=True):
        result[as_index(region)] = piece
    return result


def _embed(xp: Any, *pieces: Array, shape: Shape, regions: Sequence[SliceBox]) -> Array:
    result: Array = xp.zeros(shape, pieces[0].dtype)
    for piece, region in zip(pieces, regions, strict=True):
        result[as_index(region)] += piece
    return result


def _embed_by_cells(node: Node) -> Value | None:
    """Rewrites `embed` as a concatenation of elementwise sums, so that a stencil's gradient takes one pass."""
    (shape, dtype), regions = node.specs[0], node.attrs["regions"]
    members = [place for place, piece in enumerate(node.inputs) if piece.spec.size]
    if len(members) > _MOST_TERMS:
        return None
    found = cells(shape, regions, members, _MOST_TERMS)
    if found is None or sum(len(inside) or 1 for _, inside in found) > _MOST_TERMS:
        return None

    def total(cell: SliceBox, inside: Sequence[int]) -> Value:
        if not inside:
            return node.derive(BROADCAST, node.derive(CONSTANT, value=np.zeros((), dtype)), shape=region_shape(cell))
        parts = (node.derive(SLICE, node.inputs[at], region=relative(cell, regions[at])) for at in inside)
        terms = (node.derive(RESHAPE, part, shape=region_shape(cell)) for part in parts)
        return functools.reduce(functools.partial(node.derive, ADD), terms)

    return node.derive(CONCATENATE, *itertools.starmap(total, found), shape=shape, regions=tuple(c for c, _ in found))


def _placing(name: str, evaluate: Rule, kind: Concatenation | None, **rules: Any) -> Op:
    """Defines an op that puts each operand in one of the `regions` of a new array of `shape`."""
    return data_movement_op(
        name,
        evaluate,
        lambda *pieces, shape, regions: Spec(shape, pieces[0].dtype),
        kind,
        lambda g, *_, shape, regions: tuple(apply(SLICE, g, region=region) for region in regions),
        lambda size, *, shape, regions: {
            "shape": (size, *shape),
            "regions": tuple((span(0, size), *r) for r in regions),
        },
        **rules,
    )


def concatenated(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Empty pieces are left out, since a native loop cannot hold one."""
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    ends = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
    regions = tuple((*whole(before), span(*bounds), *whole(after)) for bounds in itertools.pairwise(ends))
    return apply(CONCATENATE, *pieces, shape=(*before, ends[-1], *after), regions=regions)


SLICE: Op = data_movement_op(
    "slice",
    lambda x, *, region: x[as_index(region)],
    lambda x, *, region: Spec(region_shape(region), x.dtype),
    View(slice_map),
    lambda g, y, x, *, region: Cotangent(g, place=Place(((SLICE, (("region", region),)),))),
    _batched_region,
    library=lambda _, x, *, region: x[as_index(region)],
)
TRANSPOSE: Op = data_movement_op(
    "transpose",
    np.transpose,
    lambda x, *, axes: Spec(tuple(x.shape[axis] for axis in axes), x.dtype),
    View(_transpose_map),
    lambda g, y, x, *, axes: apply(TRANSPOSE, g, axes=tuple(map(axes.index, range(x.ndim)))),
    lambda _, *, axes: {"axes": (0, *shifted(axes))},
    library=lambda _, x, *, axes: x.transpose(axes),
)
RESHAPE: Op = data_movement_op(
    "reshape",
    lambda x, *, shape: x.reshape(shape),
    lambda x, *, shape: Spec(shape, x.dtype),
    View(lambda _, /, *, shape: (0, dense_strides(shape))),
    lambda g, y, x, *, shape: apply(RESHAPE, g, shape=x.shape),
    lambda size, *, shape: {"shape": (size, *shape)},
    library=lambda _, x, *, shape: x.reshape(shape),
)
CONCATENATE: Op = _placing(
    "concatenate",
    _concatenate,
    Concatenation(lambda *, shape, regions: [slice_map(shape, region=region) for region in regions]),
)
# Adds each operand into its region of an array of zeros. Regions may overlap. It is the gradient of a set of slices.
EMBED = _placing("embed", functools.partial(_embed, np), None, simplify=_embed_by_cells, library=_embed)

OPS = (SLICE, TRANSPOSE, RESHAPE, CONCATENATE, EMBED)
