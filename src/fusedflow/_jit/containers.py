"""A function gets copies of its arguments' containers, so the caller would never see what it puts in them."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NoReturn

from fusedflow._base.locations import located
from fusedflow._base.structure import Container, as_container, deeper, leaves_of
from fusedflow._frontend.tracing.tensor import Tensor, Traced
from fusedflow._jit.arguments import value_key
from fusedflow.errors import TraceError


def _within(value: Any, depth: int = 0) -> Iterator[tuple[Any, Container]]:
    if container := as_container(value):
        yield value, container._replace(children=list(container.children))
        for child in container.children:
            yield from _within(child, deeper(depth))


def _refuse(name: str) -> NoReturn:
    way_out = "Return it, or write into the array that is there with [...] = or +="
    raise TraceError(located(f"the function stores a value in {name!r}, where the caller cannot see it. {way_out}"))


class Containers:
    """The arguments' containers, as they are before the call."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._before = [(name, *found) for name, value in arguments.items() for found in _within(value)]

    def check_nothing_is_lost(self, arguments: Iterable[tuple[str, Any]], given: Iterable[Tensor], result: Any) -> None:
        returned = {id(leaf) for leaf in leaves_of(result) if isinstance(leaf, Tensor)}
        known = returned.union(map(id, given))
        for name, value in arguments:
            if any(isinstance(leaf, Traced) and id(leaf) not in known for leaf in leaves_of(value)):
                _refuse(name)
        returned.update(id(value) for value, _ in _within(result))
        for name, value, before in self._before:
            after = as_container(value)
            if (
                after
                and id(value) not in returned
                and (after.key, len(after.children)) == (before.key, len(before.children))
            ):
                for old, new in zip(before.children, after.children, strict=True):
                    is_same = new is old or (not isinstance(new, Tensor) and value_key(new) == value_key(old))
                    if isinstance(old, Tensor | Number) and not is_same and id(new) not in returned:
                        _refuse(name)
