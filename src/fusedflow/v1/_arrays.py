"""Ops that make tensors, or move their elements."""

import itertools
import math
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import with_check
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow.errors import InvalidArgumentError, ShapeError
from fusedflow.v1._graph import alike, as_sizes, in_graph, is_size, op, size_vector, tensor
from fusedflow.v1._shapes import merged

__all__ = """cast concat constant convert_to_tensor expand_dims eye fill gather gather_nd identity linspace one_hot ones
ones_like pad placeholder placeholder_with_default range rank reshape reverse shape size slice split squeeze stack
stop_gradient tile to_double to_float to_int32 to_int64 transpose unstack where zeros zeros_like""".split()  # noqa: PLE0605

_slice, _range = slice, range


@in_graph
def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Any:
    return ff.placeholder(dtype, (shape,) if isinstance(shape, int) else as_sizes(shape), name)


@in_graph
def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Any:
    result = identity(input, name="PlaceholderWithDefault" if name is None else name)
    merged(result.shape, shape)
    result._declare(merged(None, shape))
    return result


@op("Const", "shape")
def constant(value: Any, dtype: Any = None, shape: Any = None, name: Any = "Const", verify_shape: bool = False) -> Any:
    """With a `shape`, the last value is repeated to fill it."""
    x = tensor(value, dtype)
    if shape is None or x.shape == shape:
        return x
    if verify_shape or x.size > np.prod(shape):
        raise ShapeError(located(f"a constant of shape {shape} cannot be made from a value of shape {x.shape}"))
    return ff.constant(np.pad(x.numpy().ravel(), (0, int(np.prod(shape)) - x.size), "edge").reshape(shape))


@in_graph
def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None, preferred_dtype: Any = None) -> Any:
    if isinstance(value, ff.Tensor) and dtype in (None, value.dtype) and not isinstance(value, ff.Variable):
        return value
    return constant(value, dtype or (None if hasattr(value, "dtype") else preferred_dtype), name=name)


identity = op("Identity")(lambda input, name=None: ff.identity(tensor(input)))
stop_gradient = op("StopGradient")(lambda input, name=None: ff.stop_gradient(tensor(input)))
cast = op("Cast")(lambda x, dtype, name=None: ff.cast(x, dtype))
to_float = op("ToFloat")(lambda x, name=None: ff.cast(x, np.float32))
to_double = op("ToDouble")(lambda x, name=None: ff.cast(x, np.float64))
to_int32 = op("ToInt32")(lambda x, name=None: ff.cast(x, np.int32))
to_int64 = op("ToInt64")(lambda x, name=None: ff.cast(x, np.int64))

zeros = op("zeros", "shape")(lambda shape, dtype=np.float32, name=None: ff.zeros(shape, dtype))
ones = op("ones", "shape")(lambda shape, dtype=np.float32, name=None: ff.ones(shape, dtype))
fill = op("Fill", "dims")(lambda dims, value, name=None: np.broadcast_to(tensor(value), dims))
zeros_like = op("zeros_like")(
    lambda tensor, dtype=None, name=None, optimize=True: np.zeros_like(alike(tensor)[0], dtype)
)
ones_like = op("ones_like")(lambda tensor, dtype=None, name=None, optimize=True: np.ones_like(alike(tensor)[0], dtype))


@op("eye", "num_rows num_columns batch_shape")
def eye(
    num_rows: Any, num_columns: Any = None, batch_shape: Any = None, dtype: Any = np.float32, name: Any = None
) -> Any:
    matrix = ff.eye(num_rows, num_columns, dtype=dtype)
    return np.broadcast_to(matrix, (*(batch_shape or ()), *matrix.shape))


@op("range", "start limit delta")
def range(start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: Any = "range") -> Any:
    start, limit = (0, start) if limit is None else (start, limit)
    return tensor(np.arange(start, limit, delta), dtype or tensor([start, limit, delta]).dtype)


@op("LinSpace", "num")
def linspace(start: Any, stop: Any, num: Any, name: Any = None) -> Any:
    start, stop = alike(start, stop)
    return start + (stop - start) * tensor(np.linspace(0, 1, num), start.dtype)


@in_graph
def shape(input: Any, name: str | None = None, out_type: Any = np.int32) -> Any:
    """Indexing the result gives sizes that other ops can take as shapes. A size that is known is a Python int."""
    if getattr(input, "shape", ()) is None and not current_trace():
        raise ShapeError(located(f"the number of axes of {input.name!r} is unknown. Declare it with set_shape"))
    return size_vector(ff.shape(input), out_type, name)


@in_graph
def size(input: Any, name: Any = "Size", out_type: Any = np.int32) -> Any:
    if getattr(input, "shape", ()) is None:
        return op("Size")(lambda x, name=None: tensor(x.size, out_type))(input, name=name)
    return op("Size")(lambda sizes, name=None: tensor(math.prod(sizes), out_type))(ff.shape(input), name=name)


rank = op("Rank")(lambda input, name=None: tensor(tensor(input).ndim))
reshape = op("Reshape", "shape")(lambda tensor, shape, name=None: alike(tensor)[0].reshape(shape))
transpose = op("transpose", "perm")(lambda a, perm=None, name=None: np.transpose(tensor(a), perm))
reverse = op("ReverseV2", "axis")(lambda tensor, axis, name=None: np.flip(alike(tensor)[0], axis))
tile = op("Tile", "multiples")(lambda input, multiples, name=None: np.tile(tensor(input), multiples))


