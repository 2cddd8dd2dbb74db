"""`GradientTape`, with TensorFlow's meaning: eagerly, within a function, or in a graph."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from fusedflow._base.locations import located, user_location
from fusedflow._base.structure import leaves_of, with_leaves
from fusedflow._frontend.tracing.cells import Contents
from fusedflow._frontend.tracing.recording import recording_graph
from fusedflow._frontend.tracing.tape import Tape, active_tapes, check_same_loop, is_inexact
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.transforms.reverse import backward_pass
from fusedflow._ir.graph import Value
from fusedflow._jit.seeds import finished, seeded, source_contents, steepest, tensors_in, wants_zeros, weighted
from fusedflow.errors import FailedPreconditionError, InvalidArgumentError, TraceError


class _ValueTape(Tape):
    """Records eager or traced ops. A graph's recorder has the same methods."""

    def __init__(self, watches_variables: bool) -> None:
        super().__init__(watches_variables)
        #: A watched tensor stands for what it held then, whatever is written to it later.
        self._watched: dict[int, tuple[Tensor, Contents]] = {}

    def watch(self, tensor: Tensor) -> None:
        check_same_loop(self.trace)
        if isinstance(tensor, Variable):
            self.watch_variable(tensor)
        else:
            self.track(self._watched.setdefault(id(tensor), (tensor, source_contents(tensor)))[1])

    def gradients(self, targets: Sequence[tuple[Tensor, Any]], sources: Sequence[Tensor], zeros: bool) -> list[Any]:
        if self.trace and not (self.trace.is_open and (current_trace() or self.trace).root is self.home):
            raise TraceError(located("this was recorded inside a function, so its gradient must be taken there too"))
        check_same_loop(self.trace)
        with self.paused(), self:  # A view of an array that has been written to is taken again.
            seeds = [seeded(target, weight) for target, weight in targets if is_inexact(target)]
        if self.trace is None and any(isinstance(contents, Value) for contents, _ in seeds):
            raise TraceError(located("the target was made inside a function, but the tape was opened outside it"))
        wanted = [self._watched[id(x)][1] if id(x) in self._watched else source_contents(x) for x in sources]
        found = backward_pass(list(self.steps), seeds, wanted)
        return [finished(g, source, zeros) for g, source in zip(found, wanted, strict=True)]


def new_recorder(values: Any, watches_variables: bool) -> Any:
    graph = recording_graph(values)
    return _ValueTape(watches_variables) if graph is None else graph._new_tape(watches_variables)


class GradientTape:
    """Records what is done to trainable variables and watched tensors within `with`, in this thread.

    Args:
        persistent: allows more than one call of `gradient`.
        watch_accessed_variables: if false, variables need `watch` too.

    Example:
        >>> w = ff.Variable(3.0)
        >>> with ff.GradientTape() as tape:
        ...     y = w * w
        >>> float(tape.gradient(y, w))
        6.0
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
        """Returns the variables that the tape watches, in the order in which it met them."""
        return tuple(self._opened().variables)

    def stop_recording(self) -> AbstractContextManager[None]:
        """Returns a context manager within which the tape records nothing."""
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
        """Returns the gradient of the sum of `target`, weighted by `output_gradients`, in the structure of `sources`.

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
