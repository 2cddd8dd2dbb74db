"""Scopes live in context variables, so each thread and each asyncio task has its own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Any, TypeVar

T = TypeVar("T")

#: What has been worked out from the scopes in force, so that a warm call need not read each. Any change clears it.
SUMMARY: ContextVar[tuple[Any, Any]] = ContextVar("fusedflow_summary", default=(None, None))


def change(variable: ContextVar[T], value: T) -> Token[T]:
    token = variable.set(value)
    SUMMARY.set((None, None))
    return token


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Sets a context variable for the duration of a `with` block."""
    token = change(variable, value)
    try:
        yield value
    finally:
        variable.reset(token)
        SUMMARY.set((None, None))


@contextmanager
def collecting_no_garbage() -> Iterator[None]:
    """Compiling makes millions of objects that all stay alive, so looking for cycles would take a tenth of its time."""
    if was_on := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
