"""Weakly typed tracers for Python's numbers. Using a float's concrete value specializes the trace to that value."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, contents_of, known_values, wrap
from fusedflow._frontend.tracing.trace import current_trace

# These ufuncs are traced, so that `0.5 * dt` does not cause a retrace for each `dt`.
_TRACED = {np.add, np.subtract, np.multiply, np.divide, np.power, np.negative, np.positive, np.absolute}
_ON_PYTHON: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.divmod: divmod,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}


class WeakFloat(Tensor):
    """A traced Python float. It is weakly typed, which means that it takes the dtype of the other operand."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # This makes `isinstance(dt, float)` true. A real subclass would let C code read the value unnoticed.
        return float

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        types = set(map(type, operands))
        if ufunc in _TRACED and types <= {WeakFloat, float, int, bool}:
            result = NUMPY_FUNCTIONS[ufunc](*operands)
            return wrap(contents_of(result), result._cell.trace, Contiguity.DENSE, is_scalar=True, cls=WeakFloat)
        if ufunc in _ON_PYTHON and not any(hasattr(kind, "__array_ufunc__") for kind in types - {WeakFloat}):
            # A loop carry has no concrete value.
            is_carried = any(type(item) is WeakFloat and known_values(item) is None for item in operands)
            if is_carried or (ufunc in (np.remainder, np.divmod) and active_tapes()):
                return super()._operate(ufunc, *operands)
            # Arithmetic, as with a Fraction, would lose a derivative, which float() checks. A comparison has none.
            value = float if ufunc in _TRACED else Tensor.item
            return _ON_PYTHON[ufunc](*(value(item) if type(item) is WeakFloat else item for item in operands))
        return super()._operate(ufunc, *operands)

    def _read(self) -> Tensor:
        return wrap(contents_of(self), self._cell.trace, Contiguity.DENSE, is_scalar=True)

    # Callers test for iteration and length to tell a number from an array.
    __iter__ = None  # type: ignore[assignment]

    @property
    def __len__(self) -> NoReturn:
        raise AttributeError

    real = property(lambda self: self)

    def __trunc__(self) -> int:
        return int(self)

    def __hash__(self) -> int:
        return hash(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __str__(self) -> str:
        return str(self.item())

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(float(self) if hasattr(float, name) else 0.0, name)


class WeakInt(Tensor):
    """A traced Python int, on its way to a function that gives it a dtype or hands it back to the user's code."""

    __slots__ = ()

    def _read(self) -> Tensor:
        return wrap(contents_of(self), self._cell.trace, Contiguity.DENSE, is_scalar=True)


def with_weak_type_of(value: Any, tensor: Tensor) -> Any:
    """Copies `tensor`, weakly typed if `value` is. Outside a trace, a Python float is returned unchanged."""
    if type(value) is float and current_trace() is None:
        return value
    kind = WeakFloat if type(value) in (float, WeakFloat) else None
    return wrap(contents_of(tensor), tensor._cell.trace, tensor._layout, tensor._is_scalar, kind)
