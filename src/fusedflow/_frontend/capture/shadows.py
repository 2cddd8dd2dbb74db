"""The memory order and byte order that NumPy would give an array, found by making it again from zeros.

A kernel is free to lay out its results, but Python can tell: `ravel` gives a view of one layout and a copy of another.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.sizes import example
from fusedflow._base.structure import leaves_of
from fusedflow._base.walks import postorder
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.values import UnsupportedError, is_tensor, map_operands, unsupported
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.spec import Array, Shape

# Fusion may be what makes a larger intermediate possible at all.
_LARGEST = 1 << 25


def _is_plain(capture: Capture, array: Tensor) -> bool:
    """Whether it is certainly in C order, and in this machine's byte order."""
    return not capture.inputs.has_swapped and (array.ndim < 2 or array._layout is Contiguity.DENSE)


def _placeholder(array: Tensor) -> Any:
    if type(array) is WeakFloat:
        return 0.0
    return array.dtype.type(0) if array._is_scalar else np.zeros([*map(example, array._spec.shape)], array.dtype)


def shadow_of(capture: Capture, array: Tensor) -> Array | None:
    """An array that is laid out as NumPy would have `array`, or None if that cannot be found out."""
    if _is_plain(capture, array):
        return None

    def sources(tensor: Tensor) -> list[Tensor]:
        if id(tensor) not in capture.recipes or _is_plain(capture, tensor):
            return []
        recipe = capture.recipes[id(tensor)][1]
        return list(filter(is_tensor, leaves_of((recipe.args, recipe.kwargs))))

    tensors = {id(array): array}

    def source_ids(key: int) -> list[int]:
        tensors.update(found := {id(source): source for source in sources(tensors[key])})
        return list(found)

    shadows: dict[int, Any] = {}
    try:
        for key in postorder([id(array)], source_ids):
            if (tensor := tensors[key])._spec.size > _LARGEST and not capture.heap.is_external(tensor):
                return None
            shadows[key] = _made_again(capture, tensor, shadows)
        return np.asarray(shadows[id(array)])
    except UnsupportedError:
        raise
    except Exception:  # Zeros are not valid operands of everything.
        return None


def _made_again(capture: Capture, tensor: Tensor, shadows: dict[int, Any]) -> Any:
    if capture.heap.is_external(tensor) and isinstance(
        real := capture.prologue[capture.heap.symbol(tensor)], np.ndarray
    ):
        return np.lib.stride_tricks.as_strided(real, writeable=False)
    if id(tensor) not in capture.recipes or _is_plain(capture, tensor):
        return _placeholder(tensor)
    function, args, kwargs, place, _ = capture.recipes[id(tensor)][1]
    args, kwargs = map_operands(lambda x: shadows[id(x)] if id(x) in shadows else _placeholder(x), (args, kwargs))
    result = function(*args, **kwargs)
    return result if place is None else result[place]


def gives_scalar(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether NumPy's own function gives a scalar, rather than a 0-d array, for operands like these tiny ones."""
    args, kwargs = map_operands(_placeholder, (args, kwargs))
    return not isinstance(function(*args, **kwargs), np.ndarray)


def memory_order(array: Array) -> tuple[int, ...]:
    """Its axes from the outermost to the innermost."""
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def in_common_order(shape: Shape, insists: bool, first: Array, *others: Array) -> Array:
    """Zeros in the memory order of all these arrays. If they differ, it refuses if it `insists`, or gives C order."""
    zeros: Callable[..., Array] = functools.partial(np.zeros_like, shape=[*map(example, shape)])
    if all(zeros(other).strides == zeros(first).strides for other in others):
        return zeros(first)
    return unsupported("the data decides the memory order of an array") if insists else zeros(first, order="C")


def laid_out(array: Array, axes: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The array with `axes` in memory from the outermost to the innermost. It is copied only if they are not."""
    if array.transpose(axes).flags.c_contiguous and array.dtype == dtype:
        return array
    model = np.empty([min(array.shape[axis], 2) for axis in axes]).transpose(np.argsort(axes))
    result = np.empty_like(model, dtype, shape=array.shape)
    result[...] = array
    return result
