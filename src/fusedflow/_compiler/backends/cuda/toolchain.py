"""All use of numba-cuda: the intrinsics that kernels call, compilation to PTX and cubins, and the simulator."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias
from unittest import mock

import numpy as np
from llvmlite import ir

from fusedflow._base.gpus import IS_SIMULATED, check_extra
from fusedflow._base.locations import located
from fusedflow._compiler.backends.cuda.libdevice import FUNCTIONS
from fusedflow._compiler.backends.cuda.source import TYPE_NAMES
from fusedflow._compiler.backends.importing import import_numba
from fusedflow.errors import FailedPreconditionError

#: A card's compute capability.
Capability = tuple[int, int]

_BIT, _BYTE, _WORD = map(ir.IntType, (1, 8, 64))
# NVVM's address spaces.
_GENERIC_MEMORY, _GLOBAL_MEMORY = 0, 1

# These name the objects of numba-cuda, which is untyped and is imported only when needed.
_NumbaType: TypeAlias = Any
_Signature: TypeAlias = Any
_Context: TypeAlias = Any
_Args: TypeAlias = Sequence[ir.Value]
#: Given the types of its arguments, an intrinsic returns its signature and a function that emits its LLVM IR.
_Overload: TypeAlias = tuple[_Signature, Callable[[_Context, ir.IRBuilder, _Signature, _Args], ir.Value]]
_Intrinsic: TypeAlias = Callable[..., _Overload]


class _SimulatedKernel(Protocol):
    def __getitem__(self, configuration: tuple[int, int, int, int]) -> Callable[..., None]:
        """Configures a launch with (blocks, threads per block, stream, bytes of shared memory)."""


def _as_stored(llvm_type: ir.Type) -> ir.Type:
    return _BYTE if llvm_type == _BIT else llvm_type


def _euclid(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return a


def _pointer(
    builder: ir.IRBuilder, space: int, element: ir.Type, base: ir.Value, index: ir.Value, lanes: int = 1
) -> ir.Value:
    first = builder.gep(builder.inttoptr(base, element.as_pointer(space)), [index])
    return first if lanes == 1 else builder.bitcast(first, ir.VectorType(element, lanes).as_pointer(space))


def _load(space: int, lanes: int) -> _Intrinsic:
    from numba.cuda import types

    def load(_typing: _Context, kind: _NumbaType, base: _NumbaType, index: _NumbaType) -> _Overload:
        dtype = kind.instance_type
        result = dtype if lanes == 1 else types.UniTuple(dtype, lanes)

        def generate(context: _Context, builder: ir.IRBuilder, _signature: _Signature, args: _Args) -> ir.Value:
            element = _as_stored(context.get_value_type(dtype))
            place = _pointer(builder, space, element, args[1], args[2], lanes)
            loaded = builder.load(place, align=lanes * context.get_abi_sizeof(element))
            items = [loaded] if lanes == 1 else [builder.extract_element(loaded, _WORD(n)) for n in range(lanes)]
            items = [builder.icmp_unsigned("!=", x, _BYTE(0)) if dtype == types.boolean else x for x in items]
            return items[0] if lanes == 1 else context.make_tuple(builder, result, items)

        return result(kind, types.int64, types.int64), generate

    return load


def _store(space: int, lanes: int) -> _Intrinsic:
    from numba.cuda import types

    def store(_typing: _Context, base: _NumbaType, index: _NumbaType, value: _NumbaType) -> _Overload:
        def generate(context: _Context, builder: ir.IRBuilder, _signature: _Signature, args: _Args) -> ir.Value:
            items = [args[2]] if lanes == 1 else [builder.extract_value(args[2], n) for n in range(lanes)]
            stored, *_ = items = [builder.zext(x, _BYTE) if x.type == _BIT else x for x in items]
            element = stored.type
            if lanes > 1:
                stored = ir.VectorType(element, lanes)(ir.Undefined)
                for lane, item in enumerate(items):
                    stored = builder.insert_element(stored, item, _WORD(lane))
            place = _pointer(builder, space, element, args[0], args[1], lanes)
            builder.store(stored, place, align=lanes * context.get_abi_sizeof(element))
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, types.unliteral(value)), generate

    return store


def _other_intrinsics() -> list[_Intrinsic]:
    from numba.cuda import types

    def select(_typing: _Context, condition: _NumbaType, if_true: _NumbaType, if_false: _NumbaType) -> _Overload:
        kind = types.unliteral(if_true)
        return kind(types.boolean, kind, kind), lambda _context, builder, _signature, args: builder.select(*args)

    def bitcast(_typing: _Context, kind: _NumbaType, value: _NumbaType) -> _Overload:
        def generate(context: _Context, builder: ir.IRBuilder, signature: _Signature, args: _Args) -> ir.Value:
            return builder.bitcast(args[1], context.get_value_type(signature.return_type))

        return kind.instance_type(kind, value), generate

    def quotient(_typing: _Context, a: _NumbaType, b: _NumbaType) -> _Overload:
        return a(a, a), lambda _context, builder, _signature, args: (builder.sdiv if a.signed else builder.udiv)(*args)

    def popcount(_typing: _Context, value: _NumbaType) -> _Overload:
        return value(value), lambda _context, builder, _signature, args: builder.ctpop(*args)

    def gcd(_typing: _Context, a: _NumbaType, b: _NumbaType) -> _Overload:
        return a(a, a), lambda context, builder, *rest: context.compile_internal(builder, _euclid, *rest)

    def address_of(_typing: _Context, array: _NumbaType) -> _Overload:
        def generate(context: _Context, builder: ir.IRBuilder, _signature: _Signature, args: _Args) -> ir.Value:
            return builder.ptrtoint(context.make_array(array)(context, builder, *args).data, _WORD)

        return types.int64(array), generate

    def atomic_add(_typing: _Context, base: _NumbaType, index: _NumbaType, value: _NumbaType) -> _Overload:
        def generate(context: _Context, builder: ir.IRBuilder, _signature: _Signature, args: _Args) -> ir.Value:
            place = _pointer(builder, _GLOBAL_MEMORY, args[2].type, *args[:2])
            if value in types.real_domain:  # NVVM before Blackwell has no `atomicrmw fadd`.
                operands, register = [builder.ptrtoint(place, args[0].type), args[2]], "fd"[value.bitwidth // 64]
                kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
                text = f"red.global.add.f{value.bitwidth} [$0], $1;"
                builder.asm(kind, text, f"l,{register},~{{memory}}", operands, side_effect=True)
            else:
                builder.atomic_rmw("add", place, args[2], "monotonic")
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, value), generate

    def require(_typing: _Context, holds: _NumbaType, error: _NumbaType, code: _NumbaType) -> _Overload:
        def generate(context: _Context, builder: ir.IRBuilder, _signature: _Signature, args: _Args) -> ir.Value:
            with builder.if_then(builder.not_(args[0]), likely=False):
                # Keep the first failure, which may have caused this one.
                place = _pointer(builder, _GLOBAL_MEMORY, _WORD, args[1], _WORD(0))
                builder.cmpxchg(place, _WORD(0), args[2], "monotonic", "monotonic")
            return context.get_dummy_value()

        return types.none(types.boolean, types.int64, types.int64), generate

    return [select, bitcast, quotient, popcount, gcd, address_of, atomic_add, require]


@functools.cache
def _cuda() -> ModuleType:
    """Imports and returns `numba.cuda`."""
    check_extra()
    import_numba()
    # On first use, numba-cuda 0.30 refers to np.row_stack, which NumPy 2.5 lacks, and to other names that it
    # deprecates.
    row_stack = getattr(np, "row_stack", lambda arrays: None)
    with mock.patch.object(np, "row_stack", row_stack, create=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from numba import cuda

        if not IS_SIMULATED:
            import numba.cuda.np.arrayobj  # noqa: F401
    module: ModuleType = cuda
    return module


@functools.cache
def _device_names() -> dict[str, object]:
    """Returns the globals that a kernel's source needs when it is compiled for a GPU."""
    cuda = _cuda()
    from numba.cuda import libdevice, types
    from numba.cuda.extending import intrinsic

    definitions = {function.__name__: function for function in _other_intrinsics()}
    for verb, make in (("load", _load), ("store", _store)):
        for infix, space in (("", _GLOBAL_MEMORY), ("_own", _GENERIC_MEMORY)):
            definitions |= {f"{verb}{infix}{lanes if lanes > 1 else ''}": make(space, lanes) for lanes in (1, 2, 4)}
    return {
        "cuda": cuda,
        "INF": math.inf,
        "NAN": math.nan,
        **{name: getattr(types, name) for name in TYPE_NAMES.values()},
        **{name: getattr(libdevice, name) for function in FUNCTIONS.values() for name in function[:2] if name},
        **{name: intrinsic(definition) for name, definition in definitions.items()},
    }


