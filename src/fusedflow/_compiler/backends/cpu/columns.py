"""Turns a tile of short rows into columns, so that each vector spans many rows (AoS to SoA).

A vector along a short row wastes lanes, and must be reduced across them. In columns neither is so, at the cost of
transposing what a tile reads and writes.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.nest_costs import estimated_time
from fusedflow._compiler.backends.cpu.transposing import block_width
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.grouping import NARROWEST_TILE
from fusedflow._compiler.fusion.kernels import Kernel, without_rows
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Constant, Nest, Sink, read_expr
from fusedflow._ir.scalar.expr import INT64, Expr, Rewriter
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import PARAMETER

_LONGEST_ROW, _FEWEST_ROWS = 64, 8 * NARROWEST_TILE
_TALLEST_TILE = 256
_LEAST_GAIN = 1.1


class _Table(NamedTuple):
    """Rows of `width` elements in a buffer, of which the first is at `start`."""

    buffer: Buffer
    start: int
    width: int


def _table_of(nest: Nest, access: BufferAccess) -> _Table | None:
    """The table of short rows in which an access stays within its own row, if there is one."""
    (offset, strides), row = access.address, nest.rows[0]
    if not 1 < (width := strides[row]) <= _LONGEST_ROW or (access.is_indirect and access.reach is None):
        return None
    travel = [stride * (extent - 1) for stride, extent in zip(strides, nest.extents, strict=True)]
    travel[row] = 0
    least, most = access.reach or (0, 0)
    low, high = offset + least + sum(d for d in travel if d < 0), offset + most + sum(d for d in travel if d > 0)
    return _Table(access.buffer, low - low % width, width) if low // width == high // width else None


def _columns_written(nest: Nest, target: BufferAccess, start: int) -> Iterable[int]:
    steps = zip(target.address.strides, nest.extents, strict=True)
    moves = [range(0, step * n, step) for axis, (step, n) in enumerate(steps) if step and axis != nest.rows[0]]
    return (target.address.offset - start + sum(move) for move in itertools.product(*moves))


def _movable_tables(kernel: Kernel) -> dict[Buffer, list[_Table]]:
    """The tables that can be held as columns. One that is written must be all that the tiles use of its buffer."""
    found: dict[Buffer, dict[_Table | None, None]] = defaultdict(dict)
    written: dict[Buffer, set[int]] = defaultdict(set)
    for nest in kernel.body:
        for access in nest.bounded_reads:
            found[access.buffer][_table_of(nest, access)] = None
        for target in (sink.target for sink in nest.sinks):
            found[target.buffer][table := None if target.is_indirect else _table_of(nest, target)] = None
            written[target.buffer].update(_columns_written(nest, target, table.start) if table else ())

    def can_move(table: _Table) -> bool:
        buffer, dtype = table.buffer, table.buffer.value.spec.dtype
        if buffer in written and len(found[buffer]) > 1:
            return False
        if buffer in kernel.tile_scratch:
            return True
        is_whole = buffer not in written or (written[buffer] == set(range(table.width)) and not buffer.is_mutable)
        is_inside = table.start + table.width * kernel.rows[0] <= _extent(buffer)
        return is_whole and is_inside and table.start >= 0 and 0 < block_width(dtype) <= table.width

    movable = {buffer: [t for t in tables if t and can_move(t)] for buffer, tables in found.items()}
    return {buffer: tables for buffer, tables in movable.items() if len(tables) == len(found[buffer])}


def _extent(buffer: Buffer) -> int:
    """How many elements there are from the first to the last in memory, or 0 if an axis runs backwards."""
    steps = list(zip(buffer.strides, buffer.value.spec.shape, strict=True))
    return 0 if any(stride < 0 for stride, _ in steps) else 1 + sum(stride * (size - 1) for stride, size in steps)


class _Columns:
    """The scratch for a kernel's tables, and the nests that use it."""

    def __init__(self, tables: Mapping[Buffer, Sequence[_Table]], rows: int) -> None:
        self._tables, self._rows, self.scratch = tables, rows, dict[_Table, Buffer]()
        for table in itertools.chain(*tables.values()):
            spec = Spec((rows, table.width), table.buffer.value.spec.dtype)
            self.scratch[table] = Buffer(table.buffer.value.node.derive(PARAMETER, spec=spec), (1, rows))
        row_bytes = sum(buffer.value.spec.nbytes for buffer in self.scratch.values()) // rows
        # All of a tile's columns should fit in the first cache, beside the rows that they come from.
        fitting = 3 * host.caches().first // 4 // row_bytes
        self.tile = min(max(fitting // NARROWEST_TILE, 1) * NARROWEST_TILE, _TALLEST_TILE)

    def table_of(self, nest: Nest, access: BufferAccess) -> _Table | None:
        """The fast path of a roll seems to leave its table, so a buffer that has only one keeps all accesses to it."""
        own = self._tables.get(access.buffer, ())
        return own[0] if len(own) == 1 else table if (table := _table_of(nest, access)) in own else None

    def _moved(self, nest: Nest, access: BufferAccess) -> BufferAccess:
        if (table := self.table_of(nest, access)) is None:
            return access
        offset, strides = access.address
        strides = tuple(1 if axis in nest.rows else step * self._rows for axis, step in enumerate(strides))
        return BufferAccess(
            self.scratch[table], Affine((offset - table.start) * self._rows, strides), access.is_indirect
        )

    def rewritten(self, nest: Nest) -> Nest:
        column = Expr("constant", (), INT64, Constant(np.array(self.tile)))

        def leaf(expr: Expr) -> Expr:
            return read_expr(self._moved(nest, expr.payload)) if expr.op == "read" else expr

        def inner(expr: Expr) -> Expr:
            if expr.op != "gather" or expr.args[0].payload.buffer not in self.scratch.values():
                return expr
            return Expr("gather", (expr.args[0], expr.args[1] * column), expr.dtype)

        new = Rewriter()(nest.terms, leaf, inner)
        sinks = (Sink(self._moved(nest, s.target), tuple(new[t] for t in s.terms), s.reduction) for s in nest.sinks)
        return replace(nest, sinks=tuple(sinks))

    def copy(self, table: _Table, is_inward: bool) -> Nest:
        rows = BufferAccess(table.buffer, Affine(table.start, (table.width, 1)))
        columns = BufferAccess(self.scratch[table], Affine(0, (1, self._rows)))
        source, target = (rows, columns) if is_inward else (columns, rows)
        return Nest((self._rows, table.width), (Sink(target, (read_expr(source),)),), rows=(0,), transposes=True)


def in_columns(kernel: Kernel) -> Kernel:
    """Returns the kernel with its tables as columns, if that is expected to be faster."""
    if not kernel.rows or kernel.rows[0] < _FEWEST_ROWS or math.prod(kernel.rows[1:]) > _LONGEST_ROW:
        return kernel
    if any(n.overlaps or n.is_ordered or any(kernel.halo(n, axis) for axis in n.rows) for n in kernel.body):
        return kernel
    by_rows = replace(kernel, rows=kernel.rows[:1], body=tuple(without_rows(kernel.body, range(1, len(kernel.rows)))))
    if not (tables := _movable_tables(by_rows)):
        return kernel
    columns = _Columns(tables, kernel.rows[0])
    filled = dict.fromkeys(
        t for nest in by_rows.body for sink in nest.sinks for t in tables.get(sink.target.buffer, ())
    )

    def time(nests: Sequence[Nest], tile: int) -> float:
        return sum(estimated_time(nest, tile) for nest in nests)

    body: list[Nest] = []
    for nest in by_rows.body:
        # A nest that touches only the kernel's inputs may as well read their rows.
        can_stay = not any(columns.table_of(nest, access) in filled for access in nest.accesses)
        options = [*([nest] if can_stay else []), columns.rewritten(nest)]
        body.append(min(options, key=lambda option: time([option], columns.tile)))
    table_in = {buffer: table for table, buffer in columns.scratch.items()}
    read = dict.fromkeys(table_in[a.buffer] for nest in body for a in nest.reads if a.buffer in table_in)
    inward = [columns.copy(table, True) for table in read if table not in filled]
    outward = [columns.copy(table, False) for table in filled if table.buffer not in kernel.tile_scratch]
    body = [*inward, *body, *outward]
    if time(body, columns.tile) * _LEAST_GAIN > time(kernel.body, kernel.rows[0]) or not (read or filled):
        return kernel
    return replace(by_rows, body=tuple(body), tile_scratch=kernel.tile_scratch.union(table_in), tile=(columns.tile,))
