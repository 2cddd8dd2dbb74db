"""Loop invariants: the bounds of an integer that a native loop carries, such as `j` in `while j >= 0: j -= 1`."""

from __future__ import annotations

from typing import Any, NamedTuple

from fusedflow._base.walks import postorder
from fusedflow._frontend.ops.indexing import CHECKED_INDEX
from fusedflow._frontend.tracing.bounds import declare, interval, is_at_most, open_trace
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.graph import Value

# A bound beyond this is no more than the limit of all integers.
_USEFUL = 2**60


class CarryBounds(NamedTuple):
    """What a trip that goes round again leaves in a carry. They are found with no assumption about that carry."""

    low: int
    high: int
    never_falls: bool
    never_rises: bool

    @staticmethod
    def of(carry: Value, following: Tensor) -> CarryBounds:
        before = tensor_of(carry)
        return CarryBounds(*interval(following), is_at_most(before, following), is_at_most(following, before))

    def narrows_a_check(self, carry: Value) -> bool:
        """Whether they say anything, and an index that the current trace checks is computed from the carry."""
        if self.low < -_USEFUL and self.high > _USEFUL and not self.never_falls and not self.never_rises:
            return False
        checks = [node for node in open_trace().nodes if node.op is CHECKED_INDEX]
        return carry.node in postorder(checks, lambda node: [x.node for x in node.inputs if not x.spec.shape])

    def declare(self, carry: Value, start: Any) -> None:
        """Notes the range that a carry has on every trip, given the value that it starts with."""
        if start is not None:
            (low, high), (least, most) = interval(start), interval(own := tensor_of(carry))
            first = start if self.never_falls and low >= least else max(min(low, self.low), least)
            declare(own, first, start + 1 if self.never_rises and high < most else min(max(high, self.high), most) + 1)
