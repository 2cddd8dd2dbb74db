"""The functions that a kernel's source calls, as NVVM IR. `emulation` has the same ones for the simulator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fusedflow._compiler.backends.cuda.libdevice import FUNCTIONS
from fusedflow._compiler.backends.cuda.source import TYPE_NAMES
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import DType

BYTE, INT, WORD = map(ir.IntType, (8, 32, 64))
_UINT8, _UINT32, _UINT64 = (np.dtype(code) for code in ("u1", "u4", "u8"))
# NVVM's address spaces.
_GENERIC_MEMORY, _GLOBAL_MEMORY, _SHARED_MEMORY = 0, 1, 3
_WHOLE_WARP, _LAST_LANE = INT(-1), INT(31)


class Typed(NamedTuple):
    """A value with its dtype, since LLVM's integers have no sign."""

    value: ir.Value
    dtype: DType


def llvm_type(dtype: DType) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Calls an external function, which is declared on its first use."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), operands)


def cast(dtype: DType, builder: ir.IRBuilder, x: Typed) -> Typed:
    is_signed, is_wider = x.dtype.kind == "i", dtype.itemsize >= x.dtype.itemsize
    if dtype == BOOL:
        return Typed(builder.icmp_unsigned("!=", x.value, x.value.type(0)), BOOL)
    if x.dtype.kind == dtype.kind == "f":
        convert = builder.fpext if is_wider else builder.fptrunc
    elif x.dtype.kind == "f":
        convert = builder.fptosi if dtype.kind == "i" else builder.fptoui
    elif dtype.kind == "f":
        convert = builder.sitofp if is_signed else builder.uitofp
    else:
        convert = (builder.sext if is_signed else builder.zext) if is_wider else builder.trunc
    return Typed(convert(x.value, llvm_type(dtype)), dtype)


def _bitcast(builder: ir.IRBuilder, dtype: DType, x: Typed) -> Typed:
    return Typed(builder.bitcast(x.value, llvm_type(dtype)), dtype)


def to_word(builder: ir.IRBuilder, x: Typed) -> Typed:
    """Returns the value's bits, in the low part of a 64-bit word."""
    return cast(_UINT64, builder, _bitcast(builder, np.dtype(f"u{x.dtype.itemsize}"), x) if x.dtype != BOOL else x)


def from_word(builder: ir.IRBuilder, dtype: DType, word: ir.Value) -> Typed:
    bits = cast(np.dtype(f"u{dtype.itemsize}"), builder, Typed(word, _UINT64))
    return cast(BOOL, builder, bits) if dtype == BOOL else _bitcast(builder, dtype, bits)


def _pointer(builder: ir.IRBuilder, space: int, dtype: DType, base: Typed, index: Typed, lanes: int = 1) -> ir.Value:
    element = llvm_type(dtype)
    first = builder.gep(builder.inttoptr(base.value, element.as_pointer(space)), [index.value])
    return first if lanes == 1 else builder.bitcast(first, ir.VectorType(element, lanes).as_pointer(space))


def _load(
    space: int, lanes: int, builder: ir.IRBuilder, dtype: DType, base: Typed, index: Typed
) -> Typed | list[Typed]:
    stored = _UINT8 if dtype == BOOL else dtype
    loaded = builder.load(_pointer(builder, space, stored, base, index, lanes), align=lanes * dtype.itemsize)
    if lanes == 1:
        return cast(dtype, builder, Typed(loaded, stored))
    return [cast(dtype, builder, Typed(builder.extract_element(loaded, INT(lane)), stored)) for lane in range(lanes)]


def _store(space: int, builder: ir.IRBuilder, base: Typed, index: Typed, value: Typed | list[Typed]) -> None:
    given = value if isinstance(value, list) else [value]
    items = [cast(_UINT8, builder, item) if item.dtype == BOOL else item for item in given]
    (stored, dtype), lanes = items[0], len(items)
    if lanes > 1:
        stored = ir.VectorType(stored.type, lanes)(ir.Undefined)
        for lane, item in enumerate(items):
            stored = builder.insert_element(stored, item.value, INT(lane))
    builder.store(stored, _pointer(builder, space, dtype, base, index, lanes), align=lanes * dtype.itemsize)


def _select(builder: ir.IRBuilder, condition: Typed, if_true: Typed, if_false: Typed) -> Typed:
    return Typed(builder.select(condition.value, if_true.value, if_false.value), if_true.dtype)


def _quotient(builder: ir.IRBuilder, a: Typed, b: Typed) -> Typed:
    return Typed((builder.sdiv if a.dtype.kind == "i" else builder.udiv)(a.value, b.value), a.dtype)


def _popcount(builder: ir.IRBuilder, x: Typed) -> Typed:
    return Typed(builder.ctpop(x.value), x.dtype)


