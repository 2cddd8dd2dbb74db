"""`custom_gradient`. An identity op on the function's results carries the user's rule, and hides the ops behind it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from fusedflow._base.contexts import setting
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves, with_leaves
from fusedflow._base.walks import postorder
from fusedflow._frontend.numpy.common import broadcasted, converted
from fusedflow._frontend.ops.rules import Axes, Cotangent, all_batched
from fusedflow._frontend.tracing.tape import FullTape, Tape, active_tapes, is_inexact, key_of
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    apply_multiple,
    as_tensor,
    contents_of,
    identity_copy,
    is_numeric,
    traced_value,
)
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.weak import with_weak_type_of
from fusedflow._frontend.transforms.batching import BatchedTensor, vmap_flat
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.reverse import (
    backward_pass,
    conform_cotangents,
    instantiate_zeros,
    one_or_tuple,
    tensor_of,
    zeros_like,
)
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.structural import uniform_constant
from fusedflow.errors import DTypeError, InvalidArgumentError, NoGradientError

# A rule that calls its own function would be traced forever. Each level allows one more order of derivative.
_DEEPEST_RULE = 4
_RULE_DEPTH = ContextVar("fusedflow_rule_depth", default=0)

#: A rule takes the results' cotangents, or else the sources' tangents, and then the marker's operands. It returns a
#: cotangent for each source, or a tangent for each result.
FlatRule = Callable[..., Sequence[Tensor]]


def custom_gradient(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(fn, "__name__", "the function")

    def is_array(leaf: Any) -> bool:
        return is_numeric(leaf) and not isinstance(leaf, int)

    leaves = leaves_of(args)
    sources = [identity_copy(as_tensor(leaf)) for leaf in leaves if is_array(leaf)]
    rest = iter(sources)

    given = map_leaves(lambda leaf: with_weak_type_of(leaf, next(rest)) if is_array(leaf) else leaf, args)
    with FullTape(watches_variables=True) as tape:
        returned = fn(*given, **kwargs)
        if not isinstance(returned, tuple) or len(returned) not in (2, 3) or not all(map(callable, returned[1:])):
            raise DTypeError(located(f"{name} has a custom gradient, so it must return (result, gradient function)"))
        result, rule, *forward_rules = returned
        outputs = [identity_copy(as_tensor(leaf)) for leaf in leaves_of(result)]
    if current_trace() is None and not active_tapes():
        return with_leaves(result, outputs)

    takes_variables = any(
        p.name == "variables" or p.kind is p.VAR_KEYWORD for p in inspect.signature(rule).parameters.values()
    )
    variables = list(tape.variables) if takes_variables else []
    arrays = len(sources)
    sources += [tensor_of(variable._anchor) for variable in variables]

    def backward(*cotangents: Tensor) -> list[Tensor]:
        if variables:
            of_arguments, of_variables = rule(*cotangents, variables=list(variables))
        else:
            of_arguments, of_variables = rule(*cotangents), []
        parts = leaves_of(of_arguments) if arrays else []
        if len(parts) == len(leaves):
            parts = [part for part, leaf in zip(parts, leaves, strict=True) if is_array(leaf)]
        if len(parts) != arrays:
            message = f"the gradient of {name} must give one result for each of its {arrays} array arguments"
            raise InvalidArgumentError(located(f"{message}, but gave {len(parts)}"))
        found = conform_cotangents(name, [*parts, *of_variables], sources)
        return [instantiate_zeros(g, x) for g, x in zip(found, sources, strict=True)]

    def forward(*tangents: Tensor) -> list[Tensor]:
        if any(not _is_zero(tangent) for tangent in tangents[arrays:]):
            raise NoGradientError(located(f"the forward rule of {name} does not cover its variables"))
        rest = iter(tangents)
        parts = leaves_of(forward_rules[0](*map_leaves(lambda leaf: next(rest) if is_array(leaf) else None, args)))
        return _tangents_of(name, parts, outputs)

    others = _uncovered_inputs(tape, outputs, sources)
    traced_backward, captured = _traced(backward, outputs)
    traced_forward, more = _traced(forward, sources) if forward_rules else (None, [])
    counts, operands = (len(outputs), len(sources), len(others)), (*outputs, *sources, *others, *captured, *more)

    def given_its_values(rule: FlatRule, seeds: int, start: int, count: int) -> FlatRule:
        return lambda *given: rule(*given[:seeds], *given[seeds + start :][:count])

    op = _marker(
        name,
        given_its_values(traced_backward, counts[0], sum(counts), len(captured)),
        traced_forward and given_its_values(traced_forward, counts[1], sum(counts) + len(captured), len(more)),
        *counts,
        len(captured) + len(more),
    )
    return with_leaves(result, apply_multiple(op, *operands))


def with_rules(
    name: str,
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    gradient: Rule | None = None,
    jvp: Rule | None = None,
) -> list[Tensor]:
    """Gives what has been computed from `sources` the rules of an op. Without `gradient`, it is `jvp` transposed."""
    count, inputs = len(outputs), len(sources)

    def forward(*given: Tensor) -> list[Tensor]:
        assert jvp is not None
        tangents, results, operands = given[:inputs], given[inputs : inputs + count], given[inputs + count :]
        return _tangents_of(name, leaves_of(jvp(tangents, one_or_tuple(results), *operands)), results)

    def backward(*given: Tensor) -> list[Tensor]:
        seeds, results, operands = given[:count], given[count : 2 * count], given[2 * count :]
        if gradient is None:
            found = transposed(lambda *tangents: forward(*tangents, *results, *operands), operands, seeds)
        else:
            found = conform_cotangents(name, gradient(one_or_tuple(seeds), one_or_tuple(results), *operands), operands)
        return [instantiate_zeros(g, x) for g, x in zip(found, operands, strict=True)]

    return apply_multiple(_marker(name, backward, jvp and forward, count, inputs, 0, 0), *outputs, *sources)


def transposed(linear: FlatRule, models: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Cotangent | None]:
    """Applies the transpose of a linear function, whose operands are like `models`."""
    stand_ins = [identity_copy(zeros_like(x)) for x in models]
    with Tape() as tape:
        for contents in map(contents_of, filter(is_inexact, stand_ins)):
            tape.track(contents)
        pairs = [
            (contents_of(y), Cotangent(g)) for y, g in zip(linear(*stand_ins), seeds, strict=True) if is_inexact(y)
        ]
    return backward_pass(tape.steps, pairs, list(map(contents_of, stand_ins)))


def _is_zero(tangent: Tensor) -> bool:
    return uniform_constant(traced_value(tangent)) == 0


def _tangents_of(name: str, parts: Sequence[Any], outputs: Sequence[Tensor]) -> list[Tensor]:
    if len(parts) != len(outputs):
        message = f"the forward rule of {name} must give one tangent for each of its {len(outputs)} results"
        raise InvalidArgumentError(located(f"{message}, but gave {len(parts)}"))
    pairs = zip(parts, outputs, strict=True)
    return [zeros_like(y) if t is None else broadcasted(converted(as_tensor(t), y.dtype), y.shape) for t, y in pairs]


def _uncovered_inputs(tape: FullTape, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The values other than `sources` that the outputs depend on. The user's rule gives no cotangents for these."""
    known = {key_of(contents_of(source)) for source in sources}
    made_from = {
        key_of(result): [operand for operand, active in zip(step.operands, step.active, strict=True) if active]
        for step in tape.steps
        for result in step.results
    }
    contents = {key_of(operand): operand for operands in made_from.values() for operand in operands}
    roots = [key_of(contents_of(output)) for output in outputs if is_inexact(output)]
    reached = postorder(roots, lambda key: map(key_of, made_from.get(key, ())), known)
    return [tensor_of(contents[key]) for key in reached if key not in made_from and key in contents]


