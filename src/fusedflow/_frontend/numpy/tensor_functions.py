"""The array functions of the `ff` namespace. They always return Tensors, and accept `name=`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusedflow._base.devices import ANYWHERE, requested_device
from fusedflow._frontend.numpy.creation import CREATORS, array
from fusedflow._frontend.numpy.elementwise import astype
from fusedflow._frontend.numpy.table import entry
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.recording import recordable
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, identity_copy, snapshot
from fusedflow._ir.op import Op
from fusedflow._ir.structural import IDENTITY, STOP_GRADIENT


def constant(value: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Returns a Tensor that holds a copy of `value`.

    Args:
        value: an array, a tensor, a number, or nested lists of them.
        dtype: the dtype to convert to. By default it is inferred, as by `np.array`.
        name: the name of the op, in a graph.

    Example:
        >>> ff.constant([1, 2], np.float32) * 2
        Tensor([2., 4.], dtype=float32)
    """
    return _call("Const", _on_requested_device(array), value, dtype, name=name)


def identity(input: Any, name: str | None = None) -> Tensor:
    """Returns a snapshot of `input`. It costs nothing at run time, but in a graph it has a name and control inputs."""
    return _call("Identity", functools.partial(_passed_through, IDENTITY), input, name=name)


def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """Returns a snapshot of `input` that differentiation treats as a constant."""
    return _call("StopGradient", functools.partial(_passed_through, STOP_GRADIENT), input, name=name)


def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Converts `x` to `dtype`, as `x.astype(dtype)` does."""
    return _call("Cast", astype, x, dtype, name=name)


def _call(op_type: str, function: Callable[..., Any], *args: Any, name: str | None) -> Tensor:
    result: Tensor = recordable(op_type)(function)(*args, name=name)
    return result


def _on_requested_device(creator: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a creation function to put its result on the requested device.

    Creation runs no op that could be placed, so an identity op moves the result.
    """

    @functools.wraps(creator)
    def create(*args: Any, **kwargs: Any) -> Any:
        made = creator(*args, **kwargs)
        return identity_copy(made) if isinstance(made, Tensor) and requested_device() is not ANYWHERE else made

    return create


def _passed_through(op: Op, value: Any) -> Tensor:
    return snapshot(apply(op, as_tensor(value)))


def _reduction(numpy_function: Any) -> Callable[..., Tensor]:
    def reduce(input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None) -> Tensor:
        axis = tuple(axis) if isinstance(axis, list) else axis
        result: Tensor = NUMPY_FUNCTIONS[numpy_function](input_tensor, axis=axis, keepdims=keepdims, name=name)
        return result

    reduce.__name__ = reduce.__qualname__ = f"reduce_{numpy_function.__name__}"
    reduce.__module__, reduce.__doc__ = "fusedflow", f"`np.{numpy_function.__name__}` under TensorFlow's name."
    return reduce


reduce_sum, reduce_mean, reduce_max, reduce_min = map(_reduction, (np.sum, np.mean, np.max, np.min))


def _named(numpy_name: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
        return implementation(*args, name=name, **kwargs)

    function.__name__ = function.__qualname__ = numpy_name
    function.__module__, function.__doc__ = "fusedflow", f"`np.{numpy_name}` for Tensors."
    return function


def _looked_up(table: Mapping[Any, Callable[..., Any]], theirs: Any) -> Callable[..., Any]:
    """The implementation is found on each call, since a user's op may take it over."""
    return functools.wraps(table[theirs])(lambda *args, **kwargs: table[theirs](*args, **kwargs))


def under_numpy_names(table: Mapping[Any, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """Maps each of NumPy's names for a supported function, aliases included, to its implementation."""
    listed = {name: theirs for name, theirs in vars(np).items() if callable(theirs) and theirs in table}
    ours = {name: _looked_up(table, theirs) for name, theirs in listed.items()}
    ours |= {name: entry(name, _on_requested_device(creator)) for name, creator in CREATORS.items()}
    return {name: _named(name, function) for name, function in sorted(ours.items()) if name[0] != "_"}
