"""`ff.Graph`: named ops in the order of their creation, with scopes and collections."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.contexts import setting
from fusedflow._base.devices import DeviceSpec, requested_device, requesting
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._features.session.gradients import GraphTape
from fusedflow._features.session.names import NameCounter, as_name, check_name
from fusedflow._features.session.operation import GraphTensor, IdentityList, OpCall, Operation, OutputInfo
from fusedflow._features.session.probing import probe
from fusedflow._frontend.tracing.recording import DEFAULT_GRAPH, GraphMember
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, as_plain_array, exact_snapshot
from fusedflow._frontend.tracing.variable import Variable
from fusedflow.errors import DTypeError, FailedPreconditionError, InvalidArgumentError, NotFoundError

DEFAULT_SESSION: ContextVar[Any] = ContextVar("fusedflow_session", default=None)


class GraphKeys:
    """The standard names of collections, as in TensorFlow."""

    GLOBAL_VARIABLES = VARIABLES = "variables"
    TRAINABLE_VARIABLES = "trainable_variables"
    LOCAL_VARIABLES = "local_variables"
    WEIGHTS = "weights"
    BIASES = "biases"
    ACTIVATIONS = "activations"
    MODEL_VARIABLES = "model_variables"
    MOVING_AVERAGE_VARIABLES = "moving_average_variables"
    LOSSES = "losses"
    REGULARIZATION_LOSSES = "regularization_losses"
    SUMMARIES = "summaries"
    UPDATE_OPS = "update_ops"
    TRAIN_OP = "train_op"
    INIT_OP = "init_op"
    GLOBAL_STEP = "global_step"
    SAVERS = "savers"


class _Scope(NamedTuple):
    prefix: str = ""
    control: tuple[Operation, ...] = ()
    block: object = None


_SCOPES: ContextVar[Mapping[Graph, _Scope]] = ContextVar("fusedflow_scopes", default=MappingProxyType({}))


def _snapshot_argument(leaf: Any) -> Any:
    """Returns a snapshot of an argument, which later writes to the original do not affect."""
    if isinstance(leaf, Tensor):
        return leaf if isinstance(leaf, GraphTensor | Variable) else exact_snapshot(leaf)
    is_array = hasattr(type(leaf), "__array__") and not isinstance(leaf, np.generic)
    return as_plain_array(leaf).copy() if is_array else leaf


class Graph:
    """A set of ops for a Session to run. An op is added to it within `as_default()`, or if its inputs belong to it.

    Example:
        >>> with ff.Graph().as_default() as graph:
        ...     x = ff.placeholder(ff.float64, (None, 3), name="x")
        ...     y = np.tanh(x).sum(axis=1)
        >>> y.shape
        (None,)
        >>> graph.get_tensor_by_name("x:0") is x
        True
    """

    _tensor_class = GraphTensor

    def __init__(self) -> None:
        self._ops: dict[str, Operation] = {}
        self._collections: dict[Any, IdentityList] = {}
        self._names = NameCounter()
        self._finalized = False
        self._lock = threading.RLock()

    # Scopes

    def as_default(self) -> AbstractContextManager[Graph]:
        """Returns a context in which this thread's ops are added to the graph instead of being run."""
        return setting(DEFAULT_GRAPH, self)

    @property
    def _scope(self) -> _Scope:
        return _SCOPES.get().get(self, _Scope())

    def _with_scope(self, **changes: Any) -> AbstractContextManager[Any]:
        return setting(_SCOPES, {**_SCOPES.get(), self: self._scope._replace(**changes)})

    @contextmanager
    def name_scope(self, name: str | None) -> Iterator[str]:
        """Prefixes the names of new ops. A name that ends in "/" re-enters that scope; "" or None is the root."""
        prefix = ""
        if name is not None and name != "":
            check_name(name, self._scope.prefix)
            prefix = name if name.endswith("/") else self._unique(name) + "/"
        with self._with_scope(prefix=prefix):
            yield prefix

    def control_dependencies(self, control_inputs: Iterable[Any] | None) -> AbstractContextManager[Any]:
        """Returns a context whose new ops run after `control_inputs`. None clears the enclosing dependencies."""
        if control_inputs is None:
            return self._with_scope(control=(), block=None)
        if isinstance(control_inputs, GraphMember | str) or not isinstance(control_inputs, Iterable):
            raise DTypeError(located(f"control_dependencies takes a list of ops, not {type(control_inputs).__name__}"))
        return self._with_scope(control=tuple(dict.fromkeys([*self._scope.control, *map(self._op_of, control_inputs)])))

    def device(self, device_name: str | DeviceSpec | None) -> AbstractContextManager[Any]:
        """Returns a context that requests a device for new ops, as `ff.device` does."""
        return requesting(device_name)

    # Looking up

    def get_operations(self) -> list[Operation]:
        """Returns the graph's ops, in the order of their creation."""
        return list(self._ops.values())

    def get_operation_by_name(self, name: str) -> Operation:
        """Returns the op with a name such as "layer/add", or raises `NotFoundError`."""
        found = self._by_name(name, is_tensor=False)
        assert isinstance(found, Operation)
        return found

    def get_tensor_by_name(self, name: str) -> Tensor:
        """Returns the tensor with a name such as "layer/add:0", or raises `NotFoundError`."""
        found = self._by_name(name, is_tensor=True)
        assert isinstance(found, Tensor)
        return found

    def _by_name(self, name: str, is_tensor: bool | None = None) -> Operation | Tensor:
        if not isinstance(name, str):
            raise DTypeError(located(f"a name is a string, not {type(name).__name__}"))
        op_name, colon, position = name.partition(":")
        if is_tensor not in (None, bool(colon)) or (colon and not position.isdecimal()):
            example = f"an op is named like {op_name!r}, and its first result {op_name + ':0'!r}"
            raise InvalidArgumentError(
                located(f"{name!r} does not name {'an op' if is_tensor is False else 'a tensor'}: {example}")
            )
        op = self._ops.get(op_name)
        if op is None:
            raise NotFoundError(located(f"the graph has no op named {op_name!r}"))
        if colon and int(position) >= len(op._outputs):
            raise NotFoundError(located(f"the op {op_name!r} has {len(op._outputs)} results, so there is no {name!r}"))
        return op._outputs[int(position)] if colon else op

    def _member(self, item: Any) -> Any:
        """Returns the op or tensor of this graph that `item` is or names."""
        if isinstance(item, str):
            return self._by_name(item)
        if not isinstance(item, GraphMember) or item._graph is None:
            raise DTypeError(
                located(f"expected an op or a tensor of a graph, or its name, but got {type(item).__name__}")
            )
        if item._graph is not self:
            raise InvalidArgumentError(located(f"{item!r} belongs to another graph"))
        return item

    def _op_of(self, item: Any) -> Operation:
        member = self._member(item)
        return member if isinstance(member, Operation) else member.op

    # Collections

    def add_to_collection(self, name: Any, value: Any) -> None:
        """Appends `value` to the collection called `name`."""
        self._check_open()
        self.get_collection_ref(name).append(value)

    def add_to_collections(self, names: Any, value: Any) -> None:
        """Appends `value` once to each of the collections in `names`."""
        for name in [names] if isinstance(names, str) else dict.fromkeys(names):
            self.add_to_collection(name, value)

    def get_collection(self, name: Any, scope: str | None = None) -> list[Any]:
        """Returns a copy of a collection. `scope` is a regular expression for the start of an item's name."""
        items = self._collections.get(name, ())
        return IdentityList(i for i in items if scope is None or (hasattr(i, "name") and re.match(scope, i.name)))

    def get_collection_ref(self, name: Any) -> list[Any]:
        """Returns the collection itself, which may be changed in place."""
        return self._collections.setdefault(name, IdentityList())

    # Building

    def finalize(self) -> None:
        """Makes it an error to add anything, which catches ops that are made by mistake in a training loop."""
        self._finalized = True

    @property
    def finalized(self) -> bool:
        """Whether `finalize` has been called."""
        return self._finalized

    def _check_open(self) -> None:
        if self._finalized:
            raise FailedPreconditionError(located("the graph is finalized, so nothing can be added to it"))

    def _unique(self, name: str) -> str:
        with self._lock:
            return self._names.unique(self._scope.prefix + name)

    def _add(
        self,
        op_type: str,
        name: str | None,
        inputs: Sequence[Any] = (),
        control: Iterable[Operation] = (),
        output_infos: Sequence[OutputInfo] = (),
        call: OpCall | None = None,
        writes: Iterable[Variable] = (),
    ) -> Operation:
        self._check_open()
        scope, name = self._scope, as_name(op_type) if name is None else name
        check_name(name, scope.prefix)
        # Omit control edges that an input already implies. A variable's own op runs nothing, so it implies none.
        producers = [tensor.op for tensor in inputs if isinstance(tensor, GraphTensor)]
        inherited = set(producers).union(*(op._scope_control for op in producers))
        edges = dict.fromkeys([*control, *(op for op in scope.control if op not in inherited)])
        with self._lock:
            # As in TensorFlow, `name=scope` gives an op the name of the scope that was just opened.
            is_scope = name.endswith("/") and name[:-1] not in self._ops
            unique = name[:-1] if is_scope else self._unique(name.rstrip("/"))
            while unique in self._ops:
                unique = self._names.unique(unique)
            op = Operation(self, unique, op_type, inputs, list(edges), requested_device())
            op._call, op._writes, op._number = call, tuple(writes), len(self._ops)
            op._scope_control, op._block = frozenset(scope.control), scope.block
            op._outputs = tuple(self._tensor_class(op, position, info) for position, info in enumerate(output_infos))
            self._ops[unique] = op
        return op

    def _record(
        self, op_type: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], name: str | None
    ) -> Any:
        """Adds a call to the graph as one op. Returns its results as graph tensors, or the op if it has none."""
        call = OpCall(function, *map_leaves(_snapshot_argument, (tuple(args), kwargs)))
        inferred = probe(self, call, keeps_constant=op_type == "Const")
        output_infos = [leaf for leaf in leaves_of(inferred.result) if isinstance(leaf, OutputInfo)]
        if not output_infos and inferred.result is not None and not inferred.has_effects:
            return inferred.result  # A query such as np.ndim(x) needs no op.
        op = self._add(op_type, name, list(inferred.inputs), (), output_infos, call, inferred.writes)
        op._result_indices = [
            index for index, leaf in enumerate(leaves_of(inferred.result)) if isinstance(leaf, OutputInfo)
        ]
        op._reads = tuple(inferred.reads)
        for tape in active_tapes():
            if tape.home is self:
                tape.record(op)
        outputs = iter(op._outputs)
        return (
            map_leaves(lambda leaf: next(outputs) if isinstance(leaf, OutputInfo) else leaf, inferred.result)
            if output_infos
            else op
        )

    def _add_variable(
        self, variable: Variable, value: Any, name: str | None, collections: Iterable[str] | None
    ) -> None:
        if collections is None:
            collections = GraphKeys.GLOBAL_VARIABLES
        keys = [collections] if isinstance(collections, str) else list(collections)
        if variable.trainable:
            keys.append(GraphKeys.TRAINABLE_VARIABLES)
        with self.control_dependencies(None):
            op = self._add("Variable", name)
            variable._graph, variable._name, variable.op, op._outputs = self, op.name, op, (variable,)
            with self._with_scope(prefix=op.name + "/"):
                variable.initializer = variable.assign(value).op
        self.add_to_collections(keys, variable)

    def _new_tape(self, watches_variables: bool) -> GraphTape:
        return GraphTape(self, watches_variables)

    def _run(self, fetch: Any, feed_dict: Any, session: Any) -> Any:
        session = session or DEFAULT_SESSION.get()
        if session is None:
            hint = "Use `with session.as_default():`, or pass session="
            raise InvalidArgumentError(located(f"there is no default session to run {fetch.name!r} in. {hint}"))
        return session.run(fetch, feed_dict)
