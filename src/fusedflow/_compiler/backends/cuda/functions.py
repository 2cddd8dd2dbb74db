"""The libdevice functions that kernels call."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fusedflow._ir.spec import DType


class Function(NamedTuple):
    #: Empty if there is none.
    for_float32: str
    for_float64: str
    #: What the simulator calls in its place.
    on_numpy: Any

    def name_for(self, dtype: DType) -> str:
        return self.for_float64 if dtype.itemsize == 8 else self.for_float32


def _fma(a: Any, b: Any, c: Any) -> Any:
    plain = a * b + c
    return (
        type(a)(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))) if np.isfinite(plain) and plain else plain
    )


_NAMED_ALIKE = "exp exp2 expm1 log log1p log2 sinh cosh tanh cbrt hypot fmod floor ceil trunc rint copysign"
_INVERSES = "sin cos tan tan2 sinh cosh tanh"

#: By the name of the scalar primitive or routine that each takes over, for floats.
FUNCTIONS = {
    **{name: Function(f"{name}f", name, getattr(np, name)) for name in _NAMED_ALIKE.split()},
    **{f"arc{name}": Function(f"a{name}f", f"a{name}", getattr(np, f"arc{name}")) for name in _INVERSES.split()},
    # libdevice reduces a large float32 angle in float64, which most cards run slowly. Our own routines do not.
    **{name: Function("", name, getattr(np, name)) for name in ("sin", "cos", "tan")},
    "power": Function("powf", "pow", np.power),
    "abs": Function("fabsf", "fabs", np.fabs),
    "fma": Function("fmaf", "fma", _fma),
    # These name their rounding, so no compiler may fuse or approximate them.
    "mul": Function("fmul_rn", "dmul_rn", np.multiply),
    "div": Function("fdiv_rn", "ddiv_rn", np.divide),
    "sqrt": Function("fsqrt_rn", "dsqrt_rn", np.sqrt),
}
