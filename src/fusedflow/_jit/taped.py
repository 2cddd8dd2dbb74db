"""A call of a compiled function, as one step on an eager tape.

Its pullback is compiled too. That computes again what it needs of the forward pass, so the call stores nothing more.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from fusedflow._frontend.ops.rules import Cotangent
from fusedflow._frontend.tracing.tape import Tape, is_inexact
from fusedflow._frontend.tracing.tensor import Tensor, contents_of, identity_copy
from fusedflow._frontend.transforms.bodies import inline
from fusedflow._frontend.transforms.reverse import backward_pass, tensor_of
from fusedflow._ir.dataflow import pure_slice
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array
from fusedflow._ir.structural import CONSTANT


class TapedCall:
    def __init__(self, graph: DataflowGraph, outputs: int, compiled: Callable[[Any], Any]) -> None:
        self._graph = pure_slice(replace(graph, outputs=graph.outputs[:outputs]))
        #: The graph's constants, which include its variables' anchors.
        self._constants = [node.attrs["value"] for node in self._graph.nodes if node.op is CONSTANT]
        self._compiled = compiled
        self._pullbacks: dict[Hashable, Any] = {}
        self._op = Op("a compiled function", NotImplemented, NotImplemented, pullback=self._pullback)

    def record(self, tapes: Sequence[Tape], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        places = tuple(at for at, array in enumerate(self._constants) if any(tape.tracks(array) for tape in tapes))
        for tape in tapes:
            tape.record(self._op, [*inputs, *(self._constants[at] for at in places)], {"constants": places}, outputs)

    def _pullback(self, incoming: Any, _results: Any, operands: Any, active: Any, *, constants: Any) -> Any:
        key = (constants, tuple(active), tuple((g is None, g is None or g.mask is None) for g in incoming))
        if key not in self._pullbacks:
            self._pullbacks[key] = self._compiled(functools.partial(self._backward, constants, tuple(active)))
        return self._pullbacks[key](operands[: len(self._graph.inputs)], incoming)

    def _backward(
        self, constants: Sequence[int], active: Sequence[bool], inputs: Sequence[Tensor], incoming: Any
    ) -> list[Cotangent | None]:
        operands = [*map(identity_copy, inputs), *(tensor_of(self._constants[at]) for at in constants)]
        sources = [contents_of(operand) for operand, is_active in zip(operands, active, strict=True) if is_active]
        with Tape() as tape:
            for source in sources:
                tape.track(source)
            results = inline(self._graph, operands[: len(inputs)])
        seeds = [(contents_of(y), g) for y, g in zip(results, incoming, strict=True) if g and is_inexact(y)]
        found = iter(backward_pass(tape.steps, seeds, sources))
        return [next(found) if is_active else None for is_active in active]
