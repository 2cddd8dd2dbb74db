"""Arrays whose lengths are known only at run time, such as `a[i, :j]`. Work on them costs what it touches.

The graph has no such arrays. A ragged array is a rule for one element, and what consumes it is a loop over scalars.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import user_location
from fusedflow._base.sizes import as_int
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.values import StandIn, unsupported
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.control.imperative import for_each
from fusedflow._frontend.numpy.indexing import to_store
from fusedflow._frontend.ops.indexing import EXTENT, GATHER, UPDATE
from fusedflow._frontend.tracing.bounds import Integer, are_equal, form_of, interval, is_at_most, open_trace
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.cells import Cell, Contiguity
from fusedflow._frontend.tracing.tensor import Patch, Tensor, apply, as_tensor, exact_snapshot, snapshot, write_patch
from fusedflow._frontend.tracing.trace import attributed_to
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array, DType, Shape, Spec

Position = Sequence[Any]

_LEAST_UNCOPIED, _MOST_WASTE = 1 << 18, 16


class LengthError(ValueError):
    """Lengths that were taken to be equal are not. If one of them is 1, NumPy would have stretched it."""


def _stretches() -> bool:
    return open_trace().root.stretches_lengths


def _broadcast_position(at: Any, length: Integer) -> Any:
    if isinstance(length, int):
        return 0 if length == 1 else at
    return at * (as_tensor(length) != 1) if _stretches() else at


class Index(NamedTuple):
    """A position along one axis of a base: `start`, plus `step` times the position along an axis of a view."""

    start: Any
    step: int = 0
    #: That axis, counted back from the end so that broadcasting leaves it the same.
    axis: int = 0

    def at(self, position: Position) -> Any:
        if not self.step:
            return as_tensor(self.start)
        moved = position[self.axis] if self.step == 1 else position[self.axis] * self.step
        return as_tensor(moved if isinstance(self.start, int) and not self.start else self.start + moved)

    def is_like(self, other: Index) -> bool:
        return self[1:] == other[1:] and are_equal(self.start, other.start)


class Read(NamedTuple):
    """A use of an array's elements. Without `indices`, it may be of any of them."""

    base: Tensor
    indices: Sequence[Index] | None


class Ragged(StandIn):
    """Either a view of the tensor `base`, or a value that is computed where it is used."""

    __slots__ = (
        "__weakref__",
        "_element",
        "_home",
        "base",
        "capacity",
        "dtype",
        "indices",
        "is_view",
        "lengths",
        "prefix_of",
        "reads",
        "shadow",
    )

    def __init__(self, lengths: Sequence[Integer], capacity: Shape, dtype: DType) -> None:
        self.lengths, self.dtype = tuple(lengths), dtype
        #: The most that each length can be.
        self.capacity = capacity
        self.base: Tensor | None = None
        self.indices: Sequence[Index] = ()
        self.reads: Sequence[Read] = ()
        #: If it is only a copy of the start of an array: that array.
        self.prefix_of: Tensor | None = None
        #: If false, its base is its own.
        self.is_view = False
        #: Gives a small array that is laid out as NumPy would have this one, or None for C order.
        self.shadow: Callable[[], Array | None] = lambda: None
        self._element: Callable[[Position], Any]
        self._home = open_trace(), open_trace().predicate, open_trace().location or user_location()

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    @property
    def is_from_branch(self) -> bool:
        return self._home[1] is not None

    def attach(self, base: Tensor, indices: Sequence[Index]) -> Ragged:
        self.base, self.indices, self.reads = base, indices, [Read(base, indices)]
        self._element = lambda position: apply(GATHER, base, *(index.at(position) for index in indices))
        return self

    def reader(self) -> Callable[[Position], Any]:
        """A function from a position to the element there. The position may be in a shape that this broadcasts to."""
        element, lengths = self._element, self.lengths
        return lambda at: element(list(map(_broadcast_position, at[len(at) - len(lengths) :], lengths)))

    def padded(self, capacity: Shape) -> Tensor:
        """Its elements at the start of an array of that shape."""
        if self.base is not None and not self.is_view and self.base.shape == capacity:
            return snapshot(apply(EXTENT, self.base, *map(as_tensor, capacity)))
        target = owning(snapshot(unset(Spec(capacity, self.dtype))), self.lengths)
        _copy(target, self.reader())
        return target.materialize()

    def materialize(self) -> Tensor:
        """Gives it memory, if it has none. Returns its base."""
        if self.base is None:
            trace, predicate, location = self._home
            with under(predicate if trace is open_trace() else open_trace().predicate), attributed_to(location, ""):
                base = snapshot(apply(EXTENT, self.padded(self.capacity), *map(as_tensor, self.lengths)))
            trace.deferred.pop(id(self), None)
            base._layout = Contiguity.DENSE
            self.attach(base, _whole(self.ndim))
        assert self.base is not None
        return self.base

    def permuted(self, axes: Sequence[int]) -> Ragged:
        """A copy with its axes in that order."""
        lengths, capacity = zip(*((self.lengths[axis], self.capacity[axis]) for axis in axes), strict=True)
        read, places = self.reader(), np.argsort(axes)
        return computed(lengths, capacity, lambda at: read([at[place] for place in places]), self.dtype, self.reads)

    def before_write(self, cell: Cell | None) -> None:
        """Computes it now if it reads that cell. With None, it does so in any case."""
        if cell is None or any(read.base._cell is cell for read in self.reads):
            self.materialize()


