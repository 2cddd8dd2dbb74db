"""A random draw made while tracing would give the same numbers on every call, so it is refused."""

import marshal
import pickle
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

from fusedflow._base.locations import located
from fusedflow._jit.code import first_use
from fusedflow.errors import TraceError


def is_generator(value: Any) -> bool:
    return type(value).__module__.startswith("numpy.random") or type(value) is random.Random


def _global_generators() -> dict[str, Any]:
    found = {"Python's global random state": random.random.__self__}  # type: ignore[attr-defined]
    if module := sys.modules.get("numpy.random"):
        found["NumPy's global random state"] = module.rand.__self__
    return found


def _state(generator: Any) -> object:
    # The global generators are slow to pickle, and every trace looks at them.
    if type(generator) is random.Random:
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return marshal.dumps(generator.get_state(legacy=False), 2)  # Later versions depend on reference counts.
    return pickle.dumps(generator)


def _is_alone() -> bool:
    return all(t is threading.current_thread() or t.name.startswith("fusedflow-") for t in threading.enumerate())


@contextmanager
def refused(generators: Mapping[str, Any], codes: Sequence[CodeType], is_mentioned: bool) -> Iterator[None]:
    """Another thread may be the one that draws from a global state, so with others about, the code must mention it."""
    if is_mentioned:
        import numpy.random  # noqa: F401 (NumPy would load it only once the function runs.)
    watched = {**(_global_generators() if is_mentioned or _is_alone() else {}), **generators}
    states = {label: _state(generator) for label, generator in watched.items()}
    yield
    for label, state in reversed(states.items()):
        if _state(watched[label]) != state:
            message = f"a draw from {label} would be frozen into the function. Draw outside it, and pass the numbers in"
            word = label.rpartition(".")[2] if label in generators else "random"
            raise TraceError(located(message, first_use(word, codes)))
