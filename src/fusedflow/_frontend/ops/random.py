"""The Philox4x32-10 generator (Salmon, Moraes, Dror and Shaw, 2011), written for both arrays and scalar expressions."""

import math
from typing import Any

import numpy as np

from fusedflow._frontend.ops.elementwise import OpList
from fusedflow._ir.scalar.expr import libm

_LOW = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def _philox(key: Any, low: Any, high: Any, *, word: int) -> Any:
    """The lower or upper uint64 of the random block for a 128-bit counter. Only each local's low 32 bits matter."""
    a, b, c, d, first_key, second_key = low, low >> 32, high, high >> 32, key, key >> 32
    for _ in range(10):
        left, right = (a & _LOW) * _MULTIPLIERS[0], (c & _LOW) * _MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ b ^ first_key, right, (left >> 32) ^ d ^ second_key, left
        first_key, second_key = first_key + _KEY_STEPS[0], second_key + _KEY_STEPS[1]
    return (c & _LOW) | (d << 32) if word else (a & _LOW) | (b << 32)


def _high_product(a: Any, b: Any) -> Any:
    """The upper 64 bits of the 128-bit product `a * b`."""
    middle = (a >> 32) * (b & _LOW) + (((a & _LOW) * (b & _LOW)) >> 32)
    other = (a & _LOW) * (b >> 32) + (middle & _LOW)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32)


def _below(high: Any, low: Any, bound: Any) -> Any:
    """`bound` times a 128-bit fraction, rounded down. The bias is under 2**-64, so no rejection step is needed."""
    rest = high * bound
    return _high_product(high, bound) + (rest + _high_product(low, bound) < rest).astype(np.uint64)


OPS = OpList()
PHILOX = OPS.op("philox", _philox, lambda dtype, *_, word: dtype, _philox)
BELOW = OPS.op("random_below", _below, lambda dtype, *_: dtype, _below)
# The C library's logarithm, whose every bit NumPy's legacy streams depend on.
C_LOG = OPS.op("c_log", np.vectorize(math.log, otypes=[float]), lambda dtype: dtype, lambda x: libm("log", x), None)
