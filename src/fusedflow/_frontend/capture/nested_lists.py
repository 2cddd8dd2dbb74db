"""A list that is an item of a list in rows, as in a nested comprehension. It is packed into one array for each leaf."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

from fusedflow._frontend.capture.kinds import Kind, Record
from fusedflow._frontend.capture.values import Items, unsupported
from fusedflow._frontend.tracing.tensor import Tensor


class Packed(tuple[Tensor, ...]):
    """The arrays that hold a list's items. The class tells how many it has, and of what kind."""

    __slots__ = ()
    _fields = ()
    kind: ClassVar[Kind]
    length: ClassVar[int]


@functools.lru_cache(maxsize=256)
def packed_class(kind: Kind, length: int) -> type[Packed]:
    return type("Packed", (Packed,), {"__slots__": (), "kind": kind, "length": length})


def is_packed(kind: Kind) -> bool:
    return isinstance(kind, Record) and issubclass(kind.cls, Packed)


def innermost(kind: Any) -> Kind:
    return innermost(kind.cls.kind) if is_packed(kind) else kind


def refuse() -> NoReturn:
    unsupported("it uses a list that it has put in one that changes with the data")


class Spent(Items):
    """Stands for the items of a list that has been packed. A change to it would not reach its copy."""

    def arrays(self) -> Sequence[Tensor]:
        refuse()

    def unpacker(self) -> Callable[..., list[Any]]:
        refuse()
