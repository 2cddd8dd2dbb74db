"""The ops that give a graph its structure, which the compiler itself makes and removes."""

from typing import NoReturn

import numpy as np

from fusedflow.ir.graph import Value
from fusedflow.ir.op import Elementwise, Op, View
from fusedflow.ir.spec import Array, Shape, Spec, dense_strides


def _unfed(*, spec: Spec) -> NoReturn:
    raise AssertionError(f"a {spec} parameter was given no value")


def _broadcast_map(operand: Shape, /, *, shape: Shape) -> tuple[int, Shape]:
    strides = (0 if size == 1 else stride for size, stride in zip(operand, dense_strides(operand), strict=True))
    return 0, (0,) * (len(shape) - len(operand)) + tuple(strides)


PARAMETER = Op("parameter", _unfed, lambda *, spec: spec)
CONSTANT = Op("constant", lambda *, value: value, lambda *, value: Spec(value.shape, value.dtype))
IDENTITY = Op("identity", lambda x: x, lambda x: x, Elementwise(lambda x: x))
STOP_GRADIENT = Op("stop_gradient", lambda x: x, lambda x: x, Elementwise(lambda x: x))
COPY = Op("copy", lambda x: x.copy(), lambda x: x, Elementwise(lambda x: x))
BROADCAST = Op("broadcast", np.broadcast_to, lambda x, *, shape: Spec(shape, x.dtype), View(_broadcast_map))

OPS = (PARAMETER, CONSTANT, IDENTITY, STOP_GRADIENT, COPY, BROADCAST)


def under_views(value: Value) -> Value:
    """The value that `value` is a view of, or itself."""
    while isinstance(value.node.op.kind, View):
        value = value.node.inputs[0]
    return value


def uniform_constant(value: Value) -> Array | None:
    """The one constant that fills `value`, as a 0-d array, if there is one."""
    source = under_views(value)
    if source.node.op is CONSTANT and source.spec.size == 1:
        constant: Array = source.node.attrs["value"].reshape(())
        return constant
    return None
