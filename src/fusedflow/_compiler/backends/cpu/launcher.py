"""The launcher and the workers' loop, as machine code. Neither needs the GIL, so a hand-off takes microseconds.

A caller offers its job to idle workers and starts on the chunks at once. It withdraws any offer that has not been
taken by the time the chunks run out. So it never waits for a worker that is asleep, busy with another caller, or
lost in a fork.
"""

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.words import WORD, Word, Words
from fusedflow._compiler.backends.frame import BLOCK, SCRATCH

# A job's words: the next chunk to claim, how many threads may take part, how many workers are done with it, its error
# word, and the kernel's frame.
NEXT_CHUNK, THREADS, FINISHED, ERROR, FRAME = 0, 1, 8, 9, 16
# A claim takes this fraction of a thread's share of what is left.
RUNS_A_THREAD = 3
# The word in which NumPy keeps an array's data pointer. Its C macros fix this.
ARRAY_DATA = object.__basicsize__ // WORD
# How often an idle worker yields its core before it sleeps: long enough for the next kernel of a plan to find it awake.
PATIENCE = 400


def _run(code: Words, job: Word, chunk: Word | int, thread: Word | int) -> None:
    error = job[FRAME + BLOCK][abi.ENTRY](job.at(FRAME), chunk, thread)
    with code.when(error):
        job.swap_if(ERROR, 0, error)


def _run_chunks(code: Words, job: Word, thread: Word | int, thread_state: Word | None = None) -> None:
    """A thread claims a run of chunks, which prefetchers can follow. Runs get shorter, so that all finish together.

    The caller passes the state in which it released the GIL, so that Ctrl-C can stop a long kernel.
    """
    block, done = job[FRAME + BLOCK], code.variable(0)
    chunks = block[abi.CHUNKS]
    with code.as_long_as(lambda: job[NEXT_CHUNK] < chunks):
        count = (chunks - job[NEXT_CHUNK]) // (job[THREADS] * RUNS_A_THREAD)
        count = code.select(count < 1, 1, count)
        first = job.add(NEXT_CHUNK, count)
        stop = code.select(chunks < first + count, chunks, first + count)
        # Backwards, the runs come last first. Within one, memory is still best read forwards.
        start = code.select(block[abi.BACKWARDS], chunks - stop, first)
        with code.counting(0, stop - first) as place, code.when(job[ERROR].ne(abi.RAISED)):
            _run(code, job, start + place, thread)
            if thread_state is not None:
                done[0] += 1
                with code.when(thread_state.ne(0) & done[0].eq(block[abi.UNINTERRUPTED])):
                    _heed_signals(code, job, thread_state)
                    done[0] = 0


def _heed_signals(code: Words, job: Word, thread_state: Word) -> None:
    code.external("PyEval_RestoreThread", thread_state)
    with code.when(code.external("PyErr_CheckSignals", gives_int=True)):
        job[ERROR] = abi.RAISED
    code.external("PyEval_SaveThread")


def launch(code: Words, parameters: Word, arguments: Word, count: Word) -> Word:
    """The C function behind `kernel(workers, scratch, *arrays)`, a built-in method of the array of parameters.

    The first `workers` workers may help. It gives the error word.
    """
    block, workers = parameters[ARRAY_DATA], code.external("PyLong_AsLongLong", arguments[0])
    job = code.on_stack(count + FRAME + workers + block[abi.OWN_SCRATCH])
    frame, offers = job.at(FRAME), job.at(count + FRAME)
    job[NEXT_CHUNK] = job[FINISHED] = job[ERROR] = 0
    job[THREADS], frame[BLOCK] = workers + 1, block
    with code.counting(SCRATCH, count) as place:
        frame[place] = arguments[place][ARRAY_DATA]
    with code.when(block[abi.OWN_SCRATCH]):
        frame[SCRATCH] = offers.at(workers)
    thread_state, offered, taken = (code.variable(0) for _ in range(3))
    with code.when(block[abi.RELEASES_GIL]):
        thread_state[0] = code.external("PyEval_SaveThread")
    _run(code, job, abi.BEFORE, 0)

    with code.counting(0, workers) as worker:
        mailbox = block[abi.MAILBOXES].at(worker * abi.MAILBOX_WORDS)
        is_woken = mailbox.swap_if(abi.STATE, abi.ASLEEP, job)
        with code.when(is_woken):
            code.external("PyThread_release_lock", mailbox[abi.LOCK])
        is_offered = code.variable(is_woken)
        with code.when(is_woken.eq(0)):
            is_offered[0] = mailbox.swap_if(abi.STATE, abi.IDLE, job)
        offers[offered[0]] = mailbox
        offered[0] += is_offered[0]
    _run_chunks(code, job, 0, thread_state[0])
    with code.counting(0, offered[0]) as offer:
        taken[0] += offers[offer].swap_if(abi.STATE, job, abi.IDLE).eq(0)
    with code.as_long_as(lambda: job[FINISHED] < taken[0]):
        code.external("fusedflow_yield")

    with code.when(job[ERROR].ne(abi.RAISED)):
        _run(code, job, abi.AFTER, 0)
    with code.when(thread_state[0]):
        code.external("PyEval_RestoreThread", thread_state[0])
    result = code.variable(0)  # A null pointer tells Python of an exception.
    with code.when(job[ERROR].ne(abi.RAISED)):
        result[0] = code.external("PyLong_FromLongLong", job[ERROR])
    return result[0]


def serve(code: Words, mailbox: Word, thread: Word) -> Word:
    """A worker's life. Its lock is held whenever it is awake."""
    waited = code.variable(0)
    with code.as_long_as(lambda: mailbox):
        job = mailbox[abi.STATE]
        with code.when(job.ne(abi.IDLE)), code.when(mailbox.swap_if(abi.STATE, job, abi.BUSY)):
            _run_chunks(code, job, thread)
            mailbox[abi.STATE] = abi.IDLE
            job.add(FINISHED, 1)  # From here on the job may be gone.
            waited[0] = 0
        code.external("fusedflow_yield")
        waited[0] += 1
        with code.when((waited[0] < PATIENCE).eq(0)), code.when(mailbox.swap_if(abi.STATE, abi.IDLE, abi.ASLEEP)):
            code.external("PyThread_acquire_lock", mailbox[abi.LOCK], 1)
            waited[0] = 0
    return mailbox
