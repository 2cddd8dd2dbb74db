"""Shape inference for a call with unknown sizes, by tracing it with trial sizes in their place.

A size that differs between trials is unknown. The inferred shapes serve `.shape`, early errors and the checking of
feeds. A run traces the call again with the real shapes.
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
from fusedflow._features.session.operation import GraphTensor, OpCall, OutputInfo, UnknownSize, refuse_new_variables
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.recording import replaying
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, known_values, traced_value, wrap
from fusedflow._frontend.tracing.trace import tracing
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.graph import Value
from fusedflow._ir.spec import Shape, Spec
from fusedflow._jit.signature import PartialShape, TensorSpec
from fusedflow.errors import TraceError

# Pairs of a trial size and a trial rank, for when that is unknown too. Sizes with many divisors suit most reshapes.
_DEFAULT_TRIALS = ((24, 2), (60, 1), (1, 3))
_HIGHLY_COMPOSITE = 5040
_MAX_TRIALS = 400


@dataclass
class ProbeResult:
    """What the trials showed about a call. Its dicts are ordered sets."""

    #: The call's result, with an `OutputInfo` in place of each tensor.
    result: Any = None
    inputs: dict[Tensor, None] = field(default_factory=dict)
    writes: dict[Variable, None] = field(default_factory=dict)
    reads: dict[Variable, None] = field(default_factory=dict)
    has_effects: bool = False
    #: From the last successful trial: the traced value of each graph tensor, and of each leaf of the result.
    sample_inputs: list[tuple[GraphTensor, Value]] = field(default_factory=list)
    sample_results: list[Value | None] = field(default_factory=list)


def _count_unknowns(tensor: GraphTensor) -> int:
    shape: PartialShape = tensor.shape
    return 1 if shape is None or tensor._info.is_size else shape.count(None)


def _trial_shape(tensor: GraphTensor, sizes: Sequence[int]) -> Shape:
    """Returns the tensor's shape with `sizes` in place of its unknown sizes."""
    shape: PartialShape = tensor.shape
    if shape is None or tensor._info.is_size:
        return tuple(sizes)
    fill = iter(sizes)
    return tuple(next(fill) if size is None else size for size in shape)


