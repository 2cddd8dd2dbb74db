"""Basic indexing: integers, slices, None and the ellipsis."""

import operator
from typing import Any

import numpy as np

from fusedflow.ir.spec import Shape, is_dense
from fusedflow.locations import numpy_errors
from fusedflow.numpy._common import converted, implements, reshaped, shaped_like, stretched
from fusedflow.numpy._fallback import on_numpy, unsupported
from fusedflow.ops.regions import region_shape, slice_map
from fusedflow.ops.rules import Region
from fusedflow.ops.shaping import SLICE, UPDATE
from fusedflow.tracing.cells import Layout
from fusedflow.tracing.tensor import Tensor, apply, as_tensor, assign, snapshot, view_of
from fusedflow.tracing.trace import current_trace

_ADVANCED = unsupported("indexing with an array, a list or a mask")


def _is_basic(part: Any) -> bool:
    if isinstance(part, Tensor | np.ndarray):
        return not part.ndim and part.dtype.kind in "iu"
    return not isinstance(part, list | tuple | range | bool | np.bool_)


def _region(shape: Shape, parts: tuple[Any, ...]) -> tuple[Region, Shape]:
    """What an index selects on each axis, and the shape that it gives."""
    parts = tuple(operator.index(part) if isinstance(part, Tensor | np.ndarray) else part for part in parts)
    with numpy_errors():
        result_shape = shaped_like(shape)[parts].shape
    if trace := current_trace():
        numbers = [n for part in parts if isinstance(part, slice) for n in (part.start, part.stop, part.step) if n]
        trace.root.slice_reach = max([trace.root.slice_reach, *(abs(int(number)) for number in numbers)])
    given = [part for part in parts if part is not None]
    gap = next((place for place, part in enumerate(given) if part is ...), len(given))
    before, after = given[:gap], given[gap + 1 :]
    per_axis = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
    return tuple(range(size)[part] for size, part in zip(shape, per_axis, strict=True)), result_shape


def _view(x: Tensor, parts: tuple[Any, ...]) -> Tensor:
    region, shape = _region(x.shape, parts)
    is_whole = region == tuple(map(range, x.shape))

    def read(parent: Tensor) -> Tensor:
        if is_whole:
            return reshaped(parent, shape)
        part = apply(SLICE, parent, region=region)
        return part if part.shape == shape else reshaped(part, shape)

    def write(parent: Tensor, new: Tensor) -> Tensor:
        new = reshaped(new, region_shape(region))
        return new if is_whole else apply(UPDATE, parent, new, region=region)

    has_no_gaps = is_dense(region_shape(region), slice_map(x.shape, region=region)[1])
    return view_of(x, read, write, x._layout if has_no_gaps else min(x._layout, Layout.ORDERED))


@implements(operator.getitem)
def getitem(x: Tensor, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(map(_is_basic, parts)):
        return on_numpy(operator.getitem, (x, index), {}, _ADVANCED)
    view = _view(as_tensor(x), parts)
    if view.ndim or any(part is ... for part in parts):
        view._is_scalar = False
        return view
    element = snapshot(view)
    element._is_scalar = True
    return element


@implements(operator.setitem)
def setitem(x: Tensor, index: Any, value: Any) -> None:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(map(_is_basic, parts)):
        refusal = "assigning through an array, a list or a mask is not supported on traced arrays. Use np.where"
        on_numpy(operator.setitem, (x, index, value), {}, refusal)
        return
    x = as_tensor(x)
    target, new = x if x._is_scalar else _view(x, parts), converted(value, x.dtype)
    extra = new.ndim - target.ndim
    if extra > 0 and target.ndim and set(new.shape[:extra]) == {1}:
        new = reshaped(new, new.shape[extra:])
    assign(target, stretched(new, target.shape))
