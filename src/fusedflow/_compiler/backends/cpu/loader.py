"""Loads machine code into this process, from the disk cache or by compiling it.

Loading needs only llvmlite, so a process whose kernels are all cached never pays for importing Numba.
"""

import ctypes
import functools
import hashlib
import inspect
import logging  # noqa: F401 (Its fork hook must take its lock after ours does, because Numba logs while compiling.)
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm

from fusedflow._base.config import current_options
from fusedflow._base.counters import COUNTS
from fusedflow._compiler.backends import bundle, cache, cpu, kernel_args
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.outlining import Outlined
from fusedflow._compiler.backends.cpu.schedule import CpuSchedule
from fusedflow._compiler.backends.importing import import_numba
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._ir import scalar

_addresses: dict[str, int] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A fork waits for any compilation. Otherwise the child would inherit Numba's and LLVM's locks with no owner.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def environment() -> bytes:
    """Hashes what machine code depends on besides its listing: the processor, LLVM, Python's ABI and our emitter."""
    sources = sorted(file for package in (scalar, cpu) for file in Path(package.__path__[0]).glob("*.py"))
    sources.append(Path(inspect.getfile(kernel_args)))
    facts = f"{host.description()} {llvm.llvm_version_info} {object.__basicsize__}"
    digest = hashlib.sha256(b"".join([facts.encode(), *(source.read_bytes() for source in sources)])).digest()
    if shipped := bundle.shipped():
        shipped.check(digest.hex())
    return digest


def _safepoint() -> None:
    """Kernels call this now and then. On the way in, Python raises any exception that was sent to the thread."""


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    llvm.add_symbol("fusedflow_yield", ctypes.cast(yield_core, ctypes.c_void_p).value)
    llvm.add_symbol("fusedflow_safepoint", id(_safepoint))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.detach = engine.close = lambda: None  # Workers still run its code while the interpreter shuts down.
    return engine


#: `compile_as(symbol)` does what needs Python, and gives a function that does the rest, on any thread.
_Compiler = Callable[[str], Callable[[], bytes]]


def _load(key: str, code: bytes, counter: str) -> None:
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    _addresses[key] = _engine().get_function_address(f"fusedflow_{key}")
    if counter:
        COUNTS[counter] += 1


def _generated(compilers: Mapping[str, _Compiler]) -> Iterable[bytes]:
    """Machine code is generated on other threads, while this one emits the next function."""
    import_numba()
    jobs = (compile_as(f"fusedflow_{key}") for key, compile_as in compilers.items())
    if (threads := min(current_options().threads, len(compilers))) == 1:
        return [job() for job in jobs]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(operator.call, jobs))


def addresses_of(functions: Sequence[tuple[str, _Compiler]], are_kernels: bool) -> list[int]:
    """Returns the address of the function that each text identifies. Those that are not cached are compiled."""
    keys = [hashlib.sha256(environment() + text.encode()).hexdigest()[:40] for text, _ in functions]
    if not all(key in _addresses for key in keys):
        with _lock:
            missing: dict[str, _Compiler] = {}
            # The longest goes first, so that the threads finish together.
            for key, (_, compile_as) in sorted(zip(keys, functions, strict=True), key=lambda pair: -len(pair[1][0])):
                if key not in _addresses and (code := cache.load(key)):
                    _load(key, code, "kernels_loaded" * are_kernels)
                elif key not in _addresses:
                    missing[key] = compile_as
            for key, code in zip(missing, _generated(missing) if missing else (), strict=True):
                cache.save(key, code)
                _load(key, code, "kernels_compiled" * are_kernels)
    return [_addresses[key] for key in keys]


def kernel_addresses(schedules: Sequence[CpuSchedule], fastmath: bool) -> list[int]:
    """Also gives each kernel the addresses of the functions that it calls."""

    def function(code: CpuSchedule | Outlined) -> tuple[str, _Compiler]:
        def compile_as(name: str) -> Callable[[], bytes]:
            from fusedflow._compiler.backends.cpu.compilation import compile_kernel

            is_loop = isinstance(code, CpuSchedule) and isinstance(code.kernel, LoopKernel)
            return compile_kernel(code.statements, code.listing, fastmath, is_loop, name)

        return f"fastmath={fastmath} {type(code).__name__}\n{code.listing.text}", compile_as

    called = [(schedule.args, each) for schedule in schedules for each in schedule.outlined]
    found = addresses_of([*map(function, schedules), *(function(each) for _, each in called)], are_kernels=True)
    for (args, each), address in zip(called, found[len(schedules) :], strict=True):
        args.set_param(each.address, address)
    return found[: len(schedules)]
