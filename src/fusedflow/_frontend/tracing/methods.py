"""ndarray's methods, operators and dispatch protocols, all of which forward to the table of NumPy functions."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np

from fusedflow._base.structure import leaves_of
from fusedflow._frontend.tracing.dispatch import LATE, NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.neighbours import foreign_packages, left_to

_T = TypeVar("_T")

# The default op name for each operator in a user's graph, as in TensorFlow.
_OPERATOR_NAMES: dict[Any, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.floor_divide: "floordiv",
    np.remainder: "mod", np.power: "pow", np.matmul: "matmul",
}  # fmt: skip


class _Method(Protocol):
    """The type of a method that takes any arguments and returns its owner's array type."""

    def __get__(self, instance: "ArrayMethods[_T]", owner: object, /) -> Callable[..., _T]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def _method(function: Any) -> _Method:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return NUMPY_FUNCTIONS[function](self, *args, **kwargs)

    if function not in (operator.getitem, operator.setitem):
        method.__doc__ = f"`np.{function.__name__}`, applied to this tensor."
    return cast(_Method, method)


def _operators(ufunc: np.ufunc) -> "tuple[Callable[[ArrayMethods[_T], Any], _T], ...]":
    """Returns an operator's forward, reflected and in-place methods, such as `__add__`, `__radd__` and `__iadd__`."""

    def forward(self: Any, other: Any) -> Any:
        return self._operate(ufunc, self, other)

    def reflected(self: Any, other: Any) -> Any:
        return self._operate(ufunc, other, self)

    def in_place(self: Any, other: Any) -> Any:
        return forward(self, other) if self._is_scalar else NUMPY_FUNCTIONS[ufunc](self, other, out=self)

    return forward, reflected, in_place


def _unary(ufunc: np.ufunc) -> "Callable[[ArrayMethods[_T]], _T]":
    def method(self: Any) -> Any:
        return self._operate(ufunc, self)

    return method


def _call_unlisted(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    return LATE.call_unlisted(function, name, args, kwargs)


def _implementation(function: Any, name: str) -> Callable[..., Any]:
    if ours := NUMPY_FUNCTIONS.get(function):
        return ours
    module = getattr(function, "__module__", None)
    return functools.partial(_call_unlisted, function, f"{module}.{name}" if module else name)


class ArrayMethods(Generic[_T]):
    """A mixin that provides ndarray's interface. Its type parameter is the array type that its methods return."""

    __slots__ = ()
    __hash__ = object.__hash__  # Tensors serve as dict keys, though `==` compares their elements.

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        if any(getattr(operand, "__array_ufunc__", True) is None for operand in operands):
            return NotImplemented  # This is how a class opts out of ufuncs, to handle the operator itself.
        if foreign_packages(operands):
            return ufunc(*operands)
        return NUMPY_FUNCTIONS[ufunc](*operands, name=_OPERATOR_NAMES.get(ufunc))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        ours = _implementation(function, ufunc.__name__ if function is ufunc else f"{ufunc.__name__}.{method}")
        if packages := foreign_packages((*inputs, *kwargs.get("out", ()))):
            return left_to(packages, function, ours, inputs, kwargs)
        return ours(*inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        ours = _implementation(function, function.__name__)
        if len(types) > 1 and (packages := foreign_packages(leaves_of((args, kwargs)), "__array_function__")):
            return left_to(packages, function, ours, args, kwargs)
        return ours(*args, **kwargs)

    def _fallback_method(self, name: str) -> Callable[..., Any]:
        """Looks up an ndarray method that has no op, and therefore works only on concrete values."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            is_about_memory = name in ("strides", "flags", "base", "data", "ctypes")
            hint = ". It has no memory layout of its own" if is_about_memory else ""
            raise AttributeError(f"'Tensor' object has no attribute {name!r}{hint}")

        def method(array: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        return functools.partial(_call_unlisted, method, f".{name}()", self)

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
    argpartition, nonzero = map(_method, (np.argpartition, np.nonzero))
    dot, round, take, repeat, trace = map(_method, (np.dot, np.round, np.take, np.repeat, np.trace))
    cumsum, cumprod, diagonal = map(_method, (np.cumsum, np.cumprod, np.diagonal))
    argsort, searchsorted = map(_method, (np.argsort, np.searchsorted))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))  # noqa: N815
    real, imag = property(_method(np.real)), property(_method(np.imag))
    flat = property(lambda self: self.reshape(-1), doc="The elements as a vector, in C order.")

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        """`np.reshape`, with the shape as a tuple or as separate arguments."""
        return NUMPY_FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        """`np.transpose`, with the axes as a tuple or as separate arguments."""
        return NUMPY_FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """Limits the elements to the interval from `min` to `max`, as `np.clip` does."""
        return NUMPY_FUNCTIONS[np.clip](self, min, max, out)

    def copy(self: Any, order: str = "C") -> Any:
        """Returns a tensor with the same values, which later writes to this one do not affect."""
        return self if self._is_scalar else NUMPY_FUNCTIONS[np.copy](self, order)

    def conjugate(self: Any) -> Any:
        """Returns the complex conjugate, or the tensor itself if it is real."""
        return NUMPY_FUNCTIONS[np.conjugate](self) if self.dtype.kind == "c" else self

    conj = conjugate

    def flatten(self, order: str = "C") -> Any:
        """Returns a copy of the elements as a vector."""
        return NUMPY_FUNCTIONS[np.reshape](self, -1, order, copy=True)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        """Sorts the tensor in place. It takes the arguments of `np.sort`."""
        self[...] = NUMPY_FUNCTIONS[np.sort](self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        """Partitions the tensor in place. It takes the arguments of `np.partition`."""
        self[...] = NUMPY_FUNCTIONS[np.partition](self, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # It checks the version.
        return sys.modules["fusedflow.numpy"]

    def fill(self, value: Any) -> None:
        """Sets every element to `value`."""
        self[...] = value
