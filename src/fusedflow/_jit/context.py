"""The circumstances of a call: scopes, options, NumPy's error state and debuggers."""

import contextvars
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._base.contexts import SUMMARY
from fusedflow._base.devices import ANYWHERE, CLUSTER, DeviceSpec, requested_device
from fusedflow._base.float_errors import ERROR_STATE
from fusedflow._frontend.tracing.recording import default_graph
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._ir.resident import Resident

#: These are bound once, because a warm call uses them.
current_error_state, summary = ERROR_STATE.get, SUMMARY.get
#: The latest error state that was found to raise nothing.
_lenient_state: object = None


#: Gives the name of the debugger that uses `sys.monitoring`, whose number is 0, or None.
_monitoring_debugger = functools.partial(sys.monitoring.get_tool, 0) if hasattr(sys, "monitoring") else type(None)
#: Whether a debugger, a profile or a coverage tool follows this thread.
is_watched: Callable[[], object] = sys.gettrace
if hasattr(sys, "monitoring"):
    is_watched = lambda: sys.gettrace() or _monitoring_debugger()  # noqa: E731
#: The profiler of the current call. It is the trace function too.
PROFILER: contextvars.ContextVar[Any] = contextvars.ContextVar("fusedflow_profiler", default=None)


def usual_threads(is_transform: bool = False) -> int:
    """The number of threads if a plan can be called directly, and otherwise 0. A transform never runs as Python."""
    threads: int
    threads, error_state = summary()
    if error_state is not current_error_state():
        options, is_scoped = (
            current_options(),
            current_trace() is not None or default_graph() is not None or active_tapes(),
        )
        is_usual = not is_scoped and requested_device() is ANYWHERE and options.jit and not options.check_nans
        threads = options.threads if is_usual and not PROFILER.get() else 0
        if not threads or raises_float_errors():
            return threads if is_transform else 0
        SUMMARY.set((threads, current_error_state()))
    return threads if is_transform or not is_watched() else 0


def is_debugged() -> bool:
    """Whether a debugger may stop at the user's lines. Coverage tools trace too, but should see the usual behaviour."""
    tracer = sys.gettrace()
    is_coverage = type(getattr(tracer, "__self__", tracer)).__module__.startswith("coverage")
    return bool(_monitoring_debugger()) or (tracer not in (None, PROFILER.get()) and not is_coverage)


def raises_float_errors() -> bool:
    """Whether NumPy is to do more about floating-point errors than warn, which kernels cannot."""
    global _lenient_state  # noqa: PLW0603
    if current_error_state() is _lenient_state:
        return False
    if not {"ignore", "warn"}.issuperset(np.geterr().values()):
        return True
    _lenient_state = current_error_state()
    return False


def allows_native_loops(operands: Iterable[Any], device: DeviceSpec | None = None) -> bool:
    """Whether Python's loops may be captured whole. What they call cannot be sent to a cluster's workers."""
    options = current_options()
    may_be_sent = CLUSTER.get() is not None and (device is not None or requested_device() is not ANYWHERE)
    return options.jit and not options.check_nans and not may_be_sent and not any(map(_is_remote, operands))


def _is_remote(value: Any) -> bool:
    return type(value) is Tensor and isinstance(held := value._cell.contents, Resident) and held.cluster is not None
