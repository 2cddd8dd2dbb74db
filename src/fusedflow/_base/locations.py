"""Finding the line of the user's code that an operation or an error belongs to."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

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


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "fusedflow"


def user_location() -> Location:
    """The innermost line on the stack that is neither ours nor NumPy's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_CODE):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def located(message: str, location: Location | None = None) -> str:
    """`message`, followed by the user's line."""
    location = location or user_location()
    source = linecache.getline(*location).strip()
    return f"{message}{_AT}{location}" + (f"\n    {source}" if source else "")


@contextlib.contextmanager
def numpy_errors(location: Location | None = None) -> Iterator[None]:
    """Lets NumPy validate arguments, and reports what it finds as our error at the user's line."""
    try:
        yield
    except errors.FusedFlowError as error:
        if _AT not in str(error):
            error.args = (located(str(error), location),)
        raise
    except (AssertionError, MemoryError, OverflowError, IndexError, TypeError, ValueError) as error:
        if hasattr(error, "__notes__"):  # It comes from a user's op, and says so.
            raise
        ours = next(ours for builtin, ours in _OUR_ERRORS if isinstance(error, builtin))
        raise ours(located(str(error).strip(), location)) from None
