"""The launcher and the workers' loop, compiled by Numba. Neither holds the GIL, so a hand-off takes microseconds.

A caller offers its job to idle workers and starts on the chunks at once. It withdraws any offer that has not been
taken by the time the chunks run out. So it never waits for a worker that is asleep, busy with another caller, or
lost in a fork.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fusedflow.backends.cpu import abi
from fusedflow.backends.cpu.compilation import export, native
from fusedflow.backends.cpu.primitives import I32, I64, call
from fusedflow.backends.frame import BLOCK, SCRATCH

WORD = 8
# A job: the next chunk to claim, how many workers are done with it, its error word, and then the kernel's frame.
NEXT_CHUNK, FINISHED, ERROR, FRAME = (WORD * word for word in (0, 8, 9, 16))
# Where NumPy keeps an array's data pointer. Its C macros fix this.
ARRAY_DATA = object.__basicsize__
# How often an idle worker yields its core before it sleeps: long enough for the next kernel of a plan to find it awake.
PATIENCE = 400


def _instruction(generate: Callable[..., Any]) -> Any:
    """A function of int64s, for Numba code to call, whose body is `generate(builder, *values)`."""

    @intrinsic  # type: ignore[untyped-decorator]
    def function(_typing_context: Any, *args: Any) -> Any:
        def lower(_context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            return generate(builder, *(builder.extract_value(packed[0], place) for place in range(len(args))))

        return types.int64(types.StarArgUniTuple(types.int64, len(args))), lower

    return function


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


def _external(name: str, *narrow_arguments: int) -> Any:
    return _instruction(lambda builder, *args: call(builder, name, I64, [*args, *map(I32, narrow_arguments)]))


def _poke(builder: Any, address: Any, value: Any) -> Any:
    builder.store_atomic(value, _word(builder, address), "release", WORD)
    return value


peek = _instruction(lambda b, address: b.load_atomic(_word(b, address), "acquire", WORD))
poke = _instruction(_poke)
fetch_add = _instruction(lambda b, address, value: b.atomic_rmw("add", _word(b, address), value, "seq_cst"))
swap_if = _instruction(
    lambda b, address, old, new: b.zext(b.extract_value(b.cmpxchg(_word(b, address), old, new, "seq_cst"), 1), I64)
)
stack_words = _instruction(lambda b, count: b.ptrtoint(b.alloca(I64, count), I64))
call_kernel = _instruction(
    lambda b, entry, *args: b.call(b.inttoptr(entry, ir.FunctionType(I64, [I64] * 3).as_pointer()), args)
)
wait_for_lock = _external("PyThread_acquire_lock", 1)
release_lock = _external("PyThread_release_lock")
yield_core = _external("fusedflow_yield")
release_gil, acquire_gil = _external("PyEval_SaveThread"), _external("PyEval_RestoreThread")
check_signals = _instruction(lambda b: b.sext(call(b, "PyErr_CheckSignals", I32, []), I64))
from_python_int, to_python_int = _external("PyLong_AsLongLong"), _external("PyLong_FromLongLong")


@native
def _run(job: int, chunk: int, thread: int) -> None:
    block = peek(job + FRAME + WORD * BLOCK)
    error = call_kernel(peek(block + WORD * abi.ENTRY), job + FRAME, chunk, thread)
    if error:
        swap_if(job + ERROR, 0, error)


@native
def _run_chunks(job: int, thread: int, thread_state: int) -> None:
    """The caller passes the state in which it released the GIL, so that Ctrl-C can stop a long kernel."""
    block = peek(job + FRAME + WORD * BLOCK)
    chunks, done = peek(block + WORD * abi.CHUNKS), 0
    turn = fetch_add(job + NEXT_CHUNK, 1)
    while turn < chunks:
        _run(job, chunks - 1 - turn if peek(block + WORD * abi.BACKWARDS) else turn, thread)
        done += 1
        if thread_state and done % peek(block + WORD * abi.UNINTERRUPTED) == 0:
            acquire_gil(thread_state)
            if check_signals():
                poke(job + ERROR, abi.RAISED)
                poke(job + NEXT_CHUNK, chunks)
            release_gil()
        turn = fetch_add(job + NEXT_CHUNK, 1)


def launch(parameters: int, arguments: int, count: int) -> Any:
    """The C function behind `kernel(workers, scratch, *arrays)`, a built-in method of the array of parameters.

    The first `workers` workers may help. It gives the error word.
    """
    export()
    block, workers = peek(parameters + ARRAY_DATA), from_python_int(peek(arguments))
    own_scratch = peek(block + WORD * abi.OWN_SCRATCH)
    job = stack_words(FRAME // WORD + count + workers + own_scratch)
    offers = job + FRAME + WORD * count
    poke(job + NEXT_CHUNK, 0)
    poke(job + FINISHED, 0)
    poke(job + ERROR, 0)
    poke(job + FRAME + WORD * BLOCK, block)
    for place in range(SCRATCH, count):
        poke(job + FRAME + WORD * place, peek(peek(arguments + WORD * place) + ARRAY_DATA))
    if own_scratch:
        poke(job + FRAME + WORD * SCRATCH, offers + WORD * workers)
    thread_state = release_gil() if peek(block + WORD * abi.RELEASES_GIL) else 0
    _run(job, abi.BEFORE, 0)

    mailboxes = peek(block + WORD * abi.MAILBOXES)
    offered = 0
    for worker in range(workers):
        mailbox = mailboxes + WORD * abi.MAILBOX_WORDS * worker
        is_woken = swap_if(mailbox, abi.ASLEEP, job)
        if is_woken:
            release_lock(peek(mailbox + WORD * abi.LOCK))
        if is_woken or swap_if(mailbox, abi.IDLE, job):
            poke(offers + WORD * offered, mailbox)
            offered += 1
    _run_chunks(job, 0, thread_state)
    taken = 0
    for offer in range(offered):
        taken += 1 - swap_if(peek(offers + WORD * offer), job, abi.IDLE)
    while peek(job + FINISHED) < taken:
        yield_core()

    if peek(job + ERROR) != abi.RAISED:
        _run(job, abi.AFTER, 0)
    if thread_state:
        acquire_gil(thread_state)
    return 0 if peek(job + ERROR) == abi.RAISED else to_python_int(peek(job + ERROR))


def serve(mailbox: int, thread: int) -> Any:
    """A worker's life. Its lock is held whenever it is awake."""
    export()
    waited = 0
    while mailbox:
        job = peek(mailbox)
        if job != abi.IDLE and swap_if(mailbox, job, abi.BUSY):
            _run_chunks(job, thread, 0)
            poke(mailbox, abi.IDLE)
            fetch_add(job + FINISHED, 1)  # From here on the job may be gone.
            waited = 0
        elif waited < PATIENCE:
            yield_core()
            waited += 1
        elif swap_if(mailbox, abi.IDLE, abi.ASLEEP):
            wait_for_lock(peek(mailbox + WORD * abi.LOCK))
            waited = 0
    return 0
