"""Unique names for ops and scopes, following TensorFlow's rules."""

import re

from fusedflow._base.locations import located
from fusedflow.errors import DTypeError, InvalidArgumentError

_AT_ROOT = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")
_IN_SCOPE = re.compile(r"[A-Za-z0-9_./>-]+")


def check_name(name: object, prefix: str) -> None:
    if not isinstance(name, str):
        raise DTypeError(located(f"a name is a string, not {type(name).__name__}"))
    if not (_IN_SCOPE if prefix else _AT_ROOT).fullmatch(name):
        rule = "use letters, digits and _ . / > -, and start with a letter, a digit or a dot"
        raise InvalidArgumentError(located(f"{name!r} is not a valid name: {rule}"))


def as_name(text: str) -> str:
    """Returns a valid op name that resembles `text`."""
    return re.sub(r"[^A-Za-z0-9_.]", "", text).lstrip("_") or "function"


class NameCounter:
    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def unique(self, name: str) -> str:
        """Returns `name`, with the next free suffix if it is taken. Case is ignored."""
        key = name.lower()
        suffix = self._uses.get(key, 0)
        self._uses[key] = suffix + 1
        if not suffix:
            return name
        while f"{key}_{suffix}" in self._uses:
            suffix += 1
        self._uses[f"{key}_{suffix}"] = 1
        return f"{name}_{suffix}"
