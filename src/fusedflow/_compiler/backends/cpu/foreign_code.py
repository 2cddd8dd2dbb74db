"""Compiles users' own functions with Numba, behind a C function that kernels call. Its code is cached with theirs.

A kernel gets only that function's address, so a cached kernel is never stale.
"""

import functools
import hashlib
import json
import os
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.np.numpy_support import as_dtype

from fusedflow._base.counters import COUNTS
from fusedflow._base.locations import Location
from fusedflow._compiler.backends import cache
from fusedflow._compiler.backends.cpu import loader
from fusedflow._compiler.backends.cpu.compilation import object_code, optimize_module, parsed

COMPILE_ERRORS = (NumbaError, UnsupportedBytecodeError)

# Code that calls these has state or effects, or needs objects of this process.
_IMPURE = re.compile(r"random|_rnd_|PySys_|printf|num_threads|parallel|PyObject_Call|PyImport_|PyDict_")


class Slot(NamedTuple):
    """An argument or a result. A scalar has no `ndim`."""

    dtype: str
    ndim: int | None


class Native(NamedTuple):
    """`function(sizes, status, *arguments, *results)` takes addresses. `sizes` has the shape of each array in turn.

    It sets `status` to 0, or to 1 if the user's function raises, or gives arrays of other shapes or memory that is old.
    """

    function: int
    #: None if the user's function returns anything but numbers and arrays, alone or in a tuple.
    results: list[Slot] | None
    is_tuple: bool
    #: For each argument, whether the code might write to it.
    writes: list[bool]
    is_pure: bool


# Compiled code is never freed, because kernels may call it until the process ends.
_known: dict[str, Native] = {}
_kept: list[object] = []


def jitted(function: types.FunctionType) -> Any:
    """Wraps `function` in `numba.njit`, with IEEE arithmetic and bounds checks.

    It modifies `function`, whose keyword-only parameters become its last positional ones.
    """
    code = function.__code__
    if code.co_kwonlyargcount:
        names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        defaults = tuple((function.__kwdefaults__ or {}).get(name) for name in names)
        function.__code__ = code.replace(co_argcount=code.co_argcount + len(names), co_kwonlyargcount=0)
        function.__defaults__ = (*(function.__defaults__ or ()), *defaults)
    return numba.njit(function, error_model="numpy", boundscheck=True, nogil=True)


def native(dispatcher: Any, arguments: Sequence[Any], identity: str | None, is_op: bool) -> Native:
    """Gives the C function that calls a dispatcher.

    Args:
        arguments: a `Slot` for each one that is given at run time. Any other is a constant.
        identity: a digest of all that decides what the call does, if there is one. Without it, nothing is cached.
        is_op: whether its arrays are read-only, and its results are copied wherever they lie.
    """
    if identity is None:
        return _in_this_process(*_compile(dispatcher, arguments, is_op))
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    slots = [argument if isinstance(argument, Slot) else None for argument in arguments]
    text = f"{identity} {slots} {is_op} {numba.__version__} {np.__version__} {settings}"
    key = hashlib.sha256(loader.environment() + b"interface" + text.encode()).hexdigest()[:40]
    if key in _known:
        return _known[key]
    compiled = functools.cache(lambda: _compile(dispatcher, arguments, is_op))
    if stored := cache.load(key):
        _, results, *rest = json.loads(stored)
        interface = Native(0, results and [Slot(*slot) for slot in results], *rest)
    elif (interface := compiled()[2]).is_pure:
        cache.save(key, json.dumps(interface).encode())
    else:
        return _known.setdefault(key, _in_this_process(*compiled()))
    rtsys.initialize(cpu_target.target_context)  # The code calls Numba's allocator.
    (address,) = loader.addresses_of([(text, lambda name: _named(*compiled()[:2], name))], are_kernels=True)
    return _known.setdefault(key, interface._replace(function=address))


def _in_this_process(entry: Any, _module: object, interface: Native) -> Native:
    COUNTS["kernels_compiled"] += 1
    _kept.append(entry)
    return interface._replace(function=entry.address)


def _numba_type(slot: Slot, is_read_only: bool = False) -> Any:
    element = numba.from_dtype(np.dtype(slot.dtype))
    return element if slot.ndim is None else numba.types.Array(element, slot.ndim, "C", readonly=is_read_only)


def _slot(kind: Any, is_op: bool) -> Slot | None:
    is_array = isinstance(kind, numba.types.Array)
    element = kind.dtype if is_array else numba.types.unliteral(kind)
    is_plain = not is_array or is_op or (kind.mutable and (kind.layout == "C" or kind.ndim < 2))
    if not is_plain or not isinstance(element, numba.types.Number | numba.types.Boolean):
        return None
    return Slot(as_dtype(element).name, kind.ndim if is_array else None)


