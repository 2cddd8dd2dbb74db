"""Numba's part: compiling kernels and the launcher to object code. Imported only when the cache lacks one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import codegen
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from fusedflow.backends.cpu.emitter import Emitter
from fusedflow.backends.cpu.primitives import I64
from fusedflow.fusion.loops import Statement
from fusedflow.scalar.expr import Failure


@intrinsic  # type: ignore[untyped-decorator]
def export(_typing_context: Any) -> Any:
    """Gives the calling function a C entry point under its own name, and has Numba keep the object code.

    Numba's wrappers would refer to its runtime, which a process that only loads the code does not have.
    """

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        context.active_code_library.enable_object_caching()
        argument_types = context.fndesc.argtypes
        entry = ir.Function(builder.module, ir.FunctionType(I64, [I64] * len(argument_types)), context.fndesc.qualname)
        inside = ir.IRBuilder(entry.append_basic_block())
        _status, result = context.call_conv.call_function(
            inside, builder.function, types.int64, argument_types, entry.args, attrs=("noinline",)
        )
        inside.ret(result)
        return context.get_dummy_value()

    return types.none(), generate


def native(function: Callable[..., Any]) -> Any:
    """A function of int64s, compiled once, for other compiled code to call."""
    signature = (types.int64,) * function.__code__.co_argcount
    return numba.njit(signature, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def compile_function(function: Callable[..., Any], name: str) -> bytes:
    """Object code for a function of int64s that calls `export()` and cannot raise. `name` must be unique."""
    function.__qualname__ = name
    (compiled,) = native(function).overloads.values()
    return _object_code(compiled.library)


def _object_code(library: Any) -> bytes:
    _, _, (code, _bitcode) = library.serialize_using_object_code()
    return bytes(code)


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
def compile_kernel(
    statements: Sequence[Statement], failures: Mapping[Failure, int], fastmath: bool, name: str
) -> bytes:
    """This skips Numba's front end, which would take half a second to load, and has nothing to add."""
    library = _generator().create_library(name)
    module = library.create_ir_module(name)
    kernel = ir.Function(module, ir.FunctionType(I64, [I64] * 3), name)
    kernel.attributes.add("nounwind")
    builder = ir.IRBuilder(kernel.append_basic_block())
    arguments = dict(zip(("frame", "chunk", "thread"), kernel.args, strict=True))
    builder.ret(Emitter(builder, arguments, failures, fastmath).emit(statements))
    library.enable_object_caching()
    library.add_ir_module(module)
    library.finalize()
    return _object_code(library)
