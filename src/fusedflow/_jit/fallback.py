"""Running a compiled function as Python, and telling the user when that is where the time goes."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fusedflow._base.locations import brief, located, location_in, user_location
from fusedflow._jit.arguments import without_tensors
from fusedflow._jit.costs import Backoff
from fusedflow._jit.splitting import Activation, Ledger, Splitter
from fusedflow.errors import PerformanceWarning

R = TypeVar("R")

_SECONDS_BEFORE_WARNING = 0.1


class Fallback(Generic[R]):
    def __init__(self, fn: Callable[..., R], title: str, fastmath: bool) -> None:
        self.splitter = Splitter(fastmath)
        self._fn, self._title = fn, title
        self._has_warned = False

    def run(self, args: Any, kwargs: dict[str, Any], reason: str = "", splitting: Backoff | None = None) -> R:
        """Calls the function, split into regions if `splitting` says that this is worth a try.

        Args:
            reason: why it was not captured whole, with the line. With none, there is no warning.
        """
        fn, ledger = self._fn, Ledger()
        if splitting and splitting.is_due():
            fn = Activation(self.splitter, ledger, backoff=splitting).enter(fn)
            ledger.lap()
        result = fn(*args, **kwargs)
        ledger.leave_python()
        if reason and not self._has_warned:
            self._warn_if_slow(ledger, reason)
        converted: R = without_tensors(result, args, kwargs)
        return converted

    def _warn_if_slow(self, ledger: Ledger, reason: str) -> None:
        in_python = sum(ledger.in_python.values())
        if in_python <= ledger.in_kernels or in_python + ledger.in_kernels <= _SECONDS_BEFORE_WARNING:
            return
        self._has_warned = True
        slowest = max(ledger.in_python, key=ledger.in_python.__getitem__)
        location, reason = slowest[0].blame(slowest[1]) if slowest else (location_in(reason) or user_location(), reason)
        message = f"{self._title} spent {in_python:.2g} s in Python: {brief(reason, *location)}"
        warnings.warn_explicit(located(message, location), PerformanceWarning, *location)
