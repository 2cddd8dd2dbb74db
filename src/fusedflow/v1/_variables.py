"""Variables, and the scopes through which they are shared by name."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.contexts import setting
from fusedflow._base.locations import located
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow.errors import InvalidArgumentError, TraceError
from fusedflow.v1 import _arrays, initializers
from fusedflow.v1._graph import ComparedByIdentity, Tensor, as_sizes, building, get_default_graph, in_graph, op, tensor
from fusedflow.v1._shapes import indexable_shape, merged, static_shape


def _assignment(method: Callable[..., Any]) -> Any:
    def assign(self: Any, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True) -> Any:
        new = method(self, value, name)
        return new if read_value else new.op

    return assign


@op("StridedSliceAssign")
def _assign_part(ref: Any, index: Any, value: Any, name: Any = None) -> Any:
    new = ref.read_value().copy()
    new[index] = tensor(value, ref.dtype)
    return ref.assign(new)


class Variable(ComparedByIdentity, ff.Variable):
    """An `ff.Variable` with TensorFlow's signature. A Python number becomes a float32 or an int32."""

    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        collections: Any = None,
        validate_shape: bool = True,
        caching_device: Any = None,
        name: str | None = None,
        *,
        dtype: Any = None,
        expected_shape: Any = None,
        constraint: Any = None,
        use_resource: bool | None = None,
    ) -> None:
        self.constraint = constraint
        with building(initial_value):
            with ff.control_dependencies(None):
                value = initial_value() if callable(initial_value) else initial_value
                self.initial_value = _arrays.convert_to_tensor(value, dtype, "initial_value")
            super().__init__(self.initial_value, trainable is not False, name=name, collections=collections)

    shape = property(indexable_shape)
    get_shape = static_shape
    # A run that initializes two variables orders them, so an initial value may simply read another variable.
    value = initialized_value = ff.Variable.read_value
    # As with any tensor, `+=` only binds the name to a new op.
    __iadd__, __isub__ = ff.Tensor.__add__, ff.Tensor.__sub__
    __imul__, __itruediv__ = ff.Tensor.__mul__, ff.Tensor.__truediv__
    assign, assign_add, assign_sub = map(
        _assignment, (ff.Variable.assign, ff.Variable.assign_add, ff.Variable.assign_sub)
    )

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if isinstance(part, Tensor):
            part.assign = lambda value, name=None: _assign_part(self, index, value, name)  # type: ignore[attr-defined]
        return part

    def load(self, value: Any, session: Any = None) -> None:
        """Sets the value in a session, and adds no op."""
        self._graph._run(self.initializer, {self.initial_value: value}, session)


class _Reuse(enum.Enum):
    AUTO_REUSE = enum.auto()


AUTO_REUSE = _Reuse.AUTO_REUSE


@dataclass
class VariableScope:
    """The prefix and the defaults that `get_variable` uses."""

    reuse: Any = False
    name: str = ""
    initializer: Any = None
    regularizer: Any = None
    dtype: Any = np.float32
    custom_getter: Any = None
    original_name_scope: str = ""

    def reuse_variables(self) -> None:
        self.reuse = True

    def set_initializer(self, initializer: Any) -> None:
        self.initializer = initializer

    def set_regularizer(self, regularizer: Any) -> None:
        self.regularizer = regularizer

    def trainable_variables(self) -> list[Any]:
        return get_default_graph().get_collection(ff.GraphKeys.TRAINABLE_VARIABLES, self.name + "/")

    def global_variables(self) -> list[Any]:
        return get_default_graph().get_collection(ff.GraphKeys.GLOBAL_VARIABLES, self.name + "/")

    def _within(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


_OPEN: ContextVar[tuple[Any, VariableScope] | None] = ContextVar("fusedflow_variable_scope", default=None)


def get_variable_scope() -> VariableScope:
    graph, opened = get_default_graph(), _OPEN.get()
    scope: VariableScope = opened[1] if opened and opened[0] is graph else graph._shared.setdefault("", VariableScope())
    return scope


@contextmanager
def variable_scope(
    name_or_scope: str | VariableScope | None,
    default_name: str | None = None,
    values: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    *,
    reuse: Any = None,
    dtype: Any = None,
    custom_getter: Any = None,
    use_resource: bool | None = None,
    auxiliary_name_scope: bool = True,
) -> Iterator[VariableScope]:
    """Prefixes the names that `get_variable` is given. With `reuse`, which inner scopes inherit, they are shared."""
    with building(values):
        graph, outer = get_default_graph(), get_variable_scope()
    opened = graph._opened_scopes
    if name_or_scope is None:
        if default_name is None:
            raise InvalidArgumentError(located("a variable scope needs a name or a default name"))
        name_or_scope, serial = default_name, 0
        while outer._within(name_or_scope) in opened:
            name_or_scope = f"{default_name}_{(serial := serial + 1)}"
    base = (
        name_or_scope if isinstance(name_or_scope, VariableScope) else replace(outer, name=outer._within(name_or_scope))
    )
    given = {"reuse": reuse or None, "initializer": initializer, "regularizer": regularizer, "dtype": dtype}
    if custom_getter is not None:
        given["custom_getter"] = lambda getter, *args, **kwargs: custom_getter(
            functools.partial(base.custom_getter, getter) if base.custom_getter else getter, *args, **kwargs
        )
    scope = replace(base, **{key: value for key, value in given.items() if value is not None})
    before, last = set(opened), scope.name.rpartition("/")[2] if base is name_or_scope else str(name_or_scope)
    opened.add(scope.name)
    with graph.name_scope(last) if last and auxiliary_name_scope else nullcontext(graph._scope.prefix) as prefix:
        scope.original_name_scope = base.original_name_scope if base is name_or_scope else prefix
        try:
            with setting(_OPEN, (graph, scope)):
                yield scope
        finally:
            # Default names start again when the scope is next opened, so that a second call finds the first one's.
            opened -= {name for name in opened if name.startswith(scope.name + "/")}
            if base is name_or_scope:
                opened |= before


@in_graph
def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool | None = None,
    collections: Any = None,
    *,
    validate_shape: bool = True,
    use_resource: bool | None = None,
    custom_getter: Any = None,
    constraint: Any = None,
) -> Any:
    """Makes a variable with this name in the current variable scope, or finds it if the scope reuses variables."""
    scope = get_variable_scope()
    getter = custom_getter or scope.custom_getter or operator.call
    options = {"initializer": initializer, "regularizer": regularizer, "trainable": trainable, "constraint": constraint}
    return getter(
        _named_variable, name=scope._within(name), shape=shape, dtype=dtype, collections=collections, **options
    )


