"""Library functions such as `sum`, `min` and `any`, as loops. Capture interprets these, so the loops become native.

They name no globals. `visit(items, step)` calls `step` on each item, until that returns true.
"""

from collections.abc import Callable, Iterable
from typing import Any

Step = Callable[[Any], Any]
Visit = Callable[[Iterable[Any], Step], None]


def visit_each(items: Iterable[Any], step: Step) -> None:
    for item in items:
        if step(item):
            break


def fold(visit: Visit, items: Iterable[Any], combine: Callable[[Any, Any], Any], total: Any) -> Any:
    def step(item: Any) -> None:
        nonlocal total
        total = combine(total, item)

    visit(items, step)
    return total


def best(visit: Visit, items: Iterable[Any], better: Callable[[Any, Any], Any], if_empty: Callable[[], Any]) -> Any:
    held = None

    def step(item: Any) -> None:
        nonlocal held
        held = item if held is None else better(held, item)

    visit(items, step)
    return if_empty() if held is None else held


def search(visit: Visit, items: Iterable[Any], truth: bool) -> bool:
    """`any` if `truth` is true, and otherwise `all`."""
    result = not truth

    def step(item: Any) -> bool:
        nonlocal result
        if (not item) != truth:
            result = truth
            return True
        return False

    visit(items, step)
    return result


def sliced(items: list[Any], start: int, step: int, count: int) -> list[Any]:
    return [items[start + step * taken] for taken in range(count)]


def joined(first: list[Any], second: list[Any]) -> list[Any]:
    return [*first, *second]


def reverse(items: list[Any]) -> None:
    for place in range(len(items) // 2):
        items[place], items[-1 - place] = items[-1 - place], items[place]


def polar_normals(values: Any, uniform: Any, factor: Callable[[Any], Any], has_spare: Any, spare: Any) -> None:
    """Fills a vector by Marsaglia's polar method, which makes two numbers at a time, as `RandomState` does."""
    for place in range(len(values)):
        if has_spare[0]:
            values[place], spare[0], has_spare[0] = spare[0], 0.0, 0
            continue
        while True:
            x, y = 2.0 * uniform(2) - 1.0
            if 0.0 < (square := x * x + y * y) < 1.0:
                break
        values[place], spare[0], has_spare[0] = factor(square) * y, factor(square) * x, 1


def either_way(function: Any, test: Any, *args: Any) -> Any:
    return function(True, *args) if test else function(False, *args)


def power_by_squaring(fixed_power: Callable[[Any, int], Any], matrix: Any, count: int) -> Any:
    if count < 0:
        matrix, count = fixed_power(matrix, -1), -count
    if count == 0:
        return fixed_power(matrix, 0)
    result = matrix
    for place in range(count.bit_length() - 2, -1, -1):
        result = result @ result
        if count >> place & 1:
            result = result @ matrix
    return result
