"""NumPy's floating-point error state. Using its context variable is many times faster than `np.errstate`."""

import contextvars
from typing import Any

import numpy as np


def _quiet_setting() -> tuple[contextvars.ContextVar[Any], Any]:
    with np.errstate(all="ignore"):
        (setting,) = contextvars.copy_context().items()
    return setting


#: The variable, and the value of it that ignores every error.
ERROR_STATE, QUIET = contextvars.Context().run(_quiet_setting)
