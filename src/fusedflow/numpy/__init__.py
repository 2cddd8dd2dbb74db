"""A stand-in for NumPy: `import fusedflow.numpy as np`.

Inside `ff.function`, its `array`, `asarray`, `empty`, `eye`, `full`, `ones` and `zeros` give arrays that traced
values can be put into. Outside, and for every other name, it is NumPy.
"""

import contextlib as _contextlib
import functools as _functools
import typing as _typing

import numpy as _numpy

from fusedflow.errors import DTypeError as _DTypeError
from fusedflow.numpy._creation import CREATORS as _CREATORS
from fusedflow.tracing.trace import current_trace as _current_trace


def _creator(name: str) -> _typing.Any:
    theirs = getattr(_numpy, name)

    @_functools.wraps(theirs, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def create(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        if _current_trace():
            # What a tensor cannot hold, such as strings, is still NumPy's to make.
            with _contextlib.suppress(_DTypeError):
                return _CREATORS[name](*args, **kwargs)
        return theirs(*args, **kwargs)

    create.__module__ = __name__
    return create


array, asarray, empty, eye, full, ones, zeros = map(_creator, "array asarray empty eye full ones zeros".split())


def __getattr__(name: str) -> _typing.Any:
    return getattr(_numpy, name)


def __dir__() -> list[str]:
    return dir(_numpy)
