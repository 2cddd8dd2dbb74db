"""From a traced graph to something that runs."""

from collections.abc import Mapping, Sequence

from fusedflow.compiler.report import Names, Report, make_report
from fusedflow.fusion.program import fuse
from fusedflow.ir.graph import Graph
from fusedflow.ir.spec import Shape
from fusedflow.passes.common_subexpressions import merge_common_subexpressions
from fusedflow.passes.dead_code import remove_dead_code
from fusedflow.passes.folding import fold_constants, simplify
from fusedflow.passes.identity import remove_identities
from fusedflow.passes.loops import tidy_loops
from fusedflow.passes.outputs import give_outputs_own_memory
from fusedflow.runtime.plan import make_plan
from fusedflow.runtime.scheduler import Plan

# Each pass, with what the report calls the nodes that it removes.
PASSES = (
    (remove_identities, "identity"),
    (fold_constants, "constant"),
    (simplify, None),
    (merge_common_subexpressions, "duplicate"),
)


def _rewritten(graph: Graph) -> tuple[Graph, dict[str, int]]:
    live = remove_dead_code(graph)
    removed = {"unused": len(graph.nodes) - len(live.nodes)}
    for run, cause in PASSES:
        graph, live = live, remove_dead_code(run(live))
        if cause:
            removed[cause] = len(graph.nodes) - len(live.nodes)
    return live, removed


def optimize(graph: Graph) -> tuple[Graph, dict[str, int]]:
    """The optimised graph, and how many nodes went for each cause."""
    graph, removed = _rewritten(graph)
    return give_outputs_own_memory(tidy_loops(graph, lambda body: _rewritten(body)[0])), removed


def compile_graph(
    graph: Graph, input_strides: Sequence[Shape], fastmath: bool = False, in_place: Mapping[int, int] | None = None
) -> Plan:
    """`in_place` names the inputs that the plan may write to, each with the output that belongs there."""
    return make_plan(fuse(optimize(graph)[0], input_strides, in_place or {}), fastmath)


def explain_graph(graph: Graph, input_strides: Sequence[Shape], in_place: Mapping[int, int], names: Names) -> Report:
    optimized, removed = optimize(graph)
    return make_report(names, fuse(optimized, input_strides, in_place), removed)
