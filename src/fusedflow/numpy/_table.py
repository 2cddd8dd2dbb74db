"""The table from NumPy's callables to ours."""

from collections.abc import Callable, Iterable
from typing import Any

from fusedflow.ir.op import Op
from fusedflow.numpy import _creation, _indexing, _linalg, _reductions, _shaping  # noqa: F401 (they fill FUNCTIONS)
from fusedflow.numpy._common import FUNCTIONS
from fusedflow.numpy._elementwise import ufunc_of


def numpy_functions(ops: Iterable[Op]) -> dict[Any, Callable[..., Any]]:
    return FUNCTIONS | {op.implements: ufunc_of(op) for op in ops if op.implements}
