"""An elementwise op whose body has loops or arrays. It expands to a loop over the elements, one in each lane."""

import contextvars
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from fusedflow._base.config import current_options, options
from fusedflow._frontend.control.lanes import map_by_loop
from fusedflow._frontend.ops.rules import Axes, all_batched, lower_to_function
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple
from fusedflow._frontend.transforms.batching import BatchedTensor
from fusedflow._frontend.transforms.bodies import inline
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Op
from fusedflow._ir.properties import may_fail
from fusedflow._ir.spec import Array, Spec
from fusedflow._jit.function import Function, own_function

_compiled = weakref.WeakKeyDictionary[DataflowGraph, Function[Any, Any]]()


def _for_each_element(each: DataflowGraph, *operands: Any) -> list[Any]:
    shape, size = operands[0].shape, operands[0].size
    if not size:
        return [operands[0].astype(y.spec.dtype) for y in each.outputs]
    if not shape and not each.effects:
        return inline(each, operands)
    results = map_by_loop(each, [BatchedTensor(x.reshape(size), 0) for x in operands], size)
    return [lanes.with_batch_axis(size).reshape(shape) for lanes in results]


def _run(each: DataflowGraph, threads: int, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """It is compiled in every mode, since NumPy would take each element by itself."""
    if each not in _compiled:
        _compiled[each] = own_function(functools.partial(_for_each_element, weakref.proxy(each)))
    with options(threads=threads, jit=True, check_nans=False):
        return tuple(_compiled[each](*arrays))


def mapped_op(name: str, body: DataflowGraph, **fields: Any) -> Op:
    """Makes the op for a scalar graph. Fusion may give a node a larger graph, as its attribute `each`."""

    def evaluate(*arrays: Array, each: DataflowGraph = body) -> tuple[Array, ...]:
        return contextvars.Context().run(_run, each, current_options().threads, arrays)

    def result(*specs: Spec, each: DataflowGraph = body) -> tuple[Spec, ...]:
        return tuple(Spec(specs[0].shape, y.spec.dtype) for y in each.outputs)

    def expand(node: Node) -> list[Value]:
        return lower_to_function(node, functools.partial(_for_each_element, node.attrs.get("each", body)))

    def batch(inputs: Sequence[Tensor], axes: Axes) -> tuple[list[Tensor], int]:
        return apply_multiple(op, *all_batched(inputs, axes)), 0

    can_fail = any(may_fail(node) for node in body.nodes if node.inputs)
    op = Op(name, evaluate, result, expand=expand, batch=batch, each=body, may_fail=can_fail, **fields)
    return op
