"""Running totals, reductions over segments, sorting and Fourier transforms."""

import functools
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.ops.elementwise import OF_UFUNC, body_of, partial_derivatives
from fusedflow._frontend.ops.indexing import ADD_AT, positions
from fusedflow._frontend.ops.rules import (
    Axes,
    all_batched,
    expansion,
    filled,
    lower_to_function,
    over_leading_axes,
    product_of_zeros,
)
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op, Rule, RunningTotal
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Array, Spec
from fusedflow._ir.structural import BROADCAST
from fusedflow.errors import NoGradientError


def _on_last_axis(gradient: Rule) -> Rule:
    def rule(*arrays: Any, axis: int, **attrs: Any) -> Any:
        return np.moveaxis(gradient(*(np.moveaxis(x, axis, -1) for x in arrays), **attrs), -1, axis)

    return rule


def _in_blocks(ufunc: np.ufunc, node: Node, length: int) -> list[Value] | None:
    """Totals each block by itself, and then combines it with the running total of the blocks before it."""
    if ufunc is np.multiply and node.specs[0].dtype.kind in "fc":
        return None  # A block's product may overflow where the running one does not.
    axis, shape = node.attrs["axis"], node.specs[0].shape
    before, after, count = shape[:axis], shape[axis:][1:], -(-shape[axis] // length)

    def cut(x: Any, *parts: slice) -> Any:
        return x[(*[slice(None)] * len(before), *parts)]

    def totals(x: Any) -> list[Any]:
        # What fills the last block reaches no result.
        filler = cut(x, slice(count * length - shape[axis]))
        padded: Any = np.concatenate([x, filler], axis) if filler.size else x
        within = apply(node.op, padded.reshape(*before, count, length, *after), axis=axis)
        carried = cut(within, slice(-1), slice(-1, None))
        carried = apply(node.op, carried, axis=axis - 1) if count > 2 else carried
        whole = np.concatenate([cut(within, slice(1)), ufunc(carried, cut(within, slice(1, None)))], axis - 1)
        return [cut(whole.reshape(*before, count * length, *after), slice(shape[axis]))]

    return lower_to_function(node, totals)


def _running_op(name: str, ufunc: np.ufunc, gradient: Rule, has_library: bool = False) -> Op:
    """Defines a running total along the attribute `axis`, which counts from the end."""
    return over_leading_axes(
        name,
        lambda x, *, axis: ufunc.accumulate(x, axis, x.dtype),
        lambda x, *, axis: x,
        gradient=_on_last_axis(gradient),
        fuses_as=RunningTotal(body_of(OF_UFUNC[ufunc]), functools.partial(_in_blocks, ufunc)),
        linear=ufunc is np.add,
        library=(lambda xp, x, *, axis: getattr(xp, name)(x, axis, x.dtype)) if has_library else None,
    )


def _shifted(x: Any, by: int, fill: int) -> Any:
    """Shifts the last axis to the right, or to the left if `by` is negative, and pads it with `fill`."""
    filler = np.full_like(x[..., : abs(by)], fill)
    return np.concatenate([filler, x[..., :-by]] if by > 0 else [x[..., -by:], filler], -1)


def _accumulate_gradient(g: Any, y: Any, x: Any, *, ufunc: np.ufunc) -> Any:
    """Solves `total[i] = g[i] + slope[i + 1] * total[i + 1]` by recursive doubling, which never divides."""
    of_total, of_item = partial_derivatives(ufunc, y[..., :-1], x[..., 1:])
    total, factor = g, np.concatenate([of_total, np.zeros_like(x[..., :1])], -1)
    for span in (1 << level for level in range(max(x.shape[-1] - 1, 0).bit_length())):
        total, factor = total + factor * _shifted(total, -span, 0), factor * _shifted(factor, -span, 0)
    return total * np.concatenate([np.ones_like(x[..., :1]), of_item], -1)


def _scatter_add_rows(g: Any, sources: Any, length: int | None = None) -> Any:
    """Scatter-adds each row of `g` at the indices in the same row of `sources`."""
    rows, shape = (positions(g.shape, axis) for axis in range(g.ndim - 1)), (*g.shape[:-1], length or g.shape[-1])
    return apply(ADD_AT, filled(shape, 0, g.dtype), g, *rows, apply(BROADCAST, sources, shape=g.shape), path=())


def _cumulative_extremum_gradient(g: Any, y: Any, x: Any) -> Any:
    """The gradient of `cummax` and `cummin` goes to the latest element that equals the running extreme."""
    latest: Any = np.where(x == y, positions(x.shape, x.ndim - 1), 0)
    return _scatter_add_rows(g, apply(CUMMAX, latest, axis=-1))


CUMSUM: Op = _running_op("cumsum", np.add, lambda g, y, x: apply(CUMSUM, g[..., ::-1], axis=-1)[..., ::-1], True)
CUMPROD = _running_op("cumprod", np.multiply, functools.partial(_accumulate_gradient, ufunc=np.multiply), True)
CUMMAX: Op = _running_op("cummax", np.maximum, _cumulative_extremum_gradient)
CUMMIN = _running_op("cummin", np.minimum, _cumulative_extremum_gradient)
RUNNING = {np.add: CUMSUM, np.multiply: CUMPROD, np.maximum: CUMMAX, np.minimum: CUMMIN}
# The running total of any other ufunc whose result has the dtype of its operands.
ACCUMULATE = over_leading_axes(
    "accumulate",
    lambda x, *, ufunc, axis: ufunc.accumulate(x, axis, x.dtype),
    lambda x, **_: x,
    gradient=_on_last_axis(_accumulate_gradient),
)


def _sum_over_members(term: Rule, starts: Any, length: int, total: Any, is_by_segment: bool) -> Any:
    """Adds `term(segments, places)` to `total`, for each element of each segment of `reduceat`.

    Segments overlap where their indices fall. So only the data knows how many terms there are, and a loop takes them in
    blocks. One block is enough if none overlap.
    """
    counts = np.maximum(np.concatenate([starts[1:], [length]]) - starts, 1)
    ends, width = np.cumsum(counts), length + len(starts)

    def add_block(block: Any, total: Any) -> Any:
        wanted = block * width + positions((width,), 0)
        members = np.minimum(wanted, ends[-1] - 1)
        segments = np.searchsorted(ends, members, "right")
        places = (starts + counts - ends)[segments] + members
        terms = np.where(wanted == members, term(segments, places), 0)
        return total + _scatter_add_rows(terms, segments if is_by_segment else places, total.shape[-1])

    return LATE.fori_loop(add_block, 0, (ends[-1] - 1) // width + 1, total)


def _reduceat_gradient(g: Any, y: Any, x: Any, starts: Any, *, ufunc: np.ufunc) -> tuple[Any, None]:
    if ufunc not in (np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp):
        raise NoGradientError(located(f"{ufunc.__name__}.reduceat has no gradient"))
    if not y.size:
        return None, None

    def wins(segments: Any, places: Any) -> Any:
        return (x[..., places] == y[..., segments]).astype(g.dtype)

    def term(segments: Any, places: Any) -> Any:
        share: Any = 1
        if ufunc is np.logaddexp:
            share = np.exp(x[..., places] - y[..., segments])
        elif ufunc is np.multiply:
            zeros = (whole[..., segments] - part[..., places] for whole, part in zip(sums, own, strict=True))
            share = product_of_zeros(*zeros) / others[..., places]
        elif ufunc is not np.add:
            share = wins(segments, places)
        return g[..., segments] * share

    if ufunc is np.multiply:
        others: Any = np.where(x == 0, 1, x)
        own: Any = (x == 0).astype(INT64), np.where(x == 0, x, 0)
        sums: Any = [apply(REDUCEAT, part, starts, ufunc=np.add) for part in own]
        g = g * apply(REDUCEAT, others, starts, ufunc=ufunc)
    elif ufunc not in (np.add, np.logaddexp):
        g = g / np.maximum(_sum_over_members(wins, starts, x.shape[-1], np.zeros_like(g), True), 1)
    return _sum_over_members(term, starts, x.shape[-1], np.zeros_like(x), False), None


def _batched_reduceat(inputs: Any, axes: Axes, *, ufunc: np.ufunc) -> tuple[Tensor, int]:
    if axes[1] is None:
        return apply(REDUCEAT, *inputs, ufunc=ufunc), 0
    # Each lane's rows are laid end to end, with one more index for where they stop.
    batched: Any = all_batched(inputs, axes)
    x, starts = (np.moveaxis(each, 0, -2) for each in batched)
    *outer, lanes, length = x.shape
    padded = np.concatenate([x, x[..., :1]], -1).reshape(*outer, -1)
    ends = np.pad(starts, [(0, 0), (0, 1)], constant_values=length) + positions((lanes, 1), 0) * (length + 1)
    found: Any = apply(REDUCEAT, padded, ends.reshape(-1), ufunc=ufunc)  # type: ignore[arg-type]
    return found.reshape(*outer, lanes, -1)[..., :-1], len(outer)


# It reduces along the last axis. The indices are a vector, and are in range.
REDUCEAT: Op = Op(
    "reduceat",
    lambda x, starts, *, ufunc: ufunc.reduceat(x, starts, -1, x.dtype),
    lambda x, starts, *, ufunc: Spec((*x.shape[:-1], *starts.shape), x.dtype),
    expand=expansion,
    gradient=_reduceat_gradient,
    batch=_batched_reduceat,
)

# These work along the last axis. A `kind` is "stable" or None.
ARGSORT = over_leading_axes(
    "argsort",
    lambda x, *, kind: x.argsort(kind=kind),
    lambda x, *, kind: Spec(x.shape, INT64),
    library=lambda xp, x, *, kind: xp.argsort(x, kind="stable"),
)
SORT = over_leading_axes(
    "sort",
    lambda x, *, kind: np.sort(x, kind=kind),
    lambda x, *, kind: x,
    gradient=lambda g, y, x, *, kind: _scatter_add_rows(g, apply(ARGSORT, x, kind="stable")),
    library=lambda xp, x, *, kind: xp.sort(x),
)


def _partition_gradient(g: Any, y: Any, x: Any, *, kth: tuple[int, ...]) -> Any:
    """NumPy's `partition` and `argpartition` leave different orders, so the elements are matched up by their ranks."""
    ranked = np.take_along_axis(g, apply(ARGSORT, y, kind="stable"), -1)  # type: ignore[arg-type]
    return _scatter_add_rows(ranked, apply(ARGSORT, x, kind="stable"))


PARTITION = over_leading_axes("partition", np.partition, lambda x, *, kth: x, gradient=_partition_gradient)
ARGPARTITION = over_leading_axes("argpartition", np.argpartition, lambda x, *, kth: Spec(x.shape, INT64))


def _transform(name: str, result: Rule, gradient: Rule) -> Op:
    """Defines an FFT op. The caller has already padded or truncated the operand for a transform of `n` points."""

    def library(xp: Any, x: Array, *, n: int, norm: str) -> Any:
        if name == "irfft" and xp is not np:  # NumPy ignores these imaginary parts, and cuFFT does not always.
            x = x.copy()
            for edge in (0,) if n % 2 else (0, -1):  # The zero and Nyquist frequencies.
                x.imag[..., edge] = 0
        return getattr(xp.fft, name)(x, n, norm=norm)

    return over_leading_axes(name, functools.partial(library, np), result, gradient=gradient, library=library)


def _irfft_gradient(g: Any, _y: Any, x: Any, *, n: int, norm: str) -> Any:
    """Counts each frequency twice, for its conjugate, except the zero and Nyquist frequencies."""
    weights = np.where(2 * np.arange(x.shape[-1]) % n, 2, 1).astype(g.dtype)
    return apply(RFFT, g, n=n, norm=INVERSE_NORMS[norm]).conj() * weights


INVERSE_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
FFT: Op = _transform("fft", lambda x, **_: x, lambda g, y, x, **attrs: apply(FFT, g, **attrs))
IFFT: Op = _transform("ifft", lambda x, **_: x, lambda g, y, x, **attrs: apply(IFFT, g, **attrs))
RFFT: Op = _transform(
    "rfft",
    lambda x, *, n, norm: Spec((*x.shape[:-1], n // 2 + 1), np.result_type(x.dtype, 1j)),
    lambda g, y, x, *, n, norm: np.fft.fft(g, n, norm=norm).real,
)
IRFFT = _transform("irfft", lambda x, *, n, norm: Spec((*x.shape[:-1], n), np.finfo(x.dtype).dtype), _irfft_gradient)

OPS = (*RUNNING.values(), ACCUMULATE, REDUCEAT, ARGSORT, SORT, PARTITION, ARGPARTITION, FFT, IFFT, RFFT, IRFFT)
