"""ndarray's methods and operators, each a call of the NumPy function that it stands for."""

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS

if TYPE_CHECKING:
    from fusedflow._frontend.tracing.tensor import Tensor

# What a graph calls the op of an operator, after TensorFlow.
_OPERATOR_NAMES: dict[Any, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.floor_divide: "floordiv",
    np.remainder: "mod", np.power: "pow", np.matmul: "matmul",
}  # fmt: skip


def _method(function: Any) -> Callable[..., "Tensor"]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return NUMPY_FUNCTIONS[function](self, *args, **kwargs)

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[[Any, Any], "Tensor"], ...]:
    """`a + b`, `b + a` and `a += b`, or their like."""

    def forward(self: Any, other: Any) -> Any:
        return self._operate(ufunc, self, other)

    def reflected(self: Any, other: Any) -> Any:
        return self._operate(ufunc, other, self)

    def in_place(self: Any, other: Any) -> Any:
        return forward(self, other) if self._is_scalar else NUMPY_FUNCTIONS[ufunc](self, other, out=self)

    return forward, reflected, in_place


def _unary(ufunc: np.ufunc) -> Callable[[Any], "Tensor"]:
    def method(self: Any) -> Any:
        return self._operate(ufunc, self)

    return method


class ArrayMethods:
    __slots__ = ()
    __hash__ = object.__hash__  # Tensors serve as dict keys, though `==` compares their elements.

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        if any(getattr(operand, "__array_ufunc__", True) is None for operand in operands):
            return NotImplemented  # NumPy's way for a class to claim the operator.
        return NUMPY_FUNCTIONS[ufunc](*operands, name=_OPERATOR_NAMES.get(ufunc))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __lt__, __gt__ = _operators(np.less)[:2]
    __le__, __ge__ = _operators(np.less_equal)[:2]
    __eq__: Any = _operators(np.equal)[0]
    __ne__: Any = _operators(np.not_equal)[0]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)

    sum, prod, max, min, any, all = map(_method, (np.sum, np.prod, np.max, np.min, np.any, np.all))
    argmax, argmin, mean, var, std = map(_method, (np.argmax, np.argmin, np.mean, np.var, np.std))
    ravel, squeeze, swapaxes, astype = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.astype))
    dot, round, take, repeat, trace = map(_method, (np.dot, np.round, np.take, np.repeat, np.trace))
    cumsum, cumprod, diagonal = map(_method, (np.cumsum, np.cumprod, np.diagonal))
    argsort, searchsorted = map(_method, (np.argsort, np.searchsorted))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))  # noqa: N815
    real, imag = property(_method(np.real)), property(_method(np.imag))
    flat = property(lambda self: self.reshape(-1))

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return NUMPY_FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return NUMPY_FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return NUMPY_FUNCTIONS[np.clip](self, min, max, out)

    def copy(self: Any, order: str = "C") -> Any:
        return self if self._is_scalar else NUMPY_FUNCTIONS[np.copy](self, order)

    def conjugate(self: Any) -> Any:
        return NUMPY_FUNCTIONS[np.conjugate](self) if self.dtype.kind == "c" else self

    conj = conjugate

    def flatten(self, order: str = "C") -> Any:
        return NUMPY_FUNCTIONS[np.reshape](self, -1, order, copy=True)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = NUMPY_FUNCTIONS[np.sort](self, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # It checks the version.
        return sys.modules["fusedflow.numpy"]

    def fill(self, value: Any) -> None:
        self[...] = value
