"""The pluggy host. Every op, built-in ones too, enters through the `fusedflow_register_ops` hook."""

import copyreg
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import pluggy

from fusedflow.errors import InvalidArgumentError
from fusedflow.ir.op import Op

hookimpl = pluggy.HookimplMarker("fusedflow")


class _Hooks:
    @pluggy.HookspecMarker("fusedflow")
    def fusedflow_register_ops(self, register: Callable[[Op], None]) -> None:
        """Call `register(op)` for each op that the plugin provides."""


_ops: dict[str, Op] = {}
OPS = MappingProxyType(_ops)


def load(plugin: object) -> None:
    """Registers all of a plugin's ops, or none of them."""
    # A manager of its own, so that one plugin's failure is not another's.
    manager = pluggy.PluginManager("fusedflow")
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    offered: dict[str, Op] = {}

    def register(op: Op) -> None:
        if op.name in _ops or op.name in offered:
            raise InvalidArgumentError(f"an op named {op.name!r} is already registered")
        offered[op.name] = op

    manager.hook.fusedflow_register_ops(register=register)
    _ops.update(offered)


def lookup(name: str) -> Op:
    return _ops[name]


def _pickle_by_name(op: Op) -> Any:
    return (lookup, (op.name,)) if _ops.get(op.name) is op else op.__reduce_ex__(2)


copyreg.pickle(Op, _pickle_by_name)
