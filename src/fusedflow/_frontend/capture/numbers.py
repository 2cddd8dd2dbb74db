"""Arithmetic on Python's numbers, and `math`.

On numbers that the prologue reads, it is done there, by Python itself. On those that a kernel computes, it becomes
nodes, with a check wherever Python would raise an error or leave 64 bits.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.contexts import setting
from fusedflow._base.sizes import Size
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.integers import checked, integer_operation
from fusedflow._frontend.capture.sources import is_in_traced_body
from fusedflow._frontend.capture.step_numbers import computed_if_reached
from fusedflow._frontend.capture.type_tags import TAGS, place_among, tag_of_result
from fusedflow._frontend.capture.values import (
    MISSING,
    PYTHON_NUMBERS,
    Choice,
    Computed,
    Number,
    RaisedError,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.numpy.common import converted, with_check
from fusedflow._frontend.ops.c_functions import OF_MATH
from fusedflow._frontend.ops.indexing import IS_HELD_EXACTLY
from fusedflow._frontend.tracing.bounds import is_within, open_trace
from fusedflow._frontend.tracing.tape import TAPES
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, contents_of, snapshot
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.graph import Value
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.arithmetic import INEXACT_INT, WideIntError
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import DType, Spec

FLOAT64 = np.dtype(np.float64)
# With a scale and an offset below this, an ordinary int cannot wrap.
_SMALL = 2**30
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.invert)
_SHIFTS = (operator.lshift, operator.rshift)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.pow, operator.neg, operator.pos, operator.abs)
_NEVER_RAISING = (operator.add, operator.sub, operator.mul, operator.not_, bool, min, max, *_COMPARISONS)
# In arithmetic these behave alike, but for rounding.
_WIDE_TYPES = {bool, int, float, np.int64, np.float32, np.float64}
_MOST_TYPES = 16

_UFUNCS = {
    getattr(math, name): getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
    for name in """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh hypot fabs copysign degrees radians fmod isnan isinf isfinite""".split()
} | {math.pow: np.power}
_ROUNDINGS = {math.floor: np.floor, math.ceil: np.ceil, math.trunc: np.trunc, int: np.trunc, round: np.rint}
_OVERFLOWING = (np.exp, np.exp2, np.expm1, np.sinh, np.cosh, np.power, np.hypot)
_TOTAL = (np.cbrt, np.arctan, np.arctan2, np.tanh, np.arcsinh, np.fabs, np.copysign, np.degrees, np.radians)
_OUTSIDE_DOMAIN: dict[np.ufunc, Callable[[Any], Any]] = {
    np.sqrt: lambda x: x < 0,
    **dict.fromkeys((np.log, np.log2, np.log10), lambda x: x <= 0),
    **dict.fromkeys((np.sin, np.cos, np.tan), np.isinf),
}


def derive(capture: Capture, function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a pure function to constants and `Number`s, in the prologue."""
    operands = tuple(map(capture.settled, operands))
    numbers, prologue = [item for item in operands if type(item) is Number], capture.prologue
    if numbers and function is divmod:
        return derive(capture, operator.floordiv, *operands), derive(capture, operator.mod, *operands)
    may_raise = numbers and function not in _NEVER_RAISING
    if may_raise and (number := computed_if_reached(capture, function, operands)) is not None:
        return number
    try:
        value = natively(function, *(item.value if type(item) is Number else item for item in operands))
    except RaisedError:
        value = MISSING  # It raises for just these values, so they are pinned below.
    if not numbers or type(value) not in PYTHON_NUMBERS:
        return natively(function, *capture.plain(operands)) if numbers or value is MISSING else value
    symbol = prologue.call(function, *(x.symbol if type(x) is Number else prologue.constant(x) for x in operands))
    if function in (operator.pow, min, max):  # The type of the result depends on the values.
        prologue.guard_type(symbol)
    labels = frozenset().union(*(number.labels for number in numbers))
    return Number(symbol, value, labels, _origin(function, operands) if type(value) is int else None)


