"""The ops that installed plugins register, each under its name. The first access loads the plugins."""

from fusedflow._features.authoring.discovery import discover as _discover
from fusedflow._features.authoring.user_op import UserOp as _UserOp
from fusedflow._frontend import registry as _registry


def __dir__() -> list[str]:
    _discover()
    return [name for name, op in _registry.OPS.items() if isinstance(op, _UserOp)]


def __getattr__(name: str) -> _UserOp:
    if name.startswith("__"):  # Introspection tools probe every module for these, which must not load the plugins.
        raise AttributeError(name)
    if name not in (names := __dir__()):
        raise AttributeError(f"no plugin has an op named {name!r}. There are: {', '.join(sorted(names)) or 'none'}")
    op: _UserOp = _registry.OPS[name]
    return op
