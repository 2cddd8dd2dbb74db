"""NumPy functions that have no op. They can run only where the values are known: eagerly, or on constants."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow.errors import TraceError
from fusedflow.ir.spec import Array
from fusedflow.locations import located, numpy_errors
from fusedflow.structure import map_leaves
from fusedflow.tracing.tensor import Tensor, as_tensor, known_values, perhaps_view_of
from fusedflow.tracing.trace import current_trace
from fusedflow.tracing.weak import WeakFloat


def unsupported(what: str) -> str:
    return f"{what} is not supported on traced arrays. Do that part outside the function"


def any_other(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return on_numpy(function, args, kwargs, unsupported(name))


def on_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], refusal: str) -> Any:
    """NumPy works on copies. What it writes to them is written back, and a view of one stays tied to its tensor."""
    lent: list[tuple[Tensor, Array, Array]] = []

    def unwrapped(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        values = None if item._graph else known_values(item)
        if values is None:
            raise TraceError(located(refusal))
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
                return perhaps_view_of(tensor._read(), as_tensor(item))
        return item if current_trace() or item is kwargs.get("out") else as_tensor(item)

    plain_args, plain_kwargs = map_leaves(unwrapped, (args, kwargs))
    with numpy_errors():
        result = function(*plain_args, **plain_kwargs)
    for tensor, values, copy in lent:
        if copy.tobytes() != values.tobytes():
            tensor._write(as_tensor(copy))
    return map_leaves(wrapped, result)
