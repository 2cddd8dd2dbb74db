"""`GradientTape`, with TensorFlow's meaning: eagerly, within a function, or in a graph."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from fusedflow.errors import DTypeError, FailedPreconditionError, InvalidArgumentError, TraceError
from fusedflow.ir.graph import Value
from fusedflow.locations import located, user_location
from fusedflow.ops.rules import Cotangent, filled
from fusedflow.structure import leaves_like, leaves_of, with_leaves
from fusedflow.tracing.cells import Contents
from fusedflow.tracing.recording import recording_graph
from fusedflow.tracing.tape import Tape, active_tapes, is_inexact
from fusedflow.tracing.tensor import Tensor, as_tensor, contents_of, distinct
from fusedflow.tracing.trace import current_trace
from fusedflow.tracing.variable import Variable
from fusedflow.tracing.weak import in_the_guise_of
from fusedflow.transforms.derivatives import like
from fusedflow.transforms.reverse import sweep, tensor_of, zeros_like


def source_contents(source: Tensor) -> Contents:
    return source._anchor if isinstance(source, Variable) else contents_of(source._read())


def seeded(target: Tensor, weight: Any) -> tuple[Contents, Cotangent]:
    y = tensor_of(contents := source_contents(target))
    return contents, Cotangent(filled(y.shape, 1, y.dtype) if weight is None else like(weight, y, "a cotangent"))


def finished(cotangent: Cotangent | None, source: Contents, zeros: bool) -> Tensor | None:
    if cotangent is None:
        return distinct(zeros_like(tensor_of(source))) if zeros else None
    return distinct(cotangent.settled())


class _ValueTape(Tape):
    """Records eager or traced ops. A graph's recorder has the same methods."""

    def __init__(self, watches_variables: bool) -> None:
        super().__init__(watches_variables)
        #: A watched tensor stands for what it held then, whatever is written to it later.
        self._watched: dict[int, tuple[Tensor, Contents]] = {}

    def watch(self, tensor: Tensor) -> None:
        if isinstance(tensor, Variable):
            self.watch_variable(tensor)
        else:
            self.track(self._watched.setdefault(id(tensor), (tensor, source_contents(tensor)))[1])

    def stand_in(self, value: Any) -> Tensor:
        """A watched tensor that holds `value`, and that nothing has used yet."""
        tensor = distinct(as_tensor(value))
        if self.trace:
            tensor = in_the_guise_of(value, tensor)
        self.watch(tensor)
        return tensor

    def gradients(self, targets: Sequence[tuple[Tensor, Any]], sources: Sequence[Tensor], zeros: bool) -> list[Any]:
        if self.trace and not (self.trace.is_open and (current_trace() or self.trace).root is self.home):
            raise TraceError(located("this was recorded inside a function, so its gradient must be taken there too"))
        with self.paused(), self:  # A view of an array that has been written to is taken again.
            seeds = [seeded(target, weight) for target, weight in targets if is_inexact(target)]
        if self.trace is None and any(isinstance(contents, Value) for contents, _ in seeds):
            raise TraceError(located("the target was made inside a function, but the tape was opened outside it"))
        wanted = [self._watched[id(x)][1] if id(x) in self._watched else source_contents(x) for x in sources]
        found = sweep(list(self.steps), seeds, wanted)
        return [finished(g, source, zeros) for g, source in zip(found, wanted, strict=True)]


def new_recorder(values: Any, watches_variables: bool) -> Any:
    graph = recording_graph(values)
    return _ValueTape(watches_variables) if graph is None else graph._new_tape(watches_variables)


def tensors_in(nest: Any, role: str) -> list[Tensor]:
    leaves = leaves_of(nest)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            way_out = "Make the inputs Tensors with ff.constant, or use ff.grad, which takes arrays"
            raise DTypeError(located(f"a gradient's {role} must be a Tensor, not {type(leaf).__name__}. {way_out}"))
    return leaves


