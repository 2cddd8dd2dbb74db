"""Loads and stores of scalars and vectors. They assume no alignment, and stay between the first lane and the last."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.code import Code, Ramp
from fusedflow._compiler.backends.cpu.primitives import (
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
from fusedflow._ir.spec import DType

_Storing = Callable[[Any], None]

# Up to this stride, loading the gaps too and shuffling beats loading each lane.
_LONGEST_SHUFFLED = 4


def stored_type(dtype: DType) -> Any:
    return I8 if dtype.kind == "b" else element_type(dtype)


def from_stored(builder: ir.IRBuilder, value: Any, dtype: DType) -> Any:
    return builder.icmp_unsigned("!=", value, value.type(None)) if dtype.kind == "b" else value


def to_stored(builder: ir.IRBuilder, value: Any, dtype: DType) -> Any:
    return builder.zext(value, widened(I8, lanes_of(value))) if dtype.kind == "b" else value


def _picked(builder: ir.IRBuilder, vectors: Sequence[Any], sources: Sequence[tuple[int, int]]) -> Any:
    """For each lane, a vector's number and a lane of it. LLVM would take one long shuffle apart into elements."""
    lanes, result = len(sources), vectors[0]
    order = [lane if number == 0 else 0 for number, lane in sources]
    for later in range(1, len(vectors)):
        order = [lanes + lane if number == later else kept for kept, (number, lane) in zip(order, sources, strict=True)]
        result, order = shuffled(builder, result, vectors[later], order), list(range(lanes))
    return result if len(vectors) > 1 else shuffled(builder, result, result, order)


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
            return self._load_with_gaps()
        value = vector(ir.Undefined)
        for lane in map(I64, range(code.lanes)):
            value = builder.insert_element(value, self._load_lane(lane), lane)
        return value

    def _load_with_gaps(self) -> Any:
        """In whole vectors. The last overlaps the one before, so as to end on the last element that is wanted."""
        code, lanes, stride = self._code, self._code.lanes, self._stride
        lowest = 0 if stride > 0 else lanes - 1
        places = [(lane - lowest) * stride for lane in range(lanes)]
        starts = [min(start, max(places) + 1 - lanes) for start in range(0, max(places) + 1, lanes)]
        pointers = [code.element(self._place(I64(lowest)), self._element, I64(start)) for start in starts]
        parts = [self._builder.load(pointer, typ=self._vector, align=1) for pointer in pointers]
        return _picked(self._builder, parts, [(place // lanes, place - starts[place // lanes]) for place in places])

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
            self._store_whole_or_stream({0: value}, streams)
        else:
            self._store_lanes(value)

    def store_interleaved(self, values: Sequence[Any], streams: Any = None) -> None:
        """The values go to neighbouring places. If they fill the stride, as x, y and z do, they go as whole vectors."""
        code, builder, count = self._code, self._builder, len(values)
        if code.tail or self._stride != count:
            for offset, value in enumerate(values):
                Transfer(code, code.element(self._base, self._element, I64(offset)), self._dtype, self._index).store(
                    value
                )
            return
        parts = [to_stored(builder, splat(builder, value, code.lanes), self._dtype) for value in values]
        order = [(member, lane) for lane in range(code.lanes) for member in range(count)]
        starts = range(0, len(order), code.lanes)
        pieces = {start: _picked(builder, parts, order[start : start + code.lanes]) for start in starts}
        self._store_whole_or_stream(pieces, streams)

    def _either(self, condition: Any, if_true: _Storing, if_false: _Storing, value: Any) -> None:
        if condition is None:
            if_false(value)
            return
        with self._builder.if_else(condition) as branches:
            for branch, store in zip(branches, (if_true, if_false), strict=True):
                with branch:
                    store(value)

    def _write(self, value: Any, place: Any, streamed_alignment: int = 0) -> None:
        store = self._builder.store(value, place, align=streamed_alignment or 1)
        if streamed_alignment:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def _store_whole(self, value: Any) -> None:
        self._write(value, self._place(I64(0)))

    def _store_whole_or_stream(self, pieces: Mapping[int, Any], streams: Any) -> None:
        """Each piece comes with its distance from the first lane. Only what is aligned can be streamed."""
        code, builder, first = self._code, self._builder, self._place(I64(0))
        size = min(host.streamed_bytes(), self._dtype.itemsize * code.lanes)

        def write(alignment: int, pieces: Mapping[int, Any]) -> None:
            for distance, piece in pieces.items():
                self._write(piece, code.element(first, self._element, I64(distance)), alignment)

        if streams is not None:
            excess = builder.and_(builder.ptrtoint(first, I64), I64(size - 1))
            streams = builder.and_(streams, builder.icmp_signed("==", excess, I64(0)))
        self._either(streams, functools.partial(write, size), functools.partial(write, 0), pieces)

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
                self._write(builder.extract_element(value, lane), self._place(lane))
            return
        slot = code.spilled(value)
        with code.counting(I64(0), code.tail.count) as lane:
            item = builder.load(code.element(slot, self._element, lane), typ=self._element)
            self._write(item, self._place(lane), streams * self._dtype.itemsize)