class _Prober:
    """Runs the trials for one call, and accumulates their results and errors."""

    def __init__(self, graph: Any, call: OpCall, keeps_constant: bool) -> None:
        self._graph, self._call, self._keeps_constant = graph, call, keeps_constant
        self.inferred = ProbeResult()
        self.results: list[Any] = []
        self.errors: list[Exception] = []
        self.largest_slice_bound = 0
        #: For each successful trial, the integers that were substituted for size tensors.
        self.sizes: list[set[int]] = []
        self._has_made_variables = False

    @property
    def unknown(self) -> list[GraphTensor]:
        return [
            tensor for tensor in self.inferred.inputs if isinstance(tensor, GraphTensor) and _count_unknowns(tensor)
        ]

    def run_trial(self, chosen: dict[GraphTensor, Shape], size: int = 24, rank: int = 2) -> None:
        """Runs one trial. A tensor that has no shape in `chosen` gets `size` for each unknown size."""

        given: list[tuple[GraphTensor, Value]] = []
        sizes: set[int] = set()

        def value_of(tensor: GraphTensor) -> Any:
            self.inferred.inputs[tensor] = None
            is_rank_unknown = tensor.shape is None
            shape = chosen.get(
                tensor, _trial_shape(tensor, [size] * (rank if is_rank_unknown else _count_unknowns(tensor)))
            )
            if tensor._info.is_size:
                sizes.add(shape[0])
                return shape[0]
            if tensor._info.constant is not None:
                value = trace.constant(tensor._info.constant.view())
            else:
                value = trace.parameter(Spec(shape, tensor.dtype))
            given.append((tensor, value))
            return wrap(value, trace, Contiguity.DENSE, is_scalar=not shape)

        with tracing() as trace, replaying(self._graph, value_of) as scope:
            try:
                returned = self._call.run(value_of)
                result = map_leaves(self._output_info, returned)
                values = [traced_value(x) if isinstance(x, Tensor | np.ndarray) else None for x in leaves_of(returned)]
            except Exception as error:
                if isinstance(error, TypeError) or not self.unknown:
                    raise
                self.errors.append(error)
                return
            finally:
                self.largest_slice_bound = max(self.largest_slice_bound, scope.largest_slice_bound)
        if trace.has_made_variables:
            if self._has_made_variables:
                refuse_new_variables()
            self._has_made_variables = True
            self.run_trial(chosen, size, rank)
            return
        self.results.append(result)
        self.sizes.append(sizes)
        self.inferred.sample_inputs, self.inferred.sample_results = given, values
        self.inferred.reads.update(trace.variables_used)
        touched = (*trace.variables_read, *trace.variables_written)
        self.inferred.inputs.update(dict.fromkeys(variable for variable in touched if variable._graph))
        self.inferred.has_effects |= bool(trace.effects or trace.variables_written)
        self.inferred.writes.update(dict.fromkeys(trace.variables_written))

    def _output_info(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        tensor = as_tensor(leaf)
        return OutputInfo(
            TensorSpec(tensor.shape, tensor.dtype), known_values(tensor) if self._keeps_constant else None
        )

    def candidate_shapes(self) -> Iterator[dict[GraphTensor, Shape]]:
        """Yields more shapes to try, for a call that needs particular sizes. They come from numbers that it uses."""
        leaves = [*leaves_of((self._call.args, self._call.kwargs)), *self.inferred.inputs]
        numbers = [abs(leaf) for leaf in leaves if type(leaf) is int and leaf]
        shapes = [leaf.shape or () for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
        sizes = [size for shape in shapes for size in shape if size]
        # A size that is used only inside the function's body often appears in its error message.
        sizes += map(int, re.findall(r"\b[1-9]\d{0,6}\b", str(self.errors[0]).partition("\n")[0]))
        likely = list(
            dict.fromkeys([24, *sizes, math.prod(numbers), *numbers, max(numbers, default=0) + 1, 1, _HIGHLY_COMPOSITE])
        )

        def choices(tensor: GraphTensor) -> list[Shape]:
            counts = range(3) if tensor.shape is None else [_count_unknowns(tensor)]
            fills = itertools.chain.from_iterable(itertools.product(likely, repeat=count) for count in counts)
            return [_trial_shape(tensor, fill) for fill in itertools.islice(fills, _MAX_TRIALS)]

        unknown = self.unknown
        for chosen in itertools.islice(itertools.product(*map(choices, unknown)), _MAX_TRIALS):
            yield dict(zip(unknown, chosen, strict=True))


def probe(graph: Any, call: OpCall, keeps_constant: bool) -> ProbeResult:
    """Infers the results, inputs and effects of a call. With `keeps_constant`, known result values are kept too."""
    prober = _Prober(graph, call, keeps_constant)
    for size, rank in _DEFAULT_TRIALS:
        prober.run_trial({}, size, rank)
        if not prober.unknown:
            break
    # A size need not be the length of any axis here, as it has been in those trials.
    if (sizes := [tensor for tensor in prober.unknown if tensor._info.is_size]) and not prober.errors:
        for tensor in sizes:
            prober.run_trial({tensor: (12,)})
        prober.errors.clear()
    if prober.errors:
        for chosen in prober.candidate_shapes():
            prober.run_trial(chosen)
    # The length of a slice may depend on the axis's length only for sizes on the other side of its bounds.
    if prober.unknown and (bound := prober.largest_slice_bound):
        for size in (0, 2 * bound + 1, 4 * bound + 2):
            prober.run_trial({}, size)
    if not prober.results:
        prober.errors[0].add_note(
            f"  (Each unknown size was taken as {_DEFAULT_TRIALS[0][0]}. Others were tried, and failed too.)"
        )
        raise prober.errors[0]
    prober.inferred.result = _merge_trials(prober.results, set.intersection(*prober.sizes))
    return prober.inferred


def _merge_trials(results: list[Any], never_varied: set[int]) -> Any:
    """Merges the trials' results. A size is unknown if it differs between trials, or is in `never_varied`."""
    trials = [leaves_of(result) for result in results]
    if len(set(map(len, trials))) > 1:
        raise TraceError(located("the number of results depends on a size that is unknown"))
    columns = zip(*trials, strict=True)
    return map_leaves(lambda _: _merge_leaf(next(columns), never_varied), results[0])


def _merge_leaf(seen: tuple[Any, ...], never_varied: set[int]) -> Any:
    first = seen[0]
    if isinstance(first, OutputInfo):
        shapes = [info.spec.shape for info in seen]
        axes = zip(*shapes, strict=False)
        sizes = [axis[0] if len(set(axis)) == 1 and axis[0] not in never_varied else None for axis in axes]
        return OutputInfo(
            TensorSpec(sizes if len(set(map(len, shapes))) == 1 else None, first.spec.dtype), first.constant
        )
    if type(first) is UnknownSize:
        return OutputInfo(TensorSpec((), int), is_size=True)
    if all(other is first or other == first for other in seen):
        return first
    if type(first) not in (int, float):
        raise TraceError(located(f"a result, a {type(first).__name__}, depends on a size that is unknown"))
    return OutputInfo(TensorSpec((), type(first)), is_size=type(first) is int)
