"""Loads the runtime's own machine code, and makes Python's built-in functions of it. ctypes is ten times slower."""

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.c_api import NEW_FROM_DESCR, numpy_table
from fusedflow._base.contexts import SUMMARY
from fusedflow._base.float_errors import ERROR_STATE
from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.loader import addresses_of
from fusedflow._ir.spec import Array, DType, Layout, Shape

_RUNTIME = (
    "launcher.launch",
    *(f"guards.{name}" for name in ("has_layout", "shortcut", "copy_rows")),
    *(f"jobs.{name}" for name in ("fork", "poll", "serve")),
    *(f"pool.{name}" for name in ("allocate", "allocate_zeros", "reallocate", "release")),
)
_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _load(paths: Sequence[str]) -> list[int]:
    def compile_as(path: str, name: str) -> Callable[[], bytes]:
        from fusedflow._compiler.backends.cpu.compilation import compile_words

        module, function = path.split(".")
        return compile_words(getattr(importlib.import_module(f"{__package__}.{module}"), function), name)

    return addresses_of([(path, functools.partial(compile_as, path)) for path in paths], are_kernels=False)


@functools.cache
def runtime_addresses() -> dict[str, int]:
    """The address of each of the runtime's functions, by name."""
    return dict(zip((path.partition(".")[2] for path in _RUNTIME), _load(_RUNTIME), strict=True))


def routine_address(name: str) -> int:
    """The address of the function of that name in `routines`."""
    return _load([f"routines.{name}"])[0]


def is_loaded() -> bool:
    return runtime_addresses.cache_info().currsize > 0


def make_immortal(value: object) -> None:
    """For what machine code may still use while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _method_definition(name: str) -> int:
    """The address of a `PyMethodDef`."""
    text = ctypes.create_string_buffer(name.encode())
    definition = np.array([ctypes.addressof(text), runtime_addresses()[name], _METH_FASTCALL, 0])
    make_immortal((text, definition))
    return definition.ctypes.data


class Table(np.ndarray[Any, Any]):
    """Words for machine code to read. It keeps alive whatever they point to."""

    referents: list[object]


def builtin(name: str, words: list[int], referents: list[object]) -> Callable[..., Any]:
    """Binds the runtime's function of that name to a table."""
    table = np.array(words, np.int64).view(Table)
    table.referents = referents
    function: Callable[..., Any] = _new_builtin(_method_definition(name), table, None)
    return function


def _layout(shape: Shape, strides: Shape, dtype: DType) -> list[int]:
    return [id(dtype), len(shape), *shape, *strides]


def layout_test(layout: Layout) -> Callable[[Array], bool]:
    """A test of whether an ndarray has this shape, these strides and this very dtype object."""
    return builtin("has_layout", [id(False), id(True), *_layout(*layout)], [layout])


def shortcut(
    layouts: Sequence[Layout],
    lookups: Sequence[tuple[object, object, object]],
    watcher: Callable[[], object],
    missing: object,
    run: Callable[..., Any],
    unpacks: bool,
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Gives a function of a call's arguments that returns `run(threads, *arrays)`, or else `missing`.

    Args:
        layouts: those that the arguments must have.
        lookups: each a dict and a key, or an object and a name, and then what must be found. `missing` is no item.
        watcher: a function that must return None. Also, the summary of the scopes must be up to date.
        unpacks: whether the result is the first item of what `run` returns.
    """
    own = [np.array(_layout(*layout)) for layout in layouts]
    pointers = np.array([words.ctypes.data for words in own], np.int64)
    rows = [(id(at), id(key), 0 if found is missing else id(found), type(at) is dict) for at, key, found in lookups]
    objects = {"summary": SUMMARY, "error_state": ERROR_STATE, "watcher": watcher, "none": None, "missing": missing}
    objects |= {"array_type": np.ndarray, "run": run}
    words = abi.record(
        abi.Shortcut,
        **{name: id(value) for name, value in objects.items()},
        unpacks=unpacks,
        array_count=len(own),
        layouts=pointers.ctypes.data,
        lookup_count=len(rows),
        lookups=(table := np.array(rows, np.int64)).ctypes.data,
    )
    return builtin("shortcut", words, [objects, layouts, lookups, own, pointers, table])


def row_copier(general: Callable[..., Array]) -> Callable[..., Array]:
    """A quicker `general(array, *lengths)`, which must give a copy of a short start of an array. Lengths are 0-d."""
    return builtin("copy_rows", [id(general), id(np.ndarray), numpy_table()[NEW_FROM_DESCR]], [general])
