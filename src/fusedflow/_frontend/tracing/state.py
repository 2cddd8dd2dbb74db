"""Storage for variables' values, with atomic reads and updates of several variables at once."""

import itertools
import operator
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from fusedflow._base.contexts import setting
from fusedflow._base.devices import ANYWHERE, CLUSTER, LOCAL_CPU_NAME, DeviceSpec, is_local, nearest_device, on_device
from fusedflow._base.locations import located
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._ir.resident import Resident, home_of
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import IDENTITY
from fusedflow.errors import FailedPreconditionError

# This lock is held only while references are copied, never during a computation.
_swap_lock = threading.RLock()
_VALUE = operator.attrgetter("value")


def _renew_lock() -> None:
    global _swap_lock  # noqa: PLW0603
    _swap_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Slot:
    """The storage of one variable: a C-ordered array that is replaced, and never modified in place."""

    __slots__ = ("cluster", "home", "name", "value", "write_lock")

    def __init__(self, name: str, request: DeviceSpec = ANYWHERE) -> None:
        self.name = name
        #: The device that the value is pinned to. If empty, it stays on whichever local device computed it.
        self.home = "" if request == ANYWHERE else nearest_device(request)
        self.cluster = CLUSTER.get() if self.home and not is_local(self.home) else None
        self.value: Array | None = None
        #: A writer holds this from before it reads until after it commits.
        self.write_lock = threading.RLock()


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


def _moved_to_slot_device(slot: Slot, value: Any) -> Any:
    """Returns `value` in C order, on the device where the slot must keep it."""
    if slot.home or isinstance(value, Resident):
        home = slot.home or (value.device if is_local(value.device) else LOCAL_CPU_NAME)
        if (home, slot.cluster) != (home_of(value), getattr(value, "cluster", None)):
            with on_device(home), setting(CLUSTER, slot.cluster):
                (value,) = LATE.run_on_device(IDENTITY, [value], {})
    return value if value.flags.c_contiguous else value.copy()


def commit(slots: Sequence[Slot], values: Sequence[Array]) -> None:
    """Replaces the values of all the slots atomically."""
    ordered = list(map(_moved_to_slot_device, slots, values))
    with _swap_lock:
        # No Python code runs between the first swap and the last, not even a finalizer, so Ctrl-C cannot split them.
        replaced = list(map(_VALUE, slots))
        list(map(setattr, slots, itertools.repeat("value"), ordered))
    del replaced


def write_locks(slots: Sequence[Slot]) -> AbstractContextManager[object]:
    """Excludes other writers of these slots. Acquiring the locks in one global order prevents deadlock."""
    if len(slots) == 1:
        return slots[0].write_lock
    with ExitStack() as stack:
        for slot in sorted(slots, key=id):
            stack.enter_context(slot.write_lock)
        return stack.pop_all()
