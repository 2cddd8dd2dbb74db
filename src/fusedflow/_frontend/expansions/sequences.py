"""Running totals, sorting and Fourier transforms in native code."""

import ctypes
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusedflow._base.c_api import numpy_table
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_each, for_range
from fusedflow._frontend.expansions.library import gufunc, over_stack, sorter
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.ops import sequences as ops
from fusedflow._frontend.ops.calls import call
from fusedflow._frontend.ops.indexing import GATHER, REQUIRE
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.bounds import Integer, declare, interval
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, snapshot
from fusedflow._ir.op import Address, Op, Word
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Array, DType, Spec
from fusedflow._ir.structural import BROADCAST, IOTA

_POCKETFFT = importlib.import_module("numpy.fft._pocketfft_umath")
# Up to this many elements are kept in registers: a running total is unrolled, and a row is sorted by a network.
_FEW = 16
_NO_MEMORY = Failure(MemoryError, "there is no memory for a partition")


def accumulate(x: Any, *, specs: Sequence[Spec], ufunc: np.ufunc, axis: int) -> list[Any]:
    axis %= x.ndim
    if x.size <= _FEW:
        return [np.stack(list(itertools.accumulate(np.moveaxis(x, axis, 0), ufunc)), axis)]
    totals: Any = snapshot(unset(specs[0]))
    is_along_rows = math.prod(x.shape[axis + 1 :]) == 1

    def scan(outer: Sequence[Any]) -> None:
        def step(done: Any, *total: Any) -> list[Any]:
            """The total of a row stays in a register. Any other is read back from the slice before."""
            at = (*outer, done + 1)
            totals[at] = new = ufunc(total[0] if total else totals[(*outer, done)], x[at])
            return [new][: len(total)]

        totals[(*outer, 0)] = first = x[(*outer, 0)]
        if x.shape[axis] > 1:
            for_range(x.shape[axis] - 1, step, *[first][:is_along_rows])

    for_each(x.shape[:axis], scan)
    return [totals]


def reduce_segment(ufunc: np.ufunc, read: Callable[[Any], Any], start: Any, stop: Any, dtype: DType) -> Any:
    """One element of `reduceat`'s result. A segment that would be empty has its first element alone."""
    wide = np.dtype(np.float32) if dtype == np.float16 and ufunc in (np.add, np.multiply) else dtype

    def item(at: Any) -> Tensor:
        return converted(read(at), wide)

    (total,) = for_range(stop - start - 1, lambda done, total: [ufunc(total, item(start + done + 1))], item(start))
    return converted(total, dtype)


