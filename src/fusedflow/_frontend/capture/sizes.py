"""What a program does with symbolic sizes. Arithmetic and NumPy's functions keep them so, and all else pins them."""

import operator
from typing import Any

import numpy as np

from fusedflow._base.sizes import Size, pinned
from fusedflow._frontend.capture.arrays import array_operation
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import intercepts
from fusedflow._frontend.capture.numbers import as_computed
from fusedflow._frontend.capture.values import Computed, natively
from fusedflow._frontend.tracing.tensor import Traced

_OPERATORS = {id(getattr(operator, name)) for name in "add sub mul truediv floordiv mod neg lt le gt ge eq ne".split()}
_CREATORS = {id(getattr(np, name)) for name in "zeros ones empty full".split()}


@intercepts(Size)
def _with_sizes(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    kinds, is_operator = set(map(type, args)), id(function) in _OPERATORS
    if kinds <= {Size, int, float} and (is_operator or function is min or function is max) and not kwargs:
        return natively(function, *args)
    if Computed in kinds and (is_operator or function is min or function is max):
        return capture.call(function, *(as_computed(capture, x) if type(x) is Size else x for x in args), **kwargs)
    if kinds == {Size, Traced} and is_operator:
        return array_operation(capture, function, *args)
    if Traced in kinds or capture.is_interpreted(function) or id(function) in _CREATORS or function is range:
        return NotImplemented
    return capture.call(pinned(function), *map(pinned, args), **kwargs)
