"""Extends the emitter for loop kernels: masks for lanes that disagree, checks that end the kernel, polls and forks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
from llvmlite import ir

from fusedflow._compiler.backends.cpu import abi, host, jobs
from fusedflow._compiler.backends.cpu.emitter import Emitter
from fusedflow._compiler.backends.cpu.function_builder import POINTER, Ramp, Tail
from fusedflow._compiler.backends.cpu.memory_access import ComplexAccess, MemoryAccess, to_stored
from fusedflow._compiler.backends.cpu.primitives import I1, I32, I64, call, lanes_of, shuffle, splat, suffix
from fusedflow._compiler.backends.kernel_args import PARAMETERS
from fusedflow._compiler.loops.trees import pure_parts
from fusedflow._ir.scalar.expr import Expr, Failure
from fusedflow._ir.statements import Check, For, Fork, If, Invoke, Memory, Passed, Poll, Statement, Store, While


class _MaskedAccess(MemoryAccess):
    """An access under any mask. What is not contiguous is a gather or a scatter."""

    #: The metadata of its alias class.
    alias_tag: ir.MDValue | None = None
    #: Whether a vector of indices is likely to be consecutive, as where an index only seldom wraps round.
    may_be_contiguous = False

    def _tagged(self, instruction: ir.Value) -> ir.Value:
        if self.alias_tag and isinstance(instruction, ir.Instruction):
            instruction.set_metadata("tbaa", self.alias_tag)
        return instruction

    def _load_lane(self, lane: ir.Value) -> ir.Value:
        return self._tagged(super()._load_lane(lane))

    def _write(self, value: ir.Value, place: ir.Value, nontemporal_alignment: int = 0) -> None:
        self._tagged(self._builder.store(value, place, align=1))

    def _contiguous(self, first: ir.Value) -> ir.Value:
        vector = self._vector
        if self._code.tail is None:
            return self._tagged(self._builder.load(first, typ=vector, align=1))
        return self._masked_load(first, self._mask(), vector)

    def _gathered(self) -> ir.Value:
        return self._tagged(super()._gathered())

    def _load(self) -> ir.Value:
        code, builder, index = self._code, self._builder, self._index
        if self._stride == 1:
            return self._contiguous(self._pointer(I64(0)))
        if not isinstance(index, Ramp) and lanes_of(index) == 1:
            return self._load_lane(I64(0))
        if isinstance(index, Ramp) or not self.may_be_contiguous:
            return super()._load() if code.tail is None and isinstance(index, Ramp) else self._gathered()
        first = builder.extract_element(index, I32(0))
        gaps = builder.icmp_signed("!=", index, builder.add(splat(builder, first, code.lanes), code.iota(I64)))
        result = code.alloca(self._vector)
        has_gaps = call(builder, f"llvm.vector.reduce.or.{suffix(gaps.type)}", I1, [builder.and_(gaps, self._mask())])
        self._if_else(
            has_gaps,
            lambda: builder.store(self._gathered(), result),
            lambda: builder.store(self._contiguous(code.gep(self._base, self._element, first)), result),
        )
        return builder.load(result, typ=self._vector)

    def add(self, value: ir.Value) -> None:
        """Adds to the elements. Lanes that may meet at one element take turns."""
        code, builder, index = self._code, self._builder, self._index
        plus = builder.fadd if self._dtype.kind == "f" else builder.add
        if code.lanes == 1 or self._stride == 1:
            self.store(plus(self.load(), splat(builder, value, code.lanes)))
            return
        value = splat(builder, value, code.lanes)
        if not isinstance(index, Ramp) and lanes_of(index) == 1:
            nothing = splat(builder, self._element(-0.0 if self._dtype.kind == "f" else 0), code.lanes)
            value, count = builder.select(self._mask(), value, nothing), code.lanes
            while count := count // 2:
                value = plus(*(shuffle(builder, value, value, range(at, at + count)) for at in (0, count)))
            self._write(plus(self._load_lane(I64(0)), builder.extract_element(value, I64(0))), self._pointer(I64(0)))
            return
        for lane in map(I64, range(code.lanes)):
            with builder.if_then(builder.extract_element(code.tail.mask, lane)) if code.tail else nullcontext():
                self._write(plus(self._load_lane(lane), builder.extract_element(value, lane)), self._pointer(lane))

    def store(self, value: ir.Value, nontemporal: ir.Value | None = None) -> None:
        code, builder = self._code, self._builder
        if code.tail is None:
            super().store(value)
            return
        value = to_stored(builder, splat(builder, value, code.lanes), self._dtype)
        self._tagged(self._store_masked(value) if self._stride == 1 else self._scatter(value))


class LoopEmitter(Emitter):
    _access_type = _MaskedAccess

    def emit(self, statements: Sequence[Statement]) -> ir.Value:
        code, builder = self._code, self._builder
        self._exit, self._fuel = builder.append_basic_block(), code.spill(I64(abi.WORK_PER_POLL))
        pointers = builder.inttoptr(self._arguments["pointers"], POINTER)
        threads = builder.load(code.gep(pointers, I64, I64(jobs.THREADS - jobs.POINTERS)), typ=I64)
        self._arguments = {**self._arguments, "threads": threads}
        self._block(statements, {})
        builder.branch(self._exit)
        builder.position_at_end(self._exit)
        return builder.load(self._error, typ=I64)

    def _statement(self, statement: Statement) -> None:
        builder = self._builder
        match statement:
            case Check(condition, failure):
                self._fail_if(self._in_any_lane(builder.not_(self._value(condition))), failure)
            case Poll(work):
                builder.store(fuel := builder.sub(builder.load(self._fuel, typ=I64), self._value(work)), self._fuel)
                with builder.if_then(builder.icmp_signed("<", fuel, I64(0)), likely=False):
                    builder.store(I64(abi.WORK_PER_POLL), self._fuel)
                    self._call_runtime(abi.POLL, self._arguments["thread"])
            case Fork(chunks):
                self._call_runtime(abi.FORK, self._value(chunks))
            case Store(memory, index, value) if statement.adds:
                access = self._access(memory, index)
                assert isinstance(access, _MaskedAccess)
                access.add(self._value(value))
            case Invoke():
                self._invoke(statement)
            case If(condition, body):
                with self._lanes_where(self._value(condition)) as is_needed, builder.if_then(is_needed):
                    self._block(body, {})
            case While(condition, body):
                self._repeat(lambda: self._value(condition), lambda: self._block(body, {}))
            case For(index, start, stop, body) if lanes_of(self._value(stop)) > 1:
                trip = self._code.spill(self._value(start))

                def test() -> ir.Value:
                    now = splat(builder, builder.load(trip, typ=I64), self._code.lanes)
                    return builder.icmp_signed("<", now, self._value(stop))

                def step() -> None:
                    self._block(body, {index: (now := builder.load(trip, typ=I64))})
                    builder.store(builder.add(now, I64(1)), trip)

                self._repeat(test, step)
            case _:
                super()._statement(statement)

    def _compute(self, expr: Expr) -> ir.Value | Ramp:
        """A stored mask is hard to predict, and x86 selects a float by a branch unless floats were compared."""
        is_select = self._code.lanes == 1 and expr.op == "select" and expr.dtype in (np.float32, np.float64)
        if not is_select or any(part.dtype != bool or part.op == "variable" for part in pure_parts(expr.args[:1])):
            return super()._compute(expr)
        builder, (condition, *sides) = self._builder, map(self._value, expr.args)
        if any(lanes_of(value) > 1 for value in sides):
            return super()._compute(expr)
        bits = builder.bitcast(builder.sext(condition, ir.IntType(8 * expr.dtype.itemsize)), kind := sides[0].type)
        mask = call(builder, f"llvm.arithmetic.fence.{suffix(kind)}", kind, [bits])
        return builder.select(builder.fcmp_unordered("uno", mask, mask), *sides)

    @contextmanager
    def _lanes_where(self, condition: ir.Value) -> Iterator[ir.Value]:
        """Masks the lanes in which a condition is false. It yields whether any is left."""
        code, outer = self._code, self._code.tail
        is_needed = self._in_any_lane(condition)
        if lanes_of(condition) > 1:
            code.tail = Tail(None, self._builder.and_(outer.mask, condition) if outer else condition, True)
        yield is_needed
        code.tail = outer

    def _repeat(self, condition: Callable[[], ir.Value], body: Callable[[], None]) -> None:
        builder = self._builder
        test, trip, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        with self._scope(), self._lanes_where(condition()) as is_needed:
            builder.cbranch(is_needed, trip, done)
            builder.position_at_end(trip)
            body()
        builder.branch(test)
        builder.position_at_end(done)

    def _leave_if(self, failed: ir.Value, error: ir.Value) -> None:
        with self._builder.if_then(failed, likely=False):
            self._builder.store(error, self._error)
            self._builder.branch(self._exit)

    def _fail_if(self, failed: ir.Value, failure: Failure) -> None:
        self._leave_if(failed, I64(self._failures[failure]))

    def _invoke(self, statement: Invoke) -> None:
        code, builder = self._code, self._builder

        def word(item: Passed) -> ir.Value:
            if isinstance(item, Expr):
                return self._value(item)
            if isinstance(item, Memory):
                return builder.ptrtoint(self._base(item), I64)
            words = code.alloca(ir.ArrayType(I64, len(item)))
            for place, part in enumerate(item):
                builder.store(word(part), code.gep(words, I64, I64(place)))
            return builder.ptrtoint(words, I64)

        address, *arguments = map(word, (statement.function, *statement.arguments))
        function = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer())
        if statement.failure:
            call(builder, "feclearexcept", I32, [I32(host.INVALID_OPERATION)])
        builder.call(function, arguments, attrs=["nounwind"])
        if statement.failure:
            flag = call(builder, "fetestexcept", I32, [I32(host.INVALID_OPERATION)])
            self._fail_if(builder.icmp_signed("!=", flag, I32(0)), statement.failure)

    def _call_runtime(self, slot: int, operand: ir.Value) -> None:
        builder = self._builder
        address = builder.load(self._code.gep(self._array(PARAMETERS), I64, I64(slot)), typ=I64)
        function = builder.inttoptr(address, ir.FunctionType(I64, [I64, I64]).as_pointer())
        error = builder.call(function, [self._arguments["pointers"], operand], attrs=["nounwind"])
        if slot == abi.POLL:  # It touches no array, so loads can be moved across it. llvmlite lacks these attributes.
            set.update(error.attributes, ["cold", "memory(inaccessiblemem: readwrite)"])
        self._leave_if(builder.icmp_signed("!=", error, I64(0)), error)

    def _access(self, memory: Memory, index: Expr) -> MemoryAccess | ComplexAccess:
        whole = super()._access(memory, index)
        access = whole.floats if isinstance(whole, ComplexAccess) else whole
        assert isinstance(access, _MaskedAccess)
        if memory.alias_class:
            module = self._builder.module
            kind = module.add_metadata([f"array {memory.alias_class}", module.add_metadata(["arrays"]), I64(0)])
            access.alias_tag = module.add_metadata([kind, kind, I64(0)])
        if self._code.lanes > 1:
            access.may_be_contiguous = not any(
                part.op in ("load", "variable") and lanes_of(self._value(part)) > 1 for part in pure_parts([index])
            )
        return whole
