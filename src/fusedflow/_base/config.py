"""Options: defaults from the environment, overridden within `with options(...)`."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path

import platformdirs

from fusedflow._base.contexts import setting
from fusedflow._base.cores import usable_cores
from fusedflow.errors import InvalidArgumentError

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True, slots=True)
class Options:
    """The options in force. `ff.options` describes each field."""

    threads: int
    cache_dir: Path
    jit: bool = True
    check_nans: bool = False
    max_nodes: int = 500_000
    gradient_memory: int = 1 << 29


def parse_bool(value: object, label: str) -> bool:
    if (found := _BOOLEANS.get(str(value).strip().lower())) is None:
        raise InvalidArgumentError(f"{label} must be true or false, not {value!r}")
    return found


def _checked(name: str, value: object, label: str) -> object:
    """Validates and converts the value of the option `name`. An error calls the option `label`."""
    if name == "cache_dir":
        if isinstance(value, str | os.PathLike) and os.fspath(value):
            return Path(value).expanduser().absolute()
        expected = "a path"
    elif name in ("jit", "check_nans"):
        return parse_bool(value, label)
    else:
        if isinstance(value, str | Integral) and str(value).strip().isdecimal() and int(value) > 0:
            return int(value)
        expected = "a positive integer"
    raise InvalidArgumentError(f"{label} must be {expected}, not {value!r}")


def _from_environment() -> Options:
    defaults = Options(threads=usable_cores(), cache_dir=platformdirs.user_cache_path("fusedflow"))
    variables = {field.name: f"FUSEDFLOW_{field.name.upper()}" for field in fields(Options)}
    given = {name: _checked(name, os.environ[key], key) for name, key in variables.items() if os.environ.get(key)}
    return replace(defaults, **given)  # type: ignore[arg-type]


_OPTIONS = ContextVar("fusedflow_options", default=_from_environment())  # noqa: B039 (Options is immutable)
current_options = _OPTIONS.get


def using_options(chosen: Options) -> AbstractContextManager[Options]:
    return setting(_OPTIONS, chosen)


@contextmanager
def options(
    *,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    jit: bool | None = None,
    check_nans: bool | None = None,
    max_nodes: int | None = None,
    gradient_memory: int | None = None,
) -> Iterator[Options]:
    """Changes options within a `with` block, for this thread or task, and yields the options in force.

    Each default comes from the environment variable `FUSEDFLOW_<NAME>`, read at import.

    Args:
        threads: the maximum number of threads that one kernel uses. Results do not depend on it.
        cache_dir: the directory in which compiled kernels are cached.
        jit: when false, every op runs on NumPy.
        check_nans: run every op on NumPy, and raise `NaNError` at the first op that produces a NaN.
        max_nodes: the maximum number of ops that one trace may record.
        gradient_memory: the bytes that the gradient of one loop may log, beyond which it checkpoints and recomputes.

    Example:
        >>> with ff.options(threads=1) as current:
        ...     current.threads
        1
    """
    given = {"threads": threads, "cache_dir": cache_dir, "jit": jit, "check_nans": check_nans, "max_nodes": max_nodes}
    given["gradient_memory"] = gradient_memory
    changes = {name: _checked(name, value, name) for name, value in given.items() if value is not None}
    with using_options(replace(_OPTIONS.get(), **changes)) as changed:  # type: ignore[arg-type]
        yield changed
