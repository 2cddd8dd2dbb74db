"""Elementwise ops that have no vector form, and call a C function in each lane."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._frontend.ops.elementwise import OpList
from fusedflow._ir.op import Op
from fusedflow._ir.scalar.expr import c_call, libm
from fusedflow._ir.spec import DType

OPS = OpList()
_C_NUMBERS = {ctypes.c_double, ctypes.c_float, ctypes.c_int, ctypes.c_int64}


def _of_libm(function: Callable[[float], float], c_name: str, on_error: Callable[[float], float], *rules: Any) -> Op:
    def scalar(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return on_error(x)

    def evaluate(x: Any) -> Any:
        return np.vectorize(scalar, [float])(x).astype(x.dtype)

    listed = OPS if rules else OpList()  # Those that have no gradient serve only within the bodies of ops.
    return listed.op(f"c_{c_name}", evaluate, lambda dtype: dtype, functools.partial(libm, c_name), *rules)


def _erf_gradient(g: Any, _y: Any, x: Any) -> Any:
    return g * (2 / math.sqrt(math.pi)) * np.exp(-x * x)


OF_MATH = {
    math.erf: _of_libm(math.erf, "erf", float, _erf_gradient),
    math.erfc: _of_libm(math.erfc, "erfc", float, lambda g, y, x: _erf_gradient(-g, y, x)),
    math.lgamma: _of_libm(math.lgamma, "lgamma", lambda _: math.inf),
    math.gamma: _of_libm(math.gamma, "tgamma", lambda x: math.nan if x <= -1 else math.copysign(math.inf, x)),
}


def of_pointer(pointer: Any) -> tuple[Op, list[DType]] | None:
    """The op for a pure ctypes function of numbers that gives a double, and its operands' dtypes."""
    if pointer.restype is not ctypes.c_double or not set(pointer.argtypes or [None]) <= _C_NUMBERS:
        return None
    body = functools.partial(c_call, ctypes.cast(pointer, ctypes.c_void_p).value or 0)
    op = OpList().op("c_call", np.vectorize(pointer, [float]), lambda *_: np.dtype(float), body)
    return op, list(map(np.dtype, pointer.argtypes))
