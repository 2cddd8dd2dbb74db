"""Loading the installed plugins, the first time that something asks for an op that is not there."""

import contextvars
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusedflow._base.config import switch
from fusedflow._base.locations import user_location
from fusedflow._features.authoring.user_op import IS_DISCOVERING, UserOp
from fusedflow._frontend import registry
from fusedflow._frontend.numpy.fallback import any_other
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow.errors import DTypeError

#: What became of each installed plugin: its distribution, and the names of its ops or why it has none.
FOUND: list[tuple[str, str]] = []
_lock = threading.RLock()


def _publish(plugin: object) -> list[UserOp]:
    ops = registry.offered_by(plugin)
    for op in ops:
        if not isinstance(op, UserOp):
            raise DTypeError(f"register takes an op from elementwise_op or array_op, not {type(op).__name__}")
    registry.add(ops)
    for op in ops:
        # What is installed must not change what already works.
        if op.implements is not None and op.implements not in NUMPY_FUNCTIONS:
            NUMPY_FUNCTIONS[op.implements] = op._dispatcher()
    return ops


@functools.cache
def _unloaded() -> dict[tuple[str, str], Any]:
    from importlib.metadata import entry_points  # It is slow to import.

    points = {
        (f"{point.dist.name} {point.dist.version}" if point.dist else point.module, point.name): point
        for point in entry_points(group="fusedflow")
    }
    return dict(sorted(points.items()))


def _load_installed() -> list[str]:
    IS_DISCOVERING.set(True)
    complaints = []
    for key, point in list(_unloaded().items()):
        # One that is still being imported, and has asked for another's op, may not have its hook yet.
        is_half_done = getattr(getattr(sys.modules.get(point.module), "__spec__", None), "_initializing", False)
        if is_half_done or not _unloaded().pop(key, None):
            continue
        try:
            FOUND.append((key[0], ", ".join(op.name for op in _publish(point.load()))))
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            FOUND.append((key[0], f"not loaded: {cause}"))
            complaints.append(f"the fusedflow plugin {point.value} of {key[0]} was not loaded. {cause}")
    return complaints


def discover() -> None:
    with _lock:
        if not switch(os.environ.get("FUSEDFLOW_PLUGINS") or "on", "FUSEDFLOW_PLUGINS") or not _unloaded():
            return
        # A new context, since this may be the middle of a trace.
        complaints = contextvars.Context().run(_load_installed)
    for complaint in complaints:
        warnings.warn_explicit(complaint, RuntimeWarning, *user_location())


def implementer_of(function: Callable[..., Any]) -> UserOp | None:
    """The plugin's op for a ufunc."""
    discover()
    return next((op for op in registry.OPS.values() if isinstance(op, UserOp) and op.implements is function), None)


def plugin_or_numpy(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handles a function that has no op so far."""
    discover()
    if function in NUMPY_FUNCTIONS:
        return NUMPY_FUNCTIONS[function](*args, **kwargs)
    return any_other(function, name, args, kwargs)


@contextmanager
def load_plugin(plugin: object) -> Iterator[None]:
    """Within this, a module with a `fusedflow_register_ops` hook is loaded as if it were installed.

    A fault that would be a warning for an installed plugin is raised. An op that is registered already is let be.
    """
    discover()
    functions, names = dict(NUMPY_FUNCTIONS), set(registry.OPS)
    ops = _publish(plugin)
    try:
        yield
    finally:
        for op in ops:
            if op.name not in names:
                registry.remove(op.name)
            if op.implements not in functions:
                NUMPY_FUNCTIONS.pop(op.implements, None)