@op("ExpandDims", "axis dim")
def expand_dims(input: Any, axis: Any = None, name: Any = None, dim: Any = None) -> Any:
    return np.expand_dims(tensor(input), dim if axis is None else axis)


@op("Squeeze", "axis squeeze_dims")
def squeeze(input: Any, axis: Any = None, name: Any = None, squeeze_dims: Any = None) -> Any:
    axes = squeeze_dims if axis is None else axis
    return np.squeeze(tensor(input), None if axes == () else axes)


@op("Pad", "paddings")
def pad(tensor: Any, paddings: Any, mode: str = "CONSTANT", name: Any = None, constant_values: Any = 0) -> Any:
    extra = {"constant_values": constant_values} if mode.lower() == "constant" else {}
    return np.pad(alike(tensor)[0], paddings, mode.lower(), **extra)  # type: ignore[call-overload]


@op("Slice", "begin size")
def slice(input_: Any, begin: Any, size: Any, name: Any = None) -> Any:
    x = tensor(input_)
    ends = [length if count == -1 else start + count for start, count, length in zip(begin, size, x.shape, strict=True)]
    if not all(0 <= start <= end <= length for start, end, length in zip(begin, ends, x.shape, strict=True)):
        raise ShapeError(located(f"a slice of size {size} from {begin} does not fit the shape {x.shape}"))
    return x[tuple(map(_slice, begin, ends))]


@op("split", "num_or_size_splits axis")
def split(value: Any, num_or_size_splits: Any, axis: Any = 0, num: Any = None, name: Any = "split") -> Any:
    """A list gives the sizes of the pieces, of which one may be -1. NumPy's `split` takes the places to cut."""
    x = tensor(value)
    if isinstance(num_or_size_splits, int):
        return list(np.split(x, num_or_size_splits, axis))
    rest = x.shape[axis] - sum(max(size, 0) for size in num_or_size_splits)
    sizes = [rest if size == -1 else size for size in num_or_size_splits]
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ShapeError(located(f"pieces of sizes {num_or_size_splits} do not make up an axis of {x.shape[axis]}"))
    return list(np.split(x, list(itertools.accumulate(sizes[:-1])), axis))


_concat = op("concat", "axis")(lambda values, axis, name=None: np.concatenate(alike(*values), axis))
_stack = op("stack", "axis")(lambda values, axis, name=None: np.stack(alike(*values), axis))


@op("unstack", "axis")
def unstack(value: Any, num: Any = None, axis: Any = 0, name: Any = "unstack") -> Any:
    parts = list(np.moveaxis(tensor(value), axis, 0))
    if num not in (None, len(parts)):
        raise ShapeError(located(f"an axis of {len(parts)} does not give {num} tensors"))
    return parts


@in_graph
def concat(values: Any, axis: Any, name: Any = "concat") -> Any:
    parts = [part if isinstance(part, list | tuple) else getattr(part, "_sizes", None) for part in values]
    if all(part is not None and all(map(is_size, part)) for part in parts):
        return size_vector([size for part in parts for size in part or ()], name=name)
    return _concat(values, axis, name=name)


@in_graph
def stack(values: Any, axis: Any = 0, name: Any = "stack") -> Any:
    return size_vector(values, name=name) if all(map(is_size, values)) else _stack(values, axis, name=name)


def checked_indices(indices: Any, length: int) -> Any:
    """TensorFlow does not count a negative index from the end."""
    x = tensor(indices)
    return with_check(x, (x >= 0) & (x < length), InvalidArgumentError, f"an index is not in [0, {length})")


@op("GatherV2", "axis")
def gather(
    params: Any, indices: Any, validate_indices: Any = None, name: Any = None, axis: Any = None, batch_dims: int = 0
) -> Any:
    x = tensor(params)
    axis = _range(x.ndim)[batch_dims if axis is None else axis]
    places = checked_indices(indices, x.shape[axis])
    if not batch_dims:
        return np.take(x, places, axis)
    flat = places.reshape(*places.shape[:batch_dims], *[1] * (axis - batch_dims), -1, *[1] * (x.ndim - axis - 1))
    return np.take_along_axis(x, flat, axis).reshape(*x.shape[:axis], *places.shape[batch_dims:], *x.shape[axis + 1 :])


@op("GatherNd")
def gather_nd(params: Any, indices: Any, name: Any = None) -> Any:
    x, places = tensor(params), tensor(indices)
    return x[tuple(checked_indices(places[..., axis], x.shape[axis]) for axis in _range(places.shape[-1]))]


@op("one_hot", "depth axis")
def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
    name: Any = None,
) -> Any:
    given = [value for value in (on_value, off_value) if value is not None]
    dtype = dtype or (tensor(given[0]).dtype if given else np.float32)
    on, off = tensor(1 if on_value is None else on_value, dtype), tensor(0 if off_value is None else off_value, dtype)
    return np.moveaxis(
        np.where(tensor(indices)[..., None] == np.arange(depth), on, off), -1, -1 if axis is None else axis
    )


@op("Select")
def where(condition: Any, x: Any, y: Any, name: Any = None) -> Any:
    """A vector as the condition chooses whole rows."""
    mask, (x, y) = tensor(condition), alike(x, y)
    return np.where(mask.reshape(-1, *[1] * (x.ndim - 1)) if mask.ndim == 1 else mask, x, y)
