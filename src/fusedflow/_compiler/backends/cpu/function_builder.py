"""Extends llvmlite's builder with counted loops, stack slots, and the state of the current vector loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from fusedflow._compiler.backends.cpu.primitives import I64

POINTER = ir.PointerType()


class Ramp(NamedTuple):
    """The vector `base + lane * stride`. An index in this form shows whether an access is contiguous."""

    base: ir.Value
    stride: ir.Value


@dataclass(frozen=True, eq=False)
class Tail:
    """The active lanes in an iteration of a masked loop, or in a branch."""

    #: Their number, if they are the first lanes.
    count: ir.Value | None
    mask: ir.Value
    may_be_full: bool


def is_zero(value: ir.Value) -> bool:
    return type(value) is ir.Constant and value.constant == 0


class FunctionBuilder:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.lanes = 1
        self.tail: Tail | None = None
        #: A builder for the entry block, which runs before all other code.
        self.entry = ir.IRBuilder(builder.block)
        start = builder.append_basic_block()
        self.entry.position_before(builder.branch(start))
        builder.position_at_end(start)
        hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
        self._no_loop_transforms = ir.MDValue(builder.module, [hint], str(len(builder.module.metadata)))
        self._no_loop_transforms.operands = (self._no_loop_transforms, hint)

    @contextmanager
    def for_range(self, start: ir.Value, stop: ir.Value, step: int = 1, is_opaque: bool = False) -> Iterator[ir.Value]:
        """Emits a counted loop that LLVM will neither unroll nor vectorise, and yields its index.

        If it `is_opaque`, LLVM cannot see how the index steps, and so spends no time on strength reduction.
        """
        builder = self.builder
        with builder.if_then(builder.icmp_signed("<", start, stop)):
            preheader, body, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
            builder.branch(body)
            builder.position_at_end(body)
            index = builder.phi(I64)
            yield index
            following = builder.add(index, I64(step), flags=["nsw"])
            if is_opaque:
                following = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [following], side_effect=False)
                following.attributes.add("readnone")
            index.add_incoming(start, preheader)
            index.add_incoming(following, builder.block)
            latch = builder.cbranch(builder.icmp_signed("<", following, stop), body, done)
            latch.set_metadata("llvm.loop", self._no_loop_transforms)
            builder.position_at_end(done)

    @contextmanager
    def at_most_once(self, start: ir.Value, stop: ir.Value) -> Iterator[ir.Value]:
        """Emits a loop that is known to run at most once as a plain `if`, and yields its index."""
        with self.builder.if_then(self.builder.icmp_signed("<", start, stop)):
            yield start

    def alloca(self, llvm_type: ir.Type) -> ir.Value:
        # LLVM promotes an alloca to a register only if it is in the entry block.
        block = self.builder.function.entry_basic_block
        slot = ir.AllocaInstr(block, llvm_type, None, "")
        slot.type = POINTER
        block.instructions.insert(0, slot)
        self.entry.position_before(self.entry.block.terminator)
        return slot

    def spill(self, value: ir.Value) -> ir.Value:
        """Stores `value` in a new stack slot, and returns the slot."""
        slot = self.alloca(value.type)
        self.builder.store(value, slot)
        return slot

    def gep(self, pointer: ir.Value, element_type: ir.Type, index: ir.Value) -> ir.Value:
        return pointer if is_zero(index) else self.builder.gep(pointer, [index], source_etype=element_type)

    def iota(self, element_type: ir.Type) -> ir.Value:
        return ir.Constant(ir.VectorType(element_type, self.lanes), list(range(self.lanes)))
