"""The built-in ops, with one file for each family. This module is the plugin that registers them."""

from collections.abc import Callable

from fusedflow._frontend.ops import (
    c_functions,
    calls,
    decompositions,
    effects,
    elementwise,
    indexing,
    linalg,
    random,
    reductions,
    scatters,
    sequences,
    shaping,
    transcendental,
)
from fusedflow._frontend.registry import hookimpl
from fusedflow._ir import structural
from fusedflow._ir.op import Op
from fusedflow._ir.rewrites import Rewrite


@hookimpl
def fusedflow_register_ops(register: Callable[[Op], None]) -> None:
    fused = (structural, elementwise, transcendental, c_functions, random, shaping, indexing, scatters, reductions)
    for family in (*fused, linalg, decompositions, sequences, calls, effects):
        for op in family.OPS:
            register(op)


@hookimpl
def fusedflow_register_rewrites(register: Callable[[Rewrite], None]) -> None:
    for rewrite in (*elementwise.REWRITES, *transcendental.REWRITES):
        register(rewrite)
