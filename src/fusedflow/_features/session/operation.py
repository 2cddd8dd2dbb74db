"""The ops of a user's graph, and the symbolic tensors that they produce."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np

from fusedflow._base.devices import DeviceSpec
from fusedflow._base.locations import Location, located, user_location
from fusedflow._base.structure import map_leaves
from fusedflow._frontend.tracing.recording import GraphMember, replay_scope
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, exact_snapshot, snapshot, view_of
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.spec import Array
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

_SIZE_OPERATORS: dict[np.ufunc, Callable[..., int]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
}


class UnknownSize(int):
    """An integer computed from unknown sizes. It counts as unknown even if every shape trial gives the same value."""


@dataclass(frozen=True)
class OpCall:
    """The call that an op makes: a function over Tensors, and its arguments, which may include graph tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, value_of: Callable[[GraphTensor], Any]) -> Any:
        """Makes the call in the current trace, with `value_of(tensor)` in place of each graph tensor."""
        given: list[Tensor] = []

        def substitute(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray) and not isinstance(leaf, Variable):
                leaf = value_of(leaf) if isinstance(leaf, GraphTensor) else as_tensor(leaf)
                if isinstance(leaf, Tensor):
                    leaf = exact_snapshot(leaf)
                    given.append(leaf)
            return leaf

        args, kwargs = map_leaves(substitute, (self.args, self.kwargs))
        result = self.function(*args, **kwargs)
        if any(tensor._cell.is_written for tensor in given):
            refuse_write()
        return result


def refuse_new_variables() -> NoReturn:
    message = "the function makes a new Variable each time that it runs. Make it outside, or only if there is none yet"
    raise InvalidArgumentError(located(message))


def refuse_write() -> NoReturn:
    raise TraceError(
        located("a graph's tensors cannot be written to. Use a Variable, or write to a copy in ff.function")
    )


class _OwningGraph(Protocol):
    """The methods that ops and tensors call on the Graph that holds them."""

    def _run(self, fetch: Any, feed_dict: Any, session: Any) -> Any: ...

    def _record(
        self, op_type: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], name: str | None
    ) -> Any: ...


class Operation(GraphMember):
    """A node of a Graph. Fetching it runs it, and gives None."""

    _graph: _OwningGraph

    def __init__(
        self,
        graph: _OwningGraph,
        name: str,
        type: str,
        inputs: Sequence[Tensor],
        control_inputs: Sequence[Operation],
        device: DeviceSpec,
    ) -> None:
        self._graph, self._name, self._type, self._device = graph, name, type, device
        self._inputs, self._control_inputs = tuple(inputs), tuple(control_inputs)
        self._outputs: tuple[Tensor, ...] = ()
        self._location: Location = user_location()
        self._call: OpCall | None = None
        #: The index of each output among the leaves of the call's result.
        self._result_indices: list[int] = []
        #: The variables that the op reads, and those that it assigns.
        self._reads: tuple[Variable, ...] = ()
        self._writes: tuple[Variable, ...] = ()
        #: The control dependencies in scope at its creation, whether it has an edge to them or inherits one.
        self._scope_control: frozenset[Operation] = frozenset()
        #: Its index in the order of creation, which is also a topological order.
        self._number = 0
        #: What stands for the branch or the loop's body that it was made in, if any. Only that runs it.
        self._block: object = None

    @property
    def name(self) -> str:
        """The op's name, which is unique in its graph."""
        return self._name

    @property
    def type(self) -> str:
        """The kind of op, such as "Placeholder" or "Add"."""
        return self._type

    @property
    def graph(self) -> Any:
        """The Graph that holds the op."""
        return self._graph

    @property
    def device(self) -> str:
        """The device that was requested for the op, or an empty string."""
        return self._device.to_string()

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that the op reads."""
        return IdentityList(self._inputs)

    @property
    def control_inputs(self) -> list[Operation]:
        """The ops that must run before this one."""
        return list(self._control_inputs)

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that the op produces."""
        return IdentityList(self._outputs)

    def run(self, feed_dict: Any = None, session: Any = None) -> None:
        """Runs the op in `session`, or in the default session."""
        self._graph._run(self, feed_dict, session)

    def __repr__(self) -> str:
        return f"Operation({self._name!r}, type={self._type})"


class GraphTensor(Tensor):
    """A symbolic result of an op. It has a value only within a run."""

    def __init__(self, op: Operation, position: int, info: OutputInfo) -> None:
        self._op, self._position, self._graph, self._info = op, position, op._graph, info
        self._spec = info.spec  # type: ignore[assignment]
        self._is_scalar = True  # Makes `+=` rebind the name instead of writing in place.

    op = property(lambda self: self._op)
    graph = property(lambda self: self._graph)
    name = property(lambda self: f"{self._op.name}:{self._position}")
    device = property(lambda self: self._op.device)
    ndim = property(lambda self: None if self.shape is None else len(self.shape))
    size = property(lambda self: None if self.shape is None or None in self.shape else math.prod(self.shape))
    nbytes = property(lambda self: self.size and self.size * self.itemsize)

    def __len__(self) -> int:
        if self.shape is None or None in self.shape[:1]:
            raise DTypeError(located(f"the length of {self.name!r} is unknown until it runs. Use ff.shape(x)[0]"))
        return super().__len__()

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        """Returns the tensor's value from a run in `session`, or in the default session."""
        return self._graph._run(self, feed_dict, session)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"

    def __copy__(self) -> Tensor:
        return self

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        def is_size(item: Any) -> bool:
            return type(item) is int or (isinstance(item, GraphTensor) and item._info.is_size)

        if ufunc not in _SIZE_OPERATORS or not all(map(is_size, operands)):
            return super()._operate(ufunc, *operands)
        if scope := replay_scope():
            return _SIZE_OPERATORS[ufunc](*(item if type(item) is int else scope.value_of(item) for item in operands))
        return self._graph._record(
            ufunc.__name__, lambda *sizes: UnknownSize(_SIZE_OPERATORS[ufunc](*sizes)), operands, {}, None
        )

    def _read(self) -> Tensor:
        scope = replay_scope()
        if scope is None or scope.graph is None:
            hint = "Fetch it with Session.run or .eval(); in place of `if`, use np.where"
            raise TraceError(located(f"{self.name!r} belongs to a graph, and has a value only in a run. {hint}"))
        if scope.graph is not self._graph:
            raise InvalidArgumentError(located(f"{self.name!r} belongs to another graph"))
        value = as_tensor(scope.value_of(self))
        return view_of(value, snapshot, lambda *_: refuse_write(), value._layout) if value.ndim else value

    def _write(self, new: Tensor) -> None:
        refuse_write()


class OutputInfo:
    """The static information about an op's output that is known while the graph is being built."""

    def __init__(self, spec: TensorSpec, constant: Array | None = None, is_size: bool = False) -> None:
        self.spec, self.constant = spec, constant
        #: Whether the output is the length of an axis. In a run that is a Python int, so it can be used in a shape.
        self.is_size = is_size


class IdentityList(list[Any]):
    """A list that compares tensors by identity, since `==` on tensors would add an op."""

    def _indices(self, item: Any) -> list[int]:
        return [index for index, member in enumerate(self) if _is_same(member, item)]

    def __contains__(self, item: Any) -> bool:
        return bool(self._indices(item))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and len(self) == len(other) and all(map(_is_same, self, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = None

    def count(self, item: Any) -> int:
        return len(self._indices(item))

    def index(self, item: Any, *bounds: Any) -> int:
        return [_is_same(member, item) for member in self].index(True, *bounds)

    def remove(self, item: Any) -> None:
        del self[self.index(item)]


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b))
