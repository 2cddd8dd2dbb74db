"""The indices of one nest's loops, and addresses in terms of them."""

from collections.abc import Sequence

from fusedflow._compiler.backends.frame import Frame
from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import SHORT, Access, Buffer, Nest
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import INT64, Expr, literal
from fusedflow._ir.statements import Memory, new_index

ZERO = literal(0, INT64)

#: Where a tile starts and stops, along each row axis.
Corner = Sequence[tuple[Expr, Expr]]
#: An axis, and a number of steps along it.
Shift = tuple[int, Expr] | None


def corner_of(frame: Frame, tile: Expr) -> Corner:
    """The bounds of the tile with this number."""
    rest, corner = tile, []
    for row in reversed(range(len(frame.tiles.tile))):
        place = rest
        if row:
            count = frame.integer(frame.tiles.counts[row])
            rest = place / count
            place = place - rest * count
        length = frame.integer(frame.tiles.tile[row])
        start = place * length
        corner.append((start, at_most(start + length, frame.integer(frame.kernel.rows[row]))))
    return corner[::-1]


class Addresses:
    def __init__(self, frame: Frame, nest: Nest, corner: Corner = (), indices: Sequence[Expr] = ()) -> None:
        self._frame, self._nest = frame, nest
        self.indices = indices or [new_index() for _ in nest.extents]
        tiled = dict(zip(nest.rows, corner, strict=False))
        self.bounds = [tiled.get(axis) or (ZERO, frame.integer(n)) for axis, n in enumerate(nest.extents)]
        self._bases: dict[tuple[Buffer | None, tuple[int, ...]], list[tuple[int, Expr]]] = {}

    def of(self, access: Access, shift: Shift = None) -> tuple[Memory, Expr]:
        in_tile = self._frame.is_in_tile(access.buffer)
        affine = self._frame.within_tile(access) if in_tile else access.address
        return self._frame.memory(access.buffer), self.position(affine, shift, access.buffer, in_tile)

    def position(
        self, affine: Affine, shift: Shift = None, buffer: Buffer | None = None, in_tile: bool = False
    ) -> Expr:
        base = self._base(affine, buffer, in_tile)
        if shift is None or not affine.strides[shift[0]]:
            return base
        return base + self._along(*shift, affine, buffer)

    def _along(self, axis: int, steps: Expr, affine: Affine, buffer: Buffer | None) -> Expr:
        stride = affine.strides[axis]
        if stride == 1:
            return steps
        return steps * (stride if abs(stride) <= SHORT else self._frame.integer(stride, (self, buffer, axis)))

    def _base(self, affine: Affine, buffer: Buffer | None, in_tile: bool) -> Expr:
        # Neighbours share a base, and so a register.
        known = self._bases.setdefault((buffer, affine.strides), [])
        for offset, base in known:
            if abs(affine.offset - offset) <= SHORT:
                return base + (affine.offset - offset) if affine.offset != offset else base
        terms = []
        if affine.offset:
            is_local = buffer is not None and self._frame.memory(buffer).length
            terms.append(literal(affine.offset, INT64) if is_local else self._frame.integer(affine.offset))
        for axis, index in enumerate(self.indices):
            if affine.strides[axis]:
                steps = index - self.bounds[axis][0] if in_tile and axis in self._nest.rows else index
                terms.append(self._along(axis, steps, affine, buffer))
        known.append((affine.offset, sum(terms[1:], terms[0]) if terms else ZERO))
        return known[-1][1]
