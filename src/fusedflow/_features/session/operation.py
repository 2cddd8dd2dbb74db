"""The ops of a user's graph, and the tensors that stand for their results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusedflow._base.devices import DeviceSpec
from fusedflow._base.locations import Location, located, user_location
from fusedflow._base.structure import map_leaves
from fusedflow._frontend.tracing.recording import GraphMember, replay_scope
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, own_cell, snapshot, view_of
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.spec import Array
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

if TYPE_CHECKING:
    from fusedflow._features.session.graph import Graph


_ON_SIZES: dict[np.ufunc, Callable[..., int]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
}


class Size(int):
    """A number made from unknown sizes. It is unknown too, even if every trial gives the same."""


@dataclass(frozen=True)
class Call:
    """What an op does: a function over Tensors, and arguments among which are graph tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, value_of: Callable[[GraphTensor], Any]) -> Any:
        """Makes the call in the current trace, with `value_of(tensor)` for each graph tensor."""
        given: list[Tensor] = []

        def substitute(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray) and not isinstance(leaf, Variable):
                leaf = value_of(leaf) if isinstance(leaf, GraphTensor) else as_tensor(leaf)
                if isinstance(leaf, Tensor):
                    leaf = own_cell(leaf)
                    given.append(leaf)
            return leaf

        args, kwargs = map_leaves(substitute, (self.args, self.kwargs))
        result = self.function(*args, **kwargs)
        if any(tensor._cell.version for tensor in given):
            refuse_write()
        return result


def refuse_new_variables() -> NoReturn:
    message = "the function makes a new Variable each time that it runs. Make it outside, or only if there is none yet"
    raise InvalidArgumentError(located(message))


def refuse_write() -> NoReturn:
    raise TraceError(
        located("a graph's tensors cannot be written to. Use a Variable, or write to a copy in ff.function")
    )


class Operation(GraphMember):
    """A node of a Graph. Running it gives None."""

    def __init__(
        self,
        graph: Graph,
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
        self._call: Call | None = None
        #: Where its outputs stand among the leaves of what the call returns.
        self._result_places: list[int] = []
        #: The variables that it reads, and those that it assigns to.
        self._reads: tuple[Variable, ...] = ()
        self._writes: tuple[Variable, ...] = ()
        #: The control dependencies in force when it was made, whether it has an edge to them or inherits one.
        self._awaits: frozenset[Operation] = frozenset()
        #: Its place in the order of creation, which is an order of dependency too.
        self._number = 0

    name = property(lambda self: self._name)
    type = property(lambda self: self._type)
    graph = property(lambda self: self._graph)
    device = property(lambda self: self._device.to_string(), doc="The device that was asked for.")
    inputs = property(lambda self: Members(self._inputs))
    control_inputs = property(lambda self: list(self._control_inputs))
    outputs = property(lambda self: Members(self._outputs))

    def run(self, feed_dict: Any = None, session: Any = None) -> None:
        """Runs the op in `session`, or in the default one."""
        self._graph._run(self, feed_dict, session)

    def __repr__(self) -> str:
        return f"Operation({self._name!r}, type={self._type})"


class GraphTensor(Tensor):
    """A result of an op. It has a value only within a run."""

    def __init__(self, op: Operation, position: int, outline: Outline) -> None:
        self._op, self._position, self._graph, self._outline = op, position, op._graph, outline
        self._spec = outline.spec  # type: ignore[assignment]
        self._is_scalar = True  # So that `+=` rebinds.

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
        """The value, from a run in `session` or in the default one."""
        return self._graph._run(self, feed_dict, session)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"

    def __copy__(self) -> Tensor:
        return self

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        def is_size(item: Any) -> bool:
            return type(item) is int or (isinstance(item, GraphTensor) and item._outline.is_size)

        if ufunc not in _ON_SIZES or not all(map(is_size, operands)):
            return super()._operate(ufunc, *operands)
        if scope := replay_scope():
            return _ON_SIZES[ufunc](*(item if type(item) is int else scope.value_of(item) for item in operands))
        return self._graph._record(ufunc.__name__, lambda *sizes: Size(_ON_SIZES[ufunc](*sizes)), operands, {}, None)

    def _read(self) -> Tensor:
        scope = replay_scope()
        if scope is None or scope.graph is None:
            way_out = "Fetch it with Session.run or .eval(); in place of `if`, use np.where"
            raise TraceError(located(f"{self.name!r} belongs to a graph, and has a value only in a run. {way_out}"))
        if scope.graph is not self._graph:
            raise InvalidArgumentError(located(f"{self.name!r} belongs to another graph"))
        value = as_tensor(scope.value_of(self))
        return view_of(value, snapshot, lambda *_: refuse_write(), value._layout) if value.ndim else value

    def _write(self, new: Tensor) -> None:
        refuse_write()


class Outline:
    """What is known of a result while the graph is being built."""

    def __init__(self, spec: TensorSpec, constant: Array | None = None, is_size: bool = False) -> None:
        self.spec, self.constant = spec, constant
        #: It is the length of an axis. In a run it is a Python int, so it can serve in a shape.
        self.is_size = is_size


class Members(list[Any]):
    """A list that looks for tensors by identity, since `==` on them makes an op."""

    def _places(self, item: Any) -> list[int]:
        return [place for place, member in enumerate(self) if _is_same(member, item)]

    def __contains__(self, item: Any) -> bool:
        return bool(self._places(item))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and len(self) == len(other) and all(map(_is_same, self, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = None

    def count(self, item: Any) -> int:
        return len(self._places(item))

    def index(self, item: Any, *bounds: Any) -> int:
        return [_is_same(member, item) for member in self].index(True, *bounds)

    def remove(self, item: Any) -> None:
        del self[self.index(item)]


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b))
