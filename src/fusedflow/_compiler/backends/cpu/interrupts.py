"""A loop may run for a moment or for ever. It starts with the GIL, lets go of it, and now and then heeds Ctrl-C."""

from typing import Any

from llvmlite import ir

from fusedflow._compiler.backends.cpu.abi import RAISED
from fusedflow._compiler.backends.cpu.code import Code
from fusedflow._compiler.backends.cpu.primitives import I32, I64, call

# In points times `Nest.cost`. Getting the GIL back from a busy thread takes 5 ms, so it is done seldom.
_BEFORE_RELEASE, _BETWEEN_CHECKS = 300_000, 300_000_000


class Interrupts:
    def __init__(self, code: Code, error: Any) -> None:
        self._builder, self._error = code.builder, error
        #: The work left until the next check, and the thread's state while the GIL is released.
        self._fuel, self._thread = code.slot(I64), code.slot(I64)
        code.preamble.store(I64(_BEFORE_RELEASE), self._fuel)
        code.preamble.store(I64(0), self._thread)

    def spend(self, work: Any) -> None:
        builder = self._builder
        fuel = builder.sub(builder.load(self._fuel, typ=I64), work)
        builder.store(fuel, self._fuel)
        with builder.if_then(builder.icmp_signed("<", fuel, I64(0)), likely=False):
            builder.store(I64(_BETWEEN_CHECKS), self._fuel)
            self.finish()
            has_raised = builder.icmp_signed("!=", call(builder, "PyErr_CheckSignals", I32, []), I32(0))
            with builder.if_else(has_raised) as (raised, carrying_on):
                with raised:
                    builder.store(I64(RAISED), self._error)
                with carrying_on:
                    builder.store(call(builder, "PyEval_SaveThread", I64, []), self._thread)

    def finish(self) -> None:
        """Takes the GIL back."""
        builder = self._builder
        thread = builder.load(self._thread, typ=I64)
        with builder.if_then(builder.icmp_signed("!=", thread, I64(0))):
            call(builder, "PyEval_RestoreThread", ir.VoidType(), [thread])
            builder.store(I64(0), self._thread)
