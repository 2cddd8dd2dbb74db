"""Calls of the C routines behind NumPy's and SciPy's functions, which are found through their public C interfaces."""

import ctypes
import functools
import importlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.c_api import GET_ARRAY_FUNCTIONS, in_capsule, numpy_table
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_each
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.ops.calls import call
from fusedflow._frontend.tracing.tensor import Tensor, snapshot
from fusedflow._ir.op import Address
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import DType, Shape, Spec, dense_strides

# A stack is handed over in blocks of about this many elements, which stay in cache and are shared among threads.
_BLOCK = 1 << 13
# The place of `sort` in what `PyDataType_GetArrFuncs` gives.
_SORT = 33
_SORT_KINDS = 3

_Pointers = ctypes.POINTER(ctypes.c_void_p)


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", _Pointers),
        ("data", _Pointers),
    )


@functools.cache
def sorter(dtype: DType, is_stable: bool, is_indirect: bool) -> int:
    """The address of `sort(values, count, NULL)`, or of `argsort(values, places, count, NULL)`."""
    functions = ctypes.PYFUNCTYPE(_Pointers, ctypes.py_object)(numpy_table()[GET_ARRAY_FUNCTIONS])(dtype)
    return int(functions[_SORT + _SORT_KINDS * is_indirect + (_SORT_KINDS - 1) * is_stable])


def scipy_lapack(name: str) -> int:
    return in_capsule(importlib.import_module("scipy.linalg.cython_lapack").__pyx_capi__[name])


def over_stack(function: Callable[..., Sequence[Any]], stack: Shape, *operands: Any, specs: Sequence[Spec]) -> Any:
    """Maps a function over the leading axes of its operands. `specs` are those of its results, with those axes."""
    if not stack:
        return list(map(converted, function(*operands), (spec.dtype for spec in specs)))
    results: list[Any] = [snapshot(unset(spec)) for spec in specs]

    def step(position: Sequence[Any]) -> None:
        for result, value in zip(results, function(*(x[tuple(position)] for x in operands)), strict=True):
            result[tuple(position)] = converted(value, result.dtype)

    for_each(stack, step)
    return results


def gufunc(
    ufunc: np.ufunc, *operands: Tensor, specs: Sequence[Spec], failure: Failure | None = None, updates: int = 0
) -> list[Any]:
    """Runs the inner loop of a generalized ufunc. The operands have its dtypes, and one stack of leading axes.

    Args:
        specs: those of the results. The first `updates` of them are operands that the loop overwrites.
        failure: what it means if the loop raises the floating-point flag for an invalid operation.
    """
    cores = [re.findall(r"\w+", names) for names in re.findall(r"\(.*?\)", ufunc.signature or "")]
    stack = operands[0].shape[: operands[0].ndim - len(cores[0])]
    given = "".join(x.dtype.char for x in operands)
    number = next(at for at, types in enumerate(ufunc.types) if types.startswith(f"{given}->"))
    loop, dtypes = _Ufunc.from_address(id(ufunc)), map(np.dtype, ufunc.types[number].partition("->")[2])
    data = (loop.data and loop.data[number]) or 0
    count, size = math.prod(stack), max(x.size for x in operands)
    blocks = max(n for n in range(1, min(count, max(size // _BLOCK, 1)) + 1) if not count % n)
    rows = count // blocks
    outputs = [Spec((rows, *s.shape[len(stack) :]), dtype) for s, dtype in zip(specs[updates:], dtypes, strict=True)]

    def run(*parts: Tensor) -> list[Tensor]:
        every = [*(part._spec for part in parts), *outputs]
        sizes = {
            name: n for core, x in zip(cores, every, strict=True) for name, n in zip(core, x.shape[1:], strict=True)
        }
        strides = [[stride * x.dtype.itemsize for stride in dense_strides(x.shape)] for x in every]
        steps = (*(own[0] for own in strides), *(stride for own in strides for stride in own[1:]))
        arguments = (tuple(map(Address, range(len(every)))), (rows, *sizes.values()), steps, data)
        work = 500 + 4 * every[0].size * (max(sizes.values()) if len(cores[0]) > 1 else 8)
        function = loop.functions[number]
        return call(function, arguments, *parts, updates=updates, outputs=outputs, failure=failure, work=work)

    def in_blocks(x: Any) -> Any:
        return x.reshape(*[blocks][: blocks > 1], rows, *x.shape[len(stack) :])

    if blocks == 1:
        return [
            converted(x, s.dtype).reshape(s.shape) for x, s in zip(run(*map(in_blocks, operands)), specs, strict=True)
        ]
    results = [snapshot(unset(spec)) for spec in specs]

    def step(position: Sequence[Any]) -> None:
        for result, value in zip(results, run(*(in_blocks(x)[position[0]] for x in operands)), strict=True):
            in_blocks(result)[position[0]] = converted(value, result.dtype)

    for_each((blocks,), step)
    return results
