"""A kernel's rows, cut into tiles."""

from dataclasses import dataclass

from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.spec import Shape


@dataclass(frozen=True)
class Tiles:
    #: A tile's length along each row axis, and how many tiles there are along it.
    tile: Shape
    counts: Shape
    #: Tiles are dealt out in this many chunks, each of which has its own partial results.
    chunks: int


def accumulates(nest: Nest) -> bool:
    return any(axis in nest.reduced for axis in nest.rows)
