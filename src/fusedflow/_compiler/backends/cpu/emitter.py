"""Lowers a statement tree to LLVM IR with explicit vectors. LLVM's own vectoriser gives up too easily to rely on."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

from llvmlite import ir

from fusedflow._base.walks import postorder
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.function_builder import POINTER, FunctionBuilder, Ramp, Tail
from fusedflow._compiler.backends.cpu.memory_access import (
    ComplexAccess,
    MemoryAccess,
    from_stored,
    stored_type,
    to_stored,
)
from fusedflow._compiler.backends.cpu.primitives import (
    I1,
    I8,
    I32,
    I64,
    by_parts,
    call,
    constant,
    element_type,
    emit_primitive,
    in_step,
    lanes_of,
    pair,
    shuffle,
    splat,
    suffix,
    vector_type,
)
from fusedflow._compiler.backends.cpu.shuffles import transpose_block
from fusedflow._compiler.backends.kernel_args import PARAMETERS
from fusedflow._compiler.loops.trees import has_loops, known
from fusedflow._ir.listing import Listing
from fusedflow._ir.scalar.expr import Expr, Failure, walk
from fusedflow._ir.statements import (
    LANE,
    Assign,
    CallOutlined,
    For,
    If,
    InterleavedStore,
    Let,
    Local,
    Memory,
    Prefetch,
    PrefetchAhead,
    Statement,
    Store,
    Transpose,
)

_Value: TypeAlias = ir.Value | Ramp

KERNEL_ARGUMENTS = ("pointers", "chunk", "thread")
OUTLINED_ARGUMENTS = (*KERNEL_ARGUMENTS, "tile", "parameters")
_LONGEST_LONE_CHAIN = 8


def _eager_operands(expr: Expr) -> Sequence[Expr]:
    """Returns the operands to evaluate up front. `rarely` and `within` evaluate the others inside a branch."""
    if expr.op == "field":  # Only the place of its load matters.
        return expr.args[0].args
    return expr.args[::2] if expr.op == "rarely" else expr.args[:2] if expr.op == "within" else expr.args


def _is_hot(loop: For) -> bool:
    """Whether it is an innermost loop, of whole vectors or of a reduction's terms."""
    is_reduction = any(isinstance(statement, Assign) for statement in loop.body)
    return not has_loops(loop.body) and not loop.is_masked and (loop.lanes > 1 or is_reduction)


