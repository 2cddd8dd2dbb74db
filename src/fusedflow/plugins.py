"""The ops that installed plugins publish, each under its name. Asking for one loads the plugins."""

from fusedflow._features.authoring.discovery import discover as _discover
from fusedflow._features.authoring.user_op import UserOp as _UserOp
from fusedflow._frontend import registry as _registry


def __dir__() -> list[str]:
    _discover()
    return [name for name, op in _registry.OPS.items() if isinstance(op, _UserOp)]


def __getattr__(name: str) -> _UserOp:
    if name.startswith("__"):  # Tools ask every module for these.
        raise AttributeError(name)
    if name not in (names := __dir__()):
        raise AttributeError(f"no plugin has an op named {name!r}. There are: {', '.join(sorted(names)) or 'none'}")
    op: _UserOp = _registry.OPS[name]
    return op
