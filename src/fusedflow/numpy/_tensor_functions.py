"""The array functions of the `ff` namespace. They give Tensors whatever they are given, and accept `name=`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusedflow.ir.structural import IDENTITY
from fusedflow.numpy._creation import CREATORS, array
from fusedflow.numpy._elementwise import astype
from fusedflow.tracing.tensor import Tensor, apply, as_tensor, snapshot


def constant(value: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """A Tensor holding a snapshot of `value`. Dtypes default as in `np.array`."""
    return array(value, dtype)


def identity(input: Any, name: str | None = None) -> Tensor:
    """A snapshot of `input`. The optimizer removes it, so it costs nothing in a compiled function."""
    return snapshot(apply(IDENTITY, as_tensor(input)))


def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """`x` converted to `dtype`, as by `x.astype(dtype)`."""
    return astype(x, dtype)


def _reduction(numpy_function: Any) -> Callable[..., Tensor]:
    def reduce(input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Tensor:
        axis = tuple(axis) if isinstance(axis, list) else axis
        result: Tensor = numpy_function(as_tensor(input_tensor), axis=axis, keepdims=keepdims)
        return result

    reduce.__name__ = reduce.__qualname__ = f"reduce_{numpy_function.__name__}"
    reduce.__module__, reduce.__doc__ = "fusedflow", f"`np.{numpy_function.__name__}` under TensorFlow's name."
    return reduce


reduce_sum, reduce_mean, reduce_max, reduce_min = map(_reduction, (np.sum, np.mean, np.max, np.min))


def _named(numpy_name: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
        return implementation(*args, **kwargs)

    function.__name__ = function.__qualname__ = numpy_name
    function.__module__, function.__doc__ = "fusedflow", f"`np.{numpy_name}` for Tensors."
    return function


def under_numpy_names(table: Mapping[Any, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """Each supported function, under each name that NumPy has for it."""
    ours = {name: table[theirs] for name, theirs in vars(np).items() if callable(theirs) and theirs in table}
    return {name: _named(name, function) for name, function in sorted((ours | CREATORS).items()) if name[0] != "_"}
