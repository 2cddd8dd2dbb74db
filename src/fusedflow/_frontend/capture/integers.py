"""Python's ints in kernels. They are 64 bits wide, with a check wherever the range of a result is not known to fit."""

import operator
from typing import Any

import numpy as np

from fusedflow._base.walks import postorder
from fusedflow._frontend.numpy.common import converted, with_check
from fusedflow._frontend.ops.indexing import CHECKED_INT, CHECKED_PRODUCT
from fusedflow._frontend.tracing.bounds import decided, declare, interval, is_at_most, is_within, open_trace
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.scalar.arithmetic import INT_OVERFLOW, PYTHON_INT_LIMIT

# Adding at most this much needs no check, because no loop runs for long enough to use up the margin beyond the limit.
_SMALL, _MARGIN = 256, 2**58
# The low bits of these operators' results depend only on the low bits of their operands.
_MODULAR = [getattr(operator, name) for name in "add sub mul neg invert and_ or_ xor lshift".split()]


def is_ordinary(value: Tensor | int) -> bool:
    """Whether an integer is known to be one that arithmetic can start from."""
    return is_within(value, -PYTHON_INT_LIMIT - 2 * _MARGIN, PYTHON_INT_LIMIT + 2 * _MARGIN)


def declare_ordinary(value: Tensor) -> None:
    declare(value, -PYTHON_INT_LIMIT - _MARGIN, PYTHON_INT_LIMIT + _MARGIN)


def checked(value: Any, holds: Any, error: type[Exception], message: str) -> Any:
    """`with_check` for scalars, which leaves out a check that cannot fail."""
    return value if decided(holds) else with_check(value, holds, error, message)


def _fitted(value: Any) -> Any:
    return value if is_within(value, -PYTHON_INT_LIMIT, PYTHON_INT_LIMIT) else apply(CHECKED_INT, value)


def _product(a: Any, b: Any) -> Any:
    corners = [x * y for x in interval(a) for y in interval(b)]
    return a * b if max(map(abs, corners)) <= PYTHON_INT_LIMIT else apply(CHECKED_PRODUCT, a, b)


def _power(base: Any, exponent: Any) -> Any:
    low, high = interval(exponent)
    if low == high and 0 <= low <= 4:
        return as_tensor(1) if not low else base if low == 1 else _product(_power(base, as_tensor(low - 1)), base)
    # With a negative exponent, Python's result is a float.
    size = abs(converted(base, np.dtype(float))) ** converted(exponent, np.dtype(float))
    exponent = with_check(exponent, (exponent >= 0) & (size < 2.0**61), INT_OVERFLOW.error, INT_OVERFLOW.message)
    return _fitted(base**exponent)


def _remainder(a: Any, b: Any) -> Any:
    """An index that goes round by at most one turn, as in `(i + 1) % n`, needs no division."""
    if is_at_most(1, b) and is_at_most(a, b, 1) and is_at_most(-b, a):
        return a if is_at_most(0, a) else np.where(a < 0, a + b, a)[()]
    if is_at_most(1, b) and is_at_most(0, a) and is_at_most(a - b, b, 1):
        return np.where(a < b, a, a - b)[()]
    return a % b


def _mask_of(function: Any, operand: Tensor) -> Any:
    """If the operator keeps only some low bits of its other operand: a mask of those, and otherwise None."""
    if function is operator.and_:
        return operand if is_at_most(0, operand) else None
    low, high = interval(operand) if function is operator.mod else (0, 0)
    return low - 1 if low == high and low > 0 and low.bit_count() == 1 else None


def integer_operation(function: Any, *operands: Any) -> Any:
    """An operator of Python's ints, on int64 tensors.

    A hash such as `a * b & 0xFFFFFFFF` may leave 64 bits on the way. That needs no check, since its low bits are right.
    """
    trace = open_trace()
    values = list(map(traced_value, operands))
    bits: list[Any] = [tensor_of(trace.intervals.low_bits.get(value, value)) for value in values]
    for place in (0, 1) if function is operator.and_ else (0,) if function is operator.mod else ():
        other = 1 - place
        if values[place] in trace.intervals.low_bits and (mask := _mask_of(function, operands[other])) is not None:
            _excuse(values[place])
            return bits[place] & mask
    first = len(trace.nodes)
    result = _checked_operation(function, *operands)
    has_checks = any(node.op in (CHECKED_INT, CHECKED_PRODUCT) for node in trace.nodes[first:])
    if function in _MODULAR and (has_checks or not trace.intervals.low_bits.keys().isdisjoint(values)):
        count = [operands[1]] if function is operator.lshift else bits[1:]
        trace.intervals.low_bits[traced_value(result)] = traced_value(function(bits[0], *count))
    return result


def _excuse(value: Value) -> None:
    """Lets the checks for overflow that lead to a value be left out, unless something else uses it."""
    trace = open_trace()

    def sources(node: Node) -> list[Node]:
        return [x.node for x in node.inputs if x in trace.intervals.low_bits or x.node.op is CHECKED_INT]

    trace.optional.update(postorder([value.node], sources))


def _checked_operation(function: Any, *operands: Any) -> Any:
    if function in (operator.and_, operator.or_, operator.xor, operator.invert, operator.pos):
        return function(*operands)
    if function in (operator.lshift, operator.rshift):
        count = checked(operands[1], operands[1] >= 0, ValueError, "negative shift count")
        if function is operator.rshift:
            return operands[0] >> count
        count = checked(count, count < 62, INT_OVERFLOW.error, INT_OVERFLOW.message)
        low, high = interval(count)
        if low == high:
            return _product(operands[0], as_tensor(1 << low))
        factor = as_tensor(1) << count
        declare(factor, 1, 2 ** min(max(high, 0), 61) + 1)
        return _product(operands[0], factor)
    a, *rest = (operand if is_ordinary(operand) else _fitted(operand) for operand in operands)
    if function in (operator.neg, operator.abs):
        return function(a)
    (b,) = rest
    if function in (operator.floordiv, operator.mod):
        b = checked(b, b != 0, ZeroDivisionError, "integer division or modulo by zero")
        return _remainder(a, b) if function is operator.mod else a // b
    if function in (operator.add, operator.sub):
        is_small = is_within(a, -_SMALL, _SMALL) or is_within(b, -_SMALL, _SMALL)
        return function(a, b) if is_small else _fitted(function(a, b))
    return _product(a, b) if function is operator.mul else _power(a, b)
