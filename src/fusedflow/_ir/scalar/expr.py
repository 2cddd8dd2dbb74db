"""Scalar expressions. Their primitives are all that a back end has to implement.

Operands of a primitive share one dtype, integers wrap, and floats round after every step. A float16 can only be moved
or reinterpreted. A complex number can be moved, added, subtracted, and taken apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fusedflow._base.locations import Location, located
from fusedflow._base.sizes import Size, SizedArray, as_int, computed
from fusedflow._base.walks import postorder

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)

Operand: TypeAlias = "Expr | complex"


def _operator(op: str, reflected: bool = False, dtype: np.dtype[Any] | None = None) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        operand = as_expr(other, self)
        return Expr(op, (operand, self) if reflected else (self, operand), dtype or self.dtype)

    return method


class Expr:
    """A node of a scalar computation. Equality is identity: compare values with `eq` and `ne`."""

    __slots__ = ("args", "dtype", "op", "payload")

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: np.dtype[Any], payload: Any = None) -> None:
        self.op, self.args, self.dtype, self.payload = op, args, dtype, payload

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    # On integers `/` truncates, and its divisor must be neither 0 nor -1.
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    # A shift must be by less than the width. It is arithmetic for signed integers.
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt", False, BOOL), _operator("lt", True, BOOL)
    __le__, __ge__ = _operator("le", False, BOOL), _operator("le", True, BOOL)
    eq, ne = _operator("eq", False, BOOL), _operator("ne", False, BOOL)

    def __neg__(self) -> Expr:
        return Expr("neg", (self,), self.dtype) if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ literal(~self.dtype.type(0), self.dtype)

    def __abs__(self) -> Expr:
        if self.is_float:
            return Expr("abs", (self,), self.dtype)
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no value yet: use select()")

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real(self) -> Expr:
        return self._part("real", 0) if self.is_complex else self

    @property
    def imag(self) -> Expr:
        return self._part("imag", 1) if self.is_complex else as_expr(0, self)

    def _part(self, op: str, place: int) -> Expr:
        return self.args[place] if self.op == "complex" else Expr(op, (self,), np.finfo(self.dtype).dtype)

    @property
    def bits(self) -> Expr:
        """The value reinterpreted as an unsigned integer."""
        return self.view(f"u{self.dtype.itemsize}")

    def view(self, dtype: DTypeLike) -> Expr:
        return self if self.dtype == dtype else Expr("bitcast", (self,), np.dtype(dtype))

    def astype(self, dtype: DTypeLike) -> Expr:
        """Converts the value. The result is unspecified if a float does not fit the integer type."""
        if self.dtype == dtype:
            return self
        if self.is_complex and dtype == BOOL:
            return self.real.ne(0) | self.imag.ne(0)
        return self.ne(0) if dtype == BOOL else Expr("cast", (self,), np.dtype(dtype))


def from_parts(real: Expr, imag: Expr) -> Expr:
    return Expr("complex", (real, imag), np.result_type(real.dtype, 1j))


def literal(value: Any, dtype: DTypeLike) -> Expr:
    """A constant that is compiled into the code. It is held as bytes, so that 0.0 and -0.0 differ, or as a symbol."""
    if type(value) in (Size, SizedArray) and dtype == INT64:
        return Expr("literal", (), INT64, as_int(value))
    array = computed(np.array, value, dtype)
    if array.dtype.kind == "c":
        return from_parts(*(literal(part, part.dtype) for part in (array.real, array.imag)))
    return Expr("literal", (), array.dtype, array if type(array) is SizedArray else array.tobytes())


_cached_literal = functools.lru_cache(maxsize=1024)(literal)


def literal_value(expr: Expr) -> Any:
    if type(expr.payload) is bytes:
        return np.frombuffer(expr.payload, expr.dtype).item()
    return expr.payload if type(expr.payload) is Size else computed(np.ndarray.item, expr.payload)


def as_expr(value: Operand, model: Expr) -> Expr:
    """Returns `value` as an expression of `model`'s dtype. A number becomes a literal."""
    if not isinstance(value, Expr):
        return _cached_literal(value, model.dtype) if type(value) is int else literal(value, model.dtype)
    assert value.dtype == model.dtype, f"{value.dtype} meets {model.dtype} without a cast"
    return value


def _common_exprs(*values: Operand) -> tuple[Expr, ...]:
    model = next(value for value in values if isinstance(value, Expr))
    return tuple(as_expr(value, model) for value in values)


def _function(op: str) -> Callable[..., Expr]:
    def function(*operands: Operand) -> Expr:
        args = _common_exprs(*operands)
        return Expr(op, args, args[0].dtype)

    return function


sqrt, floor, ceil, trunc, rint = map(_function, ("sqrt", "floor", "ceil", "trunc", "rint"))
fma, copysign, popcount = map(_function, ("fma", "copysign", "popcount"))
# It is a primitive because it needs a loop.
unsigned_gcd = _function("gcd")


