"""The built-in ops, with one file for each family. This module is the plugin that registers them."""

from collections.abc import Callable

from fusedflow._frontend.ops import (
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


@hookimpl
def fusedflow_register_ops(register: Callable[[Op], None]) -> None:
    fused = (structural, elementwise, transcendental, random, shaping, indexing, scatters, reductions)
    for family in (*fused, linalg, decompositions, sequences, calls, effects):
        for op in family.OPS:
            register(op)
