"""C functions for kernels to call, where NumPy's own interface is missing or slow."""

from llvmlite import ir

from fusedflow._base import c_api
from fusedflow._compiler.backends.cpu.primitives import I64, call
from fusedflow._compiler.backends.cpu.words import Word, WordBuilder

# The place of `next_double` in `bitgen_t`.
_NEXT_DOUBLE = 3
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def partition(code: WordBuilder, has_failed: Word, values: Word, places: Word, objects: Word) -> Word:
    """Partitions each row of `values`, or stores the `places` that would. NumPy's functions for this need the GIL.

    `objects` has NumPy's table of functions, the two dtypes, the array of ranks, and the shape of the rows.
    """
    api, ranks, state = objects[0], objects[3], code.call_c("PyGILState_Ensure", returns_int=True)

    def array(data: Word, dtype: Word) -> Word:
        code.call_c("Py_IncRef", dtype)
        return api[c_api.NEW_FROM_DESCR](api[c_api.ARRAY_TYPE], dtype, 2, objects.at(4), 0, data, c_api.WRITEABLE, 0)

    rows = array(values, objects[1])
    with code.if_then(rows.ne(0) & places.eq(0)):
        api[c_api.PARTITION](rows, ranks, 1, 0)
    with code.if_then(rows.ne(0) & places.ne(0)):
        found, target = api[c_api.ARGPARTITION](rows, ranks, 1, 0), array(places, objects[2])
        with code.if_then(found.ne(0) & target.ne(0)):
            api[c_api.COPY_INTO](target, found)
        code.call_c("Py_DecRef", found)
        code.call_c("Py_DecRef", target)
    code.call_c("Py_DecRef", rows)
    has_failed[0] = code.call_c("PyErr_Occurred")
    code.call_c("PyErr_Clear")
    code.call_c("PyGILState_Release", state)
    return has_failed


def fill_uniform(code: WordBuilder, bitgen: Word, count: Word, pcg_double: Word, numpy_fill: Word, out: Word) -> Word:
    """`random_standard_uniform_fill`, which is `numpy_fill`, but with no call for each number of a PCG64.

    The steps are those of O'Neill's XSL RR 128/64. A generator is one if its `next_double` is `pcg_double`.
    """
    builder, wide, double = code.builder, ir.IntType(128), ir.DoubleType()
    with code.if_then(bitgen[_NEXT_DOUBLE].ne(pcg_double)):
        numpy_fill(bitgen, count, out)
    with code.if_then(bitgen[_NEXT_DOUBLE].eq(pcg_double)):
        stored, step = (builder.inttoptr(bitgen[0][0].at(place).value, wide.as_pointer()) for place in (0, 2))
        state, increment = code.spill(builder.load(stored, align=8)), builder.load(step, align=8)

        def stepped(old: ir.Value, multiplier: int, addend: ir.Value) -> ir.Value:
            return builder.add(builder.mul(old, wide(multiplier % 2**128)), addend)

        # Each state comes from the one two steps back, so two multiplications are under way at a time.
        following = code.spill(stepped(builder.load(state, typ=wide), _PCG_MULTIPLIER, increment))
        of_two_steps = stepped(increment, _PCG_MULTIPLIER, increment)
        with code.for_range(0, count) as place:
            old, new = builder.load(state, typ=wide), builder.load(following, typ=wide)
            builder.store(new, state)
            builder.store(stepped(old, _PCG_MULTIPLIER**2, of_two_steps), following)
            high = builder.trunc(builder.lshr(new, wide(64)), I64)
            folded = builder.xor(high, builder.trunc(new, I64))
            bits = call(builder, "llvm.fshr.i64", I64, [folded, folded, builder.lshr(high, I64(58))])
            number = builder.fmul(builder.sitofp(builder.lshr(bits, I64(11)), double), double(2.0**-53))
            builder.store(number, builder.inttoptr(out.at(place).value, double.as_pointer()))
        builder.store(builder.load(state, typ=wide), stored, align=8)
    return out
