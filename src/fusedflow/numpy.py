"""A stand-in for NumPy: `import fusedflow.numpy as np`.

Inside `ff.function` or a tape, its creators (`zeros`, `array`, `eye` and the like) give arrays that traced values can
be put into. Outside, and for every other name, it is NumPy.
"""

import contextlib as _contextlib
import functools as _functools
import types as _types
import typing as _typing

import numpy as _numpy

from fusedflow._frontend.capture.library import same_as as _same_as
from fusedflow._frontend.capture.library import traceable as _traceable
from fusedflow._frontend.numpy.creation import CREATORS as _CREATORS
from fusedflow._frontend.numpy.table import entry as _entry
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS as _NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.tape import tapes_of as _tapes_of
from fusedflow._frontend.tracing.tensor import holds_tensor as _holds_tensor
from fusedflow._frontend.tracing.trace import current_trace as _current_trace
from fusedflow.errors import DTypeError as _DTypeError

_TAKE_LISTS = "take sort argsort sum prod mean median std var max min argmax argmin any all cumsum dot"


def _creator(name: str) -> _typing.Any:
    theirs, ours = getattr(_numpy, name), _entry(name, _CREATORS[name])

    @_functools.wraps(theirs, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def create(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        # asarray must hand a plain array back as it is, so that a write to one is a write to the other.
        if (_current_trace() or _tapes_of(None)) and not (
            name.startswith("as") and args and type(args[0]) is _numpy.ndarray
        ):
            # What a tensor cannot hold, such as strings, is still NumPy's to make.
            with _contextlib.suppress(_DTypeError):
                return ours(*args, **kwargs)
        return theirs(*args, **kwargs)

    create.__module__ = __name__
    _same_as(create, theirs)
    return create


def _for_any_tensor(name: str) -> _typing.Any:
    """NumPy hands these over only if their first argument is itself a tensor. Some versions know no `descending`."""
    theirs = getattr(_numpy, name)

    @_functools.wraps(theirs, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def call(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        has_tensor = _holds_tensor([*args, *kwargs.values()])
        return (_NUMPY_FUNCTIONS[theirs] if has_tensor else theirs)(*args, **kwargs)

    call.__module__ = __name__
    _same_as(call, theirs)
    return call


def _frequencies(name: str) -> _typing.Any:
    """The Array API standard gives these a `dtype`, which NumPy lacks."""
    theirs = getattr(_numpy.fft, name)

    @_functools.wraps(theirs, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def call(n: int, d: _typing.Any = 1.0, *, dtype: _typing.Any = None, device: _typing.Any = None) -> _typing.Any:
        return theirs(n, d, device).astype(dtype or float, copy=False)

    _traceable(call)
    return call


fft = _types.ModuleType(f"{__name__}.fft", _numpy.fft.__doc__)
vars(fft).update({name: getattr(_numpy.fft, name) for name in _numpy.fft.__all__})
vars(fft).update({name: _frequencies(name) for name in ("fftfreq", "rfftfreq")})
globals().update({name: _creator(name) for name in _CREATORS})
globals().update({name: _for_any_tensor(name) for name in _TAKE_LISTS.split()})


if _typing.TYPE_CHECKING:
    from numpy import *  # noqa: F403
else:

    def __getattr__(name: str) -> _typing.Any:
        return getattr(_numpy, name)


def __dir__() -> list[str]:
    return dir(_numpy)
