"""Writes `docs/supported.md`, and the stub of `ff`'s array functions, from the dispatch table.

python tools/list_functions.py
"""

import textwrap
from pathlib import Path

import numpy as np

import fusedflow as ff
from fusedflow._frontend import ops, registry
from fusedflow._frontend.numpy.creation import CREATORS
from fusedflow._frontend.numpy.table import numpy_functions
from fusedflow._frontend.tracing.methods import ArrayMethods

INTRODUCTION = """# Supported functions

These work on traced values, under every name that NumPy has for them. [NumPy support](numpy.md) gives their limits.
`tools/list_functions.py` writes this page.
"""
STUB = """# The functions that `ff` has under NumPy's names, for type checkers.
# `tools/list_functions.py` writes this file.

import collections.abc as _abc
import typing as _typing

_ArrayFunction: _typing.TypeAlias = _abc.Callable[..., _typing.Any]

"""
MODULES = ("numpy", "numpy.linalg", "numpy.fft")
METHODS = {"reduce": "`ufunc.reduce` and `ufunc.outer`", "accumulate": "`ufunc.accumulate`", "at": "`ufunc.at`"}


def page():
    table = numpy_functions(registry.ops_of_plugin(ops))
    ufuncs = [function for function in table if isinstance(function, np.ufunc)]
    methods = [function for function in table if isinstance(getattr(function, "__self__", None), np.ufunc)]
    others = [function for function in table if function not in (*ufuncs, *methods)]
    sections = {
        "Ufuncs": [ufunc.__name__ for ufunc in ufuncs],
        **{f"`{module}`": [f.__name__ for f in others if f.__module__ == module] for module in MODULES},
        **{title: [m.__self__.__name__ for m in methods if m.__name__ == name] for name, title in METHODS.items()},
        "Methods and attributes": [name for name in vars(ArrayMethods) if not name.startswith("_")],
        "Creators in `fusedflow.numpy`": list(CREATORS),
    }
    lists = (textwrap.fill(" ".join(f"`{name}`" for name in sorted(set(names))), 120) for names in sections.values())
    return INTRODUCTION + "".join(f"\n## {title}\n\n{text}\n" for title, text in zip(sections, lists, strict=True))


def stub():
    names = "".join(f"{name}: _ArrayFunction\n" for name in sorted(ff._ARRAY_FUNCTIONS))
    return STUB + names


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/supported.md").write_text(page(), encoding="utf-8")
    (Path(__file__).parents[1] / "src/fusedflow/_array_functions.pyi").write_text(stub(), encoding="utf-8")
