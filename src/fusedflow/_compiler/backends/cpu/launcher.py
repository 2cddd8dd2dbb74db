"""The launcher and the workers' loop, as machine code. Neither needs the GIL, so a hand-off takes microseconds.

A caller offers its job to idle workers and starts on the chunks at once. It withdraws any offer that has not been
taken by the time the chunks run out. So it never waits for a worker that is asleep, busy with another caller, or
lost in a fork.
"""

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.host import CACHE_LINE
from fusedflow._compiler.backends.cpu.words import WORD, Word, WordBuilder
from fusedflow._compiler.backends.kernel_args import PARAMETERS, SCRATCH

# The fields of a job, in words: the next chunk to claim, how many threads may take part, how many chunks there are,
# the caller's `PyThreadState` if it has released the GIL, how often it has polled, how many workers have finished, the
# error word, and the start of the kernel's `pointers`.
NEXT_CHUNK, THREADS, CHUNKS, THREAD_STATE, POLLS, FINISHED, ERROR, POINTERS = 0, 1, 2, 3, 4, 8, 9, 16
# Taking the GIL back from a busy thread takes 5 ms, so only one poll in this many checks for signals.
POLLS_PER_CHECK, SPINS_PER_POLL = 1024, 256
# Guided self-scheduling: each claim takes the remaining chunks divided by this many times the number of threads.
BATCHES_PER_THREAD = 3
# The offset, in words, of the data pointer in a NumPy array object. NumPy's C macros make it stable.
ARRAY_DATA = object.__basicsize__ // WORD
# An idle worker yields its core this often before it sleeps, so the next kernel of a plan finds it awake.
SPINS_BEFORE_SLEEP = 400


def _run(code: WordBuilder, job: Word, chunk: Word | int, thread: Word | int) -> None:
    error = job[POINTERS + PARAMETERS][abi.ENTRY](job.at(POINTERS), chunk, thread)
    with code.if_then(error):
        job.compare_and_swap(ERROR, 0, error)


def _run_chunks(code: WordBuilder, job: Word, thread: Word | int) -> None:
    """Claims and runs batches of chunks until none are left.

    A batch is consecutive, so hardware prefetchers can follow it. Batches shrink, so that all threads finish together.
    The calling thread also checks for signals, so that Ctrl-C can stop a long kernel.
    """
    block, done, chunks = job[POINTERS + PARAMETERS], code.variable(0), job[CHUNKS]
    with code.while_loop(lambda: job[NEXT_CHUNK] < chunks):
        count = (chunks - job[NEXT_CHUNK]) // (job[THREADS] * BATCHES_PER_THREAD)
        count = code.select(count < 1, 1, count)
        first = job.fetch_add(NEXT_CHUNK, count)
        stop = code.select(chunks < first + count, chunks, first + count)
        # Going backwards reverses the order of the batches only. Memory is still read fastest forwards.
        start = code.select(block[abi.BACKWARDS], chunks - stop, first)
        with code.for_range(0, stop - first) as place, code.if_then(job[ERROR].eq(0)):
            _run(code, job, start + place, thread)
            if isinstance(thread, int):
                done[0] += 1
                with code.if_then(job[THREAD_STATE].ne(0) & done[0].eq(block[abi.CHUNKS_PER_CHECK])):
                    _check_signals(code, job)
                    done[0] = 0


def _check_signals(code: WordBuilder, job: Word) -> None:
    with code.if_then(job[ERROR].ne(abi.RAISED)):
        code.call_c("PyEval_RestoreThread", job[THREAD_STATE])
        with code.if_then(code.call_c("PyErr_CheckSignals", returns_int=True)):
            job[ERROR] = abi.RAISED
        code.call_c("PyEval_SaveThread")


def _poll(code: WordBuilder, job: Word) -> None:
    with code.if_then(job[THREAD_STATE].eq(0)):
        job[THREAD_STATE] = code.call_c("PyEval_SaveThread")
    job[POLLS] += 1
    with code.if_then((job[POLLS] & (POLLS_PER_CHECK - 1)).eq(0)):
        _check_signals(code, job)


def poll(code: WordBuilder, pointers: Word, thread: Word) -> Word:
    """Returns the error word. On the calling thread, it releases the GIL, and now and then checks for signals."""
    job = pointers.at(-POINTERS)
    with code.if_then(thread.eq(0)):
        _poll(code, job)
    return job[ERROR]


