"""The processor that kernels are compiled for: its vector width, registers and caches.

It is this machine's, unless `FUSEDFLOW_CPU` or a bundle names a baseline. Numba's own settings play no part, so
`description` says all that machine code depends on.
"""

import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from fusedflow._compiler.backends import bundle
from fusedflow.errors import InvalidArgumentError

CACHE_LINE = 64
#: C's `FE_INVALID`.
INVALID_OPERATION = 0x10 if sys.platform == "win32" else 1
_MAX_SECOND = 2 << 20
# A Xeon's cores share their cache over a mesh, and writing to it is slower than streaming to memory.
_MAX_XEON_CACHE = 8 << 20

_V2 = "popcnt sse3 ssse3 sse4.1 sse4.2"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
#: The features of each baseline, by architecture.
BASELINES = {
    "x86_64": {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"},
    "aarch64": {"generic": ""},
}


class Caches(NamedTuple):
    """The bytes of each level of data cache that one thread can count on. The last is capped, since it is shared."""

    first: int
    second: int
    last: int


_USUAL = Caches(32 << 10, 1 << 20, 32 << 20)


class Target(NamedTuple):
    triple: str
    name: str
    #: In LLVM's form, such as "+avx2,-avx512f".
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def baseline(triple: str, name: str) -> Target:
    known = BASELINES.get(triple.partition("-")[0].replace("arm64", "aarch64"), {})
    if name not in known:
        raise InvalidArgumentError(
            f"the processor, as in FUSEDFLOW_CPU, must be one of {', '.join(known)}, not {name!r}"
        )
    return Target(triple, name, ",".join(f"+{feature}" for feature in known[name].split()))


def _baseline_name() -> str:
    return shipped.cpu if (shipped := bundle.shipped()) else os.environ.get("FUSEDFLOW_CPU", "").strip()


@functools.cache
def target() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the name.
        features = ""
    own = Target(llvm.get_process_triple(), str(llvm.get_host_cpu_name()), features)
    if not (name := _baseline_name()):
        return own
    chosen = baseline(own.triple, name)
    if missing := [feature[1:] for feature in chosen.features.split(",") if feature and not own.has(feature[1:])]:
        raise InvalidArgumentError(f"kernels are to be for {name}, but this processor lacks {', '.join(missing)}")
    return chosen


def description() -> str:
    """Machine code can be reused on any machine with the same description."""
    return " ".join(target())


def is_x86() -> bool:
    return target().triple.startswith("x86_64")


@functools.cache
def vector_bytes() -> int:
    return 64 if target().has("avx512f") else 32 if target().has("avx2") else 16


@functools.cache
def has_fma() -> bool:
    return not is_x86() or target().has("fma")


@functools.cache
def has_fast_gathers() -> bool:
    """Intel's are, from Sapphire Rapids on. Microcode has slowed those before it, and AMD's move a lane at a time."""
    return target().has("avx512fp16") and not target().name.startswith("znver")


def vector_registers() -> int:
    return 32 if vector_bytes() == 64 or not is_x86() else 16


def listed_caches(folder: Path) -> Caches:
    """Reads the sizes that Linux lists for a core. A level that it does not list has the usual size."""
    sizes = {
        int((cache / "level").read_text()): 1024 * int((cache / "size").read_text().strip("K\n"))
        for cache in (size.parent for size in folder.glob("*/size"))
        if (cache / "type").read_text().strip() != "Instruction"
    }
    first, second = sizes.get(1) or _USUAL.first, sizes.get(2) or _USUAL.second
    last = max(sizes.values(), default=_USUAL.last)
    # Tiles are powers of two where they can be, and a second level that is very large is shared among cores.
    return Caches(1 << first.bit_length() - 1, min(second, _MAX_SECOND), min(last, _USUAL.last))


@functools.cache
def caches() -> Caches:
    """For a baseline they are constants, so that every machine makes the same kernels."""
    found = _USUAL if _baseline_name() else listed_caches(Path("/sys/devices/system/cpu/cpu0/cache"))
    is_xeon = vector_bytes() == 64 and not target().name.startswith("znver")
    return found._replace(last=min(found.last, _MAX_XEON_CACHE)) if is_xeon else found


def cache_bytes() -> int:
    return caches().last
