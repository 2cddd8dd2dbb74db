"""Really makes a call that capture does not understand, for a transform, which cannot split round it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._frontend.capture.heap import JournalEntry
from fusedflow._frontend.capture.mutation import call_watching_containers
from fusedflow._frontend.capture.sources import base_of, is_in_traced_body
from fusedflow._frontend.capture.values import (
    Computed,
    Held,
    Number,
    describe,
    is_constant,
    is_tensor,
    natively,
    unsupported,
)
from fusedflow._frontend.numpy.fallback import on_numpy, plugin_advice
from fusedflow._frontend.tracing.tape import is_tracked
from fusedflow._frontend.tracing.tensor import contents_of
from fusedflow._frontend.tracing.trace import set_current_trace
from fusedflow.errors import NoGradientError

if TYPE_CHECKING:
    from fusedflow._frontend.capture.core import Capture

_ADVICE = (
    "Make it an op with its own gradient, as in ff.array_op(f, result=lambda x: x, gradient=lambda g, y, x: ...), "
    "or give it ff.stop_gradient(x)"
)


def call_for_real(capture: Capture, subject: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`subject` says what the call does, for an error."""
    if is_in_traced_body() or capture.heap.scope():
        unsupported(f"it {subject}, which is not compiled, in a body that is traced. {_ADVICE}")
    capture.is_reusable = False

    def run(*held: Any, **named: Any) -> Held:
        held, named = map_leaves(lambda leaf: leaf.value if type(leaf) is Held else leaf, (held, named))
        capture.calls_made[capture.position] += 1
        if (key := (capture.position, capture.calls_made[capture.position])) not in capture.hints.results:
            with set_current_trace(None):
                capture.hints.results[key] = call_watching_containers(natively, capture.real(function), *held, **named)
        result, has_changed = capture.hints.results[key]
        if has_changed:
            unsupported(f"it {subject}, which is not compiled, and changes a list or a dict that it is given")
        return Held(result)

    advice = plugin_advice(capture.real(function)) or _ADVICE
    refusal = f"it {subject}, which is not compiled, with traced values. {advice}"
    held, named = _held(capture, (args, kwargs), subject)
    if any(is_tensor(leaf) and is_tracked(contents_of(leaf._read())) for leaf in leaves_of((held, named))):
        raise NoGradientError(located(f"it {subject}, which is not compiled, so it has no derivative. {advice}"))
    # The capture serves this call alone, so it may look at any input.
    inputs = {x.parameter.node: capture.prologue[x.operand] for x in capture.inputs.all if x.operand}
    with capture.trace.knowing(inputs):
        return capture.heap.fixed(on_numpy(run, held, named, refusal).value, describe(function))


def _held(capture: Capture, value: Any, subject: str) -> Any:
    """A value as an argument of a real call."""
    kind: Any = type(value)
    if kind is Number or kind is Computed:
        return capture.plain(value)
    if is_constant(value) or is_tensor(value):
        return value
    if capture.heap.is_external(value) and base_of(kind) is not tuple:
        changed: list[JournalEntry] = capture.heap.journal
        if any(store.owner is value or store.owner is getattr(value, "__dict__", None) for store in changed):
            unsupported(f"it {subject}, which is not compiled, after changing {capture.heap.label(value)}")
        return Held(capture.real(value))
    if kind is dict:
        return {key: _held(capture, item, subject) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind(_held(capture, item, subject) for item in value)
    return unsupported(f"it {subject}, which is not compiled, with {describe(value)} that it has made")
