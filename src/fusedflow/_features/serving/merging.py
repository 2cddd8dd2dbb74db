"""Concatenates calls along axis 0, runs the body once, and splits the result among the calls."""

import bisect
import functools
import itertools
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options, using_options
from fusedflow._base.locations import Location, located, without_location
from fusedflow._base.structure import as_container, builder, leaves_of, map_leaves, with_leaves
from fusedflow._features.serving.queues import CallSlice, WholeBatchError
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
    """Whether an argument is concatenated across calls. The other arguments select a queue."""
    return is_array_like(leaf) and not isinstance(leaf, float | np.generic)


def row_count(name: str, arrays: Sequence[Any]) -> int:
    if len(lengths := {array.shape[:1] for array in arrays}) != 1 or () in lengths:
        shapes = ", ".join(str(array.shape) for array in arrays)
        found = f"shapes {shapes}" if arrays else "none. A list does not count as an array"
        raise ShapeError(located(f"{name} needs arrays that all have a first axis of one length, but got {found}"))
    return int(arrays[0].shape[0])


def row_count_error(name: str, leaves: Sequence[Any], rows: int) -> str | None:
    """Returns an error message if a leaf of the result does not have `rows` rows, and otherwise None."""
    for leaf in leaves:
        if leaf is not None and getattr(leaf, "shape", ())[:1] != (rows,):
            found = f"shape {leaf.shape}" if hasattr(leaf, "shape") else f"a {type(leaf).__name__}"
            return f"{name} must give a row for each row that it is given, but gave {found} for {rows} rows"
    return None


def check_assigns_nothing(name: str, written: Mapping[Variable, Any]) -> None:
    for variable in written:
        raise TraceError(located(f"{name} runs once for many calls, so it cannot assign to {variable._name!r}"))


class CallArguments:
    """One call of a batched function. Make it with `parse_call`."""

    __slots__ = ("arguments", "arrays", "has_tensors", "key", "options", "values")

    #: Calls with equal keys can be merged.
    key: Hashable

    def __init__(self, arguments: Any, values: Mapping[Variable, Array]) -> None:
        #: `values` gives the variables whose value for this call is not simply their current one.
        self.arguments, self.values, self.options = arguments, values, current_options()
        self.arrays: list[Array] = []
        self.has_tensors = False

    def add_argument(self, value: Any) -> Hashable:
        """Appends an argument's arrays to `arrays`, and returns its part of the key."""
        if type(value) is not np.ndarray:
            if container := as_container(value):
                return container.key, *map(self.add_argument, container.children)
            if not has_rows(value):
                return static_key(value, "argument")
            self.has_tensors |= isinstance(value, Tensor)
            value = as_plain_array(value)
        self.arrays.append(value)
        return value.shape[1:], value.dtype


def parse_call(arguments: Any, values: Mapping[Variable, Array]) -> CallArguments:
    """Finds the arrays and the queue key of `(args, kwargs)`. It walks them only once, since every call pays for it."""
    call, (args, kwargs) = CallArguments(arguments, values), arguments
    call.key = (
        tuple([call.add_argument(value) for value in args]),
        call.add_argument(kwargs) if kwargs else None,
        # A variable's array is never written to, so its identity stands for its value.
        *[(id(variable), id(array)) for variable, array in values.items()],
    )
    return call


class _AmbiguousListError(Exception):
    """Fails a batch whose result may be a list of rows, so that it is retried in halves. No caller sees it."""


