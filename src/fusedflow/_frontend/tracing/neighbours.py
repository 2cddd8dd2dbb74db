"""Calls that mix Tensors with other libraries' arrays, which are left to those libraries (NEP 13 and NEP 18)."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.locations import is_ours
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow.errors import FusedFlowError

# These decline arrays that they do not know, as we do, so one side has to give way.
_NEED_NUMPY = frozenset(["dask", "pandas", "xarray"])


def foreign_packages(operands: Iterable[Any], protocol: str = "__array_ufunc__") -> set[str]:
    """The packages of the operands that override NumPy's functions. A GPU array counts as one of ours."""
    plain = getattr(np.ndarray, protocol)
    return {
        type(x).__module__.partition(".")[0]
        for x in operands
        if getattr(type(x), protocol, plain) is not plain and not is_ours(type(x)) and not gpus.is_gpu_array(x)
    }


def left_to(packages: set[str], theirs: Callable[..., Any], ours: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `theirs` on the tensors' values. If those are unknown, or their derivative would be lost, calls `ours`."""
    if not packages <= _NEED_NUMPY:
        return NotImplemented
    if any(is_ours(type(x)) for x in leaves_of(kwargs.get("out"))):
        return ours(*args, **kwargs)
    try:
        plain, named = map_leaves(lambda x: np.asarray(x) if is_ours(type(x)) else x, (args, kwargs))
    except FusedFlowError:
        return ours(*args, **kwargs)
    return theirs(*plain, **named)