def _whole(ndim: int) -> list[Index]:
    return [Index(0, 1, axis - ndim) for axis in range(ndim)]


def owning(base: Tensor, lengths: Sequence[Integer]) -> Ragged:
    """The start of an array that nothing else uses."""
    return Ragged(lengths, base.shape, base.dtype).attach(base, _whole(base.ndim))


def as_ragged(array: Ragged | Tensor) -> Ragged:
    if isinstance(array, Ragged):
        return array
    whole = owning(array, array.shape)
    whole.is_view = True
    return whole


def computed(
    lengths: Sequence[Integer], capacity: Shape, element: Callable[[Position], Any], dtype: DType, reads: Iterable[Read]
) -> Ragged:
    """An array that is computed where it is used, or just before something that it reads is written to."""
    array = Ragged(lengths, capacity, dtype)
    array._element, array.reads = element, list(reads)
    open_trace().deferred[id(array)] = array
    return array


def settled(array: Ragged) -> Ragged | Tensor:
    """A computed array as an ordinary one, if its lengths have turned out to be fixed."""
    if any(not isinstance(length, int) for length in array.lengths):
        return array
    array.capacity = tuple(map(as_int, array.lengths))
    array.before_write(None)
    return array.materialize()


def store(base: Tensor, position: Position, item: Any, op: Op = UPDATE) -> None:
    """Writes one element, with no check of its position, and with no word to the arrays that are deferred."""
    write_patch(base, Patch(to_store(item, base, op), op, (), tuple(map(as_tensor, position))), is_announced=True)


def _copy(target: Ragged, element: Callable[[Position], Any]) -> None:
    base = target.materialize()

    for_each(target.lengths, lambda at: store(base, [index.at(at) for index in target.indices], element(at)))


def _is_harmless(read: Read, target: Ragged) -> bool:
    """Whether filling `target` in any order leaves what is read as it was, but for the element being written."""
    if target.base is None or read.base._cell is not target.base._cell:
        return True
    if read.base is not target.base or read.indices is None or _stretches():
        return False
    pairs = list(zip(read.indices, target.indices, strict=True))
    if any(
        not a.step and not b.step and (is_at_most(a.start, b.start, 1) or is_at_most(b.start, a.start, 1))
        for a, b in pairs
    ):
        return True
    aligned = {a.axis for a, b in pairs if a.step and a.is_like(b)}
    return all(
        axis - target.ndim in aligned or (isinstance(length, int) and length == 1)
        for axis, length in enumerate(target.lengths)
    )


