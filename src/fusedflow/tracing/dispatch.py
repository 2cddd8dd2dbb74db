"""The table from NumPy's callables to ours, through which Tensor's methods and operators go."""

from collections.abc import Callable
from typing import Any

#: Filled by `fusedflow/__init__`, because the functions in it are written over Tensor.
NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
#: The key of what handles a function that is not in the table: `(function, its name, args, kwargs)`.
ANY_OTHER = "any other"
