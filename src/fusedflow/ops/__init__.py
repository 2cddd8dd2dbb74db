"""The built-in ops, a file per family. This module is the plugin that registers them."""

from collections.abc import Callable

from fusedflow.ir import structural
from fusedflow.ir.op import Op
from fusedflow.ops import effects, elementwise, linalg, reductions, shaping, transcendental
from fusedflow.registry import hookimpl


@hookimpl
def fusedflow_register_ops(register: Callable[[Op], None]) -> None:
    for family in (structural, elementwise, transcendental, shaping, reductions, linalg, effects):
        for op in family.OPS:
            register(op)