def _compile(dispatcher: Any, arguments: Sequence[Any], is_op: bool) -> tuple[Any, llvm.ModuleRef, Native]:
    kinds = tuple(_numba_type(x, is_op) if isinstance(x, Slot) else numba.typeof(x) for x in arguments)
    signature = cpu_target.typing_context.resolve_function_type(numba.typeof(dispatcher), kinds, {})
    if signature is None:
        raise NumbaError("it has no signature for these arguments")
    if is_op:
        dispatcher.disable_compile()  # The arrays that it is passed then become read-only.
    returned = signature.return_type
    is_tuple = isinstance(returned, numba.types.BaseTuple)
    found = [_slot(kind, is_op) for kind in (returned if is_tuple else [returned] * (returned != numba.none))]
    results = [slot for slot in found if slot] if all(found) else None
    given = [x for x in arguments if isinstance(x, Slot)]
    entry = _entry(dispatcher, arguments, results or [], is_tuple, is_op)
    module = _standalone(entry)
    parameters = list(module.get_function(entry.native_name).arguments)[2 : 2 + len(given)]
    writes = [
        slot.ndim is not None and {b"readonly", b"readnone"}.isdisjoint(parameter.attributes)
        for slot, parameter in zip(given, parameters, strict=True)
    ]
    external = [item.name for item in (*module.functions, *module.global_variables) if item.is_declaration]
    is_pure = not entry._library.has_dynamic_globals and not any(map(_IMPURE.search, external))
    is_pure &= all(name.startswith("llvm.") or llvm.address_of_symbol(name) for name in external)
    return entry, module, Native(0, results, is_tuple, writes, is_pure)


def _entry(dispatcher: Any, arguments: Sequence[Any], results: Sequence[Slot], is_tuple: bool, is_op: bool) -> Any:
    """Generates the C function. Only names of our own go into its source."""
    slots: Mapping[str, Slot] = {f"a{at}": x for at, x in enumerate(arguments) if isinstance(x, Slot)}
    slots = {**slots, **{f"r{at}": slot for at, slot in enumerate(results)}}
    lines, count, arrays = [], 0, list[str]()
    for name, slot in slots.items():
        shape, count = "".join(f"sizes[{count + axis}], " for axis in range(slot.ndim or 0)), count + (slot.ndim or 0)
        is_number = slot.ndim is None and name[0] == "a"
        lines.append(f"{name} = carray(p{name}, ({shape}), {name}_type){'[()]' * is_number}")
        arrays += [name] if name[0] == "a" and not is_number else []
    lines.append(f"found = function({', '.join(f'a{at}' for at in range(len(arguments)))})")
    for at, slot in enumerate(results):
        value = f"found[{at}]" if is_tuple else "found"
        if slot.ndim is None:
            lines.append(f"r{at}[()] = {value}")
            continue
        tests = [f"{value}.shape != r{at}.shape", *(f"lies_in({value}, {other})" for other in arrays if not is_op)]
        lines += [f"if {' or '.join(tests)}: return 1", f"for i in ndindex(r{at}.shape): r{at}[i] = {value}[i]"]
        arrays.append(value)
    pointers, body = "".join(f", p{name}" for name in slots), "\n    ".join(lines)
    source = f"""
@njit
def run(sizes{pointers}):
    {body}
    return 0

def entry(sizes, status{pointers}):
    try:
        status[0] = run(sizes{pointers})
    except Exception:
        status[0] = 1
"""
    namespace = {"__name__": __name__, "function": dispatcher, "carray": numba.carray, "lies_in": _lies_in}
    namespace |= {"njit": numba.njit} | {f"a{at}": x for at, x in enumerate(arguments) if not isinstance(x, Slot)}
    namespace |= {"ndindex": np.ndindex} | {f"{name}_type": np.dtype(slot.dtype).type for name, slot in slots.items()}
    exec(compile(source, "<fusedflow call>", "exec"), namespace)
    words = numba.types.CPointer(numba.int64)
    return numba.cfunc(numba.void(words, words, *[numba.types.voidptr] * len(slots)))(namespace["entry"])


@numba.njit  # type: ignore[untyped-decorator]
def _lies_in(part: Any, whole: Any) -> bool:
    return bool(part.size and whole.ctypes.data <= part.ctypes.data < whole.ctypes.data + whole.nbytes)


def _standalone(entry: Any) -> llvm.ModuleRef:
    """Hides every symbol but the entry, since Numba's names are unique only within one process.

    That also lets LLVM work out which arguments are only read.
    """
    module = parsed(entry.inspect_llvm())
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != entry.native_name and not item.name.startswith("llvm."):
            item.linkage = "internal"
    optimize_module(module)
    return module


def _named(entry: Any, module: llvm.ModuleRef, name: str) -> Callable[[], bytes]:
    module.get_function(entry.native_name).name = name
    return functools.partial(object_code, module)


def summarize_error(error: Exception) -> tuple[str, Location | None]:
    """Extracts the innermost cause from Numba's long error message, and the source line that it points at."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip(" >") for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    cause = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if "setitem(readonly" in cause or "Cannot modify readonly" in text:
        cause = "it writes to an input, which is read-only. Work on a copy"
    place = re.search(r'File "((?!<fusedflow).+)", line (\d+)', text)
    return cause[:300], place and Location(place[1], int(place[2]))
