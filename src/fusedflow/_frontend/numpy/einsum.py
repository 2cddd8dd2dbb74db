"""`einsum`, lowered to diagonals, sums and pairwise matrix products."""

import itertools
import math
import string
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.numpy.common import (
    as_dtype,
    check_cast,
    converted,
    implements,
    reshaped,
    result_dtype,
    write_out,
)
from fusedflow._frontend.tracing.tensor import as_tensor, possible_view_of
from fusedflow.errors import ShapeError

_LETTERS = string.ascii_uppercase + string.ascii_lowercase

#: A subscript letter or, for an axis that an ellipsis covers, its negative index within the ellipsis.
Label = str | int


class _Term(NamedTuple):
    array: Any
    labels: list[Label]

    def keeping(self, needed: Container[Label]) -> "_Term":
        """Sums over the axes whose labels are not needed."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        summed = self.array.sum(axes, self.array.dtype) if axes else self.array
        return _Term(summed, [label for label in self.labels if label in needed])

    def grouped(self, *groups: Sequence[Label]) -> Any:
        """Transposes and reshapes the array so that each group of labels becomes one axis."""
        sizes = dict(zip(self.labels, self.array.shape, strict=True))
        ordered = self.array.transpose([self.labels.index(label) for group in groups for label in group])
        return reshaped(ordered, tuple(math.prod(sizes[label] for label in group) for group in groups))


def _as_text(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]

    def text(sublist: Any) -> str:
        return "".join("..." if item is ... else _LETTERS[item] for item in sublist)

    output = f"->{text(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(text, arguments[1::2])) + output, arguments[: len(arguments) // 2 * 2 : 2]


def _labels(text: str, ndim: int) -> list[Label]:
    before, _, after = text.partition("...")
    return [*before, *range(len(before + after) - ndim, 0), *after]


def _term(array: Any, labels: list[Label], sizes: dict[Label, int]) -> _Term:
    """Makes a term, taking diagonals over repeated labels and dropping the axes of length 1 that only broadcast."""
    for label in dict.fromkeys(labels):
        while len(axes := [axis for axis, other in enumerate(labels) if other == label]) > 1:
            if array.shape[axes[0]] != array.shape[axes[1]]:
                raise ShapeError(located(f"the axes that {label!r} names in one operand differ in length"))
            array = np.diagonal(array, 0, *axes[:2])
            labels = [*(other for axis, other in enumerate(labels) if axis not in axes[:2]), label]
    kept = [label for label, size in zip(labels, array.shape, strict=True) if size == sizes[label]]
    return _Term(reshaped(array, tuple(sizes[label] for label in kept)), kept)


def _contracted(a: _Term, b: _Term, needed: set[Label], sizes: dict[Label, int]) -> _Term:
    a, b = a.keeping(needed.union(b.labels)), b.keeping(needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in x.labels if label not in (*batch, *inner)] for x in (a, b))
    left, right = (
        a.grouped(*([label] for label in batch), rows, inner),
        b.grouped(*([label] for label in batch), inner, columns),
    )
    labels = [*batch, *rows, *columns]
    return _Term(reshaped(left @ right if inner else left * right, tuple(sizes[label] for label in labels)), labels)


@implements(np.einsum)
def einsum(
    *arguments: Any, out: Any = None, dtype: Any = None, casting: str = "safe", order: str = "K", optimize: Any = False
) -> Any:
    text, given = _as_text(arguments)
    arrays = list(map(as_tensor, given))
    with numpy_errors():
        ndim = np.einsum(text, *(np.zeros([1] * array.ndim) for array in arrays)).ndim
    working = result_dtype(arrays) if dtype is None else as_dtype(dtype)
    inputs, arrow, output = text.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    named = [(array, _labels(part, array.ndim)) for array, part in zip(arrays, inputs.split(","), strict=True)]
    sizes: dict[Label, int] = {}
    for array, labels in named:
        check_cast(array.dtype, working, casting)
        for label, size in zip(labels, array.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ShapeError(located(f"shapes {' and '.join(str(x.shape) for x in arrays)} do not fit {text!r}"))
    terms, wanted = [_term(converted(array, working), labels, sizes) for array, labels in named], _labels(output, ndim)

    def needed_beyond(pair: Sequence[int]) -> set[Label]:
        return set(wanted).union(*(term.labels for place, term in enumerate(terms) if place not in pair))

    def result_size(pair: Sequence[int]) -> int:
        return math.prod(
            sizes[label] for label in needed_beyond(pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels}
        )

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        terms[first] = _contracted(terms[first], terms[second], needed_beyond(pair), sizes)
        del terms[second]
    result = terms[0].keeping(wanted).grouped(*([label] for label in wanted))
    is_view = len(arrays) == 1 and set(named[0][1]) == set(wanted) and wanted
    return write_out(possible_view_of(arrays[0], result) if is_view and out is None else result, out)