def fork(code: WordBuilder, pointers: Word, chunks: Word) -> Word:
    """Runs that many chunks of a job's kernel, with the help of idle workers. Returns the error word."""
    job = pointers.at(-POINTERS)
    block, workers = pointers[PARAMETERS], code.select(chunks < job[THREADS], chunks, job[THREADS]) - 1
    job[NEXT_CHUNK] = job[FINISHED] = 0
    job[CHUNKS] = chunks
    offers, offered, taken, spins = code.on_stack(job[THREADS]), *(code.variable(0) for _ in range(3))
    with code.for_range(0, workers) as worker:
        mailbox = block[abi.MAILBOXES].at(worker * abi.MAILBOX_WORDS)
        is_woken = mailbox.compare_and_swap(abi.STATE, abi.ASLEEP, job)
        with code.if_then(is_woken):
            code.call_c("PyThread_release_lock", mailbox[abi.LOCK])
        is_offered = code.variable(is_woken)
        with code.if_then(is_woken.eq(0)):
            is_offered[0] = mailbox.compare_and_swap(abi.STATE, abi.IDLE, job)
        offers[offered[0]] = mailbox
        offered[0] += is_offered[0]
    _run_chunks(code, job, 0)
    with code.for_range(0, offered[0]) as offer:
        taken[0] += offers[offer].compare_and_swap(abi.STATE, job, abi.IDLE).eq(0)
    with code.while_loop(lambda: job[FINISHED] < taken[0]):
        code.call_c("fusedflow_yield")
        spins[0] += 1
        with code.if_then((spins[0] & (SPINS_PER_POLL - 1)).eq(0)):  # A worker's chunk may never end.
            _poll(code, job)
    return job[ERROR]


def launch(code: WordBuilder, parameters: Word, arguments: Word, count: Word) -> Word:
    """The C function behind `kernel(workers, scratch, *arrays)`, a built-in method bound to the parameter block.

    It may use the first `workers` workers, and returns the error word.
    """
    block = parameters[ARRAY_DATA]
    job = code.on_stack(count + POINTERS + block[abi.STACK_SCRATCH])
    pointers = job.at(POINTERS)
    job[ERROR] = job[THREAD_STATE] = job[POLLS] = 0
    job[THREADS], pointers[PARAMETERS] = code.call_c("PyLong_AsLongLong", arguments[0]) + 1, block
    with code.for_range(SCRATCH, count) as place:
        pointers[place] = arguments[place][ARRAY_DATA]
    with code.if_then(block[abi.STACK_SCRATCH]):
        pointers[SCRATCH] = pointers.at(count)
    pointers[SCRATCH] = (pointers[SCRATCH] + (CACHE_LINE - 1)) & -CACHE_LINE  # The caller leaves room for this.
    with code.if_then(block[abi.RELEASES_GIL]):
        job[THREAD_STATE] = code.call_c("PyEval_SaveThread")
    _run(code, job, abi.BEFORE, 0)
    with code.if_then(fork(code, pointers, block[abi.CHUNKS]).eq(0)):
        _run(code, job, abi.AFTER, 0)
    with code.if_then(job[THREAD_STATE]):
        code.call_c("PyEval_RestoreThread", job[THREAD_STATE])
    result = code.variable(0)  # Returning NULL tells Python that an exception is set.
    with code.if_then(job[ERROR].ne(abi.RAISED)):
        result[0] = code.call_c("PyLong_FromLongLong", job[ERROR])
    return result[0]


def serve(code: WordBuilder, mailbox: Word, thread: Word) -> Word:
    """The main loop of a worker thread. Its lock is held while it is awake, so acquiring it again puts it to sleep."""
    waited = code.variable(0)
    with code.while_loop(lambda: mailbox):
        job = mailbox[abi.STATE]
        with code.if_then(job.ne(abi.IDLE)), code.if_then(mailbox.compare_and_swap(abi.STATE, job, abi.BUSY)):
            _run_chunks(code, job, thread)
            mailbox[abi.STATE] = abi.IDLE
            job.fetch_add(FINISHED, 1)  # After this, the caller may return and free the job.
            waited[0] = 0
        code.call_c("fusedflow_yield")
        waited[0] += 1
        with (
            code.if_then((waited[0] < SPINS_BEFORE_SLEEP).eq(0)),
            code.if_then(mailbox.compare_and_swap(abi.STATE, abi.IDLE, abi.ASLEEP)),
        ):
            code.call_c("PyThread_acquire_lock", mailbox[abi.LOCK], 1)
            waited[0] = 0
    return mailbox