@in_graph
def _named_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool | None = None,
    collections: Any = None,
    constraint: Any = None,
) -> Variable:
    graph, scope = get_default_graph(), get_variable_scope()
    shape = (shape,) if isinstance(shape, int) else as_sizes(shape)
    if (found := graph._shared.get(name)) is not None:
        if not scope.reuse:
            raise InvalidArgumentError(
                located(f"the variable {name!r} already exists. Share it with reuse=tf.AUTO_REUSE")
            )
        merged(found.shape, shape)
        if dtype is not None and found.dtype != dtype:
            raise InvalidArgumentError(located(f"the variable {name!r} holds {found.dtype}, not {np.dtype(dtype)}"))
        return found  # type: ignore[no-any-return]
    if scope.reuse is True:
        raise InvalidArgumentError(located(f"the variable {name!r} does not exist, so it cannot be reused"))
    if current_trace():
        raise TraceError(located(f"make the variable {name!r} before the function that uses it"))
    with graph.name_scope(None), graph.control_dependencies(None):
        with graph.name_scope(f"{name}/Initializer/"):
            value = _initial_value(name, shape, dtype, scope.initializer if initializer is None else initializer, scope)
        variable = graph._shared[name] = Variable(value, trainable, collections, name=name, constraint=constraint)
        with graph.name_scope(f"{name}/Regularizer/"):
            if (regularizer := regularizer or scope.regularizer) and (penalty := regularizer(variable)) is not None:
                graph.add_to_collection(ff.GraphKeys.REGULARIZATION_LOSSES, penalty)
    return variable


def _initial_value(name: str, shape: Any, dtype: Any, initializer: Any, scope: VariableScope) -> Any:
    if initializer is not None and not callable(initializer):
        if shape is not None:
            raise InvalidArgumentError(located(f"the variable {name!r} is given a value, so it takes no shape"))
        return _arrays.convert_to_tensor(initializer, dtype)
    if initializer is None:
        initializer = initializers.glorot_uniform if np.dtype(dtype or scope.dtype).kind == "f" else initializers.zeros
    if "shape" not in inspect.signature(initializer).parameters and initializer.__module__ == initializers.__name__:
        initializer = initializer()
    if shape is None and not inspect.signature(initializer).parameters:
        return _arrays.convert_to_tensor(initializer(), dtype)
    if shape is None or None in shape:
        raise InvalidArgumentError(located(f"the new variable {name!r} needs a whole shape, not {shape}"))
    whole = {"partition_info": None} if "partition_info" in inspect.signature(initializer).parameters else {}
    return initializer(list(shape), dtype=dtype or scope.dtype, **whole)


def make_template(name_: str, func_: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
    """Returns a function whose first call makes its variables, in a scope of their own. Later calls share them."""
    own: list[VariableScope] = []

    def call(*args: Any, **more: Any) -> Any:
        with variable_scope(own[0], reuse=True) if own else variable_scope(None, name_) as scope:
            own[:] = own or [scope]
            return func_(*args, **kwargs | more)

    return call


@in_graph
def assign(ref: Any, value: Any, validate_shape: Any = None, use_locking: Any = None, name: Any = None) -> Any:
    return ref.assign(value, name=name)


@in_graph
def assign_add(ref: Any, value: Any, use_locking: Any = None, name: Any = None) -> Any:
    return ref.assign_add(value, name=name)


@in_graph
def assign_sub(ref: Any, value: Any, use_locking: Any = None, name: Any = None) -> Any:
    return ref.assign_sub(value, name=name)


def _scatter(op_type: str, write: Any) -> Any:
    @op(op_type)
    def scatter(ref: Any, indices: Any, updates: Any, use_locking: bool = False, name: Any = None) -> Any:
        new = ref.read_value().copy()
        write(new, _arrays.checked_indices(indices, len(new)), tensor(updates, ref.dtype))
        return ref.assign(new)

    return scatter


scatter_update = _scatter("ScatterUpdate", operator.setitem)
scatter_add, scatter_sub = _scatter("ScatterAdd", np.add.at), _scatter("ScatterSub", np.subtract.at)
