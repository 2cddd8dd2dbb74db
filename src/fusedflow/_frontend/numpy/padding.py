"""`np.pad`. Each axis in turn gets two margins, which are made from the array as it has been padded so far."""

from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.arranging import fixed
from fusedflow._frontend.numpy.common import as_axes, broadcasted, converted, implements
from fusedflow._frontend.numpy.fallback import on_numpy, unsupported
from fusedflow._frontend.numpy.taking import along
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, snapshot
from fusedflow._ir.spec import Array
from fusedflow.errors import InvalidArgumentError

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}


def _sources(length: int, before: int, after: int, mode: Any) -> tuple[Array, Array]:
    """The indices that each margin copies. Those near the end count from it, so that they suit any length."""
    reach = max(before, after) + 1
    sources = np.pad(np.r_[:reach, -reach:0] if length > 2 * reach else np.arange(length), (before, after), mode)
    return sources[:before], sources[len(sources) - after :]


def _margin(a: Tensor, axis: int, sources: Array) -> Any:
    """Takes the indices `sources` along `axis`, as a view if they are evenly spaced."""
    steps = set(np.diff(sources).tolist()) or {1}
    if len(steps) > 1 or not len(sources):
        return along(a, axis, sources if len(sources) else np.s_[:0])
    first, step = int(sources[0]), steps.pop()
    view = along(along(a, axis, np.s_[first :: step or 1]), axis, np.s_[: len(sources) if step else 1])
    return broadcasted(view, (*a.shape[:axis], len(sources), *a.shape[axis + 1 :]))


def _odd_reflection(a: Any, width: int, skip: int) -> Any:
    """The rows that go before `a`. `skip` is 1 if the edge itself is not reflected."""
    length, whole = len(a), a
    while len(whole) < length + width:
        before = 2 * whole[:1] - whole[skip:length][::-1] if length > 1 else whole[:1]
        whole = np.concatenate([before.astype(a.dtype), whole])
    return whole[len(whole) - length - width : len(whole) - length]


def _made_margin(a: Any, width: int, mode: str, setting: Any) -> Any:
    """The rows that go before `a`, in a mode that computes them."""
    if mode == "linear_ramp":
        return np.linspace(setting, a[0], width, endpoint=False, dtype=a.dtype)
    if mode in ("reflect", "symmetric"):
        return _odd_reflection(a, width, int(mode == "reflect"))
    if mode in _STATISTICS:
        setting = _STATISTICS[mode](a[:setting], axis=0)
        setting = np.rint(setting) if a.dtype.kind in "iu" and setting.dtype.kind == "f" else setting
    return broadcasted(converted(setting, a.dtype), (width, *a.shape[1:]))


def _settings(a: Tensor, mode: str, options: dict[str, Any]) -> Any:
    """The one option of a mode, for each side of each axis."""
    if mode in _STATISTICS:
        return np.broadcast_to(np.array(fixed(options.get("stat_length"), "stat_length"), object), (a.ndim, 2))
    given = options.get("end_values" if mode == "linear_ramp" else "constant_values", 0)
    if mode == "linear_ramp" and type(given) in (int, float):
        return np.full((a.ndim, 2), given, object)
    return broadcasted(as_tensor(given), (a.ndim, 2))


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    a: Any = as_tensor(array)
    if callable(mode):
        return on_numpy(np.pad, (a, pad_width, mode), options, unsupported("padding by a function"))
    if isinstance(pad_width, dict):
        given = {as_axes(axis, a.ndim)[0]: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(a.ndim)]
    with numpy_errors():
        np.pad([0], 0, mode, **dict.fromkeys(options, 1))
        widths = np.broadcast_to(fixed(pad_width, "the width of a padding"), (a.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InvalidArgumentError(located("the widths of a padding must be integers that are not negative"))
    settings = _settings(a, mode, options)
    is_copying = mode in ("edge", "wrap", "reflect", "symmetric") and options.get("reflect_type") != "odd"
    for axis, (before, after) in enumerate(widths.tolist()):
        if not before and not after:
            continue
        if not a.shape[axis] and mode not in ("constant", "empty"):
            raise InvalidArgumentError(located(f"an empty axis cannot be padded with mode={mode!r}"))
        if is_copying:
            sides = [_margin(a, axis, part) for part in _sources(a.shape[axis], before, after, mode)]
        else:
            rows = np.moveaxis(a, axis, 0)
            first = _made_margin(rows, before, mode, settings[axis, 0])
            last = _made_margin(rows[::-1], after, mode, settings[axis, 1])[::-1]
            sides = [np.moveaxis(side, 0, axis) for side in (first, last)]
        a = np.concatenate([sides[0], a, sides[1]], axis)
    return snapshot(a.copy("K"))  # The result is an array even if the input is a scalar.
