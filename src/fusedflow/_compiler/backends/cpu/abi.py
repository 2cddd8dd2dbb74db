"""The binary interface between kernels, the launcher and the runtime.

A kernel is `int64 kernel(void **pointers, int64 chunk, int64 thread)`. It returns its error word: 0, or the code of a
failed requirement. `pointers` is indexed by `Memory.array`, as numbered in `backends.kernel_args`.
"""

from enum import IntEnum
from typing import Any

# The header of the parameter block, one word each:
#   ENTRY             the kernel's address
#   CHUNKS            its number of chunks
#   BACKWARDS         whether chunks are claimed from last to first
#   MAILBOXES         the address of the workers' mailboxes
#   RELEASES_GIL      whether the launcher releases the GIL
#   CHUNKS_PER_CHECK  how many chunks the caller runs between checks for signals
#   FORK, POLL        the addresses of the functions of those names in `jobs`
ENTRY, CHUNKS, BACKWARDS, MAILBOXES, RELEASES_GIL, CHUNKS_PER_CHECK, FORK, POLL, BLOCK_HEADER = range(9)

# A loop kernel polls after this many instructions, which take some tens of microseconds.
WORK_PER_POLL = 300_000

# The error word of a kernel that leaves a Python exception pending.
RAISED = -1

# The values of `chunk` that select the parts which run once, before and after all chunks.
BEFORE, AFTER = -1, -2

# A worker's mailbox holds its state and the address of its lock, and is padded to a cache line.
STATE, LOCK, MAILBOX_WORDS = 0, 1, 8

# A mailbox's state is one of these, or the address of a job that is offered to the worker.
IDLE, ASLEEP, BUSY = range(3)

# The places, in words, of the fields of a NumPy array object. NumPy's C macros make them stable.
_HEADER = object.__basicsize__ // 8
TYPE, DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS, _, _, HANDLER = range(_HEADER - 1, _HEADER + 10)

# The words of NumPy's `PyDataMem_Handler`, after its name.
CONTEXT, MALLOC, CALLOC, REALLOC, FREE = range(16, 21)
# In the pool these follow: NumPy's own handler, the pool's capsule, `ndarray`, `PyArray_NewFromDescr`, a spin lock, and
# the number, the total size and the addresses of the idle blocks, oldest first.
SYSTEM, CAPSULE, ARRAY_TYPE, NEW_ARRAY, POOL_LOCK, IDLE_COUNT, IDLE_BYTES, IDLE_BLOCKS = range(21, 29)
# Below this many bytes, malloc recycles well enough.
LEAST_RECYCLED = 1 << 15
MOST_IDLE_BYTES, MOST_IDLE_BLOCKS = 1 << 29, 512


class Launch(IntEnum):
    """The words of a launch's table. Each buffer has a slot for its address, and the arguments' slots come first."""

    POOL, MAILBOXES, WORKERS, STEPS, STEP_COUNT, SLOT_COUNT, RESULT_COUNT, MOST_OPERANDS = range(8)
    #: What the slots hold at first.
    CONSTANTS = 8
    #: The Python functions that raise the error with a given code, and that start a given number of workers.
    FAIL, START = 9, 10
    #: Tiny temporaries lie on the stack. They take the slots after the arguments', and a cache line each.
    TINY_COUNT = 11


class Step(IntEnum):
    """The words that describe one kernel of a launch. Its first operand is its scratch."""

    PARAMETERS, WORKERS, OPERANDS, OPERAND_COUNT = range(4)
    #: What to add to the kernel's error word, to get the launch's code for that error.
    FAILURES_BEFORE = 4


class Operand(IntEnum):
    """The words that describe one use of a buffer. It is allocated at its first use, and freed after its last."""

    SLOT, IS_FIRST_USE, IS_LAST_USE, BYTES, BYTES_PER_WORKER = range(5)
    #: The error code for a shortage of memory.
    FAILURE = 5
    #: Only a result has a dtype. The strides follow its shape, and `RESULT` is its place among the results.
    DTYPE, NDIM, SHAPE, RESULT = range(6, 10)


class Shortcut(IntEnum):
    """The words of a shortcut's table. `builtins.shortcut` describes them."""

    SUMMARY, ERROR_STATE, WATCHER, NONE, MISSING, ARRAY_TYPE, RUN, UNPACKS = range(8)
    ARRAY_COUNT, LAYOUTS, LOOKUP_COUNT, LOOKUPS = range(8, 12)


def record(kind: type[IntEnum], **fields: Any) -> list[Any]:
    """The words of one of these tables. Those that are not given are 0."""
    return [fields.get(name.lower(), 0) for name in kind._member_names_]
