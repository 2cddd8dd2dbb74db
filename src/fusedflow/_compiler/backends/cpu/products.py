"""Rearranges the loops of matrix products, so that their operands are reused in registers."""

from collections.abc import Container
from dataclasses import replace

from fusedflow._compiler.backends.cpu.vectorization import can_block_rows, vectors_for
from fusedflow._compiler.fusion.kernels import Kernel, unrolled, without_rows
from fusedflow._compiler.fusion.nests import SHORT, Nest

# Rows of this length have a strip for each of several threads.
_WIDE_ROW_BYTES = 4096


def with_products_arranged(kernel: Kernel) -> Kernel:
    return _in_column_strips(_with_few_rows_unrolled(_with_taller_products(kernel)))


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
        if nest.extents[short] <= SHORT and 1 - short in nest.rows and vectors_for(nest).dots_rows(nest):
            kernel = _untiled(kernel, [row for row, axis in enumerate(nest.rows) if axis == short])
            order = 1 - short, 2, short
            new = unrolled(kernel.body[place].reordered(order, tuple(nest.extents[axis] for axis in order)), 2)
            kernel = replace(kernel, body=(*kernel.body[:place], new, *kernel.body[place + 1 :]))
    return kernel


def _in_column_strips(kernel: Kernel) -> Kernel:
    """In `x @ table`, threads that each take whole columns need no partial results."""
    if len(kernel.body) != 1 or (nest := kernel.body[0]).rows != (0, 1) or nest.reduced != (0,):
        return kernel
    strips = _untiled(kernel, [0])
    is_wide = nest.extents[1] >= max(nest.extents[0], _WIDE_ROW_BYTES // nest.widest_item)
    return strips if is_wide and can_block_rows(strips.body[0], vectors_for(strips.body[0])) else kernel
