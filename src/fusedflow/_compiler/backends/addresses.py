"""Index arithmetic: the loop indices of one nest, and its memory addresses as expressions in those indices."""

from collections.abc import Sequence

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


def _with_halo(args: KernelArgs, nest: Nest, axis: int, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
    if not (halo := args.kernel.halo(nest, axis)):
        return start, stop
    longer = stop + args.int_param(halo)
    return start, longer if nest.overlaps else select(longer.eq(args.int_param(nest.extents[axis])), longer, stop)


class Addresses:
    """Lowers a nest's affine addresses to index expressions. The bounds of its row axes are those of one tile."""

    def __init__(
        self, args: KernelArgs, nest: Nest, tile_bounds: TileBounds = (), indices: Sequence[Expr] = ()
    ) -> None:
        self._args, self.nest = args, nest
        self.indices = indices or [new_index() for _ in nest.extents]
        self._tiled = {
            axis: _with_halo(args, nest, axis, *bounds) for axis, bounds in zip(nest.rows, tile_bounds, strict=False)
        }
        self.bounds = [self._tiled.get(axis) or (ZERO, args.int_param(n)) for axis, n in enumerate(nest.extents)]
        self._bases: dict[tuple[Buffer | None, tuple[int, ...]], list[tuple[int, Expr]]] = {}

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
            return base
        return base + self._scaled(*shift, affine, buffer)

    def _scaled(self, axis: int, steps: Expr, affine: Affine, buffer: Buffer | None) -> Expr:
        """Returns `steps * stride`. A small stride is compiled in, and any other is a parameter."""
        stride = affine.strides[axis]
        if stride == 1:
            return steps
        return steps * (stride if abs(stride) <= SHORT else self._args.int_param(stride, (self, buffer, axis)))

    def _base(self, affine: Affine, buffer: Buffer | None, is_tile_local: bool) -> Expr:
        # Accesses at nearby offsets share one base expression, and therefore one register.
        known = self._bases.setdefault((buffer, affine.strides), [])
        for offset, base in known:
            if abs(affine.offset - offset) <= SHORT:
                return base + (affine.offset - offset) if affine.offset != offset else base
        terms = []
        if affine.offset:
            terms.append(self._args.int_param(affine.offset))
        for axis, index in enumerate(self.indices):
            if affine.strides[axis]:
                steps = index - self._tiled[axis][0] if is_tile_local and axis in self._tiled else index
                terms.append(self._scaled(axis, steps, affine, buffer))
        known.append((affine.offset, sum(terms[1:], terms[0]) if terms else ZERO))
        return known[-1][1]
