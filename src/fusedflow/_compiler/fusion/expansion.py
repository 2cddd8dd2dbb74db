"""Replaces NumPy steps by their native forms, wherever that gives one kernel. It runs in the launching process."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fusedflow._compiler.fusion.loop_kernels import why_not_a_kernel
from fusedflow._compiler.fusion.mapped import fuse_into_mapped_ops
from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.loops import optimized_loop
from fusedflow._ir.graph import DataflowGraph, Node, Value, rewrite
from fusedflow._ir.op import Call, Loop, Op, Overwrite
from fusedflow._ir.properties import is_large_scatter, is_running_total
from fusedflow._ir.structural import CONSTANT, PARAMETER, UNSET

# A running total of no more elements than this is left as a loop, which may join the loops round it.
_FEW_ELEMENTS = 1024
# Neighbouring threads of a GPU read neighbouring elements only if the totals run across the last axis.
_FEWEST_GPU_TOTALS, _LONGEST_ACROSS_THREADS, _LONGEST_ALONG_THREADS = 4096, 128, 16
# Longer blocks scatter a warp's reads, and shorter ones need more levels.
_GPU_BLOCK = 8
# It is only ever compiled, so it needs no evaluation.
_ONCE = Op("once", NotImplemented, lambda *specs, body, **_: specs[: len(body.outputs)], Loop())


def expand_numpy_steps(graph: DataflowGraph, optimize: Callable[[DataflowGraph], DataflowGraph]) -> DataflowGraph:
    """A step in a loop is expanded if all of the loop then is native. Any other may become a loop that runs once.

    So does a large scatter, since only a native loop can be shared by destination.
    """

    def native(node: Node) -> list[Value] | None:
        if node.op.fuses_as and _has_many_totals(node):
            return _as_nest(node)
        needs_loop = isinstance(node.op.kind, Call) or is_large_scatter(node)
        if not (needs_loop or isinstance(node.op.kind, Loop) or (node.op.expand and not node.op.expands_in_loops_only)):
            return None
        loop = node if isinstance(node.op.kind, Loop) else _as_loop(node)
        if (body := _expanded(loop.attrs["body"])) is loop.attrs["body"] and not needs_loop:
            return None
        results = optimized_loop(loop, body, optimize)
        return None if why_not_a_kernel(results[0].node) else results[loop is not node :]

    new = rewrite(fuse_into_mapped_ops(graph), native)
    return graph if new is graph else remove_dead_code(new)


def fuse_totals_on_gpu(graph: DataflowGraph) -> DataflowGraph:
    """Gives each running total a thread. Unless there are many short ones, they are first split into blocks."""

    def rule(node: Node) -> list[Value] | None:
        if not is_running_total(node) or node.op.kind:
            return None
        shape, axis = node.specs[0].shape, node.attrs["axis"]
        longest = _LONGEST_ACROSS_THREADS if math.prod(shape[axis:][1:]) >= SHORT else _LONGEST_ALONG_THREADS
        if shape[axis] <= (longest if math.prod(shape) >= _FEWEST_GPU_TOTALS * shape[axis] else _GPU_BLOCK):
            return _as_nest(node)
        assert node.op.fuses_as
        return node.op.fuses_as.in_blocks(node, _GPU_BLOCK) or _as_nest(node)

    new = rewrite(graph, rule)
    return graph if new is graph else fuse_totals_on_gpu(remove_dead_code(new))


def _as_nest(total: Node) -> list[Value]:
    return [total.derive(replace(total.op, kind=total.op.fuses_as), *total.inputs, **total.attrs)]


def _has_many_totals(node: Node) -> bool:
    """Tiles and threads need many running totals side by side. One alone is faster in a loop of its own."""
    spec = node.specs[0]
    length = spec.shape[node.attrs["axis"]]
    return bool(1 < length <= spec.size // SHORT and (length > 2 * SHORT or spec.size > _FEW_ELEMENTS))


def _expanded(graph: DataflowGraph) -> DataflowGraph:
    def rule(node: Node) -> list[Value] | None:
        if not isinstance(node.op.kind, Loop):
            return node.op.expand(node) if node.op.expand else None
        body = _expanded(node.attrs["body"])
        return None if body is node.attrs["body"] else list(replace(node, attrs={**node.attrs, "body": body}).results)

    new = rewrite(graph, rule)
    return new if new is graph else _expanded(new)  # An op's own body may have steps to expand.


def _as_loop(node: Node) -> Node:
    """A loop that runs once. Its carries are a flag and the node's results."""
    bare, kind = replace(node, control=()), node.op.kind
    updates = node.attrs["updates"] if isinstance(kind, Call) else int(isinstance(kind, Overwrite))
    true, false = (bare.derive(CONSTANT, value=np.array(flag)) for flag in (True, False))
    unset = [bare.derive(UNSET, spec=spec) for spec in node.specs[updates:]]
    operands = [true, *node.inputs[:updates], *unset, *node.inputs[updates:]]
    parameters = [bare.derive(PARAMETER, spec=value.spec) for value in operands]
    inner = replace(bare, inputs=(*parameters[1 : 1 + updates], *parameters[1 + len(node.specs) :]))
    inputs = tuple(value.node for value in parameters)
    body = DataflowGraph((*inputs, false.node, inner), inputs, (false, *inner.results))
    return node.derive(replace(_ONCE, name=node.op.name), *operands, body=body, repeats=False).node