def _origin(function: Any, operands: Sequence[Any]) -> tuple[Number, int, int] | None:
    """Writes the result of an operation as a multiple of one int plus a constant, if it is that and both are small."""
    terms = [(x.origin or (x, 1, 0)) if type(x) is Number else (None, 0, x) for x in operands]
    base, *others = (base for base, _, _ in terms if base is not None)
    is_linear = function in (operator.add, operator.sub, operator.neg) or (function is operator.mul and not others)
    are_ints = type(base.value) is int and all(type(offset) is int for _, _, offset in terms)
    if not (is_linear and are_ints) or any(other.symbol != base.symbol for other in others):
        return None
    at_zero, at_one = (function(*(scale * at + offset for _, scale, offset in terms)) for at in (0, 1))
    return (base, at_one - at_zero, at_zero) if max(abs(at_zero), abs(at_one - at_zero)) < _SMALL else None


def is_scalar(value: Any) -> bool:
    """Whether it is a real number, of Python's or of NumPy's."""
    if is_tensor(value):
        return bool(value._is_scalar and value.dtype.kind != "c")
    real = value.value if type(value) in (Number, Size) else value
    return (
        type(value) is Computed
        or type(real) in (bool, int, float)
        or (is_constant(real) and isinstance(real, np.integer | np.floating | np.bool_))
    )


def is_computed(value: Any) -> bool:
    """Whether it is a scalar that depends on the data."""
    tensor = value.tensor if type(value) is Computed else value
    return is_tensor(tensor) and tensor._is_scalar and not _is_known(tensor)


def as_computed(capture: Capture, value: Any) -> Computed:
    if type(value) is Computed:
        return value
    if type(value) is Size:
        return Computed(as_tensor(value), (capture.type_of(value),))
    value = capture.settled(value)
    if type(real := value.value if type(value) is Number else value) is int and not -(2**63) <= real < 2**63:
        unsupported(f"the number {capture.plain(value)} does not fit 64 bits")
    if type(value) is Number:
        kind = type(value.value)
        return Computed(as_tensor(capture.inputs.number(value, None if kind is float else np.dtype(kind))), (kind,))
    tensor = as_tensor(value, np.dtype(type(value)) if type(value) in PYTHON_NUMBERS else None)
    if tensor.shape or tensor.dtype.kind == "c":
        unsupported(f"it needs one real number, not {tensor._spec}")
    kind = float if type(value) is WeakFloat else tensor.dtype.type if is_tensor(value) else type(value)
    return Computed(tensor, (kind,))


def typed_scalar(tensor: Any, types: Sequence[type], tag: Any = None) -> Any:
    """The stand-in for a scalar that has one of these types."""
    if len(distinct := tuple(dict.fromkeys(types))) > _MOST_TYPES:
        unsupported("a number may have too many types")
    if len(distinct) > 1:
        return Computed(tensor, distinct, tag)
    tensor = snapshot(converted(tensor, np.dtype(types[0])))
    tensor._is_scalar = True
    return Computed(tensor, (types[0],)) if types[0] in PYTHON_NUMBERS else tensor


def tag_of(number: Computed) -> Any:
    return TAGS[number.types[0]] if number.tag is None else number.tag


def _is_known(tensor: Tensor) -> bool:
    contents = contents_of(tensor)
    return not isinstance(contents, Value) or contents.node not in open_trace().unknown


def _checked(y: Any, operands: Sequence[Any], may_overflow: bool) -> Any:
    """Adds the checks of `math`, which raises rather than make a NaN from numbers or an infinity from finite ones."""
    had_nan = functools.reduce(operator.or_, map(np.isnan, operands))
    were_finite = functools.reduce(operator.and_, map(np.isfinite, operands))
    is_defined, is_bounded = ~np.isnan(y) | had_nan, ~np.isinf(y) | ~were_finite
    if may_overflow:
        return with_check(
            with_check(y, is_defined, ValueError, "math domain error"), is_bounded, OverflowError, "math range error"
        )
    return with_check(y, is_defined & is_bounded, ValueError, "math domain error")


