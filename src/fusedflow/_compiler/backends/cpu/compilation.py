"""Compiles kernels and the launcher to object code with Numba's code generator. Imported only on a cache miss.

This skips Numba's front end, which would take half a second to load, and has nothing to add.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.binding import ffi
from numba.core import codegen
from numba.core.compiler_lock import global_compiler_lock

from fusedflow._compiler.backends.cpu import host
from fusedflow._compiler.backends.cpu.emitter import KERNEL_ARGUMENTS, OUTLINED_ARGUMENTS, Emitter
from fusedflow._compiler.backends.cpu.loop_emitter import LoopEmitter
from fusedflow._compiler.backends.cpu.primitives import I64
from fusedflow._compiler.backends.cpu.words import Word, WordBuilder
from fusedflow._ir.listing import Listing
from fusedflow._ir.statements import Statement

#: Gives the object code of an optimized function. Several of these may run at once, on any threads.
CodeGeneration = Callable[[], bytes]

# A target machine serves one thread at a time, and is slow to make.
_idle_machines: list[llvm.TargetMachine] = []


class _Generator(codegen.JITCPUCodegen):  # type: ignore[misc]
    """It compiles for the target in the cache's key, whatever Numba's settings name."""

    def _get_host_cpu_name(self) -> str:
        return host.target().name

    def _get_host_cpu_features(self) -> str:
        return host.target().features


@functools.cache
def _generator() -> _Generator:
    return _Generator("fusedflow")


def _optimize(function: llvm.ValueRef, is_loop: bool) -> None:
    """Runs a minimal pass pipeline, because a kernel's loops are already scheduled and vectorised.

    Only a loop kernel, which has scalar code and invariant loads, gains from LLVM's `-O1` function passes.
    """
    builder = _generator()._pass_builder(opt=1)
    passes = builder.getFunctionPassManager() if is_loop else llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    if is_loop:
        passes.add_jump_threading_pass()
    else:  # NewGVN can abort the process on a loop kernel's branches.
        passes.add_new_gvn_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(function, builder)


def parsed(text: str) -> llvm.ModuleRef:
    """A module in a context of its own, which frees it. The garbage collector could free the two in the wrong order."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module._owned = True
    return module


def optimize_module(module: llvm.ModuleRef) -> None:
    """Runs LLVM's `-O1` passes, which look across functions."""
    builder = _generator()._pass_builder(opt=1)
    builder.getModulePassManager().run(module, builder)


def object_code(module: llvm.ModuleRef) -> bytes:
    try:
        machine = _idle_machines.pop()
    except IndexError:
        _generator()._customize_tm_options(options := {"opt": 3})
        machine = llvm.Target.from_triple(host.target().triple).create_target_machine(**options)
    # llvmlite's wrapper would hold its one lock. That is not needed, since no other module shares this one's context.
    with ffi.OutputString() as error:
        if not (code := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)):
            raise RuntimeError(str(error))
    _idle_machines.append(machine)
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


@global_compiler_lock  # type: ignore[untyped-decorator]
def _compile(name: str, count: int, emit: Callable[..., ir.Value], is_loop: bool = False) -> CodeGeneration:
    """Emits and optimizes a function of `count` 64-bit arguments that returns `emit(builder, *arguments)`."""
    text = _generator()._create_empty_module(name)
    function = ir.Function(text, ir.FunctionType(I64, [I64] * count), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, *function.args))
    module = parsed(str(text))
    # Freed now, the instructions cost far less than the garbage collector would take to find their cycles.
    for block in function.blocks:
        for instruction in block.instructions:
            vars(instruction).clear()
        vars(block).clear()
    module.verify()
    _optimize(module.get_function(name), is_loop)
    return functools.partial(object_code, module)


def compile_kernel(
    statements: Sequence[Statement], listing: Listing, fastmath: bool, is_loop: bool, name: str
) -> CodeGeneration:
    names = OUTLINED_ARGUMENTS if listing.slots else KERNEL_ARGUMENTS

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        arguments = dict(zip(names, values, strict=True))
        return (LoopEmitter if is_loop else Emitter)(builder, arguments, listing, fastmath).emit(statements)

    return _compile(name, len(names), emit, is_loop)  # type: ignore[no-any-return]


def compile_words(function: Callable[..., Word], name: str) -> CodeGeneration:
    """Compiles a function that is written with the `Word` operations of `words`."""

    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        code = WordBuilder(builder)
        return function(code, *map(code.wrap, arguments)).value

    return _compile(name, function.__code__.co_argcount - 1, emit)  # type: ignore[no-any-return]
