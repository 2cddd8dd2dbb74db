"""A statement tree as LLVM IR, with explicit vectors. LLVM's own vectoriser gives up too easily to rely on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from fusedflow.backends.cpu.abi import BLOCK
from fusedflow.backends.cpu.primitives import (
    I1,
    I8,
    I32,
    I64,
    call,
    constant,
    element_type,
    emit_primitive,
    lanes_of,
    splat,
    suffix,
    widened,
)
from fusedflow.fusion.loops import Assign, For, If, Let, Memory, Statement, Store, Variable
from fusedflow.ir.spec import DType
from fusedflow.scalar.expr import Expr, Failure
from fusedflow.walks import postorder

_POINTER = ir.PointerType()


class _Ramp(NamedTuple):
    """The vector `base + lane * stride`. Kept in this form, an index shows that its elements are adjacent."""

    base: Any
    stride: Any


@dataclass(frozen=True, eq=False)
class _Tail:
    """The last, partly filled, vector of a loop."""

    count: Any
    mask: Any


def _eager_operands(expr: Expr) -> Sequence[Expr]:
    return (expr.args[0], expr.args[2]) if expr.op == "rarely" else expr.args


def _stored_type(dtype: DType) -> Any:
    return I8 if dtype.kind == "b" else element_type(dtype)


def _is_one(value: Any) -> bool:
    return isinstance(value, ir.Constant) and value.constant == 1


class Emitter:
    def __init__(
        self, builder: ir.IRBuilder, arguments: Mapping[str, Any], failures: Mapping[Failure, int], fastmath: bool
    ) -> None:
        self._builder, self._arguments, self._failures = builder, arguments, failures
        self._flags: Sequence[str] = ("contract", "arcp") if fastmath else ()
        self._values: dict[Expr, Any] = {}
        self._variables: dict[Variable, tuple[Any, _Tail | None]] = {}
        self._lanes = 1
        self._tail: _Tail | None = None
        # What is fixed for the call is loaded here, where no store can be thought to change it.
        self._preamble = ir.IRBuilder(builder.block)
        self._fixed: dict[tuple[str, int], Any] = {}
        start = builder.append_basic_block()
        self._preamble.position_before(builder.branch(start))
        builder.position_at_end(start)
        self._error = self._slot(I64)
        builder.store(I64(0), self._error)
        hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
        self._leave_loop_alone = ir.MDValue(builder.module, [hint], str(len(builder.module.metadata)))
        self._leave_loop_alone.operands = (self._leave_loop_alone, hint)

    def emit(self, statements: Sequence[Statement]) -> Any:
        """Returns the error word."""
        self._block(statements)
        return self._builder.load(self._error)

    # Statements

    def _block(self, statements: Sequence[Statement], bindings: Mapping[Expr, Any] | None = None) -> None:
        declared = len(self._variables)
        with self._scope():
            self._values.update(bindings or {})
            for statement in statements:
                match statement:
                    case Let(value):
                        self._evaluate(value)
                    case Assign(variable, value):
                        self._assign(variable, self._plain(value))
                    case Store(memory, index, value):
                        self._store(memory, self._evaluate(index), self._plain(value))
                    case If(condition, body):
                        with self._builder.if_then(self._plain(condition)):
                            self._block(body)
                    case For():
                        self._for(statement)
        while len(self._variables) > declared:
            self._variables.popitem()

    def _assign(self, variable: Variable, value: Any) -> None:
        value = splat(self._builder, value, variable.lanes)
        if variable not in self._variables:
            self._variables[variable] = self._slot(value.type), self._tail
        slot, tail_at_declaration = self._variables[variable]
        if self._tail is not None and self._tail is not tail_at_declaration:
            value = self._builder.select(self._tail.mask, value, self._builder.load(slot))
        self._builder.store(value, slot)

    def _for(self, loop: For) -> None:
        builder, start, stop = self._builder, self._plain(loop.start), self._plain(loop.stop)
        if loop.lanes == 1:
            with self._counting(start, stop, loop.step) as index:
                self._block(loop.body, {loop.index: index})
            return
        self._lanes = loop.lanes
        left_over = builder.and_(builder.sub(stop, start), I64(loop.lanes - 1))
        whole = builder.sub(stop, left_over)
        with self._counting(start, whole, loop.lanes) as index:
            self._block(loop.body, {loop.index: _Ramp(index, I64(1))})
        with builder.if_then(builder.icmp_signed(">", left_over, I64(0))):
            limit = splat(builder, builder.trunc(left_over, I32), loop.lanes)
            self._tail = _Tail(left_over, builder.icmp_signed("<", self._lane_numbers(I32), limit))
            self._block(loop.body, {loop.index: _Ramp(whole, I64(1))})
        self._lanes, self._tail = 1, None

    @contextmanager
    def _counting(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        builder = self._builder
        with builder.if_then(builder.icmp_signed("<", start, stop)):
            entry, body, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
            builder.branch(body)
            builder.position_at_end(body)
            index = builder.phi(I64)
            yield index
            following = builder.add(index, I64(step), flags=["nsw"])
            index.add_incoming(start, entry)
            index.add_incoming(following, builder.block)
            latch = builder.cbranch(builder.icmp_signed("<", following, stop), body, done)
            latch.set_metadata("llvm.loop", self._leave_loop_alone)
            builder.position_at_end(done)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        known = len(self._values)
        yield
        while len(self._values) > known:
            self._values.popitem()

    def _slot(self, llvm_type: Any) -> Any:
        entry = self._builder.function.entry_basic_block
        slot = ir.AllocaInstr(entry, llvm_type, None, "")
        slot.type = _POINTER
        entry.instructions.insert(0, slot)
        if self._preamble.block is entry:
            self._preamble.position_before(entry.terminator)
        return slot

    # Expressions

    def _evaluate(self, root: Expr) -> Any:
        for expr in postorder([root], _eager_operands, self._values):
            self._values[expr] = self._compute(expr)
        return self._values[root]

    def _plain(self, expr: Expr) -> Any:
        value = self._evaluate(expr) if expr not in self._values else self._values[expr]
        if not isinstance(value, _Ramp):
            return value
        base, stride = (splat(self._builder, part, self._lanes) for part in value)
        return self._builder.add(base, self._builder.mul(stride, self._lane_numbers(I64)))

    def _lane_numbers(self, llvm_type: Any) -> Any:
        return ir.Constant(ir.VectorType(llvm_type, self._lanes), list(range(self._lanes)))

    def _compute(self, expr: Expr) -> Any:
        builder = self._builder
        match expr.op:
            case "literal":
                return constant(expr)
            case "argument":
                return self._arguments[expr.payload]
            case "parameter":
                return self._parameter(expr)
            case "variable":
                return builder.load(self._variables[expr.payload][0])
            case "load":
                value = self._load(expr.payload, self._values[expr.args[0]])
                return builder.icmp_unsigned("!=", value, value.type(None)) if expr.dtype.kind == "b" else value
            case "call":
                # A routine's accuracy rests on every rounding being as written.
                flags, self._flags = self._flags, ()
                value = self._plain(expr.payload(*expr.args))
                self._flags = flags
                return value
            case "rarely":
                return self._rarely(*expr.args)
            case "libm":
                return self._libm(expr.payload, [self._plain(arg) for arg in expr.args])
            case "require":
                failed = self._in_any_lane(builder.not_(self._plain(expr.args[0])))
                builder.store(
                    builder.select(failed, I64(self._failures[expr.payload]), builder.load(self._error)), self._error
                )
                return self._plain(expr.args[1])
        return self._ramp(expr) or emit_primitive(builder, expr, [self._plain(arg) for arg in expr.args], self._flags)

    def _ramp(self, expr: Expr) -> _Ramp | None:
        if expr.op not in ("add", "sub", "mul"):
            return None
        ramp, other = (self._values[arg] for arg in expr.args)
        if isinstance(other, _Ramp) and expr.op != "sub":
            ramp, other = other, ramp
        if not isinstance(ramp, _Ramp) or isinstance(other, _Ramp) or lanes_of(other) > 1:
            return None
        base = getattr(self._builder, expr.op)(ramp.base, other)
        return _Ramp(base, self._builder.mul(ramp.stride, other) if expr.op == "mul" else ramp.stride)

    def _in_any_lane(self, condition: Any) -> Any:
        if lanes_of(condition) == 1:
            return condition
        if self._tail:
            condition = self._builder.and_(condition, self._tail.mask)
        return call(self._builder, f"llvm.vector.reduce.or.{suffix(condition.type)}", I1, [condition])

    def _rarely(self, condition: Expr, if_true: Expr, if_false: Expr) -> Any:
        builder = self._builder
        chosen, usual = self._plain(condition), splat(builder, self._plain(if_false), self._lanes)
        is_needed = self._in_any_lane(chosen)
        straight = builder.block
        with builder.if_then(is_needed, likely=False), self._scope():
            mixed = builder.select(chosen, splat(builder, self._plain(if_true), self._lanes), usual)
            detour = builder.block
        merged = builder.phi(usual.type)
        merged.add_incoming(usual, straight)
        merged.add_incoming(mixed, detour)
        return merged

    def _libm(self, name: str, args: list[Any]) -> Any:
        builder, double, lanes = self._builder, ir.DoubleType(), max(map(lanes_of, args))
        slots = [self._spilled(splat(builder, arg, lanes)) for arg in args]
        with self._counting(I64(0), I64(lanes)) as lane:
            places = [self._element(slot, double, lane) for slot in slots]
            builder.store(call(builder, name, double, [builder.load(place, typ=double) for place in places]), places[0])
        return builder.load(slots[0])

    # Memory. Nothing is assumed about alignment.

    def _array(self, place: int) -> Any:
        if ("array", place) not in self._fixed:
            frame = self._preamble.inttoptr(self._arguments["frame"], _POINTER)
            slot = self._preamble.gep(frame, [I64(place)], source_etype=I64)
            self._fixed["array", place] = self._preamble.load(slot, typ=_POINTER)
        return self._fixed["array", place]

    def _parameter(self, expr: Expr) -> Any:
        if ("parameter", expr.payload) not in self._fixed:
            place = self._preamble.gep(self._array(BLOCK), [I64(expr.payload)], source_etype=I64)
            value = self._preamble.load(place, typ=_stored_type(expr.dtype))
            self._fixed["parameter", expr.payload] = (
                self._preamble.icmp_unsigned("!=", value, I8(0)) if expr.dtype.kind == "b" else value
            )
        return self._fixed["parameter", expr.payload]

    def _element(self, pointer: Any, element: Any, index: Any) -> Any:
        return self._builder.gep(pointer, [index], source_etype=element)

    def _spilled(self, value: Any) -> Any:
        slot = self._slot(value.type)
        self._builder.store(value, slot)
        return slot

    def _base(self, memory: Memory) -> Any:
        array = self._array(memory.array)
        return array if memory.offset is None else self._element(array, I8, self._plain(memory.offset))

    def _lane_place(self, base: Any, element: Any, index: Any, lane: Any) -> Any:
        if isinstance(index, _Ramp):
            first = self._element(base, element, index.base)
            return self._element(first, element, self._builder.mul(lane, index.stride))
        return self._element(base, element, self._builder.extract_element(index, lane))

    def _can_move_whole(self, memory: Memory, index: Any) -> bool:
        # Few processors mask narrow lanes, and LLVM would write out a branch for each.
        return isinstance(index, _Ramp) and _is_one(index.stride) and (not self._tail or memory.dtype.itemsize >= 4)

    def _load(self, memory: Memory, index: Any) -> Any:
        builder, base, element = self._builder, self._base(memory), _stored_type(memory.dtype)
        if not isinstance(index, _Ramp) and lanes_of(index) == 1:
            return builder.load(self._element(base, element, index), typ=element, align=1)
        vector = widened(element, self._lanes)
        if self._can_move_whole(memory, index):
            place = self._element(base, element, index.base)
            if not self._tail:
                return builder.load(place, typ=vector, align=1)
            name = f"llvm.masked.load.{suffix(vector)}.p0"
            return call(builder, name, vector, [place, I32(1), self._tail.mask, vector(None)])
        if self._tail:
            slot = self._spilled(vector(None))
            with self._counting(I64(0), self._tail.count) as lane:
                item = builder.load(self._lane_place(base, element, index, lane), typ=element, align=1)
                builder.store(item, self._element(slot, element, lane))
            return builder.load(slot)
        value = vector(ir.Undefined)
        for lane in map(I64, range(self._lanes)):
            item = builder.load(self._lane_place(base, element, index, lane), typ=element, align=1)
            value = builder.insert_element(value, item, lane)
        return value

    def _store(self, memory: Memory, index: Any, value: Any) -> None:
        builder, base, element = self._builder, self._base(memory), _stored_type(memory.dtype)
        value = splat(builder, value, self._lanes)
        if memory.dtype.kind == "b":
            value = builder.zext(value, widened(I8, self._lanes))
        if self._lanes == 1:
            builder.store(value, self._element(base, element, index), align=1)
        elif self._can_move_whole(memory, index):
            place = self._element(base, element, index.base)
            if self._tail:
                name = f"llvm.masked.store.{suffix(value.type)}.p0"
                call(builder, name, ir.VoidType(), [value, place, I32(1), self._tail.mask])
            else:
                builder.store(value, place, align=1)
        elif self._tail:
            slot = self._spilled(value)
            with self._counting(I64(0), self._tail.count) as lane:
                item = builder.load(self._element(slot, element, lane), typ=element)
                builder.store(item, self._lane_place(base, element, index, lane), align=1)
        else:
            for lane in map(I64, range(self._lanes)):
                builder.store(
                    builder.extract_element(value, lane), self._lane_place(base, element, index, lane), align=1
                )
