"""Which stores go round the cache."""

from collections.abc import Sequence

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.vectors import Vectors
from fusedflow._compiler.backends.frame import Frame
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, Access, Nest, Sink
from fusedflow._ir.scalar.expr import Expr

# Streaming to part of a cache line is slow, so the lines at the ends of a run must be few among the rest.
_SHORTEST_STREAM = 2048
# A processor has only a few buffers in which to gather such lines.
_MOST_STREAMS = 4


class Streams:
    """Which of a nest's stores go round the cache."""

    def __init__(self, frame: Frame, nest: Nest, vectors: Vectors, stored: Sequence[Sequence[Sink]]) -> None:
        """The sinks in each group of `stored` lie side by side, and the first stands for them all."""
        self._frame, self._nest, self._vectors = frame, nest, vectors
        groups = stored if len(stored) <= _MOST_STREAMS else ()
        self._able = [group[0].target for group in groups if self._is_able(group[0].target, len(group))]
        self._wanted = [target for target in self._able if self._is_worthwhile(target)]
        #: The store that may be aligned by peeling a few elements from each row. Sizes have no say in the code.
        self.lead = next(filter(self._may_be_unaligned, self._able[:1]), None)
        self.peels = self.lead is not None and self._needs_peeling(self.lead)

    def condition(self, target: Access) -> Expr | None:
        """A parameter that says whether stores to `target` are streamed. None if they never could be."""
        if target not in self._able:
            return None
        is_aligned = target.address == self.lead.address if self.lead and self.peels else self._is_aligned(target)
        return self._frame.flag(target in self._wanted and is_aligned)

    def to_alignment(self, index: Expr) -> Expr:
        """The elements from `index` to the next aligned one. A large result itself starts on a page."""
        return -index & (host.streamed_bytes() // min(map(_itemsize, self._able)) - 1)

    def _is_able(self, target: Access, members: int) -> bool:
        kernel, nest, vectors = self._frame.kernel, self._nest, self._vectors
        is_innermost = vectors.lanes > 1 and vectors.loop_order(nest)[-1] == vectors.axis
        is_adjacent = is_innermost and target.address.strides[vectors.axis] == members
        is_suited = nest.rows and is_adjacent and _itemsize(target) >= 4
        if not is_suited or target.buffer not in kernel.outputs or target.buffer.is_mutable:
            return False
        return not any(access.buffer is target.buffer for other in kernel.nests for access in other.reads)

    def _is_worthwhile(self, target: Access) -> bool:
        kernel, nest, itemsize = self._frame.kernel, self._nest, _itemsize(target)
        run = members = target.address.strides[self._vectors.axis]
        for axis in reversed(self._vectors.loop_order(nest)):
            if target.address.strides[axis] == run:
                run *= self._frame.span(nest, axis)
        is_large = _exceeds_cache(kernel) and SHORT * nest.points * members * itemsize > host.cache_bytes()
        fills_lines = self._is_aligned(target, host.CACHE_LINE) and not run * itemsize % host.CACHE_LINE
        return is_large and (fills_lines or run * itemsize >= _SHORTEST_STREAM)

    def _is_aligned(self, target: Access, size: int = 0) -> bool:
        offset, strides = target.address
        steps = [stride for axis, stride in enumerate(strides) if axis != self._vectors.axis]
        return not any(step * _itemsize(target) % (size or host.streamed_bytes()) for step in (offset, *steps))

    def _may_be_unaligned(self, target: Access) -> bool:
        offset, strides = target.address
        return not self._nest.reduced and strides[self._vectors.axis] == 1 and (len(strides) > 1 or offset != 0)

    def _needs_peeling(self, target: Access) -> bool:
        is_long = self._frame.span(self._nest, self._vectors.axis) * _itemsize(target) >= _SHORTEST_STREAM
        return is_long and target in self._wanted and not self._is_aligned(target)


def _itemsize(access: Access) -> int:
    return access.buffer.value.spec.dtype.itemsize


def _exceeds_cache(kernel: Kernel) -> bool:
    return sum(buffer.value.spec.nbytes for buffer in (*kernel.inputs, *kernel.outputs)) > 1.25 * host.cache_bytes()
