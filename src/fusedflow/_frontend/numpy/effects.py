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
    """A string that is printed without quotes inside a list or a dict."""

    __slots__ = ()
    __repr__ = str.__str__


@recordable("Print")
def print(*values: Any, sep: str = " ", end: str = "\n", file: TextIO | None = None) -> Any:
    """Prints like the built-in `print`, but compiles, so it does not split a function or its loops.

    Args:
        values: what to print. Arrays, also within lists and dicts, show the values that they have at run time.
        sep: the text between values.
        end: the text after the last value.
        file: the stream to write to. The default is `sys.stdout` at run time.

    Returns:
        None, or in a graph, an op that prints when it is run.
    """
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
    """Raises `AssertionFailedError` at run time unless every element of `condition` is true.

    Unlike an `assert` statement on an array's values, it compiles, so it also works under `grad` and `vmap`.

    Args:
        condition: an array or a scalar.
        message: the text of the error.

    Returns:
        None, or in a graph, an op that makes the check when it is run.
    """
    if not isinstance(message, str):
        raise DTypeError(located(f"the message must be a string, not {type(message).__name__}"))
    apply_multiple(ASSERT, as_tensor(condition).all(), message=message)
