"""The memory order that NumPy would give a ragged array, found by repeating each call on small models."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._frontend.capture.core import Capture, Recipe
from fusedflow._frontend.capture.numbers import is_scalar
from fusedflow._frontend.capture.ragged import Ragged
from fusedflow._frontend.capture.shadows import memory_order, shadow_of
from fusedflow._frontend.capture.values import Computed, Number, is_tensor
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._ir.spec import Array, DType

# A mask of this length both keeps and drops two elements. An axis of one would have no place in the order.
_LENGTH = 4


def _model(lengths: Sequence[Any], dtype: DType, layout: Array | None) -> Array:
    shape = [1 if isinstance(length, int) and length == 1 else _LENGTH for length in lengths]
    if layout is None:
        model = np.ones(shape, dtype)
    else:
        stored = [size if stride else 1 for size, stride in zip(shape, layout.strides, strict=True)]
        model = np.ones_like(layout, dtype, shape=stored)
    if dtype.kind == "b" and model.ndim == 1:
        model[_LENGTH // 2 :] = False
    return np.broadcast_to(model, shape)


def _modeller(capture: Capture, value: Any) -> Callable[[], Any]:
    """Gives a value's model later. It must not hold a ragged array, which would then be computed before each write."""
    if type(value) is Ragged:
        lengths, dtype, shadow = value.lengths, value.dtype, value.shadow
        return lambda: _model(lengths, dtype, shadow())
    if is_tensor(value):
        return lambda: _model(value._spec.shape, value.dtype, shadow_of(capture, value))[()]
    if type(value) is slice:
        return lambda: slice(None)
    return lambda: value.types[0](1) if type(value) is Computed else value.value if type(value) is Number else value


def made_by(capture: Capture, result: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the result of a call of NumPy. If it is a new ragged array, it has learnt how to find its layout."""
    if type(result) is not Ragged or result.ndim < 2 or any(result is leaf for leaf in leaves_of(args)):
        return result
    if function is operator.getitem:
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        args = args[0], tuple(0 if is_scalar(part) else part for part in parts)
    makers, ndim = map_leaves(functools.partial(_modeller, capture), (args, kwargs)), result.ndim

    @functools.cache
    def shadow() -> Array | None:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # Models do not fit every call.
            models, options = map_leaves(operator.call, makers)
            return found if (found := function(*models, **options)).ndim == ndim and found.size else None
        return None

    result.shadow = shadow
    return result


def order_of_axes(array: Ragged) -> tuple[int, ...] | None:
    """Its axes from the outermost to the innermost, or None for C order."""
    shadow = array.shadow()
    return None if shadow is None or shadow.copy("K").flags.c_contiguous else memory_order(shadow)


def shared_base(capture: Capture, array: Ragged) -> Tensor:
    """Its base, for a view or for Python. If the base is its own, Python gets only the part in use."""
    base = array.materialize()
    if not array.is_view and id(base) not in capture.owners:
        capture.owners[id(base)] = array
        if order_of_axes(array):
            base._layout = Contiguity.UNKNOWN
            remake = functools.partial(np.zeros_like, array.shadow(), shape=base.shape)
            capture.recipes[id(base)] = base, Recipe(remake, (), {}, None, is_view=False)
    return base
