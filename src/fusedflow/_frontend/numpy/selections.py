"""`x[mask]` for a traced mask. To keep shapes static, the result holds every element, together with the mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import as_axes, broadcasted, converted, reshaped, with_check
from fusedflow._frontend.numpy.offsets import are_equal
from fusedflow._frontend.ops.reductions import highest, lowest
from fusedflow._frontend.tracing.cells import Contiguity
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
_PRODUCTS = {"dot", "matmul", "vecdot", "inner"}
#: The functions that accept a selection, apart from the elementwise ones.
REDUCING_FUNCTIONS = {*_TOTALS, *_EXTREMES, *_PRODUCTS, "count_nonzero"}


class SelectionError(TraceError):
    """A selection was put to a use that needs its elements side by side."""


def _refuse() -> NoReturn:
    uses = "It can feed elementwise ops, reductions, and assignment under the same mask. Or use np.where"
    raise SelectionError(located(f"the length of x[mask] depends on the data. {uses}"))


class Selection(Traced):
    """The result of `x[mask]`, whose length along one axis is known only at run time."""

    __slots__ = ("_axis", "_mask")

    #: A vector as long as the selected axis of the unmasked contents.
    _mask: Tensor
    #: The selected axis, as a negative index, so that broadcasting does not change it.
    _axis: int

    shape = property(lambda _: _refuse())
    size = property(lambda self: self._mask.sum() * (self._spec.size // max(self._mask.size, 1)))

    def _read(self) -> Tensor:
        _refuse()

    def __repr__(self) -> str:
        return f"Tensor(<traced, selected by a mask>, dtype={self.dtype})"

    __str__ = __repr__

    def _unmasked(self) -> Any:
        """All the elements, selected or not. The result shares the selection's cell, so writes go through."""
        full = wrap(contents_of(self), self._cell.trace, Contiguity.UNKNOWN)
        full._cell = self._cell
        return full

    def _broadcastable_mask(self) -> Any:
        """The mask, reshaped to broadcast against the unmasked contents."""
        return reshaped(self._mask, (self._mask.size, *[1] * (-1 - self._axis)))

    def _like(self, full: Tensor) -> "Selection":
        return _selection(full, self._mask, self._axis)

    def _indexed(self, parts: Sequence[Any]) -> Any:
        first, *rest = parts
        if self._axis == -self.ndim and isinstance(first, Selection) and first.dtype == bool and not rest:
            _check_masks(self._mask, first._mask)
            if first.ndim == 1:
                return _selection(self._unmasked(), self._mask & first._unmasked(), self._axis)
        is_basic = all(part is None or isinstance(part, int | slice) for part in rest)
        if self._axis == -self.ndim and isinstance(first, slice) and first == slice(None) and is_basic:
            view = _selection(kept := self._unmasked()[parts], self._mask, -kept.ndim)
            self._cell.mark_may_alias(view._cell)  # NumPy gives a view, but this is a copy.
            return view
        _refuse()


def _selection(full: Tensor, mask: Tensor, axis: int) -> Selection:
    own = snapshot(full)
    selection: Any = wrap(contents_of(own), own._cell.trace, Contiguity.UNKNOWN, cls=Selection)
    selection._mask, selection._axis = mask, axis
    return selection  # type: ignore[no-any-return]


def _check_masks(first: Tensor, second: Tensor) -> None:
    if not are_equal(traced_value(first), traced_value(second)):
        message = "these are selected by different masks, so their lengths may differ. Use one mask for both"
        raise SelectionError(located(message))


def _flat(mask: Tensor) -> Tensor:
    return snapshot(mask if mask.ndim == 1 else reshaped(mask, (mask.size,)))


def _merged(shape: Shape, axis: int, count: int) -> Shape:
    return (*shape[:axis], math.prod(shape[axis : axis + count]), *shape[axis + count :])


def select(x: Any, mask: Tensor, axis: int, result_axis: int) -> Selection:
    """Applies `mask` to the axes of `x` from `axis` on. `mask` may also be a selection of integer indices."""
    full: Any
    if isinstance(mask, Selection):
        if mask.dtype == bool or mask.ndim > 1:
            _refuse()
        full, mask = np.take(x, np.where(mask._mask, mask._unmasked(), 0), axis), mask._mask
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
    new = elementwise(lambda old, new: broadcasted(converted(new, x.dtype), old.shape), (old, value), {})._unmasked()
    assign(
        x, reshaped(np.moveaxis(np.where(old._broadcastable_mask(), new, old._unmasked()), result_axis, axis), x.shape)
    )


