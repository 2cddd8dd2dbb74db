"""Helpers for the NumPy functions: registration, type promotion, broadcasting, axes and `out=`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.sizes import Size, example
from fusedflow._frontend.numpy.fallback import on_numpy
from fusedflow._frontend.ops.elementwise import CAST
from fusedflow._frontend.ops.indexing import REQUIRE, UPDATE, read_at
from fusedflow._frontend.ops.shaping import RESHAPE
from fusedflow._frontend.tracing.cells import Contiguity, Path
from fusedflow._frontend.tracing.tensor import Patch, Tensor, apply, as_tensor, view_of
from fusedflow._frontend.tracing.weak import WeakFloat, WeakInt
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import DType, Shape, broadcast_shapes, supported_dtype
from fusedflow._ir.structural import BROADCAST
from fusedflow.errors import DTypeError, ShapeError

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}

_PLAIN_DESTINATION = (
    "a traced value cannot be written into a plain NumPy array. "
    "Use the returned value instead, or make the destination with ff.zeros"
)


def implements(*numpy_functions: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def weak_type(value: Any) -> type | None:
    """Returns `int`, `float` or `complex` for a weakly typed Python number, and None for anything else."""
    kind = float if type(value) is WeakFloat else int if type(value) is WeakInt else type(example(value))
    return kind if kind in (int, float, complex) else None


def as_operand(value: Any) -> Any:
    return value if weak_type(value) else as_tensor(value)


def as_dtype(dtype: Any) -> DType:
    with numpy_errors():
        return supported_dtype(np.dtype(dtype))


def result_dtype(operands: Sequence[Any]) -> DType:
    return np.result_type(*(kind() if (kind := weak_type(item)) else item.dtype for item in operands))


def converted(value: Any, dtype: DType) -> Tensor:
    tensor = as_tensor(value, dtype)
    if type(value) is WeakInt and dtype.kind in "iu" and dtype != tensor.dtype:
        fits = tensor == tensor.astype(dtype)
        tensor = with_check(tensor, fits, OverflowError, f"a Python integer is out of bounds for {dtype}")
    return tensor if tensor.dtype == dtype else apply(CAST, tensor, dtype=dtype)


def check_cast(source: DType, target: DType, casting: Any) -> None:
    with numpy_errors():
        if not np.can_cast(source, target, casting):
            raise DTypeError(located(f"cannot cast {source} to {target} under the rule {casting!r}"))


def common_shape(shapes: Sequence[Shape]) -> Shape:
    distinct = set(shapes) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    try:
        return broadcast_shapes(shapes)
    except ValueError:
        raise ShapeError(located(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")) from None


def broadcasted(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if x.ndim > len(shape) or any(
        have not in (1, want) for have, want in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ShapeError(located(f"shape {x.shape} does not broadcast to {shape}"))
    result = apply(BROADCAST, x, shape=shape)
    result._layout = min(x._layout, Contiguity.ORDERED)
    return result


def broadcast_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = common_shape([tensor.shape for tensor in tensors])
    return [broadcasted(tensor, shape) for tensor in tensors]


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Reshapes into a new tensor, whereas `np.reshape` returns a view."""
    return apply(RESHAPE, x, shape=shape)


def path_step(op: Op, **attrs: Any) -> tuple[Op, tuple[tuple[str, Any], ...]]:
    """Makes one element of a `Path`."""
    return op, tuple(attrs.items())


def path_view(parent: Tensor, path: Path, layout: Contiguity, is_writable: bool = True) -> Tensor:
    """Returns the view of `parent` through the ops in `path`."""

    def write(_parent: Tensor, patch: Patch) -> Patch:
        return patch._replace(op=patch.op or UPDATE, path=path + patch.path) if path else patch

    def read(x: Tensor) -> Tensor:
        return read_at(x, path, ()) if path else reshaped(x, x.shape)

    return view_of(parent, read, write if is_writable else None, layout)


def with_check(x: Tensor, holds: Any, error: type[Exception], message: str) -> Tensor:
    """Returns `x`, with a run-time check that raises `error` if any element of `holds` is false.

    The check runs when the returned tensor is computed.
    """
    return apply(REQUIRE, x, broadcasted(as_tensor(holds), x.shape), failure=Failure(error, message))


def as_axes(axis: Any, ndim: int) -> Shape:
    with numpy_errors():
        return normalize_axis_tuple(operator.index(axis) if isinstance(axis, Tensor) and not axis.ndim else axis, ndim)


def dummy_array(shape: Shape) -> Any:
    """An array of `shape` that takes no memory, on which NumPy can validate an index or a new shape."""
    return np.broadcast_to(np.False_, shape)


def as_shape(shape: Any) -> Shape:
    """Checks a shape as NumPy does, and leaves its sizes symbolic."""
    sizes = shape if type(shape) in (tuple, list) else (shape,)
    if Size in map(type, sizes) and all(type(example(size)) is int and size >= 0 for size in sizes):
        return tuple(sizes)
    return dummy_array(shape).shape  # type: ignore[no-any-return]


def rearranged(function: Callable[..., Any], shape: Shape) -> Shape:
    """The shape that a function of NumPy's gives, which only moves axes, or adds or drops those of length 1."""
    found = function(dummy_array(tuple(1 if size == 1 else 2 + axis for axis, size in enumerate(shape)))).shape
    return tuple(1 if code == 1 else shape[code - 2] for code in found)


def write_out(result: Any, out: Any, casting: str = "same_kind") -> Any:
    """Implements `out=`: writes `result` to `out` and returns `out`, or returns `result` if `out` is None."""
    if out is None:
        return result
    if not isinstance(out, Tensor | np.ndarray):
        raise DTypeError(located(f"out= must be an array, not {type(out).__name__}"))
    check_cast(result.dtype, out.dtype, casting)
    if isinstance(out, Tensor):
        out._write(broadcasted(converted(result, out.dtype), out.shape))
    else:
        on_numpy(np.copyto, (out, broadcasted(result, out.shape)), {"casting": "unsafe"}, _PLAIN_DESTINATION)
    return out
