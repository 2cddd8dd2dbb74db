"""Layers that make their own variables."""

import math
from typing import Any

from fusedflow._base.locations import located
from fusedflow.errors import ShapeError
from fusedflow.v1 import _arrays, initializers, nn
from fusedflow.v1._graph import in_graph
from fusedflow.v1._variables import get_variable, variable_scope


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
    x = _arrays.convert_to_tensor(inputs)
    if not x.shape or (width := x.shape[-1].value) is None:
        raise ShapeError(located(f"a dense layer needs to know the size of the last axis, but the shape is {x.shape}"))
    with variable_scope(name or ("dense" if reuse else None), "dense", reuse=reuse):
        y = x @ get_variable("kernel", (width, units), x.dtype, kernel_initializer, kernel_regularizer, trainable)
        if use_bias:
            y = nn.bias_add(y, get_variable("bias", (units,), x.dtype, bias_initializer, bias_regularizer, trainable))
        return y if activation is None else activation(y)


@in_graph
def flatten(inputs: Any, name: str | None = None) -> Any:
    rest = inputs.shape[1:].as_list()
    return _arrays.reshape(inputs, (_arrays.shape(inputs)[0], -1) if None in rest else (-1, math.prod(rest)), name)


@in_graph
def dropout(
    inputs: Any, rate: Any = 0.5, noise_shape: Any = None, seed: Any = None, training: Any = False, name: Any = None
) -> Any:
    return nn.dropout(inputs, None, noise_shape, seed, name, _arrays.cast(training, inputs.dtype) * rate)
