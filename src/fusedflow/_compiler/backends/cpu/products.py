"""Rearranges the loops of matrix products, so that their operands are reused in registers."""

from collections.abc import Container
from dataclasses import replace

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.vectorization import can_block_rows, vectors_for
from fusedflow._compiler.fusion.kernels import Kernel, unrolled, without_rows
from fusedflow._compiler.fusion.nests import SHORT, Nest

# Rows of this length have a strip for each of several threads.
_WIDE_ROW_BYTES = 4096
# A sum of at most this many terms is too short for threads to share.
_SHORT_SUM = 512


def with_products_arranged(kernel: Kernel) -> Kernel:
    return _with_taller_products(_without_partial_results(_with_few_rows_unrolled(kernel)))


def _with_taller_products(kernel: Kernel) -> Kernel:
    """Joins a product's last row axis with the next, such as a batch with its tokens, where other nests keep both."""

    def taller(nest: Nest) -> Nest:
        while nest.is_product and nest.rows and len(nest.extents) > max(3, (axis := nest.rows[-1]) + 1):
            if axis + 1 in nest.rows or kernel.halo(nest, axis) or not nest.can_coalesce(axis):
                break
            trips = nest.trips_per_row * nest.extents[axis + 1]
            nest = replace(nest.coalesced(axis), rows=nest.rows, trips_per_row=trips)
        return nest

    return replace(kernel, body=tuple(map(taller, kernel.body)))


def _untiled(kernel: Kernel, dropped: Container[int]) -> Kernel:
    rows = tuple(length for row, length in enumerate(kernel.rows) if row not in dropped)
    return replace(kernel, rows=rows, body=tuple(without_rows(kernel.body, dropped)))


def _with_few_rows_unrolled(kernel: Kernel) -> Kernel:
    """If one factor of `a @ b.T` has few rows, each load of the other then serves all of them."""
    for place, nest in enumerate(kernel.body):
        if not nest.is_product or nest.reduced != (2,) or len(nest.extents) > 3 or kernel.tile:
            continue
        short = int(nest.extents[1] < nest.extents[0])
        most = min(SHORT, host.vector_registers() // 2 // len(nest.sinks))
        if nest.extents[short] <= most and 1 - short in nest.rows and vectors_for(nest).dots_rows(nest):
            kernel = _untiled(kernel, [row for row, axis in enumerate(nest.rows) if axis == short])
            order = 1 - short, 2, short
            new = unrolled(kernel.body[place].reordered(order, tuple(nest.extents[axis] for axis in order)), 2)
            kernel = replace(kernel, body=(*kernel.body[:place], new, *kernel.body[place + 1 :]))
    return kernel


def _without_partial_results(kernel: Kernel) -> Kernel:
    """Tiles take whole sums if those are short, or if they are the columns of a wide table, as in `x @ table`."""
    if len(kernel.body) != 1 or len((nest := kernel.body[0]).reduced) != 1 or nest.reduced[0] not in nest.rows:
        return kernel
    whole, terms = _untiled(kernel, [nest.rows.index(nest.reduced[0])]), nest.extents[nest.reduced[0]]
    if nest.is_product and len(nest.rows) > 2:
        return whole if terms <= _SHORT_SUM else kernel
    is_wide = nest.extents[-1] >= max(terms, _WIDE_ROW_BYTES // nest.widest_item)
    return whole if is_wide and can_block_rows(whole.body[0], vectors_for(whole.body[0])) else kernel
