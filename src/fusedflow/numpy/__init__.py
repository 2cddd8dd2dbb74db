"""A stand-in for NumPy: `import fusedflow.numpy as np`.

Inside `ff.function` or a tape, its creators (`zeros`, `array`, `eye` and the like) give arrays that traced values can
be put into. Outside, and for every other name, it is NumPy.
"""

import contextlib as _contextlib
import functools as _functools
import typing as _typing

import numpy as _numpy

from fusedflow.errors import DTypeError as _DTypeError
from fusedflow.numpy._creation import CREATORS as _CREATORS
from fusedflow.numpy._table import entry as _entry
from fusedflow.tracing.tape import tapes_of as _tapes_of
from fusedflow.tracing.trace import current_trace as _current_trace


def _creator(name: str) -> _typing.Any:
    theirs, ours = getattr(_numpy, name), _entry(name, _CREATORS[name])

    @_functools.wraps(theirs, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def create(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        # asarray must hand a plain array back as it is, so that a write to one is a write to the other.
        if (_current_trace() or _tapes_of(None)) and not (
            name == "asarray" and args and type(args[0]) is _numpy.ndarray
        ):
            # What a tensor cannot hold, such as strings, is still NumPy's to make.
            with _contextlib.suppress(_DTypeError):
                return ours(*args, **kwargs)
        return theirs(*args, **kwargs)

    create.__module__ = __name__
    return create


globals().update({name: _creator(name) for name in _CREATORS})


def __getattr__(name: str) -> _typing.Any:
    return getattr(_numpy, name)


def __dir__() -> list[str]:
    return dir(_numpy)
