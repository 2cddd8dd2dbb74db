"""Joining calls along axis 0, running the body once, and handing each call its own rows."""

import bisect
import functools
import itertools
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options, using
from fusedflow._base.locations import Location, located
from fusedflow._base.structure import as_container, builder, leaves_of, map_leaves, with_leaves
from fusedflow._features.serving.queues import Part, WholeBatchError
from fusedflow._frontend.capture.core import followed
from fusedflow._frontend.tracing.recording import replaying
from fusedflow._frontend.tracing.tensor import Tensor, as_plain_array, traced_value
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.spec import Array
from fusedflow._jit.arguments import is_array_like, static_key
from fusedflow._jit.function import Function, own_function, settings_of
from fusedflow.errors import FailedPreconditionError, ShapeError, TraceError


def has_rows(leaf: Any) -> bool:
    """Whether an argument is merged. The others select a queue."""
    return is_array_like(leaf) and not isinstance(leaf, float | np.generic)


def row_count(name: str, arrays: Sequence[Any]) -> int:
    if len(lengths := {array.shape[:1] for array in arrays}) != 1 or () in lengths:
        found = f"shapes {', '.join(str(array.shape) for array in arrays)}" if arrays else "none. A list is no array"
        raise ShapeError(located(f"{name} needs arrays that all have a first axis of one length, but got {found}"))
    return int(arrays[0].shape[0])


def row_fault(name: str, leaves: Sequence[Any], rows: int) -> str | None:
    for leaf in leaves:
        if leaf is not None and getattr(leaf, "shape", ())[:1] != (rows,):
            found = f"shape {leaf.shape}" if hasattr(leaf, "shape") else f"a {type(leaf).__name__}"
            return f"{name} must give a row for each row that it is given, but gave {found} for {rows} rows"
    return None


def check_assigns_nothing(name: str, written: Mapping[Variable, Any]) -> None:
    for variable in written:
        raise TraceError(located(f"{name} runs once for many calls, so it cannot assign to {variable._name!r}"))


class Call:
    """The `(args, kwargs)` of one call, taken apart in a single walk, since every caller pays for it."""

    __slots__ = ("arguments", "arrays", "has_tensors", "key", "options", "values")

    def __init__(self, arguments: Any, values: Mapping[Variable, Array]) -> None:
        #: `values` are those that variables have for this call, where they are not simply the present ones.
        self.arguments, self.values, self.options = arguments, values, current_options()
        self.arrays: list[Array] = []
        self.has_tensors = False
        args, kwargs = arguments
        #: Equal for calls that can be merged. A variable's array is never written to, so its identity will do.
        self.key = (
            tuple([self._key(value) for value in args]),
            self._key(kwargs) if kwargs else None,
            *[(id(variable), id(array)) for variable, array in values.items()],
        )

    def _key(self, value: Any) -> Hashable:
        if type(value) is not np.ndarray:
            if container := as_container(value):
                return container.key, *map(self._key, container.children)
            if not has_rows(value):
                return static_key(value, "argument")
            self.has_tensors |= isinstance(value, Tensor)
            value = as_plain_array(value)
        self.arrays.append(value)
        return value.shape[1:], value.dtype


class _Handle:
    """Takes a variable into a compiled function, which for one of a graph would otherwise record an op there."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


def _with_values(name: str, fn: Callable[..., Any], args: Any, kwargs: Any, values: Any) -> Any:
    trace: Any = current_trace()
    for handle, value in values or ():
        trace.visible[handle.variable] = traced_value(value)
    args, kwargs = map_leaves(lambda leaf: leaf.variable if isinstance(leaf, _Handle) else leaf, (args, kwargs or {}))
    with replaying(next(filter(None, (handle.variable._graph for handle, _ in values or ())), None)):
        result = fn(*args, **kwargs)
    check_assigns_nothing(name, trace.variables_written)
    return result


class Merger:
    def __init__(self, name: str, fn: Callable[..., Any], jit: bool, sizes: Sequence[int], location: Location) -> None:
        self._name, self._fn, self._jit, self._sizes, self._location = name, fn, jit, sizes, location
        self._has_fixed_list = False
        self._handles: dict[Variable, _Handle] = {}
        self._compiled: dict[int, Function[Any, Any]] = {}

    def padded(self, rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, rows)] if self._sizes and rows else rows

    def __call__(self, parts: Sequence[Part]) -> list[Any]:
        first: Call = parts[0].request.payload
        ends = [0, *itertools.accumulate(part.stop - part.start for part in parts)]
        rows = self.padded(ends[-1])

        def merged(place: int) -> Array:
            pieces = [part.request.payload.arrays[place][part.start : part.stop] for part in parts]
            # Copies of a real row, since zeros may be outside the body's domain.
            pieces += [pieces[0][:1]] * (rows - ends[-1])
            return np.concatenate(pieces, out=np.empty((rows, *pieces[0].shape[1:]), pieces[0].dtype))

        def given(leaf: Any) -> Any:
            return next(batch) if has_rows(leaf) else self._hidden(leaf)

        batch, (args, kwargs) = map(merged, range(len(first.arrays))), first.arguments
        args, kwargs = [map_leaves(given, value) for value in args], kwargs and map_leaves(given, kwargs)
        with using(first.options):
            result = self._run(args, kwargs, first.values)
        if isinstance(result, list) and not self._jit:
            self._has_fixed_list |= len(result) != rows
            if len(parts) > 1 and not self._has_fixed_list:
                # If it is a list of rows, each call would get a piece of everyone's. A smaller batch will tell.
                raise RuntimeError
        leaves = [np.asarray(leaf) if hasattr(leaf, "__array__") else leaf for leaf in leaves_of(result)]
        if fault := row_fault(self._name, leaves, rows):
            raise WholeBatchError(functools.partial(FailedPreconditionError, located(fault, self._location)))
        places = map(operator.itemgetter, itertools.count())
        build, spans = builder(result, lambda _: next(places)), itertools.pairwise(ends)
        return [build([x if x is None else x[start:stop].copy() for x in leaves]) for start, stop in spans]

    def _hidden(self, leaf: Any) -> Any:
        return self._handles.setdefault(leaf, _Handle(leaf)) if self._jit and isinstance(leaf, Variable) else leaf

    def _run(self, args: Any, kwargs: Any, values: Mapping[Variable, Array]) -> Any:
        if not self._jit:
            return self._fn(*args, **kwargs)
        # One for each process: at a fork a worker may hold the function's lock.
        if (process := os.getpid()) not in self._compiled:
            body = functools.partial(_with_values, self._name, followed(self._fn))
            self._compiled.setdefault(process, own_function(body, settings_of(self._fn)))
        pairs = [(self._hidden(variable), array) for variable, array in values.items()]
        return self._compiled[process](args, kwargs or None, pairs or None)


def joined(results: Sequence[Any]) -> Any:
    """The result of a call that was split."""
    if len(results) == 1:
        return results[0]
    columns = zip(*map(leaves_of, results), strict=True)
    return with_leaves(results[0], [None if column[0] is None else np.concatenate(column) for column in columns])
