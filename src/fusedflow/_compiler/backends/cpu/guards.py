"""Built-in functions, as machine code, that test a region's guards or make its results. `builtins` binds them."""

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.abi import DATA, DTYPE, FLAGS, NDIM, SHAPE, STRIDES, TYPE, Shortcut
from fusedflow._compiler.backends.cpu.words import Word, WordBuilder

_IS_CONTIGUOUS = 0x1


def _fits(code: WordBuilder, array: Word, layout: Word) -> Word:
    """`layout` has a dtype, a number of axes, a shape and strides."""
    ndim, shape = layout[1], layout.at(2)
    fits = code.variable(array[DTYPE].eq(layout[0]) & (array[NDIM] & 0xFF).eq(ndim))
    with code.if_then(fits[0]), code.for_range(0, ndim) as axis:
        fits[0] &= array[SHAPE][axis].eq(shape[axis]) & array[STRIDES][axis].eq(shape[ndim + axis])
    return fits[0]


def has_layout(code: WordBuilder, owner: Word, arguments: Word, _count: Word) -> Word:
    """`layout_test`. Its table has the two answers, and then a layout."""
    answer = owner[DATA][_fits(code, arguments[0], owner[DATA].at(2))]
    code.call_c("Py_IncRef", answer)
    return answer


def _identity(code: WordBuilder, new_reference: Word) -> Word:
    """Releases the result of a C function, and gives its address. An error is dropped, and gives NULL."""
    with code.if_then(new_reference.eq(0)):
        code.call_c("PyErr_Clear")
    code.call_c("Py_DecRef", new_reference)
    return new_reference


def _current(code: WordBuilder, variable: Word) -> Word:
    """A borrowed reference to a context variable's value. The variable has a default."""
    value = code.variable(0)
    code.call_c("PyContextVar_Get", variable, code.null, value)
    return _identity(code, value[0])


def shortcut(code: WordBuilder, owner: Word, arguments: Word, _count: Word) -> Word:
    """`shortcut`, which takes a call's tuple and dict."""
    table, first = owner[DATA], arguments[0]
    count, summary = table[Shortcut.ARRAY_COUNT], _current(code, table[Shortcut.SUMMARY])
    operands = code.on_stack(count + 1)
    operands[0] = code.call_c("PyTuple_GetItem", summary, code.null)
    holds = code.variable(code.call_c("PyTuple_Size", first).eq(count) & code.call_c("PyDict_Size", arguments[1]).eq(0))
    holds[0] &= code.call_c("PyTuple_GetItem", summary, code.null + 1).eq(_current(code, table[Shortcut.ERROR_STATE]))
    holds[0] &= _identity(code, code.call_c("PyObject_CallNoArgs", table[Shortcut.WATCHER])).eq(table[Shortcut.NONE])
    with code.for_range(0, count) as place, code.if_then(holds[0]):
        operands[place + 1] = array = code.call_c("PyTuple_GetItem", first, place)
        holds[0] = array[TYPE].eq(table[Shortcut.ARRAY_TYPE])
        with code.if_then(holds[0]):
            holds[0] = _fits(code, array, table[Shortcut.LAYOUTS][place])
    with code.for_range(0, table[Shortcut.LOOKUP_COUNT]) as place, code.if_then(holds[0]):
        holder, key, expected, is_item = (table[Shortcut.LOOKUPS][place * 4 + field] for field in range(4))
        with code.if_then(is_item):
            holds[0] = code.call_c("PyDict_GetItem", holder, key).eq(expected)
        with code.if_then(is_item.eq(0)):
            holds[0] = _identity(code, code.call_c("PyObject_GetAttr", holder, key)).eq(expected)

    result = code.variable(table[Shortcut.MISSING])
    with code.if_then(holds[0].eq(0)):
        code.call_c("Py_IncRef", result[0])
    with code.if_then(holds[0]):
        code.call_c("Py_IncRef", operands[0])  # The run may change the summary.
        result[0] = returned = code.call_c("PyObject_Vectorcall", table[Shortcut.RUN], operands, count + 1, code.null)
        code.call_c("Py_DecRef", operands[0])
        with code.if_then(returned.ne(0) & table[Shortcut.UNPACKS]):
            result[0] = code.call_c("PySequence_GetItem", returned, code.null)
            code.call_c("Py_DecRef", returned)
    return result[0]


def copy_rows(code: WordBuilder, owner: Word, arguments: Word, count: Word) -> Word:
    """`row_copier`. It serves short starts that are made of whole rows, and passes the rest on."""
    table, array, ndim, result = owner[DATA], arguments[0], count - 1, code.variable(0)
    shape, is_served = code.on_stack(count), code.variable(array[TYPE].eq(table[1]) & (ndim > 0))
    with code.for_range(0, ndim) as axis, code.if_then(is_served[0]):
        is_served[0] = (length := arguments[axis + 1])[TYPE].eq(table[1])
        with code.if_then(is_served[0]):
            shape[axis] = used = length[DATA][0]
            capacity = array[SHAPE][axis]
            is_served[0] = (used > 0) & (used.eq(capacity) | (axis.eq(0) & (used < capacity)))
    with code.if_then(is_served[0]):
        size = shape[0] * array[STRIDES][0]
        # The stride of a lone row need not be its size.
        is_served[0] = (array[FLAGS] & _IS_CONTIGUOUS) & (size < abi.LEAST_RECYCLED) & (array[SHAPE][0] > 1)
        with code.if_then(is_served[0]):
            code.call_c("Py_IncRef", array[DTYPE])
            result[0] = table[2](table[1], array[DTYPE], ndim, shape, 0, 0, 0, 0)
            with code.if_then(result[0]):
                code.call_c("memcpy", result[0][DATA], array[DATA], size)
    with code.if_then(is_served[0].eq(0)):
        result[0] = code.call_c("PyObject_Vectorcall", table[0], arguments, count, code.null)
    return result[0]
