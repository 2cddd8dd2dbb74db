"""Opens the pickles of earlier releases, which refer to private modules that have since moved."""

import sys
import types
from collections.abc import Callable
from typing import Any

from fusedflow._base import devices, locations
from fusedflow._features.authoring import arrays, elementwise, user_op
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.control import mapping
from fusedflow._frontend.numpy import linalg
from fusedflow._frontend.tracing import tensor, variable
from fusedflow._frontend.transforms import derivatives
from fusedflow._jit import signature, transformed
from fusedflow._jit.function import Function, Settings


def _function(fn: Callable[..., Any], settings: Settings) -> Function[Any, Any]:
    """Rebuilds a Function from a release whose Settings had no mode, because every function was traced whole."""
    return Function(fn, settings._replace(mode=Mode.WHOLE) if isinstance(fn, transformed._Transformed) else settings)


class _Method:
    """Stands in for a compiled bound method, which was pickled as an object with these two attributes."""

    __func__: Any
    __self__: object

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__.explain(self.__self__, *args, **kwargs)


_MOVED: dict[str, object] = {
    "authoring.arrays": arrays,
    "authoring.elementwise": elementwise,
    "authoring.user_op": user_op,
    "devices": devices,
    "functions.function": types.SimpleNamespace(Function=_function, Settings=Settings, _Method=_Method),
    "functions.signature": signature,
    "functions.transformed": transformed,
    "locations": locations,
    "numpy._linalg": linalg,
    "tracing.tensor": tensor,
    "tracing.variable": variable,
    "transforms.derivatives": derivatives,
    "transforms.mapping": mapping,
}


def register_old_modules() -> None:
    """Adds a module to `sys.modules` under each old path, with the contents of its replacement."""
    for path, names in _MOVED.items():
        for name in (f"fusedflow.{path.partition('.')[0]}", f"fusedflow.{path}"):
            sys.modules.setdefault(name, types.ModuleType(name))
        vars(sys.modules[name]).update({key: item for key, item in vars(names).items() if not key.startswith("__")})