def assign(target: Ragged, value: Ragged | Tensor) -> None:
    """`target[...] = value`."""
    base, source = target.materialize(), as_ragged(value) if type(value) is Ragged or value.ndim else None
    if source is None:
        scalar = exact_snapshot(value)  # type: ignore[arg-type]
        open_trace().before_write(base._cell)
        return _copy(target, lambda _: scalar)
    if source.ndim > target.ndim:
        unsupported("it assigns an array to a slice that has fewer axes")
    lengths = broadcast_lengths([target, source], is_into_first=True)[0]
    is_itself = source.base is base and all(a.is_like(b) for a, b in zip(source.indices, target.indices, strict=True))
    if (
        is_itself and source.ndim == target.ndim and not _stretches()
    ):  # `x[i:j] += y` ends by assigning a view to itself.
        return None
    if not all(_is_harmless(read, target) for read in source.reads):
        source = owning(source.padded(source.capacity), source.lengths)
    element = source.reader()
    open_trace().before_write(base._cell)
    return _copy(Ragged(lengths, target.capacity, target.dtype).attach(base, target.indices), element)


def broadcast_lengths(arrays: Sequence[Ragged], is_into_first: bool = False) -> tuple[list[Integer], Shape]:
    """The lengths and the capacity of an elementwise result. Lengths that may differ are checked to be equal."""
    lengths, capacity = list[Integer](), list[int]()
    for axis in range(-max(array.ndim for array in arrays), 0):
        found = [(a.lengths[axis], a.capacity[axis]) for a in arrays if a.ndim >= -axis]
        long = [
            pair
            for at, pair in enumerate(found)
            if not isinstance(pair[0], int) or pair[0] != 1 or (is_into_first and not at)
        ] or found
        length = next((length for length, _ in long if isinstance(length, int)), long[0][0])
        others = [other for other, _ in long if not are_equal(length, other)]
        for other in others if _stretches() and not isinstance(length, int) and not is_into_first else ():
            length = as_tensor(np.where(as_tensor(length) == 1, other, length)[()])
        for other in others:
            is_equal, message = as_tensor(length) == other, "operands could not be broadcast together"
            if _stretches():
                always_check(is_equal | (as_tensor(other) == 1), ValueError, message)
            else:
                always_check(is_equal, LengthError, message)
        lengths.append(length)
        capacity.append(length if isinstance(length, int) else (max if _stretches() else min)(size for _, size in long))
    return lengths, tuple(capacity)


def check_equal(first: Iterable[Integer], second: Iterable[Integer]) -> None:
    for a, b in zip(first, second, strict=True):
        if not are_equal(a, b):
            always_check(as_tensor(a) == b, ValueError, "the lengths of the operands differ")


def fixed_if_known(length: Integer) -> Integer:
    low, high = interval(length) if form_of(length).terms else [form_of(length).offset] * 2
    return low if low == high else length


def trimmed(base: Array, *lengths: Any) -> Array:
    """An array of its own with the start of `base`. A large one is not copied, unless it would leave much unused."""
    start = base[tuple(map(slice, lengths))]
    is_kept = start.nbytes >= max(_LEAST_UNCOPIED, base.nbytes // _MOST_WASTE) and start.flags.c_contiguous
    return start if is_kept else start.copy()


def real_view(base: Array, starts: Sequence[Any], moves: Sequence[tuple[int, int]], lengths: Sequence[Any]) -> Array:
    """The NumPy view that a ragged one stands for. `moves` has the step and the axis of each index."""
    parts: list[Any] = []
    for start, (step, axis), size in zip(map(int, starts), moves, base.shape, strict=True):
        if not step and not 0 <= start < size:  # It is from a branch that was not taken, so nothing will use it.
            return np.zeros([length if isinstance(length, int) else 0 for length in lengths], base.dtype)
        stop = start + step * int(lengths[axis]) if step else 0
        parts.append(
            start if not step else slice(0) if stop == start else slice(start, stop if stop >= 0 else None, step)
        )
    axes = [axis for step, axis in moves if step]
    view = base[(*parts, ...)].transpose(np.argsort(axes))
    if len(axes) == len(lengths):
        return view
    view = np.expand_dims(view, [axis for axis in range(-len(lengths), 0) if axis not in axes])
    return view[tuple(map(slice, lengths))]  # A slice may have emptied a new axis.
