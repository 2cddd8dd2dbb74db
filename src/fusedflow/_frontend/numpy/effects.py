"""Printing and asserting at run time."""

from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import Builder, builder
from fusedflow._frontend.ops.effects import ASSERT, PRINT
from fusedflow._frontend.tracing.recording import recordable
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor
from fusedflow._ir.spec import Array
from fusedflow.errors import DTypeError


class _Text(str):
    """Shows without quotes inside a list or a dict."""

    __slots__ = ()
    __repr__ = str.__str__


@recordable("Print")
def print(*values: Any, sep: str = " ", end: str = "\n", file: TextIO | None = None) -> Any:
    """Prints each time that it runs, where Python's `print` would print once, while tracing. In a graph it is an op."""
    tensors: list[Tensor] = []

    def shown(leaf: Any) -> Builder:
        if not isinstance(leaf, Tensor | np.ndarray):
            return lambda _: leaf
        place = len(tensors)
        tensors.append(as_tensor(leaf))
        return lambda arrays: _Text(arrays[place])

    build = builder(values, shown)

    def render(arrays: Sequence[Array]) -> str:
        return sep.join(map(str, build(arrays))) + end

    apply_multiple(PRINT, *tensors, render=render, file=file)


@recordable("Assert")
def assert_that(condition: Any, message: str = "an assertion failed") -> Any:
    """Raises `AssertionFailedError` at run time unless all of `condition` is true. In a graph it is an op."""
    if not isinstance(message, str):
        raise DTypeError(located(f"the message must be a string, not {type(message).__name__}"))
    apply_multiple(ASSERT, as_tensor(condition).all(), message=message)
