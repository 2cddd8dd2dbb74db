"""The agreement between kernels, the launcher and the runtime.

A kernel is `int64 kernel(void **frame, int64 chunk, int64 thread)`. It returns its error word: 0, or the code
of a failed requirement. The frame has a pointer for each number that `backends.frame` gives a `Memory`.
"""

# The first words of the block: the kernel's address, its number of chunks, whether they are taken last first, the
# address of the mailboxes, whether to release the GIL, how many words of scratch the launcher is to provide, and how
# many chunks the caller runs before it checks for signals.
ENTRY, CHUNKS, BACKWARDS, MAILBOXES, RELEASES_GIL, OWN_SCRATCH, UNINTERRUPTED, BLOCK_HEADER = range(8)

# The error word of a kernel that leaves a Python exception pending.
RAISED = -1

# The values of `chunk` for the parts that run once.
BEFORE, AFTER = -1, -2

# A worker's mailbox: a word for its state, and its lock's address. It fills a cache line.
STATE, LOCK, MAILBOX_WORDS = 0, 1, 8

# A state is one of these, or the address of a job on offer.
IDLE, ASLEEP, BUSY = range(3)
