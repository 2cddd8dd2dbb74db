"""Running a compiled function as Python, and telling the user when that is where the time goes."""

import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fusedflow._base.config import current_options
from fusedflow._base.locations import Location, first_sentence, located, location_in, user_location
from fusedflow._jit.arguments import without_tensors
from fusedflow._jit.costs import Backoff
from fusedflow._jit.splitting import Activation, Ledger, Splitter
from fusedflow.errors import PerformanceWarning

R = TypeVar("R")

_SECONDS_BEFORE_WARNING = 0.1
_OWN_FRAMES, _SHALLOW = 6, 8
_LIMIT_LOCK = threading.Lock()


def _raise_recursion_limit(by: int) -> None:
    if by:
        with _LIMIT_LOCK:
            sys.setrecursionlimit(sys.getrecursionlimit() + by)


class Fallback(Generic[R]):
    def __init__(self, fn: Callable[..., R], title: str, fastmath: bool) -> None:
        self.splitter = Splitter(fastmath)
        self._fn, self._title = fn, title
        self._has_warned = False
        self._depth = 0

    def run(self, args: Any, kwargs: dict[str, Any], reason: str = "", splitting: Backoff | None = None) -> R:
        """Calls the function, split into regions if `splitting` says that this is worth a try.

        Args:
            reason: why it was not captured whole, with the line. With none, there is no warning.
        """
        fn, ledger = self._fn, Ledger()
        if splitting and splitting.is_due():
            if not self._depth:
                self.splitter.budget.count_call()
            fn = Activation(self.splitter, ledger, backoff=splitting).enter(fn)
            ledger.lap()
        self._depth += 1
        # In a recursive function, our own frames must not use up the user's limit.
        extra = _OWN_FRAMES if self._depth > _SHALLOW else 0
        _raise_recursion_limit(extra)
        try:
            result = fn(*args, **kwargs)
        finally:
            self._depth -= 1
            _raise_recursion_limit(-extra)
        ledger.leave_python()
        if reason and not self._has_warned and current_options().jit:
            self._warn_if_slow(ledger, reason)
        converted: R = without_tensors(result, args, kwargs)
        return converted

    def _warn_if_slow(self, ledger: Ledger, reason: str) -> None:
        in_python = sum(ledger.in_python.values())
        if in_python <= ledger.in_kernels or in_python + ledger.in_kernels <= _SECONDS_BEFORE_WARNING:
            return
        slowest = max(ledger.in_python, key=ledger.in_python.__getitem__)
        location, reason = slowest[0].blame(slowest[1]) if slowest else (None, reason)
        self.warn_once(reason, f"spent {in_python:.2g} s in Python", location)

    def warn_once(self, reason: str, symptom: str, location: Location | None = None) -> None:
        if self._has_warned:
            return
        self._has_warned, location = True, location or location_in(reason) or user_location()
        message = f"{self._title} {symptom}: {first_sentence(reason, *location)}"
        warnings.warn_explicit(located(message, location), PerformanceWarning, *location)
