"""Ufuncs and other elementwise functions. They turn type promotion and broadcasting into explicit ops."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import (
    FUNCTIONS,
    as_dtype,
    as_operand,
    broadcast_together,
    check_cast,
    converted,
    implements,
    result_dtype,
    weak_type,
    write_out,
)
from fusedflow._frontend.numpy.creation import new_layout, zeros_like
from fusedflow._frontend.numpy.fallback import on_numpy, unsupported
from fusedflow._frontend.ops import elementwise, transcendental
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, identity_copy, possible_view_of, snapshot
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import BOOL
from fusedflow._ir.spec import DType, supported_dtype
from fusedflow.errors import DTypeError, InvalidArgumentError, NotSupportedError

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}


def _loop_operands(ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: Any, casting: Any) -> list[Tensor]:
    """Converts the inputs to the dtypes of the inner loop that NumPy would select."""
    operands = [as_operand(item) for item in inputs]
    if ufunc in _COMPARISONS:
        operands = [_comparable(*operands), _comparable(*operands[::-1])]
    kinds = [weak_type(item) or item.dtype for item in operands]
    loop = _loop_dtypes(ufunc, None if dtype is None else as_dtype(dtype), casting, *kinds)
    return [converted(item, kind) for item, kind in zip(operands, loop, strict=True)]


@functools.lru_cache(maxsize=4096, typed=True)  # `typed` is needed since `np.dtype(float) == float`.
def _loop_dtypes(ufunc: np.ufunc, dtype: DType | None, casting: Any, *kinds: Any) -> tuple[DType, ...]:
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    try:
        loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=signature, casting=casting)
    except TypeError:
        names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        wanted = "" if dtype is None else f" with dtype={dtype}"
        raise DTypeError(located(f"{ufunc.__name__} is not defined for {names}{wanted}")) from None
    if any(kind.kind == "O" for kind in loop):  # NumPy selects the object loop to compare two Python ints.
        loop = (np.dtype(np.int64),) * ufunc.nin
    return tuple(map(supported_dtype, loop[: ufunc.nin]))


def _comparable(item: Any, other: Any) -> Any:
    """Replaces a Python int by an infinity if it is out of range for the integer array that it is compared with."""
    if type(item) is int and isinstance(other, Tensor) and other.dtype.kind in "iu":
        limits = np.iinfo(other.dtype)
        if not limits.min <= item <= limits.max:
            return np.inf if item > 0 else -np.inf
    return item


def as_ufunc(ufunc: np.ufunc, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `compute` a ufunc's calling convention. It receives broadcast operands in the inner loop's dtypes."""

    def call(
        *args: Any, out: Any = None, where: Any = True, dtype: Any = None, casting: str = "same_kind", **rest: Any
    ) -> Any:
        if rest.keys() - {"order", "subok"} or not ufunc.nin <= len(args) <= ufunc.nargs:
            given = ", ".join([f"{len(args)} positional arguments", *(f"{name}=" for name in rest)])
            raise NotSupportedError(located(f"{ufunc.__name__} cannot be called with {given}"))
        outs = args[ufunc.nin :] or (out if isinstance(out, tuple) else (out,) * ufunc.nout)
        operands = _loop_operands(ufunc, args[: ufunc.nin], dtype, casting)
        is_uniform_power = ufunc is np.power and operands[1].size == 1 and operands[1].dtype.kind == "f"
        how = functools.partial(apply, transcendental.UNIFORM_POWER) if is_uniform_power else compute
        results = how(*broadcast_together(operands))
        delivered = [
            write_out(_masked(result, target, where, casting), target, casting)
            for result, target in zip(results if ufunc.nout > 1 else (results,), outs, strict=True)
        ]
        return tuple(delivered) if ufunc.nout > 1 else delivered[0]

    return call


def _masked(result: Tensor, out: Any, mask: Any, casting: str) -> Any:
    if mask is True:
        return result
    if out is None:  # NumPy leaves the other elements unset.
        return where(mask, result, result.dtype.type(0))
    check_cast(result.dtype, out.dtype, casting)
    return where(mask, converted(result, supported_dtype(out.dtype)), out)


def ufunc_of(op: Op) -> Callable[..., Any]:
    """Returns the implementation of the ufunc that dispatches to `op`."""
    assert isinstance(op.implements, np.ufunc)
    return as_ufunc(op.implements, functools.partial(apply, op))


