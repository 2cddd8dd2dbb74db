"""Finds accesses that unrolling has made adjacent in memory, as x, y and z are. They move as whole vectors."""

from collections.abc import Iterable
from typing import NamedTuple

from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import SHORT, BufferAccess, Nest, Sink
from fusedflow._compiler.fusion.vector_costs import MAX_SHUFFLED_STRIDE


class Field(NamedTuple):
    """A read of one element of a record, whose other fields are read too."""

    first: BufferAccess
    #: Its distance from the first field, and that of the last.
    place: int
    last: int


def fields_of(reads: Iterable[BufferAccess], axis: int, lanes: int) -> dict[BufferAccess, Field]:
    """Groups the reads into records. A long one is worth shuffling only if a register has a lane for each field."""
    records: list[list[BufferAccess]] = []
    latest: dict[object, list[BufferAccess]] = {}
    for read in sorted(reads, key=lambda read: read.address.offset):
        buffer, (offset, strides) = read.buffer, read.address
        is_short = 1 < strides[axis] <= min(max(lanes, MAX_SHUFFLED_STRIDE), SHORT)
        if is_short and not read.is_indirect and buffer.value.spec.dtype.kind != "c":
            record = latest.get((buffer, strides))
            if record is None or offset >= record[0].address.offset + strides[axis]:
                records.append(record := [])
                latest[buffer, strides] = record
            record.append(read)
    return {
        read: Field(first, read.address.offset - first.address.offset, rest[-1].address.offset - first.address.offset)
        for first, *rest in records
        if rest
        for read in (first, *rest)
    }


def store_groups(nest: Nest, axis: int) -> list[list[Sink]]:
    """Groups the nest's stores. Those that are adjacent in memory form one interleaved store."""
    groups: list[list[Sink]] = []
    for sink in (sink for sink in nest.sinks if not sink.reduction):
        buffer, (offset, strides), is_indirect, _ = sink.target
        is_short = axis >= 0 and 1 < strides[axis] <= SHORT and not is_indirect and not buffer.is_mutable
        before = BufferAccess(buffer, Affine(offset - 1, strides))
        group = next((g for g in groups if is_short and g[-1].target == before and len(g) < strides[axis]), None)
        if group is None:
            groups.append(group := [])
        group.append(sink)
    return groups
