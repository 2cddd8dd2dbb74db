"""Converting a user's value to a dtype that was declared beforehand."""

from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.tracing.tensor import as_plain_array
from fusedflow._ir.spec import Array, DType
from fusedflow.errors import InvalidArgumentError


def convert_losslessly(value: Any, dtype: DType, destination: str) -> Array:
    """Converts `value` to an array of `dtype`. Floats may be rounded, and any other change of value is an error."""
    array = as_plain_array(value)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biufc":
        raise InvalidArgumentError(
            located(f"{destination} holds {dtype}, and cannot take values of dtype {array.dtype}")
        )
    with np.errstate(all="ignore"):
        converted: Array = (array if dtype.kind == "c" else array.real).astype(dtype)
        if np.can_cast(array.dtype, dtype):
            return converted
        kept = np.isfinite(converted) == np.isfinite(array) if dtype.kind in "fc" else converted == array
        lost = ~kept | (array.imag != 0 if dtype.kind == "f" else False)
    if lost.any():
        raise InvalidArgumentError(located(f"{destination} holds {dtype}, and cannot take {array[lost].flat[0]}"))
    return converted
