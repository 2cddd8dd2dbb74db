"""The errors that fusedflow raises. Each is also the built-in error that a NumPy user would catch."""

import numpy as np

__all__ = [
    "AssertionFailedError",
    "AxisError",
    "DTypeError",
    "DataLossError",
    "FailedPreconditionError",
    "FusedFlowError",
    "IntegerOverflowError",
    "InvalidArgumentError",
    "LinAlgError",
    "MissingExtraError",
    "NaNError",
    "NoGradientError",
    "NotFoundError",
    "OutOfRangeError",
    "PerformanceWarning",
    "ResourceExhaustedError",
    "ShapeError",
    "TraceError",
    "UnavailableError",
]


class FusedFlowError(Exception):
    """The base of every fusedflow error."""


class TraceError(FusedFlowError, TypeError):
    """The code does something that a compiled function cannot honour."""


class NoGradientError(TraceError, LookupError):
    """A derivative would have to pass through something that has none."""


class DTypeError(FusedFlowError, TypeError):
    """A type or dtype is unsupported, or an operation is not defined for it."""


class NotSupportedError(DTypeError, TraceError):
    """NumPy may take this dtype or argument, but a trace does not."""


class InvalidArgumentError(FusedFlowError, ValueError):
    """An argument has the right type and a wrong value."""


class ShapeError(InvalidArgumentError):
    """Shapes do not fit together."""


class LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix is singular, not square, or otherwise unfit."""


class AxisError(FusedFlowError, np.exceptions.AxisError):
    """An array has no such axis."""


class OutOfRangeError(FusedFlowError, IndexError):
    """An index does not fit its array."""


class IntegerOverflowError(FusedFlowError, OverflowError):
    """A Python integer does not fit the dtype that it must take."""


class NaNError(FusedFlowError, FloatingPointError):
    """An operation made a NaN while `check_nans` was on."""


class AssertionFailedError(InvalidArgumentError, AssertionError):
    """The condition of an `assert_that` is false."""


class DataLossError(InvalidArgumentError):
    """A checkpoint is damaged."""


class FailedPreconditionError(FusedFlowError, RuntimeError):
    """Something is not in a state to be used: an uninitialised variable, a closed session, a finalized graph."""


class UnavailableError(FusedFlowError, RuntimeError):
    """A batched function's queue is full, or a cluster's task is gone. The call may be tried again."""


class ResourceExhaustedError(FusedFlowError, MemoryError):
    """An array does not fit in memory, or in a GPU's."""


class NotFoundError(FusedFlowError, KeyError):
    """A graph or a checkpoint holds nothing of that name."""

    __str__ = Exception.__str__  # KeyError would quote the message.


class MissingExtraError(FusedFlowError, ImportError):
    """An optional dependency is not installed."""


class PerformanceWarning(RuntimeWarning):
    """A compiled function spends most of its time in Python, or keeps being compiled again."""
