"""A warm call as straight-line Python, with every check that the general way makes. It serves the latest trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._base.devices import ANYWHERE, requested_device
from fusedflow._base.structure import Builder
from fusedflow._jit.arguments import BY_VALUE
from fusedflow._jit.executable import Executable, is_regular
from fusedflow._jit.guards import Binding

#: From the positional arguments to the function's result, or to `MISSED`.
Shortcut = Callable[[Sequence[Any]], Any]
MISSED = object()

_SOURCE = """
def shortcut(args):
    if len(args) == {count}:
        [{names}] = args
        if {checks}:
            options = current_options()
            if options.jit and not options.check_nans:
                return build({run})
    return MISSED
"""


def no_shortcut(_args: Sequence[Any]) -> Any:
    return MISSED


def is_plain_argument(value: Any) -> bool:
    return is_regular(value) if type(value) is np.ndarray else type(value) is float or type(value) in BY_VALUE


def make_shortcut(
    args: Sequence[Any],
    scopes: Mapping[Callable[[], Any], Any],
    bindings: Sequence[Binding],
    executable: Executable,
    build: Builder,
) -> Shortcut:
    """For arguments like these, while each of `scopes` gives that very object.

    Only names made here go into the source. Everything else reaches it through the namespace.
    """
    namespace: dict[str, Any] = {"current_options": current_options, "build": build, "MISSED": MISSED}

    def bound(value: Any) -> str:
        namespace[name := f"g{len(namespace)}"] = value
        return name

    names, inputs = [f"a{place}" for place in range(len(args))], []
    checks = [f"{bound(read)}() is {bound(usual)}" for read, usual in {**scopes, requested_device: ANYWHERE}.items()]
    for name, value in zip(names, args, strict=True):
        checks.append(f"type({name}) is {bound(type(value))}")
        if type(value) is np.ndarray:
            checks += [f"{name}.{field} == {bound(getattr(value, field))}" for field in ("shape", "strides")]
            checks.append(f"({name}.dtype is {bound(value.dtype)} or {name}.dtype == {bound(value.dtype)})")
            inputs.append(name)
        elif type(value) is float:
            inputs.append(f"{bound(np.asarray)}({name})")
        else:
            checks.append(f"{name} {'==' if type(value) in BY_VALUE else 'is'} {bound(value)}")
    checks += [f"({name}.read() is {name}.expected or {name}.holds())" for name in map(bound, bindings)]
    if executable.has_variables:
        run = f"{bound(executable.run)}([{', '.join(inputs)}])"
    else:
        run = f"{bound(executable.plan)}(options.threads, {', '.join(inputs)})"
    source = _SOURCE.format(count=len(args), names=", ".join(names), checks=" and ".join(checks), run=run)
    exec(compile(source, "<fusedflow call>", "exec"), namespace)
    shortcut: Shortcut = namespace.pop("shortcut")
    return shortcut