def exactly(tensor: Any, dtype: DType) -> Any:
    """Converts a scalar, with a check that a 64-bit integer is not rounded."""
    result: Any = converted(tensor, dtype)
    is_at_risk = tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 8 and dtype.kind == "f"
    if not is_at_risk or is_within(tensor, -(2**53), 2**53):
        return result
    return with_check(result, abs(result) < 2.0**53, INEXACT_INT.error, INEXACT_INT.message)


def _fitting_int64(y: Any, estimate: Any) -> Any:
    return with_check(y, abs(estimate) < 2.0**62, WideIntError, "the number does not fit a 64-bit integer")


def scalar_operation(capture: Capture, function: Any, *values: Any) -> Any:
    """An operator on scalars of which some have Python's types, and some come from a kernel."""
    if function is divmod:
        return tuple(scalar_operation(capture, part, *values) for part in (operator.floordiv, operator.mod))
    if function not in (*_ARITHMETIC, *_DIVISIONS, *_COMPARISONS, *_BITWISE, *_SHIFTS):
        return natively(function, *capture.plain(values))
    operands = [as_computed(capture, value) for value in values]
    cases = list(itertools.product(*(operand.types for operand in operands)))
    with np.errstate(all="ignore"):
        types = [type(natively(function, *(kind(1) for kind in case))) for case in cases]
    stored = [operand.tensor.dtype for operand in operands]
    is_numpys = len(set(types)) == 1 and types[0] not in PYTHON_NUMBERS and function not in _COMPARISONS
    keeps_bools = function in _COMPARISONS or (function in _BITWISE and int not in types)  # `~True` is -2.
    dtype = np.result_type(*stored, *([] if keeps_bools else [INT64]))
    if is_numpys and (np.dtype(types[0]).kind == "f" or _WIDE_TYPES.issuperset(itertools.chain(*cases))):
        dtype = np.dtype(types[0])
    elif len(cases) > 1 and function not in _COMPARISONS and not _are_alike(function, cases, types, dtype):
        place = next(at for at, operand in enumerate(operands) if operand.tag is not None)
        options = tuple(typed_scalar(operands[place].tensor, [kind]) for kind in operands[place].types)
        choice = Choice(place_among(operands[place].types, operands[place].tag), options)
        return capture.call(function, *values[:place], choice, *values[place + 1 :])
    convert = exactly if function in _COMPARISONS else converted
    tensors: list[Any] = [convert(operand.tensor, dtype) for operand in operands]
    # The carry of `ff.scan` has no type in plain Python, so there it follows IEEE.
    is_pythons = any(kind in PYTHON_NUMBERS for kind in types) and not is_in_traced_body()
    if int in types and dtype.kind == "i":
        y = integer_operation(function, *(converted(tensor, INT64) for tensor in tensors))
    else:
        y = function(*tensors)
        if is_pythons and function in _DIVISIONS:
            is_nonzero = is_constant(values[1]) and bool(values[1])
            y = y if is_nonzero else checked(y, tensors[1] != 0, ZeroDivisionError, "division by zero")
        elif is_pythons and function is operator.pow:
            y = _checked_power(y, tensors, values[1])
    if len(set(types)) == 1:
        return typed_scalar(y, types)
    unions = [place for place, operand in enumerate(operands) if operand.tag is not None]
    results = {tuple(case[place] for place in unions): kind for case, kind in zip(cases, types, strict=True)}
    tag = tag_of_result([operands[place].tag for place in unions], results)
    if y.dtype.kind == "f" and any(issubclass(kind, int | np.integer) for kind in types):
        y = with_check(y, apply(IS_HELD_EXACTLY, y, tag), INEXACT_INT.error, INEXACT_INT.message)
    return typed_scalar(y, types, tag)


