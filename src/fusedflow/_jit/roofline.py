"""Measures this machine's peaks with kernels of our own, once for each number of threads."""

import functools
import math
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._compiler.explain.work import Arithmetic, Work
from fusedflow._compiler.pipeline import compile_graph
from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._frontend.tracing.trace import tracing
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.spec import Spec
from fusedflow._jit.executable import graph_of

# Data of less than the first size takes no longer than a launch, and of more than the second fits no cache.
_LEAST_BYTES, _MOST_BYTES = 1 << 19, 1 << 28
_ELEMENTS, _CHAINS, _LINKS, _QUOTIENTS = 1 << 17, 16, 6, 8
# A thread that has just woken may share a core with its waker, until the system has had time to move it.
_ROUNDS, _SECONDS = 12, 0.15


def _best_seconds(function: Callable[..., Any], count: int, spec: Spec, threads: int, fastmath: bool = False) -> float:
    """The least time of a function of `count` arrays."""
    with tracing() as trace:
        inputs = [trace.parameter(spec) for _ in range(count)]
        result = traced_value(function(*map(tensor_of, inputs)))
    plan = compile_graph(graph_of(trace, inputs, [result]), [(1,)] * count, fastmath)
    arrays = [np.full(spec.shape, 0.7, spec.dtype) for _ in range(count)]
    timer, times = timeit.Timer(lambda: plan(threads, *arrays)), list[float]()
    while len(times) < _ROUNDS or sum(times) < _SECONDS:
        times.append(timer.timeit(1))
    return min(times)


@functools.cache
def _bandwidths(size: int, threads: int) -> tuple[float, float]:
    """The bytes in a second that can be read, and read and written together, if that many are in use."""

    def rate(function: Callable[..., Any], reads: int, writes: int) -> float:
        spec = Spec((size // 8 // (reads + writes),), np.dtype(np.float64))
        return size / _best_seconds(function, reads, spec, threads)

    reading = rate(lambda a, b: (a + b).sum(), 2, 0)
    return reading, max(reading, rate(np.negative, 1, 1), rate(lambda a, b, c: a + b + c, 3, 1))


def _chains(x: Tensor) -> Any:
    """Independent chains of multiply-adds or, on integers, of the simple operations that every vector unit can do."""
    chains = [x + start for start in range(_CHAINS)]
    for _ in range(_LINKS):
        chains = [(chain * x if x.dtype.kind == "f" else chain ^ x) + x for chain in chains]
    return sum(chains[1:], chains[0])


def _divisions(x: Tensor) -> Any:
    return sum((start / x for start in range(2, _QUOTIENTS + 1)), 1 / x)


@functools.cache
def _arithmetic_peaks(threads: int) -> tuple[float, float, float, float]:
    """In a second: the bytes of any operands and of multiplied ones, and the float32 and the float64 divisions."""
    narrow, wide, whole = (Spec((_ELEMENTS,), np.dtype(kind)) for kind in (np.float32, np.float64, np.int32))
    multiplied = narrow.nbytes * _CHAINS * _LINKS / _best_seconds(_chains, 1, narrow, threads, True)
    simple = whole.nbytes * (_CHAINS * (2 * _LINKS + 2) - 1) / _best_seconds(_chains, 1, whole, threads)
    first, second = (_ELEMENTS * _QUOTIENTS / _best_seconds(_divisions, 1, spec, threads) for spec in (narrow, wide))
    return max(multiplied, simple), multiplied, first, second


def memory_seconds(work: Work, in_use: int) -> float:
    """The least time in which this traffic could be moved, by a program that has `in_use` bytes in use."""
    size = min(max(in_use, _LEAST_BYTES), _MOST_BYTES)
    size = round(2 ** (round(2 * math.log2(size)) / 2))  # Each size takes half a second to measure.
    reading, moving = _bandwidths(size, current_options().threads)
    return max(work.bytes_read / reading, (work.bytes_read + work.bytes_written) / moving)


def arithmetic_seconds(arithmetic: Arithmetic, taken: float) -> float:
    """The least time in which this arithmetic could be done, given that it has been done in `taken` seconds."""
    if _least_seconds(arithmetic) > taken:  # The machine was busy when its peaks were measured.
        _arithmetic_peaks.cache_clear()
    return _least_seconds(arithmetic)


def _least_seconds(arithmetic: Arithmetic) -> float:
    """The divider works beside the other units."""
    operand_bytes, multiplied, narrow, wide = _arithmetic_peaks(current_options().threads)
    dividing = arithmetic.narrow_divisions / narrow + arithmetic.wide_divisions / wide
    return max(arithmetic.operand_bytes / operand_bytes, arithmetic.multiplied_bytes / multiplied, dividing)
