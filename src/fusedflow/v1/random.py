"""Random ops. They follow TensorFlow's rules for seeds, but draw other numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.contexts import setting
from fusedflow._features import distributions
from fusedflow._features.random import Generator
from fusedflow._frontend.tracing.recording import DEFAULT_GRAPH
from fusedflow._frontend.tracing.trace import set_current_trace
from fusedflow.v1._graph import as_sizes, get_default_graph, in_graph, op, tensor

__all__ = ["normal", "set_random_seed", "shuffle", "truncated_normal", "uniform"]


def set_random_seed(seed: int | None) -> None:
    """Makes the random ops that are added from now on draw the same numbers in every session."""
    get_default_graph().seed = seed


def drawn(op_type: str, draw: Callable[..., Any], seed: int | None, name: str | None, *operands: Any) -> Any:
    """Adds an op that calls `draw(generator, *operands)`, with a generator of its own."""
    graph = get_default_graph()
    is_seeded = seed is not None or graph.seed is not None
    entropy = [(graph.seed or 0) % 2**64, len(graph._ops) if seed is None else seed % 2**64]
    with setting(DEFAULT_GRAPH, None), set_current_trace(None):
        generator = Generator(
            int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) if is_seeded else None
        )
    if is_seeded:
        graph._seeded.add(generator._draws)
    return op(op_type)(lambda operands, name=None: draw(generator, *operands))(operands, name=name)


def _scaled(x: Any, shift: Any, scale: Any, dtype: Any) -> Any:
    return tensor(shift, dtype) + tensor(scale, dtype) * x.astype(dtype)


@in_graph
def normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = np.float32, seed: Any = None, name: Any = None
) -> Any:
    def draw(rng: Generator, shape: Any, mean: Any, stddev: Any) -> Any:
        return _scaled(rng.standard_normal(shape, np.result_type(dtype, np.float32)), mean, stddev, dtype)

    return drawn("random_normal", draw, seed, name, as_sizes(shape), mean, stddev)


@in_graph
def truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = np.float32, seed: Any = None, name: Any = None
) -> Any:
    """A value more than two standard deviations from the mean is drawn again."""

    def draw(rng: Generator, shape: Any, mean: Any, stddev: Any) -> Any:
        return _scaled(rng._sampled(distributions.truncated_normal, shape), mean, stddev, dtype)

    return drawn("truncated_normal", draw, seed, name, as_sizes(shape), mean, stddev)


@in_graph
def uniform(
    shape: Any, minval: Any = 0, maxval: Any = None, dtype: Any = np.float32, seed: Any = None, name: Any = None
) -> Any:
    def draw(rng: Generator, shape: Any, low: Any, high: Any) -> Any:
        if np.dtype(dtype).kind != "f":
            return rng.integers(low, tensor(high), shape, dtype)
        width = tensor(1 if high is None else high, dtype) - tensor(low, dtype)
        return _scaled(rng.random(shape, np.result_type(dtype, np.float32)), low, width, dtype)

    return drawn("random_uniform", draw, seed, name, as_sizes(shape), minval, maxval)


@in_graph
def shuffle(value: Any, seed: Any = None, name: Any = None) -> Any:
    return drawn("RandomShuffle", lambda rng, x: rng.permutation(tensor(x)), seed, name, value)
