"""Tags tell at run time which of several types a number has, as a sum that starts from 0 may be an int or a float.

Their bits are chosen so that arithmetic on the usual types ORs them. A loop can regroup that, like the sum itself.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._ir.scalar.arithmetic import FLOAT_TAG
from fusedflow._ir.spec import is_supported

_NUMBER, _NUMPYS, _WIDE = 1, 4, -8
TAGS: dict[type, int] = {
    **{
        kind: np.dtype(kind).num << 4 | _NUMPYS | FLOAT_TAG * issubclass(kind, np.floating)
        for kind in np.sctypeDict.values()
        if is_supported(np.dtype(kind))
    },
    bool: 0,
    int: _NUMBER,
    float: _NUMBER | FLOAT_TAG,
    np.float32: _NUMBER | FLOAT_TAG | _NUMPYS,
    np.int64: _NUMBER | _NUMPYS | _WIDE,
    np.float64: _NUMBER | FLOAT_TAG | _NUMPYS | _WIDE,
}
TYPES = {tag: kind for kind, tag in TAGS.items()}


def tag_of_result(tags: Sequence[Any], results: Mapping[tuple[type, ...], type]) -> Any:
    """`results` has a type for each combination of types that the operands with these tags may have."""
    pairs = [(functools.reduce(operator.or_, map(TAGS.__getitem__, case)), TAGS[results[case]]) for case in results]
    for extra in (0, functools.reduce(operator.and_, (wanted for _, wanted in pairs))):
        if all(joined | extra == wanted for joined, wanted in pairs):
            return functools.reduce(operator.or_, [*tags, extra] if extra else tags)
    (_, first), *others = results.items()
    found: Any = TAGS[first]
    for case, result in others:
        is_case = functools.reduce(operator.and_, (tag == TAGS[kind] for tag, kind in zip(tags, case, strict=True)))
        found = np.where(is_case, TAGS[result], found)[()]
    return found


def place_among(types: Sequence[type], tag: Any) -> Any:
    """The index of a tag's type."""
    found: Any = 0
    for place, kind in enumerate(types[1:], 1):
        found = np.where(tag == TAGS[kind], place, found)[()]
    return found
