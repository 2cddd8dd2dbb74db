"""Run-time Python numbers in calls of NumPy. They are weak: an array decides their dtype, which must hold an int."""

import contextlib
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusedflow._base.structure import leaves_of
from fusedflow._frontend.capture.complexes import as_complex128
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.numbers import as_computed, promoted
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.step_numbers import is_opened
from fusedflow._frontend.capture.values import Complex, Computed, Number, is_tensor, unsupported
from fusedflow._frontend.numpy.common import converted, with_check
from fusedflow._frontend.ops.elementwise import CAST
from fusedflow._frontend.tracing.bounds import is_within, open_trace
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, contents_of, wrap
from fusedflow._frontend.tracing.weak import WeakFloat, WeakInt
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.structural import view_base

_WIDE_DTYPES = tuple(map(np.dtype, (bool, np.int64, np.float64, np.complex128)))


def _is_weak_int(value: Any) -> bool:
    return type(value) is Computed and int in value.types


def unpinned(capture: Capture, value: Any) -> Any:
    """A step number as a kernel's value, if this capture is to serve other steps too."""
    if type(value) in (list, tuple) and not capture.heap.is_external(value) and Number in map(type, value):
        return type(value)(unpinned(capture, item) for item in capture.heap.contents(value))
    is_step = type(value) is Number and is_changing_int(capture, value)
    return as_computed(capture, value) if is_step and is_opened(capture, value) else value


def is_changing_int(capture: Capture, value: Any) -> bool:
    if type(value) is Computed:
        return value.types == (int,)
    return type(capture.settled(value)) is Number and type(value.value) is int and abs(value.value) < 2**63


def weak_int(capture: Capture, value: Number | Computed) -> Tensor:
    tensor = as_tensor(as_computed(capture, value).tensor)
    return wrap(contents_of(tensor), tensor._cell.trace, tensor._layout, True, WeakInt)


def _sample(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_sample, value))
    if type(value) is Number:
        return value.value
    if type(value) in (Computed, WeakFloat):
        return value.types[0](1) if type(value) is Computed else 1.0
    return np.ones([min(size, 2) for size in value.shape], value.dtype)[()] if is_tensor(value) else value


def _dtypes_of(function: Any, arguments: dict[int | str, Any]) -> list[Any] | None:
    """The dtypes that NumPy's own function gives for these arguments."""
    args = [value for key, value in arguments.items() if type(key) is int]
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        result = function(*args, **{key: value for key, value in arguments.items() if type(key) is str})
        return [leaf.dtype for leaf in leaves_of(result)]
    return None


def with_typed_ints(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives the arrays' dtype to each run-time int that, as an int64, would widen the result."""
    given: dict[Any, Any] = {key: unpinned(capture, value) for key, value in (*enumerate(args), *kwargs.items())}
    weak = [key for key in given if _is_weak_int(given[key])]
    arrays = [x for x in given.values() if is_tensor(x) or issubclass(type(x), np.generic)]
    if weak and function is not operator.getitem and any(array.dtype not in _WIDE_DTYPES for array in arrays):
        samples = {key: 1 if key in weak else _sample(value) for key, value in given.items()}
        expected = _dtypes_of(function, samples)
        for key in weak if expected else ():
            if _dtypes_of(function, samples | {key: np.int64(1)}) != expected:
                given[key] = promoted(capture, given[key], arrays)
    return tuple(given[place] for place in range(len(args))), {name: given[name] for name in kwargs}


def with_typed_complexes(capture: Capture, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Gives single precision to each Python complex that a kernel has computed, where NumPy would."""
    arrays = (x for x in leaves_of((args, kwargs)) if is_tensor(x) or issubclass(type(x), np.generic))
    if Complex not in map(type, args) or not any(array.dtype.char in "efF" for array in arrays):
        return tuple(args)
    weak = [place for place, x in enumerate(args) if type(x) is Complex and capture.type_of(x) is complex]
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    samples = {key: np.complex128(1j) if type(x) is Complex else _sample(x) for key, x in given.items()}
    if expected := _dtypes_of(function, samples | dict.fromkeys(weak, 1j)):
        for kind in (np.complex64, np.complex128):
            if _dtypes_of(function, samples | dict.fromkeys(weak, kind(1j))) == expected:
                given |= {place: converted(as_complex128(capture, args[place]), np.dtype(kind)) for place in weak}
                return tuple(given[place] for place in range(len(args)))
    return unsupported("it mixes a complex number that a kernel has computed with single precision")


@contextlib.contextmanager
def checking_ints_fit(args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Goes round a call, and checks each int that it narrows, as in `np.full(3, i, np.int8)`."""
    trace = open_trace()
    first = len(trace.nodes)
    yield
    for node in trace.nodes[first:] if any(map(_is_weak_int, (*args, *kwargs.values()))) else ():
        is_cast = node.op is CAST and (source := view_base(node.inputs[0])).spec.nbytes == INT64.itemsize
        is_cast = is_cast and source.spec.dtype == INT64
        if is_cast and (fits := _fits(tensor_of(source).reshape(()), node.specs[0].dtype)) is not None:
            always_check(fits, OverflowError, f"a Python integer is out of bounds for {node.specs[0].dtype}")


def _fits(scalar: Any, dtype: Any) -> Tensor | None:
    """Whether a dtype can hold a scalar, or None if it always can."""
    if dtype.kind not in "iu" or np.can_cast(scalar.dtype, dtype):
        return None
    limits = np.iinfo(dtype)
    if scalar.dtype.kind in "iu" and is_within(scalar, int(limits.min), int(limits.max)):
        return None
    fits: Tensor = (scalar > limits.min - 1) & (scalar < limits.max + 1)
    return fits


def storable(scalar: Any, dtype: Any) -> Any:
    """Unlike an array, a scalar is refused by an array of integers that cannot hold it."""
    fits = _fits(scalar, dtype)
    return scalar if fits is None else with_check(scalar, fits, OverflowError, f"the number does not fit {dtype}")
