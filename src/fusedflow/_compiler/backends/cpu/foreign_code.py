"""Compiles users' own functions with Numba. Kernels get only their addresses, so a cached kernel is never stale."""

import ctypes
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numba
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from fusedflow._base.locations import Location
from fusedflow._ir.spec import DType

COMPILE_ERRORS = (NumbaError, UnsupportedBytecodeError)

#: A function that Numba compiles on its first call.
_Jitted = Callable[..., object]

# This keeps the compiled functions alive, because kernels may call them until the process ends.
_compiled: list[CFunc] = []


def jitted(function: types.FunctionType) -> _Jitted:
    """Wraps `function` in `numba.njit`, with IEEE arithmetic and bounds checks.

    It modifies `function`, whose keyword-only parameters become its last positional ones.
    """
    code = function.__code__
    if code.co_kwonlyargcount:
        names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        defaults = tuple((function.__kwdefaults__ or {}).get(name) for name in names)
        function.__code__ = code.replace(co_argcount=code.co_argcount + len(names), co_kwonlyargcount=0)
        function.__defaults__ = (*(function.__defaults__ or ()), *defaults)
    dispatcher: _Jitted = numba.njit(function, error_model="numpy", boundscheck=True, nogil=True)
    return dispatcher


class ElementwiseLoop(NamedTuple):
    """A compiled loop that applies a scalar function to contiguous arrays.

    `call(count, result, *operands)` takes the arrays' addresses, and returns 1 if the function raised, or else 0.
    """

    call: Callable[..., int]
    address: int


def compile_elementwise_loop(
    body: _Jitted, dtypes: Sequence[DType], result: DType, attributes: Iterable[object]
) -> ElementwiseLoop:
    """Compiles a loop that calls `body` on one element of each operand, followed by the constant `attributes`."""
    constants = {f"k{place}": value for place, value in enumerate(attributes)}
    element_types = list(map(numba.from_dtype, dtypes))
    operands = [f"a{place}" for place in range(len(dtypes))]
    source = f"""
def over_elements(count, result, {", ".join(operands)}):
    try:
        for i in range(count):
            result[i] = body({", ".join([*(f"{operand}[i]" for operand in operands), *constants])})
    except Exception:
        return 1
    return 0
"""
    namespace = {"__name__": __name__, "body": body, **constants}
    exec(compile(source, "<fusedflow loop>", "exec"), namespace)
    pointers = map(numba.types.CPointer, (numba.from_dtype(result), *element_types))
    _compiled.append(numba.cfunc(numba.int64(numba.int64, *pointers), error_model="numpy")(namespace["over_elements"]))
    address = _compiled[-1].address
    assert address is not None
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * (len(dtypes) + 1))
    return ElementwiseLoop(prototype(address), address)


def summarize_error(error: Exception) -> tuple[str, Location | None]:
    """Extracts the innermost cause from Numba's long error message, and the source line that it points at."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip(" >") for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if "setitem(readonly" in cause or "Cannot modify readonly" in text:
        cause = "it writes to an input, which is read-only. Work on a copy"
    place = re.search(r'File "((?!<fusedflow).+)", line (\d+)', text)
    return cause[:300], place and Location(place[1], int(place[2]))
