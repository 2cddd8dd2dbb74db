"""A statement tree as LLVM IR, with explicit vectors. LLVM's own vectoriser gives up too easily to rely on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from fusedflow._base.walks import postorder
from fusedflow._compiler.backends.cpu.code import POINTER, Code, Ramp, Tail
from fusedflow._compiler.backends.cpu.interrupts import Interrupts
from fusedflow._compiler.backends.cpu.primitives import (
    I1,
    I8,
    I32,
    I64,
    call,
    constant,
    emit_primitive,
    lanes_of,
    splat,
    suffix,
    widened,
)
from fusedflow._compiler.backends.cpu.transfers import Transfer, from_stored, stored_type, to_stored
from fusedflow._compiler.backends.frame import BLOCK
from fusedflow._ir.scalar.expr import Expr, Failure, walk
from fusedflow._ir.statements import (
    LANE,
    Assign,
    For,
    If,
    Interleave,
    Let,
    Local,
    Memory,
    Prefetch,
    Statement,
    Store,
    Sweep,
    While,
)


def _eager_operands(expr: Expr) -> Sequence[Expr]:
    return expr.args[::2] if expr.op == "rarely" else expr.args[:2] if expr.op == "within" else expr.args


class Emitter:
    def __init__(
        self, builder: ir.IRBuilder, arguments: Mapping[str, Any], failures: Mapping[Failure, int], fastmath: bool
    ) -> None:
        self._code, self._builder, self._arguments, self._failures = Code(builder), builder, arguments, failures
        self._flags: Sequence[str] = ("contract", "arcp") if fastmath else ()
        self._values: dict[Expr, Any] = {}
        #: Each variable's slot, and the tail that it was declared in.
        self._variables: dict[Local, tuple[Any, Tail | None]] = {}
        self._arrays: dict[int, Any] = {}
        self._parameters: dict[int, Any] = {}
        self._interrupts: Interrupts | None = None
        self._error = self._code.spilled(I64(0))

    def emit(self, statements: Sequence[Statement]) -> Any:
        """Returns the error word."""
        self._block(statements, {})
        if self._interrupts:
            self._interrupts.finish()
        return self._builder.load(self._error)

    def _block(self, statements: Sequence[Statement], bindings: Mapping[Expr, Any]) -> None:
        with self._scope():
            self._values.update(bindings)
            for statement in statements:
                match statement:
                    case Let(value):
                        self._evaluate(value)
                    case Assign(variable, value):
                        self._assign(variable, self._plain(value))
                    case Store(memory, index, value, streams):
                        condition = None if streams is None else self._plain(streams)
                        self._transfer(memory, index).store(self._plain(value), condition)
                    case Interleave(memory, index, values, streams):
                        condition = None if streams is None else self._plain(streams)
                        self._transfer(memory, index).store_interleaved(list(map(self._plain, values)), condition)
                    case Prefetch(memory, index):
                        self._transfer(memory, index).prefetch(self._code.lanes)
                    case Sweep(memory, cursor, share):
                        count, slot = math.ceil(share * self._code.lanes), self._variables[cursor][0]
                        self._transfer(memory, place := cursor.value).prefetch(count)
                        self._builder.store(self._builder.add(self._plain(place), I64(count)), slot)
                    case If(condition, body):
                        with self._builder.if_then(self._plain(condition)):
                            self._block(body, {})
                    case For():
                        self._for(statement)
                    case While():
                        self._while(statement)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        known, declared = len(self._values), len(self._variables)
        yield
        while len(self._values) > known:
            self._values.popitem()
        while len(self._variables) > declared:
            self._variables.popitem()

    def _for(self, loop: For) -> None:
        code, builder, start, stop = self._code, self._builder, self._plain(loop.start), self._plain(loop.stop)
        assert isinstance(loop.step, int)
        step = loop.step * loop.lanes
        with code.at_most_once(start, stop) if loop.is_remainder else code.counting(start, stop, step) as index:
            if loop.lanes == 1:
                self._block(loop.body, {loop.index: index})
                return
            code.lanes = loop.lanes
            if loop.is_masked:
                count = call(builder, "llvm.smin.i64", I64, [builder.sub(stop, index), I64(code.lanes)])
                limit = splat(builder, builder.trunc(count, I32), code.lanes)
                code.tail = Tail(count, builder.icmp_signed("<", code.lane_numbers(I32), limit), not loop.is_remainder)
            self._block(loop.body, {loop.index: Ramp(index, I64(1)), LANE: Ramp(I64(0), I64(1))})
            code.lanes, code.tail = 1, None

    def _while(self, loop: While) -> None:
        builder = self._builder
        self._interrupts = self._interrupts or Interrupts(self._code, self._error)
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        with self._scope():
            is_well = builder.icmp_signed("==", builder.load(self._error), I64(0))
            builder.cbranch(builder.and_(self._plain(loop.condition), is_well), body, done)
            builder.position_at_end(body)
            self._block(loop.body, {})
            self._interrupts.spend(self._plain(loop.work))
        builder.branch(test)
        builder.position_at_end(done)

    def _assign(self, variable: Local, value: Any) -> None:
        code, builder = self._code, self._builder
        value = splat(builder, value, variable.lanes)
        if variable not in self._variables:
            self._variables[variable] = code.spilled(value), code.tail
            return
        slot, tail_at_declaration = self._variables[variable]
        if code.tail and code.tail is not tail_at_declaration:
            value = builder.select(code.tail.mask, value, builder.load(slot))
        builder.store(value, slot)

    def _evaluate(self, root: Expr) -> Any:
        if root not in self._values:
            for expr in postorder([root], _eager_operands, self._values):
                self._values[expr] = self._compute(expr)
        return self._values[root]

    def _plain(self, expr: Expr) -> Any:
        """The value as a scalar or a vector, never a `Ramp`."""
        value = self._evaluate(expr)
        if not isinstance(value, Ramp):
            return value
        base, stride = (splat(self._builder, part, self._code.lanes) for part in value)
        return self._builder.add(base, self._builder.mul(stride, self._code.lane_numbers(I64)))

    def _compute(self, expr: Expr) -> Any:
        builder = self._builder
        match expr.op:
            case "literal":
                value = constant(expr)
            case "argument":
                value = self._arguments[expr.payload]
            case "parameter":
                value = self._parameter(expr)
            case "variable":
                value = builder.load(self._variables[expr.payload][0])
            case "load":
                value = self._transfer(expr.payload, expr.args[0]).load()
            case "call":
                # A routine's accuracy rests on every rounding being as written.
                flags, self._flags = self._flags, ()
                value = self._plain(expr.payload(*expr.args))
                self._flags = flags
            case "rarely":
                value = self._rarely(*expr.args)
            case "within":
                value = self._within(*expr.args)
            case "libm":
                value = self._libm(expr.payload, [self._plain(arg) for arg in expr.args])
            case "foreign":
                value = self._foreign(expr)
            case "require":
                self._fail_if(self._in_any_lane(builder.not_(self._plain(expr.args[0]))), expr.payload)
                value = self._plain(expr.args[1])
            case _:
                value = self._ramp(expr) or emit_primitive(builder, expr, [*map(self._plain, expr.args)], self._flags)
        return value

    def _ramp(self, expr: Expr) -> Ramp | None:
        if expr.op not in ("add", "sub", "mul") or expr.is_float:
            return None
        ramp, other = (self._values[arg] for arg in expr.args)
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

    def _in_any_lane(self, condition: Any) -> Any:
        if lanes_of(condition) == 1:
            return condition
        if self._code.tail:
            condition = self._builder.and_(condition, self._code.tail.mask)
        return call(self._builder, f"llvm.vector.reduce.or.{suffix(condition.type)}", I1, [condition])

    def _rarely(self, condition: Expr, if_true: Expr, if_false: Expr) -> Any:
        builder, lanes = self._builder, self._code.lanes
        chosen, usual = self._plain(condition), splat(builder, self._plain(if_false), lanes)
        is_needed = self._in_any_lane(chosen)
        straight = builder.block
        with builder.if_then(is_needed, likely=False), self._scope():
            mixed = builder.select(chosen, splat(builder, self._plain(if_true), lanes), usual)
            detour = builder.block
        merged = builder.phi(usual.type)
        merged.add_incoming(usual, straight)
        merged.add_incoming(mixed, detour)
        return merged

    def _within(self, index: Expr, length: Expr, inside: Expr, anywhere: Expr) -> Any:
        code, builder, place = self._code, self._builder, self._values[index]
        count = code.tail.count if code.tail else I64(code.lanes)
        ends = [self._lane(place, lane) for lane in (I64(0), builder.sub(count, I64(1)))]
        is_inside = builder.and_(*(builder.icmp_unsigned("<", end, self._plain(length)) for end in ends))
        element, lanes = stored_type(inside.dtype), code.lanes
        result = code.slot(widened(element, lanes))

        def deliver(expr: Expr, target: Any, lanes: int) -> None:
            builder.store(to_stored(builder, splat(builder, self._plain(expr), lanes), expr.dtype), target)

        with builder.if_else(is_inside, likely=True) as (usually, at_a_margin):
            with usually, self._scope():
                deliver(inside, result, lanes)
            with at_a_margin, self._scope():
                if not isinstance(place, Ramp):
                    deliver(anywhere, result, lanes)
                else:
                    slot = code.spilled(widened(element, code.lanes)(None))
                    with code.counting(I64(0), count) as lane, self._in_one_lane(lane, anywhere):
                        deliver(anywhere, code.element(slot, element, lane), 1)
                    builder.store(builder.load(slot), result)
        return from_stored(builder, builder.load(result), inside.dtype)

    def _lane(self, value: Any, lane: Any) -> Any:
        if isinstance(value, Ramp):
            return self._builder.add(value.base, self._builder.mul(value.stride, lane))
        return self._builder.extract_element(value, lane) if lanes_of(value) > 1 else value

    @contextmanager
    def _in_one_lane(self, lane: Any, root: Expr) -> Iterator[None]:
        code, values = self._code, self._values
        outer = code.lanes, code.tail, values
        needed = [expr for expr in walk([root]) if expr in values]
        code.lanes, code.tail, self._values = 1, None, values | {e: self._lane(values[e], lane) for e in needed}
        yield
        code.lanes, code.tail, self._values = outer

    def _libm(self, name: str, args: list[Any]) -> Any:
        code, builder, double, lanes = self._code, self._builder, ir.DoubleType(), max(map(lanes_of, args))
        slots = [code.spilled(splat(builder, arg, lanes)) for arg in args]
        with code.counting(I64(0), I64(lanes)) as lane:
            places = [code.element(slot, double, lane) for slot in slots]
            builder.store(call(builder, name, double, [builder.load(place, typ=double) for place in places]), places[0])
        return builder.load(slots[0])

    def _foreign(self, expr: Expr) -> Any:
        code, builder = self._code, self._builder
        address, *args = map(self._plain, expr.args)
        lanes = max(map(lanes_of, args))
        stored = [
            splat(builder, to_stored(builder, arg, e.dtype), lanes) for arg, e in zip(args, expr.args[1:], strict=True)
        ]
        slots = [code.spilled(value) for value in (widened(stored_type(expr.dtype), lanes)(None), *stored)]
        # A lane that is not in use holds a value that the function may never return from.
        count = code.tail.count if code.tail and lanes > 1 else I64(lanes)
        function = builder.inttoptr(address, ir.FunctionType(I64, [I64] * (1 + len(slots))).as_pointer())
        status = builder.call(function, [count, *(builder.ptrtoint(slot, I64) for slot in slots)])
        self._fail_if(builder.icmp_signed("!=", status, I64(0)), expr.payload)
        return from_stored(builder, builder.load(slots[0]), expr.dtype)

    def _fail_if(self, failed: Any, failure: Failure) -> None:
        builder = self._builder
        with builder.if_then(failed, likely=False):
            earlier = builder.load(self._error)  # It may be the cause of this one.
            is_first = builder.icmp_signed("==", earlier, I64(0))
            builder.store(builder.select(is_first, I64(self._failures[failure]), earlier), self._error)

    def _transfer(self, memory: Memory, index: Expr) -> Transfer:
        if memory.length and memory.array not in self._arrays:
            self._arrays[memory.array] = self._code.slot(ir.ArrayType(stored_type(memory.dtype), memory.length))
        base = self._array(memory.array)
        if memory.offset is not None:
            base = self._code.element(base, I8, self._plain(memory.offset))
        return Transfer(self._code, base, memory.dtype, self._evaluate(index))

    # What is fixed for the call is loaded in the preamble, where no store can be thought to change it.

    def _array(self, place: int) -> Any:
        if place not in self._arrays:
            preamble = self._code.preamble
            frame = preamble.inttoptr(self._arguments["frame"], POINTER)
            self._arrays[place] = preamble.load(preamble.gep(frame, [I64(place)], source_etype=I64), typ=POINTER)
        return self._arrays[place]

    def _parameter(self, expr: Expr) -> Any:
        if expr.payload not in self._parameters:
            preamble = self._code.preamble
            place = preamble.gep(self._array(BLOCK), [I64(expr.payload)], source_etype=I64)
            stored = preamble.load(place, typ=stored_type(expr.dtype))
            self._parameters[expr.payload] = from_stored(preamble, stored, expr.dtype)
        return self._parameters[expr.payload]
