"""Finds the axes along which two sets of nests can be tiled together: the *row axes* of a kernel.

Row `i` of a nest may need only row `i` of the nests before it. A stencil needs a few more rows, and so its operand is
longer than it is, by a *halo*. Then the nest that computes the operand *overlaps*: each tile computes the halo again.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusedflow._compiler.fusion.affine import Affine, owns_digit
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest, NotFused
from fusedflow._ir.spec import Shape

#: A tile is this many times as long as its halo, which bounds the work that is repeated.
TILE_PER_HALO = 8
# A row axis has room for this many such tiles, so that threads can share them.
_LEAST_TILES = 4

#: Nests in order, each with its own axis for each row axis.
Body = Mapping[Nest, Shape]


def row_extents(body: Body) -> list[list[int]]:
    """For each row axis, its extent in each nest."""
    return [list(row) for row in zip(*([nest.extents[a] for a in axes] for nest, axes in body.items()), strict=True)]


def with_rows_coalesced(nests: Sequence[Nest], row: int) -> list[Nest] | None:
    """Makes one row axis of that one and the next, if every nest allows it."""
    is_even = len({nest.extents[nest.rows[row + 1]] for nest in nests}) == 1
    if is_even and all(n.rows[row] + 1 == n.rows[row + 1] and n.can_coalesce(n.rows[row]) for n in nests):
        return [nest.coalesced(nest.rows[row]) for nest in nests]
    return None


def flattened_like(body: Body, other: Body) -> Body:
    """Joins the first row axes of `body`, if `other` has them as one. That is how rows match across a reshape."""
    lengths, wanted = ([min(row) for row in row_extents(each)] for each in (body, other))
    products = list(itertools.accumulate(lengths, operator.mul))
    if not wanted or wanted[0] not in products[1:]:
        return body
    nests: list[Nest] | None = [replace(nest, rows=axes) for nest, axes in body.items()]
    for _ in range(products.index(wanted[0])):
        nests = nests and with_rows_coalesced(nests, 0)
    return {replace(nest, rows=()): nest.rows for nest in nests} if nests else body


def split_like(body: Body, other: Body) -> Body:
    """Splits the first row axis of `body`, if `other` has only its outer part as a row axis."""
    lengths, wanted = (set(row_extents(each)[0]) if row_extents(each) else {0} for each in (body, other))
    if len(lengths) > 1 or len(wanted) > 1 or not 0 < (parts := min(wanted)) < (length := min(lengths)):
        return body
    # A length that only happens to divide the other is of no use, and testing that would be a guard on symbolic sizes.
    spans = {(buffer, step * length) for buffer, step in _walks(body, 0)}
    matches_outer = not spans.isdisjoint((buffer, step * parts) for buffer, step in _walks(other, 0))
    matches_inner = any(length == parts * min(row) for row in row_extents(other)[1:])
    if not (matches_outer or matches_inner) or length % parts:
        return body
    return {
        nest.split(axes[0], parts): (axes[0], *(axis + (axis >= axes[0]) for axis in axes))
        for nest, axes in body.items()
    }


def _walks(body: Body, row: int) -> set[tuple[Buffer, int]]:
    """The buffers that a row axis steps through, each with its stride."""
    steps = ((a.buffer, a.address.strides[axes[row]]) for nest, axes in body.items() for a in nest.accesses)
    return {(buffer, step) for buffer, step in steps if step}


def overlapping(body: Body) -> set[Nest]:
    """The nests whose results are read beyond the tile that they belong to."""
    found: set[Nest] = set()
    readers: dict[Buffer, list[Nest]] = defaultdict(list)
    lengths = {nest: [nest.extents[axis] for axis in axes] for nest, axes in body.items()}
    for nest in reversed(list(body)):
        later = [reader for sink in nest.sinks for reader in readers[sink.target.buffer]]
        if any(reader in found or lengths[reader] != lengths[nest] for reader in later):
            found.add(nest)
        for buffer in {access.buffer for access in nest.reads}:
            readers[buffer].append(nest)
    return found


def is_safe_to_overlap(body: Body) -> bool:
    """A row that is computed twice must touch no array that is being updated, nor one that others help to fill."""
    updated = {sink.target.buffer for nest in body for sink in nest.sinks if sink.target.buffer.is_mutable}
    return all(
        _fills(nest, nest.sinks[0].target) and updated.isdisjoint(access.buffer for access in nest.reads)
        for nest in overlapping(body)
    )


class _Dependence(NamedTuple):
    """Two accesses to one buffer, of which at least one writes."""

    first: Nest
    earlier: BufferAccess
    second: Nest
    later: BufferAccess

    def stays_in_tile(self, mine: int, theirs: int) -> bool:
        slack = self.first.extents[mine] - self.second.extents[theirs]
        return (
            (not slack or (slack > 0 and _fills(self.first, self.earlier)))
            and self.earlier.address.strides[mine] == self.later.address.strides[theirs]
            and _stays_in_rows(self.first, self.earlier, mine, 0)
            and _stays_in_rows(self.second, self.later, theirs, slack)
        )


def _fills(nest: Nest, target: BufferAccess) -> bool:
    """Whether the nest is the only one to write the buffer."""
    written = nest.points
    for axis in nest.reduced:
        written //= nest.extents[axis]
    return not target.buffer.is_mutable and written == target.buffer.value.spec.size


def _stays_in_rows(nest: Nest, access: BufferAccess, axis: int, slack: int) -> bool:
    (offset, strides), extents = access.address, nest.extents
    if not access.is_indirect:
        return owns_digit(access.address, extents, axis, slack)
    # A computed distance is right for a tile's scratch only if its rows are outermost there.
    if access.reach is None or strides[axis] * (extents[axis] + slack) < access.buffer.value.spec.size:
        return False
    least, most = access.reach
    return owns_digit(Affine(offset + least, (*strides, 1)), (*extents, most - least + 1), axis, slack)


def _dependences(first: Body, second: Body) -> list[_Dependence]:
    written: dict[Buffer, list[tuple[Nest, BufferAccess]]] = defaultdict(list)
    for nest in first:
        for sink in nest.sinks:
            written[sink.target.buffer].append((nest, sink.target))
    found = [
        _Dependence(*writer, nest, a) for nest in second for a in nest.bounded_reads for writer in written[a.buffer]
    ]
    # Anti-dependences count too: a row may overwrite only what the same row of the first group has used.
    for nest in second:
        for target in (sink.target for sink in nest.sinks if sink.target.buffer.is_mutable):
            found += [_Dependence(n, a, nest, target) for n in first for a in n.accesses if a.buffer is target.buffer]
    return found


def shared_rows(first: Body, second: Body, with_halos: bool) -> list[tuple[int, int]] | NotFused:
    """Returns the pairs of row axes, one from each body, that can be tiled together."""
    dependences, ours, others = _dependences(first, second), row_extents(first), row_extents(second)

    def are_alike(mine: int, theirs: int) -> bool:
        least, most = min(*ours[mine], *others[theirs]), max(*ours[mine], *others[theirs])
        return least == most or (with_halos and (most - least) * TILE_PER_HALO * _LEAST_TILES <= most)

    def go_together(mine: int, theirs: int) -> bool:
        if not dependences:
            return not _walks(first, mine).isdisjoint(_walks(second, theirs))
        return all(each.stays_in_tile(first[each.first][mine], second[each.second][theirs]) for each in dependences)

    pairs: dict[int, int] = {}
    for mine, theirs in itertools.product(range(len(ours)), range(len(others))):
        if mine not in pairs and theirs not in pairs.values() and are_alike(mine, theirs) and go_together(mine, theirs):
            pairs[mine] = theirs
    if pairs:
        return list(pairs.items())
    if not dependences and ours and list(map(set, ours)) == list(map(set, others)):
        return [(row, row) for row in range(len(ours))]
    if any(each.first.reduced for each in dependences):
        return NotFused("the next step needs a reduction that is complete only after the last row")
    return NotFused("the next step reads other rows of its result")
