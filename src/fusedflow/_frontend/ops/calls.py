"""The op that calls a C function on arrays. It holds an address, so it runs only in the process that made it."""

import ctypes
import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusedflow._frontend.ops.indexing import REQUIRE
from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor
from fusedflow._ir.op import Address, Argument, Call, Op, Word
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Array, Spec
from fusedflow._ir.structural import BROADCAST

_INTERRUPTED = Failure(KeyboardInterrupt, "")


def _prototype(count: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)


def _evaluate(
    *operands: Array, function: int, arguments: Sequence[Argument], updates: int, outputs: Sequence[Spec], **_: Any
) -> tuple[Array, ...]:
    """Serves the calls that are recorded in a trace. These cannot fail, and take no tuples."""
    arrays = [np.array(x, order="C", copy=place < updates or None) for place, x in enumerate(operands)]
    arrays += [np.empty(*spec) for spec in outputs]

    def word(argument: Any) -> Any:
        if isinstance(argument, Address | Word):
            return int(arrays[argument.place]) if isinstance(argument, Word) else arrays[argument.place].ctypes.data
        return argument

    _prototype(len(arguments))(function)(*map(word, arguments))
    return *arrays[:updates], *arrays[len(operands) :]


CALL = Op(
    "call", _evaluate, lambda *specs, updates, outputs, **_: (*specs[:updates], *outputs), Call(), needs_caller=True
)
# A call that takes numbers from a generator, and so must be made exactly once.
DRAW = replace(CALL, name="draw")
OPS = (CALL, DRAW)


def call(
    function: int,
    arguments: Sequence[Argument],
    *operands: Tensor,
    work: int,
    updates: int = 0,
    outputs: Sequence[Spec] = (),
    failure: Failure | None = None,
    is_ordered: bool = False,
    op: Op = CALL,
) -> list[Tensor]:
    """Records a call. `Call` describes the attributes."""
    attrs = {"updates": updates, "outputs": tuple(outputs), "failure": failure, "is_ordered": is_ordered, "work": work}
    return apply_multiple(op, *operands, function=function, arguments=tuple(arguments), **attrs)


@functools.cache
def _callback(op: Op, operand: Spec, result: Spec, attrs: tuple[tuple[str, Hashable], ...]) -> Any:
    def array(address: int, spec: Spec) -> Array:
        return np.ndarray(*spec, buffer=memoryview((ctypes.c_char * spec.nbytes).from_address(address)))

    def run(is_done: int, source: int, target: int) -> None:
        array(target, result)[...] = op.evaluate(array(source, operand), **dict(attrs))
        ctypes.c_int64.from_address(is_done).value = 1

    return _prototype(3)(run)


def call_numpy_step(op: Op, x: Tensor, *, specs: Sequence[Spec], **attrs: Hashable) -> list[Tensor]:
    """Calls back into Python, for an op that has no C interface. It must be one that only Ctrl-C can stop."""
    function = ctypes.cast(_callback(op, x._spec, specs[0], tuple(attrs.items())), ctypes.c_void_p).value or 0
    is_done, result = call(
        function, tuple(map(Address, range(3))), as_tensor(0), x, updates=1, outputs=specs, is_ordered=True, work=9000
    )
    return [apply(REQUIRE, result, apply(BROADCAST, is_done != 0, shape=result.shape), failure=_INTERRUPTED)]
