"""What emitting a function needs beyond llvmlite's builder: loops, stack slots, and the state of the vector loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from fusedflow._compiler.backends.cpu.primitives import I64

POINTER = ir.PointerType()


class Ramp(NamedTuple):
    """The vector `base + lane * stride`. Kept in this form, an index shows whether its elements are adjacent."""

    base: Any
    stride: Any


@dataclass(frozen=True, eq=False)
class Tail:
    """Near the end of a loop: how many lanes are in use, and which."""

    count: Any
    mask: Any
    may_be_full: bool


class Code:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.lanes = 1
        self.tail: Tail | None = None
        #: Adds to a block that runs before all else.
        self.preamble = ir.IRBuilder(builder.block)
        start = builder.append_basic_block()
        self.preamble.position_before(builder.branch(start))
        builder.position_at_end(start)
        hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
        self._leave_loop_alone = ir.MDValue(builder.module, [hint], str(len(builder.module.metadata)))
        self._leave_loop_alone.operands = (self._leave_loop_alone, hint)

    @contextmanager
    def counting(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """A loop that LLVM will neither unroll nor vectorise. Yields its index."""
        builder = self.builder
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
    def at_most_once(self, start: Any, stop: Any) -> Iterator[Any]:
        with self.builder.if_then(self.builder.icmp_signed("<", start, stop)):
            yield start

    def slot(self, llvm_type: Any) -> Any:
        # Only in the entry block does LLVM turn a slot into a register.
        entry = self.builder.function.entry_basic_block
        slot = ir.AllocaInstr(entry, llvm_type, None, "")
        slot.type = POINTER
        entry.instructions.insert(0, slot)
        self.preamble.position_before(self.preamble.block.terminator)
        return slot

    def spilled(self, value: Any) -> Any:
        """A new stack slot that holds `value`."""
        slot = self.slot(value.type)
        self.builder.store(value, slot)
        return slot

    def element(self, pointer: Any, element_type: Any, index: Any) -> Any:
        return self.builder.gep(pointer, [index], source_etype=element_type)

    def lane_numbers(self, element_type: Any) -> Any:
        return ir.Constant(ir.VectorType(element_type, self.lanes), list(range(self.lanes)))
