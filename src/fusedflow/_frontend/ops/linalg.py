"""Matrix multiplication: BLAS for large float matrices, and a fusible multiply-and-sum for the rest."""

import platform
from collections.abc import Sequence

import numpy as np

from fusedflow._base.devices import gpu_index
from fusedflow._frontend.ops.elementwise import CAST, OpList
from fusedflow._frontend.ops.reductions import SUM
from fusedflow._frontend.ops.rules import Axes, all_batched, expansion
from fusedflow._frontend.ops.shaping import RESHAPE, TRANSPOSE
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise, Op
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import Expr, fusible_product
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import BROADCAST, view_base

# With a dimension this small, each element is reused too little to repay BLAS's packing.
_SKINNY = 4
# Beyond this many multiplications, what fusion saves is a small part of the time. Our products have been timed only on
# x86, and elsewhere BLAS may have a matrix unit.
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_MOST_PRODUCTS = 1 << (31 if _IS_X86 else 27)
# BLAS computes only half of a matrix's product with its own transpose.
_MOST_SYMMETRIC = 1 << 27
# A right operand within these limits on its rows and size stays in cache. Any other must be packed for enough rows.
_LONGEST_SUM, _LARGEST_RIGHT, _ENOUGH_ROWS = 2048, 1 << 19, 256
# With a sum this short, a pass over the result is a large part of the work, however many rows there are.
_SHORT_SUM = 128
# A few rows or columns against a long table of vectors are as fast as in BLAS, however long the table is.
_THIN, _LONGEST_THIN_SUM = 128, 512
# With so few rows, reading the right operand is much of the work, and BLAS would first copy it.
_FEW_ROWS = 64


def _term(a: Expr, b: Expr) -> Expr:
    return fusible_product(a, b) if a.is_float else arithmetic.multiply(a, b)


OPS = OpList()
# As in BLAS, the product may be contracted with the sum into a fused multiply-add.
_PRODUCT = OPS.op("product", np.multiply, lambda a, _: a, _term, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)


def _as_sum(node: Node) -> Value | None:
    """Rewrites a matrix product as a multiply-and-sum, or returns None if BLAS would be faster."""
    a, b = node.inputs
    if a.spec.dtype == np.float16:
        wide = (node.derive(CAST, factor, dtype=np.dtype(np.float32)) for factor in (a, b))
        return node.derive(CAST, node.derive(MATMUL, *wide), dtype=a.spec.dtype)
    (*batch, rows, inner), columns = a.spec.shape, b.spec.shape[-1]
    is_skinny = rows <= _SKINNY or min(inner, columns) <= 2 * _SKINNY
    is_short = inner <= _LONGEST_SUM and inner * columns <= _LARGEST_RIGHT
    is_computed = any(isinstance(view_base(factor).node.op.kind, Elementwise) for factor in (a, b))
    is_well_packed = a.node.op is not TRANSPOSE and (rows >= _ENOUGH_ROWS or b.node.op is TRANSPOSE)
    is_symmetric = view_base(a) == view_base(b) and a.node.op is not b.node.op
    # Beside a kernel, BLAS's idle threads would spin and compete with ours.
    gains = is_short or is_computed or is_well_packed
    is_small = a.spec.size * columns <= (_MOST_SYMMETRIC if is_symmetric else _MOST_PRODUCTS) or inner <= _SHORT_SUM
    is_thin = inner <= _LONGEST_THIN_SUM and (columns <= _THIN or (rows <= _THIN and b.node.op is TRANSPOSE))
    is_flat = rows <= _FEW_ROWS and a.node.op is not TRANSPOSE and not is_symmetric and _IS_X86
    is_moderate = (is_thin or is_flat or (gains and is_small)) and gpu_index(node.device) is None
    if a.spec.dtype.kind in "fc" and not is_skinny and not (is_moderate and a.spec.dtype.kind == "f"):
        return None
    factors = (
        node.derive(BROADCAST, node.derive(RESHAPE, factor, shape=shape), shape=(*batch, rows, inner, columns))
        for factor, shape in ((a, (*batch, rows, inner, 1)), (b, (*batch, 1, inner, columns)))
    )
    return node.derive(SUM, node.derive(_PRODUCT, *factors), axes=(len(batch) + 1,))


def _batched(inputs: Sequence[Tensor], axes: Axes) -> tuple[Tensor, int]:
    a, b = inputs
    # If only one operand is batched, one tall product is faster than a stack of small ones.
    if axes[1] is None and b.ndim == 2:
        return a @ b, 0
    if axes[0] is None and a.ndim == 2:
        return (b.mT @ a.mT).mT, 0
    return apply(MATMUL, *all_batched(inputs, axes)), 0


# Both operands are stacks of matrices, with equal batch axes and dtypes.
MATMUL: Op = Op(
    "matmul",
    np.matmul,
    lambda a, b: Spec((*a.shape[:-1], b.shape[-1]), a.dtype),
    simplify=_as_sum,
    expand=expansion,
    expands_in_loops_only=True,
    library=lambda xp, a, b: xp.matmul(a, b),
    gradient=(lambda g, y, a, b: apply(MATMUL, g, b.mT), lambda g, y, a, b: apply(MATMUL, a.mT, g)),
    batch=_batched,
)

OPS.append(MATMUL)
