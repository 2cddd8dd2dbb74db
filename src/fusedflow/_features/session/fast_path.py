"""The fast path of `Session.run`: generated Python that repeats the latest call, with all the usual checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._base.devices import ANYWHERE, CLUSTER, requested_device
from fusedflow._base.structure import Builder
from fusedflow._jit.executable import Executable

#: Takes the flattened fetches, feed keys and feed arrays. Returns the run's result, or `MISSED` if a check fails.
FastPath = Callable[[Sequence[Any]], Any]
MISSED = object()

_SOURCE = """
def fast_path(flat_args):
    if len(flat_args) == {count}:
        [{names}] = flat_args
        if {checks}:
            options = current_options()
            if options.jit and not options.check_nans:
                return build({run})
    return MISSED
"""


def no_fast_path(_flat_args: Sequence[Any]) -> Any:
    return MISSED


def make_fast_path(flat_args: Sequence[Any], executable: Executable, build: Builder) -> FastPath:
    """Generates the fast path for calls whose arguments match `flat_args`.

    The source holds only generated names. Every value reaches it through the namespace.
    """
    namespace: dict[str, Any] = {"current_options": current_options, "build": build, "MISSED": MISSED}

    def bind(value: Any) -> str:
        namespace[name := f"g{len(namespace)}"] = value
        return name

    names, inputs = [f"a{index}" for index in range(len(flat_args))], []
    checks = [f"{bind(CLUSTER.get)}() is None", f"{bind(requested_device)}() is {bind(ANYWHERE)}"]
    for name, value in zip(names, flat_args, strict=True):
        checks.append(f"type({name}) is {bind(type(value))}")
        if type(value) is np.ndarray:
            checks += [f"{name}.{field} == {bind(getattr(value, field))}" for field in ("shape", "strides")]
            checks.append(f"({name}.dtype is {bind(value.dtype)} or {name}.dtype == {bind(value.dtype)})")
            inputs.append(name)
        else:
            checks.append(f"{name} {'==' if type(value) is str else 'is'} {bind(value)}")
    if not executable.is_direct:
        run = f"{bind(executable.run)}([{', '.join(inputs)}])"
    else:
        run = f"{bind(executable.plan)}(options.threads, {', '.join(inputs)})"
    source = _SOURCE.format(count=len(flat_args), names=", ".join(names), checks=" and ".join(checks), run=run)
    exec(compile(source, "<fusedflow call>", "exec"), namespace)
    fast_path: FastPath = namespace.pop("fast_path")
    return fast_path
