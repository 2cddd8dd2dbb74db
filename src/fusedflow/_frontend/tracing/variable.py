"""Variables: arrays that keep their value from one call or run to the next."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.contexts import setting
from fusedflow._base.devices import CLUSTER, on_device, requested_device
from fusedflow._base.locations import located, numpy_errors
from fusedflow._frontend.tracing import state
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.conversion import convert_losslessly
from fusedflow._frontend.tracing.recording import recordable, recording_graph, replayed_graph
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    apply,
    as_tensor,
    contents_of,
    holds_tensor,
    known_values,
    snapshot,
    traced_value,
    wrap,
)
from fusedflow._frontend.tracing.trace import Trace, current_trace, set_current_trace
from fusedflow._ir.resident import home_of
from fusedflow._ir.spec import Array, Spec, supported_dtype
from fusedflow._ir.structural import READ
from fusedflow.errors import DTypeError, InvalidArgumentError, ShapeError, TraceError

_NUMBERS = itertools.count()


def _in_place(operation: Callable[[Any, Any], Any], op_type: str) -> Callable[[Variable, Any], Any]:
    def method(self: Variable, other: Any) -> Any:
        result = self._change(op_type, operation, other)
        # In a graph, `v += x` must evaluate to the update op, or the user would have no way to run it.
        return self if result._graph is None else result

    return method


class Variable(Tensor):
    """A mutable array of fixed shape and dtype, which keeps its value from one call or run to the next.

    It works wherever a Tensor does, and each use reads a snapshot of it. A variable that is made outside a graph holds
    its own value. One that is made in a graph has a separate value in each Session.

    Args:
        initial_value: an array, a tensor, or a function of no arguments that returns one.
        trainable: whether gradient tapes watch it automatically, and a graph lists it among its trainable variables.
        name: its name in graphs and error messages.
        dtype: the dtype to convert the initial value to.
        collections: the graph collections that it joins in place of the global variables.

    Example:
        >>> total = ff.Variable([1.0, 2.0])
        >>> total.assign_add([10.0, 10.0])
        Tensor([11., 12.], dtype=float64)
        >>> total.numpy()
        array([11., 12.])
    """

    def __init__(
        self,
        initial_value: Any,
        trainable: bool = True,
        *,
        name: str | None = None,
        dtype: Any = None,
        collections: Iterable[str] | None = None,
    ) -> None:
        value = initial_value() if callable(initial_value) else initial_value
        self._trainable, self._is_scalar, self._name = bool(trainable), False, name or "Variable"
        self._number, trace = next(_NUMBERS), current_trace()
        graph = replayed_graph() if trace else recording_graph(value)
        if dtype is not None:
            with numpy_errors():
                dtype = supported_dtype(np.dtype(dtype))
        if trace or not isinstance(value, Tensor) or value._graph is None:
            value = self._concrete_value(value, dtype)
        if value.shape is None or None in value.shape:
            raise ShapeError(located(f"a variable needs a known shape, but its initial value has {value.shape}"))
        self._spec = Spec(tuple(value.shape), value.dtype if dtype is None else dtype)
        #: A dummy operand of every read. Its cotangent sums those of all the reads, and so is the variable's gradient.
        self._anchor = np.broadcast_to(np.zeros((), self.dtype), self.shape)
        if trace:
            trace.root.has_made_variables = True
        if graph is None:
            self._slot = state.Slot(self._name, requested_device())
            state.commit([self._slot], [value])
        else:
            with set_current_trace(None):
                graph._add_variable(self, value, name, collections)

    @staticmethod
    def _within_trace(value: Any, name: str) -> Variable:
        """Makes an integer variable that is local to the current trace, and is reset to `value` on each run."""
        variable, trace, start = object.__new__(Variable), current_trace(), traced_value(value)
        assert trace is not None
        variable._trainable, variable._is_scalar, variable._name = False, False, name
        variable._number, variable._spec, variable._home = next(_NUMBERS), start.spec, trace
        trace.write(variable, start)
        return variable

    def _concrete_value(self, value: Any, dtype: Any) -> Any:
        if not isinstance(value, Tensor) and gpus.is_gpu_array(value):
            value = as_tensor(value)
        if isinstance(value, Tensor) and (dtype is None or dtype == value.dtype) and not current_trace():
            return contents_of(value._read())
        if dtype is not None and not isinstance(value, Tensor):
            value = convert_losslessly(value, dtype, "the variable")
        array = known_values(as_tensor(value))
        if array is None:
            raise TraceError(located("a variable's initial value cannot depend on the function's array arguments"))
        return array if dtype is None else convert_losslessly(array, dtype, "the variable")

    #: The trace that the variable is local to, if any.
    _home: Trace | None = None
    #: If true, it may be assigned under `vmap`, and then takes the maximum over the batch.
    _counts_for_all_lanes = False

    # A graph sets these for the variables that are made in it.
    op: Any
    initializer: Any = None

    @property
    def name(self) -> str:
        """The variable's name, followed by `:0` as a graph tensor's name is."""
        return f"{self._name}:0"

    @property
    def trainable(self) -> bool:
        """Whether gradient tapes watch it automatically, and a graph lists it among its trainable variables."""
        return self._trainable

    @property
    def graph(self) -> Any:
        """The Graph that it was made in, or None."""
        return self._graph

    @property
    def device(self) -> str:
        """The device that holds the value, or for a variable of a graph, the device that was requested for it."""
        return str(self.op.device) if self._graph else home_of(self._slot.value)

    @property
    def _request(self) -> str:
        """The device that the variable is pinned to and updated on, or an empty string."""
        return "" if self._home else str(self.op.device) if self._graph else self._slot.home

    def assign(self, value: Any, name: str | None = None) -> Tensor:
        """Replaces the value with one of the same shape, and returns the new value.

        In a graph, the assignment happens when the returned tensor is run.
        """
        return self._change("Assign", None, value, name)

    def assign_add(self, delta: Any, name: str | None = None) -> Tensor:
        """Adds `delta` to the value atomically, and returns the new value as `assign` does."""
        return self._change("AssignAdd", operator.add, delta, name)

    def assign_sub(self, delta: Any, name: str | None = None) -> Tensor:
        """Subtracts `delta` from the value atomically, and returns the new value as `assign` does."""
        return self._change("AssignSub", operator.sub, delta, name)

    def read_value(self) -> Tensor:
        """Returns a snapshot of the value, which later assignments do not affect."""
        result: Tensor = recordable("ReadVariableOp")(as_tensor)(self)
        return result

    __iadd__, __isub__ = _in_place(operator.add, "AssignAdd"), _in_place(operator.sub, "AssignSub")
    __imul__, __itruediv__ = _in_place(operator.mul, "AssignMul"), _in_place(operator.truediv, "AssignDiv")

    def __setitem__(self, index: Any, value: Any) -> None:  # type: ignore[override]
        if recording_graph((self, value)):
            raise TraceError(located("item assignment in a graph would give no op to run. Use variable.assign(...)"))

        def edited(old: Tensor, _new: Any) -> Tensor:
            old = snapshot(old)
            old[index] = value
            return old

        self._update(edited, self.dtype.type(0))

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        """Returns the value as an array. A variable of a graph is read from `session`, or the default session."""
        return self._graph._run(self, feed_dict, session) if self._graph else self.numpy()

    def __repr__(self) -> str:
        values = "" if self._graph else f", value={np.array2string(np.asarray(self._slot.value), separator=', ')}"
        return f"Variable({self.name!r}, shape={self.shape}, dtype={self.dtype}{values})"

    def __reduce__(self) -> Any:
        return functools.partial(Variable, name=self._name), (self.numpy(), self._trainable)

    def __copy__(self) -> Variable:
        with on_device(self._request), setting(CLUSTER, None if self._graph else self._slot.cluster):
            return Variable(self, self._trainable, name=self._name)

    def _change(self, op_type: str, combine: Any, value: Any, name: str | None = None) -> Tensor:
        result: Tensor = recordable(op_type)(Variable._update)(self, combine, value, name=name)
        return result

    def _update(self, combine: Callable[[Tensor, Any], Tensor] | None, value: Any) -> Tensor:
        """Assigns `combine(old_value, value)`, or `value` itself if `combine` is None."""
        trace = self._trace()
        with contextlib.nullcontext() if trace else self._slot.write_lock, on_device(self._request):
            operand = self._operand(value)
            new = operand if combine is None else self._operand(combine(self._read(), operand))
            if new.shape != self.shape:
                raise ShapeError(located(f"the variable {self._name!r} has shape {self.shape}, not {new.shape}"))
            contents: Any = contents_of(snapshot(new))
            if trace:
                trace.write(self, contents)
            else:
                state.commit([self._slot], [contents])
        return self._as_read(contents)

    def _operand(self, value: Any) -> Tensor:
        destination = f"the variable {self._name!r}"
        if not (isinstance(value, Tensor) or holds_tensor(value) or gpus.is_gpu_array(value)):
            return as_tensor(convert_losslessly(value, self.dtype, destination))
        tensor = as_tensor(value)
        if not np.can_cast(tensor.dtype, self.dtype, "same_kind"):
            raise DTypeError(
                located(f"{destination} holds {self.dtype}, and cannot take {tensor.dtype}. Cast it first")
            )
        return tensor.astype(self.dtype, copy=False)

    def _trace(self) -> Trace | None:
        trace = current_trace()
        if self._graph is not None and replayed_graph() is None:
            raise TraceError(located(f"the variable {self._name!r} belongs to a graph. Its value is in a Session"))
        if trace and self._graph not in (None, replayed_graph()):
            raise InvalidArgumentError(located(f"the variable {self._name!r} belongs to another graph"))
        return trace

    def _as_read(self, contents: Any) -> Tensor:
        """Wraps `contents` as a read of this variable, which is reported to the current trace and tapes."""
        trace = current_trace()
        value = wrap(contents if trace else contents.view(), trace, Contiguity.DENSE, is_scalar=not self.shape)
        tapes = tapes_of(trace)
        for tape in tapes:
            tape.notice(self)
        if trace:
            trace.variables_used[self] = None
        is_needed = (trace or tapes) and self.dtype.kind in "fc"
        return apply(READ, value, wrap(self._anchor, None, Contiguity.DENSE)) if is_needed else value

    def _read(self) -> Tensor:
        trace = self._trace()
        return self._as_read(trace.read(self, self._spec) if trace else state.read_all([self._slot])[0])

    def _write(self, new: Tensor) -> None:
        self._update(None, new)


class Stateful:
    """An object whose variables a Saver checkpoints. Keys are relative to the object's own path.

    In each method, `beside` maps keys to the variables that were passed directly to the same Saver.
    """

    def _state(self, beside: Mapping[str, Variable]) -> dict[str, Variable]:
        raise NotImplementedError

    def _omitted(self, saved: Mapping[str, Array], beside: Mapping[str, Variable]) -> dict[str, Array]:
        """Returns values for the variables that did not exist yet when `saved` was written."""
        return {}

    def _adopt(self, saved: Mapping[str, Array], beside: Mapping[str, Variable]) -> None:
        """Accepts the saved values of variables that the object has not created yet."""
