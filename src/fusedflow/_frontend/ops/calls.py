"""The op that calls a C function on arrays. It holds an address, so it runs only in the process that made it."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple
from fusedflow._ir.op import Address, Argument, Call, Op, Word
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Array, Spec


def _evaluate(
    *operands: Array, function: int, arguments: Sequence[Argument], updates: int, outputs: Sequence[Spec], **_: Any
) -> tuple[Array, ...]:
    """Serves the calls that are recorded in a trace. These have no `failure`."""
    arrays = [np.array(x, order="C", copy=place < updates or None) for place, x in enumerate(operands)]
    arrays += [np.empty(*spec) for spec in outputs]

    tables: list[Array] = []

    def word(argument: Any) -> Any:
        if isinstance(argument, Address | Word):
            return int(arrays[argument.place]) if isinstance(argument, Word) else arrays[argument.place].ctypes.data
        if isinstance(argument, tuple):
            tables.append(np.array(list(map(word, argument)), np.int64))
            return tables[-1].ctypes.data
        return argument

    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(function)(*map(word, arguments))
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
