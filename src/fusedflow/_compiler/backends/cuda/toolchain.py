"""Every use of numba-cuda: the intrinsics that kernels call, compiling to PTX and cubins, and the simulator."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from llvmlite import ir

from fusedflow._base.gpus import IS_SIMULATED, check_extra
from fusedflow._base.locations import located
from fusedflow._compiler.backends.cuda.functions import FUNCTIONS
from fusedflow._compiler.backends.cuda.source import TYPE_NAMES
from fusedflow._compiler.backends.importing import import_numba
from fusedflow.errors import FailedPreconditionError

#: A card's compute capability.
Capability = tuple[int, int]

_BIT, _BYTE, _WORD = map(ir.IntType, (1, 8, 64))
_ANY_MEMORY, _GLOBAL_MEMORY = 0, 1


def _as_stored(llvm_type: Any) -> Any:
    return _BYTE if llvm_type == _BIT else llvm_type


def _pointer(builder: Any, space: int, element: Any, base: Any, index: Any, lanes: int = 1) -> Any:
    first = builder.gep(builder.inttoptr(base, element.as_pointer(space)), [index])
    return first if lanes == 1 else builder.bitcast(first, ir.VectorType(element, lanes).as_pointer(space))


def _load(space: int, lanes: int) -> Callable[..., Any]:
    from numba.cuda import types

    def load(_typing: Any, kind: Any, base: Any, index: Any) -> Any:
        dtype = kind.instance_type
        result = dtype if lanes == 1 else types.UniTuple(dtype, lanes)

        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            element = _as_stored(context.get_value_type(dtype))
            place = _pointer(builder, space, element, args[1], args[2], lanes)
            loaded = builder.load(place, align=lanes * context.get_abi_sizeof(element))
            items = [loaded] if lanes == 1 else [builder.extract_element(loaded, _WORD(n)) for n in range(lanes)]
            items = [builder.icmp_unsigned("!=", x, _BYTE(0)) if dtype == types.boolean else x for x in items]
            return items[0] if lanes == 1 else context.make_tuple(builder, result, items)

        return result(kind, types.int64, types.int64), generate

    return load


def _store(space: int, lanes: int) -> Callable[..., Any]:
    from numba.cuda import types

    def store(_typing: Any, base: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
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


def _others() -> list[Callable[..., Any]]:
    from numba.cuda import types

    def select(_typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
        kind = types.unliteral(if_true)
        return kind(types.boolean, kind, kind), lambda _context, builder, _signature, args: builder.select(*args)

    def bitcast(_typing: Any, kind: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[1], context.get_value_type(signature.return_type))

        return kind.instance_type(kind, value), generate

    def quotient(_typing: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda _context, builder, _signature, args: (builder.sdiv if a.signed else builder.udiv)(*args)

    def popcount(_typing: Any, value: Any) -> Any:
        return value(value), lambda _context, builder, _signature, args: builder.ctpop(*args)

    def address_of(_typing: Any, array: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return builder.ptrtoint(context.make_array(array)(context, builder, *args).data, _WORD)

        return types.int64(array), generate

    def atomic_add(_typing: Any, base: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            place = _pointer(builder, _GLOBAL_MEMORY, args[2].type, *args[:2])
            builder.atomic_rmw("fadd" if value in types.real_domain else "add", place, args[2], "monotonic")
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, value), generate

    def require(_typing: Any, holds: Any, error: Any, code: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            with builder.if_then(builder.not_(args[0]), likely=False):  # An earlier failure may be this one's cause.
                place = _pointer(builder, _GLOBAL_MEMORY, _WORD, args[1], _WORD(0))
                builder.cmpxchg(place, _WORD(0), args[2], "monotonic", "monotonic")
            return context.get_dummy_value()

        return types.none(types.boolean, types.int64, types.int64), generate

    return [select, bitcast, quotient, popcount, address_of, atomic_add, require]


@functools.cache
def _cuda() -> Any:
    check_extra()
    import_numba()
    # On first use, numba-cuda 0.30 names np.row_stack, which NumPy 2.5 lacks, and uses what that deprecates.
    row_stack = getattr(np, "row_stack", lambda arrays: None)
    with mock.patch.object(np, "row_stack", row_stack, create=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from numba import cuda

        if not IS_SIMULATED:
            import numba.cuda.np.arrayobj  # noqa: F401
    return cuda


@functools.cache
def _device_names() -> dict[str, Any]:
    cuda = _cuda()
    from numba.cuda import libdevice, types
    from numba.cuda.extending import intrinsic

    definitions = {function.__name__: function for function in _others()}
    for verb, make in (("load", _load), ("store", _store)):
        for infix, space in (("", _GLOBAL_MEMORY), ("_own", _ANY_MEMORY)):
            definitions |= {f"{verb}{infix}{lanes if lanes > 1 else ''}": make(space, lanes) for lanes in (1, 2, 4)}
    return {
        "cuda": cuda,
        "INF": math.inf,
        "NAN": math.nan,
        **{name: getattr(types, name) for name in TYPE_NAMES.values()},
        **{name: getattr(libdevice, name) for function in FUNCTIONS.values() for name in function[:2] if name},
        **{name: intrinsic(definition) for name, definition in definitions.items()},
    }


def _defined(source: str, names: dict[str, Any]) -> dict[str, Any]:
    namespace = {"__name__": __name__, **names}
    exec(compile(source, "<fusedflow kernel>", "exec"), namespace)
    return namespace


def to_ptx(source: str, capability: Capability) -> str:
    """It needs no GPU and no driver."""
    if IS_SIMULATED:
        raise FailedPreconditionError(located("PTX cannot be made while NUMBA_ENABLE_CUDASIM is set"))
    namespace = _defined(source, _device_names())
    return str(_cuda().compile_ptx(namespace["kernel"], namespace["SIGNATURE"], cc=tuple(capability))[0])


def to_cubin(ptx: str, capability: Capability) -> bytes:
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    return bytes(Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code)


def simulated(source: str, names: dict[str, Any]) -> Any:
    """The kernel in Numba's simulator, where `names` stand in for the intrinsics."""
    cuda = _cuda()
    namespace = _defined(source, {"cuda": cuda, "quiet": lambda: np.errstate(all="ignore"), **names})
    # The simulator changes `cuda` in the globals of what it runs, so the wrapper must share the kernel's.
    exec("def quietly(*arguments):\n    with quiet():\n        kernel(*arguments)", namespace)
    return cuda.jit(namespace["quietly"])
