"""Finding out what a call gives, when some sizes are unknown: it is traced with trial sizes in their place.

A size that differs between trials is unknown. What is learnt here serves `.shape`, early errors and the checking
of feeds; a run traces the call again with the real shapes.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._features.session.operation import Call, GraphTensor, Outline, Size, refuse_new_variables
from fusedflow._frontend.tracing.cells import Layout
from fusedflow._frontend.tracing.recording import replaying
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, known_values, traced_value, wrap
from fusedflow._frontend.tracing.trace import tracing
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.graph import Value
from fusedflow._ir.spec import Shape, Spec
from fusedflow._jit.signature import PartialShape, TensorSpec
from fusedflow.errors import TraceError

# (size, rank where that is unknown too). Sizes with many divisors suit most reshapes.
_USUAL_TRIALS = ((24, 2), (60, 1), (1, 3))
_DIVISIBLE = 5040
_MOST_TRIALS = 400


@dataclass
class Findings:
    #: The call's result, with an `Outline` in place of each tensor.
    result: Any = None
    inputs: dict[Tensor, None] = field(default_factory=dict)
    writes: dict[Variable, None] = field(default_factory=dict)
    reads: dict[Variable, None] = field(default_factory=dict)
    has_effects: bool = False
    #: From one trial: the values that stood for graph tensors, and the value of each leaf of the result.
    sample_inputs: list[tuple[GraphTensor, Value]] = field(default_factory=list)
    sample_results: list[Value | None] = field(default_factory=list)


def _unknowns(tensor: GraphTensor) -> int:
    shape: PartialShape = tensor.shape
    return 1 if shape is None or tensor._outline.is_size else shape.count(None)


def _filled(tensor: GraphTensor, sizes: Sequence[int]) -> Shape:
    shape: PartialShape = tensor.shape
    if shape is None or tensor._outline.is_size:
        return tuple(sizes)
    fill = iter(sizes)
    return tuple(next(fill) if size is None else size for size in shape)


class _Prober:
    def __init__(self, graph: Any, call: Call, keeps_constant: bool) -> None:
        self._graph, self._call, self._keeps_constant = graph, call, keeps_constant
        self.findings = Findings()
        self.results: list[Any] = []
        self.errors: list[Exception] = []
        self.slice_reach = 0
        #: For each trial that worked, the values that stood for sizes.
        self.sizes: list[set[int]] = []
        self._has_made_variables = False

    @property
    def unknown(self) -> list[GraphTensor]:
        return [tensor for tensor in self.findings.inputs if isinstance(tensor, GraphTensor) and _unknowns(tensor)]

    def attempt(self, chosen: dict[GraphTensor, Shape], size: int = 24, rank: int = 2) -> None:
        """One trial. A tensor with no chosen shape gets `size` for each unknown."""

        given: list[tuple[GraphTensor, Value]] = []
        sizes: set[int] = set()

        def value_of(tensor: GraphTensor) -> Any:
            self.findings.inputs[tensor] = None
            is_open = tensor.shape is None
            shape = chosen.get(tensor, _filled(tensor, [size] * (rank if is_open else _unknowns(tensor))))
            if tensor._outline.is_size:
                sizes.add(shape[0])
                return shape[0]
            if tensor._outline.constant is not None:
                value = trace.constant(tensor._outline.constant.view())
            else:
                value = trace.parameter(Spec(shape, tensor.dtype))
            given.append((tensor, value))
            return wrap(value, trace, Layout.DENSE, is_scalar=not shape)

        with tracing() as trace, replaying(self._graph, value_of) as scope:
            try:
                returned = self._call.run(value_of)
                result = map_leaves(self._outlined, returned)
                values = [traced_value(x) if isinstance(x, Tensor | np.ndarray) else None for x in leaves_of(returned)]
            except Exception as error:
                if isinstance(error, TypeError) or not self.unknown:
                    raise
                self.errors.append(error)
                return
            finally:
                self.slice_reach = max(self.slice_reach, scope.largest_slice_bound)
        if trace.has_made_variables:
            if self._has_made_variables:
                refuse_new_variables()
            self._has_made_variables = True
            self.attempt(chosen, size, rank)
            return
        self.results.append(result)
        self.sizes.append(sizes)
        self.findings.sample_inputs, self.findings.sample_results = given, values
        self.findings.reads.update(trace.variables_used)
        touched = (*trace.variables_read, *trace.variables_written)
        self.findings.inputs.update(dict.fromkeys(variable for variable in touched if variable._graph))
        self.findings.has_effects |= bool(trace.effects or trace.variables_written)
        self.findings.writes.update(dict.fromkeys(trace.variables_written))

    def _outlined(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        tensor = as_tensor(leaf)
        return Outline(TensorSpec(tensor.shape, tensor.dtype), known_values(tensor) if self._keeps_constant else None)

    def combinations(self) -> Iterator[dict[GraphTensor, Shape]]:
        """For when the call needs particular sizes: those that it mentions are the likely ones."""
        leaves = [*leaves_of((self._call.args, self._call.kwargs)), *self.findings.inputs]
        numbers = [abs(leaf) for leaf in leaves if type(leaf) is int and leaf]
        shapes = [leaf.shape or () for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
        sizes = [size for shape in shapes for size in shape if size]
        # A size that only a function's body knows of shows in its complaint.
        sizes += map(int, re.findall(r"\b[1-9]\d{0,6}\b", str(self.errors[0]).partition("\n")[0]))
        likely = list(
            dict.fromkeys([24, *sizes, math.prod(numbers), *numbers, max(numbers, default=0) + 1, 1, _DIVISIBLE])
        )

        def choices(tensor: GraphTensor) -> list[Shape]:
            counts = range(3) if tensor.shape is None else [_unknowns(tensor)]
            fills = itertools.chain.from_iterable(itertools.product(likely, repeat=count) for count in counts)
            return [_filled(tensor, fill) for fill in itertools.islice(fills, _MOST_TRIALS)]

        unknown = self.unknown
        for chosen in itertools.islice(itertools.product(*map(choices, unknown)), _MOST_TRIALS):
            yield dict(zip(unknown, chosen, strict=True))


def probe(graph: Any, call: Call, keeps_constant: bool) -> Findings:
    prober = _Prober(graph, call, keeps_constant)
    for size, rank in _USUAL_TRIALS:
        prober.attempt({}, size, rank)
        if not prober.unknown:
            break
    if prober.errors:
        for chosen in prober.combinations():
            prober.attempt(chosen)
    if prober.unknown and (reach := prober.slice_reach):
        for size in (0, 2 * reach + 1, 4 * reach + 2):
            prober.attempt({}, size)
    if not prober.results:
        prober.errors[0].add_note(
            f"  (Each unknown size was taken as {_USUAL_TRIALS[0][0]}. Others were tried, and failed too.)"
        )
        raise prober.errors[0]
    prober.findings.result = _agreed(prober.results, set.intersection(*prober.sizes))
    return prober.findings


def _agreed(results: list[Any], never_varied: set[int]) -> Any:
    trials = [leaves_of(result) for result in results]
    if len(set(map(len, trials))) > 1:
        raise TraceError(located("the number of results depends on a size that is unknown"))
    columns = zip(*trials, strict=True)
    return map_leaves(lambda _: _agreed_leaf(next(columns), never_varied), results[0])


def _agreed_leaf(seen: tuple[Any, ...], never_varied: set[int]) -> Any:
    first = seen[0]
    if isinstance(first, Outline):
        shapes = [outline.spec.shape for outline in seen]
        axes = zip(*shapes, strict=False)
        sizes = [axis[0] if len(set(axis)) == 1 and axis[0] not in never_varied else None for axis in axes]
        return Outline(TensorSpec(sizes if len(set(map(len, shapes))) == 1 else None, first.spec.dtype), first.constant)
    if type(first) is Size:
        return Outline(TensorSpec((), int), is_size=True)
    if all(other is first or other == first for other in seen):
        return first
    if type(first) not in (int, float):
        raise TraceError(located(f"a result, a {type(first).__name__}, depends on a size that is unknown"))
    return Outline(TensorSpec((), type(first)), is_size=type(first) is int)