def multiply_add(a: Any, b: Any, c: Any) -> Expr:
    """An `fma` whose product may be rounded, on a processor that has no such instruction."""
    return Expr("fma", (exact := fma(a, b, c)).args, exact.dtype, "or rounded")


def fusible_product(a: Expr, b: Expr) -> Expr:
    """`a * b`, marked so that a sum may contract it into a fused multiply-add."""
    return Expr("mul", (a, as_expr(b, a)), a.dtype, "fusible")


def is_fusible_product(expr: Expr) -> bool:
    return expr.op == "mul" and expr.payload == "fusible"


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    assert isinstance(condition, Expr), "`==` compares expressions by identity. Use .eq() and .ne() for their values"
    args = _common_exprs(if_true, if_false)
    return Expr("select", (condition, *args), args[0].dtype)


def rarely(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """A `select` whose condition is unlikely: `if_true` is computed only if some lane of the vector needs it."""
    return Expr("rarely", (condition, if_true, as_expr(if_false, if_true)), if_true.dtype)


def libm(name: str, *args: Expr) -> Expr:
    """Calls the C library's float64 function on each lane in turn. It is meant for slow paths."""
    return Expr("libm", tuple(arg.astype(np.float64) for arg in args), np.dtype(np.float64), name).astype(args[0].dtype)


def c_call(address: int, *args: Expr) -> Expr:
    """Like `libm`, for the pure C function at an address. It takes these operands as they are, and gives a float64."""
    return Expr("libm", (Expr("address", (), INT64, address), *args), np.dtype(np.float64), None)


class Failure(NamedTuple):
    """The exception to raise if a check in a kernel fails."""

    error: type[Any]
    message: str

    def at(self, location: Location) -> Failure:
        return Failure(self.error, computed(located, self.message, location))

    def exception(self) -> Any:
        """Makes the exception without calling `__init__`, since a user's class may expect other arguments."""
        return self.error.__new__(self.error, self.message)


def require(condition: Expr, value: Expr, failure: Failure) -> Expr:
    """Evaluates to `value`, but if `condition` is false for any element, the run raises `failure`."""
    return Expr("require", (condition, value), value.dtype, failure)


class Routine:
    """A function whose calls are single `call` nodes, until a back end inlines or replaces them."""

    def __init__(self, body: Callable[..., Expr], dtype: np.dtype[Any] | None) -> None:
        # The kernel cache knows a routine by its name, and notices an edit only in this package.
        assert body.__module__.startswith(__package__), f"the routine {body.__name__} belongs in {__package__}"
        functools.update_wrapper(self, body)
        self.__wrapped__, self._dtype = body, dtype

    def __call__(self, *args: Expr) -> Expr:
        return Expr("call", args, self._dtype or args[0].dtype, self.__wrapped__)

    def is_called_by(self, expr: Expr) -> bool:
        return expr.payload is self.__wrapped__


def routine(body: Callable[..., Expr]) -> Routine:
    """Makes a routine whose result has the dtype of its first operand."""
    return Routine(body, None)


def predicate(body: Callable[..., Expr]) -> Routine:
    return Routine(body, BOOL)


def walk(roots: Iterable[Expr]) -> Iterable[Expr]:
    return postorder(roots, attrgetter("args"))


def unknown(dtype: np.dtype[Any]) -> Expr:
    """A placeholder operand, for inspecting the body of an op."""
    return Expr("unknown", (), dtype)


# Rough costs, where an addition is 1.
_COSTS = dict.fromkeys(("literal", "unknown", "constant", "bitcast", "complex", "real", "imag"), 0)
_COSTS |= {"read": 2, "div": 5, "sqrt": 6, "gcd": 100}


def own_cost(expr: Expr) -> int:
    if expr.op == "call":
        return _routine_cost(expr.payload, *[arg.dtype for arg in expr.args])
    return _COSTS.get(expr.op, 1) * (2 if expr.is_complex else 1)


def cost(roots: Iterable[Expr]) -> int:
    """Estimates both the run time and the code size of evaluating `roots`."""
    return sum(map(own_cost, walk(roots)))


@functools.cache
def _routine_cost(body: Callable[..., Expr], *dtypes: np.dtype[Any]) -> int:
    usual = postorder([body(*map(unknown, dtypes))], lambda expr: expr.args[::2] if expr.op == "rarely" else expr.args)
    return sum(map(own_cost, usual))


class Rewriter:
    """Rebuilds expressions with new leaves. It hash-conses them, so equal results of any calls are one object."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, Expr] = {}

    def __call__(
        self, roots: Iterable[Expr], leaf: Callable[[Expr], Expr], inner: Callable[[Expr], Expr] = lambda expr: expr
    ) -> dict[Expr, Expr]:
        new: dict[Expr, Expr] = {}
        for old in walk(roots):
            args = tuple([new[arg] for arg in old.args])
            expr = inner(Expr(old.op, args, old.dtype, old.payload)) if args else leaf(old)
            new[old] = self._shared.setdefault((expr.op, expr.args, expr.dtype, expr.payload), expr)
        return new
