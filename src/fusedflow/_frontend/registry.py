"""The op registry and pluggy host. Built-in ops and plugins' ops both use the `fusedflow_register_ops` hook."""

import copyreg
from collections.abc import Callable, Iterable
from types import MappingProxyType
from typing import Any

import pluggy

from fusedflow._ir.op import Op
from fusedflow.errors import InvalidArgumentError

hookimpl = pluggy.HookimplMarker("fusedflow")


class _Hooks:
    @pluggy.HookspecMarker("fusedflow")
    def fusedflow_register_ops(self, register: Callable[[Op], None]) -> None:
        """Call `register(op)` for each op that the plugin provides."""


#: A built-in op is an `Op`. A plugin's op is an object that makes an `Op` for each set of attributes.
_ops: dict[str, Any] = {}
OPS = MappingProxyType(_ops)


def ops_of_plugin(plugin: object) -> list[Any]:
    # Each plugin gets its own manager, so that a broken plugin cannot affect the others.
    manager = pluggy.PluginManager("fusedflow")
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.hook.fusedflow_register_ops.get_hookimpls():
        raise InvalidArgumentError("it has no function fusedflow_register_ops under @ff.hookimpl")
    offered: list[Any] = []
    manager.hook.fusedflow_register_ops(register=offered.append)
    return offered


def register_ops(ops: Iterable[Any]) -> None:
    """Registers the ops atomically: if any name is taken, none is registered."""
    known = dict(_ops)
    for op in ops:
        if known.setdefault(op.name, op) is not op:
            raise InvalidArgumentError(f"an op named {op.name!r} is already registered")
    _ops.update(known)


def unregister_op(name: str) -> None:
    del _ops[name]


def get_op(name: str) -> Any:
    return _ops[name]


def _pickle_by_name(op: Op) -> Any:
    return (get_op, (op.name,)) if _ops.get(op.name) is op else op.__reduce_ex__(2)


copyreg.pickle(Op, _pickle_by_name)