def _are_alike(function: Any, cases: Sequence[tuple[type, ...]], results: Sequence[type], dtype: DType) -> bool:
    """Whether one operation on the widest type serves all the types that the operands may have, but for rounding."""
    has_ints = any(int in case and not {float, np.float32, np.float64} & set(case) for case in cases)
    is_exact = (
        dtype.kind != "f"
        or not has_ints
        or function in (operator.add, operator.sub, operator.neg, operator.abs, operator.truediv)
    )
    wraps = int in itertools.chain(*cases) and np.int64 in results and function in _SHIFTS
    return (
        _WIDE_TYPES.issuperset([*results, *(kind for case in cases for kind in case if kind is not np.bool_)])
        and is_exact
        and not wraps
        and function not in (_BITWISE if dtype.kind == "f" else ())
    )


def _checked_power(y: Any, operands: Sequence[Any], exponent: Any) -> Any:
    if is_constant(exponent) and exponent >= 0 and float(exponent).is_integer():
        return with_check(y, ~np.isinf(y) | np.isinf(operands[0]), OverflowError, "the result is too large")
    return _checked(y, operands, may_overflow=True)


def promoted(capture: Capture, value: Number | Computed, others: Sequence[Any]) -> Any:
    """A number in the dtype that NumPy would give it beside these operands."""
    kinds = value.types if type(value) is Computed else (capture.type_of(value),)
    beside = [0.0 if type(x) is WeakFloat else x.dtype if is_tensor(x) else x for x in others]
    dtypes: set[DType] = {np.result_type(kind(0), *beside) for kind in kinds}
    if len(dtypes) > 1:
        unsupported("the dtype of the result depends on the data")
    dtype = dtypes.pop()
    if type(value) is Number:
        fits = dtype.kind not in "iu" or np.iinfo(dtype).min <= value.value <= np.iinfo(dtype).max
        return capture.inputs.number(value, dtype) if fits else capture.pin(value)
    assert isinstance(value, Computed)
    tensor = converted(value.tensor, dtype)
    is_narrowed = dtype.kind in "iu" and dtype != value.tensor.dtype and int in kinds
    if not is_narrowed or is_within(value.tensor, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)):
        return tensor
    return with_check(tensor, tensor == value.tensor, OverflowError, f"a Python integer is out of bounds for {dtype}")


