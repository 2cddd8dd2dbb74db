"""Estimates whether a matrix product is faster as a kernel or in BLAS.

Times are counted in BLAS's multiply-adds, so they scale with the machine. `make products` checks the first two.
"""

import platform

from fusedflow._ir.graph import Value
from fusedflow._ir.structural import view_base

# A kernel's multiply-add. Ours have been timed only on x86, and elsewhere BLAS may have a matrix unit.
_OURS = 1.05 if platform.machine().lower() in ("x86_64", "amd64") else 1.5
# What BLAS spends on each element beyond what a kernel does, in packing the factors and clearing the result.
_PER_ELEMENT = 20
# After a call, BLAS's idle threads spin, and slow the kernels that follow.
_CONTENTION = 1 << 26


def is_faster_fused(a: Value, b: Value) -> bool:
    products = a.spec.size * b.spec.shape[-1]
    elements = a.spec.size + b.spec.size + products // max(a.spec.shape[-1], 1)
    # BLAS computes only half of a matrix's product with its own transpose.
    is_symmetric = view_base(a) == view_base(b) and a.node.op is not b.node.op
    in_blas = products * (0.5 if is_symmetric else 1) + _PER_ELEMENT * elements + _CONTENTION
    return products * _OURS <= in_blas
