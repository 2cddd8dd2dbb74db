"""Users' own functions, compiled by Numba. Kernels hold only their addresses, so none is ever cached stale."""

import ctypes
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numba
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from fusedflow._base.locations import Location
from fusedflow._ir.spec import DType

COMPILE_ERRORS = (NumbaError, UnsupportedBytecodeError)

# Kernels may call these for as long as the process lives.
_compiled: list[Any] = []


def jitted(function: types.FunctionType) -> Any:
    """With IEEE arithmetic and checked indices. Keyword-only parameters become the last positional ones."""
    code = function.__code__
    if code.co_kwonlyargcount:
        names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        defaults = tuple((function.__kwdefaults__ or {}).get(name) for name in names)
        function.__code__ = code.replace(co_argcount=code.co_argcount + len(names), co_kwonlyargcount=0)
        function.__defaults__ = (*(function.__defaults__ or ()), *defaults)
    return numba.njit(function, error_model="numpy", boundscheck=True, nogil=True)


class OverElements(NamedTuple):
    """`call(count, result, *operands)` takes the addresses of adjacent elements, and gives 1 if the body raised."""

    call: Any
    address: int


def over_elements(body: Any, dtypes: Sequence[DType], result: DType, attributes: Iterable[Any]) -> OverElements:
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
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * (len(dtypes) + 1))
    return OverElements(prototype(address), address)


def summary(error: Exception) -> tuple[str, Location | None]:
    """The innermost cause in Numba's long report, and the line that it points at."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip(" >") for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if "setitem(readonly" in cause or "Cannot modify readonly" in text:
        cause = "it writes to an input, which is read-only. Work on a copy"
    place = re.search(r'File "((?!<fusedflow).+)", line (\d+)', text)
    return cause[:300], place and Location(place[1], int(place[2]))
