"""What is known of a trace's integer scalars. A check that this shows cannot fail is never recorded."""

from collections.abc import Hashable

import numpy as np

from fusedflow._base.sizes import example
from fusedflow._base.walks import postorder
from fusedflow._frontend.tracing.predicates import MOVE
from fusedflow._ir.graph import Value
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import is_view
from fusedflow._ir.ranges import Bounds, Linear, Ranges
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, select, unknown
from fusedflow._ir.structural import uniform_constant


def _is_integer(value: Value) -> bool:
    return not value.spec.shape and value.spec.dtype.kind in "biu"


def _operands(value: Value) -> tuple[Value, ...]:
    node = value.node
    is_followed = node.op is MOVE or is_view(node) or isinstance(node.op.kind, Elementwise)
    return node.inputs if is_followed and all(map(_is_integer, node.inputs)) else ()


class Intervals:
    """Turns values into scalar expressions, which `ranges` analyzes."""

    def __init__(self) -> None:
        self.ranges = Ranges()
        self._exprs: dict[Value, Expr] = {}
        #: For a Python int whose computation has checks for overflow: its low 64 bits, computed without them.
        self.low_bits: dict[Value, Value] = {}
        self._shared: dict[Hashable, Expr] = {}

    def declare(self, value: Value, start: Value | int, stop: Value | int) -> None:
        """Notes that an int64 is at least `start`, and less than `stop`."""
        bounds = (
            literal(end, np.asarray(example(end)).dtype) if isinstance(end, int) else self.expr(end)
            for end in (start, stop)
        )
        self._exprs[value] = Expr("unknown", (), INT64, Bounds(*bounds))

    def form(self, value: Value) -> Linear:
        return self.ranges.form(self.expr(value))

    def expr(self, root: Value) -> Expr:
        for value in () if root in self._exprs else postorder([root], _operands, self._exprs):
            self._exprs[value] = self._derive(value)
        return self._exprs[root]

    def _derive(self, value: Value) -> Expr:
        node, dtype = value.node, value.spec.dtype
        operands = [self._exprs[operand] for operand in _operands(value)]
        if (constant := uniform_constant(value)) is not None:
            return self._shared.setdefault((dtype, (own := literal(constant, dtype)).payload), own)
        if not operands:
            return unknown(dtype)
        if node.op is MOVE:
            return select(unknown(BOOL), *operands)
        if not isinstance(node.op.kind, Elementwise):
            return operands[0]
        return self._shared.setdefault(
            (node.op, *operands, *node.attrs.items()), node.op.kind.body(*operands, **node.attrs)
        )