def _gcd(builder: ir.IRBuilder, a: Typed, b: Typed) -> Typed:
    before, (test, step, done) = builder.block, (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    larger, smaller = builder.phi(a.value.type), builder.phi(a.value.type)
    builder.cbranch(builder.icmp_unsigned("!=", smaller, smaller.type(0)), step, done)
    builder.position_at_end(step)
    for phi, first, later in (larger, a, smaller), (smaller, b, builder.urem(larger, smaller)):
        phi.add_incoming(first.value, before)
        phi.add_incoming(later, step)
    builder.branch(test)
    builder.position_at_end(done)
    return Typed(larger, a.dtype)


def _shuffle(builder: ir.IRBuilder, x: Typed, thread: Typed) -> Typed:
    """Returns the value that another thread of the warp has. The instruction moves 32 bits at a time."""
    word, lane, result = to_word(builder, x).value, builder.trunc(thread.value, INT), WORD(0)
    signature = ir.LiteralStructType([INT, ir.IntType(1)])
    for shift in map(WORD, range(0, 8 * x.dtype.itemsize, 32)):
        part = builder.trunc(builder.lshr(word, shift), INT)
        moved = call(builder, "llvm.nvvm.shfl.sync.i32", signature, _WHOLE_WARP, INT(0), part, lane, _LAST_LANE)
        result = builder.or_(result, builder.shl(builder.zext(builder.extract_value(moved, 0), WORD), shift))
    return from_word(builder, x.dtype, result)


def _atomic_add(builder: ir.IRBuilder, base: Typed, index: Typed, x: Typed) -> None:
    place, bits = _pointer(builder, _GLOBAL_MEMORY, x.dtype, base, index), 8 * x.dtype.itemsize
    if x.dtype.kind != "f":
        builder.atomic_rmw("add", place, x.value, "monotonic")
        return
    # NVVM before Blackwell has no `atomicrmw fadd`.
    signature, operands = ir.FunctionType(ir.VoidType(), [WORD, x.value.type]), [builder.ptrtoint(place, WORD), x.value]
    constraints = f"l,{'fd'[bits // 64]},~{{memory}}"
    builder.asm(signature, f"red.global.add.f{bits} [$0], $1;", constraints, operands, side_effect=True)


def _compare_exchange(builder: ir.IRBuilder, base: Typed, index: Typed, expected: Typed, new: Typed) -> Typed:
    place = _pointer(builder, _GLOBAL_MEMORY, new.dtype, base, index)
    outcome = builder.cmpxchg(place, expected.value, new.value, "monotonic", "monotonic")
    return Typed(builder.extract_value(outcome, 0), new.dtype)


def _require(builder: ir.IRBuilder, holds: Typed, error: Typed, code: Typed) -> None:
    with builder.if_then(builder.not_(holds.value), likely=False):
        # Keep the first failure, which may have caused this one.
        place = builder.inttoptr(error.value, WORD.as_pointer(_GLOBAL_MEMORY))
        builder.cmpxchg(place, WORD(0), code.value, "monotonic", "monotonic")


def _shared_array(builder: ir.IRBuilder, *_: object) -> Typed:
    """Returns the address of the block's dynamic shared memory."""
    memory = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, 0), "dynamic_shared", _SHARED_MEMORY)
    memory.linkage, memory.align = "external", 16
    generic = builder.addrspacecast(memory, memory.value_type.as_pointer(_GENERIC_MEMORY))
    return Typed(builder.ptrtoint(generic, WORD), INT64)


def special_register(name: str, builder: ir.IRBuilder) -> Typed:
    return Typed(call(builder, f"llvm.nvvm.read.ptx.sreg.{name}", INT), _UINT32)


def _libdevice(name: str, builder: ir.IRBuilder, *operands: Typed) -> Typed:
    values: Sequence[ir.Value] = [operand.value for operand in operands]
    return Typed(call(builder, f"__nv_{name}", values[0].type, *values), operands[0].dtype)


_SPACES = {"": _GLOBAL_MEMORY, "_own": _GENERIC_MEMORY}
_WIDTHS = {"": 1, "2": 2, "4": 4}

#: Each takes the builder, and then the call's arguments.
INTRINSICS: dict[str, Callable[..., Any]] = {
    "select": _select,
    "bitcast": _bitcast,
    "quotient": _quotient,
    "popcount": _popcount,
    "gcd": _gcd,
    "shuffle": _shuffle,
    "atomic_add": _atomic_add,
    "compare_exchange": _compare_exchange,
    "require": _require,
    "address_of": lambda _builder, address: address,
    "cuda.shared.array": _shared_array,
    "cuda.syncthreads": lambda builder: call(builder, "llvm.nvvm.barrier0", ir.VoidType()),
    **{name: functools.partial(cast, dtype) for dtype, name in TYPE_NAMES.items()},
    **{name: functools.partial(_libdevice, name) for function in FUNCTIONS.values() for name in function[:2] if name},
    **{f"load{s}{w}": functools.partial(_load, _SPACES[s], _WIDTHS[w]) for s in _SPACES for w in _WIDTHS},
    **{f"store{s}{w}": functools.partial(_store, _SPACES[s]) for s in _SPACES for w in _WIDTHS},
}
