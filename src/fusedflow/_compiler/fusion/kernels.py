"""Turns a group of nests into a kernel: coalesces, unrolls and fuses its loops, and decides where each value lives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.grouping import Group
from fusedflow._compiler.fusion.machine import Machine
from fusedflow._compiler.fusion.nests import (
    SHORT,
    Buffer,
    BufferAccess,
    Nest,
    Sink,
    read_expr,
    store_if_no_reduced_axes,
)
from fusedflow._compiler.fusion.rows import overlapping, row_extents, with_rows_coalesced
from fusedflow._compiler.fusion.vector_costs import MAX_SHUFFLED_STRIDE, vector_cost
from fusedflow._ir.graph import Node
from fusedflow._ir.scalar.expr import Expr, Rewriter
from fusedflow._ir.spec import Shape

# The most code that one nest may be unrolled into, in the units of `Nest.cost`.
_LARGEST_UNROLLED = 1000
# A larger loop has no room for several registers side by side. Rows too long to shuffle are then better as columns.
_LARGEST_WITH_LONG_ROWS = 400
# The most accesses that unrolling may add which move one lane at a time. This bounds compile time.
_MOST_SCATTERED = 32
# Nests that share no buffer are fused only while a hardware prefetcher could still follow all their arrays.
_MOST_STREAMS = 12
# A larger loop would spill its registers, and could not run several side by side.
_LARGEST_FUSED = 800
# The accumulators of more reductions would not stay in registers.
_MOST_REDUCTIONS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """Runs `before` once, then `body` on every tile of `rows` in any order, then `after` once.

    If a nest of the body reduces over a row axis, its result is ready only when `after` starts.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    #: The graph nodes that it computes.
    nodes: tuple[Node, ...]
    #: Why it was not fused with the steps that use its results.
    reasons: tuple[str, ...]
    #: The extents of the row axes, which are the axes that are tiled. A nest may be longer, by its halo.
    rows: Shape = ()
    before: tuple[Nest, ...] = ()
    body: tuple[Nest, ...] = ()
    after: tuple[Nest, ...] = ()
    #: The buffers that never leave a tile. Any other that is neither an input nor an output lasts for the whole run.
    tile_scratch: frozenset[Buffer] = frozenset()
    #: The lengths of a tile, if the layout of that scratch depends on them.
    tile: Shape | None = None

    @property
    def nests(self) -> list[Nest]:
        return [*self.before, *self.body, *self.after]

    def halo(self, nest: Nest, axis: int) -> int:
        """How far a nest reaches beyond the last tile, and beyond every tile if it `overlaps`."""
        return nest.extents[axis] - self.rows[nest.rows.index(axis)] * nest.scale(axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopKernel(Kernel):
    """A kernel that runs a whole loop node. It has no nests, and its outputs are the carries."""

    #: Its inputs are the loop's invariants, and the constant arrays in its body.
    #: Those of its carries that are not outputs are in scratch.
    carries: tuple[Buffer, ...] = ()
    #: The carries that nothing uses afterwards.
    dead: frozenset[Buffer]
    invariants: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    #: An estimate of its work, or 0 if the number of trips is not known.
    work: int


def make_kernel(group: Group, escaping: Container[Buffer], machine: Machine) -> Kernel:
    """Makes the kernel for a group. `escaping` holds the buffers that are also used outside the group."""
    overlaps = overlapping(group.body)
    body = [replace(nest, rows=axes, overlaps=nest in overlaps) for nest, axes in group.body.items()]
    body = _coalesce_rows(_drop_inner_reduced_rows(_with_private_halos(body, escaping)))
    read: set[Buffer] = set()
    phases = group.after, body, group.before
    after, body, before = (_final_loops(nests, read, escaping, machine) for nests in phases)
    nests = [*before, *body, *after]
    written = dict.fromkeys(sink.target.buffer for nest in nests for sink in nest.sinks)
    lasting = {access.buffer for nest in (*before, *after) for access in nest.accesses}
    return Kernel(
        rows=tuple(map(min, row_extents({nest: nest.rows for nest in body}))),
        before=tuple(before),
        body=tuple(body),
        after=tuple(after),
        inputs=tuple(dict.fromkeys(a.buffer for nest in nests for a in nest.reads if a.buffer not in written)),
        outputs=tuple(buffer for buffer in written if buffer in escaping),
        tile_scratch=frozenset(
            buffer for buffer in written if not (buffer in escaping or buffer in lasting or buffer.is_mutable)
        ),
        nodes=tuple(dict.fromkeys(node for nest in group.nests for node in nest.nodes)),
        reasons=tuple(group.reasons),
    )


def _with_private_halos(nests: Sequence[Nest], escaping: Container[Buffer]) -> list[Nest]:
    """Stores a result that a stencil reads in scratch too. The array is then only written, which is faster."""
    results = (sink for nest in nests if nest.overlaps for sink in nest.sinks if not sink.reduction)
    copies = {s.target.buffer: replace(s.target.buffer) for s in results if s.target.buffer in escaping}

    def private(access: BufferAccess) -> BufferAccess:
        return access._replace(buffer=copies.get(access.buffer, access.buffer))

    def rewritten(nest: Nest) -> Nest:
        new = Rewriter()(nest.terms, lambda leaf: read_expr(private(leaf.payload)) if leaf.op == "read" else leaf)
        sinks = [sink._replace(terms=tuple(new[term] for term in sink.terms)) for sink in nest.sinks]
        added = (sink._replace(target=private(sink.target)) for sink in sinks if sink.target.buffer in copies)
        return replace(nest, sinks=(*sinks, *added))

    return list(map(rewritten, nests) if copies else nests)


def _final_loops(nests: Sequence[Nest], read: set[Buffer], escaping: Container[Buffer], machine: Machine) -> list[Nest]:
    """Unrolls and fuses the nests of one phase, in the way that costs least. It adds what they read to `read`."""
    options: list[tuple[float, list[Nest]]] = []
    is_lone_product = machine.is_cpu and len(nests) == 1 and nests[0].effort < nests[0].points
    nests = list(map(_with_terms_outside if is_lone_product else _with_windows_innermost, nests))
    for longest in (SHORT, MAX_SHUFFLED_STRIDE, 0):
        loops = _without_dead_stores(_merge_loops(_unroll(nests, longest)), set(read), escaping)
        is_unrolled = any(_first_unrolled_axis(nest, longest) < len(nest.extents) for nest in nests)
        if is_unrolled and longest == SHORT and max((loop.cost for loop in loops), default=0) > _LARGEST_WITH_LONG_ROWS:
            continue
        costs = list(map(vector_cost, loops)) if is_unrolled or options else []
        scattered = sum(cost.scattered for cost in costs)
        scattered -= sum(vector_cost(nest).scattered for nest in nests) if scattered else 0
        if scattered <= _MOST_SCATTERED or not is_unrolled:
            options.append((sum(cost.time for cost in costs), loops))
        if scattered <= 0 or not is_unrolled:
            break
    _, loops = min(options, key=lambda option: option[0])
    read.update(access.buffer for nest in loops for access in nest.reads)
    return loops


def _without_dead_stores(nests: Sequence[Nest], read: set[Buffer], escaping: Container[Buffer]) -> list[Nest]:
    """Drops the stores that are neither read later nor escaping, and adds what the remaining nests read to `read`."""
    kept = []
    for nest in reversed(nests):
        if sinks := tuple(sink for sink in nest.sinks if sink.target.buffer in read or sink.target.buffer in escaping):
            kept.append(_coalesce_inner(replace(nest, sinks=sinks)))
            read.update(access.buffer for access in kept[-1].reads)
    return kept[::-1]


def without_rows(nests: Sequence[Nest], dropped: Container[int]) -> list[Nest]:
    if not dropped:
        return list(nests)
    return [replace(n, rows=tuple(axis for row, axis in enumerate(n.rows) if row not in dropped)) for n in nests]


def _drop_inner_reduced_rows(nests: Sequence[Nest]) -> list[Nest]:
    """Stops tiling a reduced axis, which saves its partial results, if the outer axes give enough parallelism."""
    dropped = {
        row
        for nest in nests
        for row, axis in enumerate(nest.rows)
        if axis in nest.reduced
        and math.prod(nest.extents[outer] for outer in nest.rows[:row] if outer not in nest.reduced) > SHORT
    }
    return without_rows(nests, dropped)


def _coalesce_rows(nests: list[Nest]) -> list[Nest]:
    for row in reversed(range(len(nests[0].rows) - 1)):
        nests = with_rows_coalesced(nests, row) or nests
    return nests


def _coalesce_inner(nest: Nest) -> Nest:
    for axis in reversed(range(len(nest.extents) - 1)):
        if axis not in nest.rows and axis + 1 not in nest.rows and nest.can_coalesce(axis):
            nest = nest.coalesced(axis)
    return nest


def _with_terms_outside(nest: Nest) -> Nest:
    """Keeps a product's few terms from being unrolled. With nothing to fuse, its rows had better share each load."""
    *outer, columns, last = range(len(nest.extents))
    if nest.reduced != (last,) or nest.extents[last] > SHORT:
        return nest
    return nest.reordered(order := (*outer, last, columns), tuple(nest.extents[axis] for axis in order))


def _with_windows_innermost(nest: Nest) -> Nest:
    """Moves a reduction's axes inwards if all are short, as in pooling, so that they can be unrolled."""
    axes, window = range(len(nest.extents)), [nest.extents[axis] for axis in nest.reduced]
    if not window or max(window) > MAX_SHUFFLED_STRIDE or not set(nest.rows).isdisjoint(nest.reduced):
        return nest
    order = sorted(axes, key=lambda axis: axis in nest.reduced)
    moved = nest.reordered(order, tuple(nest.extents[axis] for axis in order))
    return moved if _first_unrolled_axis(moved, MAX_SHUFFLED_STRIDE) <= len(axes) - len(window) else nest


def _first_unrolled_axis(nest: Nest, longest: int) -> int:
    """Returns the axis from which to unroll. Short inner axes are unrolled so that a longer one can be vectorized."""
    first, copies = len(nest.extents), 1
    while not nest.is_ordered and max(nest.extents[:first], default=0) > SHORT >= nest.extents[first - 1]:
        copies *= nest.extents[first - 1]
        if copies * nest.cost > _LARGEST_UNROLLED or nest.extents[first - 1] > longest or nest.carried == first - 1:
            break
        first -= 1
    return first


def _unroll(nests: Sequence[Nest], longest: int) -> list[Nest]:
    firsts = [_first_unrolled_axis(nest, longest) for nest in nests]
    pairs = zip(nests, firsts, strict=True)
    short_rows = {row for nest, first in pairs for row, axis in enumerate(nest.rows) if axis >= first}
    if nests and len(short_rows) < len(nests[0].rows):
        nests = without_rows(nests, short_rows)
    pairs = zip(nests, firsts, strict=True)
    return [unrolled(nest, max([first, *(axis + 1 for axis in nest.rows)])) for nest, first in pairs]


def unrolled(nest: Nest, first: int) -> Nest:
    """Fully unrolls the axes from `first` on."""
    if first == len(nest.extents):
        return nest
    rewriter = Rewriter()
    sinks: dict[BufferAccess, Sink] = {}
    for index in itertools.product(*map(range, nest.extents[first:])):

        def fixed(affine: Affine, index: Shape = index) -> Affine:
            moved = sum(at * step for at, step in zip(index, affine.strides[first:], strict=True))
            return Affine(affine.offset + moved, affine.strides[:first])

        for sink in nest.moved_sinks(fixed, rewriter):
            if sink.reduction and sink.target in sinks:
                sinks[sink.target] = sink._replace(
                    terms=sink.reduction.with_terms(sinks[sink.target].terms, sink.terms)
                )
            else:
                sinks[sink.target] = sink
    return replace(nest, extents=nest.extents[:first], sinks=tuple(map(store_if_no_reduced_axes, sinks.values())))


def _stands_alone(nest: Nest) -> bool:
    """Whether its iterations depend on each other, or it is a matrix product, which needs all of the registers."""
    return nest.is_ordered or nest.carried is not None or nest.effort < nest.points


class _FusedLoop:
    """Nests whose loops are fused. A value that one stores and a later one reads at that point stays in a register."""

    def __init__(self, nest: Nest) -> None:
        self.extents, self.rows, self.overlaps = nest.extents, nest.rows, nest.overlaps
        self.reduced: Shape = ()
        self._cost = 0
        self.sinks: list[Sink] = []
        self.written: set[Buffer] = set()
        self.touched: dict[Buffer, set[BufferAccess]] = {}
        self.carried = nest.carried
        self._stands_alone = _stands_alone(nest)
        self._registers: dict[BufferAccess, Expr] = {}
        self._rewriter = Rewriter()

    def accepts(self, nest: Nest) -> bool:
        buffers = {access.buffer for access in nest.accesses}
        return (
            (not buffers.isdisjoint(self.touched) or len(buffers.union(self.touched)) <= _MOST_STREAMS)
            and self._cost + nest.cost <= _LARGEST_FUSED
            and not (self._stands_alone or _stands_alone(nest))
            and all(self._may_overwrite(sink) for sink in nest.sinks if sink.target.buffer.is_mutable)
            and (self.extents, self.rows, self.overlaps) == (nest.extents, nest.rows, nest.overlaps)
            and (not (self.reduced and nest.reduced) or self._may_also_reduce(nest))
            and all(access in self._registers for access in nest.reads if access.buffer in self.written)
        )

    def _may_also_reduce(self, nest: Nest) -> bool:
        reductions = sum(sink.reduction is not None for sink in (*self.sinks, *nest.sinks))
        return nest.reduced == self.reduced and reductions <= _MOST_REDUCTIONS

    def _may_overwrite(self, sink: Sink) -> bool:
        """Whether the store is safe. In an iteration loads precede stores, and a reduction stores after the loop."""
        target = sink.target
        if target.buffer in self.written and target not in self._registers:
            return False
        return self.touched.get(target.buffer, set()) <= (set() if target.is_indirect else {target})

    def add(self, nest: Nest) -> None:
        new = self._rewriter(nest.terms, lambda leaf: self._registers.get(leaf.payload, leaf))
        for sink in nest.sinks:
            self.sinks.append(sink._replace(terms=tuple(new[term] for term in sink.terms)))
            self.written.add(sink.target.buffer)
            if not sink.reduction and not sink.target.is_indirect:
                self._registers[sink.target] = new[sink.terms[0]]
        for access in nest.accesses:
            self.touched.setdefault(access.buffer, set()).add(access)
        self.reduced = self.reduced or nest.reduced
        self._cost += nest.cost


def _merge_loops(nests: Iterable[Nest]) -> list[Nest]:
    loops: list[_FusedLoop] = []
    for nest in nests:
        needs = {access.buffer for access in nest.reads}
        overwritten = {sink.target.buffer for sink in nest.sinks if sink.target.buffer.is_mutable}
        awaited = (
            at for at, loop in enumerate(loops) if loop.written & needs or not overwritten.isdisjoint(loop.touched)
        )
        earliest = max(awaited, default=0)
        loop = next((loop for loop in loops[earliest:] if loop.accepts(nest)), None)
        if loop is None:
            loops.append(loop := _FusedLoop(nest))
        loop.add(nest)
    return [
        Nest(loop.extents, tuple(loop.sinks), rows=loop.rows, overlaps=loop.overlaps, carried=loop.carried)
        for loop in loops
    ]
