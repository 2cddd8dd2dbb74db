"""Functions whose results have a length that depends on the data. On traced values they give selections."""

from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import converted, implements
from fusedflow._frontend.numpy.fallback import on_numpy, unsupported
from fusedflow._frontend.numpy.taking import along, flattened
from fusedflow._frontend.ops.indexing import positions
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, known_values, snapshot
from fusedflow._ir.scalar.expr import BOOL
from fusedflow.errors import NoGradientError, ShapeError

_UNIQUE_OPTIONS = ("return_index", "return_inverse", "return_counts", "axis")


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    mask = converted(a, BOOL)
    if (known := known_values(mask)) is not None:
        return snapshot(as_tensor(np.argwhere(known)))
    places: Any = [positions(mask.shape, axis) for axis in range(mask.ndim)]
    return (np.stack(places, -1) if places else as_tensor(np.empty(0, int)))[mask]


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    mask = converted(a, BOOL)
    if not mask.ndim:
        raise ShapeError(located("nonzero takes an array that has an axis"))
    if (known := known_values(mask)) is not None:
        return tuple(snapshot(as_tensor(places)) for places in known.nonzero())
    return tuple(positions(mask.shape, axis)[mask] for axis in range(mask.ndim))


implements(np.flatnonzero)(lambda a: nonzero(as_tensor(a).reshape(-1))[0])


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    (a, axis), mask = flattened(a, axis), converted(condition, BOOL)
    if mask.ndim != 1 or len(mask) > a.shape[axis]:
        return on_numpy(np.compress, (mask, a, axis), {}, unsupported("a condition that does not fit its axis"))
    return along(along(a, axis, slice(len(mask))), axis, mask)


implements(np.extract)(lambda condition, arr: compress(as_tensor(condition).reshape(-1), arr))


def starts_run(item: Any, previous: Any, equal_nan: bool) -> Any:
    """Whether an element of a sorted vector differs from the one before."""
    return (item != previous) & ~np.isnan(previous) if equal_nan else item != previous


@implements(np.unique)
def unique(ar: Any, *options: Any, equal_nan: bool = True, **more: Any) -> Any:
    a = as_tensor(ar)
    is_settled = a._cell.trace is None or (known_values(a) is not None and a.dtype.kind not in "fc")
    if options or more or not a.size or is_settled:
        named = dict(zip(_UNIQUE_OPTIONS, options, strict=False)) | {"equal_nan": equal_nan, **more}
        try:
            return on_numpy(np.unique, (a,), named, unsupported("unique with these options"))
        except NoGradientError:
            return _unique_by_index(a, named)
    ordered: Any = np.sort(a, None)
    return ordered[np.concatenate([[True], starts_run(ordered[1:], ordered[:-1], equal_nan)])]


def _unique_by_index(a: Tensor, options: dict[str, Any]) -> Any:
    """Gathers the values from where NumPy has found them, which keeps their derivative."""
    values: Any = known_values(a)
    with_index: dict[str, Any] = options | {"return_index": True}
    _, firsts, *rest = np.unique(values, **with_index)
    others = [firsts, *rest] if options.get("return_index") else rest
    distinct = along(*flattened(a, options.get("axis")), firsts)
    return (distinct, *(snapshot(as_tensor(each)) for each in others)) if others else distinct
