"""`cmath` on numbers that a kernel computes. NumPy's functions have the same branch cuts, but never raise."""

import cmath
import math
import operator
from typing import Any

import numpy as np

from fusedflow._frontend.capture.complexes import as_complex128, python_complex
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.numbers import derive, typed_scalar
from fusedflow._frontend.capture.values import Number, is_constant

_UFUNCS = {
    getattr(cmath, name): getattr(np, name)
    for name in "exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split()
}
_TESTS = {cmath.isnan: np.isnan, cmath.isinf: np.isinf, cmath.isfinite: np.isfinite}


@handles(*_UFUNCS, *_TESTS, cmath.phase, cmath.polar, cmath.rect, cmath.isclose)
def _cmath(capture: Capture, function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return capture.unknown(function, *args, **kwargs)
    is_plain = all(is_constant(arg) or type(arg) is Number for arg in args)
    operands: list[Any] = [] if is_plain else [as_complex128(capture, arg) for arg in args]
    found = None if is_plain or any(z is None for z in operands) else _in_kernel(capture, function, args, operands)
    if found is not None:
        return found
    return derive(capture, function, *(arg if type(arg) is Number else capture.plain(arg) for arg in args))


def _in_kernel(capture: Capture, function: Any, args: tuple[Any, ...], operands: list[Any]) -> Any:
    call, z = capture.call, operands[0]
    if len(args) == 2:
        if function is cmath.log:
            return call(operator.truediv, *(call(cmath.log, arg) for arg in args))
        if function is cmath.rect:
            length, angle = (call(float, arg) for arg in args)
            parts = (call(operator.mul, length, call(wave, angle)) for wave in (math.cos, math.sin))
            return python_complex(as_complex128(capture, call(complex, *parts)), operands, ValueError)
    elif len(args) == 1:
        if function in _UFUNCS:
            return python_complex(_UFUNCS[function](z), operands, ValueError)
        if function in _TESTS:
            return typed_scalar(_TESTS[function](z), [bool])
        if function in (cmath.phase, cmath.polar):
            angle = call(math.atan2, z.imag, z.real)
            return angle if function is cmath.phase else (call(math.hypot, z.real, z.imag), angle)
    return None