def _reduceat(x: Any, starts: Any, *, specs: Sequence[Spec], ufunc: np.ufunc) -> list[Any]:
    length, totals = x.shape[-1], snapshot(unset(specs[0]))
    stops = np.concatenate([starts[1:], [length]])

    def reduce(position: Sequence[Any]) -> None:
        outer, start, stop = list(map(as_tensor, position[:-1])), starts[position[-1]], stops[position[-1]]
        declare(start, 0, length)
        declare(stop, 0, length + 1)
        totals[tuple(position)] = reduce_segment(ufunc, lambda at: apply(GATHER, x, *outer, at), start, stop, x.dtype)

    for_each(specs[0].shape, reduce)
    return [totals]


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange (Knuth, The Art of Computer Programming, algorithm 5.2.2M)."""
    spans = [1 << level for level in reversed(range((count - 1).bit_length()))]
    for span in spans:
        for distance, side in [(span, 0), *((larger - span, span) for larger in spans if larger > span)]:
            yield from ((at, at + distance) for at in range(count - distance) if at & span == side)


def _by_network(row: Any) -> list[Any]:
    items = list(row)
    for first, second in _comparators(len(items)):
        a, b = items[first], items[second]
        swaps = (b < a) | (a != a) if a.dtype.kind == "f" else b < a
        items[first], items[second] = np.where(swaps, b, a), np.where(swaps, a, b)
    return [np.stack(items)]


def _sorting_work(length: Integer) -> int:
    return 100 + 12 * interval(length)[1]


def sorted_start(values: Tensor, length: Integer, kind: str | None) -> Tensor:
    """A vector with its first `length` elements sorted."""
    function = sorter(values.dtype, kind == "stable", is_indirect=False)
    return call(function, (Address(0), Word(1), 0), values, as_tensor(length), updates=1, work=_sorting_work(length))[0]


def sorting_order(values: Tensor, places: Tensor, length: Integer, kind: str | None) -> Tensor:
    """The order that sorts the first `length` elements of a vector. `places` must start by counting that far."""
    function, arguments = sorter(values.dtype, kind == "stable", is_indirect=True), (Address(1), Address(0), Word(2), 0)
    return call(function, arguments, places, values, as_tensor(length), updates=2, work=2 * _sorting_work(length))[0]


def _sort(x: Any, *, specs: Sequence[Spec], kind: str | None) -> Any:
    # A network may swap zeros of different signs, which a stable sort must not.
    is_short = x.shape[-1] <= _FEW and x.dtype.kind != "c" and (kind is None or x.dtype.kind != "f")
    sort = _by_network if is_short else lambda row: [sorted_start(row, row.size, kind)]
    return over_stack(sort, x.shape[:-1], x, specs=specs)


def _argsort(x: Any, *, specs: Sequence[Spec], kind: str | None) -> Any:
    def order(row: Tensor) -> list[Tensor]:
        return [sorting_order(row, apply(IOTA, size=row.size), row.size, kind)]

    return over_stack(order, x.shape[:-1], x, specs=specs)


@functools.cache
def _ranks(kth: tuple[int, ...]) -> Array:
    """Kernels hold its address, so it is kept."""
    return np.array(kth, np.intp)


def _partition(is_indirect: bool, x: Tensor, *, specs: Sequence[Spec], kth: tuple[int, ...]) -> list[Tensor]:
    dtypes = (id(np.dtype(dtype.type)) for dtype in (x.dtype, specs[0].dtype))
    objects = ctypes.addressof(numpy_table().contents), *dtypes, id(_ranks(kth)), x.size // x.shape[-1], x.shape[-1]
    error, result = call(
        LATE.routine_address("partition"),
        (Address(0), Address(1), Address(2) if is_indirect else 0, objects),
        as_tensor(0),
        x,
        updates=1 if is_indirect else 2,
        outputs=specs if is_indirect else (),
        is_ordered=True,
        work=1000 + 8 * x.size,
    )
    return [apply(REQUIRE, result, apply(BROADCAST, error == 0, shape=result.shape), failure=_NO_MEMORY)]


def _transform(name: str, x: Tensor, *, specs: Sequence[Spec], n: int, norm: str) -> list[Any]:
    real = np.finfo(x.dtype).dtype
    is_scaled = norm == ("backward" if name.startswith("i") else "forward")
    scale = 1 / np.sqrt(real.type(n)) if norm == "ortho" else 1 / real.type(n) if is_scaled else 1
    ufunc = getattr(_POCKETFFT, f"rfft_n_{'odd' if n % 2 else 'even'}" if name == "rfft" else name)
    return gufunc(ufunc, x, filled(x.shape[:-1], scale, real), specs=specs)


EXPANSIONS: dict[Op, Callable[..., Any]] = {
    **{op: functools.partial(accumulate, ufunc=ufunc) for ufunc, op in ops.RUNNING.items()},
    **{op: functools.partial(_transform, op.name) for op in (ops.FFT, ops.IFFT, ops.RFFT, ops.IRFFT)},
    **{op: functools.partial(_partition, op is ops.ARGPARTITION) for op in (ops.PARTITION, ops.ARGPARTITION)},
    ops.ACCUMULATE: accumulate,
    ops.REDUCEAT: _reduceat,
    ops.SORT: _sort,
    ops.ARGSORT: _argsort,
}
