"""The launcher and the workers' loop, as machine code. Neither needs the GIL, so a hand-off takes microseconds.

A caller offers its job to idle workers and starts on the chunks at once. It withdraws any offer that has not been
taken by the time the chunks run out. So it never waits for a worker that is asleep, busy with another caller, or
lost in a fork.
"""

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.words import WORD, Word, WordBuilder
from fusedflow._compiler.backends.kernel_args import PARAMETERS, SCRATCH

# The fields of a job, in words: the next chunk to claim, how many threads may take part, how many workers have
# finished, the error word, and the start of the kernel's `pointers`.
NEXT_CHUNK, THREADS, FINISHED, ERROR, POINTERS = 0, 1, 8, 9, 16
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


def _run_chunks(code: WordBuilder, job: Word, thread: Word | int, thread_state: Word | None = None) -> None:
    """Claims and runs batches of chunks until none are left.

    A batch is consecutive, so hardware prefetchers can follow it. Batches shrink, so that all threads finish together.
    The calling thread passes its saved `PyThreadState`, so that Ctrl-C can stop a long kernel.
    """
    block, done = job[POINTERS + PARAMETERS], code.variable(0)
    chunks = block[abi.CHUNKS]
    with code.while_loop(lambda: job[NEXT_CHUNK] < chunks):
        count = (chunks - job[NEXT_CHUNK]) // (job[THREADS] * BATCHES_PER_THREAD)
        count = code.select(count < 1, 1, count)
        first = job.fetch_add(NEXT_CHUNK, count)
        stop = code.select(chunks < first + count, chunks, first + count)
        # Going backwards reverses the order of the batches only. Memory is still read fastest forwards.
        start = code.select(block[abi.BACKWARDS], chunks - stop, first)
        with code.for_range(0, stop - first) as place, code.if_then(job[ERROR].ne(abi.RAISED)):
            _run(code, job, start + place, thread)
            if thread_state is not None:
                done[0] += 1
                with code.if_then(thread_state.ne(0) & done[0].eq(block[abi.CHUNKS_PER_CHECK])):
                    _check_signals(code, job, thread_state)
                    done[0] = 0


def _check_signals(code: WordBuilder, job: Word, thread_state: Word) -> None:
    code.call_c("PyEval_RestoreThread", thread_state)
    with code.if_then(code.call_c("PyErr_CheckSignals", returns_int=True)):
        job[ERROR] = abi.RAISED
    code.call_c("PyEval_SaveThread")


def launch(code: WordBuilder, parameters: Word, arguments: Word, count: Word) -> Word:
    """The C function behind `kernel(workers, scratch, *arrays)`, a built-in method bound to the parameter block.

    It offers the job to the first `workers` workers, and returns the error word.
    """
    block, workers = parameters[ARRAY_DATA], code.call_c("PyLong_AsLongLong", arguments[0])
    job = code.on_stack(count + POINTERS + workers + block[abi.STACK_SCRATCH])
    pointers, offers = job.at(POINTERS), job.at(count + POINTERS)
    job[NEXT_CHUNK] = job[FINISHED] = job[ERROR] = 0
    job[THREADS], pointers[PARAMETERS] = workers + 1, block
    with code.for_range(SCRATCH, count) as place:
        pointers[place] = arguments[place][ARRAY_DATA]
    with code.if_then(block[abi.STACK_SCRATCH]):
        pointers[SCRATCH] = offers.at(workers)
    thread_state, offered, taken = (code.variable(0) for _ in range(3))
    with code.if_then(block[abi.RELEASES_GIL]):
        thread_state[0] = code.call_c("PyEval_SaveThread")
    _run(code, job, abi.BEFORE, 0)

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
    _run_chunks(code, job, 0, thread_state[0])
    with code.for_range(0, offered[0]) as offer:
        taken[0] += offers[offer].compare_and_swap(abi.STATE, job, abi.IDLE).eq(0)
    with code.while_loop(lambda: job[FINISHED] < taken[0]):
        code.call_c("fusedflow_yield")

    with code.if_then(job[ERROR].ne(abi.RAISED)):
        _run(code, job, abi.AFTER, 0)
    with code.if_then(thread_state[0]):
        code.call_c("PyEval_RestoreThread", thread_state[0])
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
