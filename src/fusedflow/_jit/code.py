"""Reading a function's bytecode for the names that it uses."""

import dis
import functools
import glob
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from fusedflow._base.locations import PACKAGE_FOLDER, Location

_INSTALLED = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        PACKAGE_FOLDER[:-1],
    )
)


@functools.lru_cache(maxsize=1024)
def is_installed(file: str | None) -> bool:
    if file is None or file.startswith((*_INSTALLED, "<frozen")):
        return True
    # As by `pip install --target`.
    packages = (folder for folder in Path(file).parents if str(folder.parent) in sys.path)
    return any(any(folder.parent.glob(f"{glob.escape(folder.name)}-*.dist-info")) for folder in packages)


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    modules: tuple[str, ...]
    #: Every name that the code reads, and every string that it holds.
    words: frozenset[str]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> Mentions:
    codes = list(_with_nested(code))
    reads = [i for c in codes for i in dis.get_instructions(c) if i.opcode in dis.hasname and "STORE" not in i.opname]
    strings = (constant for c in codes for constant in c.co_consts if isinstance(constant, str))
    return Mentions(
        tuple(dict.fromkeys(i.argval for i in reads if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))),
        tuple(i.argval for i in reads if i.opname == "IMPORT_NAME"),
        frozenset([*(i.argval for i in reads), *strings]),
    )


def first_use(word: str, codes: Iterable[CodeType]) -> Location | None:
    for code in (inner for outer in codes for inner in _with_nested(outer)):
        for instruction in dis.get_instructions(code):
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            if (
                word in names
                and "LOAD" in instruction.opname
                and instruction.positions
                and instruction.positions.lineno
            ):
                return Location(code.co_filename, instruction.positions.lineno)
    return None
