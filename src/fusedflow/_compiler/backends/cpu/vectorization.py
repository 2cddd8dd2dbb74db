"""Chooses how to vectorise each nest: the vector axis, the widths, the unroll-and-jam factor, and what to pack."""

import math
from dataclasses import dataclass, replace

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.interiors import has_wide_margins
from fusedflow._compiler.fusion.grouping import NARROWEST_TILE
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, BufferAccess, Nest
from fusedflow._compiler.fusion.vector_costs import MAX_SHUFFLED_STRIDE
from fusedflow._ir.scalar.expr import is_fusible_product

# The largest loop body, in registers times `Nest.cost`. A larger one only spills, and slows compilation.
_MAX_BODY_COST = 1000
# With this many points, hiding a long body's latency is worth twice the code.
_MANY_POINTS = 1 << 15
# The cost of reducing a vector across its lanes.
_HORIZONTAL = 12.0
# A row of at most this many registers is unrolled, since starting and ending a loop would take most of its time.
_SHORT_ROW = 4
# The same for a row that is only reduced, with little work for each element.
_SHORT_SUM = 12
# Up to this `Nest.cost`, loads and loop overhead are much of the work.
_CHEAP = 26
# Each jammed row needs a register for its address.
_MOST_JAMMED = 8
# Dot products of this many rows share each load of their vector, and keep as many streams of memory busy.
_DOTTED_ROWS = 4
# A long sum in a matrix product is taken in blocks of this many terms, whose operands stay in the nearest caches.
_TERMS_PER_BLOCK = 384
# The sums of a few rows each can be added plainly, up to this many rows in all, or this many of a product's.
_MOST_BLOCKED_ROWS, _MOST_BLOCKED_PRODUCTS = 256, 1024
# A sum of up to this many terms is too short to need blocks, or to be compensated.
_UNBLOCKED = 128
# A tile has only a few rows of this length.
_LONG_ROW_BYTES = 1024


@dataclass(frozen=True)
class Vectorization:
    #: The vectorised axis, or -1 for scalar code.
    axis: int
    #: The number of lanes in one register.
    register_lanes: int = 1
    #: The width in lanes of each unmasked loop, widest first. A masked loop handles the remainder.
    widths: tuple[int, ...] = ()
    #: An unreduced axis along which an operand of the reduction is invariant, or -1.
    reuse_axis: int = -1
    #: The unroll-and-jam factor: how many rows of `reuse_axis` share each load of that operand.
    jam: int = 1
    #: The reads that are first packed into a contiguous panel, in the order in which they are used.
    packed: frozenset[BufferAccess] = frozenset()
    #: If the vector axis is short, the number of registers that it takes. It then has no loop, and is never tiled.
    unrolled: int = 0
    #: If it is not 0, all of a tile takes this many of a sum's terms before the next, and adds them to the results.
    block: int = 0
    #: If true, the loop over rows is inside the vector loop, so that what all rows share stays in registers.
    is_interchanged: bool = False

    @property
    def lanes(self) -> int:
        return self.widths[0] if self.widths else self.register_lanes

    @property
    def blocks_rows(self) -> bool:
        """Whether it adds up a wide table a few rows at a time, since more would evict one another from the cache."""
        return self.block == SHORT

    def dots_rows(self, nest: Nest) -> bool:
        """Whether it takes several rows' dot products side by side, as in `table @ x`."""
        return self.jam > 1 and self.axis in nest.reduced

    def loop_order(self, nest: Nest) -> list[int]:
        """Returns the axes, outermost first. Reduced axes go innermost, so that accumulators stay in registers."""
        axes = range(len(nest.extents))
        innermost = nest.reduced or (self.axis - self.is_interchanged,)
        return sorted(axes, key=lambda a: (a in innermost, a == self.reuse_axis, a == self.axis))


SCALAR = Vectorization(-1)


def adds_long_rows(nest: Nest, vector_axis: int) -> bool:
    """Whether it reduces a wide table over its rows, as `x @ table` does."""
    is_by_columns = nest.reduced == (0,) and 0 in nest.rows and vector_axis == len(nest.extents) - 1 == 1
    return is_by_columns and nest.extents[1] * nest.widest_item >= _LONG_ROW_BYTES


def unrolls_rows(nest: Nest, vectors: Vectorization) -> bool:
    """Whether each row of a tile gets load instructions of its own, whose steady strides the processor then follows."""
    return vectors.blocks_rows or (adds_long_rows(nest, vectors.axis) and _is_light(nest))


