"""Ten programs from each of several fields. Each round was first raced before the compiler had been tuned on it."""

import importlib

_NAMES = (
    "signals",
    "finance",
    "climate",
    "geometry",
    "vision",
    "inference",
    "language",
    "physics",
    "robotics",
    "biology",
    "astronomy",
    "retrieval",
    "chemistry",
    "economics",
    "graphics",
    "geophysics",
    "medicine",
    "power",
    "audio",
    "epidemiology",
    "quantum",
    "satellites",
    "structures",
    "optics",
    "transport",
    "hydrology",
    "ecology",
)
FIELDS = {field: importlib.import_module(f"{__name__}.{field}").WORKLOADS for field in _NAMES}