@handles(float, int, bool, round, operator.index)
def _convert(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    if not args or kwargs:
        return natively(function, *capture.plain(args), **capture.plain(kwargs))
    value = args[0]
    if all(is_constant(arg) or type(arg) is Number for arg in args):
        return derive(capture, function, *args)
    if not is_tensor(value) and type(value) is not Computed:
        return capture.call(convert_object, function, *args)
    if function is bool and is_tensor(value) and value.size == 1:
        value = value.reshape(())
    if len(args) > 1 and function is round and capture.type_of(value) is not float:
        return capture.call(np.round, value, args[1])
    return _on_kernel_values(capture, function, [value, *args[1:]])


@handles(int.bit_length, int.bit_count)
def _count_bits(capture: Capture, method: Any, number: Any) -> Any:
    if type(number) is not Computed or number.types != (int,):
        return derive(capture, method, number if type(number) is Number else capture.plain(number))
    bits = integer_operation(operator.abs, number.tensor)
    for distance in (1, 2, 4, 8, 16, 32) if method is int.bit_length else ():
        bits = bits | bits >> distance
    return typed_scalar(np.bitwise_count(bits), [int])


def convert_object(function: Any, value: Any, *args: Any) -> Any:
    """Names the operation `float(value)`, or its like, on a user's object. `protocols` has its handler."""
    raise NotImplementedError


@handles(*(function for function in vars(math).values() if callable(function) and function is not math.prod))
def _math(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ in ("fsum", "dist", "sumprod"):
        columns = [list(capture.iterate(arg)) for arg in args]
        if function.__name__ == "sumprod" and any(map(is_computed, itertools.chain(*columns))):
            products = (capture.call(operator.mul, *pair) for pair in natively(list, zip(*columns, strict=True)))
            return functools.reduce(functools.partial(capture.call, operator.add), products, 0)
        function, args = _gathering(function, len(columns[0]), len(columns)), tuple(itertools.chain(*columns))
    if kwargs:
        function = functools.partial(function, **capture.plain(kwargs))
    if all(is_constant(arg) or type(arg) is Number for arg in args):
        return derive(capture, function, *args)
    return _on_kernel_values(
        capture, function, [x if is_tensor(x) or is_scalar(x) else capture.call(float, x) for x in args]
    )


def _gathering(function: Any, count: int, columns: int) -> Callable[..., Any]:
    """A function of sequences as one of their items."""
    return lambda *items: function(*([items[:count], items[count:]] if columns == 2 else [items]))


def _on_kernel_values(capture: Capture, function: Any, values: Sequence[Any]) -> Any:
    operands = [as_computed(capture, value) for value in values]
    tensors: list[Any] = [operand.tensor for operand in operands]
    is_integer = len(tensors) == 1 and np.can_cast(tensors[0].dtype, INT64) and np.bool_ not in operands[0].types
    if function in (int, operator.index) and is_integer and not _is_known(tensors[0]):
        return typed_scalar(tensors[0], [int])
    first, floats = tensors[0], [converted(tensor, FLOAT64) for tensor in tensors]
    if function is float or (function is bool and not _is_known(first)):
        return typed_scalar(converted(first, BOOL) if function is bool else floats[0], [function])
    if isinstance(ufunc := _UFUNCS.get(function), np.ufunc) and len(floats) == ufunc.nin:
        y = ufunc(*floats)
        if y.dtype == bool:
            return typed_scalar(y, [bool])
        if ufunc in _OUTSIDE_DOMAIN:
            return typed_scalar(
                with_check(y, ~_OUTSIDE_DOMAIN[ufunc](*floats), ValueError, "math domain error"), [float]
            )
        if ufunc in (np.exp, np.exp2, np.expm1):
            return typed_scalar(
                with_check(y, (y != np.inf) | (floats[0] == np.inf), OverflowError, "math range error"), [float]
            )
        return typed_scalar(y if ufunc in _TOTAL else _checked(y, floats, ufunc in _OVERFLOWING), [float])
    if function in (math.erf, math.erfc) and len(floats) == 1:
        return typed_scalar(apply(OF_MATH[function], *floats), [float])
    if function in (math.modf, math.frexp):
        parts = getattr(np, function.__name__)(*floats)
        return typed_scalar(parts[0], [float]), typed_scalar(parts[1], [float if function is math.modf else int])
    if function is math.log and len(floats) == 2:
        return capture.call(operator.truediv, *(_on_kernel_values(capture, function, [x]) for x in operands))
    if function is math.gcd and all(tensor.dtype.kind == "i" for tensor in tensors):
        sizes = (integer_operation(operator.abs, converted(tensor, INT64)) for tensor in tensors)
        return typed_scalar(functools.reduce(np.gcd, sizes), [int])
    if function is math.hypot:
        return functools.reduce(lambda a, b: _on_kernel_values(capture, function, [a, b]), operands, 0.0)
    samples = [
        value if is_constant(value) else operand.types[0](1) for value, operand in zip(values, operands, strict=True)
    ]
    kind: Any
    try:
        kind = type(function(*samples))
    except ValueError:
        kind = float
    if kind is not float and all(_is_known(tensor) for tensor in tensors):
        with setting(TAPES, ()):  # An integer has no derivative to lose.
            return natively(function, *capture.plain(tuple(operands)))
    if len(tensors) == 1 and (function in _ROUNDINGS or function is operator.index):
        whole = _ROUNDINGS[function](floats[0]) if first.dtype.kind == "f" else first
        return typed_scalar(first if first.dtype == INT64 else _fitting_int64(whole, floats[0]), [int])
    if kind not in (bool, int, float):
        unsupported(f"{function.__name__} of a computed number is not compiled")
    return typed_scalar(apply(_python_step(function, kind), *tensors), [kind])


@functools.lru_cache(maxsize=256)
def _python_step(function: Any, kind: Any) -> Op:
    """An op that calls one of Python's functions of numbers between kernels."""
    return Op(
        getattr(function, "__name__", "math"),
        lambda *arrays: np.array(function(*(array.item() for array in arrays)), kind),
        lambda *_: Spec((), np.dtype(kind)),
        may_fail=True,
    )
