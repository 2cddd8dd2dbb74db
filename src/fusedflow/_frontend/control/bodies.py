"""Recording loops whose bodies are functions of tensors. The rules of the loop ops are written with these."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fusedflow._frontend.tracing.tensor import Tensor, apply, apply_multiple, as_tensor
from fusedflow._frontend.transforms.bodies import trace_body
from fusedflow._ir.dataflow import Flow, pure_slice, with_live_carries
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.op import Op
from fusedflow._ir.properties import has_side_effects, is_total
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import UNSET

T = TypeVar("T")
#: A function from tensors to a flat list of tensors.
FlatFunction = Callable[..., Sequence[Any]]
#: The carries of a loop, by any names. The loop runs while the first is true.
Carries: TypeAlias = dict[Any, Any]


def split(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Splits `items` into consecutive lists of the given lengths, followed by a list of the remainder."""
    rest = iter(items)
    return [*([next(rest) for _ in range(length)] for length in lengths), list(rest)]


def unset(spec: Spec) -> Tensor:
    """A value that will be assigned to before it is used."""
    return apply(UNSET, spec=spec) if spec.shape else as_tensor(np.zeros(*spec)[()])


def record(op: Op, operands: Sequence[Tensor], body: DataflowGraph, **attrs: Any) -> list[Tensor]:
    """Applies a loop op, which is effectful if its body is."""
    op = op if op.effectful == has_side_effects(body) else replace(op, effectful=not op.effectful)
    return apply_multiple(op, *operands, body=body, **({"repeats": True} | attrs))


def repeat(
    op: Op, step: Callable[[Carries], Carries], carries: Carries, used: Container[Any] | None = None, **attrs: Any
) -> Carries:
    """Records a loop of `carries |= step(carries)`. If it is told which are `used`, it has no other work or effect."""
    keys, starts = list(carries), list(map(as_tensor, carries.values()))

    def flat(*parameters: Tensor) -> list[Tensor]:
        old = dict(zip(keys, parameters, strict=True))
        new = old | step(dict(old))
        return [new[key] for key in keys]

    body, captured = trace_body(flat, [start._spec for start in starts], "a loop")
    if used is not None:
        body = pure_slice(with_live_carries(body, [key in used for key in keys], Flow.VALUES))
    results = record(op, [*starts, *captured], body, **attrs)
    # A loop round this one can then see which of its own carries never change.
    is_kept = [place and new.node is body.inputs[place] for place, new in enumerate(body.outputs)]
    return {key: starts[place] if is_kept[place] else results[place] for place, key in enumerate(keys)}


def is_speculatable(graph: DataflowGraph) -> bool:
    """Whether the graph is safe to run speculatively: it always terminates, cannot fail and has no effects."""
    return all(is_total(node) for node in graph.nodes if node.inputs)
