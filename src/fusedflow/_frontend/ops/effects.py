"""Ops that are run for their side effects. They have no results."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from fusedflow._frontend.tracing.tensor import apply_multiple
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array


def _print(*arrays: Array, render: Callable[[Sequence[Array]], str], file: TextIO | None) -> tuple[()]:
    # A single write keeps lines from several threads from interleaving.
    (file or sys.stdout).write(render(arrays))
    return ()


def _call_back(*arrays: Array, function: Callable[..., None]) -> tuple[()]:
    function(*arrays)
    return ()


def _assert(holds: Array, *, message: str) -> tuple[()]:
    if not holds:
        raise AssertionError(message)
    return ()


def _no_results(*_: Any, **__: Any) -> tuple[()]:
    return ()


PRINT = Op("print", _print, _no_results, effectful=True, needs_caller=True)
# Calls `function(*arrays)`.
CALLBACK = Op("callback", _call_back, _no_results, effectful=True, needs_caller=True)
ASSERT: Op = Op(
    "assert",
    _assert,
    _no_results,
    effectful=True,
    may_fail=True,
    batch=lambda inputs, _, **attrs: (tuple(apply_multiple(ASSERT, inputs[0].all(), **attrs)), ()),
)

OPS = (PRINT, CALLBACK, ASSERT)
