"""Counts the work of a plan's steps: the bytes that they must move, and the arithmetic that they must do."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, Nest, NumpyStep
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.induction import fixed_trips
from fusedflow._ir.op import Elementwise, Loop, Overwrite, Reduction
from fusedflow._ir.properties import is_view, node_cost
from fusedflow._ir.scalar.expr import Expr, is_fusible_product, unknown
from fusedflow._ir.spec import DType

_FREE = ("bitcast", "complex", "real", "imag", "gather", "within", "rarely")
# A loop whose trips are not known weighs this many, when a kernel's time is shared among its lines.
_GUESSED_TRIPS = 16


class Arithmetic(NamedTuple):
    """Operations on single elements. A fused multiply-add is one, and `exp` is all of those that it is made of."""

    operations: float = 0
    #: The same, with each weighted by its element's bytes, since a vector holds fewer of the wider ones.
    operand_bytes: float = 0
    #: The part of that in multiplications, which some processors have fewer units for.
    multiplied_bytes: float = 0
    #: The divisions and square roots among them, which have a slower unit of their own.
    narrow_divisions: float = 0
    wide_divisions: float = 0

    def plus(self, other: Arithmetic, times: float = 1) -> Arithmetic:
        return Arithmetic(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))


class Work(NamedTuple):
    bytes_read: int
    bytes_written: int
    #: None if it cannot be counted beforehand: the data decides it, or a library does it.
    arithmetic: Arithmetic | None
    #: The estimated share of its time that is due to each line.
    lines: dict[Location, float]


def work_of_step(step: Kernel | NumpyStep) -> Work:
    if isinstance(step, NumpyStep):
        read, written = (sum(buffer.value.spec.nbytes for buffer in side) for side in (step.inputs, step.outputs))
        return Work(read, written, _of_node(step.node), {step.node.location: 1})
    weights = Counter[Location]()
    for location, weight in _weights(step.nodes):
        weights[location] += weight
    arithmetic = _of_node(step.nodes[0]) if isinstance(step, LoopKernel) else _total(list(map(_of_nest, step.nests)))
    shares = {location: weight / weights.total() for location, weight in weights.items() if weight}
    return Work(bytes_touched(step, step.inputs), bytes_touched(step, step.outputs), arithmetic, shares)


def bytes_touched(kernel: Kernel, buffers: Sequence[Buffer]) -> int:
    """How much of these buffers a kernel touches. An element counts once, however often it is used."""
    touched = Counter({buffer: buffer.value.spec.size for buffer in buffers if isinstance(kernel, LoopKernel)})
    if isinstance(kernel, LoopKernel):
        body = kernel.nodes[0].attrs["body"]
        for buffer, parameter in zip(kernel.invariants, body.inputs[len(body.outputs) :], strict=True):
            users = [node for node in body.nodes if Value(parameter) in node.inputs]
            if buffer in touched and all(map(is_view, users)):
                touched[buffer] = sum(node.specs[0].size for node in users)
    for nest in kernel.nests:
        for buffer, address, is_indirect, _ in nest.accesses:
            steps = zip(nest.extents, address.strides, strict=True)
            touched[buffer] += math.prod(n for n, s in steps if s or is_indirect)
    return sum(min(touched[buffer], buffer.value.spec.size) * buffer.value.spec.dtype.itemsize for buffer in buffers)


def _total(parts: Sequence[Arithmetic | None]) -> Arithmetic | None:
    known = [part for part in parts if part is not None]
    return functools.reduce(Arithmetic.plus, known, Arithmetic()) if len(known) == len(parts) else None


def _one(dtype: DType, op: str = "add") -> Arithmetic:
    size, is_division = dtype.itemsize, op in ("div", "sqrt")
    return Arithmetic(1, size, size * (op in ("mul", "fma")), is_division and size <= 4, is_division and size > 4)


def _of_expr(expr: Expr) -> Arithmetic:
    if expr.op == "call":
        return _of_body(expr.payload, *[arg.dtype for arg in expr.args])
    if not expr.args or expr.op in _FREE or is_fusible_product(expr):
        return Arithmetic()
    widest = max((each.dtype for each in (expr, *expr.args)), key=operator.attrgetter("itemsize"))
    return _one(widest, expr.op)


@functools.lru_cache(maxsize=1024)
def _of_body(body: Callable[..., Expr], *dtypes: DType, **attrs: object) -> Arithmetic:
    root = body(*map(unknown, dtypes), **attrs)
    usual = postorder([root], lambda expr: expr.args[::2] if expr.op == "rarely" else expr.args)
    return functools.reduce(Arithmetic.plus, map(_of_expr, usual))


def _of_nest(nest: Nest) -> Arithmetic:
    """An expression counts once for each point of the loops that it varies with."""
    total, axes = Arithmetic(), dict[Expr, frozenset[int]]()
    for expr in nest.interior_exprs:
        strides = expr.payload.address.strides if expr.op == "read" else ()
        strides = expr.payload.strides if expr.op == "position" else strides
        own = frozenset(axis for axis, stride in enumerate(strides) if stride)
        axes[expr] = own.union(*(axes.get(arg, ()) for arg in expr.args))
        total = total.plus(_of_expr(expr), math.prod(nest.extents[axis] for axis in axes[expr]))
    for sink in nest.sinks:
        each = _one(sink.terms[0].dtype, "fma" if is_fusible_product(sink.terms[0]) else "add")
        total = total.plus(each, nest.points * len(sink.terms) * bool(sink.reduction))
    return total


def _trips(loop: Node) -> int | None:
    return fixed_trips(loop) if loop.attrs["repeats"] else None


def _of_node(node: Node) -> Arithmetic | None:
    kind = node.op.kind
    if isinstance(kind, Loop):
        each, trips = _total(list(map(_of_node, node.attrs["body"].nodes))), _trips(node)
        return Arithmetic().plus(each, trips) if each is not None and trips else None
    if isinstance(kind, Elementwise) and node.inputs:
        each = _of_body(kind.body, *[value.spec.dtype for value in node.inputs], **node.attrs)
        return Arithmetic().plus(each, node.specs[0].size)
    if isinstance(kind, Reduction) or (isinstance(kind, Overwrite) and kind.combine):
        return Arithmetic().plus(_one(node.specs[0].dtype), node.inputs[isinstance(kind, Overwrite)].spec.size)
    if node.op.name == "matmul":
        return Arithmetic().plus(_one(node.specs[0].dtype, "fma"), node.specs[0].size * node.inputs[0].spec.shape[-1])
    return Arithmetic() if not node.inputs or (kind and not node.attrs.get("failure")) else None


def _weights(nodes: Sequence[Node], trips: int = 1) -> Iterator[tuple[Location, int]]:
    for node in nodes:
        kind = node.op.kind
        if isinstance(kind, Loop):
            own = _trips(node) or (_GUESSED_TRIPS if node.attrs["repeats"] else 1)
            yield from _weights(node.attrs["body"].nodes, trips * own)
        elif isinstance(kind, Elementwise) and node.inputs:
            yield node.location, trips * node.specs[0].size * max(node_cost(node), 1)
        elif node.inputs and not is_view(node):
            touched = (
                node.inputs[isinstance(kind, Overwrite)] if isinstance(kind, Overwrite | Reduction) else Value(node)
            )
            yield node.location, trips * touched.spec.size
