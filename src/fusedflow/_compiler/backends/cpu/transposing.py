"""The loops of a nest that only transposes a tile. They move a block of several rows and columns at a time."""

from fusedflow._compiler.backends.addresses import Addresses, TileBounds
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.nests import Nest
from fusedflow._ir.scalar.arithmetic import at_most
from fusedflow._ir.scalar.expr import select
from fusedflow._ir.spec import DType
from fusedflow._ir.statements import Block, For, Let, Prefetch, Store, Transpose

# Shuffles are quick only within this many bytes.
_SHUFFLED_BYTES = 16


def block_width(dtype: DType) -> int:
    """The columns in a block, or 0 if this dtype has none. It has a register's worth of rows."""
    return _SHUFFLED_BYTES // dtype.itemsize if dtype.kind != "c" and dtype.itemsize in (4, 8) else 0


def transposing_loops(args: KernelArgs, nest: Nest, tile_bounds: TileBounds) -> Block:
    """The nest's last two axes are the rows and the columns of a table. Its other access is to the tile's scratch."""
    (sink,), (source,), dtype = nest.sinks, nest.reads, nest.terms[0].dtype
    is_inward, is_tiled = args.is_tile_local(sink.target.buffer), len(nest.extents) - 1 in nest.rows
    table, scratch = (source, sink.target) if is_inward else (sink.target, source)
    single = Addresses(args, nest, tile_bounds)
    (*outer, row, column), (*_, (top, bottom), (left, right)) = single.indices, single.bounds

    # Blocks side by side share their addresses. The last of them step back over those before.
    width, height = block_width(dtype), host.vector_bytes() // dtype.itemsize
    span = host.CACHE_LINE // dtype.itemsize if is_tiled else width * (2 if nest.extents[-1] >= 2 * width else 1)
    first_column = at_most(column, right - span)
    blocks = Addresses(args, nest, tile_bounds, [*outer, row, first_column])
    (in_table, row_start), (in_scratch, column_start) = blocks.locate(table), blocks.locate(scratch)
    down, across = blocks.step(table, len(outer)), blocks.step(scratch, len(outer) + 1)
    rows = [row_start + down * at for at in range(height)]
    moves: Block = [
        Transpose(
            in_table,
            [start + skipped for start in rows],
            in_scratch,
            [column_start + across * (skipped + at) for at in range(width)],
            is_inward,
        )
        for skipped in range(0, span, width)
    ]
    whole = select(right - left < span, top, bottom - ((bottom - top) & (height - 1)))
    if is_tiled:  # The rows are far apart, so no hardware prefetcher follows them, and they evict each other.
        moves += [Prefetch(in_table, start + down * (2 * height)) for start in rows]
        loop = For(row, top, whole, [For(column, left, right, moves, span)], height)
    else:
        loop = For(column, left, right, [Let(first_column), For(row, top, whole, moves, height)], span)
    memory, index = single.locate(source)
    element = Store(*single.locate(sink.target), memory[index])
    body: Block = [loop, For(row, whole, bottom, [For(column, left, right, [element])])]
    for index, bounds in reversed(list(zip(outer, single.bounds, strict=False))):
        body = [For(index, *bounds, body)]
    return body
