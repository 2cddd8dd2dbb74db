"""Decides whether a loop becomes one kernel, or is run by Python with a plan for its body."""

from collections.abc import Callable, Iterator

from fusedflow._compiler.fusion.nests import SHORT
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Call, Concatenation, Elementwise, Gather, Loop, Overwrite, Reduction
from fusedflow._ir.properties import is_fused, is_large_scatter, is_view, node_cost

# With more array work than this in one iteration, tiling gains more than Python's overhead costs.
_MOST_WORK = 300_000
# The most code in the body, in the units of `node_cost`. This bounds compile time.
_MOST_CODE = 20_000
# Each piece of a concatenation gets loops of its own, whereas a plan reads it where it lies.
_PIECE = 500


def nodes_within(loop: Node) -> Iterator[Node]:
    for node in loop.attrs["body"].nodes:
        yield node
        if isinstance(node.op.kind, Loop):
            yield from nodes_within(node)


def work_of(node: Node) -> int:
    kind = node.op.kind
    if isinstance(kind, Call):  # What it does not update in place is copied.
        return 2 * sum(
            value.spec.size for value in (*node.inputs[node.attrs["updates"] :], *node.results[node.attrs["updates"] :])
        )
    if isinstance(kind, Overwrite | Reduction) and not is_large_scatter(node):
        return 3 * node.inputs[isinstance(kind, Overwrite)].spec.size
    return node.specs[0].size * node_cost(node) if isinstance(kind, Elementwise) and node.inputs else 0


def _code(node: Node) -> int:
    if isinstance(node.op.kind, Concatenation) and node.specs[0].size > SHORT**2:
        return _PIECE * len(node.inputs)
    return node_cost(node) if isinstance(node.op.kind, Elementwise) else 0


def _is_native(node: Node) -> bool:
    if not node.inputs or is_view(node) or isinstance(node.op.kind, Loop | Call):
        return bool(node.specs) and all(spec.size for spec in node.specs)
    return is_fused(node)


def _seems_to_keep_rows_apart(loop: Node) -> bool:
    """Guesses from shapes alone whether a loop can be tiled in time. A wrong guess costs only speed."""
    nodes = [node for node in nodes_within(loop) if node.inputs and not is_view(node)]
    if not loop.attrs["repeats"] or not loop.attrs.get("is_counted"):
        return False
    rows = set()
    for node in nodes:
        kind, size = node.op.kind, max(value.spec.size for value in (*node.inputs, *node.results))
        is_long_sum = isinstance(kind, Reduction) and size > SHORT * node.specs[0].size
        if is_long_sum or isinstance(kind, Loop | Call) or (isinstance(kind, Concatenation) and size > SHORT**2):
            return False
        if isinstance(kind, Overwrite | Gather) and any(
            index.spec.shape for index in node.inputs[1 + isinstance(kind, Overwrite) :]
        ):
            return False
        computed = node.inputs[1] if isinstance(kind, Overwrite) else Value(node)
        rows |= {computed.spec.shape[0]} if computed.spec.size > SHORT**2 else set()
    carries = [spec for spec in loop.specs if spec.size > SHORT**2]
    return len(rows) == 1 and min(rows) >= 2 * SHORT and all(rows <= set(spec.shape) for spec in carries)


def why_not_a_kernel(loop: Node, can_be_tiled: Callable[[], bool] = lambda: False) -> str:
    """Why Python must run a loop, or "" if it need not."""
    nodes = list(nodes_within(loop))
    if foreign := [node for node in nodes if not _is_native(node)]:
        blamed = max(foreign, key=lambda node: (bool(node.inputs), not node.op.expand))
        return "its body works on large arrays" if blamed.op.expand else f"NumPy runs {blamed.op.name} in its body"
    is_large = sum(map(work_of, nodes)) > _MOST_WORK and not _seems_to_keep_rows_apart(loop)
    is_slow_to_compile = sum(map(_code, nodes)) > _MOST_CODE
    if is_large and (is_slow_to_compile or not can_be_tiled()):
        return "its body works on large arrays"
    return "its body would be slow to compile as one kernel" if is_slow_to_compile else ""
