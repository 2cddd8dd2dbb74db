"""Properties of the host processor: its vector width, registers and caches."""

import functools
import sys
from pathlib import Path

import llvmlite.binding as llvm

CACHE_LINE = 64
#: C's `FE_INVALID`.
INVALID_OPERATION = 0x10 if sys.platform == "win32" else 1
_MAX_CACHE = 32 << 20
# A Xeon's cores share their cache over a mesh, and writing to it is slower than streaming to memory.
_MAX_XEON_CACHE = 8 << 20


@functools.cache
def description() -> str:
    """Identifies the target. Machine code can be reused on any machine with the same description."""
    return f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"


@functools.cache
def vector_bytes() -> int:
    features = llvm.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx2") else 16


@functools.cache
def has_fast_gathers() -> bool:
    """Intel's are, from Sapphire Rapids on. Microcode has slowed those before it, and AMD's move a lane at a time."""
    return bool(llvm.get_host_cpu_features().get("avx512fp16")) and not name().startswith("znver")


def vector_registers() -> int:
    return 32 if vector_bytes() == 64 else 16


@functools.cache
def cache_bytes() -> int:
    """Returns how much last-level cache one program can count on. It is capped, since a large cache is shared."""
    kilobytes = [
        int(size.read_text().strip("K\n")) for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")
    ]
    is_xeon = vector_bytes() == 64 and not name().startswith("znver")
    return min(1024 * max(kilobytes, default=_MAX_CACHE), _MAX_XEON_CACHE if is_xeon else _MAX_CACHE)


def name() -> str:
    return str(llvm.get_host_cpu_name())
