"""Where variables keep their values, and how a run reads and replaces several of them as one."""

import itertools
import operator
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack

from fusedflow.errors import FailedPreconditionError
from fusedflow.ir.spec import Array
from fusedflow.locations import located

# Held only while references are copied, never while anything is computed.
_swap_lock = threading.RLock()
_VALUE = operator.attrgetter("value")


def _renew_lock() -> None:
    global _swap_lock  # noqa: PLW0603
    _swap_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Slot:
    """One variable's value: a C-ordered array that is replaced, never written to."""

    __slots__ = ("name", "turn", "value")

    def __init__(self, name: str) -> None:
        self.name = name
        self.value: Array | None = None
        #: Held by a writer from before it reads until after it commits.
        self.turn = threading.RLock()


def read_all(slots: Sequence[Slot]) -> list[Array]:
    with _swap_lock:
        values = list(map(_VALUE, slots))
    for slot, value in zip(slots, values, strict=True):
        if value is None:
            raise FailedPreconditionError(
                located(
                    f"the variable {slot.name!r} has no value in this session. "
                    "Run ff.global_variables_initializer(), or restore a checkpoint"
                )
            )
    return values


def commit(slots: Sequence[Slot], values: Sequence[Array]) -> None:
    ordered = [value if value.flags.c_contiguous else value.copy() for value in values]
    with _swap_lock:
        # No Python code runs between the first swap and the last, not even a finalizer, so Ctrl-C cannot split them.
        replaced = list(map(_VALUE, slots))
        list(map(setattr, slots, itertools.repeat("value"), ordered))
    del replaced


def taking_turns(slots: Sequence[Slot]) -> AbstractContextManager[object]:
    """Keeps other writers of these slots waiting. One order for all of them rules out deadlock."""
    if len(slots) == 1:
        return slots[0].turn
    with ExitStack() as stack:
        for slot in sorted(slots, key=id):
            stack.enter_context(slot.turn)
        return stack.pop_all()
