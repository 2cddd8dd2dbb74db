"""`python -m fusedflow precompile`, which runs a program's warm-up and bundles the machine code that it has needed."""

import os
import pkgutil
import sys
from pathlib import Path

from fusedflow._compiler.backends import bundle, cache
from fusedflow._compiler.backends.cpu import builtins, host, loader
from fusedflow.errors import InvalidArgumentError


def precompile(warm_up: str, cpu: str, output: Path) -> int:
    """Must run before anything is compiled in this process. Returns the number of functions in the bundle."""
    os.environ["FUSEDFLOW_CPU"] = cpu
    os.environ.pop("FUSEDFLOW_KERNELS", None)
    host.target()
    sys.path.insert(0, os.getcwd())
    with cache.recording() as code:
        try:
            function = pkgutil.resolve_name(warm_up)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidArgumentError(f"{warm_up} cannot be imported as MODULE:FUNCTION: {error}") from None
        if not callable(function):
            raise InvalidArgumentError(f"{warm_up} is not a function. Write MODULE:FUNCTION")
        function()
        builtins.runtime_addresses()
    bundle.write(output, cpu, loader.environment().hex(), code)
    return len(code)
