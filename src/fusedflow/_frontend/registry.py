"""The op registry and pluggy host. What is built in uses the same hooks as plugins do."""

import copyreg
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any

import pluggy

from fusedflow._ir.op import Op
from fusedflow._ir.rewrites import REWRITES, Rewrite
from fusedflow.errors import InvalidArgumentError

hookimpl = pluggy.HookimplMarker("fusedflow")


class _Hooks:
    @pluggy.HookspecMarker("fusedflow")
    def fusedflow_register_ops(self, register: Callable[[Op], None]) -> None:
        """Call `register(op)` for each op that the plugin provides."""

    @pluggy.HookspecMarker("fusedflow")
    def fusedflow_register_rewrites(self, register: Callable[[Rewrite], None]) -> None:
        """Call `register(rewrite)` for each rewrite that the plugin provides."""


#: A built-in op is an `Op`. A plugin's op is an object that makes an `Op` for each set of attributes.
_ops: dict[str, Any] = {}
OPS = MappingProxyType(_ops)


def offered_by(plugin: object) -> tuple[list[Any], list[Any]]:
    """Returns a plugin's ops and its rewrites."""
    # Each plugin gets its own manager, so that a broken plugin cannot affect the others.
    manager = pluggy.PluginManager("fusedflow")
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    hooks = manager.hook.fusedflow_register_ops, manager.hook.fusedflow_register_rewrites
    if not any(hook.get_hookimpls() for hook in hooks):
        message = "it has no function fusedflow_register_ops or fusedflow_register_rewrites under @ff.hookimpl"
        raise InvalidArgumentError(message)
    offered: tuple[list[Any], list[Any]] = [], []
    for hook, items in zip(hooks, offered, strict=True):
        hook(register=items.append)
    return offered


def register(ops: Iterable[Any], rewrites: Sequence[Rewrite]) -> None:
    """Registers them atomically: if any name is taken, none is registered."""
    known = dict(_ops)
    for kind, items, named in (("an op", ops, known), ("a rewrite", rewrites, REWRITES.all())):
        for item in items:
            if named.setdefault(item.name, item) is not item:
                raise InvalidArgumentError(f"{kind} named {item.name!r} is already registered")
    _ops.update(known)
    for rewrite in rewrites:
        REWRITES.add(rewrite)


def unregister_op(name: str) -> None:
    del _ops[name]


def get_op(name: str) -> Any:
    return _ops[name]


def _pickle_by_name(op: Op) -> Any:
    return (get_op, (op.name,)) if _ops.get(op.name) is op else op.__reduce_ex__(2)


copyreg.pickle(Op, _pickle_by_name)
