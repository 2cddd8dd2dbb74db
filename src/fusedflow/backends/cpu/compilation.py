"""Numba's part: compiling kernels and the launcher to object code. Imported only when the cache lacks one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba.core import codegen
from numba.core.compiler_lock import global_compiler_lock

from fusedflow.backends.cpu.emitter import Emitter
from fusedflow.backends.cpu.primitives import I64
from fusedflow.backends.cpu.words import Word, Words
from fusedflow.fusion.loops import Statement
from fusedflow.scalar.expr import Failure


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A kernel's loops come shaped and vectorised, so a light pass over its one function is all that it needs."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        passes, builder = self._codegen._function_pass_manager(opt=1)
        passes.run(module.get_function(self.name), builder)

    def _optimize_final_module(self) -> None:
        pass


class _Generator(codegen.JITCPUCodegen):  # type: ignore[misc]
    _library_class = _Library


@functools.cache
def _generator() -> Any:
    return _Generator("fusedflow")


@global_compiler_lock  # type: ignore[untyped-decorator]
def _compiled(name: str, count: int, emit: Callable[..., Any]) -> bytes:
    """Object code for a function of `count` words, whose result is `emit(builder, *arguments)`.

    This skips Numba's front end, which would take half a second to load, and has nothing to add.
    """
    library = _generator().create_library(name)
    module = library.create_ir_module(name)
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, *function.args))
    library.enable_object_caching()
    library.add_ir_module(module)
    library.finalize()
    _, _, (code, _bitcode) = library.serialize_using_object_code()
    return bytes(code)


def compile_kernel(
    statements: Sequence[Statement], failures: Mapping[Failure, int], fastmath: bool, name: str
) -> bytes:
    def emit(builder: ir.IRBuilder, frame: Any, chunk: Any, thread: Any) -> Any:
        return Emitter(builder, {"frame": frame, "chunk": chunk, "thread": thread}, failures, fastmath).emit(statements)

    return bytes(_compiled(name, 3, emit))


def compile_words(function: Callable[..., Word], name: str) -> bytes:
    def emit(builder: ir.IRBuilder, *arguments: Any) -> Any:
        code = Words(builder)
        return function(code, *map(code.of, arguments)).value

    return bytes(_compiled(name, function.__code__.co_argcount - 1, emit))
