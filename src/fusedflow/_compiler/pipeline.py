"""The compiler's stages in order, from a traced graph to a plan. `run_stages` is the place to start reading.

To add a graph pass, write a function from graph to graph in `passes/`, and list it in `PASSES`.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusedflow._base.contexts import collecting_no_garbage, setting
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.loader import kernel_addresses
from fusedflow._compiler.backends.cpu.loop_kernels import why_not_native
from fusedflow._compiler.fusion.expansion import expand_numpy_steps, fuse_totals_on_gpu
from fusedflow._compiler.fusion.grouping import group_units
from fusedflow._compiler.fusion.lowering import lower
from fusedflow._compiler.fusion.machine import GPU, Machine
from fusedflow._compiler.fusion.materialization import choose_materialized
from fusedflow._compiler.fusion.nests import Buffer, LoopStep
from fusedflow._compiler.fusion.printing import format_groups, format_lowered, format_materialized, format_program
from fusedflow._compiler.fusion.program import Program, long_rows, make_program, worth_recomputing
from fusedflow._compiler.loops.grids import why_not_a_grid
from fusedflow._compiler.passes.checks import release_checks
from fusedflow._compiler.passes.common_subexpressions import merge_common_subexpressions
from fusedflow._compiler.passes.dead_code import remove_dead_code
from fusedflow._compiler.passes.folding import FIRED, apply_patterns, fold_constants, simplify
from fusedflow._compiler.passes.identity import remove_identities
from fusedflow._compiler.passes.loops import optimize_loops
from fusedflow._compiler.passes.outputs import give_outputs_own_memory
from fusedflow._compiler.passes.scatters import ready_scatters
from fusedflow._compiler.passes.superseded_loops import remove_superseded_loops
from fusedflow._compiler.runtime.plan import make_plan, schedule_kernels
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._ir.debug import check_graph, dump
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.rewrites import Rewrite, Tally
from fusedflow._ir.spec import Shape

#: The graph passes in order, each with the report's word for the nodes that it removes.
PASSES = (
    (remove_identities, "identity"),
    (remove_superseded_loops, None),
    (apply_patterns, None),
    (fold_constants, "constant"),
    (simplify, None),
    (merge_common_subexpressions, "duplicate"),
)


class Compilation(NamedTuple):
    program: Program
    removed: Tally
    #: `cpu_plan(fastmath)` runs the last two stages. A report does not need them, and a GPU has its own.
    cpu_plan: Callable[[bool], Plan]


def run_stages(
    graph: DataflowGraph,
    input_strides: Sequence[Shape],
    in_place: Mapping[int, int],
    *,
    is_optimized: bool = False,
    rebinds: bool = False,
    on_cpu: bool = True,
) -> Compilation:
    """Compiles a graph for one device.

    Args:
        graph: the graph to compile.
        input_strides: the strides of each input, in elements.
        in_place: for the position of each input that may be overwritten, that of the output which must end up in it.
        is_optimized: if true, skip the graph passes. A partition or a loop body has been through them already.
        rebinds: if true, an output of `in_place` may instead be returned in another array with the same strides.
        on_cpu: if false it is for a GPU, where Python runs each loop whose iterations depend on each other.
    """

    def compile_body(loop: LoopStep) -> Program:
        strides = [buffer.strides for buffer in (*loop.outputs, *loop.inputs)]
        body, carries = loop.node.attrs["body"], {at: at for at in range(len(loop.outputs))}
        return run_stages(body, strides, carries, is_optimized=True, rebinds=True, on_cpu=on_cpu).program

    # 1. Graph passes.
    removed: Tally = {}
    if not is_optimized:
        graph, removed = optimize(graph)
        graph = _run_pass(give_outputs_own_memory, graph)
    if on_cpu and (expanded := expand_numpy_steps(graph, _optimize_body)) is not graph:
        graph = check_graph("expand_numpy_steps", expanded)
    elif not on_cpu:
        graph = _run_pass(fuse_totals_on_gpu, graph)

    why_not_a_kernel = why_not_native if on_cpu else why_not_a_grid
    machine = Machine(host.vector_bytes(), *host.caches()) if on_cpu else GPU

    # Only grouping shows which values end up in memory. If some are better recomputed, fusion runs once more.
    recomputed: set[Node] = set()
    for _ in range(2):
        # 2. Materialization: which values get a loop nest of their own.
        materialized, optional = choose_materialized(graph, recomputed)
        dump("materialization", format_materialized, graph, materialized)

        # 3. Lowering: from nodes to loop nests over buffers.
        inputs = [Buffer(Value(node), strides) for node, strides in zip(graph.inputs, input_strides, strict=True)]
        lowered = lower(graph, inputs, materialized, in_place, rebinds, why_not_a_kernel)
        dump("lowering", format_lowered, graph, lowered)

        # 4. Grouping: which nests share a kernel.
        groups = group_units(lowered, machine)
        dump("grouping", format_groups, lowered, groups)

        # 5. Kernels: the final loops of each group, and the storage of each value.
        program, arrays = make_program(lowered, groups, compile_body, machine)
        dump("kernel construction", format_program, graph, program)

        stored = arrays if on_cpu else arrays | long_rows(program)
        if not (recomputed := worth_recomputing(lowered, stored, optional, machine)):
            break

    def cpu_plan(fastmath: bool) -> Plan:
        # 6. Scheduling: from each kernel to a statement tree.
        schedules = schedule_kernels(program)
        # 7. The plan: machine code for each tree, and a Python function that launches them.
        kernel_addresses(list(schedules.values()), fastmath)  # Together, they compile side by side.
        return make_plan(program, schedules, fastmath)

    return Compilation(program, removed, cpu_plan)


def optimize(graph: DataflowGraph) -> tuple[DataflowGraph, Tally]:
    """Runs the graph passes, on loop bodies too. Returns the new graph, and a tally of what they did."""
    with setting(FIRED, fired := Counter[Rewrite]()):
        graph, removed = _run_passes(check_graph("tracing", graph))
        graph = _with_scatter_loops(_run_pass(release_checks, graph))
        new = optimize_loops(graph, _optimize_body)
    return graph if new is graph else check_graph("optimize_loops", new), dict([*removed.items(), *fired.items()])


def _optimize_body(body: DataflowGraph) -> DataflowGraph:
    return _with_scatter_loops(_run_passes(check_graph("loop body extraction", body))[0])


def _with_scatter_loops(graph: DataflowGraph) -> DataflowGraph:
    """It follows the release of checks, since such a loop takes over those of its indices."""
    new = _run_pass(ready_scatters, graph)
    return graph if new is graph else _with_scatter_loops(_run_passes(new)[0])


def _run_passes(graph: DataflowGraph) -> tuple[DataflowGraph, dict[str, int]]:
    live = _run_pass(remove_dead_code, graph)
    removed = {"unused": len(graph.nodes) - len(live.nodes)}
    for run, cause in PASSES:
        graph, new = live, _run_pass(run, live)
        live = graph if new is graph else _run_pass(remove_dead_code, new)
        if cause:
            removed[cause] = len(graph.nodes) - len(live.nodes)
    return live, removed


def _run_pass(run: Callable[[DataflowGraph], DataflowGraph], graph: DataflowGraph) -> DataflowGraph:
    """A pass that changes nothing returns its argument, which need not be verified or printed again."""
    new = run(graph)
    return graph if new is graph else check_graph(run.__name__, new)


def program_of(
    graph: DataflowGraph, input_strides: Sequence[Shape], in_place: Mapping[int, int]
) -> tuple[Program, Tally]:
    """Returns what a report needs: the program for the CPU, and how many nodes were removed, by cause."""
    compilation = run_stages(graph, input_strides, in_place)
    return compilation.program, compilation.removed


def compile_graph(
    graph: DataflowGraph,
    input_strides: Sequence[Shape],
    fastmath: bool = False,
    in_place: Mapping[int, int] | None = None,
) -> Plan:
    """Runs every stage, for the CPU."""
    with collecting_no_garbage():
        return run_stages(graph, input_strides, in_place or {}).cpu_plan(fastmath)
