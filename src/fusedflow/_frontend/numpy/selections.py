"""`x[mask]` for a mask that depends on the data. It keeps every element, and the mask says which of them count."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import as_axes, converted, required, reshaped, stretched
from fusedflow._frontend.numpy.offsets import are_equal
from fusedflow._frontend.ops.reductions import highest, lowest
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    Traced,
    as_tensor,
    assign,
    contents_of,
    snapshot,
    traced_value,
    wrap,
)
from fusedflow._ir.spec import Shape
from fusedflow.errors import ShapeError, TraceError

_TOTALS = {"sum", "prod", "any", "all", "mean", "var", "std", "nansum", "nanprod", "nanmean", "nanvar", "nanstd"}
_EXTREMES = {"max": lowest, "amax": lowest, "min": highest, "amin": highest}


class UnknownLengthError(TraceError):
    """A selection reached code that needs its length."""


def _refuse() -> NoReturn:
    uses = "It can feed elementwise ops, reductions, and assignment under the same mask. Or use np.where"
    raise UnknownLengthError(located(f"the length of x[mask] depends on the data. {uses}"))


class Selection(Traced):
    __slots__ = ("_axis", "_mask")

    #: It has one axis, and is as long as the selected axis of the full contents.
    _mask: Tensor
    #: Counted from the end, as broadcasting does.
    _axis: int

    shape = property(lambda _: _refuse())
    size = property(lambda self: self._mask.sum() * (self._spec.size // max(len(self._mask), 1)))

    def _read(self) -> Tensor:
        _refuse()

    def __repr__(self) -> str:
        return f"Tensor(<traced, selected by a mask>, dtype={self.dtype})"

    __str__ = __repr__

    def _in_full(self) -> Any:
        """Every element. A write to it is a write to the selection."""
        full = wrap(contents_of(self), self._cell.trace, Layout.UNKNOWN)
        full._cell = self._cell
        return full

    def _lined_up(self) -> Any:
        """The mask, shaped to broadcast against the full contents."""
        return reshaped(self._mask, (len(self._mask), *[1] * (-1 - self._axis)))

    def _like(self, full: Tensor) -> "Selection":
        return _selection(full, self._mask, self._axis)

    def _indexed(self, parts: Sequence[Any]) -> Any:
        first, *rest = parts
        if self._axis == -self.ndim and isinstance(first, Selection) and first.dtype == bool and not rest:
            _check_masks(self._mask, first._mask)
            if first.ndim == 1:
                return _selection(self._in_full(), self._mask & first._in_full(), self._axis)
        is_basic = all(part is None or isinstance(part, int | slice) for part in rest)
        if self._axis == -self.ndim and isinstance(first, slice) and first == slice(None) and is_basic:
            view = _selection(kept := self._in_full()[parts], self._mask, -kept.ndim)
            self._cell.entangle(view._cell)  # It is a copy here, so after a write to one the other cannot be used.
            return view
        _refuse()


def _selection(full: Tensor, mask: Tensor, axis: int) -> Selection:
    own = snapshot(full)
    selection: Any = wrap(contents_of(own), own._cell.trace, Layout.UNKNOWN, cls=Selection)
    selection._mask, selection._axis = mask, axis
    return selection  # type: ignore[no-any-return]


def _check_masks(first: Tensor, second: Tensor) -> None:
    if not are_equal(traced_value(first), traced_value(second)):
        message = "these are selected by different masks, so their lengths may differ. Use one mask for both"
        raise TraceError(located(message))


def _flat(mask: Tensor) -> Tensor:
    return snapshot(mask if mask.ndim == 1 else reshaped(mask, (mask.size,)))


def _merged(shape: Shape, axis: int, count: int) -> Shape:
    return (*shape[:axis], math.prod(shape[axis : axis + count]), *shape[axis + count :])


def select(x: Any, mask: Tensor, axis: int, result_axis: int) -> Selection:
    """`mask` covers the axes of `x` from `axis` on. In its place may stand selected integers."""
    full: Any
    if isinstance(mask, Selection):
        if mask.dtype == bool or mask.ndim > 1:
            _refuse()
        full, mask = np.take(x, np.where(mask._mask, mask._in_full(), 0), axis), mask._mask
    else:
        full = reshaped(x, _merged(x.shape, axis, mask.ndim))
    return _selection(np.moveaxis(full, axis, result_axis), _flat(mask), result_axis - full.ndim)


def assign_selected(x: Tensor, mask: Tensor, axis: int, result_axis: int, value: Any) -> None:
    if isinstance(mask, Selection):
        _refuse()
    old = select(x, mask, axis, result_axis)
    if not isinstance(value, Selection):
        value = converted(value, x.dtype)
        if value.ndim >= -old._axis and (count := value.shape[old._axis]) != 1:
            value = old._like(_spread(value, count, old))
    new = elementwise(lambda old, new: stretched(converted(new, x.dtype), old.shape), (old, value), {})._in_full()
    assign(x, reshaped(np.moveaxis(np.where(old._lined_up(), new, old._in_full()), result_axis, axis), x.shape))


def _spread(values: Any, count: int, onto: Selection) -> Any:
    """One value for each selected place, in order."""
    message = f"{count} values cannot be assigned, since the mask selects another number of places"
    mask: Any = onto._mask
    places = required(np.maximum(np.cumsum(mask) - 1, 0), mask.sum() == count, ShapeError, message)
    source = values if count else np.zeros_like(onto._in_full())
    return np.take(source, places, onto._axis, mode="clip")


def elementwise(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], guard: Callable[..., Any] | None = None
) -> Any:
    """Applies `function` to all elements. `guard(mask, function, operands)` keeps it from failing on the others."""
    outs = kwargs["out"] if isinstance(kwargs.get("out"), tuple) else ()
    given = [*args, *kwargs.values(), *outs]
    model = next(item for item in given if isinstance(item, Selection))

    def in_full(item: Any) -> Any:
        if isinstance(item, Selection):
            _check_masks(model._mask, item._mask)
            return item._in_full() if item._axis == model._axis else _refuse()
        if item is outs:
            return tuple(map(in_full, outs))
        shape = as_tensor(item).shape if isinstance(item, Tensor | np.ndarray | list | tuple) else ()
        return item if len(shape) < -model._axis or shape[model._axis] == 1 else _refuse()

    operands, keywords = list(map(in_full, args)), {name: in_full(item) for name, item in kwargs.items()}

    def call(*operands: Any) -> Any:
        return function(*operands, **keywords)

    result = guard(model._lined_up(), call, operands) if guard else call(*operands)

    def selected(full: Tensor) -> Any:
        itself = (item for item in given if isinstance(item, Selection) and item._cell is full._cell)
        return next(itself, model._like(full))

    return tuple(map(selected, result)) if isinstance(result, tuple) else selected(result)


def _safe_exponent(mask: Tensor, power: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A negative power of an integer is an error."""
    base, exponent, *rest = operands
    is_risky = isinstance(exponent, Tensor) and exponent.dtype.kind == "i"
    return power(base, np.where(mask, exponent, 1) if is_risky else exponent, *rest)


