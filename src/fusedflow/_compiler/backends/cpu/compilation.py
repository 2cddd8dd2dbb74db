"""Compiles kernels and the launcher to object code with Numba's code generator. Imported only on a cache miss."""

import functools
from collections.abc import Callable, Mapping, Sequence

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import codegen
from numba.core.compiler_lock import global_compiler_lock

from fusedflow._compiler.backends.cpu.emitter import Emitter
from fusedflow._compiler.backends.cpu.loop_emitter import LoopEmitter
from fusedflow._compiler.backends.cpu.primitives import I64
from fusedflow._compiler.backends.cpu.words import Word, WordBuilder
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.statements import Statement


class _Library(codegen.AOTCodeLibrary):  # type: ignore[misc]
    """Runs a minimal pass pipeline, because a kernel's loops are already scheduled and vectorised.

    Only a loop kernel, which has scalar code and invariant loads, gains from LLVM's `-O1` function passes.
    """

    is_loop = False

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout
        builder = self._codegen._pass_builder(opt=1)
        passes = builder.getFunctionPassManager() if self.is_loop else llvm.create_new_function_pass_manager()
        passes.add_sroa_pass()
        if self.is_loop:
            passes.add_jump_threading_pass()
        else:  # NewGVN can abort the process on a loop kernel's branches.
            passes.add_new_gvn_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module.get_function(self.name), builder)

    def _optimize_final_module(self) -> None:
        pass


class _Generator(codegen.JITCPUCodegen):  # type: ignore[misc]
    """Generates code without loading it: Numba's engine calls back into Python, where a Ctrl-C would be lost."""

    _library_class = _Library

    def _add_module(self, _module: llvm.ModuleRef) -> None:
        pass


@functools.cache
def _generator() -> _Generator:
    return _Generator("fusedflow")


@global_compiler_lock  # type: ignore[untyped-decorator]
def _compile(name: str, count: int, emit: Callable[..., ir.Value], is_loop: bool = False) -> bytes:
    """Compiles a function of `count` 64-bit arguments that returns `emit(builder, *arguments)`.

    This skips Numba's front end, which would take half a second to load, and has nothing to add.
    """
    library = _generator().create_library(name)
    library.is_loop = is_loop
    module = library.create_ir_module(name)
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, *function.args))
    library.add_ir_module(module)
    return bytes(library.emit_native_object())


def compile_kernel(
    statements: Sequence[Statement], failures: Mapping[Failure, int], fastmath: bool, is_loop: bool, name: str
) -> bytes:
    def emit(builder: ir.IRBuilder, pointers: ir.Value, chunk: ir.Value, thread: ir.Value) -> ir.Value:
        arguments = {"pointers": pointers, "chunk": chunk, "thread": thread}
        return (LoopEmitter if is_loop else Emitter)(builder, arguments, failures, fastmath).emit(statements)

    return bytes(_compile(name, 3, emit, is_loop))


def compile_words(function: Callable[..., Word], name: str) -> bytes:
    """Compiles a function that is written with the `Word` operations of `words`."""

    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        code = WordBuilder(builder)
        return function(code, *map(code.wrap, arguments)).value

    return bytes(_compile(name, function.__code__.co_argcount - 1, emit))
