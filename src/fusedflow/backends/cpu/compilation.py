"""Numba's part: compiling kernels and the launcher to object code. Imported only when the cache lacks one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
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


def compile_function(function: Callable[..., Any], name: str) -> bytes:
    """Object code for a function of int64s that calls `export()` and cannot raise. `name` must be unique."""
    function.__qualname__ = name
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    compiled = numba.njit(signature, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    _, _, (code, _bitcode) = compiled.overloads[signature.args].library.serialize_using_object_code()
    return bytes(code)


def compile_kernel(
    statements: Sequence[Statement], failures: Mapping[Failure, int], fastmath: bool, name: str
) -> bytes:
    @intrinsic  # type: ignore[untyped-decorator]
    def loops(_typing_context: Any, frame: Any, chunk: Any, thread: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            arguments = dict(zip(("frame", "chunk", "thread"), args, strict=True))
            return Emitter(builder, arguments, failures, fastmath).emit(statements)

        return types.int64(frame, chunk, thread), generate

    def kernel(frame: int, chunk: int, thread: int) -> Any:
        export()
        return loops(frame, chunk, thread)

    return compile_function(kernel, name)
