"""Symbolic comparison of traced values: structural equality, and constant differences between indices."""

from collections import Counter

import numpy as np

from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._ir.graph import Value
from fusedflow._ir.structural import CONSTANT, IDENTITY, PARAMETER, uniform_constant


def _unmarked(value: Value) -> Value:
    while value.node.op is IDENTITY:
        value = value.node.inputs[0]
    return value


def _is_same_array(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or ((a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes())


def are_equal(first: Value, second: Value) -> bool:
    """Whether two values are structurally equal, as two separately written copies of `x > 0` are."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = map(_unmarked, pending.pop())
        if a == b or (a, b) in seen:
            continue
        seen.add((a, b))
        if a.node.op is not b.node.op or a.node.op is PARAMETER or a.node.op.effectful or a.position != b.position:
            return False
        if a.node.op is CONSTANT:
            if not _is_same_array(a.node.attrs["value"], b.node.attrs["value"]):
                return False
        elif a.node.attrs != b.node.attrs or len(a.node.inputs) != len(b.node.inputs):
            return False
        pending += zip(a.node.inputs, b.node.inputs, strict=True)
    return True


def known_difference(first: Tensor, second: Tensor) -> int | None:
    """Returns `first - second` if it is provably constant, as for the integer scalars `2 * (i + 1)` and `2 * i`."""
    terms, total = Counter[Value](), 0
    pending = [(traced_value(first), 1), (traced_value(second), -1)]
    while pending:
        value, weight = pending.pop()
        node = _unmarked(value).node
        numbers = [uniform_constant(source) for source in node.inputs]
        if value.spec.dtype.kind not in "iu" or value.spec.shape:
            return None
        if (number := uniform_constant(value)) is not None:
            total += weight * int(number)
        elif node.op.implements in (np.add, np.subtract):
            pending += zip(node.inputs, (weight, weight if node.op.implements is np.add else -weight), strict=True)
        elif node.op.implements is np.multiply and (numbers[0] is not None or numbers[1] is not None):
            side = int(numbers[0] is None)
            pending.append((node.inputs[1 - side], weight * int(numbers[side])))  # type: ignore[arg-type]
        else:
            terms[next((term for term in terms if are_equal(term, value)), value)] += weight
    return None if any(terms.values()) else total
