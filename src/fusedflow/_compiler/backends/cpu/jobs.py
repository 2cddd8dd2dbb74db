"""How threads share a kernel's chunks, as machine code. It needs no GIL, so a hand-off takes microseconds.

A caller offers its job to idle workers and starts on the chunks at once. It withdraws any offer that has not been
taken by the time the chunks run out. So it never waits for a worker that is asleep, busy with another caller, or
lost in a fork.
"""

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.host import CACHE_LINE
from fusedflow._compiler.backends.cpu.words import Word, WordBuilder
from fusedflow._compiler.backends.kernel_args import PARAMETERS

# The fields of a job, in words: the address of its shares, how many threads may take part, how many shares there are,
# the caller's `PyThreadState` if it has released the GIL, how often it has polled, how many workers have finished, the
# error word, and the start of the kernel's `pointers`.
SHARES, THREADS, SHARE_COUNT, THREAD_STATE, POLLS, FINISHED, ERROR, POINTERS = 0, 1, 2, 3, 4, 8, 9, 16
# Taking the GIL back from a busy thread takes 5 ms, so only one poll in this many checks for signals.
POLLS_PER_CHECK, SPINS_PER_POLL = 1024, 256
# The fields of a thread's share of the chunks, which fills a cache line: how many are claimed, its start and its size.
CLAIMED, START, SIZE, SHARE_WORDS = 0, 1, 2, 8
# Guided self-scheduling: each claim takes what remains of a share, divided by this.
BATCHES = 3
# An idle worker yields its core this often before it sleeps, so the next kernel of a plan finds it awake.
SPINS_BEFORE_SLEEP = 400


def _run(code: WordBuilder, job: Word, chunk: Word | int, thread: Word | int) -> None:
    error = job[POINTERS + PARAMETERS][abi.ENTRY](job.at(POINTERS), chunk, thread)
    with code.if_then(error):
        job.compare_and_swap(ERROR, 0, error)


def _run_chunks(code: WordBuilder, job: Word, thread: Word | int) -> None:
    """Claims and runs batches of chunks until none are left: first those of its own share, and then the others'.

    So from one kernel to the next a thread keeps to the same rows, which are in its own caches. A batch is consecutive,
    so hardware prefetchers can follow it. Batches shrink, so that all threads finish together. The calling thread also
    checks for signals, so that Ctrl-C can stop a long kernel.
    """
    block, done, count = job[POINTERS + PARAMETERS], code.variable(0), job[SHARE_COUNT]
    with code.for_range(0, count) as turn:
        number = code.select(turn + thread < count, turn + thread, turn + thread - count)
        _run_share(code, job, job[SHARES].at(number * SHARE_WORDS), block, thread, done)


def _run_share(code: WordBuilder, job: Word, share: Word, block: Word, thread: Word | int, done: Word) -> None:
    with code.while_loop(lambda: share[CLAIMED] < share[SIZE]):
        count = (share[SIZE] - share[CLAIMED]) // BATCHES
        count = code.select(count < 1, 1, count)
        first = share.fetch_add(CLAIMED, count)
        stop = code.minimum(share[SIZE], first + count)
        # Going backwards reverses the order of the batches only. Memory is still read fastest forwards.
        start = share[START] + code.select(block[abi.BACKWARDS], share[SIZE] - stop, first)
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
        with code.if_then(job[ERROR].ne(abi.RAISED)):
            result = code.call_c("PyObject_CallNoArgs", code.address_of("fusedflow_safepoint"))
            with code.if_then(result.eq(0)):
                job[ERROR] = abi.RAISED
            code.call_c("Py_DecRef", result)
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
    block, workers = pointers[PARAMETERS], code.minimum(chunks, job[THREADS]) - 1
    shares = code.on_stack((workers + 2) * SHARE_WORDS).rounded_up(CACHE_LINE)
    job[FINISHED], job[SHARES], job[SHARE_COUNT] = 0, shares, workers + 1
    with code.for_range(0, workers + 1) as number:
        share, start = shares.at(number * SHARE_WORDS), chunks * number // (workers + 1)
        share[CLAIMED], share[START], share[SIZE] = 0, start, chunks * (number + 1) // (workers + 1) - start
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


def run_job(code: WordBuilder, job: Word, workers: Word) -> Word:
    """Runs all of a kernel, whose `pointers` are in place. It may use the first `workers`. Returns the error word."""
    block = job[POINTERS + PARAMETERS]
    job[ERROR] = job[THREAD_STATE] = job[POLLS] = 0
    job[THREADS] = workers + 1
    with code.if_then(block[abi.RELEASES_GIL]):
        job[THREAD_STATE] = code.call_c("PyEval_SaveThread")
    _run(code, job, abi.BEFORE, 0)
    with code.if_then(block[abi.CHUNKS] > 1):
        block[abi.FORK](job.at(POINTERS), block[abi.CHUNKS])
    with code.if_then(block[abi.CHUNKS].eq(1) & job[ERROR].eq(0)):
        _run(code, job, 0, 0)
    with code.if_then(job[ERROR].eq(0)):
        _run(code, job, abi.AFTER, 0)
    with code.if_then(job[THREAD_STATE]):
        code.call_c("PyEval_RestoreThread", job[THREAD_STATE])
        with code.if_then(job[ERROR].eq(0)), code.if_then(code.call_c("PyErr_CheckSignals", returns_int=True)):
            job[ERROR] = abi.RAISED
    return job[ERROR]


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
