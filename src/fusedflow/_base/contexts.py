"""Scopes live in context variables, so each thread and each asyncio task has its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Sets a context variable for the duration of a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
