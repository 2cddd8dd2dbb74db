"""Array creation functions. They return tensors, so traced values can be assigned into their results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.arranging import diag, linspace, meshgrid, tile
from fusedflow._frontend.numpy.common import as_dtype, as_shape, broadcasted, converted, implements
from fusedflow._frontend.numpy.fallback import on_numpy
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, identity_copy, possible_view_of, snapshot
from fusedflow._ir.structural import ROW_MAJOR
from fusedflow.errors import InvalidArgumentError


def new_layout(order: str | None, model: Tensor | None = None) -> Contiguity:
    if order == "C" or (order != "F" and (model is None or model._layout)):
        return Contiguity.DENSE
    return Contiguity.UNKNOWN


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    with numpy_errors():
        shape = as_shape(shape)
    fill = (
        as_tensor(fill_value)
        if dtype is None
        else converted(fill_value if type(fill_value) is int else as_tensor(fill_value), as_dtype(dtype))
    )
    return snapshot(broadcasted(fill, shape), new_layout(order))


def zeros(shape: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return full(shape, 0, as_dtype(dtype), order)


def ones(shape: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return full(shape, 1, as_dtype(dtype), order)


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    a = as_tensor(a)
    filled = full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    return snapshot(filled, new_layout(order, a))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full_like(a, 0, dtype, order, shape=shape)


@implements(np.ones_like)
def ones_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
    return full_like(a, 1, dtype, order, shape=shape)


@implements(np.copy)
def _copy(a: Any, order: str = "K") -> Tensor:
    layout = new_layout(order, a := as_tensor(a))
    is_reordered = layout is Contiguity.DENSE and a._layout is Contiguity.UNKNOWN
    return snapshot(apply(ROW_MAJOR, a) if is_reordered else identity_copy(a), layout)


def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0) -> Tensor:
    tensor = as_tensor(object) if dtype is None else converted(object, as_dtype(dtype))
    is_cast = dtype is not None and getattr(object, "dtype", dtype) != dtype
    if copy is False and (is_cast or isinstance(object, list | tuple)):
        raise InvalidArgumentError(located("this array cannot be made without a copy. Pass copy=None to allow one"))
    is_ordered = order in ("K", "A") or (tensor._layout is Contiguity.DENSE and (order == "C" or tensor.ndim < 2))
    if tensor is not object or tensor._is_scalar or copy:
        tensor = _copy(tensor, order)
    elif not is_ordered:
        tensor = possible_view_of(tensor, _copy(tensor, order))
    return tensor[(None,) * (ndmin - tensor.ndim)] if tensor.ndim < ndmin else tensor


def asarray(a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None) -> Tensor:
    return array(a, dtype, copy=copy, order=order or "K")


def _made_by_numpy(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        refusal = f"the size of {function.__name__} would depend on the data. Pass that number as a Python int"
        return array(on_numpy(function, args, kwargs, refusal))

    return create


#: NumPy cannot dispatch these when no argument is a Tensor, so capture and `fusedflow.numpy` substitute them by name.
CREATORS: dict[str, Callable[..., Any]] = {
    "array": array,
    "asarray": asarray,
    "asanyarray": asarray,
    "ascontiguousarray": lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1),
    "copy": _copy,
    "diag": diag,
    "meshgrid": meshgrid,
    "tile": tile,
    "empty": zeros,
    "empty_like": zeros_like,
    "full_like": full_like,
    "ones_like": ones_like,
    "zeros_like": zeros_like,
    **{function.__name__: _made_by_numpy(function) for function in (np.arange, np.eye, np.identity, np.tri)},
    "linspace": linspace,
    "full": full,
    "ones": ones,
    "zeros": zeros,
}
