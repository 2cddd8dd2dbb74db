"""Initial values for `get_variable`. Each function here gives a function of a shape and a dtype."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow.errors import InvalidArgumentError
from fusedflow.v1 import _arrays, random

Initializer = Callable[..., Any]

# The standard deviation of a standard normal that is cut off at 2.
_TRUNCATED_SPREAD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(math.tau) / math.erf(math.sqrt(2)))


def _initializer(make: Callable[[Any, Any], Any], usual: Any) -> Initializer:
    return lambda shape, dtype=None, partition_info=None: make(shape, dtype or usual)


def constant(value: Any = 0, dtype: Any = np.float32, verify_shape: bool = False) -> Initializer:
    return _initializer(lambda shape, dtype: _arrays.constant(value, dtype, shape, verify_shape=verify_shape), dtype)


def zeros(dtype: Any = np.float32) -> Initializer:
    return _initializer(_arrays.zeros, dtype)


def ones(dtype: Any = np.float32) -> Initializer:
    return _initializer(_arrays.ones, dtype)


def random_normal(mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None, dtype: Any = np.float32) -> Initializer:
    return _initializer(lambda shape, dtype: random.normal(shape, mean, stddev, dtype, seed), dtype)


def truncated_normal(mean: Any = 0.0, stddev: Any = 1.0, seed: Any = None, dtype: Any = np.float32) -> Initializer:
    return _initializer(lambda shape, dtype: random.truncated_normal(shape, mean, stddev, dtype, seed), dtype)


def random_uniform(minval: Any = 0.0, maxval: Any = None, seed: Any = None, dtype: Any = np.float32) -> Initializer:
    return _initializer(lambda shape, dtype: random.uniform(shape, minval, maxval, dtype, seed), dtype)


def variance_scaling(
    scale: float = 1.0,
    mode: str = "fan_in",
    distribution: str = "truncated_normal",
    seed: Any = None,
    dtype: Any = np.float32,
) -> Initializer:
    """The variance is `scale` over the number of a layer's inputs, its outputs, or their mean."""
    distributions = ("uniform", "normal", "truncated_normal", "untruncated_normal")
    if mode not in ("fan_in", "fan_out", "fan_avg") or distribution not in distributions:
        raise InvalidArgumentError(located(f"there is no scaling by {mode!r} of a {distribution!r} distribution"))

    def make(shape: Any, dtype: Any) -> Any:
        inputs, outputs = _fans(shape)
        spread = math.sqrt(scale / max(1, {"fan_in": inputs, "fan_out": outputs}.get(mode, (inputs + outputs) / 2)))
        if distribution == "uniform":
            return random.uniform(shape, -math.sqrt(3) * spread, math.sqrt(3) * spread, dtype, seed)
        if distribution == "untruncated_normal":
            return random.normal(shape, 0.0, spread, dtype, seed)
        return random.truncated_normal(shape, 0.0, spread / _TRUNCATED_SPREAD, dtype, seed)

    return _initializer(make, dtype)


def _fans(shape: Any) -> tuple[int, int]:
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]


def glorot_uniform(seed: Any = None, dtype: Any = np.float32) -> Initializer:
    return variance_scaling(1.0, "fan_avg", "uniform", seed, dtype)


def glorot_normal(seed: Any = None, dtype: Any = np.float32) -> Initializer:
    return variance_scaling(1.0, "fan_avg", "truncated_normal", seed, dtype)


def he_normal(seed: Any = None) -> Initializer:
    return variance_scaling(2.0, seed=seed)


def he_uniform(seed: Any = None) -> Initializer:
    return variance_scaling(2.0, distribution="uniform", seed=seed)
