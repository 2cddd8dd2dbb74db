"""Ranges whose bounds may be symbolic sizes. Python's `range` and `len` would pin those."""

import operator
from collections.abc import Iterator
from typing import Any

from fusedflow._base.sizes import Size, example, pinned


def span(start: int, stop: int, step: int = 1) -> range:
    if Size in map(type, (start, stop, step)):
        return _Span(start, stop, pinned(step))  # type: ignore[return-value]
    return range(start, stop, step)


def length(part: range) -> int:
    return len(part) if type(part) is range else max(-((part.start - part.stop) // part.step), 0)


def selected(size: int, index: Any) -> Any:
    """The positions that a slice picks from an axis, or the position that an int in range stands for."""
    if type(index) is not slice:
        index = index if type(index) is Size else operator.index(index)
        if not -size <= index < size:
            raise IndexError
        return index + size * (index < 0)
    if Size not in map(type, (size, index.start, index.stop)):
        return range(size)[index]
    step = 1 if index.step is None else operator.index(index.step)
    first, last = (0, size) if step > 0 else (size - 1, -1)

    def clamped(bound: Any, default: int) -> Any:
        if bound is None:
            return default
        bound = bound if type(bound) is Size else operator.index(bound)
        return max(bound + size, min(first, last)) if bound < 0 else min(bound, max(first, last))

    return span(clamped(index.start, first), clamped(index.stop, last), step)


class _Span:
    __slots__ = ("start", "step", "stop")
    stands_for = range

    def __init__(self, start: int, stop: int, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return range

    def __len__(self) -> int:
        return int(length(self))  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return length(self) > 0  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        return (self.start + place * self.step for place in range(len(self)))

    def __getitem__(self, place: int) -> int:
        return self.start + selected(length(self), place) * self.step  # type: ignore[arg-type, no-any-return]

    def index(self, position: int) -> int:
        return (position - self.start) // self.step

    def __contains__(self, position: int) -> bool:
        return not (position - self.start) % self.step and 0 <= self.index(position) < length(self)  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, range) or (count := length(other)) != length(self):  # type: ignore[arg-type]
            return False
        return not count or (self.start == other.start and (count == 1 or self.step == other.step))

    def __hash__(self) -> int:
        return hash(range(example(self.start), example(self.stop), self.step))

    def __repr__(self) -> str:
        return repr(range(self.start, self.stop, self.step))
