"""Forward mode. A gradient rule is linear in its cotangent, so transposing it with reverse mode gives the JVP."""

from collections.abc import Hashable, Sequence

from fusedflow._base.locations import located
from fusedflow._frontend.numpy.common import broadcasted, converted
from fusedflow._frontend.ops.rules import Cotangent
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.cells import Contents
from fusedflow._frontend.tracing.tape import Tape, TapeEntry, is_inexact, key_of
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    apply_multiple,
    as_tensor,
    contents_of,
    exact_snapshot,
    traced_value,
)
from fusedflow._frontend.tracing.trace import attributed_to, current_trace
from fusedflow._frontend.transforms.reverse import (
    apply_vjp_rule,
    backward_pass,
    check_has_rule,
    on_path,
    one_or_tuple,
    tensor_of,
    zeros_like,
)
from fusedflow._ir.graph import Node
from fusedflow.errors import InvalidArgumentError, NoGradientError


def forward_pass(
    steps: Sequence[TapeEntry], seeds: Sequence[tuple[Contents, Tensor]], targets: Sequence[Contents]
) -> list[Tensor | None]:
    """Returns the tangent of each target, given the tangents of the sources in `seeds`. It needs a current trace."""
    tangents: dict[Hashable, Tensor | None] = {key_of(source): tangent for source, tangent in seeds}
    for step in on_path(steps, [source for source, _ in seeds], targets):
        given = [tangents.get(key_of(x)) if on else None for x, on in zip(step.operands, step.active, strict=True)]
        if any(tangent is not None for tangent in given):
            with attributed_to(step.location, step.device), under(step.predicate):
                tangents.update(zip(map(key_of, step.results), apply_jvp_rule(step, given), strict=True))
    return [tangents.get(key_of(target)) for target in targets]


def apply_jvp_rule(step: TapeEntry, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Returns the tangents of one tape entry's results, from the op's JVP rule or its transposed gradient rule."""
    if step.op.linear:
        pairs = zip(map(tensor_of, step.operands), tangents, strict=True)
        with under(None):  # A move needs its zeros on both sides of the branch.
            given = tuple((zeros_like(x) if t is None else t) if is_inexact(x) else x for x, t in pairs)
        return list(apply_multiple(step.op, *given, **step.attrs))
    if step.op.jvp is None:
        return _transposed(step._replace(active=[tangent is not None for tangent in tangents]), tangents)
    operands, results = list(map(tensor_of, step.operands)), list(map(tensor_of, step.results))
    given = tuple(zeros_like(x) if t is None else exact_snapshot(t) for x, t in zip(operands, tangents, strict=True))
    found = step.op.jvp(given, one_or_tuple(results), *operands, **step.attrs)
    parts = found if type(found) in (tuple, list) else [found]
    if len(parts) != len(results):
        message = f"the jvp of {step.op.name} must give one tangent for each of its {len(results)} results"
        raise InvalidArgumentError(located(f"{message}, but gave {len(parts)}", step.location))
    fitted = zip(parts, results, strict=True)
    return [None if t is None else broadcasted(converted(as_tensor(t), y.dtype), y.shape) for t, y in fitted]


def _transposed(step: TapeEntry, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    check_has_rule(step)
    trace = current_trace()
    assert trace is not None
    stand_ins = [zeros_like(tensor_of(y)) for y in step.results]
    sources, first = list(map(traced_value, stand_ins)), len(trace.nodes)
    with Tape() as tape:
        for source in sources:
            tape.track(source)
        cotangents = apply_vjp_rule(step, [Cotangent(g) if is_inexact(g) else None for g in stand_ins])
        pairs = zip(cotangents, tangents, strict=True)
        seeds = [(contents_of(g.materialized()), Cotangent(t)) for g, t in pairs if g and t is not None]
    advice = f"Give {step.op.name} a jvp= rule"
    try:
        found = [g and g.materialized() for g in backward_pass(tape.steps, seeds, sources)]
    except NoGradientError as error:
        cause = str(error).partition(". ")[0]
        message = f"forward mode has to differentiate the gradient of {step.op.name}, but {cause}. {advice}"
        raise NoGradientError(located(message, step.location)) from None

    # If the rule is linear, its transpose is independent of the dummy cotangents. If no derivative came out at all, the
    # rule's own result must be independent of them.
    dependent: set[Node] = {source.node for source in sources}
    for node in trace.nodes[first:]:
        if any(value.node in dependent for value in node.inputs):
            dependent.add(node)
    suspects = [traced_value(t) for t in found if t is not None] or [traced_value(tensor_of(g)) for g, _ in seeds]
    if any(value.node in dependent for value in suspects):
        message = f"forward mode needs the gradient of {step.op.name} to be linear in g, and it is not. {advice}"
        raise NoGradientError(located(message, step.location))
    return found
