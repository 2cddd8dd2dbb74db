"""Layers that make their own variables."""

import math
from typing import Any

import fusedflow as ff
from fusedflow._base.locations import located
from fusedflow.errors import ShapeError
from fusedflow.v1 import _arrays, initializers, nn
from fusedflow.v1._graph import in_graph, op
from fusedflow.v1._variables import get_variable, variable_scope


def _with_width(inputs: Any) -> tuple[Any, int]:
    x = _arrays.convert_to_tensor(inputs)
    if not x.shape or (width := x.shape[-1].value) is None:
        raise ShapeError(located(f"a layer needs to know the size of the last axis, but the shape is {x.shape}"))
    return x, width


def _layer_scope(kind: str, name: str | None, reuse: Any) -> Any:
    return variable_scope(name or (kind if reuse else None), kind, reuse=reuse)


@in_graph
def dense(
    inputs: Any,
    units: int,
    activation: Any = None,
    use_bias: bool = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = initializers.zeros,
    kernel_regularizer: Any = None,
    bias_regularizer: Any = None,
    *,
    trainable: bool = True,
    name: str | None = None,
    reuse: Any = None,
) -> Any:
    x, width = _with_width(inputs)
    with _layer_scope("dense", name, reuse):
        y = x @ get_variable("kernel", (width, units), x.dtype, kernel_initializer, kernel_regularizer, trainable)
        if use_bias:
            y = nn.bias_add(y, get_variable("bias", (units,), x.dtype, bias_initializer, bias_regularizer, trainable))
        return y if activation is None else activation(y)


@in_graph
def conv2d(
    inputs: Any,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str = "channels_last",
    *,
    activation: Any = None,
    use_bias: bool = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = initializers.zeros,
    kernel_regularizer: Any = None,
    bias_regularizer: Any = None,
    trainable: bool = True,
    name: str | None = None,
    reuse: Any = None,
) -> Any:
    x, width = _with_width(inputs)
    with _layer_scope("conv2d", name, reuse):
        shape = (*nn._spatial(kernel_size), width, filters)
        kernel = get_variable("kernel", shape, x.dtype, kernel_initializer, kernel_regularizer, trainable)
        y = nn.conv2d(x, kernel, strides, padding.upper(), data_format=data_format)
        if use_bias:
            y = nn.bias_add(y, get_variable("bias", (filters,), x.dtype, bias_initializer, bias_regularizer, trainable))
        return y if activation is None else activation(y)


def _pooling(pool: Any) -> Any:
    return lambda inputs, pool_size, strides, padding="valid", data_format="channels_last", name=None: pool(
        inputs, pool_size, strides, padding.upper(), data_format, name
    )


max_pooling2d, average_pooling2d = _pooling(nn.max_pool), _pooling(nn.avg_pool)


@in_graph
def batch_normalization(
    inputs: Any,
    *,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    training: Any = False,
    trainable: bool = True,
    name: str | None = None,
    reuse: Any = None,
) -> Any:
    """Normalizes over all but the last axis. The ops that update its averages are in `GraphKeys.UPDATE_OPS`."""
    x, width = _with_width(inputs)
    with _layer_scope("batch_normalization", name, reuse):
        gamma = get_variable("gamma", (width,), x.dtype, initializers.ones, None, trainable) if scale else None
        beta = get_variable("beta", (width,), x.dtype, initializers.zeros, None, trainable) if center else None
        mean = get_variable("moving_mean", (width,), x.dtype, initializers.zeros, None, False)
        variance = get_variable("moving_variance", (width,), x.dtype, initializers.ones, None, False)
        if training is not False:
            averages, own = (mean, variance), nn.moments(x, list(range(x.ndim - 1)))
            mean, variance = (_arrays.where(training, *pair) for pair in zip(own, averages, strict=True))
            # As in TensorFlow, the average for images is of the unbiased variance.
            targets = own[0], _unbiased(own[1], x) if x.ndim == 4 else own[1]
            rate = _arrays.cast(training, x.dtype) * (1 - momentum)
            for average, target in zip(averages, targets, strict=True) if trainable else ():
                ff.add_to_collection(ff.GraphKeys.UPDATE_OPS, average.assign_sub((average - target) * rate))
        return nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)


@op("Mul")
def _unbiased(variance: Any, x: Any) -> Any:
    count = x.size // variance.size
    return variance * (count / max(count - 1, 1))


@in_graph
def flatten(inputs: Any, name: str | None = None) -> Any:
    rest = inputs.shape[1:].as_list()
    return _arrays.reshape(inputs, (_arrays.shape(inputs)[0], -1) if None in rest else (-1, math.prod(rest)), name)


@in_graph
def dropout(
    inputs: Any, rate: Any = 0.5, noise_shape: Any = None, seed: Any = None, training: Any = False, name: Any = None
) -> Any:
    return nn.dropout(inputs, None, noise_shape, seed, name, _arrays.cast(training, inputs.dtype) * rate)
