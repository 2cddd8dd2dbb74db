"""A digest of all that Numba compiles into a function: its code, and the values and helpers that it reaches."""

import hashlib
import types
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusedflow._features.authoring.dependencies import cell_contents, used_names
from fusedflow._features.authoring.rebinding import LIBRARIES

_PLAIN = (bool, int, float, complex, str, bytes, type(None), type(...), range, slice, np.generic, np.dtype)

#: For each of Numba's functions, its digest and its number of compiled signatures when we last compiled it.
_compiled_by_us = weakref.WeakKeyDictionary[Any, tuple[Any, int]]()


class _UnknownError(Exception):
    """Something may change what the code does, and has no digest."""


class _Describer:
    def __init__(self) -> None:
        self.dispatchers: dict[Any, Any] = {}

    def __call__(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.dtype, value.shape, value.strides, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, _PLAIN):
            return type(value), value.tobytes() if isinstance(value, np.generic) else value
        if type(value) in (tuple, frozenset):
            items = [self(item, names) for item in value]
            return items if type(value) is tuple else sorted(map(repr, items))
        if isinstance(value, types.CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames, value.co_freevars
            return value.co_code, value.co_exceptiontable, value.co_names, counts, self(value.co_consts)
        if type(value).__name__ == "CPUDispatcher":
            return self._dispatcher(value)
        is_module = isinstance(value, types.ModuleType)
        home = value.__name__ if is_module else "numpy" if type(value) is np.ufunc else getattr(value, "__module__", "")
        if str(home).partition(".")[0] in {*LIBRARIES, "builtins", "_operator", "operator"}:
            if isinstance(value, types.ModuleType | types.FunctionType | type | np.ufunc | type(abs) | type(np.sum)):
                return home, value.__name__
            if type(value).__module__.startswith("numba.core.types"):
                return repr(value)
        elif is_module:
            return [(name, self(vars(value)[name], names - {name})) for name in sorted(names) if name in vars(value)]
        raise _UnknownError

    def _dispatcher(self, dispatcher: Any) -> Any:
        if dispatcher in self.dispatchers:
            return list(self.dispatchers).index(dispatcher)
        self.dispatchers[dispatcher], function = None, dispatcher.py_func
        used, namespace = used_names(function.__code__), function.__globals__
        reached = [*map(namespace.get, used.globals), *map(cell_contents, function.__closure__ or ())]
        parts = self((function.__code__, function.__defaults__, *reached), used.names)
        fixed = [] if dispatcher._can_compile else dispatcher.nopython_signatures
        found = repr((parts, sorted(dispatcher.targetoptions.items()), dispatcher.locals, fixed))
        self.dispatchers[dispatcher] = found = hashlib.sha256(found.encode()).hexdigest()
        return found


@contextmanager
def compiling_with_identity(roots: Sequence[Any]) -> Iterator[str | None]:
    """Yields the digest of these functions and constants, or None if they have none.

    A function that something else has compiled has none, since the globals that it froze may have changed since.
    """
    describe = _Describer()
    try:
        text = repr(describe(tuple(roots)))
    except _UnknownError:
        yield None
        return
    reached = describe.dispatchers.items()
    if any(each.overloads and _compiled_by_us.get(each) != (digest, len(each.overloads)) for each, digest in reached):
        yield None
        return
    yield hashlib.sha256(text.encode()).hexdigest()
    _compiled_by_us.update({each: (digest, len(each.overloads)) for each, digest in reached})


def names_reached(roots: Sequence[Any]) -> set[str]:
    """Every name and attribute that these functions of Numba's, or their helpers, use."""
    names, seen, pending = set[str](), set[int](), list(roots)
    while pending:
        value = pending.pop()
        value = value.py_func if type(value).__name__ == "CPUDispatcher" else value
        if id(value) in seen:
            continue
        if isinstance(value, types.FunctionType) and str(value.__module__).partition(".")[0] not in LIBRARIES:
            seen.add(id(value))
            used = used_names(value.__code__)
            found = [*map(value.__globals__.get, used.globals), *map(cell_contents, value.__closure__ or ())]
            members = (vars(x).get(name) for x in found if isinstance(x, types.ModuleType) for name in used.names)
            pending += [*found, *members]
            names |= used.names | {x.__name__ for x in found if isinstance(x, type(np.sum) | type(abs))}
    return names
