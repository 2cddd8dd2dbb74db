"""Lowers the scalar primitives to LLVM instructions. Each works alike on scalars and on vectors.

A float16 is held as its bits, and a complex number as a structure of its two parts.
"""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from fusedflow._compiler.backends.cpu import host
from fusedflow._ir.scalar.expr import Expr, literal_value, unknown
from fusedflow._ir.spec import DType

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))

# op: (for floats, for signed integers, for unsigned integers and bools)
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fma", "copysign")}
_INTRINSICS |= {"abs": "fabs", "popcount": "ctpop"}


def element_type(dtype: DType) -> ir.Type:
    if dtype.kind == "c":
        return ir.LiteralStructType([element_type(np.finfo(dtype).dtype)] * 2)
    if dtype.kind == "f" and dtype.itemsize > 2:
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def is_pair(value: ir.Value) -> bool:
    return isinstance(value.type, ir.LiteralStructType)


def lanes_of(value: ir.Value) -> int:
    own = value.type.elements[0] if is_pair(value) else value.type
    return own.count if isinstance(own, ir.VectorType) else 1


def pair(builder: ir.IRBuilder, real: ir.Value, imag: ir.Value) -> ir.Value:
    real, imag = splat(builder, real, lanes_of(imag)), splat(builder, imag, lanes_of(real))
    empty = ir.Constant(ir.LiteralStructType([real.type] * 2), ir.Undefined)
    return builder.insert_value(builder.insert_value(empty, real, 0), imag, 1)


def by_parts(builder: ir.IRBuilder, function: Callable[..., ir.Value], *values: ir.Value) -> ir.Value:
    """Calls `function` on the values or, if they are complex, once on each of their parts."""
    if not is_pair(values[0]):
        return function(*values)
    return pair(builder, *(function(*(builder.extract_value(value, part) for value in values)) for part in (0, 1)))


def vector_type(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes > 1 else element


def constant(expr: Expr) -> ir.Constant:
    value = int(np.frombuffer(expr.payload, np.int16)[0]) if expr.dtype == np.float16 else literal_value(expr)
    return ir.Constant(element_type(expr.dtype), value)


class _Splat(ir.Constant):  # type: ignore[misc]
    """A constant vector in LLVM's short `splat` syntax. llvmlite would print every lane."""

    def __init__(self, vector: ir.VectorType, element: ir.Constant) -> None:
        self.type, self.constant = vector, element

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """Broadcasts a scalar to `lanes` lanes. A value that is wide enough already is returned unchanged."""
    if lanes_of(value) >= lanes:
        return value
    if is_pair(value):
        return by_parts(builder, lambda part: splat(builder, part, lanes), value)
    vector = ir.VectorType(value.type, lanes)
    if isinstance(value, ir.Constant):
        return _Splat(vector, value)
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, lanes), None))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
    """Calls an intrinsic or an external function, and declares it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


def suffix(llvm_type: ir.Type) -> str:
    """Returns the mangled form of a type in the name of an overloaded intrinsic, such as `v4f64`."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return str(llvm_type.intrinsic_name)


def emit_primitive(builder: ir.IRBuilder, expr: Expr, args: Sequence[ir.Value], flags: Sequence[str]) -> ir.Value:
    if expr.op == "complex":
        return pair(builder, *args)
    if expr.op in ("real", "imag"):
        return builder.extract_value(args[0], int(expr.op == "imag"))
    if expr.is_complex:
        conditions, real = args[: expr.op == "select"], unknown(np.finfo(expr.dtype).dtype)
        part = Expr(expr.op, (real,), real.dtype, expr.payload)
        emit = lambda *parts: emit_primitive(builder, part, [*conditions, *parts], flags)  # noqa: E731
        return by_parts(builder, emit, *args[len(conditions) :])
    lanes = max(map(lanes_of, args))
    args = [splat(builder, arg, lanes) for arg in args]
    op, source, result = expr.op, expr.args[0].dtype, vector_type(element_type(expr.dtype), lanes)
    if op in _BINARY:
        if source.kind == "f":
            return getattr(builder, _BINARY[op][0])(*args, flags=flags)
        return getattr(builder, _BINARY[op][1 if source.kind == "i" else 2])(*args)
    if op in _COMPARISONS:
        if source.kind == "f":
            return (builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered)(_COMPARISONS[op], *args)
        return (builder.icmp_signed if source.kind == "i" else builder.icmp_unsigned)(_COMPARISONS[op], *args)
    if op == "fma" and not host.has_fma():
        return builder.fadd(builder.fmul(*args[:2]), args[2]) if expr.payload else _emulated_fma(builder, *args)
    if op in _INTRINSICS:
        return call(builder, f"llvm.{_INTRINSICS[op]}.{suffix(result)}", result, args)
    if op == "select":
        return builder.select(*args)
    if op == "gcd":
        return _gcd(builder, *args)
    if op == "neg":
        return builder.fneg(args[0])
    if op == "bitcast":
        return builder.bitcast(args[0], result)
    if op == "half":
        return _half(builder, args[0], expr.payload)
    assert op == "cast", op
    return _cast(builder, args[0], source, expr.dtype)


