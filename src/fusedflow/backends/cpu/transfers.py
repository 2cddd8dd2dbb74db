"""Loads and stores of scalars and vectors. They assume no alignment, and stay between the first lane and the last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from fusedflow.backends.cpu import host
from fusedflow.backends.cpu.code import Code, Ramp
from fusedflow.backends.cpu.primitives import (
    I8,
    I32,
    I64,
    call,
    element_type,
    lanes_of,
    shuffled,
    splat,
    suffix,
    widened,
)
from fusedflow.ir.spec import DType

_Storing = Callable[[Any], None]

# Up to this stride, loading the gaps too and shuffling beats loading each lane.
_LONGEST_SHUFFLED = 4


def stored_type(dtype: DType) -> Any:
    return I8 if dtype.kind == "b" else element_type(dtype)


def from_stored(builder: ir.IRBuilder, value: Any, dtype: DType) -> Any:
    return builder.icmp_unsigned("!=", value, value.type(None)) if dtype.kind == "b" else value


def to_stored(builder: ir.IRBuilder, value: Any, dtype: DType) -> Any:
    return builder.zext(value, widened(I8, lanes_of(value))) if dtype.kind == "b" else value


class Transfer:
    """The elements of `base` at `index`, which is a scalar, a `Ramp` or any vector."""

    def __init__(self, code: Code, base: Any, dtype: DType, index: Any) -> None:
        self._code, self._builder, self._base, self._dtype, self._index = code, code.builder, base, dtype, index
        self._element = stored_type(dtype)
        self._vector = widened(self._element, code.lanes)
        is_fixed = isinstance(index, Ramp) and isinstance(index.stride, ir.Constant)
        self._stride = index.stride.constant if is_fixed else 0
        # Few processors mask narrow lanes, and LLVM would write out a branch for each.
        self._moves_whole = self._stride == 1 and (code.tail is None or dtype.itemsize >= 4)

    def _place(self, lane: Any) -> Any:
        code, index = self._code, self._index
        if isinstance(index, Ramp):
            first = code.element(self._base, self._element, index.base)
            return code.element(first, self._element, self._builder.mul(lane, index.stride))
        offset = index if lanes_of(index) == 1 else self._builder.extract_element(index, lane)
        return code.element(self._base, self._element, offset)

    def _load_lane(self, lane: Any) -> Any:
        return self._builder.load(self._place(lane), typ=self._element, align=1)

    def load(self) -> Any:
        return from_stored(self._builder, self._load(), self._dtype)

    def _load(self) -> Any:
        code, builder, vector = self._code, self._builder, self._vector
        if not isinstance(self._index, Ramp) and lanes_of(self._index) == 1:
            return self._load_lane(I64(0))
        if self._moves_whole and code.tail:
            operands = [self._place(I64(0)), I32(1), code.tail.mask, vector(None)]
            return call(builder, f"llvm.masked.load.{suffix(vector)}.p0", vector, operands)
        if self._moves_whole:
            return builder.load(self._place(I64(0)), typ=vector, align=1)
        if code.tail:
            slot = code.spilled(vector(None))
            with code.counting(I64(0), code.tail.count) as lane:
                builder.store(self._load_lane(lane), code.element(slot, self._element, lane))
            return builder.load(slot)
        if 0 < abs(self._stride) <= _LONGEST_SHUFFLED:
            lowest = 0 if self._stride > 0 else code.lanes - 1
            places = [(lane - lowest) * self._stride for lane in range(code.lanes)]
            span = builder.load(self._place(I64(lowest)), typ=widened(self._element, max(places) + 1), align=1)
            return shuffled(builder, span, span, places)
        value = vector(ir.Undefined)
        for lane in map(I64, range(code.lanes)):
            value = builder.insert_element(value, self._load_lane(lane), lane)
        return value

    def prefetch(self, count: int) -> None:
        """That many adjacent elements, from the first lane's on."""
        for offset in range(0, count, host.CACHE_LINE // self._dtype.itemsize):
            for_reading, into_first_level, data = I32(0), I32(3), I32(1)
            place = self._code.element(self._place(I64(0)), self._element, I64(offset))
            operands = [place, for_reading, into_first_level, data]
            call(self._builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    def store(self, value: Any, streams: Any = None) -> None:
        """If `streams` is true, adjacent elements go straight to memory, and their old contents are not fetched."""
        code, builder = self._code, self._builder
        value = to_stored(builder, splat(builder, value, code.lanes), self._dtype)
        if self._moves_whole and code.tail:
            self._either(streams, functools.partial(self._store_lanes, streams=True), self._store_part, value)
        elif self._moves_whole or code.lanes == 1:
            can_stream = None if streams is None else builder.and_(streams, self._is_aligned())
            self._either(can_stream, self._stream, self._store_whole, value)
        else:
            self._store_lanes(value)

    def store_interleaved(self, values: Sequence[Any]) -> None:
        """The values go to neighbouring places. If they fill the stride, as x, y and z do, they go in one piece."""
        code, builder, count = self._code, self._builder, len(values)
        if code.tail or self._stride != count:
            for offset, value in enumerate(values):
                Transfer(code, code.element(self._base, self._element, I64(offset)), self._dtype, self._index).store(
                    value
                )
            return
        parts = [to_stored(builder, splat(builder, value, code.lanes), self._dtype) for value in values]
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts, parts[-1]][1::2], strict=True)
            parts = [shuffled(builder, a, b, range(2 * lanes_of(a))) for a, b in pairs]
        order = [member * code.lanes + lane for lane in range(code.lanes) for member in range(count)]
        self._store_whole(shuffled(builder, parts[0], parts[0], order))

    def _either(self, condition: Any, if_true: _Storing, if_false: _Storing, value: Any) -> None:
        if condition is None:
            if_false(value)
            return
        with self._builder.if_else(condition) as branches:
            for branch, store in zip(branches, (if_true, if_false), strict=True):
                with branch:
                    store(value)

    def _write(self, value: Any, lane: Any, streamed_alignment: int = 0) -> None:
        store = self._builder.store(value, self._place(lane), align=streamed_alignment or 1)
        if streamed_alignment:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def _store_whole(self, value: Any) -> None:
        self._write(value, I64(0))

    @property
    def _streamed_bytes(self) -> int:
        return min(host.streamed_bytes(), self._dtype.itemsize * self._code.lanes)

    def _is_aligned(self) -> Any:
        builder = self._builder
        excess = builder.and_(builder.ptrtoint(self._place(I64(0)), I64), I64(self._streamed_bytes - 1))
        return builder.icmp_signed("==", excess, I64(0))

    def _stream(self, value: Any) -> None:
        self._write(value, I64(0), self._streamed_bytes)

    def _store_part(self, value: Any) -> None:
        """Some processors take ten times as long over a masked store, so a full vector goes without."""
        assert self._code.tail is not None
        is_full = self._builder.icmp_signed("==", self._code.tail.count, I64(self._code.lanes))
        self._either(is_full if self._code.tail.may_be_full else None, self._store_whole, self._store_masked, value)

    def _store_masked(self, value: Any) -> None:
        assert self._code.tail is not None
        operands = [value, self._place(I64(0)), I32(1), self._code.tail.mask]
        call(self._builder, f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), operands)

    def _store_lanes(self, value: Any, streams: bool = False) -> None:
        code, builder = self._code, self._builder
        if not code.tail:
            for lane in map(I64, range(code.lanes)):
                self._write(builder.extract_element(value, lane), lane)
            return
        slot = code.spilled(value)
        with code.counting(I64(0), code.tail.count) as lane:
            item = builder.load(code.element(slot, self._element, lane), typ=self._element)
            self._write(item, lane, streams * self._dtype.itemsize)
