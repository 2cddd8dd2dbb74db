"""Loads machine code into this process, from the disk cache or by compiling it.

Loading needs only llvmlite, so a process whose kernels are all cached never pays for importing Numba.
"""

import ctypes
import functools
import hashlib
import inspect
import logging  # noqa: F401 (Its fork hook must take its lock after ours does, because Numba logs while compiling.)
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm

from fusedflow._base.counters import COUNTS
from fusedflow._compiler.backends import cache, cpu, kernel_args
from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.schedule import CpuSchedule
from fusedflow._compiler.backends.importing import import_numba
from fusedflow._compiler.fusion.kernels import LoopKernel
from fusedflow._ir import scalar
from fusedflow._ir.listing import Listing
from fusedflow._ir.spec import Array

_addresses: dict[str, int] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A fork waits for any compilation. Otherwise the child would inherit Numba's and LLVM's locks with no owner.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _environment() -> bytes:
    """Hashes what machine code depends on besides its listing: the processor, LLVM, Python's ABI and our emitter."""
    sources = sorted(file for package in (scalar, cpu) for file in Path(package.__path__[0]).glob("*.py"))
    sources.append(Path(inspect.getfile(kernel_args)))
    facts = f"{host.description()} {llvm.llvm_version_info} {object.__basicsize__}"
    return hashlib.sha256(b"".join([facts.encode(), *(source.read_bytes() for source in sources)])).digest()


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    llvm.add_symbol("fusedflow_yield", ctypes.cast(yield_core, ctypes.c_void_p).value)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.detach = engine.close = lambda: None  # Workers still run its code while the interpreter shuts down.
    return engine


def _address(text: str, compile_as: Callable[[str], bytes], is_kernel: bool) -> int:
    """Returns the address of the function that `text` identifies. A cache miss calls `compile_as(symbol)`."""
    key = hashlib.sha256(_environment() + text.encode()).hexdigest()[:40]
    if key in _addresses:
        return _addresses[key]
    with _lock:
        if key not in _addresses:
            engine, symbol = _engine(), f"fusedflow_{key}"
            cached = cache.load(key)
            if (compiled := cached) is None:
                import_numba()
                cache.save(key, compiled := compile_as(symbol))
            engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
            engine.finalize_object()
            _addresses[key] = engine.get_function_address(symbol)
            if is_kernel:
                COUNTS["kernels_loaded" if cached else "kernels_compiled"] += 1
    return _addresses[key]


def kernel_address(schedule: CpuSchedule, listing: Listing, fastmath: bool) -> int:
    def compile_as(name: str) -> bytes:
        from fusedflow._compiler.backends.cpu.compilation import compile_kernel

        return compile_kernel(
            schedule.statements, listing.failures, fastmath, isinstance(schedule.kernel, LoopKernel), name
        )

    return _address(f"fastmath={fastmath}\n{listing.text}", compile_as, is_kernel=True)


@functools.cache
def launcher_address(function: str) -> int:
    """Returns the address of the compiled function of that name in `launcher`."""

    def compile_as(name: str) -> bytes:
        from fusedflow._compiler.backends.cpu import compilation, launcher

        return compilation.compile_words(getattr(launcher, function), name)

    return _address(function, compile_as, is_kernel=False)


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_LAUNCH = _MethodDefinition(b"kernel", None, _METH_FASTCALL, None)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_LAUNCH))  # Built-ins point at it until the interpreter is gone.


def launcher(parameters: Array) -> Callable[..., int]:
    """Returns a built-in function that launches the kernel of this parameter block. ctypes is ten times slower."""
    _LAUNCH.function = launcher_address("launch")
    builtin: Callable[..., int] = _new_builtin(ctypes.addressof(_LAUNCH), parameters, None)
    return builtin
