"""Builds the table that maps NumPy's callables to their implementations here."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.numpy import (  # noqa: F401 (they fill FUNCTIONS)
    arranging,
    creation,
    einsum,
    fft,
    indexing,
    linalg,
    ordering,
    padding,
    products,
    reductions,
    scipy_linalg,
    searching,
    shaping,
    statistics,
    stencils,
    taking,
    ufunc_methods,
)
from fusedflow._frontend.numpy.common import FUNCTIONS
from fusedflow._frontend.numpy.elementwise import ufunc_of
from fusedflow._frontend.numpy.fallback import on_numpy
from fusedflow._frontend.numpy.selections import REDUCING_FUNCTIONS, Selection, has_selection, on_selections
from fusedflow._frontend.tracing.recording import recordable
from fusedflow._frontend.tracing.tensor import Tensor, known_values
from fusedflow._ir.op import Op
from fusedflow.errors import NotSupportedError

# Op types in a user's graph follow TensorFlow. These are the ones that are not just NumPy's name in CamelCase.
_OP_TYPES = {
    "subtract": "Sub", "multiply": "Mul", "divide": "RealDiv", "power": "Pow", "matmul": "MatMul", "negative": "Neg",
    "absolute": "Abs", "astype": "Cast", "getitem": "StridedSlice", "concatenate": "Concat",
}  # fmt: skip
_ELEMENTWISE = (
    "where clip astype round around real imag copy nan_to_num isclose sinc zeros_like ones_like full_like".split()
)
_PARTLY_COVERED = "at compress quantile percentile sliding_window_view fftfreq rfftfreq".split()
# These keywords are ignored, since tensors have no subclasses to preserve and only one kind of memory.
_IGNORED_KEYWORDS = ("subok", "like", "device")


def entry(name: str, function: Callable[..., Any], is_elementwise: bool = False) -> Callable[..., Any]:
    """Wraps `function` for users: it accepts NumPy's keywords and selections, and can be recorded in a graph."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            # With no deeper frame, the arguments did not match the signature, as with an unsupported keyword.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise NotSupportedError(located(f"{name}(){str(error).partition('()')[2]}")) from None

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {key: item for key, item in kwargs.items() if key not in _IGNORED_KEYWORDS}
        if (is_elementwise or name in REDUCING_FUNCTIONS) and has_selection(args, kwargs):
            return on_selections(name, is_elementwise, checked, args, kwargs)
        return checked(*args, **kwargs)

    return recordable(_OP_TYPES.get(name) or name.title().replace("_", ""))(call)


def _or_on_known_values(theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Lets the library itself make a call that has no ops, if the values are there."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except NotSupportedError:
            tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Tensor)]
            if any(x._graph or type(x) is Selection or known_values(x) is None for x in tensors):
                raise
        return on_numpy(theirs, args, kwargs, "")

    return call


def scipy_function(function: Any) -> Callable[..., Any] | None:
    """The implementation of one of SciPy's functions, if there is one."""
    is_linalg = str(getattr(function, "__module__", "")).startswith("scipy.linalg.")
    ours = scipy_linalg.FUNCTIONS.get(function.__name__) if is_linalg else None
    return ours and _or_on_known_values(function, entry(function.__name__, ours))


def numpy_functions(ops: Iterable[Op]) -> dict[Any, Callable[..., Any]]:
    functions = FUNCTIONS | {op.implements: ufunc_of(op) for op in ops if op.implements}
    table = {theirs: entry(theirs.__name__, ours, _is_elementwise(theirs)) for theirs, ours in functions.items()}
    return table | {f: _or_on_known_values(f, ours) for f, ours in table.items() if f.__name__ in _PARTLY_COVERED}


def _is_elementwise(function: Any) -> bool:
    return function.signature is None if isinstance(function, np.ufunc) else function.__name__ in _ELEMENTWISE
