"""Makes `While` loops interruptible.

A loop may be brief or endless. It starts with the GIL held, releases it after some work, and then checks for Ctrl-C
periodically.
"""

from llvmlite import ir

from fusedflow._compiler.backends.cpu.abi import RAISED
from fusedflow._compiler.backends.cpu.function_builder import FunctionBuilder
from fusedflow._compiler.backends.cpu.primitives import I32, I64, call

# The unit is points times `Nest.cost`. Reacquiring the GIL from a busy thread takes 5 ms, so checks are rare.
_BEFORE_RELEASE, _BETWEEN_CHECKS = 300_000, 300_000_000


class Interrupts:
    def __init__(self, code: FunctionBuilder, error: ir.Value) -> None:
        self._builder, self._error = code.builder, error
        #: The work left until the next check, and the saved `PyThreadState` (0 while the GIL is held).
        self._budget, self._thread = code.alloca(I64), code.alloca(I64)
        code.entry.store(I64(_BEFORE_RELEASE), self._budget)
        code.entry.store(I64(0), self._thread)

    def charge(self, work: ir.Value) -> None:
        """Subtracts `work` from the budget. When that runs out, checks for signals and releases the GIL."""
        builder = self._builder
        budget = builder.sub(builder.load(self._budget, typ=I64), work)
        builder.store(budget, self._budget)
        with builder.if_then(builder.icmp_signed("<", budget, I64(0)), likely=False):
            builder.store(I64(_BETWEEN_CHECKS), self._budget)
            self.reacquire_gil()
            has_raised = builder.icmp_signed("!=", call(builder, "PyErr_CheckSignals", I32, []), I32(0))
            with builder.if_else(has_raised) as (raised, no_signal):
                with raised:
                    builder.store(I64(RAISED), self._error)
                with no_signal:
                    builder.store(call(builder, "PyEval_SaveThread", I64, []), self._thread)

    def reacquire_gil(self) -> None:
        """Reacquires the GIL if it was released."""
        builder = self._builder
        thread = builder.load(self._thread, typ=I64)
        with builder.if_then(builder.icmp_signed("!=", thread, I64(0))):
            call(builder, "PyEval_RestoreThread", ir.VoidType(), [thread])
            builder.store(I64(0), self._thread)