def _reduced(name: str, function: Callable[..., Any], a: Any, axis: Any = None, **keywords: Any) -> Any:
    if not isinstance(a, Selection) or keywords.keys() & {"out", "where", "mean"}:
        _refuse()
    full, mask = a._in_full(), a._lined_up()
    if axis is not None and a.ndim + a._axis not in (axes := as_axes(axis, a.ndim)):
        dropped = 0 if keywords.get("keepdims") else sum(other > a.ndim + a._axis for other in axes)
        return _selection(function(full, axis, **keywords), a._mask, a._axis + dropped)
    if name == "count_nonzero":
        return function((full != 0) & mask, axis, **keywords)
    if name in _TOTALS or "initial" in keywords:
        return function(full, axis, where=mask, **keywords)
    result = function(full, axis, where=mask, initial=_EXTREMES[name](a.dtype), **keywords)
    return required(result, mask.any(), ShapeError, f"{name} of no elements is undefined, and the mask selects none")


def on_selections(name: str, is_elementwise: bool, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For a call of a NumPy function that was refused since an argument is a selection."""
    if is_elementwise:
        return elementwise(function, args, kwargs, _safe_exponent if name == "power" else None)
    if name in (*_TOTALS, *_EXTREMES, "count_nonzero") and len(args) <= 2:
        return _reduced(name, function, *args, **kwargs)
    if name in ("dot", "matmul", "vecdot", "inner") and [getattr(x, "ndim", 0) for x in args] == [1, 1] and not kwargs:
        products = (args[0].conj() if name == "vecdot" else args[0]) * args[1]
        return products.sum(dtype=products.dtype)
    _refuse()
