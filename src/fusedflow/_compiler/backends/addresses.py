"""Index arithmetic: the loop indices of one nest, and its memory addresses as expressions in those indices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import SHORT, Buffer, BufferAccess, Nest
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import INT64, Expr, literal, select
from fusedflow._ir.statements import Memory, new_index

ZERO = literal(0, INT64)

#: The (start, stop) of a tile along each row axis.
TileBounds = Sequence[tuple[Expr, Expr]]
#: An (axis, steps) offset from the current iteration. Unroll-and-jam uses it to address a later row.
Shift = tuple[int, Expr] | None


class _Base(NamedTuple):
    offset: int
    #: The part of `total` that the innermost loop does not change, and the rest. Each has one term, or none.
    outer: list[Expr]
    innermost: list[Expr]
    total: Expr


def _total(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0]) if terms else ZERO


def bounds_of_tile(args: KernelArgs, tile: Expr) -> TileBounds:
    """Unravels a flat tile number into the bounds of that tile."""
    rest, tile_bounds = tile, []
    for row in reversed(range(len(args.tiles.tile))):
        place = rest
        if row:
            count = args.int_param(args.tiles.counts[row])
            rest = place / count
            place = place - rest * count
        length = args.int_param(args.tiles.tile[row])
        start = place * length
        tile_bounds.append((start, at_most(start + length, args.int_param(args.kernel.rows[row]))))
    return tile_bounds[::-1]


def _own_bounds(args: KernelArgs, nest: Nest, axis: int, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
    """The trips of a nest's row axis that belong to a tile with these bounds."""
    if nest.scale(axis) != 1:
        scale = args.int_param(nest.scale(axis))
        return start * scale, stop * scale
    if not (halo := args.kernel.halo(nest, axis)):
        return start, stop
    longer = stop + args.int_param(halo)
    return start, longer if nest.overlaps else select(longer.eq(args.int_param(nest.extents[axis])), longer, stop)


class Addresses:
    """Lowers a nest's affine addresses to index expressions. The bounds of its row axes are those of one tile."""

    def __init__(
        self,
        args: KernelArgs,
        nest: Nest,
        tile_bounds: TileBounds = (),
        indices: Sequence[Expr] = (),
        order: Sequence[int] = (),
    ) -> None:
        """Terms are added in the `order` of the loops, so that the sum of all but the innermost can be hoisted."""
        self._args, self.nest, self._order = args, nest, order or range(len(nest.extents))
        self.indices = indices or [new_index() for _ in nest.extents]
        self._tiled = {
            axis: _own_bounds(args, nest, axis, *bounds) for axis, bounds in zip(nest.rows, tile_bounds, strict=False)
        }
        self.bounds = [self._tiled.get(axis) or (ZERO, args.int_param(n)) for axis, n in enumerate(nest.extents)]
        self._bases: dict[tuple[Buffer | None, tuple[int, ...]], list[_Base]] = {}

    def locate(self, access: BufferAccess, shift: Shift = None) -> tuple[Memory, Expr]:
        """Returns the memory that `access` refers to, and the index of its element in the current iteration."""
        is_tile_local = self._args.is_tile_local(access.buffer)
        affine = self._args.tile_local_address(access) if is_tile_local else access.address
        return self._args.memory(access.buffer), self.linear_index(affine, shift, access.buffer, is_tile_local)

    def step(self, access: BufferAccess, axis: int) -> Expr:
        """Returns the distance in memory between two iterations of `axis`."""
        is_tile_local = self._args.is_tile_local(access.buffer)
        affine = self._args.tile_local_address(access) if is_tile_local else access.address
        return self._scaled(axis, literal(1, INT64), affine, access.buffer)

    def linear_index(
        self, affine: Affine, shift: Shift = None, buffer: Buffer | None = None, is_tile_local: bool = False
    ) -> Expr:
        base = self._base(affine, buffer, is_tile_local)
        if shift is None or not affine.strides[shift[0]]:
            index = base.total
        else:
            index = _total([*base.outer, self._scaled(*shift, affine, buffer), *base.innermost])
        return index + (affine.offset - base.offset) if affine.offset != base.offset else index

    def _scaled(self, axis: int, steps: Expr, affine: Affine, buffer: Buffer | None) -> Expr:
        """Returns `steps * stride`. A small stride is compiled in, and any other is a parameter."""
        stride = affine.strides[axis]
        if stride == 1:
            return steps
        return steps * (stride if abs(stride) <= SHORT else self._args.int_param(stride, (self, buffer, axis)))

    def _base(self, affine: Affine, buffer: Buffer | None, is_tile_local: bool) -> _Base:
        # Accesses at nearby offsets share one base expression, and therefore one register.
        known = self._bases.setdefault((buffer, affine.strides), [])
        for base in known:
            if abs(affine.offset - base.offset) <= SHORT:
                return base

        def terms(axes: Sequence[int]) -> Iterator[Expr]:
            for axis in filter(affine.strides.__getitem__, axes):
                index = self.indices[axis]
                steps = index - self._tiled[axis][0] if is_tile_local and axis in self._tiled else index
                yield self._scaled(axis, steps, affine, buffer)

        outer = [*([self._args.int_param(affine.offset)] if affine.offset else []), *terms(self._order[:-1])]
        outer, innermost = outer and [_total(outer)], list(terms(self._order[-1:]))
        known.append(_Base(affine.offset, outer, innermost, _total(outer + innermost)))
        return known[-1]
