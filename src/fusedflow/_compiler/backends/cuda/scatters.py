"""Scatters whose indices may repeat. Threads can share one if its writes can be made in any order."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusedflow._compiler.fusion.affine import Affine
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest, Sink, read_expr
from fusedflow._ir.scalar import arithmetic
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, walk
from fusedflow._ir.spec import Spec, dense_strides
from fusedflow._ir.statements import Assign, AtomicAdd, Block, If, Let, Local, Memory, Store, While
from fusedflow._ir.structural import PARAMETER

_INTEGER_UPDATES = ("add", "sub", "mul", "and", "or", "xor")
# One thread makes this many writes in the time that two more launches would take.
_MOST_SERIAL_WRITES = 16


def _is_update(nest: Nest) -> bool:
    """Whether it combines each element with a value, in a way that an atomic instruction can."""
    ((target, (term, distance, *_), _),) = nest.sinks
    is_extremum = arithmetic.maximum.is_called_by(term) or arithmetic.minimum.is_called_by(term)
    # The order of a float sum affects only its rounding.
    commutes = is_extremum or term.op in {"f": ("add", "sub"), "c": ("add",)}.get(term.dtype.kind, _INTEGER_UPDATES)
    if not commutes or term.dtype.itemsize < 4 or (old := term.args[0]).op != "gather":
        return False
    return bool(old.args[0].payload == target and old.args[1] is distance)


def is_serial(nest: Nest) -> bool:
    """Whether one thread must make all the writes to an element."""
    if not nest.is_ordered or _is_update(nest):
        return False
    ((target, (value, _, *condition), _),) = nest.sinks
    repeated = [axis for axis, stride in enumerate(target.address.strides) if not stride]
    return not condition and (_varies(value, repeated) or target.buffer in {access.buffer for access in nest.reads})


def _varies(value: Expr, axes: list[int]) -> bool:
    leaves = (expr for expr in walk([value]) if expr.op in ("read", "position"))
    addresses = (leaf.payload.address if leaf.op == "read" else leaf.payload for leaf in leaves)
    return any(address.strides[axis] for address in addresses for axis in axes)


def without_order(nest: Nest) -> list[Nest]:
    """Turns an assignment into nests that find the last writer of each element, and then let only that one write."""
    if not is_serial(nest):
        return [nest]
    ((target, (value, distance), _),) = nest.sinks
    (offset, strides), axes = target.address, range(len(nest.extents))
    writers = [1 if stride else extent for extent, stride in zip(nest.extents, strides, strict=True)]
    if math.prod(writers) <= _MOST_SERIAL_WRITES or target.buffer in {a.buffer for a in nest.reads}:
        return [nest]
    # If whole rows are assigned, their first elements speak for the rest.
    by_rows = not _varies(distance, [axis for axis in axes if strides[axis]])
    spec = Spec(target.buffer.value.spec.shape, INT64)
    latest = Buffer(target.buffer.value.node.derive(PARAMETER, spec=spec), target.buffer.strides, is_mutable=True)
    place = BufferAccess(latest, Affine(offset, tuple(0 if by_rows else stride for stride in strides)), True)
    steps = (0 if own else step for own, step in zip(strides, dense_strides(writers), strict=True))
    turn, found = (
        Expr("position", (), INT64, Affine(0, tuple(steps))),
        Expr("gather", (read_expr(place), distance), INT64),
    )
    searches = [
        Nest(nest.extents, (Sink(place, (term, distance)),))
        for term in (literal(0, INT64), arithmetic.maximum(found, turn))
    ]
    box = [range(count if by_rows else extent) for count, extent in zip(writers, nest.extents, strict=True)]
    return [
        *(search.restricted(box) for search in searches),
        replace(nest, sinks=(Sink(target, (value, distance, found.eq(turn))),)),
    ]


def write(nest: Nest, memory: Memory, index: Expr, terms: Sequence[Expr]) -> Block:
    """Returns the statements of one write, given its terms. A third term says whether to make it."""
    value, distance, *condition = terms
    index += distance
    if not nest.is_ordered or not _is_update(nest):
        return [If(condition[0], [Store(memory, index, value)])] if condition else [Store(memory, index, value)]
    if value.op in ("add", "sub"):
        return [AtomicAdd(memory, index, value.args[1] if value.op == "add" else -value.args[1])]
    seen, is_pending = Local(value.dtype), Local(BOOL)
    new = Expr(value.op, (old := seen.value, value.args[1]), value.dtype, value.payload)
    found = Expr("compare_exchange", (index, old.bits, new.bits), old.bits.dtype, memory)
    attempt: Block = [Assign(seen, found.view(value.dtype)), Assign(is_pending, found.ne(old.bits))]
    loop = While(is_pending.value, [Assign(is_pending, new.bits.ne(old.bits)), If(is_pending.value, attempt)])
    return [Let(index), Assign(seen, memory[index]), Assign(is_pending, literal(True, BOOL)), loop]
