"""Private copies of the arrays that a function closes over. All traces that use one unchanged array share a copy."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from fusedflow._ir.spec import Array, DType

_copies: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


def private_copy(array: Array, dtype: DType) -> Array:
    """Nobody may write to it."""
    key = (array.__array_interface__["data"], array.shape, array.strides, array.dtype, dtype)
    bits = np.dtype(f"u{array.itemsize}" if array.itemsize <= 8 else (np.void, array.itemsize))
    known = _copies.get(key)
    if known is None or array.dtype != dtype or not np.array_equal(known.view(bits), array.view(bits)):
        known = _copies[key] = np.array(array, dtype)
    return known