def _execute(source: str, names: dict[str, object]) -> dict[str, Any]:
    namespace = {"__name__": __name__, **names}
    exec(compile(source, "<fusedflow kernel>", "exec"), namespace)
    return namespace


def to_ptx(source: str, capability: Capability) -> str:
    """Compiles a kernel's source to PTX. This needs neither a GPU nor a driver."""
    if IS_SIMULATED:
        raise FailedPreconditionError(located("PTX cannot be made while NUMBA_ENABLE_CUDASIM is set"))
    namespace = _execute(source, _device_names())
    return str(_cuda().compile_ptx(namespace["kernel"], namespace["SIGNATURE"], cc=tuple(capability))[0])


def to_cubin(ptx: str, capability: Capability) -> bytes:
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    return bytes(Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code)


def simulated(source: str, names: dict[str, object]) -> _SimulatedKernel:
    """Returns the kernel for Numba's simulator, with `names` in place of the intrinsics."""
    cuda = _cuda()
    namespace = _execute(source, {"cuda": cuda, "ignore_errors": lambda: np.errstate(all="ignore"), **names})
    # The simulator changes `cuda` in the globals of what it runs, so the wrapper must share the kernel's.
    exec("def wrapper(*arguments):\n    with ignore_errors():\n        kernel(*arguments)", namespace)
    kernel: _SimulatedKernel = cuda.jit(namespace["wrapper"])
    return kernel