def _gcd(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Stein's algorithm, which needs no division. It goes on until every lane has finished."""
    kind, lanes, zero = a.type, lanes_of(a), a.type(None)
    element = kind.element if lanes > 1 else kind

    def twos(x: ir.Value) -> ir.Value:
        count = call(builder, f"llvm.cttz.{suffix(kind)}", kind, [x, I1(0)])
        return builder.and_(count, splat(builder, element(element.width - 1), lanes))

    def odd_part(x: ir.Value, if_zero: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_unsigned("==", x, zero), if_zero, builder.lshr(x, twos(x)))

    starts, before = (odd_part(a, odd_part(b, zero)), b), builder.block
    loop, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    odd, rest = builder.phi(kind), builder.phi(kind)
    both = odd, odd_part(rest, odd)
    low, high = (call(builder, f"llvm.{name}.{suffix(kind)}", kind, both) for name in ("umin", "umax"))
    difference = builder.sub(high, low)
    for carry, start, following in zip((odd, rest), starts, (low, difference), strict=True):
        carry.add_incoming(start, before)
        carry.add_incoming(following, loop)
    unfinished = builder.bitcast(builder.icmp_unsigned("!=", difference, zero), ir.IntType(lanes))
    builder.cbranch(builder.icmp_unsigned("!=", unfinished, unfinished.type(0)), loop, after)
    builder.position_at_end(after)
    return builder.shl(low, twos(builder.or_(a, b)))


def _emulated_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """`a * b + c` with about twice the precision, in vector code. C's `fma` is a hundred times slower."""
    lanes, add, sub, mul = lanes_of(a), builder.fadd, builder.fsub, builder.fmul
    wide, bits = vector_type(ir.DoubleType(), lanes), vector_type(I64, lanes)
    if a.type != wide:
        return builder.fptrunc(add(mul(builder.fpext(a, wide), builder.fpext(b, wide)), builder.fpext(c, wide)), a.type)

    def halves(x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Two floats of 26 bits, whose sum is `x`."""
        rounded = builder.add(builder.bitcast(x, bits), splat(builder, I64(1 << 26), lanes))
        high = builder.bitcast(builder.and_(rounded, splat(builder, I64(-1 << 27), lanes)), wide)
        return high, sub(x, high)

    # These are Dekker's exact product and Knuth's exact sum.
    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), mul(a, b)
    lost = add(add(add(sub(mul(a_high, b_high), product), mul(a_high, b_low)), mul(a_low, b_high)), mul(a_low, b_low))
    total = add(product, c)
    part = sub(total, product)
    lost = add(add(sub(product, sub(total, part)), sub(c, part)), lost)
    # A zero or NaN correction is left out, which keeps infinities and the sign of a zero.
    return builder.select(builder.fcmp_ordered("!=", lost, wide(None)), add(total, lost), total)


def _half(builder: ir.IRBuilder, vector: ir.Value, side: int) -> ir.Value:
    count = lanes_of(vector) // 2
    if count == 1:
        return builder.extract_element(vector, I32(side))
    return shuffle(builder, vector, vector, range(side * count, (side + 1) * count))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Selects the given lanes from the concatenation of two vectors."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def in_step(builder: ir.IRBuilder, vector: ir.Value, itemsize: int) -> ir.Value:
    """Returns `vector`, through an empty instruction that needs all of its registers at once.

    To save registers, LLVM would finish one register's chain of operations before it starts the next, and the processor
    would wait for each result.
    """
    lanes = host.vector_bytes() // itemsize
    if (count := lanes_of(vector) // lanes) not in (2, 4):
        return vector
    parts = [shuffle(builder, vector, vector, range(at * lanes, (at + 1) * lanes)) for at in range(count)]
    kinds = [part.type for part in parts]
    constraints = ",".join(["=v" if host.is_x86() else "=w"] * count + [*map(str, range(count))])
    tied = builder.asm(ir.FunctionType(ir.LiteralStructType(kinds), kinds), "", constraints, parts, side_effect=False)
    tied.attributes.add("readnone")
    return joined(builder, [builder.extract_value(tied, at) for at in range(count)])


def joined(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    """Concatenates vectors of one length, whose number is a power of two."""
    while len(parts) > 1:
        parts = [shuffle(builder, a, b, range(2 * lanes_of(a))) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _cast(builder: ir.IRBuilder, value: ir.Value, source: DType, target: DType) -> ir.Value:
    lanes = lanes_of(value)
    result = vector_type(element_type(target), lanes)
    if source.kind == "f" and target.kind == "f":
        return (builder.fpext if target.itemsize > source.itemsize else builder.fptrunc)(value, result)
    if target.kind == "f":
        return (builder.sitofp if source.kind == "i" else builder.uitofp)(value, result)
    if source.kind != "f":
        if source.kind != "b" and target.itemsize < source.itemsize:
            return builder.trunc(value, result)
        return value if value.type == result else (builder.sext if source.kind == "i" else builder.zext)(value, result)
    if not host.is_x86():  # As in NumPy there, the result saturates, at 32 bits or more.
        wide = vector_type(I64 if target.itemsize == 8 else I32, lanes)
        name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat.{suffix(wide)}.{suffix(value.type)}"
        return builder.trunc(call(builder, name, wide, [value]), result)
    # As in NumPy on x86, it goes through a signed integer that is wide enough, so -1.0 wraps to the largest unsigned.
    through = vector_type(I32 if target.itemsize < 4 or target == "i4" else I64, lanes)
    whole = freeze(builder, builder.fptosi(value, through))
    if target == "u8":
        is_negative = builder.fcmp_ordered("<", value, ir.Constant(value.type, None))
        return builder.select(is_negative, whole, freeze(builder, builder.fptoui(value, result)))
    return whole if through == result else builder.trunc(whole, result)


class _Freeze(ir.Instruction):  # type: ignore[misc]
    def descr(self, buf: list[str]) -> None:
        buf.append(f"freeze {self.type} {self.operands[0].get_reference()}\n")


def freeze(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emits LLVM's `freeze`. An out-of-range conversion is poison, which would let LLVM remove later guards."""
    instruction = _Freeze(builder.block, value.type, "freeze", [value])
    builder._insert(instruction)
    return instruction