class Emitter:
    _access_type = MemoryAccess

    def __init__(
        self, builder: ir.IRBuilder, arguments: Mapping[str, ir.Value], listing: Listing, fastmath: bool
    ) -> None:
        self._code, self._builder, self._arguments = FunctionBuilder(builder), builder, arguments
        self._failures, self._slots = listing.failures, listing.slots
        self._flags: Sequence[str] = ("contract", "arcp") if fastmath else ()
        self._values: dict[Expr, _Value] = {}
        #: The stack slot of each variable, and the masked iteration in which it was declared, if any.
        self._variables: dict[Local, tuple[ir.Value, Tail | None]] = {}
        self._depths: dict[_Value, int] = {}
        self._arrays: dict[int, ir.Value] = {}
        self._parameters: dict[int, ir.Value] = {}
        self._error = self._code.spill(I64(0))

    def emit(self, statements: Sequence[Statement]) -> ir.Value:
        """Emits the kernel's body, and returns its error word."""
        self._block(statements, {})
        return self._builder.load(self._error)

    def _block(self, statements: Sequence[Statement], bindings: Mapping[Expr, _Value]) -> None:
        with self._scope():
            self._values.update(bindings)
            for statement in statements:
                self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Let(value):
                self._evaluate(value)
            case Assign(variable, value):
                self._assign(variable, self._value(value))
            case Store(memory, index, value, nontemporal):
                condition = None if nontemporal is None else self._value(nontemporal)
                self._access(memory, index).store(self._value(value), condition)
            case InterleavedStore(memory, index, values, nontemporal):
                condition = None if nontemporal is None else self._value(nontemporal)
                self._access(memory, index).store_interleaved(list(map(self._value, values)), condition)
            case Transpose(table, rows, scratch, columns, is_inward):
                transpose_block(self._builder, self._pointers(table, rows), self._pointers(scratch, columns), is_inward)
            case Prefetch(memory, index):
                self._access(memory, index).prefetch(self._code.lanes)
            case PrefetchAhead(memory, cursor, share):
                count, slot = math.ceil(share * self._code.lanes), self._variables[cursor][0]
                self._access(memory, place := cursor.value).prefetch(count)
                self._builder.store(self._builder.add(self._value(place), I64(count)), slot)
            case CallOutlined(address, tile):
                words = self._builder.ptrtoint(self._word(address.payload), I64)
                operands = [*(self._arguments[name] for name in KERNEL_ARGUMENTS), self._value(tile), words]
                kind = ir.FunctionType(I64, [I64] * len(operands)).as_pointer()
                self._builder.call(self._builder.inttoptr(self._value(address), kind), operands)
            case If(condition, body):
                with self._builder.if_then(self._value(condition)):
                    self._block(body, {})
            case For():
                self._for(statement)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets the values and variables of a block at its end, since they do not dominate the code after it."""
        known, declared = len(self._values), len(self._variables)
        yield
        while len(self._values) > known:
            self._values.popitem()
        while len(self._variables) > declared:
            self._variables.popitem()

    def _for(self, loop: For) -> None:
        code, builder, start, stop = self._code, self._builder, self._value(loop.start), self._value(loop.stop)
        assert isinstance(loop.step, int)
        step = loop.step * loop.lanes
        # LLVM would keep the test of a single step, for fear that its end has overflowed.
        is_one_step = loop.stop.op == "add" and loop.stop.args[0] is loop.start and known(loop.stop.args[1]) == step
        once = nullcontext(start) if is_one_step else code.at_most_once(start, stop)
        # Strength reduction is a third of LLVM's time, so a large program's functions have it only where it pays.
        is_opaque = bool(self._slots) and not _is_hot(loop)
        with once if loop.is_remainder else code.for_range(start, stop, step, is_opaque) as index:
            if loop.lanes == 1:
                self._block(loop.body, {loop.index: index})
                return
            code.lanes = loop.lanes
            if loop.is_masked:
                count = call(builder, "llvm.smin.i64", I64, [builder.sub(stop, index), I64(code.lanes)])
                limit = splat(builder, builder.trunc(count, I32), code.lanes)
                code.tail = Tail(count, builder.icmp_signed("<", code.iota(I32), limit), not loop.is_remainder)
            self._block(loop.body, {loop.index: Ramp(index, I64(1)), LANE: Ramp(I64(0), I64(1))})
            code.lanes, code.tail = 1, None

    def _assign(self, variable: Local, value: ir.Value) -> None:
        code, builder = self._code, self._builder
        value = splat(builder, value, variable.lanes)
        if variable not in self._variables:
            self._variables[variable] = code.spill(value), code.tail
            return
        slot, tail_at_declaration = self._variables[variable]
        if code.tail and code.tail is not tail_at_declaration and variable.lanes > 1:
            value = by_parts(builder, functools.partial(builder.select, code.tail.mask), value, builder.load(slot))
        builder.store(value, slot)

    def _evaluate(self, root: Expr) -> _Value:
        if root not in self._values:
            for expr in postorder([root], _eager_operands, self._values):
                self._values[expr] = self._compute(expr)
        return self._values[root]

    def _value(self, expr: Expr) -> ir.Value:
        """Evaluates `expr` to a scalar or a vector, materialising a `Ramp`."""
        value = self._evaluate(expr)
        if not isinstance(value, Ramp):
            return value
        base, stride = (splat(self._builder, part, self._code.lanes) for part in value)
        return self._builder.add(base, self._builder.mul(stride, self._code.iota(I64)))

    def _compute(self, expr: Expr) -> _Value:
        builder = self._builder
        match expr.op:
            case "literal":
                value = constant(expr)
            case "undefined":
                value = element_type(expr.dtype)(None)
            case "argument":
                value = self._arguments[expr.payload]
            case "parameter":
                value = self._parameter(expr)
            case "variable":
                value = builder.load(self._variables[expr.payload][0])
            case "load":
                value = self._access(expr.payload, expr.args[0]).load()
            case "field":
                value = self._field(expr.args[0], *expr.payload)
            case "call":
                # The accuracy of a mathematical routine depends on its exact roundings, so fast-math is off.
                flags, self._flags = self._flags, ()
                value = self._value(expr.payload(*expr.args))
                self._flags = flags
            case "rarely":
                value = self._rarely(*expr.args)
            case "within" if expr.is_complex:
                index, length, inside, anywhere = expr.args
                real = self._within(index, length, inside.real, anywhere.real)
                value = pair(builder, real, self._within(index, length, inside.imag, anywhere.imag))
            case "within":
                value = self._within(*expr.args)
            case "libm":
                value = self._libm(expr.payload, [self._value(arg) for arg in expr.args])
            case "require":
                self._fail_if(self._in_any_lane(builder.not_(self._value(expr.args[0]))), expr.payload)
                value = self._value(expr.args[1])
            case _:
                value = self._ramp(expr) or emit_primitive(builder, expr, [*map(self._value, expr.args)], self._flags)
                value = self._kept_in_step(expr, value)
        return value

    def _field(self, load: Expr, place: int, last: int) -> ir.Value:
        operands = self._code, self._base(load.payload), load.dtype, self._evaluate(load.args[0])
        return self._access_type(*operands).load_field(place, last)

    def _kept_in_step(self, expr: Expr, value: _Value) -> _Value:
        """Keeps the registers of a wide vector side by side along a chain of dependent operations."""
        if not expr.is_float or expr.op not in ("add", "sub", "mul", "div", "fma"):
            return value
        depth = 1 + max(self._depths.get(self._values[arg], 0) for arg in expr.args)
        if depth == _LONGEST_LONE_CHAIN:
            return in_step(self._builder, value, expr.dtype.itemsize)
        self._depths[value] = depth
        return value

    def _ramp(self, expr: Expr) -> _Value | None:
        """Keeps integer arithmetic between a `Ramp` and a scalar as a `Ramp`. Returns None for anything else."""
        if expr.op not in ("add", "sub", "mul") or expr.dtype.kind in "fc":
            return None
        ramp, other = (self._values[arg] for arg in expr.args)
        if expr.op == "sub" and expr.args[1] is LANE and isinstance(ramp, Ramp) and ramp.stride == other.stride:
            return ramp.base  # An index less its lane is the first lane's, which is a scalar.
        if isinstance(ramp, Ramp) and isinstance(other, Ramp) and expr.op != "mul":
            return Ramp(*(getattr(self._builder, expr.op)(a, b) for a, b in zip(ramp, other, strict=True)))
        if (
            isinstance(other, Ramp)
            and expr.op == "sub"
            and lanes_of(ramp) == 1
            and isinstance(other.stride, ir.Constant)
        ):
            return Ramp(self._builder.sub(ramp, other.base), I64(-other.stride.constant))
        if isinstance(other, Ramp) and expr.op != "sub":
            ramp, other = other, ramp
        if not isinstance(ramp, Ramp) or isinstance(other, Ramp) or lanes_of(other) > 1:
            return None
        base = getattr(self._builder, expr.op)(ramp.base, other)
        if expr.op != "mul":
            return Ramp(base, ramp.stride)
        is_fixed = isinstance(ramp.stride, ir.Constant) and isinstance(other, ir.Constant)
        return Ramp(
            base, I64(ramp.stride.constant * other.constant) if is_fixed else self._builder.mul(ramp.stride, other)
        )

    def _in_any_lane(self, condition: ir.Value, itemsize: int = 4) -> ir.Value:
        if lanes_of(condition) == 1:
            return condition
        if self._code.tail:
            condition = self._builder.and_(condition, self._code.tail.mask)
        # LLVM would pack the masks of several registers into one, with slow shuffles.
        while (half := lanes_of(condition) // 2) >= host.vector_bytes() // itemsize:
            parts = (shuffle(self._builder, condition, condition, range(at, at + half)) for at in (0, half))
            condition = self._builder.or_(*parts)
        return call(self._builder, f"llvm.vector.reduce.or.{suffix(condition.type)}", I1, [condition])

    def _rarely(self, condition: Expr, if_true: Expr, if_false: Expr) -> ir.Value:
        """Emits a select whose `if_true` side is computed only if some lane needs it."""
        builder, chosen = self._builder, self._value(condition)
        lanes = max(lanes_of(chosen), lanes_of(self._value(if_false)), *map(self._lanes_in, walk([if_true])))
        usual = splat(builder, self._value(if_false), lanes)
        is_needed = self._in_any_lane(chosen, min(if_true.dtype.itemsize, 8))
        fast_block = builder.block
        with builder.if_then(is_needed, likely=False), self._scope():
            mixed = builder.select(chosen, splat(builder, self._value(if_true), lanes), usual)
            slow_block = builder.block
        merged = builder.phi(usual.type)
        merged.add_incoming(usual, fast_block)
        merged.add_incoming(mixed, slow_block)
        return merged

    def _lanes_in(self, expr: Expr) -> int:
        """The number of lanes in an expression that has been evaluated. For any other it is 1."""
        value = self._values.get(expr, I64(0))
        return self._code.lanes if isinstance(value, Ramp) else lanes_of(value)

    def _within(self, index: Expr, length: Expr, inside: Expr, anywhere: Expr) -> ir.Value:
        """Emits `inside` if the first and last lanes of `index` are in range, and `anywhere` otherwise."""
        code, builder, place = self._code, self._builder, self._values[index]
        count = code.tail.count if code.tail else I64(code.lanes)
        ends = [self._lane(place, lane) for lane in (I64(0), builder.sub(count, I64(1)))]
        is_inside = builder.and_(*(builder.icmp_unsigned("<", end, self._value(length)) for end in ends))
        element, lanes = stored_type(inside.dtype), code.lanes
        result = code.alloca(vector_type(element, lanes))

        def store_result(expr: Expr, target: ir.Value, lanes: int) -> None:
            builder.store(to_stored(builder, splat(builder, self._value(expr), lanes), expr.dtype), target)

        with builder.if_else(is_inside, likely=True) as (usually, at_boundary):
            with usually, self._scope():
                store_result(inside, result, lanes)
            with at_boundary, self._scope():
                if not isinstance(place, Ramp):
                    store_result(anywhere, result, lanes)
                else:
                    slot = code.spill(vector_type(element, code.lanes)(None))
                    with code.for_range(I64(0), count) as lane, self._in_one_lane(lane, anywhere):
                        store_result(anywhere, code.gep(slot, element, lane), 1)
                    builder.store(builder.load(slot), result)
        return from_stored(builder, builder.load(result), inside.dtype)

    def _lane(self, value: _Value, lane: ir.Value) -> ir.Value:
        if isinstance(value, Ramp):
            return self._builder.add(value.base, self._builder.mul(value.stride, lane))
        if lanes_of(value) == 1:
            return value
        return by_parts(self._builder, lambda part: self._builder.extract_element(part, lane), value)

    @contextmanager
    def _in_one_lane(self, lane: ir.Value, root: Expr) -> Iterator[None]:
        """Switches to scalar code, in which the known values under `root` are replaced by one of their lanes."""
        code, values = self._code, self._values
        outer = code.lanes, code.tail, values
        needed = [expr for expr in walk([root]) if expr in values]
        code.lanes, code.tail, self._values = 1, None, values | {e: self._lane(values[e], lane) for e in needed}
        yield
        code.lanes, code.tail, self._values = outer

    def _libm(self, name: str | None, args: list[ir.Value]) -> ir.Value:
        """Calls a C function on each lane. If it has no name, the first operand is its address."""
        code, builder, double, lanes = self._code, self._builder, ir.DoubleType(), max(map(lanes_of, args))
        operands = [splat(builder, arg, lanes) for arg in (args if name else args[1:])]
        kinds = [arg.type.element if lanes > 1 else arg.type for arg in operands]
        slots, result = list(map(code.spill, operands)), code.alloca(vector_type(double, lanes))
        with code.for_range(I64(0), I64(lanes)) as lane:
            items = [builder.load(code.gep(at, kind, lane), typ=kind) for at, kind in zip(slots, kinds, strict=True)]
            if name:
                value = call(builder, name, double, items)
            else:
                value = builder.call(builder.inttoptr(args[0], ir.FunctionType(double, kinds).as_pointer()), items)
            builder.store(value, code.gep(result, double, lane))
        return builder.load(result, typ=vector_type(double, lanes))

    def _fail_if(self, failed: ir.Value, failure: Failure) -> None:
        builder = self._builder
        with builder.if_then(failed, likely=False):
            earlier = builder.load(self._error)  # Keep the first failure, which may have caused this one.
            is_first = builder.icmp_signed("==", earlier, I64(0))
            builder.store(builder.select(is_first, I64(self._failures[failure]), earlier), self._error)

    def _base(self, memory: Memory) -> ir.Value:
        base = self._array(memory.array)
        return base if memory.offset is None else self._code.gep(base, I8, self._value(memory.offset))

    def _pointers(self, memory: Memory, indices: Sequence[Expr]) -> list[ir.Value]:
        """In a vector loop, they are those of the first lane."""
        places = (at.base if isinstance(at, Ramp) else at for at in map(self._evaluate, indices))
        return [self._code.gep(self._base(memory), stored_type(memory.dtype), place) for place in places]

    def _access(self, memory: Memory, index: Expr) -> MemoryAccess | ComplexAccess:
        operands = self._code, self._base(memory), memory.dtype, self._evaluate(index)
        return ComplexAccess(self._access_type, *operands) if memory.dtype.kind == "c" else self._access_type(*operands)

    # Pointers and parameters are loaded in the entry block, so that LLVM need not assume that a store changes them.

    def _array(self, place: int) -> ir.Value:
        if place not in self._arrays:
            entry, pointers = self._code.entry, self._code.entry.inttoptr(self._arguments["pointers"], POINTER)
            number = entry.load(self._word(self._slots["array", place]), typ=I64) if self._slots else I64(place)
            self._arrays[place] = entry.load(entry.gep(pointers, [number], source_etype=I64), typ=POINTER)
        return self._arrays[place]

    def _word(self, slot: int) -> ir.Value:
        """The address of a parameter."""
        entry = self._code.entry
        block = entry.inttoptr(self._arguments["parameters"], POINTER) if self._slots else self._array(PARAMETERS)
        return entry.gep(block, [I64(slot)], source_etype=I64)

    def _parameter(self, expr: Expr) -> ir.Value:
        if expr.payload not in self._parameters:
            entry, slot = self._code.entry, self._slots.get(("parameter", expr.payload), expr.payload)
            stored = entry.load(self._word(slot), typ=stored_type(expr.dtype))
            self._parameters[expr.payload] = from_stored(entry, stored, expr.dtype)
        return self._parameters[expr.payload]
