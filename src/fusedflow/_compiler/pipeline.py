"""From a traced graph to something that runs."""

from collections.abc import Mapping, Sequence

from fusedflow._compiler.fusion.program import Program, fuse
from fusedflow._compiler.passes.common_subexpressions import merge_common_subexpressions
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.folding import fold_constants, simplify
from fusedflow._compiler.passes.identity import remove_identities
from fusedflow._compiler.passes.loops import tidy_loops
from fusedflow._compiler.passes.outputs import give_outputs_own_memory
from fusedflow._compiler.runtime.plan import make_plan
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.spec import Shape

# Each pass, with what the report calls the nodes that it removes.
PASSES = (
    (remove_identities, "identity"),
    (fold_constants, "constant"),
    (simplify, None),
    (merge_common_subexpressions, "duplicate"),
)


def _rewritten(graph: DataflowGraph) -> tuple[DataflowGraph, dict[str, int]]:
    live = remove_dead_code(graph)
    removed = {"unused": len(graph.nodes) - len(live.nodes)}
    for run, cause in PASSES:
        graph, new = live, run(live)
        live = graph if new is graph else remove_dead_code(new)
        if cause:
            removed[cause] = len(graph.nodes) - len(live.nodes)
    return live, removed


def optimize(graph: DataflowGraph) -> tuple[DataflowGraph, dict[str, int]]:
    """The optimised graph, and how many nodes went for each cause."""
    graph, removed = _rewritten(graph)
    return tidy_loops(graph, lambda body: _rewritten(body)[0]), removed


def program_of(
    graph: DataflowGraph, input_strides: Sequence[Shape], in_place: Mapping[int, int]
) -> tuple[Program, dict[str, int]]:
    """For one CPU. `in_place` names the inputs that may be written to, each with the output that belongs there."""
    optimized, removed = optimize(graph)
    return fuse(give_outputs_own_memory(optimized), input_strides, in_place), removed


def compile_graph(
    graph: DataflowGraph,
    input_strides: Sequence[Shape],
    fastmath: bool = False,
    in_place: Mapping[int, int] | None = None,
) -> Plan:
    return make_plan(program_of(graph, input_strides, in_place or {})[0], fastmath)
