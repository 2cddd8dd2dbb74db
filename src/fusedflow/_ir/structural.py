"""The ops that give a graph its structure, which the compiler itself makes and removes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from fusedflow._base.sizes import computed
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.op import Elementwise, Op, View
from fusedflow._ir.scalar.expr import unknown
from fusedflow._ir.spec import Array, Shape, Spec, dense_strides


def _unfed(*, spec: Spec) -> NoReturn:
    raise AssertionError(f"a {spec} parameter was given no value")


def _broadcast_map(operand: Shape, /, *, shape: Shape) -> tuple[int, Shape]:
    strides = (0 if size == 1 else stride for size, stride in zip(operand, dense_strides(operand), strict=True))
    return 0, (0,) * (len(shape) - len(operand)) + tuple(strides)


def _batched_broadcast(inputs: Any, _axes: Any, *, shape: Shape) -> tuple[Any, int]:
    size, *own = inputs[0].shape
    return np.broadcast_to(inputs[0].reshape(size, *[1] * (len(shape) - len(own)), *own), (size, *shape)), 0


def _first(x: Any, *_: Any) -> Any:
    return x


def _identity_op(name: str, **rules: Any) -> Op:
    return Op(name, _first, _first, Elementwise(_first), **rules)


PARAMETER = Op("parameter", _unfed, lambda *, spec: spec)
CONSTANT = Op("constant", lambda *, value: value, lambda *, value: Spec(value.shape, value.dtype))
IDENTITY = _identity_op("identity", marker=True, gradient=lambda g, *_: g)
STOP_GRADIENT = _identity_op("stop_gradient", marker=True, blocked=[0])
# Reads a variable. The operands are its value and its anchor, which derivatives use for all of its values.
READ = _identity_op("read", marker=True, blocked=[0], gradient=(None, lambda g, *_: g))
COPY = replace(
    _identity_op("copy", gradient=lambda g, *_: g), evaluate=lambda x: x.copy(), library=lambda _, x: x.copy()
)
# A copy that is in C order if it is stored, whatever the order of its operands.
ROW_MAJOR = replace(COPY, name="row_major")
# A barrier computes nothing, but no kernel spans it. Its dependents start only after its dependencies have succeeded.
BARRIER = Op("barrier", lambda: (), lambda: (), effectful=True)
BROADCAST = Op(
    "broadcast",
    np.broadcast_to,
    lambda x, *, shape: Spec(shape, x.dtype),
    View(_broadcast_map),
    gradient=lambda g, *_, shape: g,  # The backward pass sums every cotangent down to its operand's shape.
    linear=True,
    batch=_batched_broadcast,
    library=lambda xp, x, *, shape: xp.broadcast_to(x, shape),
)

# Each element equals its own position, so fusion treats this as an elementwise op with no operands.
IOTA = Op(
    "iota",
    lambda *, size: np.arange(size, dtype=np.int64),
    lambda *, size: Spec((size,), np.dtype(np.int64)),
    Elementwise(lambda *, size: unknown(np.dtype(np.int64))),
)
# An uninitialized array: the initial value of a loop carry that is written before it is read.
UNSET = Op("unset", lambda *, spec: np.zeros(*spec), lambda *, spec: spec, library=lambda xp, *, spec: xp.zeros(*spec))

# `after(flag, done)` is `flag`, once a loop has ended whose first result is `done`, which is then false. A loop that
# starts with such a flag may have the attribute `supersedes`: its first results, and its checks, are that other loop's.
AFTER = Op("after", lambda flag, done: flag & ~done, _first, Elementwise(lambda flag, done: flag & ~done))

OPS = (AFTER, PARAMETER, CONSTANT, IOTA, UNSET, IDENTITY, STOP_GRADIENT, READ, COPY, ROW_MAJOR, BROADCAST)


def view_base(value: Value) -> Value:
    """Returns the value that `value` is a view of, through any number of views, or `value` itself."""
    while isinstance(value.node.op.kind, View):
        value = value.node.inputs[0]
    return value


def _as_scalar(array: Array) -> Array:
    return np.asarray(array).reshape(())


def uniform_constant(value: Value) -> Array | None:
    """If `value` is one constant repeated, returns that constant as a 0-d array."""
    source = view_base(value)
    if source.node.op is CONSTANT and source.spec.size == 1:
        constant: Array = computed(_as_scalar, source.node.attrs["value"])
        return constant
    return None


def extract(
    nodes: Iterable[Node], outputs: Sequence[Value], effects: Iterable[Node] = (), inputs: Sequence[Node] = ()
) -> tuple[DataflowGraph, list[Value]]:
    """Makes a subgraph of `nodes`, in their order. Control edges from other nodes are dropped.

    Each value that comes from another node becomes a parameter after `inputs`. Those values are returned too.
    """
    new = {node: node for node in inputs}
    parameters: dict[Value, Node] = {}

    def inside(value: Value) -> Value:
        if value.node in new:
            return Value(new[value.node], value.position)
        if value not in parameters:
            parameters[value] = make_node(PARAMETER, (), {"spec": value.spec}, value.node.location)
        return Value(parameters[value])

    for node in nodes:
        if node not in new:
            new[node] = node.rewired(tuple(map(inside, node.inputs)), tuple(new[c] for c in node.control if c in new))
    results = tuple(map(inside, outputs))
    copies, every_input = list(new.values())[len(inputs) :], (*inputs, *parameters.values())
    graph = DataflowGraph((*every_input, *copies), every_input, results, tuple(new[node] for node in effects))
    return graph, list(parameters)