FUNCTIONS[np.divmod] = as_ufunc(np.divmod, lambda a, b: (a // b, a % b))
FUNCTIONS[np.modf] = as_ufunc(np.modf, lambda x: (apply(elementwise.FRACTION, x), np.trunc(x)))
FUNCTIONS[np.frexp] = as_ufunc(np.frexp, lambda x: (apply(elementwise.MANTISSA, x), apply(elementwise.EXPONENT, x)))


@implements(np.where)
def where(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return FUNCTIONS[np.nonzero](condition)
    if len(choices) != 2:
        raise InvalidArgumentError(located("np.where takes a condition and two choices"))
    operands = [as_operand(choice) for choice in choices]
    dtype = result_dtype(operands)
    # An out-of-range Python int wraps around in np.where, whereas a ufunc would reject it.
    values = [
        converted(as_tensor(item) if type(item) is int and dtype.kind in "iu" else item, dtype) for item in operands
    ]
    return snapshot(apply(elementwise.WHERE, *broadcast_together([converted(condition, BOOL), *values])))


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Any:
    a = as_tensor(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype.kind in "iu":
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    bounds = {limit: as_operand(bound) for limit, bound in ((np.maximum, low), (np.minimum, high)) if bound is not None}
    dtype = result_dtype([a, *bounds.values()]) if dtype is None else as_dtype(dtype)
    # If +0 and -0 tie, NumPy returns the element when both bounds are scalars, and otherwise the bound.
    keeps_element = len(bounds) == 2 and all(getattr(bound, "size", 1) == 1 for bound in bounds.values())
    result: Any = converted(a, dtype) if bounds else identity_copy(a)
    for limit, bound in bounds.items():
        result = limit(converted(bound, dtype), result) if keeps_element else limit(result, converted(bound, dtype))
    return write_out(result, out)


@implements(np.astype)
def astype(x: Any, /, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Tensor:
    tensor, dtype = as_tensor(x), as_dtype(dtype)
    check_cast(tensor.dtype, dtype, casting)
    if tensor.dtype == dtype and not copy and order == "K":
        return tensor
    result = snapshot(
        identity_copy(tensor) if tensor.dtype == dtype else converted(tensor, dtype), new_layout(order, tensor)
    )
    result._is_scalar = tensor._is_scalar
    return result


@implements(np.round, np.around)
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    a = as_tensor(a)
    if a.dtype.kind in "iu" and decimals >= 0:
        return write_out(identity_copy(a), out)
    if decimals == 0:
        return write_out(np.rint(a), out)
    if a.dtype.kind == "c":
        return write_out(_complex(round(a.real, decimals), round(a.imag, decimals)), out)
    if a.dtype.kind == "b":
        return write_out(on_numpy(np.round, (a, decimals), {}, unsupported(f"rounding {a.dtype} to decimals")), out)
    scale = float(f"1e{abs(decimals)}")
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return write_out(converted(rounded, a.dtype), out)


@implements(np.real)
def real(val: Any) -> Tensor:
    val = as_tensor(val)
    return _complex_part(val, elementwise.REAL) if val.dtype.kind == "c" else val


@implements(np.imag)
def imag(val: Any) -> Tensor:
    val = as_tensor(val)
    return _complex_part(val, elementwise.IMAG) if val.dtype.kind == "c" else zeros_like(val)


def _complex(real: Any, imaginary: Any) -> Any:
    return apply(elementwise.COMPLEX, as_tensor(real), as_tensor(imaginary))


def _complex_part(x: Tensor, part: Op) -> Tensor:
    return possible_view_of(x, snapshot(apply(part, x), min(x._layout, Contiguity.ORDERED)))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_tensor(z)
    radians = np.arctan2(z.imag, z.real)
    return radians * (180 / np.pi) if deg else radians


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    def cleaned(part: Any) -> Any:
        limits, found = np.finfo(part.dtype), part
        for is_odd, given, default in (
            (part != part, nan, 0),
            (part == np.inf, posinf, limits.max),
            (part == -np.inf, neginf, limits.min),
        ):
            found = where(is_odd, converted(default if given is None else given, part.dtype), found)
        return found

    a = as_tensor(x)
    result = (
        _complex(cleaned(a.real), cleaned(a.imag)) if a.dtype.kind == "c" else cleaned(a) if a.dtype.kind == "f" else a
    )
    return result.copy("K")[()] if copy or a._is_scalar else write_out(result, x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = as_operand(a), as_operand(b)
    a, b = (converted(x, result_dtype([a, b, 1.0])) for x in (a, b))
    is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | np.isnan(a) & np.isnan(b) if equal_nan else is_close


implements(np.allclose)(lambda *args, **options: isclose(*args, **options).all())


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = as_tensor(x)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, as_tensor(p), zeros_like(x))


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle: Any = np.pi * as_tensor(x)
    angle = np.where(angle != 0, angle, np.finfo(angle.dtype).eps)
    return np.sin(angle) / angle
