"""The binary interface between kernels, the launcher and the runtime.

A kernel is `int64 kernel(void **pointers, int64 chunk, int64 thread)`. It returns its error word: 0, or the code of a
failed requirement. `pointers` is indexed by `Memory.array`, as numbered in `backends.kernel_args`.
"""

# The header of the parameter block, one word each:
#   ENTRY             the kernel's address
#   CHUNKS            its number of chunks
#   BACKWARDS         whether chunks are claimed from last to first
#   MAILBOXES         the address of the workers' mailboxes
#   RELEASES_GIL      whether the launcher releases the GIL
#   STACK_SCRATCH     how many words of scratch the launcher allocates on its stack
#   CHUNKS_PER_CHECK  how many chunks the caller runs between checks for signals
#   FORK, POLL        for a loop kernel, the addresses of the launcher's functions of those names
ENTRY, CHUNKS, BACKWARDS, MAILBOXES, RELEASES_GIL, STACK_SCRATCH, CHUNKS_PER_CHECK, FORK, POLL, BLOCK_HEADER = range(10)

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