def _spread(values: Any, count: int, onto: Selection) -> Any:
    """Spreads `values` over the selected positions in order, and checks at run time that the counts match."""
    message = f"{count} values cannot be assigned, since the mask selects another number of places"
    mask: Any = onto._mask
    places = with_check(np.maximum(np.cumsum(mask) - 1, 0), mask.sum() == count, ShapeError, message)
    source = values if count else np.zeros_like(onto._unmasked())
    return np.take(source, places, onto._axis, mode="clip")


def elementwise(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], guard: Callable[..., Any] | None = None
) -> Any:
    """Applies `function` to every element, selected or not.

    If given, `guard(mask, function, operands)` makes the call, and keeps it from failing on unselected elements.
    """
    outs = kwargs["out"] if isinstance(kwargs.get("out"), tuple) else ()
    given = [*args, *kwargs.values(), *outs]
    model = next(item for item in given if isinstance(item, Selection))

    def unmasked(item: Any) -> Any:
        if isinstance(item, Selection):
            _check_masks(model._mask, item._mask)
            return item._unmasked() if item._axis == model._axis else _refuse()
        if item is outs:
            return tuple(map(unmasked, outs))
        shape = as_tensor(item).shape if isinstance(item, Tensor | np.ndarray | list | tuple) else ()
        return item if len(shape) < -model._axis or shape[model._axis] == 1 else _refuse()

    operands, keywords = list(map(unmasked, args)), {name: unmasked(item) for name, item in kwargs.items()}

    def call(*operands: Any) -> Any:
        return function(*operands, **keywords)

    result = guard(model._broadcastable_mask(), call, operands) if guard else call(*operands)

    def selected(full: Tensor) -> Any:
        itself = (item for item in given if isinstance(item, Selection) and item._cell is full._cell)
        return next(itself, model._like(full))

    return tuple(map(selected, result)) if isinstance(result, tuple) else selected(result)


def _safe_exponent(mask: Tensor, power: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Replaces unselected integer exponents by 1, since a negative one would raise an error."""
    base, exponent, *rest = operands
    is_risky = isinstance(exponent, Tensor) and exponent.dtype.kind == "i"
    return power(base, np.where(mask, exponent, 1) if is_risky else exponent, *rest)


def _reduced(name: str, function: Callable[..., Any], a: Any, axis: Any = None, **keywords: Any) -> Any:
    if not isinstance(a, Selection) or keywords.keys() & {"out", "where", "mean"}:
        _refuse()
    full, mask = a._unmasked(), a._broadcastable_mask()
    if axis is not None and a.ndim + a._axis not in (axes := as_axes(axis, a.ndim)):
        dropped = 0 if keywords.get("keepdims") else sum(other > a.ndim + a._axis for other in axes)
        return _selection(function(full, axis, **keywords), a._mask, a._axis + dropped)
    if name == "count_nonzero":
        return function((full != 0) & mask, axis, **keywords)
    if name in _TOTALS or "initial" in keywords:
        return function(full, axis, where=mask, **keywords)
    result = function(full, axis, where=mask, initial=_EXTREMES[name](a.dtype), **keywords)
    return with_check(result, mask.any(), ShapeError, f"{name} of no elements is undefined, and the mask selects none")


def has_selection(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    outs = kwargs["out"] if isinstance(kwargs.get("out"), tuple) else ()
    return Selection in map(type, (*args, *kwargs.values(), *outs))


def on_selections(
    name: str, is_elementwise: bool, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls an elementwise function, or one of `REDUCING_FUNCTIONS`, with a selection among its arguments."""
    if is_elementwise:
        return elementwise(function, args, kwargs, _safe_exponent if name == "power" else None)
    if name in (*_TOTALS, *_EXTREMES, "count_nonzero") and len(args) <= 2:
        return _reduced(name, function, *args, **kwargs)
    if name in _PRODUCTS and [getattr(x, "ndim", 0) for x in args] == [1, 1] and not kwargs:
        products = (args[0].conj() if name == "vecdot" else args[0]) * args[1]
        return products.sum(dtype=products.dtype)
    _refuse()
