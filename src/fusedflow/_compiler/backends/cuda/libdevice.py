"""The libdevice functions that kernels call."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fusedflow._ir.spec import DType


class LibdeviceFunction(NamedTuple):
    #: The libdevice name for each dtype, or an empty string if libdevice is not used for it.
    for_float32: str
    for_float64: str
    #: The equivalent that the simulator calls.
    emulation: Callable[..., object]

    def name_for(self, dtype: DType) -> str:
        return self.for_float64 if dtype.itemsize == 8 else self.for_float32


def _fma(a: np.floating, b: np.floating, c: np.floating) -> np.floating:
    """Emulates a fused multiply-add with exact rational arithmetic."""
    unfused = a * b + c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)) if np.isfinite(unfused) else 0
    return type(a)(exact) if exact else unfused


_SAME_NAME_AS_NUMPY = "exp exp2 expm1 log log1p log2 sinh cosh tanh cbrt fmod floor ceil trunc rint copysign"
_INVERSES = "sin cos tan tan2 sinh cosh tanh"

#: The keys are the names of the scalar primitives and routines that these replace for float operands.
FUNCTIONS = {
    **{name: LibdeviceFunction(f"{name}f", name, getattr(np, name)) for name in _SAME_NAME_AS_NUMPY.split()},
    **{
        f"arc{name}": LibdeviceFunction(f"a{name}f", f"a{name}", getattr(np, f"arc{name}"))
        for name in _INVERSES.split()
    },
    # libdevice reduces a large float32 angle in float64, which most cards run slowly. Our own routines do not.
    **{name: LibdeviceFunction("", name, getattr(np, name)) for name in ("sin", "cos", "tan")},
    # In float64, its `pow(3, 1)` is not 3, and its `hypot` overflows too soon.
    "power": LibdeviceFunction("powf", "", np.power),
    "hypot": LibdeviceFunction("hypotf", "", np.hypot),
    "abs": LibdeviceFunction("fabsf", "fabs", np.fabs),
    "fma": LibdeviceFunction("fmaf", "fma", _fma),
    # These have an explicit rounding mode, so no compiler may fuse or approximate them.
    "mul": LibdeviceFunction("fmul_rn", "dmul_rn", np.multiply),
    "div": LibdeviceFunction("fdiv_rn", "ddiv_rn", np.divide),
    "sqrt": LibdeviceFunction("fsqrt_rn", "dsqrt_rn", np.sqrt),
}
