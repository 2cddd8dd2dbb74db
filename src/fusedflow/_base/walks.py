"""An iterative DAG traversal, shared by graphs and scalar expressions."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]], known: Container[object] = ()) -> Iterator[T]:
    """Yields everything reachable from `roots` once, children first. It does not visit items in `known`."""
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen and item not in known:
                seen.add(item)
                if inner := children(item):
                    path.append(item)
                    pending.append(iter(inner))
                    break
                yield item
        else:
            pending.pop()
            if path:
                yield path.pop()
