"""Activations, losses and layers' arithmetic. Images are in the NHWC layout."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fusedflow as ff
from fusedflow._base.locations import located
from fusedflow._frontend.capture.library import Native
from fusedflow.errors import InvalidArgumentError, ShapeError
from fusedflow.v1 import _arrays
from fusedflow.v1._graph import alike, in_graph, op, tensor
from fusedflow.v1.math import sigmoid, tanh  # noqa: F401
from fusedflow.v1.random import drawn

__all__ = """avg_pool batch_normalization bias_add conv2d conv2d_transpose dropout elu embedding_lookup in_top_k
l2_loss l2_normalize leaky_relu log_softmax max_pool moments relu relu6 selu sigmoid sigmoid_cross_entropy_with_logits
softmax softmax_cross_entropy_with_logits softmax_cross_entropy_with_logits_v2 softplus softsign
sparse_softmax_cross_entropy_with_logits tanh top_k xw_plus_b""".split()  # noqa: PLE0605

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _activation(op_type: str, function: Callable[[Any], Any]) -> Callable[..., Any]:
    return op(op_type)(lambda features, name=None: function(tensor(features)))


relu = _activation("Relu", lambda x: np.where(x <= 0, 0, x))
relu6 = _activation("Relu6", lambda x: np.where(x <= 0, 0, np.where(x >= 6, 6, x)))
elu = _activation("Elu", lambda x: np.where(x < 0, np.expm1(x), x))
selu = _activation("Selu", lambda x: _SELU_SCALE * np.where(x < 0, _SELU_ALPHA * np.expm1(x), x))
softplus = _activation("Softplus", lambda x: np.logaddexp(0, x))
softsign = _activation("Softsign", lambda x: x / (1 + abs(x)))


@op("LeakyRelu")
def leaky_relu(features: Any, alpha: Any = 0.2, name: Any = None) -> Any:
    x, slope = alike(features, alpha)
    return np.where(x > 0, x, slope * x)


def _shifted(logits: Any, axis: Any, dim: Any) -> tuple[Any, int]:
    x, axis = tensor(logits), next(given for given in (axis, dim, -1) if given is not None)
    return x - ff.stop_gradient(np.max(x, axis, keepdims=True)), axis


@op("Softmax")
def softmax(logits: Any, axis: Any = None, name: Any = None, dim: Any = None) -> Any:
    x, axis = _shifted(logits, axis, dim)
    return np.exp(x) / np.sum(np.exp(x), axis, keepdims=True)


@op("LogSoftmax")
def log_softmax(logits: Any, axis: Any = None, name: Any = None, dim: Any = None) -> Any:
    x, axis = _shifted(logits, axis, dim)
    return x - np.log(np.sum(np.exp(x), axis, keepdims=True))


def _check_shapes(labels: Any, expected: tuple[int, ...]) -> None:
    if labels.shape != expected:
        raise ShapeError(located(f"these logits need labels of shape {expected}, not {labels.shape}"))


@op("softmax_cross_entropy_with_logits")
def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, axis: Any = None, name: Any = None, dim: Any = None
) -> Any:
    x, axis = _shifted(logits, axis, dim)
    weights = tensor(labels, x.dtype)
    _check_shapes(weights, x.shape)
    return -np.sum(weights * log_softmax(x, axis), axis)


@op("softmax_cross_entropy_with_logits_sg")
def softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, dim: Any = -1, name: Any = None, axis: Any = None
) -> Any:
    """No gradient passes to the labels."""
    return softmax_cross_entropy_with_logits_v2(ff.stop_gradient(labels), logits, axis, dim=dim)


@op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy_with_logits(*, labels: Any, logits: Any, name: Any = None) -> Any:
    logs = log_softmax(logits)
    classes = _arrays.checked_indices(labels, logs.shape[-1])
    _check_shapes(classes, logs.shape[:-1])
    return -np.sum(np.where(classes[..., None] == np.arange(logs.shape[-1]), logs, 0), -1)


@op("logistic_loss")
def sigmoid_cross_entropy_with_logits(*, labels: Any, logits: Any, name: Any = None) -> Any:
    x, targets = alike(logits, labels)
    _check_shapes(targets, x.shape)
    return np.where(x >= 0, x, 0) - x * targets + np.log1p(np.exp(np.where(x >= 0, -x, x)))


l2_loss = op("L2Loss")(lambda t, name=None: np.sum(np.square(tensor(t))) / 2)
bias_add = op("BiasAdd")(
    lambda value, bias, data_format=None, name=None: np.add(*alike(_channels_last(value, data_format), bias))
)
xw_plus_b = op("xw_plus_b")(lambda x, weights, biases, name=None: bias_add(np.matmul(*alike(x, weights)), biases))


@op("embedding_lookup")
def embedding_lookup(params: Any, ids: Any, partition_strategy: str = "mod", name: Any = None) -> Any:
    """A list of tensors holds the shards of one table."""
    if not (isinstance(params, list | tuple) and all(hasattr(shard, "shape") for shard in params)):
        return _arrays.gather(params, ids)
    table, count = np.concatenate(alike(*params)), len(params)
    rows = _arrays.checked_indices(ids, len(table))
    starts = tensor(np.cumsum([0, *map(len, params)]))
    return table[starts[rows % count] + rows // count if partition_strategy == "mod" else rows]


@op("l2_normalize", "axis dim")
def l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12, name: Any = None, dim: Any = None) -> Any:
    x = tensor(x)
    return x / np.sqrt(np.maximum(np.sum(x * x, dim if axis is None else axis, keepdims=True), epsilon))


@op("moments", "axes")
def moments(x: Any, axes: Any, shift: Any = None, name: Any = None, keep_dims: Any = None, keepdims: Any = None) -> Any:
    return tuple(moment(tensor(x), axes, keepdims=bool(keep_dims or keepdims)) for moment in (np.mean, np.var))


@op("batchnorm")
def batch_normalization(
    x: Any, mean: Any, variance: Any, offset: Any, scale: Any, variance_epsilon: Any, name: Any = None
) -> Any:
    given = alike(x, mean, variance, variance_epsilon, 0 if offset is None else offset, 1 if scale is None else scale)
    x, mean, variance, epsilon, offset, scale = given
    return (x - mean) * (scale / np.sqrt(variance + epsilon)) + offset


@in_graph
def dropout(
    x: Any, keep_prob: Any = None, noise_shape: Any = None, seed: Any = None, name: Any = None, rate: Any = None
) -> Any:
    if (keep_prob is None) == (rate is None):
        raise InvalidArgumentError(located("dropout takes either keep_prob or rate"))

    def draw(rng: Any, x: Any, keep: Any) -> Any:
        x, keep = alike(x, keep)
        return np.where(rng.random(noise_shape or x.shape, np.float32) < keep, x / keep, 0)

    return drawn("dropout", draw, seed, name, x, 1 - rate if keep_prob is None else keep_prob)


class TopK(NamedTuple):
    values: Any
    indices: Any


@op("TopKV2", "k")
def top_k(input: Any, k: Any = 1, sorted: bool = True, name: Any = None) -> Any:
    x = tensor(input)
    if k > x.shape[-1]:
        raise ShapeError(located(f"the last axis has fewer than {k} elements"))
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1][..., :k]  # Ties keep their order.
    return TopK(np.take_along_axis(x, order, -1), order.astype(np.int32))


@op("in_top_k")
def in_top_k(predictions: Any, targets: Any, k: Any, name: Any = None) -> Any:
    x, classes = tensor(predictions), tensor(targets)
    own = np.take_along_axis(x, np.clip(classes, 0, x.shape[1] - 1)[:, None], 1)
    return (np.sum(x > own, 1) < k) & np.isfinite(x).all(1) & (classes >= 0) & (classes < x.shape[1])


def _channels_last(images: Any, data_format: str | None) -> Any:
    if data_format not in (None, "NHWC", "channels_last"):
        raise InvalidArgumentError(located(f"images must be in the NHWC layout, not {data_format}"))
    return images


def _spatial(value: Any) -> tuple[int, ...]:
    sizes = (value,) if isinstance(value, int) else tuple(value)
    if len(sizes) == 4 and (sizes[0], sizes[3]) != (1, 1):
        raise InvalidArgumentError(located(f"a window cannot span images or channels, as {sizes} would"))
    return sizes[1:3] if len(sizes) == 4 else (sizes * 2)[:2]


def _taps(x: Any, window: Any, strides: Any, padding: str, fill: float) -> list[Any]:
    """For each place in a window, the elements that it covers as the window moves over the images."""
    if padding not in ("SAME", "VALID") or x.ndim != 4:
        raise InvalidArgumentError(located('a window takes images with four axes, and "SAME" or "VALID" padding'))
    (rows, columns), (down, across) = window, (steps := _spatial(strides))
    if padding == "SAME":
        extra = [
            max((math.ceil(n / s) - 1) * s + w - n, 0) for n, s, w in zip(x.shape[1:], steps, window, strict=False)
        ]
        x = np.pad(x, [(0, 0), *((more // 2, more - more // 2) for more in extra), (0, 0)], constant_values=fill)
    if (height := x.shape[1] - rows + 1) < 1 or (width := x.shape[2] - columns + 1) < 1:
        raise ShapeError(located(f"a window of {rows} by {columns} does not fit images of shape {x.shape}"))
    return [x[:, i : i + height : down, j : j + width : across] for i, j in np.ndindex(rows, columns)]


@op("Conv2D")
def conv2d(
    input: Any,
    filter: Any = None,
    strides: Any = 1,
    padding: str = "",
    use_cudnn_on_gpu: bool = True,
    data_format: str = "NHWC",
    *,
    name: Any = None,
    filters: Any = None,
) -> Any:
    x, kernel = alike(_channels_last(input, data_format), filters if filter is None else filter)
    patches = np.concatenate(_taps(x, kernel.shape[:2], strides, padding, 0), -1)
    return (patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[3])).reshape(
        *patches.shape[:3], -1
    )


@op("conv2d_transpose", "output_shape")
def conv2d_transpose(
    value: Any,
    filter: Any,
    output_shape: Any,
    strides: Any,
    padding: str = "SAME",
    data_format: str = "NHWC",
    name: Any = None,
) -> Any:
    """The gradient of `conv2d` by its images."""
    x, kernel = alike(_channels_last(value, data_format), filter)
    images = ff.zeros((len(x), *output_shape[1:]), x.dtype)
    return ff.vjp(Native(lambda images: conv2d(images, kernel, strides, padding)), images)[1](x)[0]


@op("MaxPool")
def max_pool(value: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC", name: Any = None) -> Any:
    """On a tie the whole gradient goes to the first element."""
    best, *others = _taps(tensor(_channels_last(value, data_format)), _spatial(ksize), strides, padding, -np.inf)
    for other in others:
        best = np.where((other > best) | np.isnan(other), other, best)
    return best


@op("AvgPool")
def avg_pool(value: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC", name: Any = None) -> Any:
    x = tensor(_channels_last(value, data_format))
    total, count = (sum(_taps(y, _spatial(ksize), strides, padding, 0)) for y in (x, np.ones_like(x[:1, ..., :1])))
    return total / count
