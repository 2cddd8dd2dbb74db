"""Arithmetic, comparisons and reductions. Results keep their operands' dtype."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._frontend.numpy.common import with_check
from fusedflow.errors import InvalidArgumentError
from fusedflow.v1._graph import alike, op, tensor


def _unary(op_type: str, function: Callable[[Any], Any]) -> Callable[..., Any]:
    return op(op_type)(lambda x, name=None: function(tensor(x)))


def _binary(op_type: str, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return op(op_type)(lambda x, y, name=None: function(*alike(x, y)))


def _logistic(x: Any) -> Any:
    small = np.exp(np.where(x > 0, -x, x))
    return np.where(x > 0, 1, small) / (1 + small)


def _choice(beats: np.ufunc) -> Callable[[Any, Any], Any]:
    """On a tie the whole gradient goes to the first operand, where `np.maximum` would share it."""
    return lambda x, y: np.where(beats(x, y) | np.isnan(x), x, y)


abs, negative, sign = _unary("Abs", np.abs), _unary("Neg", np.negative), _unary("Sign", np.sign)
square, sqrt = _unary("Square", np.square), _unary("Sqrt", np.sqrt)
rsqrt, reciprocal = _unary("Rsqrt", lambda x: 1 / np.sqrt(x)), _unary("Reciprocal", np.reciprocal)
exp, expm1 = _unary("Exp", np.exp), _unary("Expm1", np.expm1)
log, log1p = _unary("Log", np.log), _unary("Log1p", np.log1p)
sin, cos, tan = _unary("Sin", np.sin), _unary("Cos", np.cos), _unary("Tan", np.tan)
asin, acos, atan = _unary("Asin", np.arcsin), _unary("Acos", np.arccos), _unary("Atan", np.arctan)
sinh, cosh, tanh = _unary("Sinh", np.sinh), _unary("Cosh", np.cosh), _unary("Tanh", np.tanh)
sigmoid, log_sigmoid = _unary("Sigmoid", _logistic), _unary("LogSigmoid", lambda x: -np.logaddexp(0, -x))
floor, ceil, round = _unary("Floor", np.floor), _unary("Ceil", np.ceil), _unary("Round", np.round)
is_nan, is_inf, is_finite = _unary("IsNan", np.isnan), _unary("IsInf", np.isinf), _unary("IsFinite", np.isfinite)
logical_not = _unary("LogicalNot", np.logical_not)

add, subtract, multiply = _binary("Add", np.add), _binary("Sub", np.subtract), _binary("Mul", np.multiply)
divide = truediv = _binary("truediv", np.divide)
div = _binary("div", lambda x, y: x // y if x.dtype.kind in "iu" else x / y)
floordiv, pow = _binary("floordiv", np.floor_divide), _binary("Pow", np.power)
mod = floormod = _binary("FloorMod", np.remainder)
maximum, minimum = _binary("Maximum", _choice(np.greater_equal)), _binary("Minimum", _choice(np.less_equal))
squared_difference = _binary("SquaredDifference", lambda x, y: np.square(x - y))
equal, not_equal = _binary("Equal", np.equal), _binary("NotEqual", np.not_equal)
less, less_equal = _binary("Less", np.less), _binary("LessEqual", np.less_equal)
greater, greater_equal = _binary("Greater", np.greater), _binary("GreaterEqual", np.greater_equal)
logical_and, logical_or = _binary("LogicalAnd", np.logical_and), _binary("LogicalOr", np.logical_or)
add_n = op("AddN")(lambda inputs, name=None: functools.reduce(np.add, alike(*inputs)))


def _reduction(op_type: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @op(op_type, "axis reduction_indices")
    def reduce(
        input_tensor: Any,
        axis: Any = None,
        keepdims: Any = None,
        name: Any = None,
        reduction_indices: Any = None,
        keep_dims: Any = None,
    ) -> Any:
        x, axes = tensor(input_tensor), reduction_indices if axis is None else axis
        return function(x, axis=axes, keepdims=bool(keepdims or keep_dims)).astype(x.dtype)

    return reduce


def _logsumexp(x: Any, axis: Any, keepdims: bool) -> Any:
    largest = ff.stop_gradient(np.max(x, axis, keepdims=True))
    shift = np.where(np.isfinite(largest), largest, 0)
    total = np.log(np.sum(np.exp(x - shift), axis, keepdims=True)) + shift
    return total if keepdims else np.squeeze(total, axis)


reduce_sum, reduce_prod = _reduction("Sum", np.sum), _reduction("Prod", np.prod)
reduce_max, reduce_min = _reduction("Max", np.max), _reduction("Min", np.min)
reduce_all, reduce_any = _reduction("All", np.all), _reduction("Any", np.any)
reduce_mean, reduce_logsumexp = _reduction("Mean", np.mean), _reduction("ReduceLogSumExp", _logsumexp)
reduce_std, reduce_variance = _reduction("reduce_std", np.std), _reduction("reduce_variance", np.var)


def _place_of(op_type: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @op(op_type, "axis dimension")
    def find(input: Any, axis: Any = None, name: Any = None, dimension: Any = None, output_type: Any = np.int64) -> Any:
        return function(tensor(input), axis or dimension or 0).astype(output_type)

    return find


argmax, argmin = _place_of("ArgMax", np.argmax), _place_of("ArgMin", np.argmin)


@op("Cumsum", "axis")
def cumsum(x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: Any = None) -> Any:
    step = -1 if reverse else 1
    terms = np.moveaxis(tensor(x), axis, 0)[::step]
    terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]]) if exclusive else terms
    return np.moveaxis(np.cumsum(terms, 0, dtype=terms.dtype)[::step], 0, axis)


@op("MatMul")
def matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, *, name: Any = None) -> Any:
    a, b = alike(a, b)
    return (a.mT if transpose_a else a.mT.mT) @ (b.mT if transpose_b else b.mT.mT)  # `mT` refuses a vector.


tensordot = op("Tensordot", "axes")(lambda a, b, axes, name=None: np.tensordot(*alike(a, b), axes))  # type: ignore[call-overload]
_einsum = op("einsum")(lambda equation, inputs, name=None: np.einsum(equation, *alike(*inputs)))


def einsum(equation: str, *inputs: Any, name: str | None = None) -> Any:
    return _einsum(equation, inputs, name=name)


@op("norm", "axis")
def norm(
    tensor: Any, ord: Any = "euclidean", axis: Any = None, keepdims: Any = None, name: Any = None, keep_dims: Any = None
) -> Any:
    """Without an axis, it is the norm of all the elements as one vector."""
    (x,), keepdims = alike(tensor), keepdims or keep_dims
    found = np.linalg.norm(x.ravel() if axis is None else x, None if ord == "euclidean" else ord, axis, bool(keepdims))
    return found.reshape((1,) * x.ndim) if keepdims and axis is None else found


@op("clip_by_value")
def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: Any = None) -> Any:
    t, low, high = alike(t, clip_value_min, clip_value_max)
    return _choice(np.greater_equal)(_choice(np.less_equal)(t, high), low)


@op("clip_by_norm", "axes")
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: Any = None) -> Any:
    t, limit = alike(t, clip_norm)
    squares = np.sum(t * t, axes, keepdims=True)
    return np.where(squares <= limit * limit, t, t * limit / np.sqrt(squares))


@op("global_norm")
def global_norm(t_list: Any, name: Any = None) -> Any:
    return np.sqrt(sum(np.sum(np.square(tensor(t))) for t in t_list if t is not None))


@op("clip_by_global_norm")
def clip_by_global_norm(t_list: Any, clip_norm: Any, use_norm: Any = None, name: Any = None) -> Any:
    size, limit = alike(global_norm(t_list) if use_norm is None else use_norm, clip_norm)
    scale = np.where(np.isfinite(size), limit / np.maximum(size, limit), np.nan)
    return [None if t is None else tensor(t) * scale for t in t_list], size


@op("CheckNumerics")
def check_numerics(tensor: Any, message: str, name: Any = None) -> Any:
    (x,) = alike(tensor)
    return with_check(x, np.isfinite(x), InvalidArgumentError, f"{message}: a value is not finite")


__all__ = [name for name, value in globals().items() if callable(value) and name[0] != "_"]
__all__ = [
    name for name in __all__ if name not in "Any Callable InvalidArgumentError alike op tensor with_check".split()
]