def weighted(target: Any, weights: Any) -> list[tuple[Tensor, Any]]:
    """Each target, with its weight or None."""
    targets = tensors_in(target, "target")
    if weights is None:
        return [(y, None) for y in targets]
    # TensorFlow takes the weight of a lone target in a list too.
    if isinstance(target, Tensor) and type(weights) is list and len(weights) == 1 and hasattr(weights[0], "shape"):
        weights = weights[0] if len(weights[0].shape or ()) == len(target.shape or ()) else weights
    return list(zip(targets, leaves_like(weights, target, "the output gradients", "the targets"), strict=True))


def wants_zeros(unconnected_gradients: str) -> bool:
    if unconnected_gradients not in ("none", "zero"):
        raise InvalidArgumentError(located(f"unconnected_gradients is 'none' or 'zero', not {unconnected_gradients!r}"))
    return unconnected_gradients == "zero"


def steepest(recorder: Any, targets: Sequence[tuple[Tensor, Any]], sources: Sequence[Tensor], zeros: bool) -> list[Any]:
    """TensorFlow's gradient points uphill, so it is the conjugate of a complex cotangent."""
    seeds = [(y, w if w is None or y.dtype.kind != "c" else w.conjugate()) for y, w in targets]
    return [g.conj() if g is not None and g.dtype.kind == "c" else g for g in recorder.gradients(seeds, sources, zeros)]


class GradientTape:
    """Records what is done to trainable variables and watched tensors within `with`, in this thread.

    Args:
        persistent: allows more than one call of `gradient`.
        watch_accessed_variables: if false, variables need `watch` too.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent, self._watches_variables = persistent, watch_accessed_variables
        self._recorder: Any = None
        self._is_spent = False

    def _opened(self, values: Any = ()) -> Any:
        if self._recorder is None:
            self._recorder = new_recorder(values, self._watches_variables)
        return self._recorder

    def __enter__(self) -> GradientTape:
        if self._recorder in active_tapes():
            raise InvalidArgumentError(located("the tape is already recording"))
        if self._is_spent:
            self.reset()
        trace = current_trace()
        if self._opened().home is not (trace.root if trace else recording_graph(())):
            raise TraceError(located("this tape was begun in another function or graph. Make a new one"))
        self._recorder.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.__exit__()

    def watch(self, tensor: Any) -> None:
        """Records what is done from now on to a tensor, or to a nest of them."""
        for leaf in leaves_of(tensor):
            if not isinstance(leaf, Tensor):
                raise InvalidArgumentError(located(f"cannot watch a {type(leaf).__name__}. Make it an ff.constant"))
            if not is_inexact(leaf):
                message = f"a watched tensor holds {leaf.dtype}, so its gradient will be None"
                warnings.warn_explicit(message, RuntimeWarning, *user_location())
            self._opened(leaf).watch(leaf)

    def watched_variables(self) -> tuple[Variable, ...]:
        return tuple(self._opened().variables)

    def stop_recording(self) -> AbstractContextManager[None]:
        paused: AbstractContextManager[None] = self._opened().paused()
        return paused

    def reset(self) -> None:
        """Forgets what was watched and recorded."""
        is_recording = self._recorder in active_tapes()
        if is_recording:
            self.__exit__()
        self._recorder, self._is_spent = None, False
        if is_recording:
            self.__enter__()

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """The gradient of the sum of `target`, weighted by `output_gradients`, in the structure of `sources`.

        A source that the target does not depend on gets None, or zeros with `unconnected_gradients="zero"`.
        """
        if self._is_spent:
            raise FailedPreconditionError(located("a tape gives one gradient. For more, make it with persistent=True"))
        targets, wanted = weighted(target, output_gradients), tensors_in(sources, "source")
        recorder, zeros = self._opened((target, sources)), wants_zeros(unconnected_gradients)
        if not self._persistent:
            recorder.__exit__()
        found = steepest(recorder, targets, wanted, zeros)
        if not self._persistent:
            # A new recorder, so that the values that the old one holds can go.
            self._is_spent, self._recorder = True, new_recorder((target, sources), watches_variables=False)
            self._recorder.variables = recorder.variables
        return with_leaves(sources, found)
