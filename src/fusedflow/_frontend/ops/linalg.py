"""Matrix multiplication: BLAS for large float matrices, and a fusible multiply-and-sum for the rest."""

from collections.abc import Sequence

import numpy as np

from fusedflow._base.devices import gpu_index
from fusedflow._frontend.ops.elementwise import CAST, OpList
from fusedflow._frontend.ops.product_costs import is_faster_fused
from fusedflow._frontend.ops.reductions import SUM
from fusedflow._frontend.ops.rules import Axes, all_batched, expansion
from fusedflow._frontend.ops.shaping import RESHAPE
from fusedflow._frontend.tracing.tensor import Tensor, apply
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import Expr, fusible_product
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import BROADCAST

# With a dimension this small, each element is reused too little to repay BLAS's packing.
_SKINNY = 4


def _term(a: Expr, b: Expr) -> Expr:
    return fusible_product(a, b) if a.is_float else arithmetic.multiply(a, b)


OPS = OpList()
# As in BLAS, the product may be contracted with the sum into a fused multiply-add.
_PRODUCT = OPS.op("product", np.multiply, lambda a, _: a, _term, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)


def _is_skinny(rows: int, inner: int, columns: int) -> bool:
    return rows <= _SKINNY or min(inner, columns) <= 2 * _SKINNY


def _as_sum(node: Node) -> Value | None:
    """Rewrites a matrix product as a multiply-and-sum, or returns None if BLAS would be faster."""
    a, b = node.inputs
    if a.spec.dtype == np.float16:
        wide = (node.derive(CAST, factor, dtype=np.dtype(np.float32)) for factor in (a, b))
        return node.derive(CAST, node.derive(MATMUL, *wide), dtype=a.spec.dtype)
    (*batch, rows, inner), columns = a.spec.shape, b.spec.shape[-1]
    is_faster = a.spec.dtype.kind == "f" and gpu_index(node.device) is None and is_faster_fused(a, b)
    if a.spec.dtype.kind in "fc" and not is_faster and not _is_skinny(rows, inner, columns):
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
