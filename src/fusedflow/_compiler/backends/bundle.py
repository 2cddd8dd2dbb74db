"""A bundle is one file with all the machine code that a program needs. A process that is given one compiles nothing.

It is a zip archive with an entry for each key of the cache, and one that describes what the code was compiled for.
"""

import functools
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fusedflow._base.locations import located
from fusedflow.errors import FailedPreconditionError

_VARIABLE, _MANIFEST = "FUSEDFLOW_KERNELS", "manifest.json"
_REMEDY = "Make it again with `python -m fusedflow precompile`"


class Bundle(NamedTuple):
    path: str
    cpu: str
    #: A digest of all that machine code depends on.
    environment: str
    code: Mapping[str, bytes]

    def check(self, environment: str) -> None:
        if environment != self.environment:
            versions = "another platform, or other versions of fusedflow, llvmlite or Python"
            raise FailedPreconditionError(located(f"{self.path} was made for {versions}. {_REMEDY}"))

    def load(self, key: str) -> bytes:
        if key not in self.code:
            message = f"this call needs a kernel that {self.path} lacks, and {_VARIABLE} forbids compiling"
            raise FailedPreconditionError(located(f"{message}. {_REMEDY}, with these shapes, dtypes and strides"))
        return self.code[key]


@functools.cache
def shipped() -> Bundle | None:
    """The bundle that the environment names. To name a file is to trust it, so its owner and mode do not matter."""
    if not (path := os.environ.get(_VARIABLE)):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            code = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(code.pop(_MANIFEST))
        return Bundle(path, manifest["cpu"], manifest["environment"], code)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise FailedPreconditionError(f"{_VARIABLE} names {path}, which cannot be read as a bundle: {error}") from None


def write(path: Path, cpu: str, environment: str, code: Mapping[str, bytes]) -> None:
    manifest = json.dumps({"cpu": cpu, "environment": environment}).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in sorted({**code, _MANIFEST: manifest}.items()):
            archive.writestr(zipfile.ZipInfo(name), content)  # It has no date, so that images are reproducible.
