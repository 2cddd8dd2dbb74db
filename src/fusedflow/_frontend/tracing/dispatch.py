"""What Tensors reach in the layers above them. `fusedflow/__init__` fills it in."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

#: From NumPy's callables to ours. Tensor's methods and operators go through it.
NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
#: The key of what handles a function that is not in the table: `(function, its name, args, kwargs)`.
ANY_OTHER = "any other"

#: `run(op, contents, attrs)` runs an op at once on any device, and `borrow(array)` wraps another library's GPU array.
ELSEWHERE = SimpleNamespace()