def reads_in_place(nest: Nest, vectors: Vectorization) -> bool:
    """Whether it is a product of many rows, whose right factor needs no packing."""
    is_jammed = vectors.jam > 1 and not vectors.dots_rows(nest)
    return nest.is_product and is_jammed and not vectors.packed and nest.extents[vectors.reuse_axis] > SHORT


def wide_factors(nest: Nest, vectors: Vectorization) -> list[BufferAccess]:
    """In a product of a few rows, the reads of a right factor that does not fit the cache and is not packed."""
    if vectors.jam == 1 or vectors.packed or vectors.unrolled or reads_in_place(nest, vectors):
        return []
    large = (access for access in nest.reads if access.buffer.value.spec.nbytes > host.caches().second // 2)
    return [a for a in large if a.address.strides[vectors.axis] == 1 and not a.address.strides[vectors.reuse_axis]]


def transposed_factors(nest: Nest, vector_axis: int, reuse_axis: int) -> list[BufferAccess]:
    """A product's reads of a left factor that take each term from another row, as in `a.T @ b`."""
    return [a for a in nest.reads if a.address.strides[reuse_axis] == 1 and not a.address.strides[vector_axis]]


def stride_along(access: BufferAccess, axis: int) -> int:
    """Returns the stride of `access` along `axis`. An indirect access always counts as strided."""
    return access.address.strides[axis] or (SHORT + 1 if access.is_indirect else 0)


def access_cost(stride: int, lanes: int) -> int:
    """A small stride takes a move and a shuffle for each vector that it spans, and a large one does for each lane."""
    if stride in (0, 1):
        return stride
    # Lanes that share cache lines are a little quicker.
    return 1 + (abs(stride) if abs(stride) <= MAX_SHUFFLED_STRIDE else 2 * lanes - 2 * (abs(stride) <= SHORT))


def _can_block(nest: Nest, axis: int) -> bool:
    """Whether it only sums products across vectors, into results that no other tile writes."""
    is_product = all(sink.reduction and is_fusible_product(sink.terms[0]) for sink in nest.sinks)
    is_own = not nest.overlaps and {axis, *nest.rows}.isdisjoint(nest.reduced)
    return is_product and is_own and len(nest.reduced) == 1 and nest.extents[nest.reduced[0]] > _UNBLOCKED


def can_block_rows(nest: Nest, vectors: Vectorization) -> bool:
    """Whether it only sums a wide table of a few rows, of which each tile has a strip of columns."""
    is_sum = (reduction := nest.sinks[0].reduction) is not None and reduction.additive and not nest.overlaps
    is_by_columns = nest.reduced == (0,) and nest.rows == (1,) and vectors.axis == len(nest.extents) - 1 == 1
    most = _MOST_BLOCKED_PRODUCTS if is_fusible_product(nest.terms[0]) else _MOST_BLOCKED_ROWS
    return is_sum and is_by_columns and _is_light(nest) and SHORT < nest.extents[0] <= most


def _suits_wide_blocks(nest: Nest, axis: int, reuse_axis: int, lanes: int) -> bool:
    """Whether a product is so large that its last rows and columns, which may not fill a block, matter little."""
    rows, columns = nest.extents[reuse_axis], nest.extents[axis]
    return rows >= SHORT * SHORT and columns >= (2 * SHORT if columns % lanes else 2) * lanes


def _is_light(nest: Nest) -> bool:
    """Whether it has one term, and so little work that loads take most of its time."""
    return len(nest.terms) == 1 and nest.cost <= _CHEAP // 2


def _only_dots(nest: Nest) -> bool:
    """Whether it is light, or only takes the dot products of a matrix product with a few columns."""
    are_products = all(map(is_fusible_product, nest.terms))
    return _is_light(nest) or (are_products and nest.cost <= len(nest.terms) * _CHEAP // 2)


def _has_many_weights(nest: Nest, axis: int) -> bool:
    """Whether its short rows all load the same few vectors, as in a convolution with weights for each channel."""
    if nest.reduced or nest.is_ordered or nest.carried is not None or not 0 < axis == len(nest.extents) - 1:
        return False
    shared = [a for a in nest.interior_reads if a.address.strides[-2:] == (0, 1) and not a.is_indirect]
    is_short = len(shared) > SHORT and nest.extents[axis] * nest.widest_item <= _LONG_ROW_BYTES
    return is_short and len(shared) <= 3 * host.vector_registers() // 4 and nest.extents[-2] > 2 * SHORT


def _evenly(rows: int, most: int) -> int:
    """How many rows to jam. A few are split into equal groups, since a group's missing rows are computed anyway."""
    return -(-rows // -(-rows // most)) if rows <= SHORT else most


def _reuse(nest: Nest, axis: int, lanes: int) -> tuple[int, frozenset[BufferAccess]]:
    """Given the vector axis, returns the axis along which the most loads are invariant, and those worth packing."""
    if len(nest.reduced) > 1 or nest.is_ordered or nest.carried is not None:
        return -1, frozenset()
    (reduced,) = nest.reduced or (axis,)  # With no reduction, a panel is one row of an operand that is strided.
    loads = [a for a in nest.reads if a.address.strides[axis] and a.address.strides[reduced] and not a.is_indirect]
    repeated = {
        other: [access for access in loads if not access.address.strides[other]]
        for other in reversed(range(len(nest.extents)))
        if other not in (axis, reduced)
    }
    reuse_axis = max(repeated, key=lambda other: len(repeated[other]), default=-1)
    if not repeated.get(reuse_axis):
        return -1, frozenset()
    panel = nest.extents[reduced] * (2 if axis == reduced else lanes)
    fits = reduced in nest.rows or _can_block(nest, axis) or panel * nest.widest_item <= host.caches().second // 2
    if not fits or nest.extents[reuse_axis] <= SHORT:
        return reuse_axis, frozenset()
    # Even contiguous vectors are packed if the reduction steps across many rows, because those would evict one another.
    is_wide = reuse_axis in nest.rows and nest.extents[axis] > 2 * lanes
    may_stay = axis == reduced or (nest.is_product and is_wide and nest.extents[reduced] <= _UNBLOCKED)
    return reuse_axis, frozenset(a for a in repeated[reuse_axis] if a.address.strides[axis] != 1 or not may_stay)


def choose_vectors(kernel: Kernel) -> dict[Nest, Vectorization]:
    """Vectorises each nest. One with a small share of the work gets scalar code or only the masked loop."""
    chosen = {nest: vectors_for(nest) for nest in kernel.nests}
    effort = max((nest.effort for nest in kernel.body), default=0)
    for nest, vectors in chosen.items():
        is_brief = nest.effort * SHORT < effort and nest.points < effort
        if is_brief and sum(abs(a.address.strides[vectors.axis]) > SHORT for a in nest.accesses if nest.extents) > 2:
            chosen[nest] = SCALAR
        elif nest not in kernel.body or (is_brief and nest.cost <= _CHEAP):
            # Unrolling a row axis would stop the other nests from being tiled along it.
            unrolled = 0 if vectors.axis in nest.rows else vectors.unrolled
            chosen[nest] = replace(vectors, widths=(), unrolled=unrolled)
        elif can_block_rows(nest, vectors) and sum(len(other.extents) > 1 for other in kernel.body) == 1:
            chosen[nest] = replace(vectors, block=SHORT)
    return chosen


def vectors_for(nest: Nest) -> Vectorization:
    # A scatter is vectorised only along a contiguous row, where no two lanes can write to the same element.
    if not nest.extents or (nest.is_ordered and not nest.sinks[0].target.address.strides[-1]):
        return SCALAR
    # A running total along the last axis is vectorised only if its results are contiguous along another.
    strides = nest.sinks[0].target.address.strides
    if nest.carried == len(nest.extents) - 1 and 1 not in strides[:-1]:
        return SCALAR
    register_lanes = min(host.vector_bytes() // nest.widest_item, NARROWEST_TILE)
    # A load of what a masked store has just written is slow.
    if nest.carried == len(nest.extents) - 2 and nest.extents[-1] < register_lanes:
        return SCALAR

    if nest.transposes:
        return Vectorization(0, register_lanes)

    accesses = [*nest.interior_reads, *(sink.target for sink in nest.sinks)]
    members = sum(len(sink.terms) for sink in nest.sinks if sink.reduction)

    def cost_along(axis: int) -> float:
        innermost, packed = Vectorization(axis).loop_order(nest)[-1], _reuse(nest, axis, 2 * register_lanes)[1]
        moving = [a for a in accesses if a.is_indirect or a.address.strides[innermost]]
        steps = [1 if access in packed else stride_along(access, axis) for access in moving]
        work = nest.cost + sum(access_cost(step, register_lanes) for step in steps)
        length, ending = nest.extents[axis], _HORIZONTAL * members * (axis in nest.reduced)
        if length <= SHORT < max(nest.extents):
            return (work + ending) * max(1, register_lanes / length)
        # The rows of a window share one reduction across lanes.
        ending /= math.prod(min(nest.extents[other], SHORT) for other in nest.reduced if other != axis)
        is_short = axis and length <= _SHORT_ROW * register_lanes
        return work + (ending / -(-length // register_lanes) if is_short else axis in nest.reduced)

    if nest.is_ordered or nest.carried is not None:
        axis = strides.index(1) if nest.carried == len(strides) - 1 else len(strides) - 1
    else:
        axis = min(reversed(range(len(nest.extents))), key=cost_along)
    reuse_axis, packed = _reuse(nest, axis, 2 * register_lanes)
    only_reduces = all(sink.reduction for sink in nest.sinks)
    # Accumulators hide the latency of additions. Half of the registers are left for the terms.
    max_accumulators = host.vector_registers() // 2
    is_sum = axis in nest.reduced and only_reduces
    jam, dotted_axis = 1, reuse_axis if is_sum and axis not in nest.rows and _only_dots(nest) else -1
    if reuse_axis >= 0 and axis not in nest.reduced and only_reduces and nest.cost <= _CHEAP:
        jam = _evenly(nest.extents[reuse_axis], max(1, min(_MOST_JAMMED, 3 * max_accumulators // 4) // members))
    elif not packed:
        reuse_axis = -1

    block = _TERMS_PER_BLOCK if packed and _can_block(nest, axis) else 0
    if block and transposed_factors(nest, axis, reuse_axis):  # Each term then takes a cache line of its own.
        block = _UNBLOCKED
    if nest.is_product and jam == _MOST_JAMMED and _suits_wide_blocks(nest, axis, reuse_axis, 4 * register_lanes):
        # Six rows of four registers take fewer loads for each multiply-add than eight rows of two.
        return Vectorization(axis, register_lanes, (4 * register_lanes,), reuse_axis, 6, packed, block=block)

    if not packed and _has_many_weights(nest, axis):
        return Vectorization(axis, register_lanes, (register_lanes,), is_interchanged=True)

    # If a reduction's loop lies within this one, several registers must share it to hide their latency.
    length, is_innermost = nest.extents[axis], reuse_axis < 0 and (axis in nest.reduced or not nest.reduced)
    # A long chain of operations needs several registers side by side, which an unrolled row does not give it.
    longest = (_SHORT_ROW if nest.cost <= 2 * _CHEAP else 2) * register_lanes - (nest.cost > 2 * _CHEAP)
    if is_sum and nest.cost <= _CHEAP // 2:
        longest = _SHORT_SUM * register_lanes
    if axis and length <= max(longest * is_innermost, SHORT):
        lanes = min(register_lanes, SHORT) if length <= SHORT else register_lanes
        return Vectorization(axis, lanes, (), reuse_axis, jam, packed, -(-length // lanes), block)

    if dotted_axis >= 0 and (most_rows := min(_DOTTED_ROWS, max_accumulators // members)) > 1:
        jam = _evenly(nest.extents[dotted_axis], most_rows)
        widths = (2 * register_lanes, register_lanes)[jam * members > _DOTTED_ROWS :]
        return Vectorization(axis, register_lanes, widths, dotted_axis, jam, packed)

    # Process several registers per iteration, for instruction-level parallelism.
    strided = sum(stride_along(a, axis) not in (0, 1) for a in accesses if a not in packed)
    size = nest.cost + 8 * register_lanes * strided + 40 * members
    most = {4: _MAX_BODY_COST, 2: _MAX_BODY_COST * (2 if nest.points >= _MANY_POINTS else 1)}
    counts = (count for count in most if count * size <= most[count])
    registers = next((count for count in counts if count * jam * members <= max_accumulators or count == 2), 1)
    # What a wide loop leaves of a row is slow, which matters if the row takes only a few steps.
    steps, left = divmod(length, 4 * register_lanes)
    registers = min(registers, 2) if axis and (not steps or (steps <= 2 and left >= 2 * register_lanes)) else registers
    # A vector that touches a margin is computed lane by lane.
    registers = 1 if nest.reduced and has_wide_margins(nest, axis) else registers
    # In a cheap body, masking costs enough to justify a third loop, one register wide.
    is_light = nest.cost <= _CHEAP and not strided and reuse_axis < 0
    has_room = axis not in nest.rows or adds_long_rows(nest, axis)
    wide = min(registers * register_lanes, NARROWEST_TILE * (2 if is_light and has_room else 1))
    return Vectorization(
        axis,
        register_lanes,
        (wide, register_lanes) if is_light and wide > register_lanes else (wide,),
        reuse_axis,
        jam,
        packed,
        block=block,
    )
