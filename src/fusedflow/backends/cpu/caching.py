"""Working with the cache: which stores go round it, and which loads are announced to it."""

from fusedflow.backends.cpu import host
from fusedflow.backends.cpu.vectors import Vectors
from fusedflow.backends.frame import Frame
from fusedflow.fusion.kernels import Kernel
from fusedflow.fusion.nests import SHORT, Access, Nest
from fusedflow.scalar.expr import Expr

# Streaming to part of a cache line is slow, so the lines at the ends of a run must be few among the rest.
_SHORTEST_STREAM = 2048
# A processor has only a few buffers in which to gather such lines.
_MOST_STREAMS = 4


def streams(frame: Frame, nest: Nest, vectors: Vectors, target: Access) -> Expr | None:
    """A parameter that says whether stores to `target` should go round the cache. None if they never could."""
    kernel, strides, itemsize = frame.kernel, target.address.strides, target.buffer.value.spec.dtype.itemsize
    order = vectors.loop_order(nest)
    is_adjacent = vectors.lanes > 1 and order[-1] == vectors.axis and strides[vectors.axis] == 1
    is_suited = nest.rows and is_adjacent and itemsize >= 4 and len(nest.sinks) <= _MOST_STREAMS
    if not is_suited or target.buffer not in kernel.outputs or target.buffer.is_mutable:
        return None
    if any(access.buffer is target.buffer for other in kernel.nests for access in other.reads):
        return None
    run = 1
    for axis in reversed(order):
        if strides[axis] == run:
            run *= frame.span(nest, axis)
    traffic = sum(buffer.value.spec.nbytes for buffer in (*kernel.inputs, *kernel.outputs))
    is_large = traffic > 1.25 * host.cache_bytes() and SHORT * nest.points * itemsize > host.cache_bytes()
    return frame.flag(is_large and run * itemsize >= _SHORTEST_STREAM)


def prefetched(kernel: Kernel, vectors: dict[Nest, Vectors]) -> dict[Nest, list[Access]]:
    """Memory would stand idle during the later passes over a tile, so the costliest fetches the next tile."""
    found: dict[Nest, list[Access]] = {nest: [] for nest in kernel.body}
    waiting = set(kernel.inputs if len(kernel.body) > 1 and kernel.rows else ())
    for nest in sorted(kernel.body, key=lambda nest: -nest.cost):
        for access in nest.usual_reads if vectors[nest].lanes > 1 else ():
            strides = access.address.strides
            if access.buffer in waiting and all(strides) and strides[vectors[nest].axis] == 1:
                waiting.remove(access.buffer)
                found[nest].append(access)
    return found


def to_next_tile(frame: Frame, nest: Nest, access: Access) -> Expr:
    """How far an address moves from one tile to the next."""
    rows = zip(nest.rows, frame.tiles.tile, frame.tiles.counts, strict=True)
    return frame.integer([0, *(access.address.strides[axis] * length for axis, length, count in rows if count > 1)][-1])
