"""A warm run as straight-line Python, with every check that the general way makes. It serves the latest request."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.config import current_options
from fusedflow._base.devices import ANYWHERE, CLUSTER, requested_device
from fusedflow._base.structure import Builder
from fusedflow._jit.executable import Executable

#: From the fetches, the fed tensors and their arrays to the run's result, or to `MISSED`.
Shortcut = Callable[[Sequence[Any]], Any]
MISSED = object()

_SOURCE = """
def shortcut(request):
    if len(request) == {count}:
        [{names}] = request
        if {checks}:
            options = current_options()
            if options.jit and not options.check_nans:
                return build({run})
    return MISSED
"""


def no_shortcut(_request: Sequence[Any]) -> Any:
    return MISSED


def make_shortcut(request: Sequence[Any], executable: Executable, build: Builder) -> Shortcut:
    """Only names made here go into the source. Everything else reaches it through the namespace."""
    namespace: dict[str, Any] = {"current_options": current_options, "build": build, "MISSED": MISSED}

    def bound(value: Any) -> str:
        namespace[name := f"g{len(namespace)}"] = value
        return name

    names, inputs = [f"a{place}" for place in range(len(request))], []
    checks = [f"{bound(CLUSTER.get)}() is None", f"{bound(requested_device)}() is {bound(ANYWHERE)}"]
    for name, value in zip(names, request, strict=True):
        checks.append(f"type({name}) is {bound(type(value))}")
        if type(value) is np.ndarray:
            checks += [f"{name}.{field} == {bound(getattr(value, field))}" for field in ("shape", "strides")]
            checks.append(f"({name}.dtype is {bound(value.dtype)} or {name}.dtype == {bound(value.dtype)})")
            inputs.append(name)
        else:
            checks.append(f"{name} {'==' if type(value) is str else 'is'} {bound(value)}")
    if executable.has_variables:
        run = f"{bound(executable.run)}([{', '.join(inputs)}])"
    else:
        run = f"{bound(executable.plan)}(options.threads, {', '.join(inputs)})"
    source = _SOURCE.format(count=len(request), names=", ".join(names), checks=" and ".join(checks), run=run)
    exec(compile(source, "<fusedflow call>", "exec"), namespace)
    shortcut: Shortcut = namespace.pop("shortcut")
    return shortcut
