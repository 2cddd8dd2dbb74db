"""Chooses which stores are non-temporal (streaming), and so bypass the cache."""

from collections.abc import Sequence
from functools import cached_property

from fusedflow._base.sizes import computed
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.vectorization import Vectorization
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import SHORT, BufferAccess, Nest, Sink
from fusedflow._ir.scalar.expr import Expr

# Streaming to part of a cache line is slow, so a row must be long enough to amortise its two ends.
_MIN_STREAM_BYTES = 2048
# A processor has only a few write-combining buffers.
_MAX_STREAMS = 4


class NontemporalStores:
    """Decides which of a nest's stores are non-temporal.

    Eligibility depends only on structure, and shapes the code. Profitability depends on sizes, and is a parameter.
    Each group in `stored` is one interleaved store, which its first sink represents.
    """

    def __init__(self, args: KernelArgs, nest: Nest, vectors: Vectorization, stored: Sequence[Sequence[Sink]]) -> None:
        self._args, self._nest, self._vectors, self._stored = args, nest, vectors, stored

    @cached_property
    def _eligible(self) -> list[BufferAccess]:
        groups = self._stored if len(self._stored) <= _MAX_STREAMS else ()
        return [group[0].target for group in groups if self._is_eligible(group[0].target, len(group))]

    @cached_property
    def _profitable(self) -> list[BufferAccess]:
        return [target for target in self._eligible if self._is_profitable(target)]

    @cached_property
    def peel_target(self) -> BufferAccess | None:
        """The store that loop peeling could align, if any. The choice does not depend on sizes."""
        return next(filter(self._may_be_unaligned, self._eligible[:1]), None)

    @cached_property
    def peels(self) -> bool:
        """Whether, at these sizes, the first few elements of each row are peeled off."""
        return self.peel_target is not None and self._needs_peeling(self.peel_target)

    def condition(self, target: BufferAccess) -> Expr | None:
        """Returns a parameter that is true if stores to `target` are non-temporal, or None if it is not eligible."""
        if target not in self._eligible:
            return None
        follows_peel = self.peel_target is not None and target.address == self.peel_target.address
        facts = self.peels, follows_peel, self._misalignment(target)
        return self._args.bool_param(target in self._profitable and computed(_ends_up_aligned, *facts))

    def to_alignment(self, index: Expr) -> Expr:
        """Returns the distance from `index` to the next aligned element. A large output starts on a page boundary."""
        return -index & (host.vector_bytes() // min(map(_itemsize, self._eligible)) - 1)

    def _is_eligible(self, target: BufferAccess, members: int) -> bool:
        kernel, nest, vectors = self._args.kernel, self._nest, self._vectors
        is_innermost = vectors.lanes > 1 and vectors.loop_order(nest)[-1] == vectors.axis
        is_adjacent = is_innermost and target.address.strides[vectors.axis] == members
        is_suited = nest.rows and is_adjacent and not vectors.unrolled and _itemsize(target) >= 4
        if not is_suited or target.buffer not in kernel.outputs or target.buffer.is_mutable:
            return False
        return not any(access.buffer is target.buffer for other in kernel.nests for access in other.reads)

    def _is_profitable(self, target: BufferAccess) -> bool:
        kernel, nest, itemsize = self._args.kernel, self._nest, _itemsize(target)
        run = members = target.address.strides[self._vectors.axis]
        for axis in reversed(self._vectors.loop_order(nest)):
            if target.address.strides[axis] == run:
                run *= self._args.tile_extent(nest, axis)
        is_large = _exceeds_cache(kernel) and SHORT * nest.points * members * itemsize > host.cache_bytes()
        partial_lines = self._misalignment(target, host.CACHE_LINE) + run * itemsize % host.CACHE_LINE
        # The end of each row is stored in the usual way, so it is a row that must be long.
        row = members * self._args.tile_extent(nest, self._vectors.axis)
        return is_large and (row * itemsize >= _MIN_STREAM_BYTES or not partial_lines)

    def _misalignment(self, target: BufferAccess, size: int = 0) -> int:
        """Zero if every row is aligned. It is a number, since a test of it would be a guard on symbolic sizes."""
        offset, strides = target.address
        steps = [stride for axis, stride in enumerate(strides) if axis != self._vectors.axis]
        return sum(step * _itemsize(target) % (size or host.vector_bytes()) for step in (offset, *steps))

    def _may_be_unaligned(self, target: BufferAccess) -> bool:
        offset, strides = target.address
        return not self._nest.reduced and strides[self._vectors.axis] == 1 and (len(strides) > 1 or offset != 0)

    def _needs_peeling(self, target: BufferAccess) -> bool:
        is_long = self._args.tile_extent(self._nest, self._vectors.axis) * _itemsize(target) >= _MIN_STREAM_BYTES
        return is_long and target in self._profitable and computed(bool, self._misalignment(target))


def _ends_up_aligned(peels: bool, follows_peel: bool, misalignment: int) -> bool:
    return follows_peel if peels else not misalignment


def _itemsize(access: BufferAccess) -> int:
    return access.buffer.value.spec.dtype.itemsize


def _exceeds_cache(kernel: Kernel) -> bool:
    return sum(buffer.value.spec.nbytes for buffer in (*kernel.inputs, *kernel.outputs)) > 0.9 * host.cache_bytes()
