"""The fallback for NumPy functions that have no op. It needs concrete values, so it works eagerly or on constants."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, check_no_derivative, known_values, possible_view_of
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.spec import Array
from fusedflow.errors import TraceError

_WRITERS = {operator.setitem, np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal}


class NeedsValuesError(TraceError):
    """A function that has no op was called on traced values."""


def unsupported(what: str) -> str:
    advice = "ff.function runs it as Python unless strict=True. Elsewhere, compute it beforehand and pass the result in"
    return f"{what} is not supported on traced arrays. {advice}"


def plugin_advice(function: Any) -> str:
    """Names the plugin to install for a function of SciPy's, if there is one and it is missing."""
    special, name = sys.modules.get("scipy.special"), getattr(function, "__name__", "")
    is_covered = function is getattr(special, name, None) or str(getattr(function, "__module__", "")).startswith(
        "scipy.stats."
    )
    if not is_covered or "fusedflow_special" in sys.modules:
        return ""
    return "The plugin fusedflow-special has rules for most of scipy.special, and for log densities of scipy.stats"


def _may_hold_floats(result: Any) -> bool:
    return (
        not isinstance(result, int | str | bytes | None) and getattr(result, "dtype", np.dtype("O")).kind not in "biu"
    )


def call_unlisted(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return on_numpy(function, args, kwargs, f"{unsupported(name)}. {plugin_advice(function)}".removesuffix(". "))


def on_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], refusal: str) -> Any:
    """Calls a NumPy function on copies of the tensors' values, or raises `TraceError(refusal)` if any is unknown.

    Writes to a copy are applied to its tensor, and a returned view of a copy is marked as a possible alias.
    """
    lent: list[tuple[Tensor, Array, Array]] = []

    def unwrapped(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        values = None if item._graph else known_values(item)
        if values is None:
            raise NeedsValuesError(located(refusal))
        if type(item) is WeakFloat:
            return float(values)
        if item._is_scalar:
            return values[()]
        lent.append((item, values, values.copy("K")))
        return lent[-1][2]

    def wrapped(item: Any) -> Any:
        if not isinstance(item, np.ndarray | np.generic) or item.dtype.kind not in "biufc":
            return item
        for tensor, _, copy in lent:
            if item is copy:
                return tensor
            if np.may_share_memory(item, copy):
                return possible_view_of(tensor._read(), as_tensor(item))
        return item if current_trace() or item is kwargs.get("out") else as_tensor(item)

    plain_args, plain_kwargs = map_leaves(unwrapped, (args, kwargs))
    with numpy_errors():
        result = function(*plain_args, **plain_kwargs)
    if any(copy.shape != values.shape for _, values, copy in lent):
        raise TraceError(located("a tensor's shape cannot be changed in place. Use np.reshape or np.resize"))
    written = [(tensor, copy) for tensor, values, copy in lent if copy.tobytes() != values.tobytes()]
    if written or function in _WRITERS or any(map(_may_hold_floats, leaves_of(result))):
        for item in leaves_of((args, kwargs)):
            if isinstance(item, Tensor):
                check_no_derivative(item, f"{getattr(function, '__name__', 'this')}, which NumPy runs by itself,")
    for tensor, copy in written:
        tensor._write(as_tensor(copy))
    return map_leaves(wrapped, result)