class _VariableHandle:
    """Hides a variable that is passed to a compiled function. A graph's variable would make the call add an op."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


def _with_values(name: str, fn: Callable[..., Any], args: Any, kwargs: Any, values: Any) -> Any:
    """Calls `fn` in the current trace, with the given values for variables."""
    trace: Any = current_trace()
    for handle, value in values or ():
        trace.visible[handle.variable] = traced_value(value)
    args, kwargs = map_leaves(
        lambda leaf: leaf.variable if isinstance(leaf, _VariableHandle) else leaf, (args, kwargs or {})
    )
    with replaying(next(filter(None, (handle.variable._graph for handle, _ in values or ())), None)):
        result = fn(*args, **kwargs)
    check_assigns_nothing(name, trace.variables_written)
    return result


class Merger:
    """Runs the body on one batch, and returns the result for each of its slices."""

    def __init__(self, name: str, fn: Callable[..., Any], jit: bool, sizes: Sequence[int], location: Location) -> None:
        self._name, self._fn, self._jit, self._sizes, self._location = name, fn, jit, sizes, location
        #: Whether a list result has been seen whose length differs from its batch's, so it is not a list of rows.
        self._has_fixed_list = False
        self._handles: dict[Variable, _VariableHandle] = {}
        self._compiled: dict[int, Function[Any, Any]] = {}

    def padded(self, rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, rows)] if self._sizes and rows else rows

    def __call__(self, slices: Sequence[CallSlice]) -> list[Any]:
        first: CallArguments = slices[0].call.payload
        ends = [0, *itertools.accumulate(piece.stop - piece.start for piece in slices)]
        rows = self.padded(ends[-1])

        def merged(index: int) -> Array:
            blocks = [piece.call.payload.arrays[index][piece.start : piece.stop] for piece in slices]
            # Pad with copies of a real row, since zeros may be outside the body's domain.
            blocks += [blocks[0][:1]] * (rows - ends[-1])
            return np.concatenate(blocks, out=np.empty((rows, *blocks[0].shape[1:]), blocks[0].dtype))

        def batched_leaf(leaf: Any) -> Any:
            return next(batch) if has_rows(leaf) else self._wrap_variable(leaf)

        batch, (args, kwargs) = map(merged, range(len(first.arrays))), first.arguments
        args, kwargs = [map_leaves(batched_leaf, value) for value in args], kwargs and map_leaves(batched_leaf, kwargs)
        with using_options(first.options):
            result = self._run(args, kwargs, first.values)
        if isinstance(result, list) and not self._jit:
            self._has_fixed_list |= len(result) != rows
            if len(slices) > 1 and not self._has_fixed_list:
                # If this is a list of rows, each call would get parts of other calls' rows. A smaller batch will tell.
                raise _AmbiguousListError
        leaves = [np.asarray(leaf) if hasattr(leaf, "__array__") else leaf for leaf in leaves_of(result)]
        if problem := row_count_error(self._name, leaves, rows):
            raise WholeBatchError(functools.partial(FailedPreconditionError, located(problem, self._location)))
        getters = map(operator.itemgetter, itertools.count())
        build, spans = builder(result, lambda _: next(getters)), itertools.pairwise(ends)
        return [build([x if x is None else x[start:stop].copy() for x in leaves]) for start, stop in spans]

    def _wrap_variable(self, leaf: Any) -> Any:
        is_hidden = self._jit and isinstance(leaf, Variable)
        return self._handles.setdefault(leaf, _VariableHandle(leaf)) if is_hidden else leaf

    def _run(self, args: Any, kwargs: Any, values: Mapping[Variable, Array]) -> Any:
        if not self._jit:
            return self._fn(*args, **kwargs)
        pairs = [(self._wrap_variable(variable), array) for variable, array in values.items()]
        try:
            return self._function()(args, kwargs or None, pairs or None)
        except FailedPreconditionError as error:
            # No line of the user's is on this thread's stack, so the error names the function's.
            raise FailedPreconditionError(located(without_location(str(error)), self._location)) from None

    def precompile(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self._jit:
            self._function().precompile(*map_leaves(self._wrap_variable, (list(args), kwargs or None)), None)

    def _function(self) -> Function[Any, Any]:
        # Compile for each process, since a worker thread may hold the function's lock at a fork.
        if (process := os.getpid()) not in self._compiled:
            body = functools.partial(_with_values, self._name, followed(self._fn))
            self._compiled.setdefault(process, own_function(body, settings_of(self._fn)))
        return self._compiled[process]


def concatenate_results(results: Sequence[Any]) -> Any:
    """Concatenates the results of the slices of a call that was split across batches."""
    if len(results) == 1:
        return results[0]
    columns = zip(*map(leaves_of, results), strict=True)
    return with_leaves(results[0], [None if column[0] is None else np.concatenate(column) for column in columns])
