"""Decides whether a loop becomes one kernel, or is run by Python with a plan for its body."""

from collections.abc import Iterator

from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._compiler.fusion.nests import SHORT, Buffer, LoopStep, NotFused
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Concatenation, Elementwise, Loop, Overwrite, Reduction
from fusedflow._ir.properties import is_fused, is_view, node_cost
from fusedflow._ir.spec import Array, element_strides
from fusedflow._ir.structural import CONSTANT

# With more array work than this in one iteration, tiling gains more than Python's overhead costs.
_MOST_WORK = 300_000
# The most code in the body, in the units of `node_cost`. This bounds compile time.
_MOST_CODE = 20_000
# Each piece of a concatenation gets loops of its own, whereas a plan reads it where it lies.
_PIECE = 500


def _nodes_within(loop: Node) -> Iterator[Node]:
    for node in loop.attrs["body"].nodes:
        yield node
        if isinstance(node.op.kind, Loop):
            yield from _nodes_within(node)


def _work(node: Node) -> int:
    kind = node.op.kind
    if isinstance(kind, Overwrite | Reduction):
        return 3 * node.inputs[isinstance(kind, Overwrite)].spec.size
    return node.specs[0].size * node_cost(node) if isinstance(kind, Elementwise) and node.inputs else 0


def _code(node: Node) -> int:
    if isinstance(node.op.kind, Concatenation) and node.specs[0].size > SHORT**2:
        return _PIECE * len(node.inputs)
    return node_cost(node) if isinstance(node.op.kind, Elementwise) else 0


def _is_native(node: Node) -> bool:
    if not node.inputs or is_view(node) or isinstance(node.op.kind, Loop):
        return bool(node.specs) and all(spec.size for spec in node.specs)
    return is_fused(node)


def make_loop_kernel(step: LoopStep, constants: dict[Buffer, Array]) -> LoopKernel | NotFused:
    """Makes one kernel of a loop if it can, and then adds the constants of its body to `constants`."""
    nodes = list(_nodes_within(step.node))
    if foreign := [node for node in nodes if not _is_native(node)]:
        return NotFused(f"NumPy runs {next((n for n in foreign if n.inputs), foreign[0]).op.name} in its body")
    if sum(map(_work, nodes)) > _MOST_WORK:
        return NotFused("its body works on large arrays")
    if sum(map(_code, nodes)) > _MOST_CODE:
        return NotFused("its body would be slow to compile as one kernel")
    tables = {node: node.attrs["value"] for node in nodes if node.op is CONSTANT and node.specs[0].size > 1}
    own = {Buffer(Value(node), element_strides(table)): table for node, table in tables.items()}
    constants.update(own)
    return LoopKernel(
        inputs=tuple(dict.fromkeys((*step.inputs, *own))),
        outputs=step.outputs,
        nodes=(step.node,),
        reasons=("a loop is a kernel of its own",),
        invariants=step.inputs,
        constants=tuple(own),
        work=sum(map(_work, nodes)) * (step.node.attrs["steps"] or 0),
    )
