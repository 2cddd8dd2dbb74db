"""The division of a kernel's row axes into tiles. On a GPU, a tile is one row."""

from dataclasses import dataclass

from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.spec import Shape


@dataclass(frozen=True)
class Tiles:
    #: The length of a tile along each row axis, and the number of tiles along that axis.
    tile: Shape
    counts: Shape
    #: The number of chunks into which the tiles are grouped. Each chunk has its own partial results.
    chunks: int


def reduces_across_tiles(nest: Nest) -> bool:
    """Returns whether the nest reduces over a row axis, and so needs partial results for each chunk."""
    return any(axis in nest.reduced for axis in nest.rows)
