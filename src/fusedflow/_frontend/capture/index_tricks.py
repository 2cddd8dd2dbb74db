"""NumPy's objects that make arrays when they are indexed, such as `np.r_` and `np.mgrid`."""

import functools
import operator
from typing import Any

import numpy as np

from fusedflow._frontend.capture.arrays import call_numpy
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.values import is_constant, natively


@handles(*(type(maker).__getitem__ for maker in (np.r_, np.mgrid, np.s_)))
def _index_trick(capture: Capture, method: Any, maker: Any, index: Any) -> Any:
    capture.prologue.guard_identity(capture.heap.symbol(maker))
    if maker is np.s_:
        return index
    parts = index if type(index) is tuple else (index,)
    has_data = any(type(part) is not slice and not is_constant(part) for part in parts)
    if (maker is np.r_ or maker is np.c_) and has_data and not any(capture.type_of(part) is str for part in parts):
        parts = tuple(_index_trick(capture, method, np.r_, x) if type(x) is slice else x for x in parts)
        return _joined(capture, parts, is_by_columns=maker is np.c_)
    return call_numpy(capture, functools.partial(method, maker), None, (capture.plain(index),), {})


def _joined(capture: Capture, parts: tuple[Any, ...], is_by_columns: bool) -> Any:
    def sample(part: Any) -> Any:
        """Python's numbers are weak here, unlike in `np.concatenate`."""
        kind = capture.type_of(part)
        return kind() if kind in (bool, int, float, complex) else capture.call(np.asarray, part).dtype

    def piece(part: Any) -> Any:
        array = capture.call(np.asarray, part, dtype)
        missing = 1 + is_by_columns - array.ndim
        return capture.call(operator.getitem, array, (..., *[None] * missing)) if missing > 0 else array

    dtype = natively(np.result_type, *map(sample, parts))
    return capture.call(np.concatenate, tuple(map(piece, parts)), -is_by_columns)
