"""The CPU's choices for one nest: which loop becomes vectors, how wide they are, and which loads rows can share."""

from dataclasses import dataclass, replace

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.fusion.grouping import NARROWEST_TILE
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, Access, Nest

# The most code in one step of a loop, in registers times `Nest.cost`. More only spills, and slows the compiler.
_LONGEST_STEP = 1000
# Moving lanes one at a time, against moving a whole vector.
_STRIDED = 6
# Up to this cost of one point, the loads and the loop itself are much of the work.
_CHEAP = 26
# The most elements in a panel, which has to stay in the second-level cache.
_LARGEST_PANEL = 1 << 16


@dataclass(frozen=True)
class Vectors:
    axis: int
    #: The lanes of one register.
    native: int = 1
    #: The lanes of each loop over whole vectors, widest first. A masked loop takes what they leave.
    widths: tuple[int, ...] = ()
    #: A kept axis along which some operand of a fold repeats, and how many of its rows share each load.
    reuse_axis: int = -1
    jam: int = 1
    #: The reads that are first copied to a panel, in the order of their use.
    packed: frozenset[Access] = frozenset()

    @property
    def lanes(self) -> int:
        return self.widths[0] if self.widths else self.native

    def loop_order(self, nest: Nest) -> list[int]:
        """Kept axes outside folded ones, so that accumulators stay in registers."""
        return sorted(range(len(nest.extents)), key=lambda a: (a in nest.reduced, a == self.reuse_axis, a == self.axis))


NO_VECTORS = Vectors(-1)


def _step(access: Access, axis: int) -> int:
    return access.address.strides[axis] or _STRIDED * access.is_indirect


def _reuse(nest: Nest, axis: int, lanes: int) -> tuple[int, frozenset[Access]]:
    """With vectors along `axis`: the axis that repeats most of the vector loads, and those worth packing."""
    if len(nest.reduced) != 1:
        return -1, frozenset()
    (folded,) = nest.reduced
    loads = [a for a in nest.reads if a.address.strides[axis] and a.address.strides[folded] and not a.is_indirect]
    repeated = {
        other: [access for access in loads if not access.address.strides[other]]
        for other in reversed(range(len(nest.extents)))
        if other not in (axis, folded)
    }
    reuse_axis = max(repeated, key=lambda other: len(repeated[other]), default=-1)
    if not repeated.get(reuse_axis):
        return -1, frozenset()
    fits = folded in nest.rows or nest.extents[folded] * (2 if axis == folded else lanes) <= _LARGEST_PANEL
    if not fits or nest.extents[reuse_axis] <= SHORT:
        return reuse_axis, frozenset()
    # Even adjacent lanes are packed if the fold steps from row to row: those rows would evict one another.
    return reuse_axis, frozenset(a for a in repeated[reuse_axis] if a.address.strides[folded] != 1 or axis != folded)


def choose_vectors(kernel: Kernel) -> dict[Nest, Vectors]:
    """A nest that can only be a small share of the work gets just the masked loop, which is a fifth of the code."""
    chosen = {nest: _choose(nest) for nest in kernel.nests}
    depth = max((len(nest.extents) for nest in kernel.body), default=0)
    shallow = [nest for nest in kernel.body if len(nest.extents) < depth and nest.cost <= _CHEAP]
    for nest in (*kernel.before, *shallow, *kernel.after):
        chosen[nest] = replace(chosen[nest], widths=())
    return chosen


def _choose(nest: Nest) -> Vectors:
    # Of a scatter, only a row of elements that lie side by side is sure to have none twice.
    if not nest.extents or (nest.is_ordered and not nest.sinks[0].target.address.strides[-1]):
        return NO_VECTORS
    native = min(host.vector_bytes() // nest.widest_item, NARROWEST_TILE)

    accesses = [*nest.usual_reads, *(sink.target for sink in nest.sinks)]

    def price(axis: int) -> float:
        innermost, packed = Vectors(axis).loop_order(nest)[-1], _reuse(nest, axis, 2 * native)[1]
        moving = [a for a in accesses if a.is_indirect or a.address.strides[innermost]]
        steps = [1 if access in packed else _step(access, axis) for access in moving]
        work = nest.cost + sum(step if step in (0, 1) else _STRIDED for step in steps) + (axis in nest.reduced)
        is_too_short = nest.extents[axis] <= SHORT < max(nest.extents)
        return work * (max(1, 2 * native / nest.extents[axis]) if is_too_short else 1)

    axis = len(nest.extents) - 1 if nest.is_ordered else min(reversed(range(len(nest.extents))), key=price)
    reuse_axis, packed = _reuse(nest, axis, 2 * native)
    members = sum(len(sink.terms) for sink in nest.sinks if sink.reduction)
    only_folds = all(sink.reduction for sink in nest.sinks)
    # They hide the latency of additions. With more, no registers are left for their terms.
    most_accumulators = host.vector_registers() // 2
    jam = 1
    if reuse_axis >= 0 and axis not in nest.reduced and only_folds and nest.cost <= _CHEAP:
        jam = max(1, min(nest.extents[reuse_axis], most_accumulators // 2 // members))
    elif not packed:
        reuse_axis = -1

    # Several registers at a time, so that one's latency hides behind the others' work.
    strided = sum(_step(a, axis) not in (0, 1) for a in accesses if a not in packed)
    length = nest.cost + 8 * native * strided + 40 * members
    counts = (count for count in (4, 2) if count * length <= _LONGEST_STEP)
    registers = next((count for count in counts if count * jam * members <= most_accumulators or count == 2), 1)
    # Where there is little else to do, masks are dear enough to be worth a third loop.
    is_light = nest.cost <= _CHEAP and not strided and reuse_axis < 0
    wide = min(registers * native, NARROWEST_TILE * (2 if is_light and axis not in nest.rows else 1))
    return Vectors(axis, native, (wide, native) if is_light and wide > native else (wide,), reuse_axis, jam, packed)
