"""Loads the installed plugins, the first time that something needs an op that is not built in."""

import contextvars
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fusedflow._base.config import parse_bool
from fusedflow._base.locations import user_location
from fusedflow._features.authoring.overriding import implement, resolve_names
from fusedflow._features.authoring.patterns import PatternRewrite
from fusedflow._features.authoring.user_op import IS_DISCOVERING, UserOp
from fusedflow._frontend import registry
from fusedflow._frontend.numpy.fallback import call_unlisted
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow._ir.rewrites import REWRITES, Rewrite
from fusedflow._jit.region import forget_all_regions
from fusedflow.errors import DTypeError

#: For each installed plugin: its distribution, and the names of its ops or the reason that it did not load.
FOUND: list[tuple[str, str]] = []
_lock = threading.RLock()


def _register(plugin: object) -> tuple[list[UserOp], list[Rewrite]]:
    ops, patterns = registry.offered_by(plugin)
    for pattern in patterns:
        if not isinstance(pattern, PatternRewrite):
            raise DTypeError(f"register takes a rewrite from ff.rewrite, not {type(pattern).__name__}")
    for op in ops:
        if not isinstance(op, UserOp):
            raise DTypeError(
                f"register takes an op from elementwise_op, array_op or composite_op, not {type(op).__name__}"
            )
    registry.register(ops, rewrites := [pattern._rewrite for pattern in patterns])
    for op in ops:
        # Installing a plugin must not change a function that already has an op.
        if op.implements is not None:
            implement(op.implements, op._dispatcher, replaces=False)
    return ops, rewrites


@functools.cache
def _unloaded(group: str) -> dict[tuple[str, str], Any]:
    from importlib.metadata import entry_points  # It is slow to import.

    points = {
        (f"{point.dist.name} {point.dist.version}" if point.dist else point.module, point.name): point
        for point in entry_points(group=group)
    }
    return dict(sorted(points.items()))


def _load_installed(group: str) -> list[str]:
    """Loads each plugin that is not loaded yet, and returns a warning message for each that fails."""
    IS_DISCOVERING.set(True)
    messages = []
    for key, point in list(_unloaded(group).items()):
        # A plugin that is still being imported, and has asked for another plugin's op, may not have its hook yet.
        is_importing = getattr(getattr(sys.modules.get(point.module), "__spec__", None), "_initializing", False)
        if is_importing or not _unloaded(group).pop(key, None):
            continue
        try:
            FOUND.append((key[0], ", ".join(item.name for items in _register(point.load()) for item in items)))
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            FOUND.append((key[0], f"not loaded: {cause}"))
            messages.append(f"the fusedflow plugin {point.value} of {key[0]} was not loaded. {cause}")
    return messages


def discover(group: str = "fusedflow") -> None:
    with _lock:
        if not parse_bool(os.environ.get("FUSEDFLOW_PLUGINS") or "on", "FUSEDFLOW_PLUGINS") or not _unloaded(group):
            return
        # Use a fresh context, since this may be called in the middle of a trace.
        messages = contextvars.Context().run(_load_installed, group)
    for message in messages:
        warnings.warn_explicit(message, RuntimeWarning, *user_location())


@functools.cache
def discover_rewrites() -> None:
    """Loads the plugins whose rewrites need none of their own ops, so that nothing else would call for them."""
    discover("fusedflow.rewrites")


def has_op(function: Any) -> bool:
    discover()
    with _lock:
        resolve_names()
    return function in NUMPY_FUNCTIONS


def plugin_or_numpy(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function that has no op yet: through a plugin's op if there is one, or else through the fallback."""
    if has_op(function):
        return NUMPY_FUNCTIONS[function](*args, **kwargs)
    return call_unlisted(function, name, args, kwargs)


@contextmanager
def load_plugin(plugin: object) -> Iterator[None]:
    """Within this context, a module with hooks for ops or rewrites is loaded as if it were installed.

    A fault that would be a warning for an installed plugin is raised. Ops that were already registered stay so.
    """
    discover()
    functions, names, rewrite_names = dict(NUMPY_FUNCTIONS), set(registry.OPS), set(REWRITES.all())
    ops, rewrites = _register(plugin)
    forget_all_regions()
    try:
        yield
    finally:
        forget_all_regions()
        for rewrite in rewrites:
            if rewrite.name not in rewrite_names:
                REWRITES.remove(rewrite)
        for op in ops:
            if op.name not in names:
                registry.unregister_op(op.name)
            if op.implements not in functions:
                NUMPY_FUNCTIONS.pop(op.implements, None)
