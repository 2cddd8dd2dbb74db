"""Samplers that need a loop. Each element draws from a stream of its own, so results depend on nothing but the key."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.control import mapping, structured

#: `uniforms(attempt)` gives two numbers in (0, 1) for one element.
Uniforms = Callable[[Any], tuple[Any, Any]]

# Below this mean, a search from zero is faster than rejection, whose constants also need at least this.
_SMALL_MEAN = 10


def for_each(sampler: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of scalars to arrays of one shape."""
    shape = operands[0].shape
    if not math.prod(shape):
        return np.zeros_like(operands[0], float)
    return mapping.vmap(sampler, tuple(x.ravel() for x in operands), {}, in_axes=0, out_axes=0).reshape(shape)


def _first_accepted(propose: Callable[[Any], tuple[Any, Any]], is_needed: Any) -> Any:
    def step(state: Any) -> Any:
        value, is_accepted = propose(state[0])
        return state[0] + 1, value, ~is_accepted

    start = np.int64(1), np.float64(0), is_needed
    return structured.while_loop(Native(lambda state: state[2]), Native(step), start, None)[1]


def _by_inversion(uniform: Any, first: Any, ratio: Callable[[Any], Any], is_needed: Any) -> Any:
    """Searches a distribution on 0, 1, ..., given the probability of 0, and `ratio(k) = P(k + 1) / P(k)`."""

    def goes_on(state: Any) -> Any:
        return is_needed & (state[1] > state[2]) & (state[2] > 1e-18)

    def step(state: Any) -> Any:
        count, rest, mass = state
        return count + 1, rest - mass, mass * ratio(count)

    return structured.while_loop(Native(goes_on), Native(step), (np.float64(0), uniform, first), None)[0]


def _log_factorial(k: Any) -> Any:
    """Stirling's series, eight steps further on, where it is right to 1e-11."""
    z, product = k + 9, math.prod(k + step for step in range(1, 9))
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * z * z)) / (z * z)) / (z * z)) / z
    return (z - 0.5) * np.log(z) - z + 0.5 * math.log(2 * math.pi) + series - np.log(product)


def log_gamma(uniforms: Uniforms, shape: Any) -> Any:
    """The logarithm of a gamma variate (Marsaglia and Tsang, 2000). For a small shape, the variate would underflow."""
    scale = np.where(shape < 1, shape + 1, shape)[()] - 1 / 3

    def propose(attempt: Any) -> tuple[Any, Any]:
        (radius, angle), (height, _) = uniforms(2 * attempt), uniforms(2 * attempt + 1)
        normal = np.sqrt(-2 * np.log(radius)) * np.cos(2 * math.pi * angle)
        log_cube = 3 * np.log1p(normal / np.sqrt(9 * scale))
        return log_cube, np.log(height) < 0.5 * normal * normal + scale * (log_cube - np.expm1(log_cube))

    boost = np.where(shape < 1, np.log(uniforms(0)[0]) / shape, 0)[()]
    return np.log(scale) + _first_accepted(propose, np.isfinite(shape)) + boost


def _transformed_rejection(
    uniforms: Uniforms, a: Any, b: Any, centre: Any, height: Any, log_mass: Callable[[Any], Any], is_needed: Any
) -> Any:
    """Hörmann's method (1993), for a hat of this shape and height."""

    def propose(attempt: Any) -> tuple[Any, Any]:
        u, v = uniforms(attempt)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2 * a / edge + b) * (u - 0.5) + centre)
        return k, (k >= 0) & (np.log(v * height / (a / (edge * edge) + b)) <= log_mass(k))

    return _first_accepted(propose, is_needed)


def poisson(uniforms: Uniforms, mean: Any) -> Any:
    is_small, b = mean < _SMALL_MEAN, 0.931 + 2.53 * np.sqrt(mean)

    def log_mass(k: Any) -> Any:
        return k * np.log(mean) - mean - _log_factorial(k)

    hat = -0.059 + 0.02483 * b, b, mean + 0.43, 1.1239 + 1.1328 / (b - 3.4)
    large = _transformed_rejection(uniforms, *hat, log_mass, ~is_small)
    return large + _by_inversion(uniforms(0)[0], np.exp(-mean), lambda k: mean / (k + 1), is_small)


def binomial(uniforms: Uniforms, n: Any, chance: Any) -> Any:
    p = np.minimum(chance, 1 - chance)
    is_small, odds, spread, mode = n * p < _SMALL_MEAN, p / (1 - p), np.sqrt(n * p * (1 - p)), np.floor((n + 1) * p)
    b, at_mode = 1.15 + 2.53 * spread, _log_factorial(mode) + _log_factorial(n - mode)

    def log_mass(k: Any) -> Any:
        """It is relative to that of the mode."""
        return np.where(
            k <= n, at_mode - _log_factorial(k) - _log_factorial(n - k) + (k - mode) * np.log(odds), -np.inf
        )

    hat = -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, (2.83 + 5.1 / b) * spread
    large = _transformed_rejection(uniforms, *hat, log_mass, ~is_small)
    small = _by_inversion(uniforms(0)[0], np.exp(n * np.log1p(-p)), lambda k: odds * (n - k) / (k + 1), is_small)
    count = np.minimum(large + small, n)
    return np.where(chance > 0.5, n - count, count)[()]


def truncated_normal(uniforms: Uniforms) -> Any:
    """A standard normal variate that lies within 2 of the mean."""

    def propose(attempt: Any) -> tuple[Any, Any]:
        position, height = uniforms(attempt)
        return 4 * position - 2, np.log(height) < -0.5 * (4 * position - 2) ** 2

    return _first_accepted(propose, np.True_)
