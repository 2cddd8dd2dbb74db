"""Finding the line of the user's code that an operation or an error belongs to."""

import contextlib
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple, TypeVar

import numpy as np

from fusedflow import errors

PACKAGE_FOLDER = sys.modules["fusedflow"].__path__[0] + os.sep
_LIBRARY_CODE = (PACKAGE_FOLDER, np.__path__[0] + os.sep, contextlib.__file__, "<fusedflow ")

_AT = "\n  at "

# Most specific first: NumPy's AxisError is both a ValueError and an IndexError.
_OUR_ERRORS: tuple[tuple[type[Exception], type[errors.FusedFlowError]], ...] = (
    (np.exceptions.AxisError, errors.AxisError),
    (np.linalg.LinAlgError, errors.LinAlgError),
    (AssertionError, errors.AssertionFailedError),
    (MemoryError, errors.ResourceExhaustedError),
    (OverflowError, errors.IntegerOverflowError),
    (IndexError, errors.OutOfRangeError),
    (TypeError, errors.DTypeError),
    (ValueError, errors.InvalidArgumentError),
)


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


F = TypeVar("F", bound=Callable[..., object])

#: While capture interprets the user's code, this holds a function that returns the current line.
INTERPRETED: ContextVar[Callable[[], Location] | None] = ContextVar("fusedflow_interpreted", default=None)
# These are the ids of code objects, which are slow to hash and to compare.
_INTERPRETERS: set[int] = set()


def interprets_user_code(function: F) -> F:
    """Marks an interpreter loop. `user_location` reports its stack frame as the line that `INTERPRETED` returns."""
    _INTERPRETERS.add(id(function.__code__))
    return function


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "fusedflow"


def user_location() -> Location:
    """The innermost line on the stack that belongs neither to fusedflow nor to NumPy."""
    frame: FrameType = sys._getframe(1)
    while (code := frame.f_code).co_filename.startswith(_LIBRARY_CODE) and (caller := frame.f_back):
        if id(code) in _INTERPRETERS and (line := INTERPRETED.get()):
            return line()
        frame = caller
    return Location(frame.f_code.co_filename, frame.f_lineno)


def located(message: str, location: Location | None = None) -> str:
    """Appends a source location and its text to an error message. The default is the user's current line."""
    location = location or user_location()
    source = linecache.getline(*location).strip()
    return f"{message}{_AT}{location}" + (f"\n    {source}" if source else "")


def location_in(message: str) -> Location | None:
    """The location that `located` has added to a message."""
    file, _, line = message.partition(_AT)[2].partition("\n")[0].rpartition(":")
    return Location(file, int(line)) if line.isdigit() else None


def without_location(message: str) -> str:
    return message.partition(_AT)[0]


def first_sentence(message: str, file: str = "", line: int = 0) -> str:
    """The first sentence of a message from `located`, with its location unless that is `file` and `line`."""
    sentence, location = without_location(message).partition(". ")[0], location_in(message)
    if location is None or location == (file, line):
        return sentence
    return f"{sentence} ({f'line {location.line}' if location.file == file else location})"


@contextlib.contextmanager
def numpy_errors(location: Location | None = None) -> Iterator[None]:
    """Lets NumPy validate arguments, by re-raising its errors as the matching fusedflow errors at the user's line."""
    try:
        yield
    except errors.FusedFlowError as error:
        if _AT not in str(error):
            error.args = (located(str(error), location),)
        raise
    except (AssertionError, MemoryError, OverflowError, IndexError, TypeError, ValueError) as error:
        if hasattr(error, "__notes__"):  # An error from a user's op already has a note that names the op.
            raise
        ours = next(ours for builtin, ours in _OUR_ERRORS if isinstance(error, builtin))
        raise ours(located(str(error).strip(), location)) from None
