"""Writes `docs/supported.md`, and the stub of `ff`'s array functions, from the dispatch table.

python tools/list_functions.py
"""

import importlib
import textwrap
from pathlib import Path

import numpy as np

import fusedflow as ff
from fusedflow._frontend import ops, registry
from fusedflow._frontend.capture import arrays, handlers
from fusedflow._frontend.numpy import scipy_linalg
from fusedflow._frontend.numpy.creation import CREATORS
from fusedflow._frontend.numpy.table import numpy_functions
from fusedflow._frontend.tracing.methods import ArrayMethods

INTRODUCTION = """# Supported functions

What becomes of each of NumPy's public functions inside `ff.function`. `tools/list_functions.py` writes this page.

- **Fuses**: it becomes part of a kernel, or a [native loop](loops.md).
- **Library call**: kernels and native loops [call NumPy's C routine](numpy.md#library-calls) for it.
- **Python**: it [splits the function](functions.md#what-stays-python). If its operands depend on no array argument,
  most of these are instead called once, during capture.
"""
STUB = """# The functions that `ff` has under NumPy's names, for type checkers.
# `tools/list_functions.py` writes this file.

import collections.abc as _abc
import typing as _typing

_ArrayFunction: _typing.TypeAlias = _abc.Callable[..., _typing.Any]

"""
MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
# These use an op that is neither fused nor expanded into a loop.
LIBRARY = """sort argsort partition argpartition median quantile percentile unique cholesky det eig eigh eigvals
eigvalsh inv lstsq matrix_rank pinv qr slogdet solve svd svdvals""".split()
# Capture has handlers for these only so that it can call them once, or refuse them.
NOT_COMPILED = {*arrays._PURE.split(), *arrays._IMPURE.split()}


def fate(function, table):
    name = function.__name__
    if name in NOT_COMPILED or not (function in table or id(function) in handlers.BY_IDENTITY):
        return "Python"
    is_draw = getattr(function, "__qualname__", "").startswith(("Generator.", "RandomState."))
    return "Library call" if name in LIBRARY or is_draw or name.rstrip("2n").endswith("fft") else "Fuses"


def listed(names, label=""):
    return textwrap.fill(label + " ".join(f"`{name}`" for name in sorted(set(names))), 120)


def by_fate(functions, table):
    groups = {kind: [] for kind in ("Fuses", "Library call", "Python")}
    for name, function in functions.items():
        groups[fate(function, table)].append(name)
    return "\n\n".join(listed(names, f"**{kind}:** ") for kind, names in groups.items() if names)


def public_functions(module):
    names = set(getattr(module, "__all__", dir(module))) - {"test", "row_stack"}  # NumPy 2.5 has dropped that alias.
    found = {name: getattr(module, name) for name in names if not name.startswith("_")}
    return {name: item for name, item in found.items() if callable(item) and not isinstance(item, type)}


def page():
    table = numpy_functions(registry.offered_by(ops)[0])
    methods = [function for function in table if isinstance(getattr(function, "__self__", None), np.ufunc)]
    sections = {f"`{name}`": by_fate(public_functions(importlib.import_module(name)), table) for name in MODULES}
    for cls in (np.random.Generator, np.random.RandomState):
        own = {name: item for name, item in vars(cls).items() if callable(item) and name[0] != "_"}
        sections[f"`numpy.random.{cls.__name__}`"] = by_fate(own, table)
    sections["`scipy.linalg`"] = listed(scipy_linalg.FUNCTIONS, "**Library call:** ")
    for name in ("reduce", "at"):
        title = "`ufunc.at`" if name == "at" else "`ufunc.reduce`, `accumulate`, `reduceat` and `outer`"
        sections[title] = listed(method.__self__.__name__ for method in methods if method.__name__ == name)
    sections["Methods and attributes"] = listed(name for name in vars(ArrayMethods) if not name.startswith("_"))
    sections["Creators in `fusedflow.numpy`"] = listed(CREATORS)
    return INTRODUCTION + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


def stub():
    names = "".join(f"{name}: _ArrayFunction\n" for name in sorted(ff._ARRAY_FUNCTIONS))
    return STUB + names


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/supported.md").write_text(page(), encoding="utf-8")
    (Path(__file__).parents[1] / "src/fusedflow/_array_functions.pyi").write_text(stub(), encoding="utf-8")
