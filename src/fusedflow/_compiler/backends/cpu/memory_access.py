"""Scalar and vector loads and stores. They assume no alignment, and touch nothing beyond the first and last lanes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
from llvmlite import ir

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.function_builder import POINTER, FunctionBuilder, Ramp, is_zero
from fusedflow._compiler.backends.cpu.primitives import (
    I1,
    I8,
    I32,
    I64,
    call,
    element_type,
    freeze,
    lanes_of,
    pair,
    shuffle,
    splat,
    suffix,
    vector_type,
)
from fusedflow._compiler.fusion.vector_costs import MAX_SHUFFLED_STRIDE
from fusedflow._ir.spec import DType


def stored_type(dtype: DType) -> ir.Type:
    """Returns the in-memory type of an element. A bool is `i1` in registers and `i8` in memory."""
    return I8 if dtype.kind == "b" else element_type(dtype)


def from_stored(builder: ir.IRBuilder, value: ir.Value, dtype: DType) -> ir.Value:
    return builder.icmp_unsigned("!=", value, value.type(None)) if dtype.kind == "b" else value


def to_stored(builder: ir.IRBuilder, value: ir.Value, dtype: DType) -> ir.Value:
    return builder.zext(value, vector_type(I8, lanes_of(value))) if dtype.kind == "b" else value


def _shuffle_many(builder: ir.IRBuilder, vectors: Sequence[ir.Value], sources: Sequence[tuple[int, int]]) -> ir.Value:
    """Builds a vector from a (vector number, lane) source for each lane.

    It chains two-operand shuffles, because LLVM would scalarise a single long one.
    """
    lanes, result = len(sources), vectors[0]
    order = [lane if number == 0 else 0 for number, lane in sources]
    for later in range(1, len(vectors)):
        order = [lanes + lane if number == later else kept for kept, (number, lane) in zip(order, sources, strict=True)]
        result, order = shuffle(builder, result, vectors[later], order), list(range(lanes))
    return result if len(vectors) > 1 else shuffle(builder, result, result, order)


class MemoryAccess:
    """An access to the elements of `base` at `index`, which is a scalar, a `Ramp` or an arbitrary vector."""

    def __init__(self, code: FunctionBuilder, base: ir.Value, dtype: DType, index: ir.Value | Ramp) -> None:
        self._code, self._builder, self._base, self._dtype, self._index = code, code.builder, base, dtype, index
        self._element = stored_type(dtype)
        self._vector = vector_type(self._element, code.lanes)
        is_fixed = isinstance(index, Ramp) and isinstance(index.stride, ir.Constant)
        self._stride = index.stride.constant if is_fixed else 0
        # Few processors have masked moves for narrow elements, and LLVM would emit a branch for each lane.
        self._is_vector_move = self._stride == 1 and (code.tail is None or dtype.itemsize >= 4)
        # A gather or a scatter is far less code than a move for each lane. Under a mask, it is always faster too.
        is_fast = host.vector_bytes() == host.CACHE_LINE if code.tail else host.has_fast_gathers()
        self._uses_gathers = is_fast and dtype.itemsize >= 4

    def _pointer(self, lane: ir.Value) -> ir.Value:
        code, index = self._code, self._index
        if isinstance(index, Ramp):
            first = code.gep(self._base, self._element, index.base)
            return first if is_zero(lane) else code.gep(first, self._element, self._builder.mul(lane, index.stride))
        offset = index if lanes_of(index) == 1 else self._builder.extract_element(index, lane)
        return code.gep(self._base, self._element, offset)

    def _mask(self) -> ir.Value:
        return self._code.tail.mask if self._code.tail else splat(self._builder, I1(1), self._code.lanes)

    def _offsets(self) -> ir.Value:
        builder, index, lanes = self._builder, self._index, self._code.lanes
        if not isinstance(index, Ramp):
            return index
        return builder.add(
            splat(builder, index.base, lanes), builder.mul(splat(builder, index.stride, lanes), self._code.iota(I64))
        )

    def _pointers(self) -> ir.Value:
        pointers = self._code.gep(self._base, self._element, self._offsets())
        pointers.type = ir.VectorType(POINTER, self._code.lanes)
        return pointers

    def _gathered(self) -> ir.Value:
        vector = self._vector
        operands = [self._pointers(), I32(1), self._mask(), vector(None)]
        return call(self._builder, f"llvm.masked.gather.{suffix(vector)}.v{vector.count}p0", vector, operands)

    def _scatter(self, value: ir.Value) -> ir.Value:
        name = f"llvm.masked.scatter.{suffix(value.type)}.v{self._code.lanes}p0"
        return call(self._builder, name, ir.VoidType(), [value, self._pointers(), I32(1), self._mask()])

    def _moved(self, offset: int) -> Self:
        moved = copy.copy(self)
        moved._base = self._code.gep(self._base, self._element, I64(offset))
        return moved

    def load_pairs(self) -> list[ir.Value]:
        """Loads the elements at `index`, and those that follow them."""
        code, builder, lanes = self._code, self._builder, self._code.lanes
        if self._stride != 2:
            return [self.load(), self._moved(1).load()]
        whole, places = vector_type(self._element, 2 * lanes), self._blocked_order()
        if code.tail:
            mask = shuffle(builder, code.tail.mask, code.tail.mask, [lane // 2 for lane in range(2 * lanes)])
            both = self._masked_load(self._pointer(I64(0)), mask, whole)
        else:
            both = builder.load(self._pointer(I64(0)), typ=whole, align=1)
        both = self._fenced(shuffle(builder, both, both, places))
        members = ([places.index(at) for at in range(first, 2 * lanes, 2)] for first in (0, 1))
        return [self._fenced(shuffle(builder, both, both, member)) for member in members]

    def load_field(self, place: int, last: int) -> ir.Value:
        """Loads the elements at `index + place`. All fields up to the `last` share their loads and first shuffles."""
        code, builder, lanes, stride = self._code, self._builder, self._code.lanes, self._stride
        if code.tail or not last < stride <= lanes + last:
            return self._moved(place).load()
        spare = stride - 1 - last
        starts = (*range(0, (stride - 1) * lanes, lanes), (stride - 1) * lanes - spare)
        pointers = (code.gep(self._pointer(I64(0)), self._element, I64(start)) for start in starts)
        parts = [builder.load(pointer, typ=self._vector, align=1) for pointer in pointers]
        parts[-1] = shuffle(builder, parts[-1], parts[-1], [min(lane + spare, lanes - 1) for lane in range(lanes)])
        while not stride % 2:
            order = range(place % 2, 2 * lanes, 2)
            parts = [shuffle(builder, a, b, order) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            stride, place = stride // 2, place // 2
        value = _shuffle_many(builder, parts, [divmod(lane * stride + place, lanes) for lane in range(lanes)])
        return from_stored(builder, value, self._dtype)

    def _blocked_order(self) -> list[int]:
        """The lanes of a vector of pairs. If it `_shuffles_blocks`, its even blocks of 16 bytes come first."""
        size = 16 // self._dtype.itemsize
        return sorted(range(2 * self._code.lanes), key=lambda at: at // size % 2 * self._shuffles_blocks)

    @property
    def _shuffles_blocks(self) -> bool:
        """AVX2 is slow to move single lanes between the halves of a register, and quick to move whole halves."""
        fills_register = self._code.lanes * self._dtype.itemsize >= 32
        return host.vector_bytes() == 32 and self._dtype in (np.float32, np.float64) and fills_register

    def _fenced(self, vector: ir.Value) -> ir.Value:
        """Stops LLVM from merging two quick shuffles into a slow one, or doing twice the arithmetic before one."""
        name = f"llvm.arithmetic.fence.{suffix(vector.type)}"
        return call(self._builder, name, vector.type, [vector]) if self._shuffles_blocks else vector

    def _tagged(self, instruction: ir.Value) -> ir.Value:
        """A subclass may add metadata to an access."""
        return instruction

    def _masked_load(self, pointer: ir.Value, mask: ir.Value, vector: ir.Type) -> ir.Value:
        """The `freeze` keeps LLVM 22 from merging it with a later select, which can move it past a store."""
        operands = [pointer, I32(1), mask, vector(None)]
        loaded = call(self._builder, f"llvm.masked.load.{suffix(vector)}.p0", vector, operands)
        return freeze(self._builder, self._tagged(loaded))

    def _load_lane(self, lane: ir.Value) -> ir.Value:
        return self._builder.load(self._pointer(lane), typ=self._element, align=1)

    def load(self) -> ir.Value:
        return from_stored(self._builder, self._load(), self._dtype)

    def _load(self) -> ir.Value:
        code, builder, vector = self._code, self._builder, self._vector
        if not isinstance(self._index, Ramp) and lanes_of(self._index) == 1:
            return self._load_lane(I64(0))
        if self._is_vector_move and code.tail:
            return self._masked_load(self._pointer(I64(0)), code.tail.mask, vector)
        if self._is_vector_move:
            return builder.load(self._pointer(I64(0)), typ=vector, align=1)
        is_shuffled = not code.tail and 0 < abs(self._stride) <= MAX_SHUFFLED_STRIDE
        if code.tail and 0 < self._stride <= MAX_SHUFFLED_STRIDE and self._dtype.itemsize >= 4:
            return self._load_tail_with_gaps()
        if self._uses_gathers and not is_shuffled:
            return self._gathered()
        if code.tail:
            slot = code.spill(vector(None))
            with code.for_range(I64(0), code.tail.count) as lane:
                builder.store(self._load_lane(lane), code.gep(slot, self._element, lane))
            return builder.load(slot)
        if is_shuffled:
            return self._load_with_gaps()
        value = vector(ir.Undefined)
        for lane in map(I64, range(code.lanes)):
            value = builder.insert_element(value, self._load_lane(lane), lane)
        return value

    def _load_with_gaps(self) -> ir.Value:
        """Emits a strided load as whole vectors and shuffles. The last vector overlaps, so as not to overrun."""
        code, lanes, stride = self._code, self._code.lanes, self._stride
        lowest = 0 if stride > 0 else lanes - 1
        places = [(lane - lowest) * stride for lane in range(lanes)]
        starts = [min(start, max(places) + 1 - lanes) for start in range(0, max(places) + 1, lanes)]
        pointers = [code.gep(self._pointer(I64(lowest)), self._element, I64(start)) for start in starts]
        parts = [self._builder.load(pointer, typ=self._vector, align=1) for pointer in pointers]
        return _shuffle_many(
            self._builder, parts, [(place // lanes, place - starts[place // lanes]) for place in places]
        )

    def _load_tail_with_gaps(self) -> ir.Value:
        """Loads whole vectors under masks that end at the last active lane's element, and shuffles out the gaps."""
        code, builder, vector, lanes = self._code, self._builder, self._vector, self._code.lanes
        assert code.tail is not None
        last = builder.trunc(builder.mul(builder.sub(code.tail.count, I64(1)), I64(self._stride)), I32)
        parts = []
        for start in range(0, self._stride * lanes, lanes):
            mask = builder.icmp_signed("<=", code.iota(I32), splat(builder, builder.sub(last, I32(start)), lanes))
            parts.append(self._masked_load(code.gep(self._pointer(I64(0)), self._element, I64(start)), mask, vector))
        return _shuffle_many(builder, parts, [divmod(lane * self._stride, lanes) for lane in range(lanes)])

    def prefetch(self, count: int) -> None:
        """Prefetches `count` contiguous elements, starting at the first lane's."""
        for offset in range(0, count, host.CACHE_LINE // self._dtype.itemsize):
            for_reading, into_first_level, data = I32(0), I32(3), I32(1)
            place = self._code.gep(self._pointer(I64(0)), self._element, I64(offset))
            operands = [place, for_reading, into_first_level, data]
            call(self._builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    def store(self, value: ir.Value, nontemporal: ir.Value | None = None) -> None:
        """Stores `value`. If `nontemporal` is true at run time, contiguous elements bypass the cache."""
        code, builder = self._code, self._builder
        value = to_stored(builder, splat(builder, value, code.lanes), self._dtype)
        if self._is_vector_move and code.tail:
            self._if_else(
                nontemporal, lambda: self._store_lanes(value, nontemporal=True), lambda: self._store_tail(value)
            )
        elif self._is_vector_move or code.lanes == 1:
            self._store_vectors({0: value}, nontemporal)
        elif self._uses_gathers:
            self._scatter(value)
        else:
            self._store_lanes(value)

    def store_interleaved(self, values: Sequence[ir.Value], nontemporal: ir.Value | None = None) -> None:
        """Stores `values[k]` at `index + k`. If they fill the stride, as x, y and z do, it stores whole vectors."""
        code, builder, count = self._code, self._builder, len(values)
        if code.tail and self._stride == count == 2 and self._dtype.itemsize >= 4:
            lanes = [lane + member * code.lanes for lane in range(code.lanes) for member in (0, 1)]
            both = shuffle(builder, splat(builder, values[0], code.lanes), splat(builder, values[1], code.lanes), lanes)
            operands = [both, self._pointer(I64(0)), I32(1), shuffle(builder, code.tail.mask, code.tail.mask, lanes)]
            call(builder, f"llvm.masked.store.{suffix(both.type)}.p0", ir.VoidType(), operands)
            return
        if code.tail or self._stride != count:
            for offset, value in enumerate(values):
                self._moved(offset).store(value)
            return
        parts = [to_stored(builder, splat(builder, value, code.lanes), self._dtype) for value in values]
        order = [(member, lane) for lane in range(code.lanes) for member in range(count)]
        starts = range(0, len(order), code.lanes)
        if count == 2 and self._shuffles_blocks:
            places = self._blocked_order()
            halves = ([order[at] for at in places[start : start + code.lanes]] for start in starts)
            parts = [self._fenced(_shuffle_many(builder, parts, half)) for half in halves]
            order = [divmod(places.index(at), code.lanes) for at in range(len(order))]
        pieces = {start: _shuffle_many(builder, parts, order[start : start + code.lanes]) for start in starts}
        self._store_vectors(pieces, nontemporal)

    def _if_else(
        self, condition: ir.Value | None, if_true: Callable[[], object], if_false: Callable[[], object]
    ) -> None:
        """Emits an if/else, or only `if_false` if there is no condition."""
        if condition is None:
            if_false()
            return
        with self._builder.if_else(condition) as branches:
            for branch, emit in zip(branches, (if_true, if_false), strict=True):
                with branch:
                    emit()

    def _write(self, value: ir.Value, place: ir.Value, nontemporal_alignment: int = 0) -> None:
        store = self._builder.store(value, place, align=nontemporal_alignment or 1)
        if nontemporal_alignment:
            store.set_metadata("nontemporal", self._builder.module.add_metadata([I32(1)]))

    def _store_whole(self, value: ir.Value) -> None:
        self._write(value, self._pointer(I64(0)))

    def _store_vectors(self, pieces: Mapping[int, ir.Value], nontemporal: ir.Value | None) -> None:
        """Stores whole vectors, keyed by their offset from the first lane. Only aligned ones can be non-temporal."""
        code, builder, first = self._code, self._builder, self._pointer(I64(0))
        size = min(host.vector_bytes(), self._dtype.itemsize * code.lanes)

        def write(alignment: int) -> None:
            for distance, piece in pieces.items():
                self._write(piece, code.gep(first, self._element, I64(distance)), alignment)

        if nontemporal is not None:
            excess = builder.and_(builder.ptrtoint(first, I64), I64(size - 1))
            nontemporal = builder.and_(nontemporal, builder.icmp_signed("==", excess, I64(0)))
        self._if_else(nontemporal, lambda: write(size), lambda: write(0))

    def _store_tail(self, value: ir.Value) -> None:
        """Stores the active lanes. A full vector skips the mask, which is ten times slower on some processors."""
        assert self._code.tail is not None
        is_full = self._builder.icmp_signed("==", self._code.tail.count, I64(self._code.lanes))
        condition = is_full if self._code.tail.may_be_full else None
        self._if_else(condition, lambda: self._store_whole(value), lambda: self._store_masked(value))

    def _store_masked(self, value: ir.Value) -> ir.Value:
        assert self._code.tail is not None
        operands = [value, self._pointer(I64(0)), I32(1), self._code.tail.mask]
        return call(self._builder, f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), operands)

    def _store_lanes(self, value: ir.Value, nontemporal: bool = False) -> None:
        code, builder = self._code, self._builder
        if not code.tail:
            for lane in map(I64, range(code.lanes)):
                self._write(builder.extract_element(value, lane), self._pointer(lane))
            return
        slot = code.spill(value)
        with code.for_range(I64(0), code.tail.count) as lane:
            item = builder.load(code.gep(slot, self._element, lane), typ=self._element)
            self._write(item, self._pointer(lane), self._dtype.itemsize if nontemporal else 0)


class ComplexAccess:
    """An access to complex numbers, made through an access of the class `kind` to twice as many floats."""

    def __init__(
        self, kind: type[MemoryAccess], code: FunctionBuilder, base: ir.Value, dtype: DType, index: ir.Value | Ramp
    ) -> None:
        builder = self._builder = code.builder

        def doubled(value: ir.Value) -> ir.Value:
            return I64(2 * value.constant) if type(value) is ir.Constant else builder.add(value, value)

        index = Ramp(*map(doubled, index)) if isinstance(index, Ramp) else doubled(index)
        self.floats = kind(code, base, np.finfo(dtype).dtype, index)

    def load(self) -> ir.Value:
        return pair(self._builder, *self.floats.load_pairs())

    def prefetch(self, count: int) -> None:
        self.floats.prefetch(2 * count)

    def store(self, value: ir.Value, nontemporal: ir.Value | None = None) -> None:
        self.store_interleaved([value], nontemporal)

    def store_interleaved(self, values: Sequence[ir.Value], nontemporal: ir.Value | None = None) -> None:
        parts = [self._builder.extract_value(value, part) for value in values for part in (0, 1)]
        self.floats.store_interleaved(parts, nontemporal)