def _traced(rule: FlatRule, models: Sequence[Tensor]) -> tuple[FlatRule, list[Tensor]]:
    """Traces the rule into a graph, so that the values it closes over become operands that `vmap` can batch."""
    if not current_trace():
        return rule, []
    try:
        if _RULE_DEPTH.get() == _DEEPEST_RULE:
            message = f"a custom gradient that calls its own function has only {_DEEPEST_RULE} orders of derivative"
            raise NoGradientError(located(message))
        with setting(_RULE_DEPTH, _RULE_DEPTH.get() + 1):
            graph, captured = trace_body(rule, [model._spec for model in models], "a custom gradient")
    except Exception as error:  # Defer the error until the gradient is requested.
        return functools.partial(_fail, error), []
    return lambda *operands: inline(graph, operands), captured


def _fail(error: Exception, *_: Any) -> NoReturn:
    raise error


def _marker(
    name: str, backward: FlatRule, forward: FlatRule | None, results: int, sources: int, others: int, captured: int
) -> Op:
    """Makes the identity op that carries the rules. The four counts are the lengths of its groups of operands.

    Without `forward`, forward mode transposes `backward`.
    """
    first_other, first_captured = results + sources, results + sources + others

    def refuse_others() -> NoReturn:
        advice = "Pass it as a positional argument; for a Variable, let the gradient function take variables="
        raise NoGradientError(located(f"the custom gradient of {name} does not cover a value that it uses. {advice}"))

    def pullback(
        incoming: Sequence[Cotangent | None],
        outputs: Sequence[Tensor],
        operands: Sequence[Tensor],
        active: Sequence[bool],
    ) -> list[Any]:
        if any(active[first_other:first_captured]):
            refuse_others()
        seeds = [instantiate_zeros(g, y) for g, y in zip(incoming, outputs, strict=True)]
        return [*[None] * results, *backward(*seeds, *outputs, *operands[results:]), *[None] * (others + captured)]

    def jvp(tangents: Sequence[Tensor], outputs: Any, *operands: Tensor) -> list[Tensor]:
        assert forward is not None
        if not all(map(_is_zero, tangents[first_other:first_captured])):
            refuse_others()
        return list(forward(*tangents[results:first_other], *leaves_of(outputs), *operands[results:]))

    def batch(inputs: Sequence[Tensor], axes: Axes) -> tuple[list[Tensor], int]:
        def in_every_lane(rule: FlatRule, *operands: Tensor) -> list[Tensor]:
            found = vmap_flat(rule, [BatchedTensor(operand, 0) for operand in operands], "a custom gradient")
            return [lanes.with_batch_axis(len(operands[0])) for lanes in found]

        rules = functools.partial(in_every_lane, backward), forward and functools.partial(in_every_lane, forward)
        return apply_multiple(_marker(name, *rules, results, sources, others, captured), *all_batched(inputs, axes)), 0

    def first(*operands: Any) -> tuple[Any, ...]:
        return operands[:results]

    blocked = {*range(results), *range(first_captured, first_captured + captured)}
    return Op(name, first, first, marker=True, pullback=pullback, blocked=blocked, jvp=forward and jvp, batch=batch)
