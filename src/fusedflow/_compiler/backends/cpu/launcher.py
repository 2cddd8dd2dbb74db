"""The built-in function that allocates arrays and runs a series of kernels, as machine code. `abi` has its tables."""

from fusedflow._base.c_api import WRITEABLE
from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.abi import DATA, FLAGS, HANDLER, Launch, Operand, Step
from fusedflow._compiler.backends.cpu.host import CACHE_LINE
from fusedflow._compiler.backends.cpu.jobs import POINTERS, run_job
from fusedflow._compiler.backends.cpu.words import WORD, Word, WordBuilder
from fusedflow._compiler.backends.kernel_args import PARAMETERS, SCRATCH

_OWNS_DATA = 0x4
# NumPy's domain in `tracemalloc`.
_TRACED = 389047


def _call_back(code: WordBuilder, function: Word, number: Word) -> Word:
    """Calls a Python function with an integer. Returns whether it raised."""
    argument = code.call_c("PyLong_FromLongLong", number)
    result = code.call_c("PyObject_CallOneArg", function, argument)
    code.call_c("Py_DecRef", argument)
    code.call_c("Py_DecRef", result)
    return result.eq(0)


def _new_array(code: WordBuilder, pool: Word, operand: Word, data: Word) -> Word:
    """An array that owns `data`, or NULL."""
    dtype, ndim, shape = operand[Operand.DTYPE], operand[Operand.NDIM], operand[Operand.SHAPE]
    code.call_c("Py_IncRef", dtype)
    array = pool[abi.NEW_ARRAY](pool[abi.ARRAY_TYPE], dtype, ndim, shape, shape.at(ndim), data, WRITEABLE, 0)
    with code.if_then(array):
        code.call_c("Py_IncRef", pool[abi.CAPSULE])
        array[FLAGS], array[HANDLER] = array[FLAGS] | _OWNS_DATA, pool[abi.CAPSULE]
    return array


def _size(operand: Word, workers: Word) -> Word:
    return operand[Operand.BYTES] + workers * operand[Operand.BYTES_PER_WORKER]


def _allocate(code: WordBuilder, pool: Word, operand: Word, workers: Word, results: Word, error: Word) -> Word:
    size, is_result = _size(operand, workers), operand[Operand.DTYPE].ne(0)
    data = code.variable(pool[abi.MALLOC](pool, size))
    with code.if_then(data[0].ne(0) & is_result):
        array = _new_array(code, pool, operand, data[0])
        code.call_c("PyTuple_SetItem", results, operand[Operand.RESULT], array)
        with code.if_then(array.eq(0)):
            code.call_c("PyErr_Clear")
            pool[abi.FREE](pool, data[0], 0)
            data[0] = 0
    with code.if_then(data[0].ne(0) & (is_result | (size >= abi.LEAST_RECYCLED))):
        code.call_c("PyTraceMalloc_Track", _TRACED, data[0], size)
    with code.if_then(data[0].eq(0)):
        error[0] = operand[Operand.FAILURE]
    return data[0]


def launch(code: WordBuilder, owner: Word, arguments: Word, count: Word) -> Word:
    """The C function behind `launch(threads, *arrays)`, which is bound to an array that holds its table."""
    table, error = owner[DATA], code.variable(0)
    pool, slots = table[Launch.POOL], code.on_stack(table[Launch.SLOT_COUNT])
    job = code.on_stack(table[Launch.MOST_OPERANDS] + POINTERS + SCRATCH)
    with code.for_range(0, table[Launch.SLOT_COUNT]) as slot:
        slots[slot] = table[Launch.CONSTANTS][slot]
    with code.for_range(1, count) as place:
        slots[place - 1] = arguments[place][DATA]
    stack = code.on_stack((table[Launch.TINY_COUNT] + 1) * (CACHE_LINE // WORD)).rounded_up(CACHE_LINE)
    with code.for_range(0, table[Launch.TINY_COUNT]) as place:
        slots[count - 1 + place] = stack + place * CACHE_LINE

    most_workers = code.minimum(code.call_c("PyLong_AsLongLong", arguments[0]) - 1, table[Launch.WORKERS])
    with code.if_then(most_workers > 0):
        last = table[Launch.MAILBOXES].at((most_workers - 1) * abi.MAILBOX_WORDS)
        with code.if_then(last[abi.LOCK].eq(0)), code.if_then(_call_back(code, table[Launch.START], most_workers)):
            error[0] = abi.RAISED
    results = code.variable(code.call_c("PyTuple_New", table[Launch.RESULT_COUNT]))
    error[0] = code.select(results[0], error[0], abi.RAISED)

    # After an error, the remaining steps only free what has been allocated.
    with code.for_range(0, table[Launch.STEP_COUNT]) as number:
        step = table[Launch.STEPS].at(number * len(Step))
        workers, operands = code.minimum(most_workers, step[Step.WORKERS]), step[Step.OPERANDS]
        with code.for_range(0, step[Step.OPERAND_COUNT]) as place:
            operand = operands.at(place * len(Operand))
            with code.if_then(operand[Operand.IS_FIRST_USE] & error[0].eq(0)):
                slots[operand[Operand.SLOT]] = _allocate(code, pool, operand, workers, results[0], error)
            job[place + POINTERS + SCRATCH] = slots[operand[Operand.SLOT]]
        with code.if_then(error[0].eq(0)):
            job[POINTERS + PARAMETERS] = step[Step.PARAMETERS]
            failure = run_job(code, job, workers)
            error[0] = code.select(failure > 0, failure + step[Step.FAILURES_BEFORE], failure)
        with code.for_range(0, step[Step.OPERAND_COUNT]) as place:
            operand, data = operands.at(place * len(Operand)), job[place + POINTERS + SCRATCH]
            with code.if_then(operand[Operand.IS_LAST_USE]):
                with code.if_then(_size(operand, workers) >= abi.LEAST_RECYCLED):
                    code.call_c("PyTraceMalloc_Untrack", _TRACED, data)
                pool[abi.FREE](pool, data, 0)

    with code.if_then(error[0]):
        code.call_c("Py_DecRef", results[0])
        results[0] = 0  # Returning NULL tells Python that an exception is set.
        with code.if_then(error[0] > 0):
            _call_back(code, table[Launch.FAIL], error[0])
    return results[0]
