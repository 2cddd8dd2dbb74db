"""fusedflow turns NumPy programs into fused Numba kernels. Start with `ff.function`."""

import typing as _typing

from numpy import (
    bool,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

from fusedflow import errors, numpy, ops, registry
from fusedflow.config import options
from fusedflow.counters import stats
from fusedflow.functions.function import function
from fusedflow.numpy._table import numpy_functions as _numpy_functions
from fusedflow.numpy._tensor_functions import cast, constant, identity, reduce_max, reduce_mean, reduce_min, reduce_sum
from fusedflow.numpy._tensor_functions import under_numpy_names as _under_numpy_names
from fusedflow.tracing.dispatch import NUMPY_FUNCTIONS as _NUMPY_FUNCTIONS
from fusedflow.tracing.tensor import Tensor

__version__ = "0.1.0"

registry.load(ops)
_NUMPY_FUNCTIONS.update(_numpy_functions(registry.OPS.values()))
_ARRAY_FUNCTIONS = _under_numpy_names(_NUMPY_FUNCTIONS)

__all__ = [
    "Tensor",
    "bool",
    "cast",
    "complex64",
    "complex128",
    "constant",
    "errors",
    "float16",
    "float32",
    "float64",
    "function",
    "identity",
    "int8",
    "int16",
    "int32",
    "int64",
    "numpy",
    "options",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "stats",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
__all__ += list(_ARRAY_FUNCTIONS)
globals().update(_ARRAY_FUNCTIONS)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...
