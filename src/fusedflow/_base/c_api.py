"""The C interfaces of Python's capsules and of NumPy."""

import ctypes
import functools
import importlib
from typing import Any

# Places in NumPy's table.
ARRAY_TYPE, COPY_INTO, NEW_FROM_DESCR, PARTITION, ARGPARTITION = 2, 50, 94, 296, 297
SET_HANDLER, DEFAULT_HANDLER, GET_ARRAY_FUNCTIONS = 304, 306, 365
#: A flag of an array.
WRITEABLE = 0x400


def _python_function(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


#: `new_capsule(address, name, destructor)`. The name must outlive the capsule.
new_capsule = _python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
_capsule_name = _python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_capsule_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def in_capsule(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


@functools.cache
def numpy_table() -> Any:
    """`PyArray_API`, the addresses of NumPy's C functions. Their places never change."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return ctypes.cast(in_capsule(capsule), ctypes.POINTER(ctypes.c_void_p))
